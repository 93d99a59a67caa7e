"""A digest of all that a pickle of some value would hold, made without copying its arrays.

Shared memory and mapped files count by name, since workers see their contents anyway. aloader's own
datasets never change, so they count by identity, with whatever of the user's they hold. What an
object opens on first use may be left out, since each worker opens its own.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from aloader.batch import tensors
from aloader.batch.layout import address_of
from aloader.datasets.protocol import Indexed
from aloader.memory.mapping import Segment
from aloader.wire import module_code, own_modules, process_state, shared_objects
from aloader.wire.mapped_files import MappedFiles, bounds_of

CODE = (type, types.FunctionType, types.ModuleType, types.CodeType, functools._lru_cache_wrapper)
"""What leads from a value to the settings of the user's modules."""
_USERS_PARTS = ("_dataset", "_function")
_SMALL = 4096
_HASHED_PER_PICKLED = 128  # Bytes, in the same time.


class Digests:
    """Each call gives one value's digest, or None if it can't be pickled."""

    def __init__(self, same_machine: bool = True, spend: Callable[[int], object] = int) -> None:
        """``spend`` is told of the work as it goes, in bytes of pickle."""
        self.same_machine, self.spend, self.files = same_machine, spend, MappedFiles()
        self.shares_memory = False
        self.code: list[Any] = []
        """What the values have led to so far."""
        self.by_identity: list[Any] = []
        """These must live for as long as a digest is compared, so that no id is used again."""
        self._openable: dict[type, tuple[set[str], set[str]]] = {}
        self._judged: dict[int, tuple[Any, bool]] | None = None

    def __call__(self, value: Any) -> bytes | None:
        hashed = xxhash.xxh3_128()
        try:
            _Digester(self, hashed.update).dump(value)
        except Exception:
            return None
        return hashed.digest()

    def without_handles(self, value: Any) -> bytes | None:
        """As if its objects had not yet opened what they open on first use."""
        self._judged = {}
        try:
            return self(value)
        finally:
            self._judged = None

    def reduce_instance(self, value: Any) -> Any:
        if (openable := self._openable.get(kind := type(value))) is None:
            openable = self._openable[kind] = own_modules.set_on_first_use(kind)
        attributes, tables = openable
        if not (attributes or tables):
            return NotImplemented
        return _token, (kind,), self.unopened(vars(value), attributes, tables)

    def unopened(self, parts: dict[str, Any], attributes: set[str], tables: set[str]) -> Any:
        state = {}
        for name, part in parts.items():
            if name in tables and type(part) is dict and self._is_handle(part):
                state[name] = {key: each for key, each in part.items() if not self._is_handle(each)}
            elif name not in attributes or not (part is None or self._is_handle(part)):
                state[name] = part
        return state

    def _is_handle(self, part: Any) -> bool:
        if (judged := self._judged) is None:
            return False
        if id(part) not in judged:
            judged[id(part)] = part, False  # It may lead back to its owner.
            judged[id(part)] = part, self(part) is None
        return judged[id(part)][1]


def refuse_open_file(value: Any) -> None:
    """cloudpickle would read and send its text, which has no descriptor and sees no later write."""
    if type(value) is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
        raise TypeError("it is an open file")


def _token(*facts: Any) -> None:
    """Stands in the pickle, which is never read, for whatever is known by these facts."""


class _Digester(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, digests: Digests, update: Any) -> None:
        def write(data: Any) -> None:  # In Python, where other threads get their turn.
            digests.spend(memoryview(data).nbytes)
            update(data)

        super().__init__(types.SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
        self._digests, self._write = digests, update

    def reducer_override(self, value: Any) -> Any:
        kind, digests = type(value), self._digests
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_array(value)
        if issubclass(kind, CODE):
            return NotImplemented if value is _token else self._reduce_code(value)
        if (named := process_state.reduce(value)) is not NotImplemented:
            return named
        refuse_open_file(value)
        if tensors.is_plain(value):
            return _token, (tensors.to_array(value), tensors.dtype_name(value.dtype))
        if str(kind.__module__).startswith("aloader.") and issubclass(kind, Indexed):
            digests.by_identity.append(value)
            parts = [part for name, part in vars(value).items() if _may_change(name, part)]
            return _token, (id(value),), parts
        if digests.same_machine and (shared := shared_objects.reduce(value)) is not NotImplemented:
            digests.shares_memory = True
            return shared
        return digests.reduce_instance(value)

    def _reduce_code(self, value: Any) -> Any:
        self._digests.code.append(value)
        if type(value) is types.CodeType:
            return _token, (marshal.dumps(value, 2),)  # Later versions depend on reference counts.
        if type(value) is types.FunctionType and (module := own_modules.home_of(value)):
            held = value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
            return _token, (module.__name__, *module_code.identity(value)), held
        reduced = super().reducer_override(own_modules.by_value_if_a_scripts(value))
        if reduced is not NotImplemented and type(value) is types.FunctionType:
            slots = reduced[2][1]  # Where cloudpickle keeps the globals of a script's function.
            opened = own_modules.globals_set_on_first_use(value.__code__)
            slots["__globals__"] = self._digests.unopened(slots["__globals__"], opened, set())
        if reduced is NotImplemented or not isinstance(value, type):
            return reduced
        with contextlib.suppress(Exception):  # Pickling an instance would note these in its class.
            copyreg._slotnames(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)

    def _reduce_array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject or array.size == 0:
            return NotImplemented
        digests, form = self._digests, (array.shape, array.strides, array.dtype)
        if array.base is None and array.nbytes < _SMALL:  # There may be one for each sample.
            self._write(array.tobytes())
            return _token, form
        may_stay = digests.same_machine or type(array) is np.memmap
        if may_stay and (file := digests.files.behind(array)) is not None:
            digests.shares_memory |= file.shared
            # A descriptor's number could be another file's by the next pass.
            digests.by_identity.append(array)
            return _token, (file.arguments, address_of(array) - file.address, *form)
        digests.spend(array.nbytes // _HASHED_PER_PICKLED)
        low, high = bounds_of(array)
        if high - low > array.nbytes:
            self._write(array.tobytes())
        else:
            self._write(Segment(low, high - low, int).view())
        return _token, form


def _may_change(name: str, part: Any) -> bool:
    first = part[0] if type(part) in (list, tuple) and part else part
    return name in _USERS_PARTS or isinstance(first, Indexed)
