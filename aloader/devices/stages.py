"""Work on a batch that is on the device, between its copies and its event."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol

from aloader._util.attributes import attributes_of
from aloader.batch import tree
from aloader.devices.base import Stream


class Stage(Protocol):
    """Both methods are called on the thread that enqueues copies."""

    def __call__(self, batch: Any, keep: list[Any]) -> Any:
        """The new batch. Whatever is added to ``keep`` lives until the batch's event is done."""

    def close(self) -> None:
        """None of its work is in flight."""


class UsersStage:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __call__(self, batch: Any, keep: list[Any]) -> Any:
        if (made := self._function(batch)) is None:
            raise TypeError("device_transform must return the batch, but it returned None")
        return made

    def close(self) -> None:
        pass


class Arrived:
    """Marks a device array, which may itself look like a container."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


class _Holder:
    """An object that is no container, and the device arrays among its attributes."""

    def __init__(self, value: Any, arrays: list[Any]) -> None:
        self.value, self.arrays = value, arrays


def run_stages(stages: Sequence[Stage], batch: Any, stream: Stream, keep: list[Any]) -> Any:
    """Both ``batch`` and the result have ``Arrived`` in the place of each device array."""
    kinds: set[type] = set()

    def bare(leaf: Any) -> Any:
        if type(leaf) is not Arrived:
            return leaf
        kinds.add(type(leaf.array))
        return leaf.array

    def run(batch: Any) -> Any:
        for stage in stages:
            keep.append(batch := stage(batch, keep))
        return batch

    made = stream.transform(run, tree.map_leaves(bare, batch))
    return _marked(made, lambda value: stream._owns(value, kinds))


def hand_over(batch: Any, stream: Stream) -> Any:
    def given(leaf: Any) -> Any:
        if type(leaf) is _Holder:
            for array in leaf.arrays:
                stream.hand_over(array)
            return leaf.value
        return stream.hand_over(leaf.array) if type(leaf) is Arrived else leaf

    return tree.map_leaves(given, batch)


def _marked(node: Any, owns: Callable[[Any], bool]) -> Any:
    if owns(node):
        return Arrived(node)
    if not tree.is_container(type(node)):
        arrays = [*_arrays_in(node, owns, set())]
        return _Holder(node, arrays) if arrays else node
    old = tree.children(node)
    new = {key: _marked(child, owns) for key, child in old.items()}
    return node if all(new[key] is old[key] for key in old) else tree.rebuild(node, new)


def _arrays_in(node: Any, owns: Callable[[Any], bool], seen: set[int]) -> Iterator[Any]:
    if owns(node):
        yield node
    elif id(node) not in seen and not isinstance(node, type | ModuleType):
        seen.add(id(node))
        is_container = tree.is_container(type(node))
        for child in tree.children(node).values() if is_container else attributes_of(node):
            yield from _arrays_in(child, owns, seen)
