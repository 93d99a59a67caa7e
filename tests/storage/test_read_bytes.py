import asyncio
import os
import threading

import pytest

import aloader
from aloader import DataError, read_bytes
from aloader.storage.remote import CHUNK
from tests.scripts import run_script
from tests.storage.support import QUICK, drafts, entries, noise
from tests.support import Awaited, collect, soon


@pytest.fixture(params=["disk", "web", "bucket"])
def place(request, tmp_path, _moto):  # So that moto starts before the check for leaks does.
    """A function that gives a place with the files of ``tmp_path``, and the options for it."""
    server = None if request.param == "disk" else request.getfixturevalue(request.param)

    def publish():
        if request.param == "bucket":
            server.upload(tmp_path)
        return server.url if server else str(tmp_path), getattr(server, "options", None)

    return publish


async def test_the_bytes_are_as_stored_and_never_out_of_date(tmp_path, place):
    for seed in range(2):
        sizes = {"empty": 0, "a.gz": 100, "{1,2}[1]": 5, "large": CHUNK + 1}
        data = [noise(tmp_path / name, size, seed) for name, size in sizes.items()]
        root, options = place()
        reads = (read_bytes(f"{root}/{name}", storage_options=options) for name in sizes)
        assert await asyncio.gather(*reads) == data
    with pytest.raises(FileNotFoundError, match="missing"):
        await read_bytes(f"{root}/missing", storage_options=options)


async def test_an_async_dataset_reads_in_workers(tmp_path, place, workers):
    data = [noise(tmp_path / f"{number}.bin", 100) for number in range(24)]
    root, options = place()
    dataset = Awaited(24, lambda n: aloader.read_bytes(f"{root}/{n}.bin", storage_options=options))
    async with aloader.Loader(dataset, 8, workers=workers) as loader:
        assert await collect(loader) == [data[:8], data[8:16], data[16:]]


async def test_a_folder_or_a_bucket_is_not_an_empty_file(tmp_path, bucket):
    bucket.put("d/", b"")
    for folder in tmp_path, bucket.url, f"{bucket.url}/d/":
        with pytest.raises(IsADirectoryError):
            await read_bytes(folder, storage_options=bucket.options)
    with pytest.raises(TypeError, match="path_or_url must be a path or a URL, not int"):
        await read_bytes(3)


@pytest.mark.parametrize("lacks", ["", "Range", "Content-Length"])
async def test_a_large_object_is_checked_and_cached(tmp_path, web, lacks):
    data, web.lacks = noise(tmp_path / "a.bin", 9 * CHUNK + 1), {lacks}
    web.fail(503, "cut", "drop")
    assert await read_bytes(f"{web.url}/a.bin", storage_options=QUICK) == data
    web.reset()
    assert await read_bytes(f"{web.url}/a.bin") == data
    # With no length and no version from the server, only the content tells whether it changed.
    assert lacks == "Content-Length" or not web.gets


async def test_the_cache_can_be_moved_or_left_out(tmp_path, web, cache_dir):
    data = noise(tmp_path / "a.bin", 100)
    assert await read_bytes(f"{web.url}/a.bin", cache_size=0) == data
    assert await read_bytes(f"{web.url}/a.bin", cache_dir=tmp_path / "other") == data
    assert (os.listdir(cache_dir), len(entries(tmp_path / "other"))) == ([], 1)


async def test_a_download_that_keeps_failing_is_an_error(tmp_path, web, caplog):
    noise(tmp_path / "a.bin", 2 * CHUNK)
    web.before = lambda request: request.method == "GET" and 503
    with pytest.raises(DataError, match=r"a\.bin': the server answered 503"):
        await read_bytes(f"{web.url}/a.bin", storage_options=QUICK)
    assert not caplog.records


async def test_reads_overlap_and_a_cancelled_one_leaves_nothing(tmp_path, web, cache_dir):
    data, released = [noise(tmp_path / f"{n}.bin", 100) for n in range(40)], threading.Event()
    web.before = lambda request: request.method == "GET" and not released.wait(60)
    reads = [asyncio.create_task(read_bytes(f"{web.url}/{n}.bin")) for n in range(40)]
    await soon(lambda: len(web.gets) == 40)
    reads[0].cancel()
    with pytest.raises(asyncio.CancelledError):
        await reads[0]
    released.set()
    assert await asyncio.gather(*reads[1:]) == data[1:]
    assert await read_bytes(f"{web.url}/0.bin") == data[0]
    await soon(lambda: not drafts(cache_dir))
    assert len(web.gets) == 40


@pytest.mark.posix
async def test_a_local_read_leaves_the_loop_free(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    read = asyncio.create_task(read_bytes(tmp_path / "pipe"))
    await asyncio.sleep(0)
    await asyncio.to_thread((tmp_path / "pipe").write_bytes, b"late")
    assert await read == b"late"


@pytest.mark.parametrize("server", ["answers", "is stuck"])
def test_a_program_exits_cleanly_with_downloads_under_way(tmp_path, web, loop_module, server):
    for number in range(64):
        noise(tmp_path / f"{number}.bin", 100_000)
    ended = threading.Event()
    web.before = lambda asked: (
        server == "is stuck" and asked.path != "0.bin" and not ended.wait(170)
    )
    source = f"""
    async def main():
        reads = [asyncio.create_task(aloader.read_bytes(f"{web.url}/{{n}}.bin")) for n in range(64)]
        print(len(await reads[0]))
    run(main())
    """
    try:
        assert run_script(tmp_path, source, loop_module)[0] == "100000\n"
    finally:
        ended.set()
