"""CUDA and ROCm, which torch also calls "cuda": a side stream, and slabs pinned in place.

Streams and events all come from ``torch.cuda``, because only its events can sleep while they wait.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from aloader.devices._accelerator import AcceleratorDevice, SideStream
from aloader.devices.base import Stream

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device's context.


class CudaDevice(AcceleratorDevice):
    def bind(self) -> None:
        torch.cuda.set_device(self._index)

    def open_stream(self) -> Stream:
        return CudaStream(self._at(self._index).device)

    def _current_index(self) -> int:
        return torch.cuda.current_device()


class CudaStream(SideStream):
    def pin(self, buffer: np.ndarray) -> None:
        self._call("cudaHostRegister", buffer.ctypes.data, buffer.nbytes, _PORTABLE)

    def unpin(self, buffer: np.ndarray) -> None:
        self._call("cudaHostUnregister", buffer.ctypes.data)

    def _call(self, function: str, *arguments: int) -> None:
        runtime = self._api.cudart()
        code = getattr(runtime, function)(*arguments)
        if int(code) == 0:
            return
        # The runtime keeps the error for this thread, and torch would blame a later call for it.
        # torch has no cudaGetLastError to rely on, but it calls that after launching any kernel.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)
        raise RuntimeError(f"{function} failed: {runtime.cudaGetErrorString(code)} ({int(code)})")

    @property
    def _api(self) -> Any:
        return torch.cuda

    def _new_stream(self) -> Any:
        return self._api.Stream(self._device)

    def _new_event(self) -> Any:
        return self._api.Event(blocking=True)
