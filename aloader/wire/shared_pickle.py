"""The recipe, packed once into shared memory for all workers.

Large arrays and tensors are stored as raw bytes, which each worker maps copy-on-write. Arrays that
overlap in the parent's memory are stored once and overlap in the worker too. A memory-mapped file
is opened again by its path. The segment holds those bytes, then the pickle, then where each array
lies.

Classes and functions that travel by value (from a script or a notebook) are numbered, so that a
batch can refer to the parent's own and not to a copy.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from aloader.batch import tensors
from aloader.batch.layout import Unpacker, address_of
from aloader.errors import LoaderError
from aloader.memory import segments
from aloader.memory.mapping import Segment
from aloader.wire.mapped_files import MappedFile, MappedFiles, bounds_of
from aloader.wire.recipe import Recipe
from aloader.wire.unpicklable import find_unpicklable

_LARGE = 2048
_ALIGNMENT = 64


class Address(NamedTuple):
    """How a worker finds the shared pickle. The descriptor is inherited."""

    descriptor: int
    pickle_start: int
    offsets_start: int
    size: int


@dataclass(frozen=True)
class SharedPickle:
    address: Address
    known: list[Any]

    def close(self) -> None:
        segments.close(self.address.descriptor)


class Portable(NamedTuple):
    """A shared pickle for another machine."""

    spans: list[tuple[int, np.ndarray]]
    """Its bytes, by their offsets."""
    places: tuple[int, int, int]
    """The fields of its ``Address`` after the descriptor."""


def pack(recipe: Recipe) -> SharedPickle:
    portable, known = _pack(recipe, same_machine=True)
    return SharedPickle(install(portable), known)


def pack_portable(recipe: Recipe) -> tuple[Portable, list[Any]]:
    """With its ``known`` objects. Only an ``np.memmap`` itself is left in its file."""
    return _pack(recipe, same_machine=False)


def install(portable: Portable) -> Address:
    size = portable.places[-1]
    descriptor = segments.open_anonymous(size)
    try:
        memory = segments.map_descriptor(descriptor, size).view()
        for offset, span in portable.spans:
            memory[offset : offset + span.size] = span  # Releases the GIL.
    except BaseException:
        segments.close(descriptor)
        raise
    return Address(descriptor, *portable.places)


def _pack(recipe: Recipe, same_machine: bool) -> tuple[Portable, list[Any]]:
    file = io.BytesIO()
    packer = _Packer(file, same_machine)
    try:
        packer.dump(recipe)
        packer.dump(packer.known[:])
    except Exception as error:
        raise LoaderError(
            f"{find_unpicklable(recipe, _pickles)} can't be pickled, so it can't be sent to the "
            f"workers: {error}. Create it on first use or in worker_init, or pass workers=0."
        ) from error
    bounds, offsets, start = _lay_out(packer.arrays)
    spans = [(offset, _bytes_at(source, size, packer.arrays)) for source, offset, size in bounds]
    body, tail = np.frombuffer(file.getvalue(), np.uint8), pickle.dumps(offsets)
    middle = start + body.size
    spans += (start, body), (middle, np.frombuffer(tail, np.uint8))
    return Portable(spans, (start, middle, middle + len(tail))), packer.known


def _bytes_at(address: int, size: int, owner: object) -> np.ndarray:
    return Segment(address, size, lambda: owner).view()


def unpack(address: Address) -> tuple[Recipe, list[Any]]:
    """The recipe, and this process's copies of the shared pickle's ``known`` objects."""
    memory = segments.map_descriptor(address.descriptor, address.size, private=True).view()
    offsets = pickle.loads(memory[address.offsets_start :].data)

    def shared(number: int, *description: Any) -> np.ndarray:
        return _view(memory, offsets[number], *description)

    unpacker = Unpacker(io.BytesIO(memory[address.pickle_start : address.offsets_start].data))
    unpacker.readers = {"_shared": shared}
    return unpacker.load(), unpacker.load()


def _shared(number: int, *description: Any) -> Any:
    """Stands in the pickle for the function that finds an array in the segment."""
    raise pickle.UnpicklingError("this pickle can only be read with its segment")


def _view(
    memory: np.ndarray, offset: int, shape: Any, strides: Any, dtype: Any, writable: bool
) -> np.ndarray:
    array = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writable
    return array


def _file_view(file: np.memmap[Any, Any], as_memmap: bool, *description: Any) -> np.ndarray:
    array = _view(file, *description)
    if as_memmap:
        array = array.view(np.memmap)
        vars(array).update(vars(file))
    return array


def _open_again(path: str, mode: Any, offset: int, size: int) -> np.ndarray:
    return np.memmap(path, np.uint8, mode, offset, (size,))


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, same_machine: bool = True) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[np.ndarray] = []
        self.known: list[Any] = []
        self._proxy: Any = getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())
        self._files, self._same_machine = MappedFiles(), same_machine

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        if type(value) is MappedFile:
            return _open_again, (value.path, value.mode, value.offset, value.size)
        if type(value) is types.CodeType:
            # cloudpickle would drop the file name, and with it the lines of a traceback.
            return marshal.loads, (marshal.dumps(value),)
        if tensors.is_plain(value) and value.nbytes >= _LARGE:
            return tensors.from_array, (tensors.to_array(value), tensors.dtype_name(value.dtype))
        if self._same_machine and isinstance(value, self._proxy):
            # Only multiprocessing's own children inherit the manager's key.
            rebuild, (*arguments, options) = value.__reduce__()
            return rebuild, (*arguments, options | {"authkey": bytes(value._authkey)})
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, (type, types.FunctionType)):
            self.known.append(value)
        return reduced

    def _reduce_array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject or array.size == 0:
            return NotImplemented
        description = array.shape, array.strides, array.dtype, array.flags.writeable
        may_stay = self._same_machine or type(array) is np.memmap
        if may_stay and (file := self._files.behind(array)) is not None:
            offset = address_of(array) - file.address
            return _file_view, (file, type(array) is np.memmap, offset, *description)
        if array.nbytes < _LARGE:
            return NotImplemented
        self.arrays.append(array)
        return _shared, (len(self.arrays) - 1, *description)


def _lay_out(arrays: list[np.ndarray]) -> tuple[list[tuple[int, int, int]], list[int], int]:
    """The spans to copy, as (address, offset, length); each array's offset; and the total size."""
    bounds = [(*bounds_of(array), number) for number, array in enumerate(arrays)]
    spans: list[tuple[int, int, int]] = []
    offsets = [0] * len(arrays)
    source = offset = length = 0
    for low, high, number in sorted(bounds):
        if spans and low <= source + length:
            length = max(length, high - source)
            spans.pop()
        else:
            offset += length
            source, offset, length = low, offset + (low - offset) % _ALIGNMENT, high - low
        spans.append((source, offset, length))
        offsets[number] = offset + address_of(arrays[number]) - source
    return spans, offsets, offset + length


def _pickles(value: Any) -> bool:
    try:
        _Packer(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
