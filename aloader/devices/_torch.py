"""torch devices by name, and the back end whose copies end before they return: CPU and MPS.

On the CPU, a tensor shares its array's memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from aloader.batch import tensors
from aloader.devices.base import STAYS, Device, Event, Stream


def find(given: str | torch.device) -> torch.device:
    """The device, once it is known to be present. Counting devices creates no context."""
    try:
        device = torch.device(given)
    except RuntimeError:
        raise ValueError(
            f"device={given!r} is not the name of a torch device, such as 'cpu', 'cuda' or 'cuda:1'"
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    count = _count(device.type)
    if not count:
        raise ValueError(
            f"device={given!r} is not available: torch {torch.__version__} finds no "
            f"{device.type} accelerator"
        )
    # torch keeps an index in one byte, so it reads "cuda:256" as "cuda:0".
    if str(device) != str(given) or not 0 <= (device.index or 0) < count:
        present = ", ".join(f"{device.type}:{index}" for index in range(count))
        raise ValueError(f"device={given!r} is not available: torch finds only {present}")
    return device


def _count(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count()
    count = torch.accelerator.device_count()
    # Only where there is one: torch 2.6 raises if it is asked for an accelerator that it lacks.
    accelerator = torch.accelerator.current_accelerator() if count else None
    return count if accelerator and accelerator.type == kind else 0


class TorchDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self.device = self._torch_device = device

    def __repr__(self) -> str:
        return repr(str(self.device))

    def open_stream(self) -> Stream:
        return TorchStream(self.device)


class TorchStream(Stream):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def copy(self, array: np.ndarray) -> torch.Tensor:
        return self._move(_as_tensor(array))

    def record(self) -> Event:
        return _Reached()

    def close(self) -> None:
        pass

    def transform(self, function: Callable[[Any], Any], batch: Any) -> Any:
        return function(batch)

    def _owns(self, value: Any, kinds: set[type]) -> bool:
        return isinstance(value, torch.Tensor) and value.device == self._device

    def _copy_leaf(self, value: Any, sources: list[Any]) -> Any:
        if not isinstance(value, torch.Tensor):
            return super()._copy_leaf(value, sources)
        if value.device == self._device:
            return STAYS
        sources.append(value)
        return self._move(value)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device)


class _Reached(Event):
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        pass


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    # By name, because from_numpy doesn't know ml_dtypes' bfloat16 and 8-bit floats.
    name = array.dtype.name
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"torch has no {name} dtype: convert the array in the dataset or transform")
    tensor: torch.Tensor = tensors.from_array(array.view(tensors.carrier(dtype)), name)
    return tensor
