"""A batch laid out in a buffer: arrays as raw bytes, and a pickle of everything around them.

The pickle refers to each array by its offset, so arrays inside any object travel without being
serialised, and one that was collated in the buffer isn't copied at all. The usual batch, a tuple,
list or dict of arrays and plain lists, needs no pickle of its own, which would be a fifth of a tiny
batch's cost.
"""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from aloader.batch import tensors

# Up to these sizes an array stays inside the pickle, and the pickle stays outside the buffer.
_INLINE_ARRAY = 1024
_INLINE_PICKLE = 3072
# A field up to this size, or this share of its batch, is copied out rather than viewed,
# so that keeping the labels doesn't keep the images.
_SMALL_FIELD = 64 * 1024
_SMALL_SHARE = 256
_ALIGNMENT = 64
_MOST_FLAT = 16
_NAMES = {np.dtype(code): np.dtype(code).str for code in "?bhiqBHIQefdFD"}
_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_LIST = "list"  # In the place of a torch dtype: the array is the pickle of a plain list or tuple.
_FORMS: dict[type, Any] = {tuple: "tuple", list: "list"}

Tree = bytes | tuple[int, int] | list[Any]
"""A batch's pickle, or where in the buffer it starts and stops, or what ``_flat`` gave."""


class Arena:
    """The buffer that one batch is written to, from the front."""

    def __init__(
        self,
        buffer: np.ndarray | None = None,
        grow: Callable[[int], np.ndarray | None] = lambda size: None,
    ) -> None:
        """``grow`` gives a new buffer of at least some size, if it can. The heap stands in."""
        self.buffer = buffer
        self.used = 0
        self._grow = grow
        self._given: dict[int, tuple[np.ndarray, np.ndarray, int]] = {}
        """By id: each array that lies in a buffer, that buffer, and its offset."""

    def expect(self, size: int) -> None:
        """Get a larger buffer now, if there is nothing yet to move into it."""
        if self.used == 0:
            self.fit(size, 0)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """An array in the buffer if it fits. If not, ``pack`` moves it there."""
        size = math.prod(shape) * dtype.itemsize
        if size > _INLINE_ARRAY and not dtype.hasobject:
            self.expect(size)
            if self.buffer is not None and self.used + size <= self.buffer.size:
                array: np.ndarray = np.ndarray(shape, dtype, self.buffer, at := self.claim(size))
                self._given[id(array)] = array, self.buffer, at
                return array
        return np.empty(shape, dtype)

    def claim(self, size: int) -> int:
        """The offset of ``size`` more bytes, which may lie beyond the buffer until ``fit``."""
        offset = self.used
        self.used += size + -size % _ALIGNMENT
        return offset

    def fit(self, size: int, keep: int) -> bool:
        """Try to make the buffer hold ``size`` bytes, with the first ``keep`` as they are."""
        old = self.buffer
        if size > (0 if old is None else old.size):
            if (new := self._grow(size)) is None:
                return False
            if old is not None:
                keep = min(keep, old.size)  # The last array's padding may lie beyond the end.
                new[:keep] = old[:keep]
            self.buffer = new
        return True

    def offset_of(self, array: np.ndarray) -> int | None:
        if self.buffer is None or array.base is None or not array.flags.c_contiguous:
            return None
        if (given := self._given.get(id(array))) is not None and given[1] is self.buffer:
            return given[2]  # Asking for an address is slow.
        offset = address_of(array) - address_of(self.buffer)
        return offset if 0 <= offset < self.buffer.size else None


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def pack(
    value: Any,
    known: Mapping[int, int],
    arena: Arena | None = None,
    teach: Callable[[type], int] | None = None,
) -> Tree:
    """Write ``value`` to the arena or, where there is none or no room, wholly into the result.

    ``known`` maps the ids of objects that the reader has already to their numbers. ``teach``
    gives the reader a class that it can't import, and returns its number.
    """
    if arena is None:
        return _pickle(value, known, None, teach, [])
    written = arena.used
    pending: list[tuple[int, np.ndarray]] = []
    tree: Tree = _flat(value, arena, pending) or _pickle(value, known, arena, teach, pending)
    if type(tree) is bytes and len(tree) > _INLINE_PICKLE:
        start = arena.claim(len(tree))
        pending.append((start, np.frombuffer(tree, np.uint8)))
        tree = start, start + len(tree)
    if not arena.fit(arena.used, written):
        return pack(value, known, None, teach)
    for offset, array in pending:
        np.ndarray(array.shape, array.dtype, arena.buffer, offset)[...] = array
    return tree


def _pickle(value: Any, known: Any, arena: Arena | None, teach: Any, pending: list[Any]) -> bytes:
    file = io.BytesIO()
    packer = _Packer(file, pickle.HIGHEST_PROTOCOL)
    packer.known, packer.arena, packer.teach, packer.pending = known, arena, teach, pending
    packer.dump(value)
    return file.getvalue()


