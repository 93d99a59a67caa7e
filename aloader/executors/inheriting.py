"""Workers whose template is a fork of the caller: they inherit the recipe, and none is pickled.

Only the consumer's thread forks. It hands each fork to the engine's loop.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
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
        self._next: CallersFork | None = CallersFork(recipe, known_to_a_fork(), workers)
        """The template for the workers that start next."""
        self._inherited: list[Any] = []
        self._needs_fork = False

    def renewal(self, recipe: Recipe) -> Callable[[], None]:
        self._needs_fork = False
        fork = CallersFork(recipe, known_to_a_fork(), self._count)
        return functools.partial(self._renew_from, fork, recipe)

    def attend_to(self, recipe: Recipe) -> None:
        """On the consumer's thread, whenever it wakes: replace a template that has been lost."""
        if self._needs_fork and not self._closing:
            fork, self._needs_fork = CallersFork(recipe, self._inherited, self._count), False
            call_on(self._loop, self._replace_template, fork)

    def dismiss(self, then: Callable[[], object]) -> None:
        self._set_next(None)
        super().dismiss(then)

    async def aclose(self) -> None:
        self._set_next(None)
        await super().aclose()

    def _renew_from(self, fork: CallersFork, recipe: Recipe) -> None:
        if self._closing:
            fork.close()
        else:
            self._set_next(fork)
            self.renew(recipe)

    def _set_next(self, fork: CallersFork | None) -> None:
        unused, self._next = self._next, fork
        if unused is not None:
            unused.close()

    async def _start_workers(self) -> None:
        if self._next is not None:
            await super()._start_workers()

    def _pack(self, recipe: Recipe) -> list[Any]:
        # Workers still open this, to learn which kind of slab to make.
        self._pickled = SharedPickle(Address(segments.open_anonymous(1), 0, 0, 1), [], [], [])
        fork, self._next, self._loop = self._next, None, asyncio.get_running_loop()
        assert fork is not None
        self._inherited = fork.known
        self._connect(fork)
        return self._inherited[:]

    async def _stop_workers(self) -> None:
        await super()._stop_workers()
        # These may lead to the loader, which could then never be dropped.
        self._inherited, self._needs_fork = [], False
        self._know([])
        self._waiting.clear()

    def _template_is_current(self) -> bool:
        return False

    def _must_wait(self) -> bool:
        return self._template is None

    def _replace_template(self, fork: CallersFork) -> None:
        has_workers = self._pickled is not None and self._renewal is None and not self._closing
        if has_workers and self._template is None and fork.known is self._inherited:
            self._connect(fork)
            self._start_waiting()
        else:
            fork.close()

    def _connect(self, fork: CallersFork) -> None:
        self._template = Template(fork.control, self._lost)
        self._template.process = fork

    def _lost(self, news: Record | None) -> None:
        assert self._template is not None
        self._in_background(self._template.aclose())
        self._template, self._needs_fork = None, True
        self._remind()

    def _remind(self) -> None:
        if self._needs_fork and not self._closing:
            self._listener.rouse()
            self._loop.call_later(_REMINDER, self._remind)
