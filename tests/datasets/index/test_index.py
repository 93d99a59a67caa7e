"""The index and the base class, mostly through tar shards."""

import asyncio
import dataclasses
import gzip
import hashlib
import io
import os
import pickle
import shutil
import sys
import threading
import tracemalloc
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import aloader
from aloader import DataError
from aloader.datasets.formats import base
from aloader.datasets.formats.tar.dataset import TarShards
from aloader.datasets.formats.tar.scan import TarScanner
from aloader.datasets.index import build, cache, parallel
from aloader.datasets.index.scanner import Piece, Scanner, Summary
from aloader.storage import Storage, find_files
from tests.datasets.formats.tars import everything, samples_for, write_shard
from tests.datasets.index.scanners import Meeting
from tests.scripts import run_script, started
from tests.storage.support import QUICK

SAVED = "_index-tar-2a0c022c.aloader"


@pytest.fixture
def scans(monkeypatch):
    """The base names of the files scanned so far."""
    names, real = [], TarScanner.scan
    monkeypatch.setattr(parallel, "default_workers", lambda: 1)
    monkeypatch.setattr(
        TarScanner,
        "scan",
        lambda self, file: names.append(Path(file.name).name) or real(self, file),
    )
    return names


@pytest.fixture
def data(tmp_path):
    for n in range(3):
        write_shard(tmp_path / "data" / f"{n}.tar", range(10 * n, 10 * n + 10))
    return tmp_path / "data"


def indexed_by(scanner, source):
    storage = Storage()
    return build.open_index(find_files(source, storage, bool), scanner, storage, False)


def copied(data, name="copy"):
    """As on another machine: another path, and other times."""
    return shutil.copytree(data, data.with_name(name), copy_function=shutil.copy)


def rewrite(path, content):
    later = path.stat().st_mtime_ns + 10**9
    path.write_bytes(content)
    os.utime(path, ns=(later, later))


def test_indices_and_repr(data):
    dataset = TarShards(data)
    assert [dataset[i]["cls"] for i in (0, 9, 10, -1, -30, np.int8(29))] == [0, 9, 10, 29, 0, 29]
    for bad in (30, -31):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for 30"):
            dataset[bad]
    with pytest.raises(TypeError):
        dataset[1.0]
    assert repr(dataset) == f"<TarShards '{data}/0.tar' and 2 more: 30 samples>"
    assert everything(pickle.loads(pickle.dumps(dataset))) == samples_for(range(30))


