"""A worker process at work: it unpacks the recipe, then answers each job with one reply."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader import context
from aloader.batch import layout
from aloader.context import Job, WorkerInfo
from aloader.datasets.sources import SourceKind
from aloader.errors import LoaderError
from aloader.memory import segments
from aloader.memory.mapping import Segment
from aloader.wire import logs, shared_pickle
from aloader.wire.failures import Failure, name_samples
from aloader.wire.messages import (
    MAX_FRAME,
    Done,
    Drop,
    Failed,
    JobReply,
    Learn,
    Logged,
    Message,
    Move,
    Ready,
    Run,
    Settle,
    Setup,
    Short,
    Spent,
    Unmapped,
    Warn,
)
from aloader.wire.recipe import Recipe
from aloader.worker import system
from aloader.worker.bundles import BundleRunner
from aloader.worker.channel import Channel
from aloader.worker.observers import Heartbeat, Observer, RetryObserver
from aloader.worker.read import Result
from aloader.worker.regroup import Regrouping
from aloader.worker.seeding import Seeder, seed_globals
from aloader.worker.serial_runner import SerialRunner
from aloader.worker.stopwatch import Stopwatch
from aloader.worker.torch_context import stand_in_for_group, stand_in_for_torch

_SLAB_UNIT = 64 * 1024
# A new slab holds a descriptor until the parent has it. When more jobs than this finish at once,
# the rest go through the pipe, and the pool grows over their next turns.
_MAX_UNSETTLED = 32
_NEVER_ASKED = (
    "The IterableDataset never asks get_worker_info(), so each of the {} workers probably gives "
    "the same samples. Split it by worker, or pass {}workers=1."
)
Loaded = tuple[Recipe, list[Any]]
"""A recipe, and the objects that batches refer to by number."""


def serve(channel: Channel, setup: Setup, load: Callable[[], Loaded] | None = None) -> None:
    """``load`` takes the place of reading the shared pickle."""
    server = JobServer(channel, setup)
    if (failure := server.load_recipe(load)) is None:
        run = _serve_in_turn if server.recipe.runs_in_turn else _serve_concurrently
        failure = run(server, channel)
    server.fail(None, failure, None)


def _serve_in_turn(server: JobServer, channel: Channel) -> Failure:
    """Returns only if the worker can't start."""
    recipe, worker, seeder, stopwatch = server.recipe, server.worker, Seeder(), server.stopwatch
    runner = SerialRunner(recipe, worker, seeder, stopwatch)
    bundles = BundleRunner(recipe, worker, runner, seeder, stopwatch, server.part_of)
    if (failure := runner.initialise()) is not None:
        return failure
    server.ready()
    try:
        while True:
            for message in channel.receive():
                if (given := server.accept(message)) is not None and given.bundle:
                    server.reply(given, Result(bundles.run(given.bundle)[:]))
                elif given is not None:
                    server.reply(given, runner.run(given.job, given.arena, given.observer))
    finally:
        runner.close()


def _serve_concurrently(server: JobServer, channel: Channel) -> Failure:
    import asyncio

    from aloader._util.threads import ThreadPool
    from aloader.worker.concurrent_runner import ConcurrentRunner

    recipe = server.recipe
    threads = ThreadPool(recipe.concurrency, "aloader-sample") if recipe.on_threads else None
    runner = ConcurrentRunner(recipe, server.worker, threads, seed_globals)
    server.stopwatch = runner.stopwatch

    async def main() -> Failure:
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[BaseException] = loop.create_future()

        def guarded(function: Any, *args: Any) -> None:
            try:
                function(*args)
            except BaseException as error:  # A loop would log it and carry on without a reply.
                if not ended.done():
                    ended.set_result(error)

        def read(data: bytes) -> None:
            for message in channel.parse(data):
                if (assignment := server.accept(message)) is not None:
                    done = functools.partial(guarded, server.reply, assignment)
                    runner.submit(assignment.job, assignment.arena, done, assignment.observer)

        if (failure := await runner.initialise()) is not None:
            return failure
        server.ready()
        serving = asyncio.create_task(runner.serve())
        with channel.delivering(loop, functools.partial(guarded, read)):
            error = await ended
        serving.cancel()
        await asyncio.wait([serving])
        raise error

    return system.new_loop().run_until_complete(main())


