"""The disk cache: its limit, its failures, and processes that share it."""

import contextlib
import gzip
import os
import shutil
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from aloader.storage import Storage, cache, descriptors, system
from aloader.storage.cache import Cache, Skipped, key_for
from aloader.storage.remote import CHUNK
from tests.scripts import run_script, started
from tests.storage.support import (
    drafts,
    entries,
    file_at,
    files_of,
    finish_reading_ahead,
    noise,
    stored_bytes,
    whole,
)
from tests.support import eventually

SIZE = 40_960
ROOM = SIZE + 4096
"""With the block for its checksum."""
_TOOLS = """
import pathlib, warnings
from tests.storage.support import *
"""


@pytest.fixture
def served(tmp_path, web):
    """The contents of 0.bin to 9.bin."""
    return [noise(tmp_path / f"{number}.bin", SIZE) for number in range(10)]


@pytest.fixture
def all_recent(monkeypatch):
    """No entry gets old enough to be evicted only to make spare room, as it would in 2 s."""
    monkeypatch.setattr("aloader.storage.cache_folder.TOUCH_INTERVAL", 600)


def downloads(web):
    names = [request.path for request in web.gets]
    web.reset()
    return names


def age(cache_dir):
    for path in cache_dir.glob("entries/*/*"):
        os.utime(path, (path.stat().st_mtime - 3600,) * 2)


def test_the_layout_and_the_keys_never_change(tmp_path, cache_dir):
    """A change here needs a new version, since releases share a folder."""
    key = key_for("s3://bucket/a.tar", 5, "etag", 0)
    assert key == "c1008b65711d995c5207855146e19e36ff0919bf"
    Cache(str(cache_dir), None).obtain(key, lambda out: out.write(b"hello"))
    kept = {p.relative_to(cache_dir): p.read_bytes() for p in cache_dir.rglob("*") if p.is_file()}
    assert kept.pop(Path("entries", key[:2], f"{key}.size")).split()[:2] == [b"5", b"907060870"]
    assert kept == {
        Path("entries", key[:2], key): b"hello",
        Path("usage"): b"00000000000000008192",
    }


def test_an_entry_is_a_chunk_of_one_version_of_a_file(tmp_path, web, cache_dir):
    data, web.lacks = noise(tmp_path / "a.bin", (4 << 20) + 5), {"ETag"}
    file_at(f"{web.url}/a.bin").read(len(data) - 1, 1)
    [entry] = entries(cache_dir)
    assert entry.name == key_for(f"{web.url}/a.bin", len(data), "@1700000000", 1)
    assert entry.read_bytes() == data[-5:]


