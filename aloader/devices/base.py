"""The three classes that a device plugs in with.

Apart from ``Stream.hand_over`` and ``Event.done``, the loader calls them on threads of its own,
each of which has called ``Device.bind`` once. One thread makes all the other calls on a stream,
and a second one waits for its events, in the order in which they were recorded. Only the
default ``Stream.transform`` waits on the first.
"""

from __future__ import annotations

import abc
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from aloader.batch import tensors

STAYS = object()


class Event(abc.ABC):
    """The point at which every copy enqueued before it has ended."""

    @abc.abstractmethod
    def done(self) -> bool:
        """Whether that point has been reached. It doesn't block, and any thread may call it."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Block until then, without the GIL.

        If a copy failed, raise, but only once none of them can read its source any more.
        """


class Stream(abc.ABC):
    """An ordered queue of copies to one device."""

    _walks_batches = False
    """Whether ``_copy_leaf`` is given each batch whole."""

    @abc.abstractmethod
    def copy(self, array: np.ndarray) -> Any:
        """Enqueue a copy, and return the device array that it will fill.

        The array stays unchanged until the next event is done, and for as long as anything refers
        to it. So a device in host memory may keep it and copy nothing. Any other must let go of it,
        or its slab is never reused.

        Args:
            array: Numeric, C-contiguous, writable and in native byte order. It may be empty, have
                no axes, or lie outside any pinned slab. Tensors are converted, bfloat16 through
                ``ml_dtypes``.
        """

    @abc.abstractmethod
    def record(self) -> Event:
        """An event for the copies enqueued so far. Called after each batch, even a failed one."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the stream. No copy is in flight, and nothing is pinned.

        Device arrays that were handed over must stay valid.
        """

    def pin(self, buffer: np.ndarray) -> None:  # noqa: B027
        """Prepare a slab for many copies from it. Called before the first.

        If this raises, the loader warns once and pins no more.

        Args:
            buffer: The slab, as a byte array.
        """

    def unpin(self, buffer: np.ndarray) -> None:  # noqa: B027
        """Undo ``pin``, given the same array. No copy from it is in flight."""

    def hand_over(self, device_array: Any) -> Any:
        """What the consumer gets. Called in the consumer's thread, after the array's event.

        It must not block.

        Args:
            device_array: What ``copy`` returned or, after ``transform``, any value of such a type.
        """
        return device_array

    def transform(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """``function(batch)``, for a batch whose copies have been enqueued.

        The next event must cover the function's work. By default this waits for the copies first,
        on the calling thread, which suits a function whose work has ended when it returns.

        Args:
            function: The loader's ``device_transform``.
            batch: The batch, holding what ``copy`` returned.
        """
        self.record().wait()
        return function(batch)

    def _owns(self, value: Any, kinds: set[type]) -> bool:
        """Whether ``value`` is a device array. ``kinds`` are the types that ``copy`` has given."""
        return type(value) in kinds

    def _copy_leaf(self, value: Any, sources: list[Any]) -> Any:
        """The device's copy of one value of a batch, or ``STAYS`` if it isn't an array of numbers.

        What the copy reads is added to ``sources`` first, to be kept until the next event is done.
        """
        if (array := source_array(value)) is None:
            return STAYS
        sources.append(array)
        return self.copy(array)


class Device(abc.ABC):
    """Pass an instance as ``Loader(..., device=...)``. Several loaders may share one."""

    _torch_device: Any = None
    """The ``torch.device`` that batches arrive on, if they arrive as tensors."""

    @abc.abstractmethod
    def open_stream(self) -> Stream:
        """Called once for each loader, before its workers start."""

    def bind(self) -> None:  # noqa: B027
        """Select this device in the calling thread."""

    def _settled(self) -> Device:
        """Called in the consumer's thread as the loader starts: the device that it is to use."""
        return self


def source_array(value: Any) -> np.ndarray | None:
    """``value`` as ``Stream.copy`` takes it, or None if it stays on the host."""
    if tensors.is_tensor_type(type(value)):
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        value, name = tensors.to_array(tensor), tensors.dtype_name(tensor.dtype)
        if value.dtype.name != name:
            try:
                value = value.view(getattr(importlib.import_module("ml_dtypes"), name))
            except (ImportError, AttributeError):
                raise TypeError(
                    f"a {name} tensor can go to this device only through the ml_dtypes package"
                ) from None
    if type(value) not in (np.ndarray, np.memmap):
        return None
    if value.dtype.kind not in "biufc" and value.dtype.type.__module__ != "ml_dtypes":
        return None
    native = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
    return np.require(np.asarray(value), native, ["C", "A", "W"])
