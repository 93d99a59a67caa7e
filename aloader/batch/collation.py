"""Collation: a list of samples becomes one batch with the samples' structure.

It works a field at a time. A field's kind is decided from all its values, never from the first.
The sample is the first axis of every field: only a list that is a record is taken apart.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from aloader._util import typed_numbers
from aloader.batch import stacking, tables, tensors, tree
from aloader.batch.nests import Nest, nest_of
from aloader.batch.padding import Padding
from aloader.batch.stacking import Misfit, Space, differing
from aloader.datasets.columns import Columns
from aloader.errors import CollateError

_PYTHON_NUMBERS = frozenset({bool, int, float, *typed_numbers.NUMBERS.values()})
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefd")
NUMBERS = _PYTHON_NUMBERS | _NUMPY_NUMBERS
_HEAP = Space()
serving: ContextVar[bool] = ContextVar("aloader.serving", default=False)
"""True while a batcher collates, also for a function of the user's that calls ``collate``.

No list is then a record, since each list in the handler's result is read as one entry per caller.
"""


class Padded(NamedTuple):
    """An array field from ``pad_collate(lengths=True)``."""

    values: Any
    lengths: Any
    """Each sample's length along ``axis``."""


class _FieldKind(enum.Enum):
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    DATACLASS = enum.auto()
    OBJECT = enum.auto()


def collate(samples: Sequence[Any]) -> Any:
    """Stack samples into a batch of the same structure. This is the loader's default.

    Arrays, tensors, images, numbers and lists of numbers, nested or not, are stacked. Text, lists
    of dicts and other objects become a list with one entry for each sample. Samples that don't fit
    together raise ``CollateError``.

    Args:
        samples: The samples of one batch, in order.
    """
    return Collator()(samples)


def pad_collate(
    value: Any = 0,
    lengths: bool = False,
    *,
    side: str | Mapping[Any, str] = "right",
    multiple_of: int | Mapping[Any, int] = 1,
    axis: int | Mapping[Any, int] = 0,
) -> Callable[[Sequence[Any]], Any]:
    """A ``collate`` that pads arrays along each axis, to the largest in the batch.

    Every argument but ``lengths`` may be a dict by field, such as ``{"input_ids": 50256}``. A key
    is a field's name or its place in a tuple, at any depth. Other fields get the default.

    Args:
        value: What to pad with. Unless they are named, ``labels`` get -100, and ``attention_mask``
            and its like 0.
        lengths: Each field of arrays or lists of numbers becomes a named tuple ``(values,
            lengths)``, whether or not this batch needed padding.
        side: "left" pads at the start of ``axis``, as generating text needs.
        multiple_of: Round the length along ``axis`` up to a multiple of this, even where all
            samples are equally long.
        axis: The axis of a sample that ``lengths``, ``side`` and ``multiple_of`` are about, such as
            -1 for spectrograms. The other axes are padded at the end.
    """
    pad = Padding.of(value=value, side=side, multiple_of=multiple_of, axis=axis)
    return Collator(pad, bool(lengths))


