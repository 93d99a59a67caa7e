"""The recipe, packed once into shared memory for all workers.

Large arrays and tensors are stored as raw bytes, which each worker maps copy-on-write. Arrays that
overlap in the parent's memory are stored once and overlap in the worker too. A memory-mapped file,
or the user's own shared memory, is opened again. The segment holds those bytes, then the pickle,
then where each array lies, with the settings of the user's modules.

Classes and functions that travel by value (from a script or a notebook) are numbered, so that a
batch can refer to the parent's own and not to a copy.
"""

from __future__ import annotations

import io
import marshal
import pickle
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
from aloader.wire import module_settings, own_modules, process_state, shared_objects
from aloader.wire.digests import CODE, Digests, refuse_open_file
from aloader.wire.mapped_files import MappedFile, bounds_of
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
    modules: list[str]
    """Those that unpickling it imports."""
    mapped: list[np.ndarray]
    """Kept, since a worker may open one's memory by a descriptor that closes with it."""

    def close(self) -> None:
        segments.close(self.address.descriptor)


class Portable(NamedTuple):
    """A shared pickle for another machine."""

    spans: list[tuple[int, np.ndarray]]
    """Its bytes, by their offsets."""
    places: tuple[int, int, int]
    """The fields of its ``Address`` after the descriptor."""


def pack(recipe: Recipe) -> SharedPickle:
    portable, packer = _pack(recipe, same_machine=True)
    modules = [*packer.modules, *recipe.runner_modules]
    return SharedPickle(install(portable), packer.known, modules, packer.mapped)


def pack_portable(recipe: Recipe) -> tuple[Portable, list[Any]]:
    """With its ``known`` objects. Only an ``np.memmap`` itself is left in its file."""
    portable, packer = _pack(recipe, same_machine=False)
    return portable, packer.known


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


class _Yielding(io.BytesIO):
    """Pickling plain data runs no Python but this, and so would keep the GIL from start to end."""

    def write(self, data: Any) -> int:
        return super().write(data)


def _pack(recipe: Recipe, same_machine: bool) -> tuple[Portable, _Packer]:
    file, digests = _Yielding(), Digests(same_machine)
    packer = _Packer(file, digests)
    try:
        packer.dump(recipe)
        settings = _pack_settings(packer, digests)
        packer.dump(packer.known[:])
    except Exception as error:
        instead = "worker_init_fn, or pass num_" if recipe.like_torch else "worker_init, or pass "
        raise LoaderError(
            f"{find_unpicklable(recipe, _pickles)} can't be pickled, so it can't be sent to the "
            f"workers: {error}. Create it on first use or in {instead}workers=0."
        ) from error
    bounds, offsets, start = _lay_out(packer.arrays)
    spans = [(offset, _bytes_at(source, size, packer.arrays)) for source, offset, size in bounds]
    body, tail = np.frombuffer(file.getvalue(), np.uint8), pickle.dumps((offsets, settings))
    middle = start + body.size
    spans += (start, body), (middle, np.frombuffer(tail, np.uint8))
    return Portable(spans, (start, middle, middle + len(tail))), packer


def _pack_settings(main: _Packer, digests: Digests) -> list[module_settings.Setting]:
    """Each is a pickle of its own, which a worker reads only if it needs to."""
    made: dict[int, tuple[Any, bytes]] = {}

    def dumps(value: Any) -> bytes:
        if id(value) not in made:
            packer = _Packer(file := _Yielding(), digests)
            packer.arrays, packer.mapped = main.arrays, main.mapped
            packer.dump(value)
            main.known += packer.known
            made[id(value)] = value, file.getvalue()
        return made[id(value)][1]

    settings = module_settings.settings_behind(digests)
    main.modules |= dict.fromkeys(setting.place.module for setting in settings)
    return [module_settings.packed(setting, dumps) for setting in settings]


def _bytes_at(address: int, size: int, owner: object) -> np.ndarray:
    return Segment(address, size, lambda: owner).view()


def unpack(address: Address) -> tuple[Recipe, list[Any]]:
    """The recipe, and this process's copies of the shared pickle's ``known`` objects."""
    memory = segments.map_descriptor(address.descriptor, address.size, private=True).view()
    offsets, settings = pickle.loads(memory[address.offsets_start :].data)

    def shared(number: int, *description: Any) -> np.ndarray:
        return _view(memory, offsets[number], *description)

    def reader(pickled: Any) -> Unpacker:
        unpacker = Unpacker(io.BytesIO(pickled))
        unpacker.readers = {"_shared": shared}
        return unpacker

    module_settings.adopt(settings, lambda pickled: reader(pickled).load())
    unpacker = reader(memory[address.pickle_start : address.offsets_start].data)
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


def _file_view(file: np.ndarray, as_memmap: bool, *description: Any) -> np.ndarray:
    array = _view(file, *description)
    if as_memmap and isinstance(file, np.memmap):
        array = array.view(np.memmap)
        vars(array).update(vars(file))
    return array


def _itself(value: Any) -> Any:
    return value


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, digests: Digests) -> None:
        """``digests`` is told of the code that is pickled."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[np.ndarray] = []
        self.mapped: list[np.ndarray] = []
        self.known: list[Any] = []
        self.modules: dict[str, None] = {}
        self._code, self._files = digests.code, digests.files
        self._same_machine = digests.same_machine

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        if issubclass(kind, CODE):
            return self._reduce_code(value)
        if (named := process_state.reduce(value)) is not NotImplemented:
            return named
        if kind is MappedFile:
            return value.open, value.arguments
        refuse_open_file(value)
        if tensors.is_plain(value):
            self.modules["torch"] = None
            array = tensors.to_array(value)
            if value.nbytes >= _LARGE or self._file_of(array) is not None:
                return tensors.from_array, (array, tensors.dtype_name(value.dtype))
        return shared_objects.reduce(value) if self._same_machine else NotImplemented

    def _reduce_code(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            self._code.append(value)
            # cloudpickle would drop the file name, and with it the lines of a traceback.
            return marshal.loads, (marshal.dumps(value),)
        if (copy := own_modules.by_value_if_a_scripts(value)) is not value:
            return _itself, (copy,)
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            self.known.append(value)  # It travels by value, with the globals that it reads.
        else:
            self._code.append(value)
            is_module = isinstance(value, types.ModuleType)
            if name := value.__name__ if is_module else value.__module__:
                self.modules[name] = None
        return reduced

    def _file_of(self, array: np.ndarray) -> MappedFile | None:
        may_stay = array.size and (self._same_machine or type(array) is np.memmap)
        return self._files.behind(array) if may_stay else None

    def _reduce_array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject or array.size == 0:
            return NotImplemented
        description = array.shape, array.strides, array.dtype, array.flags.writeable
        if (file := self._file_of(array)) is not None:
            self.mapped.append(array)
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
        _Packer(io.BytesIO(), Digests()).dump(value)
    except Exception:
        return False
    return True
