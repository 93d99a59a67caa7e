"""A worker process at work: it unpacks the recipe, then answers each job with one reply."""

from __future__ import annotations

import atexit
import functools
import os
import random
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.random

from aloader import context
from aloader.batch import layout
from aloader.context import Job, WorkerInfo
from aloader.memory import segments
from aloader.memory.mapping import Segment
from aloader.order.permutation import derive_key
from aloader.workers import parcel, runner
from aloader.workers.failures import Failure, name_samples
from aloader.workers.messages import Done, Drop, Failed, Message, Ready, Run, Settle, Setup

if TYPE_CHECKING:
    from aloader.workers.child import Channel

_SLAB_UNIT = 64 * 1024
# A new slab holds a descriptor until the parent has it. When more jobs than this finish at once,
# the rest go through the pipe, and the pool grows over their next turns.
_MAX_UNSETTLED = 32


def serve(channel: Channel) -> None:
    first: list[Message] = []
    while not first:
        first = channel.receive()
    (setup,) = first  # The parent says nothing more until this worker is ready.
    assert isinstance(setup, Setup)
    service = Service(channel, setup)
    try:
        service.open_parcel()
        if service.recipe.awaits or service.recipe.concurrency > 1:
            _serve_overlapping(service, channel)
        else:
            _serve_in_turn(service, channel)
    except Failure as failure:
        service.fail(None, failure)


def _serve_in_turn(service: Service, channel: Channel) -> None:
    runner.initialise(service.recipe, service.worker)
    service.ready()
    while True:
        for message in channel.receive():
            if (order := service.accept(message)) is not None:
                try:
                    batch = runner.run_job(service.recipe, order.job, service.worker, order.arena)
                except Failure as failure:
                    service.reply(order, None, failure)
                else:
                    service.reply(order, batch, None)
                    del batch


def _serve_overlapping(service: Service, channel: Channel) -> None:
    import asyncio

    import uvloop

    from aloader.threads import Threads
    from aloader.workers.overlap import Overlap
    from aloader.workers.recipe import samples_await

    recipe = service.recipe
    threaded = recipe.concurrency > 1 and not samples_await(recipe.dataset, recipe.transform)
    threads = Threads(recipe.concurrency, "aloader-sample") if threaded else None
    overlap = Overlap(recipe, service.worker, threads, own_loop=True)

    async def main() -> None:
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[BaseException] = loop.create_future()

        def guarded(function: Any, *args: Any) -> None:
            try:
                function(*args)
            except BaseException as error:  # A loop would log it and carry on without a reply.
                if not ended.done():
                    ended.set_result(error)

        def read() -> None:
            for message in channel.receive():
                if (order := service.accept(message)) is not None:
                    done = functools.partial(guarded, service.reply, order)
                    overlap.submit(order.job, order.arena, done)

        await overlap.initialise()
        service.ready()
        server = asyncio.create_task(overlap.serve())
        loop.add_reader(channel.input, guarded, read)
        error = await ended
        loop.remove_reader(channel.input)
        server.cancel()
        await asyncio.wait([server])
        raise error

    uvloop.new_event_loop().run_until_complete(main())


class Order:
    """One job in this worker, and the slab that its batch goes to."""

    def __init__(self, run: Run, slab: Segment | None, service: Service) -> None:
        self.id = run.id
        self.job = Job._make(run.job)
        # The arena holds no reference to the order: a cycle would keep dropped slabs mapped.
        grow = functools.partial(service.make_slab, run.id)
        self.arena = layout.Arena(None if slab is None else slab.view(), grow)


class Service:
    def __init__(self, channel: Channel, setup: Setup) -> None:
        self._channel, self._setup = channel, setup
        self._slabs: dict[int, Segment] = {}
        self._objects: list[Any] = []
        self._known: dict[int, int] = {}
        self._address = parcel.Address(*setup.parcel)
        self._pid = os.getpid()
        sys.argv[:] = setup.argv
        atexit.register(self._withdraw_names)

    def open_parcel(self) -> None:
        try:
            self.recipe, self._objects = parcel.unpack(self._address)
        except BaseException as error:
            raise Failure(error, "while unpickling the dataset and its functions") from None
        finally:
            os.close(self._address.descriptor)
        self._known = {id(value): number for number, value in enumerate(self._objects)}
        self.worker = WorkerInfo(self._setup.worker, self._setup.workers, self.recipe.dataset)
        context.become_worker(self.worker)

    def ready(self) -> None:
        # Only now, since worker_init may have changed what this process is allowed to open.
        self._segments = segments.Segments(self._setup.probe)
        self._channel.send(Ready())

    def accept(self, message: Message) -> Order | None:
        if type(message) is Run:
            try:
                if message.slab is not None and message.attach is not None:
                    self._slabs[message.slab] = segments.attach(*message.attach)
                    self._slabs[message.slab].withdraw()
            except Exception:
                pass  # The job makes a slab of its own, or reports why it can't.
            slab = None if message.slab is None else self._slabs.get(message.slab)
            order = Order(message, slab, self)
            _seed_globals(order.job)
            return order
        if type(message) is Settle:
            self._slabs[message.slab].withdraw()
        elif type(message) is Drop:
            self._drop(message.slab)
        return None

    def make_slab(self, job_id: int, size: int) -> np.ndarray | None:
        self._drop(job_id)
        if sum(slab.name is not None for slab in self._slabs.values()) >= _MAX_UNSETTLED:
            return None
        size += size // 16 + _SLAB_UNIT  # Room for the small fields, and for a larger batch.
        label = f"{self._setup.label}{job_id:x}"
        slab = self._slabs[job_id] = self._segments.create(size - size % _SLAB_UNIT, label)
        return slab.view()

    def reply(self, order: Order, batch: Any, failure: Failure | None) -> None:
        if failure is None:
            try:
                tree = layout.pack(batch, self._known, order.arena)
            except BaseException as error:
                failure = Failure(error, f"while sending the batch of {name_samples(order.job)}")
            else:
                slab = self._slabs.get(order.id)
                created = (slab.name, slab.size) if slab is not None and slab.name else None
                self._channel.send(Done(order.id, tree, order.arena.used, created))
                return
        self._drop(order.id)
        self.fail(order.id, failure)

    def fail(self, job_id: int | None, failure: Failure) -> None:
        report = failure.report(self._setup.worker, self._known, self._objects)
        self._channel.send(Failed(job_id, tuple(report)))

    def _drop(self, slab_id: int) -> None:
        if (slab := self._slabs.pop(slab_id, None)) is not None:
            slab.withdraw()

    def _withdraw_names(self) -> None:
        if os.getpid() == self._pid:
            for slab in self._slabs.values():
                slab.withdraw()


_epoch_key = functools.lru_cache(maxsize=4)(derive_key)


def _seed_globals(job: Job) -> None:
    # An odd multiplier keeps every job of an epoch apart, also in NumPy's 32 bits.
    seed = (_epoch_key(job.seed, job.epoch, job.scope) + job.start * 0x9E3779B97F4A7C15) % 2**64
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    # Not torch.manual_seed, which costs a hundred times more because it also seeds the devices.
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is not None:
        # It makes the same generator from 32 bits as NumPy does, so it gets other ones.
        generator.manual_seed(~seed % 2**32)
