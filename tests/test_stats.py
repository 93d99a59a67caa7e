"""``stats()`` names a planted bottleneck, and ``trace`` shows the same time as a timeline."""

import asyncio
import dataclasses
import itertools
import json
import time

import pytest

import aloader
from aloader import Loader, Shards
from aloader.engine import pass_monitor, passes
from aloader.testing import SimulatedDevice
from tests import faults
from tests.scripts import run_script
from tests.support import Awaited, Made, picture

faults.send_by_value(__name__)


def wait(value):
    time.sleep(0.01)
    return value


async def wait_async(value):
    await asyncio.sleep(0.02)
    return value


async def block(value):
    return wait(value)


def compute(value):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        sum(range(10_000))  # Under Wine, asking the time is a wait for another process.
    return value


async def compute_async(value):
    return compute(value)


class Many(Made):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


def measure(dataset, step=int, **options):
    with Loader(dataset, 4, **options) as loader:
        for _ in loader:
            step()
        return loader.stats()


@pytest.fixture
def no_stalls(monkeypatch):
    """None of the consumer's waits or steps counts for more than twice the longest planted one.

    A run is so short that one stall of this process would be its true bottleneck.
    """
    last = counted = time.perf_counter()

    def clock():
        nonlocal last, counted
        before, last = last, time.perf_counter()
        counted += min(last - before, 0.1)
        return counted

    for module in passes, pass_monitor:
        monkeypatch.setattr(module, "perf_counter", clock)


