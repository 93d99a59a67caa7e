"""Where a loader's mix stands in each epoch, and that part of a state.

Sources are known by their places in the mix. A state from between epochs loads under other weights,
and with more sources at the end.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

from aloader.context import MIX_VERSION, MixStart
from aloader.datasets.protocol import Blocks
from aloader.errors import StateError


class Mixing(abc.ABC):
    """What is asked of a mix."""

    _moves: bool
    """Whether an index may give another sample in another epoch."""

    @abc.abstractmethod
    def start_of(self, version: int, epoch: int) -> MixStart:
        """Where it stands after that many epochs under its own weights."""

    @abc.abstractmethod
    def source_marks(self) -> list[int]:
        """For each source, what must stay the same for its cursor to mean anything."""

    @abc.abstractmethod
    def blocks_from(self, start: MixStart) -> Blocks | None: ...


class MixPosition:
    """Immutable. The version counts for any dataset, since a mix may be hidden inside it."""

    def __init__(self, dataset: Any = None) -> None:
        self.mix = dataset if isinstance(dataset, Mixing) else None
        self._version = MIX_VERSION
        self._loaded: MixStart | None = None

    def at(self, epoch: int) -> MixStart:
        if self.mix is None:
            return MixStart(self._version, epoch)
        start = self.mix.start_of(self._version, epoch)
        if (loaded := self._loaded) is None:
            return start
        then = self.mix.start_of(self._version, loaded.epoch).cursors
        moved = zip(loaded.cursors, start.cursors, then, strict=True)
        cursors = tuple(cursor + now - before for cursor, now, before in moved)
        return start._replace(cursors=cursors, windows=loaded.windows)

    def for_jobs(self, epoch: int) -> MixStart | None:
        return None if self._version == MIX_VERSION and self._loaded is None else self.at(epoch)

    def describe(self, epoch: int) -> dict[str, Any]:
        if self.mix is None:
            return {} if self._version == MIX_VERSION else {"mix": {"version": self._version}}
        start = self.at(epoch)
        sources = zip(self.mix.source_marks(), start.cursors, start.windows, strict=True)
        return {"mix": {"version": start.version, "sources": [*map(list, sources)]}}

    def restored(self, state: Mapping[str, Any]) -> MixPosition:
        saved = state.get("mix", {"version": 1 if state["version"] == 1 else MIX_VERSION})
        other = MixPosition(self.mix)
        other._version = saved["version"]
        if "sources" not in saved:
            return other
        if self.mix is None:
            raise StateError("the state was saved over a mix, and this dataset isn't one")
        marks, fresh = self.mix.source_marks(), self.mix.start_of(other._version, 0)
        cursors, windows = list(fresh.cursors), list(fresh.windows)
        for number, (mark, cursor, window) in enumerate(saved["sources"]):
            if marks[number : number + 1] != [mark]:
                raise StateError(
                    f"the state was saved over a mix with another datasets[{number}] or another "
                    "seed. Keep each source in its place: give one weight 0 to leave it out, and "
                    "add new ones at the end."
                )
            cursors[number], windows[number] = cursor, window
        other._loaded = fresh._replace(
            epoch=state["epoch"], cursors=tuple(cursors), windows=tuple(windows)
        )
        return other