@pytest.mark.linux
def test_the_folder_comes_from_the_option_or_the_environment(tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)
    assert (Storage().cache_dir, Storage("mine").cache_dir) == (cache_dir, tmp_path / "mine")
    monkeypatch.setenv("ALOADER_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert Storage().cache_dir == Path("/xdg/aloader")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert Storage().cache_dir == Path.home() / ".cache" / "aloader"


@pytest.mark.posix
def test_only_its_owner_can_read_it(tmp_path, web, served):
    whole(file_at(f"{web.url}/0.bin", cache_dir=tmp_path / "new"))
    paths = [tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert {path.stat().st_mode & 0o77 for path in paths} == {0}


def test_the_least_recently_used_go_first_and_the_limit_holds(web, served, cache_dir, all_recent):
    for number in [0, 1, 2, 0, 3, 0, 2, 1]:
        assert whole(file_at(f"{web.url}/{number}.bin", cache_size=3 * ROOM)) == served[number]
        assert stored_bytes(cache_dir) <= 3 * ROOM
    assert downloads(web) == ["0.bin", "1.bin", "2.bin", "3.bin", "1.bin"]


def test_a_smaller_limit_removes_entries_and_nothing_else(web, served, cache_dir):
    assert [*map(whole, files_of(web.url + "/{0..8}.bin"))] == served[:9]
    others = [cache_dir / "a", cache_dir / "drafts" / "a", entries(cache_dir)[0].with_name("a")]
    for path in others:
        path.touch()
    whole(file_at(f"{web.url}/9.bin", cache_size=2 * ROOM))
    assert len(entries(cache_dir)) == 2
    assert all(path.exists() for path in others)


def test_what_is_larger_than_the_limit_is_fetched_as_it_is_needed(web, served, cache_dir):
    assert file_at(f"{web.url}/0.bin", cache_size=ROOM - 1).read(7, 100) == served[0][7:107]
    assert (web.bytes_sent, entries(cache_dir)) == (100, [])


def test_an_evicted_entry_stays_readable_and_a_pinned_one_stays(web, served, cache_dir):
    first, second, *others = files_of(web.url + "/{0..5}.bin", cache_size=2 * ROOM)
    first.read(0, 1)
    path = Path(second.local_path())
    assert [*map(whole, others)] == served[2:6]
    assert (first.read(0, SIZE), path.read_bytes()) == (served[0], served[1])
    assert len(web.gets) == 6


def test_an_entry_is_not_made_while_it_is_being_removed(cache_dir, monkeypatch):
    """Or the removal could take the new one, before its maker has opened it."""
    cache, key, remove = Cache(str(cache_dir), None), key_for(), system.remove_unless_pinned
    cache.obtain(key, lambda out: out.write(b"old"))

    def remove_and_make(path):
        remove(path)
        with pytest.raises(Skipped):
            cache.obtain(key, lambda out: out.write(b"new"), wait=False)

    monkeypatch.setattr(system, "remove_unless_pinned", remove_and_make)
    cache.discard(key)
    assert entries(cache_dir) == drafts(cache_dir) == []


@pytest.mark.posix
@pytest.mark.parametrize("harm", ["cut", "delete", "garble the count"])
@pytest.mark.parametrize("name", ["0.bin", "0.bin.gz"])
def test_a_harmed_cache_is_filled_again(tmp_path, web, served, cache_dir, harm, name):
    (tmp_path / "0.bin.gz").write_bytes(gzip.compress(served[0]))
    held = file_at(f"{web.url}/{name}")
    held.read(0, 1)
    if harm == "cut":
        os.truncate(entries(cache_dir)[0], 100)
    elif harm == "delete":
        shutil.rmtree(cache_dir)
    else:
        (cache_dir / "usage").write_bytes(b"\0" * 30)
    assert held.read(0, SIZE) == file_at(f"{web.url}/{name}").read(0, SIZE) == served[0]
    assert whole(file_at(f"{web.url}/1.bin")) == served[1]
    assert (cache_dir / "usage").read_bytes()[:20].isdigit()


@pytest.mark.parametrize("zeroed", ["the entry", "its checksum", "the entry, while off"])
@pytest.mark.parametrize("name", ["0.bin", "0.bin.gz"])
def test_what_a_power_cut_zeroed_is_fetched_again(
    tmp_path, web, served, cache_dir, monkeypatch, zeroed, name
):
    (tmp_path / "0.bin.gz").write_bytes(gzip.compress(served[0]))
    if "off" in zeroed:  # Then the file's times show nothing.
        monkeypatch.setattr(system, "change_time", lambda status: 0)
    file_at(f"{web.url}/{name}").read(0, 1)
    [path] = entries(cache_dir)
    before = (path := path.with_suffix(".size" * ("checksum" in zeroed))).stat()
    path.write_bytes(bytes(before.st_size))
    if "off" in zeroed:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        monkeypatch.setattr(cache, "_boot", lambda: 1)
    for _ in range(2):
        assert file_at(f"{web.url}/{name}").read(0, SIZE) == served[0]
    assert len(web.gets) == 2


def test_an_entry_is_checked_once_after_each_restart(cache_dir, monkeypatch):
    store, reads, read = Cache(str(cache_dir), None), [], descriptors.Descriptor.read
    monkeypatch.setattr(
        descriptors.Descriptor, "read", lambda *args: reads.append(1) or read(*args)
    )
    for boot, checks in [(1, 0), (1, 0), (2, 1), (2, 1), (1, 1)]:
        monkeypatch.setattr(cache, "_boot", lambda boot=boot: boot)
        store.obtain(key_for(), lambda out: out.write(b"hello"))
        assert len(reads) == checks


@pytest.mark.parametrize("limit", [3 * SIZE, 3 * ROOM])
@pytest.mark.parametrize("known", [SIZE, None])
def test_the_limit_covers_every_file_of_an_entry(cache_dir, limit, known):
    for number in range(5):
        Cache(str(cache_dir), limit).obtain(
            key_for(number), lambda out: out.write(bytes(SIZE)), known
        )
        assert stored_bytes(cache_dir) <= min(limit, int((cache_dir / "usage").read_bytes()))


def test_few_descriptors_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "descriptor_limit", lambda: 40)
    monkeypatch.setattr(descriptors, "_limiter", descriptors._Limiter())
    data = [noise(tmp_path / f"{number:02}.tar", 10) for number in range(30)]
    files = files_of(tmp_path)
    assert [file.read(0, 10) for file in files * 2] == data * 2
    assert sum(len(file._stored._opened) for file in files) == 10


def test_the_room_of_an_evicted_entry_is_given_back_when_it_is_idle(web, served, monkeypatch):
    monkeypatch.setattr(descriptors, "_limiter", descriptors._Limiter())
    first, second = files_of(web.url + "/{0..1}.bin", cache_size=ROOM)
    first.read(0, 1)
    later = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 20)
    monkeypatch.setattr(descriptors, "time", later)
    second.read(0, 1)
    assert (len(first._stored._opened), len(second._stored._opened)) == (0, 1)


