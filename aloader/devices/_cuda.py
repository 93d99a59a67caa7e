"""CUDA and ROCm, which torch also calls "cuda": a side stream, and slabs pinned in place.

Streams and events all come from ``torch.cuda``, because only its events can sleep while they wait.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from typing import Any

import numpy as np
import torch

from aloader.batch import tensors
from aloader.devices._accelerator import AcceleratorDevice, SideStream
from aloader.devices.base import Stream

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device's context.
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class CudaDevice(AcceleratorDevice):
    def bind(self) -> None:
        torch.cuda.set_device(self._index)
        # Otherwise this thread's calls would break a graph capture on any other thread.
        _exchange_capture_mode()(ctypes.byref(ctypes.c_int(_RELAXED)))

    def open_stream(self) -> Stream:
        return CudaStream(self._at(self._index).device)

    def _current_index(self) -> int:
        return torch.cuda.current_device()


@functools.cache
def _exchange_capture_mode() -> Any:
    """torch doesn't expose this function of the driver's."""
    windows = sys.platform == "win32"
    if not (hip := torch.version.hip):
        driver = ctypes.CDLL("nvcuda.dll" if windows else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    # On Linux a library's handle also finds the symbols of those that it was linked with.
    runtime = ctypes.CDLL(f"amdhip64_{hip.partition('.')[0]}.dll" if windows else torch._C.__file__)
    return runtime.hipThreadExchangeStreamCaptureMode


class CudaStream(SideStream):
    _can_pin = True

    def pin(self, buffer: np.ndarray) -> None:
        self._can_pin = False
        self._call("cudaHostRegister", buffer.ctypes.data, buffer.nbytes, _PORTABLE)
        self._can_pin = True

    def unpin(self, buffer: np.ndarray) -> None:
        self._call("cudaHostUnregister", buffer.ctypes.data)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        """From pageable memory, a copy would first wait for all that is on the stream."""
        if self._can_pin and _is_packed(tensor):
            try:
                tensor = tensor.pin_memory()  # In a pinned slab, this is the tensor itself.
            except RuntimeError:
                self._can_pin = False
                self._clear_error()
        return super()._move(tensor)

    def _call(self, function: str, *arguments: int) -> None:
        runtime = self._api.cudart()
        code = getattr(runtime, function)(*arguments)
        if int(code) != 0:
            self._clear_error()
            text = runtime.cudaGetErrorString(code)
            raise RuntimeError(f"{function} failed: {text} ({int(code)})")

    def _clear_error(self) -> None:
        # The runtime keeps the error for this thread, and torch would blame a later call for it.
        # torch has no cudaGetLastError to rely on, but it calls that after launching any kernel.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)

    @property
    def _api(self) -> Any:
        return torch.cuda

    def _new_stream(self) -> Any:
        # torch deals streams from a small pool for each priority. Graphs are captured on the
        # ordinary pool's, where the loader's copies would become part of the graph.
        return self._api.Stream(self._device, priority=-1)

    def _new_event(self) -> Any:
        return self._api.Event(blocking=True)


def _is_packed(tensor: torch.Tensor) -> bool:
    return tensors.is_plain(tensor) and (tensor.is_contiguous() or tensors.is_channels_last(tensor))
