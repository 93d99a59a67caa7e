"""torch accelerators that have streams: each loader copies on a side stream of its own.

torch keeps a current device and stream for each thread. They are set only on the loader's threads,
and every call in the consumer's thread that could touch a device names it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch

from aloader.devices._torch import TorchDevice, TorchStream
from aloader.devices.base import Event, Stream


class AcceleratorDevice(TorchDevice):
    def bind(self) -> None:
        torch.accelerator.set_device_index(self._index)

    def open_stream(self) -> Stream:
        device = self._at(self._index).device
        try:
            torch.ones(1, device=device).record_stream(torch.accelerator.current_stream(device))
        except NotImplementedError:  # Its allocator can't share a block between two streams.
            return TorchStream(device)
        return SideStream(device)

    def indexed_if_initialised(self) -> Self:
        """With no index, the calling thread's current device, if asking would start nothing."""
        module = torch.get_device_module(self.device.type)
        if self.device.index is None and getattr(module, "is_initialized", lambda: True)():
            return self._at(self._current_index())
        return self

    def _settled(self) -> Self:
        return self._at(self.indexed_if_initialised()._index)

    @property
    def _index(self) -> int:
        # Selecting a device initialises the accelerator, so until then the current one is 0.
        return self.device.index or 0

    def _at(self, index: int) -> Self:
        return type(self)(torch.device(self.device.type, index))

    def _current_index(self) -> int:
        return torch.accelerator.current_device_index()


class SideStream(TorchStream):
    """It is current during each copy and stage. torch pools streams, so none is destroyed.

    A copy's block comes from the caching allocator's pool for this stream, where none of the
    consumer's kernels can still be using it, provided that ``hand_over`` has told the allocator.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._default = self._api.current_stream(device)
        self._side = self._new_stream()
        self._is_behind = False
        """Whether a batch has tensors that work on the default stream may still be writing."""

    def record(self) -> Event:
        event = self._new_event()
        event.record(self._side)
        return _Recorded(event)

    def hand_over(self, device_array: torch.Tensor) -> torch.Tensor:
        # The copy has ended, but a batch may be dropped while kernels that read it are queued.
        if _is_dense(device_array):
            device_array.record_stream(self._api.current_stream(self._device))
        return device_array

    def transform(self, function: Callable[[Any], Any], batch: Any) -> Any:
        if self._is_behind:
            self._is_behind = False
            self._side.wait_stream(self._default)
        return self._on_side(function, batch)

    def _copy_leaf(self, value: Any, sources: list[Any]) -> Any:
        if self._owns(value, set()):
            self._is_behind = True
            sources.append(value)  # Or its memory could be reused while a stage reads it.
        return super()._copy_leaf(value, sources)

    def _on_side(self, function: Callable[[Any], Any], batch: Any) -> Any:
        self._api.set_stream(self._side)
        try:
            return function(batch)
        finally:
            self._api.set_stream(self._default)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_dense(tensor):
            # record_stream refuses it, so it is allocated where a plain `to` would put it.
            return super()._move(tensor)
        moved: torch.Tensor = self._on_side(lambda t: t.to(self._device, non_blocking=True), tensor)
        return moved

    @property
    def _api(self) -> Any:
        """The module with ``current_stream`` and ``set_stream`` for this family of streams."""
        return torch.accelerator

    def _new_stream(self) -> Any:
        return torch.Stream(self._device)

    def _new_event(self) -> Any:
        return torch.Event(self._device)


class _Recorded(Event):
    def __init__(self, event: Any) -> None:
        self._event = event

    def done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
