"""Workers whose template is a fork of the caller: they inherit the recipe, and none is pickled."""

from __future__ import annotations

import asyncio
from typing import Any

from aloader._util.threads import call_on
from aloader.executors.launch.caller import CallersFork, known_to_a_fork
from aloader.executors.launch.template import Template
from aloader.executors.processes import ProcessPool
from aloader.memory import segments
from aloader.wire.forks import Record
from aloader.wire.recipe import Recipe
from aloader.wire.shared_pickle import Address, SharedPickle

# Seconds between reminders to a consumer that may have begun to wait just too late to hear one.
_REMINDER = 0.05


class InheritingPool(ProcessPool):
    """It is made on the consumer's thread, and forks there and then."""

    def __init__(self, recipe: Recipe, workers: int) -> None:
        super().__init__(recipe, workers, {})
        self._inherited = known_to_a_fork()
        self._fork: CallersFork | None = CallersFork(recipe, self._inherited, workers)
        self._needs_fork = False

    def attend_to(self, recipe: Recipe) -> None:
        """On the consumer's thread, whenever it wakes: replace a template that has been lost."""
        if self._needs_fork and not self._closing:
            self._fork, self._needs_fork = CallersFork(recipe, self._inherited, self._count), False
            call_on(self._loop, self._connect)

    async def aclose(self) -> None:
        await super().aclose()
        if self._fork is not None:
            await self._fork.aclose(0)

    def _pack(self, recipe: Recipe) -> list[Any]:
        # Workers still open this, to learn which kind of slab to make.
        self._pickled = SharedPickle(Address(segments.open_anonymous(1), 0, 0, 1), [], [], [])
        self._loop = asyncio.get_running_loop()
        self._connect()
        return self._inherited[:]

    def _must_wait(self) -> bool:
        return self._template is None

    def _connect(self) -> None:
        if self._fork is not None and not self._closing:
            self._template = Template(self._fork.control, self._lost)
            self._template.process, self._fork = self._fork, None
            self._start_waiting()

    def _lost(self, news: Record | None) -> None:
        assert self._template is not None
        self._in_background(self._template.aclose())
        self._template, self._needs_fork = None, True
        self._remind()

    def _remind(self) -> None:
        if self._needs_fork and not self._closing:
            self._listener.rouse()
            self._loop.call_later(_REMINDER, self._remind)
