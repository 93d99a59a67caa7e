"""torch tensors seen as NumPy arrays and back, without copies.

torch is imported only to make a tensor: if no one has imported it, nothing is a tensor.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

_SHARED_WITH_NUMPY = frozenset(
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "  # noqa: SIM905
    "float16 float32 float64 complex64 complex128".split()
)


def is_tensor_type(kind: type) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and issubclass(kind, tensor)


def is_plain(value: Any) -> bool:
    """Whether ``value`` is a tensor that its bytes, shape and dtype describe in full."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) is getattr(torch, "Tensor", None)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
        and not (value.is_conj() or value.is_neg())
    )


def has_array(value: Any) -> bool:
    """Whether ``value`` is a plain tensor of a dtype that NumPy has too."""
    return is_plain(value) and dtype_name(value.dtype) in _SHARED_WITH_NUMPY


def is_channels_last(tensor: Any) -> bool:
    """Whether a plain tensor is packed as torch's ``channels_last`` or ``channels_last_3d``."""
    if tensor.ndim not in (4, 5) or tensor.is_contiguous():
        return False
    return bool(tensor.movedim(1, -1).is_contiguous())


def channels_second(tensor: Any) -> Any:
    return tensor.movedim(-1, 1)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def carrier(dtype: Any) -> np.dtype[Any]:
    """The NumPy dtype that holds a torch dtype: itself, or integers for bfloat16 and the like."""
    name = dtype_name(dtype)
    return np.dtype(name if name in _SHARED_WITH_NUMPY else f"int{8 * dtype.itemsize}")


def to_array(tensor: Any) -> np.ndarray:
    """A plain tensor's memory, as an array of its carrier dtype."""
    if dtype_name(tensor.dtype) not in _SHARED_WITH_NUMPY:
        tensor = tensor.view(getattr(sys.modules["torch"], carrier(tensor.dtype).name))
    array: np.ndarray = tensor.numpy()
    return array


def from_array(array: np.ndarray, name: str) -> Any:
    """The inverse of ``to_array``, given the tensor's ``dtype_name``."""
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array)
    return tensor if name in _SHARED_WITH_NUMPY else tensor.view(getattr(torch, name))
