"""One pass over a sampler, drawn on the consumer's thread at the moments when torch would draw it.

A sampler may share a generator with the rest of the program, so any other moment or thread would
change everyone's random numbers. To resume, the generators that it drew from are put back to where
they were, the delivered batches are drawn again, and their checksum is compared.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from aloader.compat.generators import Generators, States
from aloader.order.index_source import IndexSource, Replay, checksum, indices_of, plain

_END = object()


class DrawPosition(NamedTuple):
    """How far a pass has come."""

    batches: int = 0
    offset: int = 0
    drawn: int = 0
    own: dict[str, Any] | None = None


class SamplerRun:
    def __init__(self, source: IndexSource, generators: Generators, batched: bool) -> None:
        self._source, self._generators, self._batched = source, generators, batched
        self.mark = DrawPosition()
        """After the last batch that was drawn."""
        self.ended = False
        # A sampler draws its order in __iter__, or if that is a generator, for the first index.
        self._at_iter: States = {}
        self._at_first: States = {}
        self._epoch: int | None = None
        self._begun = self._may_be_spent = False

    @property
    def used(self) -> set[str]:
        """The generators that the order came from."""
        return {*self._at_iter, *self._at_first}

    def open(self, *, just_loaded: bool = False) -> None:
        self._may_be_spent = just_loaded
        with self._generators.watched(self._at_iter):
            self._iterator: Iterator[Any] = iter(self._source.sampler)
        self.mark = DrawPosition(own=self._source.own(self._iterator))

    def draw(self) -> list[Any] | None:
        if self._begun:
            indices = self._next()
        else:
            self._begun, self._epoch = True, self._source.epoch()
            with self._generators.watched(self._at_first):
                indices = self._next()
                if indices is None and self._may_be_spent:
                    # Its state was saved when it had run out, and it took that literally.
                    self._iterator = iter(self._source.sampler)
                    indices = self._next()
        if indices is None:
            self.ended = True
        else:
            batches, offset, drawn, own = self.mark
            own = own and self._source.own(self._iterator)
            self.mark = DrawPosition(
                batches + 1, offset + len(indices), checksum(indices, drawn), own
            )
        return indices

    @functools.cached_property
    def length(self) -> int | None:
        # Some samplers count their batches by making them.
        with self._generators.kept(), contextlib.suppress(Exception):
            return len(self._source.sampler)
        return None

    def describe(self, delivered: DrawPosition) -> dict[str, Any]:
        return {
            "batches": delivered.batches,
            "offset": delivered.offset,
            "drawn": delivered.drawn,
            "ahead": self.mark.batches - delivered.batches + self.ended,
            "sampler_epoch": self._epoch,
            "at_iter": self._at_iter,
            "at_first": self._at_first,
        }

    def resume(self, saved: Mapping[str, Any], own: dict[str, Any] | None) -> None:
        """Go to the last batch that was delivered. This moves the generators."""
        self._at_iter, self._at_first = dict(saved["at_iter"]), dict(saved["at_first"])
        self._begun, self._epoch = saved["batches"] + saved["ahead"] > 0, saved["sampler_epoch"]
        batches, offset, drawn = saved["batches"], saved["offset"], saved["drawn"]
        if own is None:
            again = functools.partial(self._draw_again, batches)
            _, offset, drawn = self._source.replay(again, offset, drawn)
        else:
            self._source.load_own(own)
            self._draw_again(0)
            self._source.load_iterators(own, self._iterator)
        self.mark = DrawPosition(batches, offset, drawn, own)

    def _draw_again(self, batches: int) -> Replay:
        self._generators.restore(self._at_iter)
        self._iterator = iter(self._source.sampler)
        self._generators.restore(self._at_first)
        offset = drawn = 0
        while batches and (indices := self._next()) is not None:
            batches, offset, drawn = batches - 1, offset + len(indices), checksum(indices, drawn)
        return Replay(self._iterator, offset, drawn)

    def _next(self) -> list[Any] | None:
        if (item := next(self._iterator, _END)) is _END:
            return None
        return indices_of(item) if self._batched else plain([item])
