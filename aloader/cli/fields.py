"""A summary of the fields of some samples. It keeps no sample, since they may be large."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aloader._util.typed_numbers import DTYPES
from aloader.batch import tensors, tree
from aloader.cli.output import printable, scrubbed, shortened

_EXAMPLE_WIDTH = 60
_EXAMPLE_ITEMS = 20

Shape = tuple[int, ...]


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each field's name and value. A list is one field, unless it serves as a tuple of arrays."""
    whole = isinstance(node, list) and not any(map(has_shape, node))
    if whole or not tree.is_container(type(node)) or not tree.children(node):
        yield path.removeprefix(".") or "sample", node
        return
    for key, child in tree.children(node).items():
        named = isinstance(node, Mapping) and isinstance(key, str) and key
        yield from leaves(child, path + (f".{key}" if named else tree.step(node, key)))


def has_shape(value: Any) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor_type(type(value)) or is_pillow(value)


def is_pillow(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


@dataclasses.dataclass
class FieldSummary:
    name: str
    types: list[str] = dataclasses.field(default_factory=list)
    shapes: set[Shape] = dataclasses.field(default_factory=set)
    present: int = 0
    example: str = "None"

    def add(self, value: Any) -> None:
        kind, shape = _described(value)
        self.present += 1
        if kind not in self.types:
            self.types.append(kind)
        if "list" in self.types and any(each.startswith("list of") for each in self.types):
            self.types.remove("list")  # An empty one fits any.
        if shape is not None:
            self.shapes.add(shape)
        if self.example in ("None", "[]", "''"):
            self.example = shortened(printable(scrubbed(_example(value))), _EXAMPLE_WIDTH)

    def bound(self, pick: Any) -> Shape | None:
        """The ``min`` or ``max`` of each axis, among the shapes with the fewest or most axes."""
        if not self.shapes:
            return None
        axes = pick(map(len, self.shapes))
        return tuple(map(pick, zip(*(s for s in self.shapes if len(s) == axes), strict=True)))

    def shape_text(self) -> str:
        least, most = self.bound(min), self.bound(max)
        if least is None or most is None or least == most:
            return "" if least is None else str(least)
        if len(least) != len(most):
            return f"{least} to {most}, varies"
        sides = [str(a) if a == b else f"{a}..{b}" for a, b in zip(least, most, strict=True)]
        return f"({', '.join(sides)}{',' * (len(sides) == 1)}), varies"

    def facts(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "types": self.types,
            "min_shape": self.bound(min),
            "max_shape": self.bound(max),
            "present": self.present,
            "example": self.example,
        }


def _described(value: Any) -> tuple[str, Shape | None]:
    if isinstance(value, np.ndarray):
        return f"{_dtype_name(value.dtype)} array", value.shape
    if is_pillow(value):
        return f"{value.mode} image", np.shape(value)
    if has_shape(value):
        return f"{str(value.dtype).removeprefix('torch.')} tensor", tuple(value.shape)
    if isinstance(value, list):
        items = sorted({_type_name(item) for item in value})
        return "list" + (f" of {' or '.join(items)}" if items else ""), (len(value),)
    return _type_name(value), None


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return {"U": "str", "S": "bytes", "V": "structured"}.get(dtype.kind, dtype.name)


def _type_name(value: Any) -> str:
    if isinstance(value, np.generic):
        return _dtype_name(value.dtype)
    if isinstance(value, (int, float)) and type(value) in DTYPES:
        return DTYPES[type(value)].name
    return "None" if value is None else type(value).__name__


def _example(value: Any) -> str:
    if has_shape(value):
        array = np.asarray(value) if is_pillow(value) else value
        value = array.reshape(-1)[:_EXAMPLE_ITEMS].tolist()
        if all(isinstance(item, float) for item in value):
            return f"[{', '.join(f'{item:.4g}' for item in value)}]"
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, str | bytes | list):
        # Wide enough that a URL's login isn't cut off from the @ that marks it.
        value = value[: _EXAMPLE_ITEMS if isinstance(value, list) else 1 << 16]
    return repr(value)
