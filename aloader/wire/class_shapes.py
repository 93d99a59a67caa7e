"""A class's bases and an enum's members, which an import may not make as it did in the program.

The file may have been edited, or they may depend on the time, the environment or a set's order.
"""

from __future__ import annotations

import enum
import functools
import importlib
from typing import Any, NamedTuple

from aloader.errors import LoaderError
from aloader.wire.module_code import is_constant


class Shape(NamedTuple):
    bases: tuple[tuple[str, str], ...]
    members: dict[str, Any]
    """Their values. ``...`` stands for NaN, and for one that isn't a constant."""


def shape_of(kind: type) -> Shape:
    bases = tuple((base.__module__, base.__qualname__) for base in kind.__bases__)
    values = {each._name_: each._value_ for each in kind} if issubclass(kind, enum.Enum) else {}
    return Shape(bases, {name: _if_comparable(value) for name, value in values.items()})


def impose(shape: Shape, kind: Any) -> None:
    """In a worker: make its own class like the program's, or refuse."""
    own = shape_of(kind)
    if [name for _, name in own.bases] != [name for _, name in shape.bases]:
        try:
            kind.__bases__ = tuple(_named(*base) for base in shape.bases)
        except (ImportError, AttributeError, TypeError) as error:
            raise _refusal(kind, "bases") from error
    if own.members.keys() != shape.members.keys():
        raise _refusal(kind, "members")
    values = {
        name: value
        for name, value in shape.members.items()
        if value not in (..., own.members[name])
    }
    if values and kind._member_type_ is not object:  # Then each member is its value.
        raise _refusal(kind, f"values, as for {min(values)},")
    for name in values:
        kind._value2member_map_.pop(own.members[name], None)
    for name, value in values.items():
        kind[name]._value_, kind._value2member_map_[value] = value, kind[name]


def _if_comparable(value: Any) -> Any:
    return value if is_constant(value) and value == value else ...


def _named(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _refusal(kind: type, parts: str) -> LoaderError:
    return LoaderError(
        f"{kind.__module__}.{kind.__qualname__} has other {parts} when a worker imports it than in "
        "the program. If its file was edited, reload the module. Otherwise define it so that each "
        "import gives the same."
    )
