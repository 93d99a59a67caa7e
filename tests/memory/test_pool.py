"""Slab ownership, driven with no process."""

import os

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from aloader import LoaderError
from aloader.memory import pool, segments

LIMIT = 3


def new_segment(size=4096, memfd=True):
    descriptor = segments.open_anonymous(1)
    maker = segments.Segments(segments.probe_for(descriptor) if memfd else None)
    segments.close(descriptor)
    return maker.create(size, os.urandom(8).hex())


class Slabs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = pool.SlabPool(lambda slab: None)
        self.jobs, self.views, self.count = [], [], 0

    @precondition(lambda self: len(self.jobs) < LIMIT)
    @rule(worker=st.integers(0, 2), named=st.booleans())
    def start_job(self, worker, named):
        self.count += 1
        slab = self.pool.acquire(worker, LIMIT)
        if slab is None:
            slab = self.pool.add(self.count, new_segment(), worker)
            if not named:
                slab.segment.withdraw()
        assert worker in slab.mapped_by or slab.segment.name
        assert slab not in self.jobs
        slab.segment.view()[:] = self.count % 256
        self.jobs.append(slab)

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0), keep=st.booleans())
    def finish_job(self, which, keep):
        slab = self.jobs.pop(which % len(self.jobs))
        view = self.pool.lease(slab, LIMIT) if keep else None
        if view is None:
            assert not keep or len(self.views) == LIMIT
            self.pool.release(slab)
        else:
            self.views.append((view[10:20].reshape(2, 5).T, int(view[0])))

    @precondition(lambda self: self.views)
    @rule(which=st.integers(0))
    def drop_view(self, which):
        del self.views[which % len(self.views)]

    @rule(worker=st.integers(0, 2))
    def lose_worker(self, worker):
        self.pool.forget(worker)

    @rule()
    def fork(self):
        self.pool.spend_leases()

    @invariant()
    def views_never_change_and_the_pool_is_bounded(self):
        assert all((view == value).all() for view, value in self.views)
        assert len(self.pool) <= 2 * LIMIT

    def teardown(self):
        self.pool.close()
        assert all((view == value).all() for view, value in self.views)
        self.jobs.clear()
        self.views.clear()


TestSlabs = Slabs.TestCase


@pytest.mark.parametrize("memfd", [pytest.param(True, marks=pytest.mark.linux), False])
def test_a_segment_is_shared_by_name_until_the_name_is_withdrawn(memfd):
    made = new_segment(memfd=memfd)
    name = made.name
    attached = segments.attach(name, made.size)
    made.withdraw()
    attached.withdraw()
    made.view()[5] = 9
    assert attached.view()[5] == 9
    del made, attached
    other = new_segment()  # On Linux it takes the same descriptor, and so the same path.
    with pytest.raises(LoaderError):
        segments.attach(name, other.size)
    other.withdraw()