N = 40
PLANTED = {
    "waiting read": (Made(N, wait), {"transform": int}, "read", "raise concurrency"),
    "computing read": (Made(N, compute), {"transform": int}, "read", "raise workers"),
    "getitems": (Many(N, wait), {}, "read", "raise concurrency"),
    "shards": (Shards([range(N)], lambda shard: map(wait, shard)), {}, "read", "lanes to spare"),
    "waiting collate": (Made(N), {"collate": lambda s: list(map(wait, s))}, "collate", "even past"),
    "waiting transform": (Made(N), {"transform": wait}, "transform", "raise concurrency"),
    "computing transform": (Made(N), {"transform": compute}, "transform", "raise workers"),
    "collate": (Made(N), {"collate": lambda s: list(map(compute, s))}, "collate", "raise workers"),
    "threads": (Made(N, wait), {"concurrency": 2, "transform": int}, "read", "concurrency from 2"),
    "async read": (
        Awaited(N, wait_async),
        {"concurrency": 2, "transform": int},
        "read",
        "concurrency from 2",
    ),
    "async transform": (
        Awaited(N),
        {"concurrency": 8, "transform": compute_async},
        "transform",
        "raise workers",
    ),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("planted", PLANTED)
def test_it_names_the_slow_stage_and_what_to_raise(planted, workers, no_stalls):
    dataset, options, stage, advice = PLANTED[planted]
    # With every job sent at once, a worker doesn't idle however slowly this process answers.
    stats = measure(dataset, workers=workers, prefetch=N, **options)
    worked = stats.read_seconds + stats.transform_seconds + stats.collate_seconds
    if advice == "raise workers" and worked > 3 * N * 0.01:
        # Other programs took most of the CPU, which can't be told from waiting.
        assert stats.bottleneck in (stage, "read") and getattr(stats, f"{stage}_seconds") > 0
        return
    assert stats.bottleneck == stage
    assert f"Bottleneck: {stage}." in str(stats) and advice in str(stats)
    assert getattr(stats, f"{stage}_seconds") >= 0.15


@pytest.mark.parametrize("workers", [0, 1])
def test_it_names_a_slow_consumer_copy_source_and_sampler(workers, no_stalls):
    stats = measure(Made(N), lambda: time.sleep(0.05), workers=workers)
    assert stats.bottleneck == "consumer" and stats.waited < 0.5
    stats = measure(Made(N, picture), device=SimulatedDevice(copy_time=0.03), workers=workers)
    assert stats.bottleneck == "copy" and "uint8" in stats.advice
    for dataset, options, advice in (
        (map(wait, range(99)), {}, "into transform"),
        (Made(N), {"sampler": map(wait, range(99))}, "the sampler runs in this process"),
    ):
        stats = measure(dataset, workers=workers, **options)
        assert stats.bottleneck == "read" and advice in stats.advice


def test_async_code_that_waits_is_suspected_of_blocking_its_loop(no_stalls):
    assert "no sync call blocks" in measure(Made(N), transform=block, workers=1, prefetch=N).advice


def test_it_names_too_few_lanes_and_short_epochs(gate):
    """Until the first batch only the workers' time counts, so nothing waits before it."""

    def later(value):
        return wait(value) if gate.is_open() else value

    shards = Shards([range(N)], lambda shard: (wait(at) if at > 4 else at for at in shard))
    assert "fewer shards or lanes than workers" in measure(shards, workers=3, prefetch=1).advice
    with Loader(Made(4, later), 4, workers=3) as loader:
        for _ in range(20):
            list(loader)
            gate.open()
        assert "Make epochs longer" in loader.stats().advice


def test_it_counts_what_was_delivered_and_is_a_frozen_record():
    with Loader(Made(10, picture), 4, workers=1) as loader:
        before = loader.stats()
        list(loader), next(iter(loader))
        stats = loader.stats()
    assert (before.batches, before.bottleneck, before.samples_per_second) == (0, None, 0)
    assert "too few" in str(before)
    assert (stats.batches, stats.samples, stats.restarts, stats.skipped) == (4, 14, 0, ())
    assert stats.slab_bytes >= stats.slabs * 2 * picture(0)["image"].nbytes > 0
    assert stats.samples_per_second == pytest.approx(10 / stats.seconds)
    assert (loader.stats().samples, loader.stats().slabs) == (14, 0)
    assert isinstance(stats, aloader.Stats) and json.dumps(dataclasses.asdict(stats))
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.batches = 0


@pytest.mark.parametrize("device", [None, SimulatedDevice])
def test_a_trace_has_a_track_for_each_party_whose_spans_dont_overlap(tmp_path, workers, device):
    path = tmp_path / "trace.json"
    options = {"transform": picture, "workers": workers, "device": device and device()}
    stats = measure(Made(2000), trace=path, **options)
    events = json.loads(path.read_text())
    tracks = {at["tid"]: at["args"]["name"] for at in events if at["name"] == "thread_name"}
    spans = sorted((at["tid"], at["ts"], at["dur"], at["name"]) for at in events if "dur" in at)
    names = {(tracks[track].split()[0], name) for track, _, _, name in spans}
    expected = {("worker", stage) for stage in ("read", "transform", "collate")}
    expected |= {("consumer", "wait"), ("consumer", "step")}
    assert names == expected | ({("device", "copy")} if device else set())
    for one, other in itertools.pairwise(spans):
        assert one[0] != other[0] or one[1] + one[2] <= other[1] + 1
    traced = sum(length for _, _, length, name in spans if name == "transform") / 1e6
    assert traced == pytest.approx(stats.transform_seconds, abs=0.002)


def test_a_trace_is_whole_before_the_loader_closes_and_each_rank_has_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with Loader(range(4000), workers=0, distributed=True, trace=tmp_path / "t.json") as loader:
        list(itertools.islice(loader, 1000))
        assert len(json.loads((tmp_path / "t.rank1.json").read_text())) > 1000


@pytest.mark.posix
def test_a_trace_is_written_at_exit_and_not_by_a_forked_child(tmp_path):
    path = tmp_path / "trace.json"
    source = f"""
        import os, sys, aloader
        batches = iter(aloader.Loader(range(9), workers=0, trace={str(path)!r}))
        next(batches)
        if not os.fork():
            sys.exit()
        os.wait()
        assert not os.path.exists({str(path)!r})
    """
    run_script(tmp_path, source)
    assert [event["name"] for event in json.loads(path.read_text())].count("wait") == 1


def test_a_trace_that_cant_be_written_is_refused_or_given_up(tmp_path, caplog):
    for path in tmp_path, tmp_path / "missing" / "trace.json":
        with pytest.raises(ValueError, match="trace"):
            Loader(range(4), trace=path)
    with Loader(range(4), workers=0, trace=tmp_path / "trace.json") as loader:
        (tmp_path / "trace.json").mkdir()
        assert len(list(loader)) == 4
    assert "The trace ends here" in caplog.text
