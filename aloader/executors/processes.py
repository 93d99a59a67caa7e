"""Workers on this machine, which share their slabs with this process.

Where it can, the first one to start becomes a template: it imports what the recipe needs, and all
workers are forked from it. The others wait for that. Elsewhere each is a fresh interpreter.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
from typing import TYPE_CHECKING, Any

from aloader._util.environment import private_memory
from aloader._util.interpreter import Launcher, Surroundings
from aloader.executors.job_slabs import SharedSlabs
from aloader.executors.launch import HAS_TEMPLATES, STAGGER
from aloader.executors.launch.private import between_forks, private
from aloader.executors.launch.process import WorkerProcess, setup_for, stand_in_for_closed_streams
from aloader.executors.pool import WorkerPool
from aloader.wire import module_homes, own_modules, shared_pickle
from aloader.wire.forks import Record
from aloader.wire.messages import Move
from aloader.wire.recipe import Recipe

if TYPE_CHECKING:
    from aloader.executors.launch.template import Template

# Importing pyarrow, as pandas does, would otherwise start a thread, and so rule out a template.
_NO_THREADS = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
# glibc then writes a large sample to its slab without first reading those bytes into the cache.
_PAST_THE_CACHE = {"GLIBC_TUNABLES": "glibc.cpu.x86_non_temporal_threshold=0x80000"}
_NEXT_TRY = 1.0


class ProcessPool(WorkerPool):
    _slabs: SharedSlabs
    _stagger = STAGGER

    def __init__(
        self, recipe: Recipe, workers: int, variables: dict[str, str], most: int = 0
    ) -> None:
        super().__init__(recipe, workers, most)
        self._variables = _NO_THREADS | _PAST_THE_CACHE | variables
        self._launcher = Launcher.here(self._variables)
        self._imported: own_modules.Imported | None = None
        self._homes: module_homes.Homes = {}
        self._pickled: shared_pickle.SharedPickle | None = None
        self._template: Template | None = None
        self._may_fork = HAS_TEMPLATES
        self._waiting: set[int] = set()
        """The workers that start once there is a template, or once there can be none."""
        self._slabs = SharedSlabs(
            self._slab_limit,
            self._tell,
            lambda text: self._listener.warn(text),
            lambda slab: self._listener.slab_retired(slab),
        )

    def sizes(self) -> tuple[int, int]:
        # The first worker has run the longest. What it has from the template is there only once.
        first, template = self._workers.get(0), self._template and self._template.process
        own, shared = (private_memory(getattr(each, "pid", 0)) for each in (first, template))
        return super().sizes()[0], max(0, own - shared)

    def follow(self, earlier: Surroundings, now: Surroundings) -> None:
        """Only the changes are sent, so that a worker keeps what it has set for itself."""
        names = {name for name, _ in earlier.environment.items() ^ now.environment.items()}
        folder = None if now.folder == earlier.folder else now.folder
        self._broadcast(Move(folder, {name: now.environment.get(name) for name in names}))

    def after_fork(self) -> None:
        pickled, self._pickled = self._pickled, None
        if pickled is not None:
            pickled.close()
        self._slabs.pool.disown()

    def _tell(self, number: int, message: Any) -> None:
        if (worker := self._workers.get(number)) is not None:
            worker.outgoing.append(message)

    def _pack(self, recipe: Recipe) -> list[Any]:
        self._waiting.clear()
        if self._template is None:
            self._launcher = Launcher.here(self._variables)
            self._imported = own_modules.Imported()
        self._pickled = shared_pickle.pack(recipe)
        self._homes = module_homes.here()
        return self._pickled.known

    async def _stop_workers(self) -> None:
        await super()._stop_workers()
        pickled, self._pickled = self._pickled, None
        if pickled is not None:
            pickled.close()
        if self._closing or not self._template_is_current():
            template, self._template = self._template, None
            if template is not None:
                await template.aclose()
        await self._settle_starts()

    async def _start_worker(self, number: int) -> None:
        template, pickled = self._template, self._pickled
        assert pickled is not None
        if self._must_wait():
            self._workers.pop(number, None)
            self._waiting.add(number)
            return
        worker = WorkerProcess(self._received, self._ended, number, self._timeout)
        self._workers[number] = worker
        setup = setup_for(number, self._count, pickled.address, self._slabs.label, self._launcher)
        setup = setup._replace(homes=self._homes)
        if template is not None:
            await worker.start(setup, template)
        elif not self._may_fork:
            await worker.start(setup, self._launcher)
        else:
            await self._start_template(worker, setup._replace(modules=pickled.modules))

    def _template_is_current(self) -> bool:
        """Whether a new one would have the same folder, path, environment and code."""
        is_reloaded = self._imported is not None and self._imported.any_reloaded()
        return not is_reloaded and self._launcher == Launcher.here(self._variables)

    def _must_wait(self) -> bool:
        return self._template is not None and self._template.process is None

    async def _start_template(self, worker: WorkerProcess, setup: Any) -> None:
        with worker.explaining():  # An import needs a descriptor too.
            from aloader.executors.launch.template import Template

        with between_forks(), worker.explaining(), contextlib.ExitStack() as stack:
            stand_in_for_closed_streams(stack)
            ours, theirs = socket.socketpair()
            with theirs:
                self._template = Template(private(ours), functools.partial(self._told, worker))
                await worker.start(setup, self._launcher, theirs.fileno())

    def _told(self, first: WorkerProcess, news: Record | None) -> None:
        """By the process that began as the worker ``first``."""
        template = self._template
        assert template is not None
        if news is Record.FIT:
            if first.set_aside():
                template.process = first
                del self._workers[first.number]
                self._waiting.add(first.number)
                self._start_waiting()
            return
        self._template = None
        self._in_background(template.aclose())
        if news is Record.UNFIT:
            self._may_fork = False
            self._start_waiting()
        elif first.number in self._waiting:
            self._waiting.remove(first.number)
            self._start_soon(first.number)
        else:  # Its own replacement goes first, so that a start which always fails is soon seen to.
            loop = asyncio.get_running_loop()
            self._staggered.append(loop.call_later(_NEXT_TRY, self._start_waiting))

    def _start_waiting(self) -> None:
        waiting, self._waiting = self._waiting, set()
        for number in sorted(waiting):
            self._start_soon(number)
