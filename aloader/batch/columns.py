"""The quick way to batch the usual small sample: arrays, tensors and single values, alone or in
plain tuples and dicts.

Each value goes to its field's column as the sample arrives. That is the copy which a refilled array
needs, and leaves collation next to nothing to do. The columns are kept in a *tree* with the
sample's structure, whose leaves are lists of single values, or stacked arrays and tensors.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aloader.batch import tensors
from aloader.batch.copying import IMMUTABLE
from aloader.batch.stacking import SMALL_ROW, Space

LARGE = 16 * 1024
"""Bytes from which an array is staged, and not put in a column."""
Add = Callable[[int, Any], bool]
"""Takes a place and its sample. False if the sample has another form than the first."""
_MOST_FIELDS = 64


def columns_for(sample: Any, count: int, space: Space) -> tuple[Any, Add] | None:
    """An empty tree for ``count`` samples like this one, if it has the usual form."""
    if type(sample) in IMMUTABLE or (form := form_of(sample, [])) is None:
        return None
    arguments: list[Any] = []
    return _tree(sample, count, space, arguments), _adder(form)(*arguments)


def sample_in(tree: Any, place: int) -> Any:
    """With rows of the columns as its arrays."""
    if type(tree) is dict:
        return {key: sample_in(child, place) for key, child in tree.items()}
    if type(tree) is tuple:
        return tuple(sample_in(child, place) for child in tree)
    return tree[place] if type(tree) is list else tree[place, ...]


def form_of(node: Any, seen: list[Any]) -> Any:
    """A leaf's kind, or a container's followed by its children's forms. None for anything else."""
    seen.append(kind := type(node))
    if kind in IMMUTABLE:
        return "single"
    if kind is np.ndarray:
        usual = node.dtype.kind in "biufc" and node.dtype.isnative
        return "array" if usual and node.nbytes < LARGE else None
    if kind is not tuple and kind is not dict:
        return "tensor" if tensors.has_array(node) and node.nbytes < LARGE else None
    form = [kind.__name__]
    for child in node if kind is tuple else node.values():
        if len(seen) > _MOST_FIELDS or (part := form_of(child, seen)) is None:
            return None
        form.append(part)
    return tuple(form) if node else None


def _tree(node: Any, count: int, space: Space, arguments: list[Any]) -> Any:
    """``arguments`` gets the values of the names in ``_lines``, in their order."""
    kind = type(node)
    if kind in IMMUTABLE:
        arguments.append(singles := [None] * count)
        return singles
    if kind is tuple:
        return tuple([_tree(child, count, space, arguments) for child in node])
    if kind is dict:
        arguments += node
        return {key: _tree(child, count, space, arguments) for key, child in node.items()}
    row = node if kind is np.ndarray else node.numpy()
    allocate = np.empty if row.nbytes <= SMALL_ROW else space.allocate
    block = allocate((count, *row.shape), row.dtype)
    arguments += block, kind, row.dtype, row.shape
    return block if row is node else tensors.from_array(block, tensors.dtype_name(node.dtype))


_ADDER = """
def make({names}):
    def add(place, sample):
        try:
            {lines}
        except (KeyError, TypeError, RuntimeError):  # The last two are a tensor's refusals.
            return False
        return True
    return add
"""


@functools.lru_cache(maxsize=64)
def _adder(form: Any) -> Callable[..., Add]:
    """The function is written out field by field, as ``dataclasses`` does it, because a loop over
    the fields would double what a tiny sample costs. Nothing of the sample's own is in the text.
    """
    names: list[str] = []
    lines = "\n            ".join(_lines(form, "sample", names))
    scope: dict[str, Any] = {"IMMUTABLE": IMMUTABLE}
    exec(_ADDER.format(names=", ".join(names), lines=lines), scope)
    return scope["make"]  # type: ignore[no-any-return]


def _lines(form: Any, value: str, names: list[str]) -> Iterator[str]:
    def name(what: str) -> str:
        names.append(f"{what}{len(names)}")
        return names[-1]

    if type(form) is tuple:
        kind, *parts = form
        yield f"if type({value}) is not {kind} or len({value}) != {len(parts)}: return False"
        keys = [name("key") for _ in parts] if kind == "dict" else itertools.count()
        for number, (key, part) in enumerate(zip(keys, parts, strict=False)):
            yield f"{value}_{number} = {value}[{key}]"
            yield from _lines(part, f"{value}_{number}", names)
        return
    column = name("column")
    if form == "single":
        yield f"if type({value}) not in IMMUTABLE: return False"
    else:
        kind, dtype, shape = name("kind"), name("dtype"), name("shape")
        yield f"if type({value}) is not {kind}: return False"
        if form == "tensor":
            yield f"{value} = {value}.numpy()"
        yield f"if {value}.dtype is not {dtype} and {value}.dtype != {dtype}: return False"
        yield f"if {value}.shape != {shape}: return False"
    yield f"{column}[place] = {value}"
