"""The shared memory of torch and of ``multiprocessing``, and how a worker opens it by name."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from aloader.batch import tensors
from aloader.batch.layout import address_of
from aloader.memory.mapping import Segment

UNNAMED = (
    "it is shared memory that only a fork can inherit, unlike a tensor after share_memory_() or a "
    "multiprocessing.shared_memory.SharedMemory"
)
Named = tuple[int, int, Callable[..., np.ndarray], tuple[Any, ...]]
"""An address and a size, and the call that opens them. It has no arguments if nothing can."""


def reduce(value: Any) -> Any:
    """For a pickler, where ``value``'s own way would copy it, or have a worker delete it."""
    kind = type(value)
    if kind is _class("shared_memory", "SharedMemory"):
        return _attach, (value.name,)
    if kind is _class("shared_memory", "ShareableList"):
        return object.__new__, (kind,), vars(value)
    if isinstance(value, _class("managers", "BaseProxy") or ()):
        # Only multiprocessing's own children inherit the manager's key.
        rebuild, (*arguments, options) = value.__reduce__()
        return rebuild, (*arguments, options | {"authkey": bytes(value._authkey)})
    if issubclass(kind, (ctypes.Array, ctypes.Structure, ctypes._SimpleCData)):
        if hasattr(value, "_wrapper") and ctypes.sizeof(value):  # A RawArray or a RawValue.
            form = (value._type_, len(value)) if isinstance(value, ctypes.Array) else (kind, None)
            return _as_ctype, (np.frombuffer(value, np.uint8), *form)
    elif tensors.is_tensor_type(kind) and not tensors.is_plain(value) and _is_shared(value):
        plain = value.detach().as_subclass(sys.modules["torch"].Tensor)
        if tensors.is_plain(plain):
            return _as_tensor, (plain, kind, value.requires_grad), vars(value), None, None, _fill
    return NotImplemented


def owner_types() -> set[Any]:
    return {_class("shared_memory", "SharedMemory"), _class("heap", "Arena")} - {None}


def of_owner(owner: Any) -> Named | None:
    is_arena = type(owner) is _class("heap", "Arena")
    if (buffer := getattr(owner, "buffer" if is_arena else "_mmap", None)) is None:
        return None
    place = address_of(np.frombuffer(buffer, np.uint8)), len(buffer)
    if not is_arena:
        return *place, _open_named, (owner.name,)
    return *place, _open_arena, (owner.name, owner.size) if sys.platform == "win32" else ()


def of_tensor(value: Any) -> Named | None:
    if not (tensors.is_tensor_type(type(value)) and _is_shared(value)):
        return None
    if sys.modules["torch"].multiprocessing.get_sharing_strategy() != "file_system":
        raise TypeError(UNNAMED)
    storage = value.untyped_storage()
    return storage.data_ptr(), storage.nbytes(), _open_storage, storage._share_filename_cpu_()


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"multiprocessing.{module}"), name, None)


def _is_shared(tensor: Any) -> bool:
    return bool(tensor.is_cpu and not tensor.is_sparse and tensor.is_shared())


def _attach(name: str) -> Any:
    """Without the resource tracker, which would delete the memory when this process ends."""
    module: Any = importlib.import_module("multiprocessing.shared_memory")
    if sys.version_info >= (3, 13):
        return module.SharedMemory(name, track=False)
    tracker: Any = importlib.import_module("multiprocessing.resource_tracker")
    register, tracker.register = tracker.register, lambda *_: None
    try:
        return module.SharedMemory(name)
    finally:
        tracker.register = register


def _open_named(name: str) -> np.ndarray:
    memory = _attach(name)
    return Segment(
        address_of(np.frombuffer(memory.buf, np.uint8)), memory.size, memory.close
    ).view()


def _open_arena(name: str, size: int) -> np.ndarray:
    """On Windows, where the third argument is the mapping's name."""
    mapping: Any = mmap.mmap
    return np.frombuffer(mapping(-1, size, name), np.uint8)


def _open_storage(*name: Any) -> np.ndarray:
    torch = importlib.import_module("torch")
    storage = torch.UntypedStorage._new_shared_filename_cpu(*name)
    return tensors.to_array(torch.empty(0, dtype=torch.uint8).set_(storage))


def _as_ctype(memory: np.ndarray, kind: Any, length: int | None) -> Any:
    return (kind if length is None else kind * length).from_buffer(memory)


def _as_tensor(plain: Any, kind: type, requires_grad: bool) -> Any:
    return plain.as_subclass(kind).requires_grad_(requires_grad)


def _fill(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
