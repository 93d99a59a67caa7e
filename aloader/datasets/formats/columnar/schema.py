"""What an index keeps of an Arrow schema."""

from __future__ import annotations

from typing import Any

from aloader.datasets.formats.columnar.arrow_values import numbers_in, pyarrow
from aloader.datasets.formats.columnar.features import stated_features
from aloader.datasets.formats.numbers import Numbers

_KINDS = {
    "numbers": ("integer", "floating"),  # pandas writes integers as floats if one is missing.
    "text": ("string", "large_string", "string_view"),
    "bytes": ("binary", "large_binary", "binary_view", "fixed_size_binary"),
    "timestamps": ("timestamp",),
    "dates": ("date",),
    "times": ("time",),
    "durations": ("duration",),
    "decimals": ("decimal",),
}


def schema_facts(schema: Any) -> dict[str, Any]:
    """``numbers`` has the ``Numbers`` of the numeric columns, to which a scan adds their nulls."""
    return {
        "columns": [[field.name, _describe(field.type)] for field in schema],
        "numbers": {f.name: found for f in schema if (found := _numbers(f.type)) is not None},
        "features": stated_features(schema.metadata or {}),
    }


def _numbers(kind: Any) -> Numbers | None:
    if (found := numbers_in(kind)) is None:
        return None
    dtype, depth = found
    return Numbers(dtype and dtype.name, dtype is None, depth=depth)


def _describe(kind: Any) -> Any:
    """What a type's Python values are: a word, a list or dict of such, or None for only nulls."""
    arrow = pyarrow()
    if isinstance(kind, arrow.BaseExtensionType):
        return _describe(kind.storage_type)
    if arrow.types.is_null(kind):
        return None
    if arrow.types.is_dictionary(kind):
        return _describe(kind.value_type)
    if arrow.types.is_struct(kind):
        return {field.name: _describe(field.type) for field in kind}
    if arrow.types.is_nested(kind):
        return [_describe(kind.field(0).type)]
    for word, tests in _KINDS.items():
        if any(getattr(arrow.types, f"is_{test}")(kind) for test in tests):
            return word
    return str(kind)


def agree(one: Any, other: Any) -> bool:
    """Whether two described types give samples of the same structure."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(agree(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return agree(one[0], other[0])
    return one is None or other is None or bool(one == other)