def test_without_a_usable_folder_remote_files_are_read_with_one_warning(tmp_path, web, served):
    files = files_of(web.url + "/{0..2}.bin", cache_dir=tmp_path / "9.bin" / "cache")
    with pytest.warns(UserWarning, match="can't write to the cache .* fetched again") as warned:
        assert [file.read(5, 10) for file in files] == [data[5:15] for data in served[:3]]
    assert len(warned) == 1


@pytest.mark.linux
def test_on_a_small_or_full_disk(tmp_path, web, cache_dir):
    for number in range(8):
        noise(tmp_path / f"{number}.bin", 300_000)
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(bytes(200_000)))
    source = f"""
cache = pathlib.Path(os.environ["ALOADER_CACHE"])
files = files_of("{web.url}/{{0..7}}.bin", cache_size=1 << 40)
def read(files):
    for file in files:
        assert whole(file) == pathlib.Path(os.path.basename(file.name)).read_bytes()

read(files)  # It evicts before the disk is full, whatever the limit.
assert 300_000 <= stored_bytes(cache) <= 0.9 * (1 << 20)

for entry in cache.glob("entries/*/*"):
    entry.unlink()
with open(cache / "other", "wb", buffering=0) as other:
    other.write(bytes(1 << 20))
with warnings.catch_warnings(record=True, action="always") as warned:
    read(files)
print(*(warning.message for warning in warned), sep="\\n")
try:
    file_at("a.bin.gz").read(0, 1)
except OSError as error:
    print(error)
assert entries(cache) == drafts(cache) == []

os.unlink(cache / "other")
assert file_at("a.bin.gz").read(0, 200_000) == bytes(200_000)
"""
    mount = 'mount -t tmpfs -o size=1m tmpfs "$ALOADER_CACHE" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    warning, error = run_script(tmp_path, _TOOLS + source, prefix=prefix)[0].splitlines()
    cause = f"can't write to the cache in '{cache_dir}' (No space left on device)"
    assert warning.startswith(f"{cause}, so remote data is fetched again")
    assert error.startswith(f"[Errno 28] {cause}, and '{tmp_path}/a.bin.gz' can't be read")


def test_threads_that_want_one_chunk_download_it_once(tmp_path, web):
    data = noise(tmp_path / "a.bin", CHUNK + 10)
    file = file_at(f"{web.url}/a.bin")
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: file.read(CHUNK - 5, 10), range(16))) == {data[-15:-5]}
    assert web.bytes_sent == len(data)


def together(tmp_path, gate, source, count=3):
    """Run scripts that each have ``files``, and start the source at the same moment."""
    start = f"gate = Gate({str(tmp_path / 'gate')!r}); gate.note(0); gate.wait()\n"
    with contextlib.ExitStack() as stack:
        processes = []
        for number in range(count):
            (folder := tmp_path / f"process{number}").mkdir()
            processes.append(stack.enter_context(started(folder, _TOOLS + start + source)))
        eventually(lambda: len(gate.notes()) == count)
        gate.open()
        assert [process.communicate(timeout=120) for process in processes] == [("", "")] * count


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_processes_download_each_file_once(tmp_path, web, served, gate, cache_dir, ending):
    for number, data in enumerate(served):
        (tmp_path / f"{number}.bin.gz").write_bytes(gzip.compress(data))
    web.latency = 0.02
    source = f"""
for number, file in enumerate(files_of("{web.url}/{{0..9}}.bin{ending}")):
    assert file.read(0, {SIZE}) == pathlib.Path(f"../{{number}}.bin").read_bytes()
"""
    together(tmp_path, gate, source)
    assert sorted(downloads(web)) == [f"{number}.bin{ending}" for number in range(10)]
    assert not drafts(cache_dir)


