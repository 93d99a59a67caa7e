"""A pass, on the consumer's side: it takes outcomes and moves the position as it delivers them.

Taking an outcome and returning it has no ``await`` in between, so cancellation can't lose one.
Nor can a Ctrl-C: nothing is called between counting a batch as delivered and returning it.
"""

from __future__ import annotations

import asyncio
import operator
import threading
import time
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from aloader._util.threads import TURN
from aloader.devices.copier import Released
from aloader.engine.engine import Engine
from aloader.engine.pass_monitor import PassMonitor
from aloader.errors import deliverable, is_interruption
from aloader.executors.base import Outcome
from aloader.executors.in_process import LocalWorker, outcome_of
from aloader.order.feed import Feed, Step
from aloader.order.sampler import SamplerPass

END = object()
"""What a pass gives after its last batch."""
_NOT_YET = object()


def in_turn(turn: dict[None, int], take: Callable[[], Any]) -> Any:
    """Call ``take`` on one thread at a time. ``turn`` starts empty.

    Releasing a lock is a call, at which a Ctrl-C would lose the batch that was just delivered.
    """
    me = threading.get_ident()
    try:
        while turn.setdefault(None, me) != me:
            time.sleep(TURN)
        return take()
    finally:
        if None in turn and turn[None] == me:
            del turn[None]


class _Held:
    """Tells the position when it is dropped.

    A ``__del__`` in Python would swallow a Ctrl-C that came while it ran, so this one is all C.
    """

    _leave: Callable[[], Any] = int
    __del__: Any = property(operator.attrgetter("_leave"))


class EnginePass(_Held):
    def __init__(
        self,
        engine: Engine,
        sampler_pass: SamplerPass,
        monitor: PassMonitor,
        check_open: Callable[[], None],
        feed: Feed | None,
    ) -> None:
        self._engine, self._pass, self._monitor, self._check_open = (
            engine,
            sampler_pass,
            monitor,
            check_open,
        )
        self._number, self._leave = sampler_pass.number, sampler_pass.on_leaving()
        self._outbox = engine.begin(feed)
        self._turn_ends = 0.0
        self._turn: dict[None, int] = {}

    async def next_async(self) -> Any:
        self._attend(asyncio.get_running_loop())
        if self._outbox.ready and time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + TURN
        while (batch := in_turn(self._turn, self._take)) is _NOT_YET:
            await self._outbox.wait()
            self._turn_ends = time.monotonic() + TURN
        return batch

    def next_blocking(self) -> Any:
        self._attend(self._engine.loop)
        while (batch := self._take()) is _NOT_YET:
            self._outbox.wait_blocking()
        return batch

    def next_offered(self) -> Any:
        """``next_blocking`` for one offered batch, which gives ``_NOT_YET`` if it is left out."""
        self._attend(self._engine.loop)
        deliveries = self._pass.deliveries
        while (batch := self._take()) is _NOT_YET and self._pass.deliveries == deliveries:
            self._outbox.wait_blocking()
        return batch

    def _attend(self, loop: asyncio.AbstractEventLoop) -> None:
        self._monitor.asked = self._monitor.asked or perf_counter()
        if not self._outbox.ended:
            self._check_open()
            self._engine.attend(loop)

    def _take(self) -> Any:
        engine, outbox = self._engine, self._outbox
        self._check_open()
        self._pass.check_current(self._number)
        self._pass.go_on()
        if engine.warnings:
            engine.issue_warnings()
        ended = outbox.ended  # Read first: once it is true, `ready` has all that it ever will.
        try:
            taken = outbox.ready[0]  # Not popleft: a Ctrl-C is raised as a call returns.
            del outbox.ready[0]
        except IndexError:
            pass
        else:
            try:
                outcome = self._monitor.admit(self._hand_over(taken[1]))
                engine.poke()
                _report(self._pass, taken[0], outcome)
            except Released:
                pass
            except BaseException:
                outbox.ready.appendleft(taken)
                raise
            else:
                if outcome is None:
                    return _NOT_YET
                if outcome.error is None:
                    return outcome.batch
                try:
                    raise outcome.error
                finally:  # The traceback holds this frame, and a cycle would keep the loader open.
                    del taken, outcome
        if not ended:
            return _NOT_YET
        if outbox.error is not None:
            raise outbox.error
        self._pass.finish()
        return END

    def _hand_over(self, outcome: Outcome) -> Outcome:
        if self._engine.copier is None or outcome.error is not None:
            return outcome
        try:
            return outcome._replace(batch=self._engine.copier.hand_over(outcome.batch))
        except Released:
            raise
        except Exception as error:
            return Outcome(error=deliverable(error, "while handing the batch over"))


class OnDemandPass(_Held):
    """Sync ``for`` over sync code with ``workers=0``: batches are made on the caller's thread.

    With a device, one batch is made ahead, so that its copy overlaps the consumer's step.
    """

    def __init__(
        self,
        worker: LocalWorker,
        sampler_pass: SamplerPass,
        monitor: PassMonitor,
        check_open: Callable[[], None],
        engine: Engine | None,
    ) -> None:
        self._worker, self._pass, self._monitor, self._check_open = (
            worker,
            sampler_pass,
            monitor,
            check_open,
        )
        self._engine = engine
        self._copies = (
            None if engine is None else EnginePass(engine, sampler_pass, monitor, check_open, None)
        )
        self._number, self._leave = sampler_pass.number, sampler_pass.on_leaving()
        self._count = sampler_pass.deliveries  # Batches delivered, or sent to be copied.
        self._step: Step | None = None
        self._due: deque[tuple[Step, Outcome]] = deque()

    def next_blocking(self) -> Any:
        self._check_open()
        self._pass.check_current(self._number)
        self._pass.go_on()
        self._monitor.asked = self._monitor.asked or perf_counter()
        while self._copies is None and self._make():
            outcome = self._monitor.admit(self._due[0][1])
            _report(self._pass, self._due[0][0], outcome)
            del self._due[0]
            if outcome is not None and outcome.error is None:
                return outcome.batch
            if outcome is not None and outcome.error is not None:
                try:
                    raise outcome.error
                finally:
                    del outcome
        while self._engine is not None and self._copies is not None:
            while self._offered() < 2 and self._make():
                self._engine.offer(*self._due[0])  # Harmless to repeat, after a Ctrl-C.
                del self._due[0]
                self._count += 1
            if not self._offered():
                break
            if (batch := self._copies.next_offered()) is not _NOT_YET:
                return batch
        self._monitor.metrics.write_trace()
        self._pass.finish()
        return END

    def _offered(self) -> int:
        return self._count - self._pass.deliveries

    def _make(self) -> bool:
        """Make sure that a batch is ready. False if there are no more."""
        while not self._due:
            if self._step is None and not self._pass.exhausted:
                began = perf_counter()
                self._step = self._pass.next_step()
                self._monitor.metrics.source += perf_counter() - began
            if self._step is None:
                return False
            result, lap = self._worker.run_job(self._step.job)
            if lap is not None:
                self._monitor.metrics.worker_spent(0, lap)
                self._monitor.metrics.write_trace(everything=False)
            if result.failure is not None:  # These two errors keep the step for the next call.
                if is_interruption(result.failure.error):
                    raise result.failure.error
                if not self._worker.initialised:
                    raise result.failure.for_consumer()
            step, self._step = self._step, None
            self._due += self._pass.sift(step, outcome_of(result))
        return True


def _report(sampler_pass: SamplerPass, step: Step, outcome: Outcome | None) -> None:
    if outcome is None or outcome.error is None:
        sampler_pass.delivered(step)
    else:
        sampler_pass.failed(step)
