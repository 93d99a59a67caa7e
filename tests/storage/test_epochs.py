"""What whole epochs over remote shards download."""

import collections
import gzip
import itertools
import json

import pytest

import aloader
from tests.datasets.formats.tars import write_shard
from tests.storage.servers import WebServer
from tests.storage.support import finish_reading_ahead, stored_bytes
from tests.support import eventually

SHARDS, BATCH = 64, 8
# Unequal shards, so that the ranks' shares end inside them.
ENDS = [*itertools.accumulate((20 + number * 7 % 11 for number in range(SHARDS)), initial=0)]
SAMPLES = [*range(ENDS[-1])]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Plain and gzipped shards, each with the index saved beside them by another machine."""
    root = tmp_path_factory.mktemp("shards")
    (root / "tar.gz").mkdir()
    for number, span in enumerate(itertools.pairwise(ENDS)):
        path = write_shard(root / "tar" / f"{number:02}.tar", range(*span), 4000)
        (root / "tar.gz" / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 0))
    for kind in "tar", "tar.gz":
        aloader.TarShards(root / kind, cache_dir=root / "cache")._save_index()
    return root


@pytest.fixture
def web(published):
    with WebServer(published) as server:
        yield server
        finish_reading_ahead()


@pytest.fixture(params=["tar", "tar.gz"])
def kind(request):
    return request.param


@pytest.fixture
def size(published, kind):
    return sum(path.stat().st_size for path in (published / kind).glob(f"*.{kind}"))


@pytest.fixture
def machine(tmp_path, web, kind):
    """A function that starts a rank, with an empty cache of its own."""
    caches = (tmp_path / str(number) for number in itertools.count())

    def start(rank=0, world_size=1, batch_size=BATCH, workers=0, even=False, **options):
        url = f"{web.url}/{kind}/{{00..{SHARDS - 1}}}.{kind}"
        shards = aloader.open_dataset(url, cache_dir=next(caches), **options)
        split = {"rank": rank, "world_size": world_size, "even": even}
        return aloader.Loader(shards, batch_size, shuffle=True, workers=workers, **split)

    return start


def numbers(batches):
    found = []
    for batch in batches:
        assert batch["bin"] == [bytes([number % 256]) * 4000 for number in batch["cls"].tolist()]
        found += batch["cls"].tolist()
    return found


def shards_asked(web):
    return collections.Counter(r.path for r in web.gets if not r.path.endswith(".aloader"))


def test_four_ranks_download_little_more_than_the_data(machine, web, size):
    found = []
    for rank in range(4):
        with machine(rank, 4, workers=2, even=True, window=8) as loader:
            found += numbers(loader)
    assert sorted(found) == SAMPLES != found
    print(f"downloaded {web.bytes_sent / size:.3f} times the data")
    assert web.bytes_sent <= 1.5 * size
    assert shards_asked(web).total() <= SHARDS + 3  # Two ranks share the shard at each seam.


def test_another_topology_finishes_the_epoch_exactly(machine):
    found, states = [], set()
    for rank in range(4):
        with machine(rank, 4) as loader:
            found += numbers(itertools.islice(loader, 23))
            states.add(json.dumps(loader.state_dict()))
    [state] = states
    assert len(found) == 4 * 23 * BATCH
    for rank in range(3):
        with machine(rank, 3, batch_size=5, workers=rank % 2) as loader:
            loader.load_state_dict(json.loads(state))
            found += numbers(loader)
            assert loader.epoch == 1
    assert sorted(found) == SAMPLES


def test_a_second_epoch_that_fits_downloads_nothing(machine, web, size, kind):
    # Up to 18 shards are being decompressed at once, and each of those takes room twice.
    room = size * (11 if kind == "tar" else 15) // 10
    with machine(workers=2, cache_size=room) as loader:
        first = numbers(loader)
        assert set(shards_asked(web).values()) == {1}
        web.reset()
        second = numbers(loader)
    assert not web.requests
    assert sorted(first) == sorted(second) == SAMPLES
    assert first != second


def test_data_that_is_larger_than_the_cache_streams_through_it(machine, web, size, tmp_path):
    with machine(cache_size=size // 3) as loader:
        assert sorted(numbers(loader)) == SAMPLES
    finish_reading_ahead()
    assert stored_bytes(tmp_path / "0") <= size // 3
    assert web.bytes_sent <= 1.5 * size


def test_the_next_window_is_fetched_before_it_is_needed_and_no_more(machine, web):
    with machine(window=4) as loader:
        assert not shards_asked(web)
        next(iter(loader))
        eventually(lambda: len(shards_asked(web)) == 8)
        finish_reading_ahead()
        assert shards_asked(web).total() == 8


def test_an_epoch_is_whole_on_a_bad_network(machine, web):
    faults = itertools.cycle([None, "cut", None, 503, None, "short", None, "drop"])
    web.before = lambda request: request.method == "GET" and next(faults)
    patient = {"retry_config": {"max_retries": 50, "backoff": {"init_backoff": 0}}}
    with machine(workers=2, storage_options=patient) as loader:
        assert sorted(numbers(loader)) == SAMPLES
    assert shards_asked(web).total() > 1.5 * SHARDS


def test_with_no_saved_index_opening_downloads_everything_once(machine, web, size):
    web.before = lambda request: request.path.endswith(".aloader") and 404
    with machine() as loader:
        assert web.bytes_sent == size
        assert sorted(numbers(loader)) == SAMPLES
    assert web.bytes_sent == size
