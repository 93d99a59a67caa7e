"""A job's bad samples: finding them behind ``__getitems__``, and what ``on_error`` makes of them.

What takes a bad sample's place depends only on the job, so a run that resumes gets the same batch.
The code is written once, as coroutines. With sync samples they never suspend.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from aloader.context import Cursor, Job
from aloader.datasets.protocol import Out
from aloader.errors import LoaderError, is_interruption
from aloader.order.permutation import derive_key
from aloader.wire.failures import Failure, name_samples
from aloader.wire.recipe import Recipe
from aloader.worker.observers import READING, Mark, Observer

_MAX_SPARES = 16
"""Samples of the dataset to try in one place. After that, one from the batch is repeated."""


class BadSamples:
    def __init__(self, recipe: Recipe, job: Job, observer: Observer | None) -> None:
        self.job, self.observer, self.size = job, observer, len(job.indices)
        self.indices = job.indices
        """The index that is being tried in each place."""
        self.failures: dict[int, Failure] = {}
        """By place, where there is no sample."""
        self.hopeless = False
        """Whether the batch will fail, whatever its other samples do."""
        self._recipe = recipe
        self._bad: dict[Mark, Failure] = {}
        self._attempts: dict[int, int] = {}  # How many spares have been tried, by place.

    @property
    def bad(self) -> tuple[Failure, ...]:
        """Every sample that was left out."""
        return tuple(self._bad[mark] for mark in sorted(self._bad)) if self._bad else ()

    def enter(self, place: int) -> None:
        if self.observer is not None:
            self.observer.enter(self._mark(place), self.indices[place])

    def leave(self, place: int) -> None:
        if self.observer is not None:
            self.observer.leave(self._mark(place))

    def fail(self, place: int, error: BaseException) -> None:
        if type(error) is not Failure:
            index = self.indices[place]
            error = Failure(error, f"while making sample {index!r}", index)
        if self._recipe.on_error == "raise" or is_interruption(error.error):
            self.give_up(place, error)
        else:
            self.failures[place] = self._bad[self._mark(place)] = error

    def give_up(self, place: int, failure: Failure) -> None:
        if self._recipe.on_error != "raise":
            self.failures, self._bad = {}, {}  # None of those is the reason.
        self.failures[place] = failure
        self.hopeless = not self._recipe.serving

    def choose_spare(self, place: int, cursor: Cursor) -> bool:
        """Put another index of the dataset in an empty place. False if there is none to try."""
        spares, attempt = self._recipe.spares, self._attempts.get(place, 0) + 1
        if not spares or place not in self.failures or self.hopeless or attempt > _MAX_SPARES:
            return False
        index = self._draw(place, attempt) % len(self._recipe.dataset)  # It may have changed.
        self.indices = [*self.indices[:place], index, *self.indices[place + 1 :]]
        self._attempts[place] = attempt
        del self.failures[place]
        cursor.generators.pop(place, None)  # A sample that killed its worker drew nothing.
        return True

    def places(self) -> list[int]:
        """The places of the samples that make up the batch, in order."""
        good = [place for place in range(len(self.job.indices)) if place not in self.failures]
        if self._recipe.on_error != "replace" or not good:
            return good
        filled = set(good)
        return [
            place if place in filled else good[self._draw(place, 0) % len(good)]
            for place in range(self.size)
        ]

    async def read_batch(
        self,
        read: Callable[[tuple[np.ndarray, Out]], Awaitable[Any]],
        out: Out,
        cursor: Cursor,
        start_again: Callable[[], None],
    ) -> Any:
        """What ``read_batch`` gives. After None, reading the samples singly names the bad one."""
        indices = np.array(self.job.indices)
        if indices.dtype.kind != "i" or indices.ndim != 1:
            return None
        indices = indices.astype(np.int64, copy=False)
        unsigned = indices.view(np.uint64)  # So that a negative one is out of range too.
        if unsigned.item(unsigned.argmax()) >= len(self._recipe.dataset):
            return None
        try:
            return await read((indices, out))
        except BaseException as error:
            # After an outage the retries have been waited out, and once is enough.
            outage = isinstance(error, (ConnectionError, TimeoutError))
            if is_interruption(error) or (outage and self._recipe.on_error == "raise"):
                return self.give_up(0, Failure(error, f"while reading {name_samples(self.job)}"))
        start_again()
        cursor.generators.clear()
        return None

    async def read_many(
        self,
        read: Callable[[list[Any]], Awaitable[Any]],
        cursor: Cursor,
        start_again: Callable[[], None],
        going_on: Callable[[], bool],
    ) -> Any:
        """The samples by place, or whatever the user's ``collate`` is to get, unless hopeless."""
        job, first = self.job, None
        if self.observer is None or not self.observer.probing:
            try:
                return await self._read(read, list(job.indices))
            except Failure as failure:
                first = failure
        if first is not None and is_interruption(first.error):
            return self.give_up(0, first)

        for place in range(len(job.indices)):
            cursor.place, trying = place, not self.hopeless
            while trying and going_on():
                try:
                    self.enter(place)
                    await read([self.indices[place]])
                except BaseException as error:
                    self.fail(place, error)
                self.leave(place)
                trying = self.choose_spare(place, cursor)
        if first is not None and not self.failures and self._recipe.on_error == "raise":
            self.give_up(0, first)
        if self.hopeless or not (places := self.places()):
            return None
        start_again()
        cursor.place = 0
        cursor.generators.clear()
        try:
            samples = await self._read(read, [self.indices[place] for place in places])
        except Failure as failure:
            return self.give_up(0, failure)
        return samples if self._recipe.takes_any_batch else dict(zip(places, samples, strict=True))

    async def _read(self, read: Callable[[list[Any]], Awaitable[Any]], indices: list[Any]) -> Any:
        count = len(indices)
        try:
            if self.observer is not None:
                self.observer.enter(READING)
            samples = await read(indices)
            sized = isinstance(samples, Sequence)
            if self._recipe.takes_any_batch or (
                (sized or hasattr(samples, "shape")) and len(samples) == count
            ):
                return samples
            found = f"{len(samples)} samples" if sized else type(samples).__name__
            raise LoaderError(
                f"__getitems__ must give a list of {count} samples here, but gave {found}"
            )
        except BaseException as error:
            where = f"in __getitems__ for {name_samples(self.job)}, none of which fails alone"
            raise Failure(error, where) from None
        finally:
            if self.observer is not None:
                self.observer.leave(READING)

    def _mark(self, place: int) -> Mark:
        return place, self._attempts.get(place, 0)

    def _draw(self, place: int, attempt: int) -> int:
        """This key is a stored format, like the order."""
        job = self.job
        return derive_key(job.seed, job.epoch, job.scope, job.start + place, attempt)
