"""A pass, on the consumer's side: it takes outcomes and moves the position as it delivers them.

Taking an outcome and returning it has no ``await`` in between, so cancellation can't lose one.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from aloader.devices.copier import Released
from aloader.engine.engine import Engine
from aloader.engine.scheduler import Feed
from aloader.errors import deliverable
from aloader.order.sampler import Step, Walk
from aloader.workers.executor import Outcome
from aloader.workers.failures import Failure
from aloader.workers.local import LocalWorker, OnLoop

END = object()
"""What a pass gives after its last batch."""
_NOT_YET = object()
# A consumer whose batches are always ready still lets the loop's other tasks run this often.
_TURN = 0.001


class EnginePass:
    def __init__(
        self, engine: Engine, walk: Walk, check_open: Callable[[], None], feed: Feed | None
    ) -> None:
        self._engine, self._walk, self._check_open = engine, walk, check_open
        self._on_loop = engine.executor if isinstance(engine.executor, OnLoop) else None
        self._outbox = engine.begin(feed)
        self._turn_ends = 0.0

    async def next_async(self) -> Any:
        if self._on_loop is not None:
            self._on_loop.attend(asyncio.get_running_loop())
        if self._outbox.ready and time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + _TURN
        while (batch := self._take()) is _NOT_YET:
            await self._outbox.wait()
            self._turn_ends = time.monotonic() + _TURN
        return batch

    def next_blocking(self) -> Any:
        if self._on_loop is not None:
            self._on_loop.attend(self._engine.loop)
        while (batch := self._take()) is _NOT_YET:
            self._outbox.wait_blocking()
        return batch

    def _take(self) -> Any:
        engine, outbox = self._engine, self._outbox
        self._check_open()
        self._walk.check_current()
        if engine.warnings:
            engine.issue_warnings(4)
        ended = outbox.ended  # Read first: once it is true, `ready` has all that it ever will.
        if outbox.ready and (taken := self._hand_over()) is not None:
            engine.poke()
            try:
                return _deliver(self._walk, *taken)
            finally:
                del taken  # As in `_deliver`.
        if not ended:
            return _NOT_YET
        if outbox.error is not None:
            raise outbox.error
        self._walk.finish()
        return END

    def _hand_over(self) -> tuple[Step, Outcome] | None:
        try:
            step, outcome = taken = self._outbox.ready.popleft()
        except IndexError:
            return None
        if self._engine.copier is None or outcome.error is not None:
            return taken
        try:
            return step, Outcome(self._engine.copier.hand_over(outcome.batch))
        except Released:
            return None
        except Exception as error:
            return step, Outcome(error=deliverable(error, "while handing the batch over"))
        except BaseException:
            self._outbox.ready.appendleft(taken)
            raise


class OnDemandPass:
    """Sync ``for`` over sync code with ``workers=0``: batches are made on the caller's thread.

    With a device, one batch is made ahead, so that its copy overlaps the consumer's step.
    """

    def __init__(
        self, worker: LocalWorker, walk: Walk, check_open: Callable[[], None], engine: Engine | None
    ) -> None:
        self._worker, self._walk, self._check_open = worker, walk, check_open
        self._engine = engine
        self._copies = None if engine is None else EnginePass(engine, walk, check_open, None)
        self._step: Step | None = None

    def next_blocking(self) -> Any:
        self._check_open()
        self._walk.check_current()
        if self._engine is None or self._copies is None:
            if (made := self._make()) is not None:
                return _deliver(self._walk, *made)
        else:
            while self._walk.undelivered - (self._step is not None) < 2 and (made := self._make()):
                self._engine.offer(*made)
            if self._walk.undelivered:
                return self._copies.next_blocking()
        self._walk.finish()
        return END

    def _make(self) -> tuple[Step, Outcome] | None:
        if self._step is None and not self._walk.exhausted:
            self._step = self._walk.next_step()
        if self._step is None:
            return None
        try:
            outcome = Outcome(self._worker.run_job(self._step.job))
        except Failure as failure:
            if isinstance(failure.error, KeyboardInterrupt):
                raise failure.error from None  # The step is still to be made.
            outcome = Outcome(error=failure.for_consumer())
        if outcome.error is not None and not self._worker.initialised:
            raise outcome.error
        step, self._step = self._step, None
        return step, outcome


def _deliver(walk: Walk, step: Step, outcome: Outcome) -> Any:
    walk.delivered(step)
    if outcome.error is None:
        return outcome.batch
    try:
        raise outcome.error
    finally:
        del outcome  # The traceback holds this frame, and a cycle would keep the loader open.
