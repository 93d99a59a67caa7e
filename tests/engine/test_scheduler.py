"""The scheduler's rules, for any order of events, with no process or clock."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from aloader.engine.scheduler import MOST_BUNDLES, Scheduler
from aloader.order.batch_sampler import BatchSampler


class Scheduling(RuleBasedStateMachine):
    @initialize(
        workers=st.integers(1, 3),
        prefetch=st.integers(1, 3),
        concurrency=st.sampled_from([1, 5]),
        ordered=st.booleans(),
    )
    def start(self, workers, prefetch, concurrency, ordered):
        self.scheduler = Scheduler(workers, prefetch, concurrency, ordered)
        self.workers, self.ordered = workers, ordered
        self.depth = prefetch if concurrency == 1 else 4
        self.held = {}
        self.new_pass(12)

    @rule(steps=st.integers(0, 30))
    def new_pass(self, steps):
        self.steps, self.issued, self.waiting, self.delivered = steps, set(), [], []
        self.scheduler.begin(BatchSampler(2 * steps, 2)._begin())
        self.advance()

    @rule(worker=st.integers(0, 2))
    def worker_starts(self, worker):
        if worker < self.workers and worker not in self.held:
            self.held[worker] = []
            self.scheduler.worker_ready(worker)
            self.advance()

    @rule(worker=st.integers(0, 2), again=st.booleans())
    def worker_dies(self, worker, again):
        self.held.pop(worker, None)
        for job_id, step, _ in self.scheduler.worker_lost(worker):
            if again:
                self.scheduler.run_again(job_id, step)
            else:
                self.scheduler.settle(job_id, step.job.start)
        self.advance()

    @precondition(lambda self: any(self.held.values()))
    @rule(which=st.integers(0))
    def job_ends(self, which):
        jobs = [(worker, job) for worker, held in self.held.items() for job in held]
        worker, job = jobs[which % len(jobs)]
        self.held[worker].remove(job)
        self.scheduler.job_done(worker, *job)
        self.advance()

    @precondition(lambda self: self.waiting)
    @rule()
    def consumer_takes(self):
        step, outcome = self.waiting.pop(0)
        assert outcome == step.job.start
        self.delivered.append(outcome // 2)
        self.advance()

    @precondition(lambda self: self.scheduler.stalled)
    @rule()
    def a_stall_lasts(self):
        issued = len(self.issued)
        self.scheduler.widen()
        self.advance()
        assert len(self.issued) > issued or self.scheduler.stalled

    def advance(self):
        while self.scheduler.due:
            self.waiting.append(self.scheduler.due.popleft())
        for worker, job_id, step in self.scheduler.assign(len(self.waiting)):
            assert len(self.held[worker]) == min(map(len, self.held.values()))
            self.held[worker].append((job_id, step.job.start))
            self.issued.add(step.job.start)

    @invariant()
    def it_is_bounded(self):
        assert all(len(held) <= self.depth for held in self.held.values())
        assert len(self.issued) - len(self.delivered) <= self.scheduler.capacity

    def teardown(self):
        """From any state, the pass runs to its end."""
        self.worker_starts(0)
        while self.waiting or any(self.held.values()):
            self.consumer_takes() if self.waiting else self.job_ends(-1)
        assert self.scheduler.drained
        delivered = self.delivered if self.ordered else sorted(self.delivered)
        assert delivered == list(range(self.steps))


TestScheduling = Scheduling.TestCase


class Changing(RuleBasedStateMachine):
    """With bundles, changes of size, and jobs that are run ahead of their pass."""

    @initialize(steps=st.integers(1, 20), ordered=st.booleans())
    def start(self, steps, ordered):
        self.scheduler, self.ordered = Scheduler(1, 2, 1, ordered), ordered
        self.sampler, self.held = BatchSampler(steps, 1), {}
        self.epoch = -1
        self.resize(1, 2, 1)
        self.new_pass(1)

    @rule(later=st.sampled_from([1, 1, 1, 0, 2]))
    def new_pass(self, later):
        self.epoch, self.delivered = self.epoch + later, []
        self.sampler.set_epoch(self.epoch)
        self.sampler._foresee(feed := self.sampler._begin())
        self.scheduler.begin(feed)
        self.advance()

    @rule(workers=st.integers(1, 3), depth=st.integers(1, 3), bundle=st.integers(1, 4))
    def resize(self, workers, depth, bundle):
        self.scheduler.resize(workers, depth * bundle, bundle)
        for worker in set(range(workers)) - self.held.keys():
            self.held[worker] = []
            self.scheduler.worker_ready(worker)
        self.advance()

    @rule(worker=st.integers(0, 2))
    def worker_is_replaced(self, worker):
        for job_id, step, _ in self.scheduler.worker_lost(worker):
            self.scheduler.run_again(job_id, step)
        self.held[worker] = []
        self.scheduler.worker_ready(worker)
        self.advance()

    @precondition(lambda self: any(self.held.values()))
    @rule(which=st.integers(0, 2), done=st.integers(0, 5))
    def message_ends(self, which, done):
        busy = [worker for worker, held in self.held.items() if held]
        first, jobs = self.held[worker := busy[which % len(busy)]].pop(0)
        if len(jobs) > 1:
            self.scheduler.bundle_done(worker, first, jobs[:done])
        else:
            self.scheduler.job_done(worker, first, jobs[0])
        self.advance()

    @rule()
    def pass_ends(self):
        while not self.scheduler.drained:
            self.message_ends(0, 4)
        delivered = self.delivered if self.ordered else sorted(self.delivered)
        assert delivered == [(self.epoch, start) for start in range(len(self.sampler))]

    def advance(self):
        for worker in self.scheduler.dismiss():
            assert self.held.pop(worker) == []
        while self.scheduler.due:
            step, job = self.scheduler.due.popleft()
            assert job == step.job
            self.delivered.append((job.epoch, job.start))
        for worker, first, step in self.scheduler.assign(0):
            self.held[worker].append((first, self.scheduler.bundled(first) or [step.job]))


TestChanging = Changing.TestCase


def test_a_worker_holds_few_bundles_though_many_batches_may_wait():
    scheduler = Scheduler(1, 2, 1, True)
    scheduler.resize(1, 256, 4)
    scheduler.worker_ready(0)
    scheduler.begin(BatchSampler(10_000, 2)._begin())
    while assigned := scheduler.assign(0):
        assert len(assigned) == MOST_BUNDLES
        for worker, first, _ in assigned:
            scheduler.bundle_done(worker, first, scheduler.bundled(first))
    assert len(scheduler.due) == 256
