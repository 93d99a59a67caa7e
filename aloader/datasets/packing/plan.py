"""Where each document lies in the rows. It follows from the lengths alone, and is a stored format.

The rows are laid end to end, and each document that has tokens gets a start on that line. Documents
that run on follow each other. Whole ones are placed by best fit, longest first, among the
neighbours whose tokens would fill 1,024 rows. Rows, and the documents in one, then keep the
dataset's order as far as they can.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from aloader.datasets.views.picks import Picks
from aloader.errors import DataError

PLAN_VERSION = 1
_STEP = 1 << 16
_GROUP_ROWS = 1024

Portion = tuple[int, int, int, int, int]
"""A piece of a row: its start and stop in its document, and that one's length, index and place."""


def plan_words(
    lengths: np.ndarray, length: int, whole: bool, places: Callable[[np.ndarray], np.ndarray]
) -> Iterator[np.ndarray]:
    """A ``PackPlan``'s words, a block of documents at a time."""
    firsts, rows, entries = [], 0, 0
    for documents, starts in (_fitted if whole else _running)(lengths, length):
        sizes = lengths[documents].astype(np.int64)
        entry = starts, sizes, documents, places(documents)
        yield np.stack([*entry, _check(*entry)], 1).ravel()
        stops = starts + sizes
        before, rows = rows, -(-stops.item(-1) // length)
        firsts.append(entries + stops.searchsorted(np.arange(before, rows) * length, "right"))
        entries += len(documents)
    yield from firsts
    totals = entries, rows, int(lengths.sum(dtype=np.int64)), length
    yield np.array([*totals, _check(*totals)], np.int64)


def _check(first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """A word that tells when one of those has changed, or all are zero."""
    return 1 + first + 3 * second + 5 * third + 7 * fourth


def _running(lengths: np.ndarray, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of documents, and their starts."""
    tokens = 0
    for first in range(0, len(lengths), _STEP):
        if len(documents := first + np.flatnonzero(lengths[first : first + _STEP])):
            stops = tokens + lengths[documents].cumsum(dtype=np.int64)
            yield documents, stops - lengths[documents]
            tokens = stops.item(-1)


def _groups(lengths: np.ndarray, length: int) -> Iterator[np.ndarray]:
    def pieces() -> Iterator[tuple[int, np.ndarray]]:
        for documents, starts in _running(lengths, length):
            groups, cuts = np.unique(starts // length // _GROUP_ROWS, return_index=True)
            yield from zip(groups.tolist(), np.split(documents, cuts[1:]), strict=True)

    for _, group in itertools.groupby(pieces(), lambda piece: piece[0]):
        yield np.concatenate([documents for _, documents in group])


def _fitted(lengths: np.ndarray, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    done = 0
    for documents in _groups(lengths, length):
        sizes = lengths[documents].astype(np.int64)
        _, firsts, rows = np.unique(_best_fit(sizes, length), True, True)
        rows = firsts.argsort().argsort()[rows]
        order = rows.argsort(kind="stable")
        rows, before = rows[order], sizes[order].cumsum() - sizes[order]
        yield documents[order], (done + rows) * length + before - before[rows.searchsorted(rows)]
        done += len(firsts)


def _best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """A row for each: the one with the least room that holds it, and of those the oldest."""
    order, count = (-sizes).argsort(kind="stable"), len(sizes)
    rooms: list[int] = []  # Each row's room times ``count``, plus its number. Sorted.
    chosen, opened = [], 0
    for size in sizes[order].tolist():
        needed = size * count
        if (at := bisect.bisect_left(rooms, needed)) < len(rooms):
            room = rooms.pop(at) - needed
        else:
            room, opened = length * count - needed + opened, opened + 1
        chosen.append(room % count)
        if room >= count:
            bisect.insort(rooms, room)
    rows = np.empty(count, np.int64)
    rows[order] = chosen
    return rows


class PackPlan(Picks):
    """As picks, it gives each row's first document.

    Its ``int64`` words are an entry for each document, in the order of their starts: the start,
    length, index, place beneath the views, and a check. Then come each row's first entry, and the
    numbers of entries, rows and tokens, a row's length, and a check.
    """

    def __init__(self, words: np.ndarray, path: Path | None = None) -> None:
        """Raises ``ValueError`` unless the words are as many as they say."""
        *totals, check = words[-5:].tolist()
        entries, self.count, self.tokens, self.length = totals
        if check != _check(*totals) or len(words) != 5 * entries + self.count + 5:
            raise ValueError("the plan is cut short or damaged")
        self._entries, self._path = words[: 5 * entries].reshape(entries, 5), path
        self._firsts = words[5 * entries : -4]

    def __call__(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(self._entries[self._firsts[places].clip(0, len(self._entries) - 1), 2])

    def facts(self) -> list[int]:
        return [PLAN_VERSION, len(self._entries), self.count, self.tokens, self.length]

    def pieces(self, row: int) -> list[Portion]:
        first, following = self._firsts[row : row + 2].tolist()
        pieces, taken, end = [], row * self.length, (row + 1) * self.length
        for start, size, document, place, check in self._entries[first : following + 1].tolist():
            if check != _check(start, size, document, place):
                raise self._damage()
            if start >= end:
                break
            skipped, stop = taken - start, size if start + size < end else end - start
            if not 0 <= skipped < stop:
                raise self._damage()
            pieces.append((skipped, stop, size, document, place))
            taken = start + stop
        else:
            if taken < end and following < len(self._entries):
                raise self._damage()
        if not pieces:
            raise self._damage()
        return pieces

    def _damage(self) -> DataError:
        with contextlib.suppress(OSError):
            if self._path is not None:
                self._path.unlink()
        return DataError(
            f"the plan of the packed rows in {str(self._path)!r} is damaged. Call pack again, "
            "which makes it anew, and first delete that file if it is still there."
        )
