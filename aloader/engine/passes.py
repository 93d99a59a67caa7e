"""A pass, on the consumer's side: it takes outcomes and moves the position as it delivers them.

Taking an outcome and returning it has no ``await`` in between, so cancellation can't lose one.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from aloader.engine.engine import Engine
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
    def __init__(self, engine: Engine, walk: Walk, check_open: Callable[[], None]) -> None:
        self._engine, self._walk, self._check_open = engine, walk, check_open
        self._on_loop = engine.executor if isinstance(engine.executor, OnLoop) else None
        self._outbox = engine.begin(walk)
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
        self._check_open()
        self._walk.check_current()
        outbox = self._outbox
        ended = outbox.ended  # Read first: once it is true, `ready` has all that it ever will.
        if outbox.ready:
            step, outcome = outbox.ready.popleft()
            self._engine.poke()
            return _deliver(self._walk, step, outcome)
        if not ended:
            return _NOT_YET
        if outbox.error is not None:
            raise outbox.error
        self._walk.finish()
        return END


class OnDemandPass:
    """Sync ``for`` over sync code with ``workers=0``: each batch is made when it is asked for."""

    def __init__(self, worker: LocalWorker, walk: Walk, check_open: Callable[[], None]) -> None:
        self._worker, self._walk, self._check_open = worker, walk, check_open
        self._step: Step | None = None

    def next_blocking(self) -> Any:
        self._check_open()
        self._walk.check_current()
        if self._step is None and not self._walk.exhausted:
            self._step = self._walk.next_step()
        if self._step is None:
            self._walk.finish()
            return END
        try:
            self._worker.initialise()
            outcome = Outcome(self._worker.run_job(self._step.job))
        except Failure as failure:
            if isinstance(failure.error, KeyboardInterrupt):
                raise failure.error from None  # The step is still to be made.
            outcome = Outcome(error=failure.for_consumer())
        if outcome.error is not None and not self._worker.initialised:
            raise outcome.error
        step, self._step = self._step, None
        return _deliver(self._walk, step, outcome)


def _deliver(walk: Walk, step: Step, outcome: Outcome) -> Any:
    walk.delivered(step)
    if outcome.error is None:
        return outcome.batch
    try:
        raise outcome.error
    finally:
        del outcome  # The traceback holds this frame, and a cycle would keep the loader open.
