"""The tuner against a model of a machine, with no process or clock."""

import random
from dataclasses import dataclass

import pytest
from hypothesis import given, strategies as st

from aloader.engine.tuner import LARGEST_BUNDLED, Choice, Limits, Measurement, Tuner
from aloader.wire.messages import BUNDLE_SECONDS

MB, GB = 1 << 20, 1 << 30
CPUS = [1, 2, 8, 64, 256]


@dataclass
class Machine:
    """Times are in seconds."""

    cpus: int
    cost: float
    step: float = 0.0
    batch_bytes: int = 10 * MB
    worker_bytes: int = 50 * MB
    delay: float = 0.0005
    """From a reply until its worker has another job. Prefetch hides it."""
    per_message: float = 0.0002
    disk: float = 1e9
    """The most batches a second that storage can feed."""
    noise: float = 0.0

    def rate(self, choice):
        workers, prefetch, bundle = choice
        busy = min(1, prefetch * self.cost / (bundle * self.cost + self.delay))
        making = min(workers * busy, self.cpus) / self.cost
        return min(making, self.disk, 1 / (self.step + self.per_message / bundle))

    def best(self):
        counts = {min(1 << power, self.cpus) for power in range(9)}
        most = BUNDLE_SECONDS / self.cost if self.batch_bytes <= LARGEST_BUNDLED else 0
        bundles = [1, *(size for size in (4, 16, 64) if size <= most)]
        return max(self.rate(Choice(w, 16 * b, b)) for w in counts for b in bundles)

    def tuner(self, memory=1000 * GB, workers=None, prefetch=None):
        first = Choice(workers or min(self.cpus, 8), prefetch or 2)
        return Tuner(first, Limits(None if workers else self.cpus, not prefetch, True, memory))

    def run(self, tuner, seconds=600):
        """The choice in each second."""
        chance, choices = random.Random(0), []
        for _ in range(seconds):
            choices.append(choice := tuner.choice)
            rate = self.rate(choice) * (1 + chance.uniform(-self.noise, self.noise))
            keeps_up = self.rate(choice) * (self.step + self.per_message / choice.bundle) > 0.999
            waited = 0.0 if keeps_up and self.step else max(0.0, 1 - rate * self.step)
            work = choice.workers if self.rate(choice) == self.disk else rate * self.cost
            sizes = self.batch_bytes, self.worker_bytes
            tuner.hear(Measurement(1.0, waited, rate, work, rate, *sizes))
        return choices

    def share_of_best(self, choices):
        return sum(map(self.rate, choices)) / len(choices) / self.best()


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("cpus", CPUS)
@pytest.mark.parametrize(
    "work",
    [
        {"cost": 0.5},
        {"cost": 0.05, "step": 0.002},
        {"cost": 0.002, "delay": 0.005},
        {"cost": 0.00005, "batch_bytes": 16_000},
        {"cost": 0.001, "batch_bytes": 16_000, "step": 0.00002},
        {"cost": 0.1, "disk": 150},
    ],
    ids=str,
)
def test_it_comes_within_a_tenth_of_the_best_settings(work, cpus, noise):
    machine = Machine(cpus, noise=noise, **work)
    choices = machine.run(machine.tuner())
    assert machine.share_of_best(choices[60:]) >= 0.9
    assert max(choice.workers for choice in choices) <= cpus


@pytest.mark.parametrize("cpus", CPUS)
def test_it_shrinks_under_a_slow_consumer_and_grows_again(cpus):
    machine = Machine(cpus, cost=0.1)
    tuner = machine.tuner()
    assert machine.run(tuner, 60)[-1].workers == cpus
    machine.step = 0.5
    choices = machine.run(tuner, 120)
    assert choices[-1] == Choice(1, 2) and machine.share_of_best(choices) > 0.99
    machine.step = 0.0
    assert machine.run(tuner, 60)[-1].workers == cpus


def test_workers_that_gain_nothing_are_tried_ever_more_rarely():
    machine = Machine(256, cost=0.1, disk=150)
    counts = [choice.workers for choice in machine.run(machine.tuner(), 2000)]
    assert max(counts) == 32 and counts[1000:].count(32) <= 10


def test_large_batches_get_no_more_slabs_in_a_short_run():
    machine = Machine(2, cost=0.002, delay=0.005, batch_bytes=40 * MB)
    depths = [choice.prefetch for choice in machine.run(machine.tuner(), 60)]
    assert set(depths[:8]) == {2} and depths[-1] > 2


def test_bundles_end_once_batches_are_large_or_slow():
    for change in {"batch_bytes": MB}, {"cost": 0.05}:
        machine = Machine(4, cost=0.00005, batch_bytes=16_000)
        tuner = machine.tuner()
        assert machine.run(tuner, 20)[-1].bundle == 64
        vars(machine).update(change)
        assert machine.run(tuner, 2)[-1].bundle == 1


def test_a_worker_that_cant_be_started_is_not_asked_for_again():
    machine = Machine(64, cost=0.1)
    tuner = machine.tuner()
    machine.run(tuner, 1)
    tuner.no_more_than(11)
    assert {choice.workers for choice in machine.run(tuner)} == {11}


@given(
    machine=st.builds(
        Machine,
        cpus=st.integers(1, 256),
        cost=st.floats(1e-5, 1),
        step=st.floats(0, 1),
        batch_bytes=st.integers(0, 200 * MB) | st.integers(0, 64_000),
        worker_bytes=st.integers(0, 4 * GB),
        noise=st.floats(0, 0.5),
    ),
    memory=st.integers(GB, 500 * GB),
    workers=st.none() | st.integers(1, 300),
    prefetch=st.none() | st.integers(1, 100),
)
def test_it_keeps_to_its_limits_and_to_what_the_user_chose(machine, memory, workers, prefetch):
    for choice in machine.run(machine.tuner(memory, workers, prefetch), 80)[1:]:
        assert choice.workers == workers if workers else 1 <= choice.workers <= machine.cpus
        assert choice.prefetch == prefetch if prefetch else choice.prefetch >= 2
        assert 1 <= choice.bundle <= choice.prefetch
        needed = choice.workers * (machine.worker_bytes + choice.prefetch * machine.batch_bytes)
        assert needed <= memory or choice[:2] == (workers or 1, prefetch or 2)
