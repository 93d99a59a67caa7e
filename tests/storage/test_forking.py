"""Remote data in forked children, whose copy of obstore has no threads."""

import psutil
import pytest

from aloader.storage.locks import locked
from tests.datasets.formats.tars import write_shard
from tests.scripts import run_script, started
from tests.storage.support import as_s3, noise
from tests.support import eventually

pytestmark = pytest.mark.linux
# Python 3.12 warns of any fork in a process that has threads.
_FORKS = """
import multiprocessing, warnings
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
fork = multiprocessing.get_context("fork")
"""


def test_torchs_data_loader_reads_remote_shards(tmp_path, web, bucket):
    for number in range(4):
        write_shard(tmp_path / f"{number}.tar", range(10 * number, 10 * number + 10))
    bucket.upload(tmp_path)
    source = f"""
import torch.utils.data
warnings.filterwarnings("ignore", "This DataLoader will create")
for root, options in ("{web.url}", None), ("{bucket.url}", {bucket.options}):
    for size in 0, None:
        urls = root + "/{{0..3}}.tar"
        shards = aloader.open_dataset(urls, storage_options=options, cache_size=size)
        loader = torch.utils.data.DataLoader(shards, 5, num_workers=2, multiprocessing_context=fork)
        assert [n for batch in loader for n in batch["cls"].tolist()] == list(range(40))
        assert shards[39]["cls"] == 39
"""
    run_script(tmp_path, _FORKS + source)


def test_a_child_retries_and_gives_the_same_errors(tmp_path, web):
    noise(tmp_path / "bucket" / "a.bin", 9 << 20)
    web.fail("cut", 503, "short", "drop")
    source = f"""
from tests.storage.support import *
options = {as_s3(web.url)} | {{"retry_config": {{"backoff": {{"init_backoff": 0}}}}}}
file = file_at("s3://bucket/a.bin", options)
def child():
    assert whole(file) == Path("bucket/a.bin").read_bytes()
    try:
        asyncio.run(aloader.read_bytes("s3://bucket/b.bin", storage_options=options))
    except FileNotFoundError as error:
        print(error)
(process := fork.Process(target=child)).start()
process.join()
"""
    out, _ = run_script(tmp_path, _FORKS + source)
    assert out == "[Errno 2] the server answered 404 Not Found: 's3://bucket/b.bin'\n"


def test_a_child_may_be_the_first_to_use_aloader(tmp_path, web):
    noise(tmp_path / "bucket" / "a.bin", 100)
    source = f"""
import obstore.store
obstore.store.HTTPStore("{web.url}", client_options={{"allow_http": True}}).head("bucket/a.bin")
assert "aloader.storage" not in sys.modules
read = lambda: aloader.read_bytes("s3://bucket/a.bin", storage_options={as_s3(web.url)})
child = lambda: print(len(asyncio.run(read())))
(process := fork.Process(target=child)).start()
process.join()
"""
    assert run_script(tmp_path, _FORKS + source)[0] == "100\n"


def test_the_process_that_makes_a_childs_requests_is_replaced_and_ends_with_it(tmp_path, web, gate):
    noise(tmp_path / "bucket" / "a.bin", 100)
    source = f"""
options = dict(cache_size=0, storage_options={as_s3(web.url)})
read = lambda: len(asyncio.run(aloader.read_bytes("s3://bucket/a.bin", **options)))
gate = Gate({str(tmp_path / "gate")!r})
def child():
    read(), gate.note(os.getpid()), gate.wait(), gate.note(read()), time.sleep(170)
read()
fork.Process(target=child).start()
"""
    with started(tmp_path, _FORKS + source) as process:
        eventually(gate.notes)
        child = psutil.Process(gate.notes()[0])
        [first] = child.children()
        first.kill()
        gate.open()
        eventually(lambda: gate.notes()[1:] == [100])
        assert [relay.pid == first.pid for relay in child.children()] == [False]
        child.kill()
        assert process.communicate(timeout=60) == ("", "")  # The relay holds these pipes too.


def test_a_child_does_not_keep_its_killed_parents_lock(tmp_path, gate):
    source = f"""
from aloader.storage.locks import locked
gate = Gate({str(tmp_path / "gate")!r})
with locked("a.lock"):
    if not os.fork():
        gate.note(1), gate.wait(), os._exit(0)
    gate.wait()
"""
    with started(tmp_path, _FORKS + source) as process:
        try:
            eventually(gate.notes)
            with locked(str(tmp_path / "a.lock"), wait=False) as mine:
                assert not mine
            process.kill()
            process.wait()
            with locked(str(tmp_path / "a.lock"), wait=False) as mine:
                assert mine
        finally:
            gate.open()
            process.communicate(timeout=60)