def test_processes_that_keep_evicting_each_others_entries(tmp_path, web, served, gate, cache_dir):
    for number, data in enumerate(served):
        (tmp_path / f"{number}.bin.gz").write_bytes(gzip.compress(data))
    source = f"""
import copy, random
from concurrent.futures import ThreadPoolExecutor
files = files_of("{web.url}/{{0..4}}.bin{{,.gz}}", cache_size={3 * ROOM})
def read(file):
    file = copy.deepcopy(file)  # With no descriptors.
    file.read_ahead(0, {SIZE})
    name = os.path.basename(file.name).removesuffix(".gz")
    assert file.read(0, {SIZE}) == pathlib.Path("..", name).read_bytes()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(read, random.Random(os.getcwd()[-1]).choices(files, k=150)))
finish_reading_ahead()
"""
    together(tmp_path, gate, source)
    assert not drafts(cache_dir)
    whole(file_at(f"{web.url}/9.bin", cache_size=3 * ROOM))
    assert stored_bytes(cache_dir) <= 3 * ROOM


@pytest.mark.parametrize("successor", ["the same file", "another file"])
def test_a_killed_downloader_leaves_nothing_bad(tmp_path, web, served, cache_dir, successor):
    data, killed = noise(tmp_path / "a.bin", 3 * CHUNK), threading.Event()
    web.fail("cut")
    web.before = lambda asked: (asked.method, len(web.gets)) == ("GET", 2) and not killed.wait(60)
    source = _TOOLS + f"file_at('{web.url}/a.bin').local_path()"
    with started(tmp_path, source) as process, ThreadPoolExecutor(1) as pool:
        eventually(lambda: len(web.gets) == 2)
        [draft] = cache_dir.glob("drafts/*.draft")
        assert 0 < draft.stat().st_size < len(data)
        assert not entries(cache_dir)
        name, data = ("a.bin", data) if successor == "the same file" else ("0.bin", served[0])
        file = file_at(f"{web.url}/{name}")
        waiting = pool.submit(file.local_path) if successor == "the same file" else None
        process.kill()
        process.wait()
        killed.set()
        assert Path(waiting.result() if waiting else file.local_path()).read_bytes() == data
    assert (len(entries(cache_dir)), drafts(cache_dir)) == (1, [])


def test_a_read_ahead_brings_just_its_range(tmp_path, web):
    data = noise(tmp_path / "a.bin", 2 * CHUNK + 10)
    file = file_at(f"{web.url}/a.bin")
    for _ in range(2):
        file.read_ahead(CHUNK + 1, CHUNK)
    finish_reading_ahead()
    assert web.bytes_sent == CHUNK + 10
    assert file.read(CHUNK, CHUNK + 10) == data[CHUNK:]
    assert web.bytes_sent == CHUNK + 10


def test_a_read_ahead_evicts_only_what_is_not_in_use(web, served, cache_dir, monkeypatch):
    monkeypatch.setattr("aloader.storage.cache.TOUCH_INTERVAL", 600)
    files = files_of(web.url + "/{0..9}.bin", cache_size=3 * ROOM)
    whole(files[0]), whole(files[1])
    age(cache_dir)
    web.reset()
    for file in files[1:]:
        file.read_ahead(0, SIZE)
    finish_reading_ahead()
    assert len(downloads(web)) <= 2
    assert whole(files[1]) == served[1]
    assert not web.gets
    assert stored_bytes(cache_dir) <= 3 * ROOM


def test_a_failed_read_ahead_is_silent_and_the_read_tries_again(web, served):
    file = file_at(f"{web.url}/0.bin")
    web.fail(403)
    file.read_ahead(0, SIZE)
    finish_reading_ahead()
    assert file.read(0, SIZE) == served[0]
    assert len(web.gets) == 2