def _flat(value: Any, arena: Arena, pending: list[Any]) -> list[Any] | None:
    """The container's name or keys, and then each field's description and torch dtype, if any."""
    kind, fields = type(value), value
    form: Any = _FORMS.get(kind)
    if kind is dict:
        fields, form = list(value.values()), list(value)
        if not all(type(key) is str and len(key) < 100 for key in form):
            return None
    elif form is None:
        fields = (value,)
    if len(fields) > _MOST_FLAT or len(set(map(id, fields))) < len(fields):
        return None
    arrays, inline = [], 0
    for field in fields:
        name = None
        if type(field) is list or type(field) is tuple:
            if not _PLAIN.issuperset(map(type, field)):
                return None
            field, name = np.frombuffer(pickle.dumps(field, 5), np.uint8), _LIST
        elif type(field) is not np.ndarray:
            if not tensors.is_plain(field) or tensors.is_channels_last(field):
                return None
            field, name = tensors.to_array(field), tensors.dtype_name(field.dtype)
        if _name_of(field.dtype) is None:
            return None
        inline += field.nbytes if field.nbytes <= _INLINE_ARRAY else 0
        arrays.append((field, name))
    if inline > _INLINE_PICKLE:
        return None
    return [form, *[(_describe(array, arena, pending), name) for array, name in arrays]]


def _describe(array: np.ndarray, arena: Arena | None, pending: list[Any]) -> tuple[Any, ...]:
    """``read_array``'s arguments. What must still be copied to the buffer is ``pending``."""
    where: int | bytearray | None
    if arena is None or array.nbytes <= _INLINE_ARRAY:
        where = bytearray(array.tobytes())
    elif (where := arena.offset_of(array)) is None:
        where = arena.claim(array.nbytes)
        pending.append((where, array))
    return where, array.shape, _name_of(array.dtype) or array.dtype


def _name_of(dtype: np.dtype[Any]) -> str | None:
    """A name is many times quicker to pickle. By equality, since an unpickled dtype is a copy."""
    return _NAMES.get(dtype) if dtype.metadata is None else None


def unpack(
    tree: Tree,
    known: Sequence[Any],
    buffer: np.ndarray | None = None,
    used: int = 0,
    lease: Callable[[], np.ndarray | None] = lambda: None,
) -> Any:
    """Read what ``pack`` wrote. Nothing in the result refers to ``buffer``.

    If there is a large array, ``lease`` is called, once, for the same bytes to make views of.
    Where it gives None, large arrays are copied like small ones.
    """
    small = max(_SMALL_FIELD, used // _SMALL_SHARE)
    leased: list[np.ndarray | None] = []

    def read_array(where: int | bytearray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if not isinstance(where, int):
            return np.ndarray(shape, dtype, where)
        array = np.ndarray(shape, dtype, buffer, where)
        if array.nbytes > small:
            if not leased:
                leased.append(lease())
            if leased[0] is not None:
                return np.ndarray(shape, dtype, leased[0], where)
        return array.copy()

    if isinstance(tree, list):
        form, fields = tree[0], []
        for description, name in tree[1:]:
            if name == _LIST:
                fields.append(pickle.loads(_bytes_of(buffer, *description)))
            else:
                array = read_array(*description)
                fields.append(array if name is None else tensors.from_array(array, name))
        if type(form) is list:
            return dict(zip(form, fields, strict=True))
        return fields[0] if form is None else tuple(fields) if form == "tuple" else fields
    if not isinstance(tree, bytes):
        assert buffer is not None
        tree = buffer[tree[0] : tree[1]].tobytes()
    unpacker = Unpacker(io.BytesIO(tree))
    unpacker.readers = {"_array": read_array, "_known": known.__getitem__}
    return unpacker.load()


def _bytes_of(buffer: Any, where: int | bytearray, shape: tuple[int], dtype: Any) -> Any:
    return buffer[where : where + shape[0]].data if isinstance(where, int) else where


def _array(*description: Any) -> Any:
    """Stands in the pickle for the function that reads an array."""
    raise pickle.UnpicklingError("this pickle can only be read with its buffer")


def _known(number: int) -> Any:
    """Stands in the pickle for the function that finds one of the reader's own objects."""
    raise pickle.UnpicklingError("this pickle can only be read by the process that it is for")


class Unpacker(pickle.Unpickler):
    """Puts ``readers`` in the place of the package's stand-in functions, by name."""

    readers: Mapping[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        if name in self.readers and module.startswith("aloader."):
            return self.readers[name]
        return super().find_class(module, name)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    known: Mapping[int, int]
    arena: Arena | None
    teach: Callable[[type], int] | None
    pending: list[tuple[int, np.ndarray]]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_array(value)
        if value is _array:
            return NotImplemented
        if id(value) in self.known:
            return _known, (self.known[id(value)],)
        if tensors.is_plain(value):
            if tensors.is_channels_last(value):
                return tensors.channels_second, (value.movedim(1, -1),)
            return tensors.from_array, (tensors.to_array(value), tensors.dtype_name(value.dtype))
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and self.teach is not None and isinstance(value, type):
            return _known, (self.teach(value),)
        return reduced

    def _reduce_array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject or array.dtype.itemsize == 0:
            return NotImplemented
        return _array, _describe(array, self.arena, self.pending)
