"""An outage gets the documented retries, once, however it is worded."""

import io
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from obstore.exceptions import GenericError

import aloader
from aloader.storage import buckets, cache, retries
from tests.storage.servers import WebServer
from tests.storage.support import QUICK, as_s3, file_at, noise, whole


@pytest.mark.parametrize("store", ["web", "s3"])
async def test_read_bytes_outlasts_a_restart_even_in_a_new_process(tmp_path, pauses, store):
    data = noise(tmp_path / "bucket" / "a.bin", 10)
    with socket.socket() as down:
        down.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        down.bind(("127.0.0.1", 0))
        port, servers = down.getsockname()[1], []
        root = f"http://127.0.0.1:{port}"

        def sleep(seconds):
            pauses.append(seconds)
            if len(pauses) == 10:
                down.close()
                servers.append(WebServer(tmp_path, port=port).__enter__())

        retries.time.sleep = sleep
        url, options = (f"{root}/", None) if store == "web" else ("s3://", as_s3(root))
        try:
            assert await aloader.read_bytes(f"{url}bucket/a.bin", storage_options=options) == data
        finally:
            for server in servers:
                server.__exit__()


def test_opening_waits_for_a_server_that_has_answered(tmp_path, pauses):
    noise(tmp_path / "a.bin", 10)
    with WebServer(tmp_path) as web:
        file_at(f"{web.url}/a.bin")
    with pytest.raises(ConnectionError, match=r"refused \(tried 11 times"):
        file_at(f"{web.url}/a.bin", {"retry_config": {}})


def test_an_error_in_new_words_is_tried_again(web, pauses, monkeypatch):
    def head(store, path):
        raise GenericError("the wire went quiet")

    monkeypatch.setitem(buckets._ACTIONS, "head", head)
    with pytest.raises(ConnectionError, match=r"went quiet \(tried 4 times"):
        file_at("s3://bucket/a.bin", as_s3(web.url))


@pytest.mark.parametrize("name", ["InvalidCertificate", "status code: 404", "metadata/identity"])
def test_words_in_a_key_do_not_end_the_tries(tmp_path, web, name):
    data = noise(tmp_path / "bucket" / name, 10)
    file = file_at(f"s3://bucket/{name}", as_s3(web.url))
    web.fail("drop", "drop", "drop")
    assert whole(file) == data


@pytest.mark.parametrize(("asked", "paused"), [("7", 7), ("9999", 180)])
def test_the_pause_that_a_server_asks_for_is_kept(tmp_path, web, pauses, asked, paused):
    data, web.headers = noise(tmp_path / "a.bin", 10), {"Retry-After": asked}
    web.fail(429)
    assert whole(file_at(f"{web.url}/a.bin")) == data
    assert pauses == [pytest.approx(paused, abs=5)]


@pytest.mark.parametrize("name", ["a.bin", "a.bin.gz"])
def test_readers_of_one_chunk_wait_out_an_outage_together(tmp_path, web, pauses, monkeypatch, name):
    noise(tmp_path / name, 10)
    file = file_at(f"{web.url}/{name}", {"retry_config": {"backoff": {"base": 1}}})
    queued, locked = threading.Barrier(4), cache.locked
    arrived = threading.local()

    def arrive(*args):
        if not vars(arrived):
            arrived.once = queued.wait(60)
        return locked(*args)

    clock = types.SimpleNamespace(monotonic=retries.time.monotonic)
    monkeypatch.setattr(cache, "time", clock), monkeypatch.setattr(cache, "locked", arrive)
    web.before = lambda _: 503
    with ThreadPoolExecutor(4) as pool:
        reads = [pool.submit(file.read, 0, 1) for _ in range(4)]
    assert all(isinstance(read.exception(), ConnectionError) for read in reads)
    assert 10 * 0.05 <= sum(pauses) <= 10 * 0.1


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.parquet"])
def test_an_outage_is_not_taken_for_a_damaged_file(tmp_path, web, name):
    out, values = io.BytesIO(), np.arange(100)
    if name == "a.parquet":
        pq.write_table(pa.table({"x": values}), out)
    else:
        (np.save if name == "a.npy" else np.savez_compressed)(out, values)
    (tmp_path / name).write_bytes(out.getvalue())
    options = {"storage_options": QUICK, "cache_size": 0}
    dataset = aloader.open_dataset(f"{web.url}/{name}", **options)
    web.before = lambda request: request.method == "GET" and 503
    with pytest.raises(ConnectionError, match="503"):
        dataset[0]
    with pytest.raises(ConnectionError, match="503"):
        aloader.open_dataset(f"{web.url}/{name}", cache_dir=tmp_path / "other", **options)