@dataclasses.dataclass(frozen=True, slots=True)
class Collator:
    pad: Padding | None = None
    lengths: bool = False

    def __call__(
        self,
        samples: Sequence[Any],
        space: Space = _HEAP,
        names: Sequence[Any] | None = None,
    ) -> Any:
        """``names`` are what an error calls the samples; by default, their places in the list."""
        if len(samples) == 0:
            raise CollateError("there are no samples to collate")
        if self.pad is not None and self.pad.by_field:
            _check_names(self.pad, samples.columns if type(samples) is Columns else samples[0])
            if "side" in self.pad.by_field.get("input_ids", ()) and isinstance(samples[0], Mapping):
                self.pad.check_sides(samples[0])
        try:
            if type(samples) is Columns:
                return self._fields({}, samples.columns.items(), space)
            return self._field(samples, space, whole=True)
        except Misfit as misfit:
            found = ", but ".join(
                f"sample {names[place] if names else place} has {text}"
                for place, text in sorted(misfit.found.items())
            )
            message = f"can't collate sample{misfit.path}: {found}. {misfit.advice}"
            raise CollateError(message.rstrip()) from None

    def join(self, columns: Any) -> Any:
        """The batch of the samples that are in the tree of ``columns_for``."""
        if type(columns) is dict:
            return {key: self.join(child) for key, child in columns.items()}
        if type(columns) is tuple:
            return tuple(map(self.join, columns))
        return self._field(columns, _HEAP) if type(columns) is list else columns

    def _field(self, values: Any, space: Space, whole: bool = False) -> Any:
        """``whole`` is whether the values are the samples themselves."""
        if tables.is_whole(values):
            return self._with_lengths(tables.stack_whole(values, self.pad, space), values)
        types = set(map(type, values))
        if types <= _PYTHON_NUMBERS:
            return stacking.stack_numbers(values, types)
        if types == {np.ndarray}:
            return self._arrays(values, space)
        if len(types) == 1 and types <= _NUMPY_NUMBERS:
            return np.array(values, *types)
        if types == {dict} or types == {tuple}:
            return self._containers(values, types, space)
        if any(issubclass(t, stacking.Joinable) for t in types):
            if len(types) > 1:
                raise differing(values, type, _type_text)
            return values[0].join(values, space)
        if type(None) in types:
            return list(values)

        list_kind, nest = None, None
        if any(issubclass(t, list) for t in types):
            lists = [value for value in values if isinstance(value, list)]
            list_kind, nest = self._kind_of_lists(lists, whole)
            if nest and len(lists) == len(values) and (nest.is_even or self.pad is not None):
                return self._with_lengths(nest.array(self.pad), values)
        kinds = {t: list_kind if issubclass(t, list) else _kind_of(t) for t in types}
        if all(issubclass(t, (str, bytes)) for t in types) and _FieldKind.OBJECT in kinds.values():
            return list(values)  # NumPy's text scalars among Python's own.
        if len(set(kinds.values())) > 1:
            raise differing(values, lambda value: kinds[type(value)], _type_text)
        kind = kinds[type(values[0])]
        if kind is _FieldKind.OBJECT:
            return list(values)
        if kind is _FieldKind.ARRAY:
            return self._array_likes(values, space)
        if kind is _FieldKind.TENSOR:
            return self._tensors(values, space)
        if kind is not _FieldKind.MAPPING and len(types) > 1:
            raise differing(values, type, _type_text)
        return self._containers(values, types, space)

    def _kind_of_lists(self, lists: list[Any], whole: bool) -> tuple[_FieldKind, Nest | None]:
        """The kind of a field's lists, which is that of their items taken together."""
        nest, records = nest_of(lists), not serving.get()
        if nest is not None and not (whole and records and len(nest.lengths) > 1):
            stacks = self.pad is not None or nest.is_even or all(map(_is_block, lists))
            return (_FieldKind.ARRAY, nest) if stacks else (_FieldKind.OBJECT, None)
        items = set(map(type, itertools.chain.from_iterable(lists)))
        if whole:
            records &= not any(
                all(issubclass(item, kind) for item in items) for kind in (Mapping, (str, bytes))
            )
        else:
            records &= any(map(_is_array_type, items))
        return _FieldKind.SEQUENCE if records else _FieldKind.OBJECT, None

    def _containers(self, values: Sequence[Any], types: set[type], space: Space) -> Any:
        return self._fields(values[0], _columns(values, types), space)

    def _fields(self, like: Any, columns: Iterable[tuple[Any, Any]], space: Space) -> Any:
        batch = {}
        for key, column in columns:
            own = self
            if self.pad is not None:
                own = Collator(self.pad.at(_name_of(like, key)), self.lengths)
            try:
                batch[key] = own._field(column, space)
            except Misfit as misfit:
                misfit.path = tree.step(like, key) + misfit.path
                raise
        return tree.rebuild(like, batch)

    def _arrays(self, arrays: Sequence[np.ndarray], space: Space) -> Any:
        stacked = space.already_stacked(arrays)
        if stacked is None:
            dtypes = [array.dtype for array in arrays]  # Comparing is quicker than hashing.
            alike = dtypes.count(dtypes[0]) == len(dtypes)
            dtype = dtypes[0] if alike else stacking.common_dtype(arrays)
            stacked = stacking.stack_arrays(arrays, dtype, space, self.pad)
        return self._with_lengths(stacked, arrays)

    def _array_likes(self, values: Sequence[Any], space: Space) -> Any:
        """Scalars, images, lists of numbers and arrays, in any mixture."""
        inner = self.pad and dataclasses.replace(self.pad, multiple_of=1)
        typed = [_as_array(value, place, inner) for place, value in enumerate(values)]
        dtype = stacking.common_dtype(typed)
        axes = max([1, *(array.ndim for array in typed if array is not None)])
        arrays = [np.empty((0,) * axes, dtype) if array is None else array for array in typed]
        stacked = stacking.stack_arrays(arrays, dtype, space, self.pad)
        masked = sys.modules.get("numpy.ma")
        if masked is not None and any(map(masked.isMaskedArray, values)):
            masks = [masked.getmaskarray(value) for value in values]
            padding = self.pad and dataclasses.replace(self.pad, value=True, name="")
            mask = stacking.stack_arrays(masks, masks[0].dtype, space, padding)
            stacked = masked.array(stacked, mask=mask)
        return self._with_lengths(stacked, arrays)

    def _tensors(self, rows: Sequence[Any], space: Space) -> Any:
        stacked = space.already_stacked(rows)
        if stacked is None:
            stacked = stacking.stack_tensors(rows, space, self.pad)
        return self._with_lengths(stacked, rows)

    def _with_lengths(self, stacked: Any, rows: Sequence[Any]) -> Any:
        if not self.lengths or self.pad is None or stacked.ndim < 2:
            return stacked
        axis = stacking.padded_axis(self.pad, stacked.ndim - 1)
        lengths = np.array([_length(row, axis) if axis else len(row) for row in rows], np.int64)
        is_array = isinstance(stacked, np.ndarray)
        return Padded(stacked, lengths if is_array else tensors.from_array(lengths, "int64"))