@pytest.mark.parametrize("option", [{"window": 0}, {"progress": "yes"}, {"colour": 1}])
def test_a_bad_option_is_named(data, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        TarShards(data, **option)


def test_only_files_that_changed_are_scanned_again(data, scans, cache_dir):
    TarShards(data)
    assert everything(TarShards(data, decode=False))[0]["cls"] == b"0"
    assert len(TarShards(data / "1.tar")) == 10
    assert scans == ["0.tar", "1.tar", "2.tar"]
    rewrite(data / "1.tar", write_shard(data.parent / "new", range(50, 60)).read_bytes())
    assert everything(TarShards(data))[10:20] == samples_for(range(50, 60))
    assert scans[3:] == ["1.tar"]
    assert len([*cache_dir.glob("index/*.part")]) == 3
    assert sorted(os.listdir(data)) == ["0.tar", "1.tar", "2.tar"]


def test_a_damaged_part_is_made_again(data, scans, cache_dir):
    TarShards(data / "0.tar")
    [path] = cache_dir.glob("index/*.part")
    good = path.read_bytes()
    spoiled = [good[:cut] for cut in (0, 7, 8, 11, len(good) - 1)] + [good + b"\0"]
    for place in [*range(0, len(good), 17), *range(len(good) - 12, len(good))]:
        spoiled.append(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
    for count, bad in enumerate(spoiled, 2):
        path.write_bytes(bad)
        assert everything(TarShards(data / "0.tar")) == samples_for(range(10))
        assert (len(scans), path.read_bytes()) == (count, good)


@dataclasses.dataclass(frozen=True)
class Counting(Scanner):
    pieces: int
    name, version = "counting", 1
    arrays: ClassVar = {"odd": "u1", "numbers": "<i8"}

    def scan(self, file):
        for n in range(self.pieces):
            yield Piece(n, {"numbers": np.full(1 << 16, n), "odd": [self.version] * 3})
        return Summary(self.pieces, file.size, {})


def test_other_options_or_another_version_make_another_index(data, monkeypatch):
    assert indexed_by(Counting(1), data).of(2, "odd").tolist() == [1] * 3
    assert indexed_by(Counting(2), data).of(2, "odd").tolist() == [1] * 6
    monkeypatch.setattr(Counting, "version", 2)
    assert indexed_by(Counting(2), data).of(2, "odd").tolist() == [2] * 6


def test_a_large_index_is_built_and_opened_in_bounded_memory(data):
    tracemalloc.start()
    try:
        numbers = indexed_by(Counting(80), data / "0.tar").arrays["numbers"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 << 20 < 32 << 20 < numbers.nbytes
    assert numbers[:: 1 << 16].tolist() == [*range(80)]


def test_a_mapped_index_is_checked_replaced_and_read_by_workers(data, cache_dir, monkeypatch):
    monkeypatch.setattr(build, "_MAPPED_BYTES", 0)
    TarShards(data)
    [path] = cache_dir.glob("index/*.whole")
    path.write_bytes(b"\1" + path.read_bytes()[1:])
    assert everything(TarShards(data)) == samples_for(range(30))
    rewrite(data / "2.tar", (data / "0.tar").read_bytes())
    with aloader.Loader(TarShards(data), 30, workers=1) as loader:
        assert next(iter(loader))["cls"].tolist() == [*range(20), *range(10)]
    assert len([*cache_dir.glob("index/*.whole")]) == 1


def test_it_opens_with_a_cache_that_cannot_be_made(data, monkeypatch):
    monkeypatch.setattr(build, "_MAPPED_BYTES", 0)
    assert everything(TarShards(data, cache_dir=data / "0.tar" / "x")) == samples_for(range(30))


def test_it_opens_with_a_full_cache_disk(data, cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "open", lambda *_: open("/dev/full", "wb"), raising=False)  # noqa: SIM115
    assert everything(TarShards(data)) == samples_for(range(30))
    assert not [*cache_dir.glob("index/*.part")]


def test_the_error_is_that_of_the_first_bad_file_and_good_parts_are_kept(data, scans):
    good = (data / "1.tar").read_bytes()
    for name in ("1.tar", "2.tar"):
        rewrite(data / name, good[:1024])
    with pytest.raises(DataError, match=r"1\.tar', offset 1024"):
        TarShards(data)
    for name in ("1.tar", "2.tar"):
        rewrite(data / name, good)
    assert len(TarShards(data)) == 30
    assert scans == ["0.tar", "1.tar", "1.tar", "2.tar"]


@pytest.fixture
def two_cpus(monkeypatch):
    monkeypatch.setattr(parallel, "default_workers", lambda: 2)


@pytest.mark.parametrize("then", ["finish", "die"])
def test_slow_scans_run_in_two_processes_at_once(data, tmp_path, two_cpus, then):
    found = indexed_by(Meeting(str(tmp_path / "met"), os.getpid(), then), data / "{0..1}.tar")
    first, second = found.of(0, "pids").tolist(), found.of(1, "pids").tolist()
    assert first == [os.getpid()]
    assert len(second) == 1
    assert (second == first) == (then == "die")


def test_an_error_in_another_process_is_raised_here(data, tmp_path, two_cpus):
    with pytest.raises(DataError, match=r"1\.tar is bad"):
        indexed_by(Meeting(str(tmp_path / "met"), os.getpid(), "raise"), data)


def test_an_interrupt_stops_a_scan_that_is_stuck_in_another_process(data, tmp_path, two_cpus):
    with pytest.raises(KeyboardInterrupt):
        indexed_by(Meeting(str(tmp_path / "met"), os.getpid(), "interrupt"), data)


def test_a_quick_scan_starts_no_process(data, two_cpus, monkeypatch):
    made = []
    monkeypatch.setattr(parallel, "_PROCESS_DELAY", 60)
    monkeypatch.setattr(parallel, "ScanProcess", lambda: made.append(1))
    assert len(TarShards(data)) == 30
    assert not made


def test_a_script_with_no_main_guard_runs_once(data, tmp_path):
    source = """
        from aloader.datasets.index import parallel
        from tests.datasets.index.scanners import Meeting
        from aloader.datasets.index.build import open_index
        from aloader.storage import Storage, find_files
        parallel.default_workers = lambda: 2
        os.register_at_fork(before=lambda: print("forked"))
        with open("runs", "a") as runs:
            runs.write("ran")
        files = find_files("data", Storage(), bool)
        found = open_index(files, Meeting("met", os.getpid(), "finish"), Storage(), None)
        print(len(set(found.arrays["pids"])))
    """
    assert run_script(tmp_path, source)[0] == "2\n"
    assert (tmp_path / "runs").read_text() == "ran"


def test_ranks_that_start_together_scan_once(data, tmp_path):
    source = """
        from aloader.datasets.index import cache
        from aloader.datasets.index import parallel
        from aloader.datasets.formats.tar import scan as tar_scan
        from aloader.datasets.formats.tar import dataset
        parallel.default_workers = lambda: 1
        lock, scan = cache.IndexCache.lock, tar_scan.TarScanner.scan

        def arrive(self):
            Path(f"../came-{os.getpid()}").touch()
            return lock(self)

        def slow(self, file):
            eventually(lambda: len([*Path("..").glob("came-*")]) == 3)
            print("scan")
            return scan(self, file)

        cache.IndexCache.lock, tar_scan.TarScanner.scan = arrive, slow
        print(sum(sample["cls"] for sample in dataset.TarShards("../data")))
    """
    for name in "abc":
        (tmp_path / name).mkdir()
    with (
        started(tmp_path / "a", source) as a,
        started(tmp_path / "b", source) as b,
        started(tmp_path / "c", source) as c,
    ):
        results = sorted(rank.communicate(timeout=120) for rank in (a, b, c))
    assert results == [("435\n", ""), ("435\n", ""), ("scan\n" * 3 + "435\n", "")]


@pytest.mark.parametrize("next_source", ["", "0.tar"], ids=["same dataset", "another"])
def test_the_next_scan_removes_what_a_killed_one_left(data, tmp_path, cache_dir, next_source):
    source = """
        import threading
        from aloader.datasets.index import parallel
        from aloader.datasets.formats.tar import scan as tar_scan
        parallel.default_workers = lambda: 1

        def stuck(self, file):
            print("scanning", flush=True)
            yield threading.Event().wait()

        tar_scan.TarScanner.scan = stuck
        aloader.TarShards("data")
    """

    def left():
        return sorted(p.suffix for p in (cache_dir / "index").iterdir() if p.suffix != ".part")

    with started(tmp_path, source) as process:
        assert process.stdout.readline() == "scanning\n"
        TarShards(data / "1.tar")
        assert left() == [".draft", ".lock"]  # They are in use.
        process.kill()
        process.wait()
    TarShards(data / next_source)
    assert left() == []


async def test_opening_on_threads(data, scans):
    datasets = await asyncio.gather(*(asyncio.to_thread(TarShards, data) for _ in range(4)))
    assert [everything(dataset) for dataset in datasets] == [samples_for(range(30))] * 4
    assert scans == ["0.tar", "1.tar", "2.tar"]


@pytest.mark.parametrize(
    ("progress", "terminal", "delay", "shown"),
    [
        (None, True, 0, True),
        (None, True, 60, False),
        (None, False, 0, False),
        (False, True, 0, False),
        (True, False, 60, True),
    ],
)
def test_when_the_bar_shows(data, monkeypatch, progress, terminal, delay, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("aloader._util.progress._BAR_DELAY", delay)
    TarShards(data, progress=progress)
    assert "Indexing: 100%" in screen.getvalue() if shown else not screen.getvalue()


def test_an_interrupt_while_the_bar_is_drawn_stops_the_other_threads(data, web, monkeypatch):
    from tqdm import tqdm

    interrupted = threading.Event()

    def display(self, *args, **options):
        if (
            self.n
            and threading.current_thread() is threading.main_thread()
            and not interrupted.is_set()
        ):
            interrupted.set()
            raise KeyboardInterrupt

    def scan(self, file, real=TarScanner.scan):
        if threading.current_thread() is not threading.main_thread():
            interrupted.wait(60)
        return real(self, file)

    monkeypatch.setattr(parallel, "default_workers", lambda: 1)
    monkeypatch.setattr(parallel, "_REMOTE_THREADS", 2)
    monkeypatch.setattr(TarScanner, "scan", scan)
    monkeypatch.setattr(tqdm, "display", display)
    monkeypatch.setattr(tqdm, "update", lambda self, n: (setattr(self, "n", 1), self.refresh()))
    with pytest.raises(KeyboardInterrupt):
        TarShards(web.url + "/data/{0..2}.tar", progress=True)


def test_without_tqdm_there_is_no_bar(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tqdm"):
        TarShards(data, progress=True)
    monkeypatch.setattr(sys, "stderr", type("Terminal", (), {"isatty": lambda _: True})())
    assert len(TarShards(data)) == 30


def test_blocks_and_windows(data, web, monkeypatch):
    ends, window = TarShards(data).blocks()[:2]
    assert (ends.tolist(), ends.dtype, window) == ([10, 20, 30], np.int64, None)
    assert TarShards(data, window=2).blocks().window == 2
    assert TarShards(web.url + "/data/{0..2}.tar").blocks().window == 8

    assert base.BLOCK_BYTES == 32 << 20
    monkeypatch.setattr(base, "BLOCK_BYTES", 10_000)
    (data / "2.tar.gz").write_bytes(gzip.compress((data / "2.tar").read_bytes()))
    dataset, asked = TarShards([data / "0.tar", data / "2.tar.gz"]), []
    assert (dataset.blocks().ends.tolist(), dataset.blocks().window) == ([5, 10, 20], 8)
    monkeypatch.setattr(dataset, "_fetch", lambda *span: asked.append(span))
    dataset.read_ahead([2, 0, 1])
    assert asked == [(1, 0, 30720), (0, 0, 10240), (0, 10240, 20480)]


def test_the_stored_formats_never_change(tmp_path):
    """A change here needs a new version: in the magic numbers, or in the scanner."""
    path = write_shard(tmp_path / "a.tar", range(3), 5000)
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "28dfe30977e67506"
    assert TarShards(path)._save_index() == [str(tmp_path / SAVED)]
    pinned = Path(__file__).parent / "tar-1-tidy.aloader"
    assert (tmp_path / SAVED).read_bytes() == pinned.read_bytes()


def test_an_index_from_before_litter_was_ignored_spares_the_scan(tmp_path, scans):
    path = write_shard(tmp_path / "a.tar", range(3), 5000)
    (tmp_path / SAVED).write_bytes((Path(__file__).parent / "tar-1.aloader").read_bytes())
    assert everything(TarShards(path)) == samples_for(range(3), 5000)
    assert not scans


def test_a_saved_index_spares_another_machine_the_scan(data, scans):
    (data / "2.tar.gz").write_bytes(gzip.compress((data / "2.tar").read_bytes()))
    (data / "2.tar").unlink()
    write_shard(data / "more" / "3.tar", range(30, 40), 10)
    TarShards(data / "0.tar")._save_index()
    rest = TarShards([data / "1.tar", data / "2.tar.gz", data / "more"])
    assert rest._save_index() == [str(data / SAVED), str(data / "more" / SAVED)]
    del scans[:]
    copy = copied(data)
    for _ in range(2):
        assert everything(TarShards(copy)) == samples_for(range(40))
    assert not scans


@pytest.mark.parametrize("store", ["web", "bucket"])
def test_a_saved_index_spares_the_download(tmp_path, scans, web, bucket, store):
    for n in range(2):
        write_shard(tmp_path / "data" / f"{n}.tar", range(10 * n, 10 * n + 10), 100_000)
    TarShards(tmp_path / "data")._save_index()
    del scans[:]
    server = web if store == "web" else bucket
    if store == "web":
        dataset = TarShards(server.url + "/data/{0..1}.tar")
        assert server.bytes_sent < 50_000
    else:
        server.upload(tmp_path)
        dataset = TarShards(server.url + "/data/", storage_options=server.options)
    assert everything(dataset) == samples_for(range(20), 100_000)
    assert not scans


def test_an_index_can_be_saved_in_a_bucket(data, bucket, tmp_path, scans):
    bucket.upload(data, "d/")
    options = {"storage_options": bucket.options}
    assert TarShards(f"{bucket.url}/d/", **options)._save_index() == [f"{bucket.url}/d/{SAVED}"]
    other = TarShards(f"{bucket.url}/d/", cache_dir=tmp_path / "other", **options)
    assert everything(other) == samples_for(range(30))
    assert len(scans) == 3


@pytest.mark.parametrize("size", [10, 200_000])
def test_a_file_made_again_at_the_same_size_is_noticed_on_opening(data, scans, size):
    write_shard(data / "1.tar", range(10, 20), size)
    TarShards(data)._save_index()
    del scans[:]
    write_shard((copy := copied(data)) / "1.tar", range(50, 60), size)
    write_shard(copy / "2.tar", range(20, 40))
    assert [s["__key__"] for s in everything(TarShards(copy))[10::10]] == ["0050", "0020", "0030"]
    assert scans == ["1.tar", "2.tar"]


@pytest.mark.parametrize("remote", [False, True])
def test_a_change_that_opening_misses_is_an_error_and_then_mended(tmp_path, web, remote):
    path = write_shard(tmp_path / "data" / "a.tar", range(10), 200_000)
    TarShards(path)._save_index()
    changed = path.read_bytes().replace(b"0003.bin", b"0030.bin").replace(b"0003.cls", b"0030.cls")
    rewrite(copied(path.parent) / "a.tar", changed)
    rewrite(path, changed)
    assert TarShards(path)[3]["__key__"] == "0030"

    source = web.url + "/copy/a.tar" if remote else tmp_path / "copy"
    dataset = TarShards(source)
    assert dataset[1] == samples_for([1], 200_000)[0]
    with pytest.raises(DataError, match=r"a\.tar' has changed between offsets.*Open the dataset"):
        dataset[3]
    assert TarShards(source)[3]["__key__"] == "0030"


@pytest.mark.parametrize("saved", ["no", "here", "elsewhere"])
def test_a_file_replaced_by_one_of_equal_size_and_time_is_scanned_again(tmp_path, saved):
    path = write_shard(tmp_path / "data" / "a.tar", range(10), 200_000)
    if saved != "no":
        TarShards(path)._save_index()
    if saved == "elsewhere":
        path = copied(path.parent) / "a.tar"
    assert TarShards(path)[3]["__key__"] == "0003"
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"0003.", b"0030."))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert TarShards(path)[3]["__key__"] == "0030"


def test_a_saved_index_serves_data_that_is_moved_or_copied_again(data, scans, tmp_path):
    TarShards(data)._save_index()
    del scans[:]
    for _ in range(2):
        assert everything(TarShards(copied(data))) == samples_for(range(30))
        shutil.rmtree(tmp_path / "copy")
    assert everything(TarShards(data.rename(tmp_path / "moved"))) == samples_for(range(30))
    assert not scans


def test_an_outage_is_not_taken_for_a_missing_index(data, web, scans):
    web.before = lambda request: request.path.endswith(SAVED) and 503
    with pytest.raises(ConnectionError, match=SAVED):
        TarShards(web.url + "/data/0.tar", storage_options=QUICK)
    assert not scans


def test_an_outage_in_another_process_is_not_waited_out_again(data, tmp_path, two_cpus):
    with pytest.raises(ConnectionError, match="out of reach"):
        indexed_by(Meeting(str(tmp_path / "met"), os.getpid(), "outage"), data / "{0..1}.tar")


def test_saving_never_passes_on_what_was_borrowed(tmp_path):
    path = write_shard(tmp_path / "data" / "a.tar", range(10), 200_000)
    TarShards(path)._save_index()
    copy = copied(path.parent)
    rewrite(copy / "a.tar", path.read_bytes().replace(b"0003.", b"0030."))
    TarShards(copy)._save_index()
    assert TarShards(copied(copy, "third"))[3]["__key__"] == "0030"


def test_checked_reads_of_any_range_equal_plain_ones(data):
    TarShards(data)._save_index()
    dataset, content = TarShards(copied(data)), (data / "1.tar").read_bytes()
    assert len(dataset._index.borrowed) == 3
    edges = [0, 1, 4095, 4096, 4097, 28672, len(content) - 1, len(content)]
    for start in edges:
        for end in edges[edges.index(start) :]:
            assert dataset._read(1, start, end - start) == content[start:end]


def test_a_damaged_saved_index_is_ignored(data, tmp_path):
    TarShards(data)._save_index()
    good = (data / SAVED).read_bytes()
    spoiled = [good[:cut] for cut in (0, 8, 20, len(good) - 1)] + [b"<html>" * 99]
    for place in [*range(0, 80, 2), *range(80, len(good), 101)]:
        spoiled.append(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
    for count, bad in enumerate(spoiled):
        rewrite(data / SAVED, bad)
        dataset = TarShards(data, cache_dir=tmp_path / str(count))
        assert everything(dataset) == samples_for(range(30))
    dataset._save_index()
    assert (data / SAVED).read_bytes() == good
