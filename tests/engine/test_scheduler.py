"""The scheduler's rules, for any order of events, with no process or clock."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from aloader.engine.scheduler import Scheduler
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
