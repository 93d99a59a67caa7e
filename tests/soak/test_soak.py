"""The soak's short form, and faults planted in the package to show that its checks can fail."""

import os

import pytest

from aloader.engine.scheduler import Scheduler
from aloader.executors.launch.process import WorkerProcess
from aloader.memory.pool import SlabPool
from tests.soak.run import Plan, soak
from tests.soak.sources import SOURCES

SHORT = Plan(batches=600, kills=3, stops=1, breaks=4, resumes=1, readings=5)
PLANTED = Plan(batches=300, kills=1, stops=0, breaks=0, resumes=0, readings=6)


@pytest.mark.parametrize("source", SOURCES)
def test_no_batch_is_lost_repeated_or_torn_and_nothing_piles_up(source, tmp_path):
    counts, readings = soak(source, SHORT, 0, tmp_path)
    assert counts["batches"] >= SHORT.batches and len(readings) == SHORT.readings
    assert counts["restarts"] >= SHORT.kills + SHORT.stops
    assert counts["views"] and counts["checked again"] and counts["cancellations"]


def test_it_sees_a_slab_that_is_written_to_while_a_batch_is_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(SlabPool, "lease", lambda pool, s, _: pool.release(s) or s.segment.view())
    with pytest.raises(AssertionError, match="is torn"):
        soak("indexed", PLANTED, 0, tmp_path)


def test_it_sees_a_job_that_comes_back_as_another(tmp_path, monkeypatch):
    def run_again(scheduler, job_id, step, real=Scheduler.run_again):
        real(scheduler, job_id, step._replace(job=step.job._replace(indices=[1, 2, 4, 5])))

    monkeypatch.setattr(Scheduler, "run_again", run_again)
    with pytest.raises(AssertionError, match="is lost or repeated"):
        soak("indexed", PLANTED._replace(kills=2), 0, tmp_path)


def test_it_sees_a_pipe_that_is_left_open_for_each_death(tmp_path, monkeypatch):
    def death(worker, real=WorkerProcess.death):
        leaked.extend(os.pipe())
        return real(worker)

    leaked = []
    monkeypatch.setattr(WorkerProcess, "death", death)
    try:
        with pytest.raises(AssertionError, match="other_descriptors rose"):
            soak("indexed", PLANTED._replace(patience=10), 0, tmp_path)
    finally:
        for descriptor in leaked:
            os.close(descriptor)