class Assignment(NamedTuple):
    """One job in this worker, and the slab that its batch goes to."""

    id: int
    job: Job
    arena: layout.Arena
    cargo_size: int
    observer: Observer | None
    bundle: Sequence[Job] = ()
    """All the jobs, where there are several."""


class JobServer:
    def __init__(self, channel: Channel, setup: Setup) -> None:
        self._channel, self._setup = channel, setup
        self._slabs: dict[int, Segment] = {}
        self._objects: list[Any] = []
        self._known: dict[int, int] = {}
        self._address = shared_pickle.Address(*setup.pickled)
        self._pid = os.getpid()
        self._shortage = "no shared memory could be had"
        atexit.register(self._withdraw_names)

    def load_recipe(self, load: Callable[[], Loaded] | None) -> Failure | None:
        try:
            self.recipe, self._objects = load() if load else shared_pickle.unpack(self._address)
        except BaseException as error:
            return Failure(error, "while unpickling the dataset and its functions")
        finally:
            segments.close(self._address.descriptor)
        self._known = {id(value): number for number, value in enumerate(self._objects)}
        self.worker = WorkerInfo(self._setup.worker, self._setup.workers, self.recipe.dataset)
        self.stopwatch = Stopwatch(self.recipe.shortest_lap)
        context.become_worker(self.worker)
        if "torch.utils.data" in sys.modules:
            stand_in_for_torch(self.worker, self.worker.id)
        if self.recipe.group is not None:
            stand_in_for_group(self.recipe.group)
        self._should_ask = self.recipe.kind is SourceKind.ITERABLE and self.worker.num_workers > 1
        if self.recipe.logs is not None:
            send = self._channel.send_aside
            logs.Forwarder(self.recipe.logs, lambda record: send(Logged(record)))
        return None

    def ready(self) -> None:
        # Only now, since worker_init may have changed what this process is allowed to open.
        self._segments = segments.Segments(self._setup.probe)
        self._channel.send(Ready())

    def accept(self, message: Message) -> Assignment | None:
        if type(message) is Run:
            try:
                return self._assignment(message)
            except BaseException as error:
                self.fail(message.id, Failure(error, "while receiving a batch's items"), None)
        elif type(message) is Settle:
            self._slabs[message.slab].withdraw()
        elif type(message) is Drop:
            self._drop(message.slab)
        elif type(message) is Move:
            _follow(message)
        elif type(message) is Learn:
            try:
                learnt = layout.unpack(message.pickled, self._objects)
            except Exception as error:
                learnt = error  # The jobs that need it will fail, each in its own place.
            self._known[id(learnt)] = len(self._objects)
            self._objects.append(learnt)
        return None

    def _assignment(self, run: Run) -> Assignment | None:
        if run.slab is not None and run.attach is not None:
            try:
                self._slabs[run.slab] = segments.attach(*run.attach)
                self._slabs[run.slab].withdraw()
            except LoaderError as error:
                self._shortage = str(error)
        slab = None if run.slab is None else self._slabs.get(run.slab)
        if slab is None and run.slab is not None and run.packed is not None and run.packed[1]:
            self._channel.send(Unmapped(run.id, self._shortage))
            return None
        buffer = None if slab is None else slab.view()
        arena = layout.Arena(buffer, functools.partial(self.make_slab, run.id, run.may_grow))
        job, size = Job._make(run.job), 0
        if run.rest:
            jobs = [job, *map(Job._make, run.rest)]
            if run.packed is not None:
                keys = layout.unpack(run.packed[0], self._objects)
                jobs = [each._replace(indices=own) for each, own in zip(jobs, keys, strict=True)]
            return Assignment(run.id, job, arena, size, None, jobs)
        if run.packed is not None:
            tree, size = run.packed
            indices, cargo = layout.unpack(tree, self._objects, buffer)  # As copies.
            job = job._replace(indices=indices, cargo=cargo)
            arena.expect(size)  # Grow the slab, so that the next such cargo avoids the pipe.
        return Assignment(run.id, job, arena, size, self._observer_for(run.id, job))

    def _observer_for(self, job_id: int, job: Job) -> Observer | None:
        recipe, channel = self.recipe, self._channel
        if job.retry is not None:
            return RetryObserver(job_id, channel, recipe.timeout, job.retry, recipe.samples_await)
        if recipe.timeout is None or recipe.kind is SourceKind.INDEXED:
            return None
        return Heartbeat(job_id, channel.send, recipe.timeout, each=recipe.serving)

    def make_slab(self, job_id: int, allowed: bool, size: int) -> np.ndarray | None:
        self._drop(job_id)
        unsettled = sum(slab.name is not None for slab in self._slabs.values())
        if unsettled >= _MAX_UNSETTLED or not allowed:
            return None
        size += size // 16 + _SLAB_UNIT  # Room for the small fields, and for a larger batch.
        label = f"{self._setup.label}{job_id:x}"
        try:
            slab = self._slabs[job_id] = self._segments.create(size - size % _SLAB_UNIT, label)
        except LoaderError as error:
            self._shortage = str(error)
            self._channel.send(Short(self._shortage))
            return None
        return slab.view()

    def reply(self, assignment: Assignment, result: Result) -> None:
        failure, report = result.failure, None
        if self._should_ask and result.batch is not None:
            self._should_ask = False
            if not self.worker._asked:
                prefix = "num_" if self.recipe.like_torch else ""
                self._channel.send(Warn(_NEVER_ASKED.format(self.worker.num_workers, prefix)))
        try:
            if result.report is not None:
                report = layout.pack(self._portable(result.report), self._known)
            if failure is None:
                tree = layout.pack(result.batch, self._known, assignment.arena)
                if len(tree) > MAX_FRAME // 2:
                    raise LoaderError(f"it is too large for the pipe, and {self._shortage}")
        except BaseException as error:
            failure = _unsendable(error, assignment.job)
        if assignment.observer is not None:
            assignment.observer.end()
        lap = self.stopwatch.lap()
        spent = () if lap is None else (Spent(lap),)
        if failure is not None:
            self._channel.send(*spent)
            self.fail(assignment.id, failure, None if self.recipe.serving else report)
            return
        slab = self._slabs.get(assignment.id)
        created = (slab.name, slab.size) if slab is not None and slab.name else None
        used = max(assignment.arena.used, assignment.cargo_size)
        bad = self._all_portable(result.bad)
        self._channel.send(
            *spent, Done(assignment.id, tree, used, created, report, result.samples, bad)
        )

    def part_of(self, job: Job, result: Result, arena: layout.Arena) -> JobReply:
        """What ``reply`` would say of one job of a bundle."""
        if (failure := result.failure) is None:
            try:
                tree = layout.pack(result.batch, self._known, arena)
                return JobReply(tree, result.samples, self._all_portable(result.bad))
            except BaseException as error:
                failure = _unsendable(error, job)
        return JobReply(None, error=self._portable(failure)[:])

    def fail(self, job_id: int | None, failure: Failure, report: layout.Tree | None) -> None:
        if job_id is not None:
            self._drop(job_id)
        self._channel.send(Failed(job_id, self._portable(failure)[:], report))

    def _all_portable(self, failures: tuple[Failure, ...]) -> tuple[tuple[Any, ...], ...]:
        return tuple(self._portable(failure)[:] for failure in failures) if failures else ()

    def _portable(self, value: Any) -> Any:
        if type(value) is Failure:
            return value.report(self._setup.worker, self._known, self._objects)
        if type(value) is Regrouping:
            return value.with_errors(self._portable)
        return value

    def _drop(self, slab_id: int) -> None:
        if (slab := self._slabs.pop(slab_id, None)) is not None:
            slab.withdraw()

    def _withdraw_names(self) -> None:
        if os.getpid() == self._pid:
            for slab in self._slabs.values():
                slab.withdraw()


def _follow(move: Move) -> None:
    for name, value in move.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if move.folder is not None:
        with contextlib.suppress(FileNotFoundError):  # A later move leads out of a removed one.
            os.chdir(move.folder)


def _unsendable(error: BaseException, job: Job) -> Failure:
    return Failure(error, f"while sending the batch of {name_samples(job)}")