def _length(row: Any, axis: int) -> int:
    if hasattr(row, "shape"):
        return int(row.shape[axis])
    return max((_length(item, axis - 1) for item in row), default=0) if axis else len(row)


def _name_of(container: Any, key: Any) -> Any:
    is_named = isinstance(container, tuple) and hasattr(container, "_fields")
    return container._fields[key] if is_named else key


def _names_in(node: Any, whole: bool = True) -> Iterator[Any]:
    if tree.is_container(type(node)) and (whole or not isinstance(node, list)):
        for key, child in tree.children(node).items():
            yield _name_of(node, key)
            yield from _names_in(child, False)


def _check_names(pad: Padding, sample: Any) -> None:
    names = list(dict.fromkeys(_names_in(sample)))
    if unknown := sorted(map(repr, pad.must_find().difference(names))):
        raise CollateError(
            f"pad_collate was given the field {unknown[0]}, but the samples have only {names[:20]}"
        )


def _kind_of(kind: type) -> _FieldKind:
    if tensors.is_tensor_type(kind):
        return _FieldKind.TENSOR
    if issubclass(kind, (np.generic, int, float)) or _is_array_type(kind):
        return _FieldKind.ARRAY
    if not tree.is_container(kind):
        return _FieldKind.OBJECT
    if issubclass(kind, Mapping):
        return _FieldKind.MAPPING
    return _FieldKind.SEQUENCE if issubclass(kind, tuple) else _FieldKind.DATACLASS


def _is_array_type(kind: type) -> bool:
    image = getattr(sys.modules.get("PIL.Image"), "Image", np.ndarray)
    return issubclass(kind, (np.ndarray, image)) or tensors.is_tensor_type(kind)


def _is_block(numbers: list[Any]) -> bool:
    """Whether one sample's nested numbers are an array as they are, with no padding."""
    nest = nest_of([numbers])
    return nest is not None and nest.is_even


def _as_array(value: Any, place: int, pad: Padding | None) -> np.ndarray | None:
    """None for an empty list, which has no dtype of its own."""
    if isinstance(value, np.generic) or not isinstance(value, (list, int, float)):
        return np.asarray(value)
    if value == []:
        return None
    nest = nest_of([value if isinstance(value, list) else [value]])
    assert nest is not None
    try:
        array: np.ndarray = nest.array(None if nest.is_even else pad)[0]
    except Misfit as misfit:
        raise Misfit({place: " and ".join(misfit.found.values())}, misfit.advice) from None
    return array if isinstance(value, list) else array.reshape(())


def _type_text(value: Any) -> str:
    return f"type {type(value).__name__}"


def _columns(values: Sequence[Any], types: set[type]) -> list[tuple[Any, Sequence[Any]]]:
    """Each key of the containers, with its value in every one."""
    if isinstance(values[0], (tuple, list)):
        if len(set(map(len, values))) > 1:
            raise differing(values, len, lambda value: f"{len(value)} items")
        return list(enumerate(zip(*values)))  # noqa: B905
    if types == {dict}:
        try:  # In plain dicts, equal sizes and every lookup working prove equal keys.
            if len(set(map(len, values))) == 1:
                return [(key, [value[key] for value in values]) for key in values[0]]
        except KeyError:
            pass
    children = [tree.children(value) for value in values]
    if any(set(child) != set(children[0]) for child in children):
        raise differing(children, set, lambda child: f"keys {list(child)}")
    return [(key, [child[key] for child in children]) for key in children[0]]
