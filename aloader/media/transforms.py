"""Giving torchvision's v2 transforms NumPy images, which they would pass through unchanged."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aloader.media.finishing import as_output
from aloader.media.framing import Shape, in_proportion

_CHANNELS = (1, 3, 4)


def is_v2(function: Any) -> bool:
    v2 = sys.modules.get("torchvision.transforms.v2")
    return v2 is not None and isinstance(function, v2.Transform)


def adapt(function: Any) -> Any:
    """``function`` itself, unless it is a v2 transform that doesn't begin by taking arrays."""
    if not is_v2(function):
        return function
    v2 = sys.modules["torchvision.transforms.v2"]
    steps = [*_steps(function)]
    if isinstance(steps[0], v2.ToTensor | v2.ToPILImage | v2.Lambda):
        return function
    wants_pil = any(isinstance(step, v2.ToTensor | v2.PILToTensor) for step in steps)
    return _OnArrays(function, "pil" if wants_pil else "torch")


class _OnArrays:
    """Images have 1, 3 or 4 channels, last or first. Masks are planes in an image's proportions.

    In a sample with no such image, the largest plane is a grey one.
    """

    def __init__(self, transform: Callable[[Any], Any], output: str) -> None:
        self.transform, self._output = transform, output

    def __repr__(self) -> str:
        return repr(self.transform)

    def __call__(self, sample: Any) -> Any:
        from torch.utils._pytree import tree_leaves, tree_map_only
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import get_size

        leaves = tree_leaves(sample)
        arrays = [a for a in leaves if isinstance(a, np.ndarray) and _is_numeric_plane(a)]
        if not arrays:
            return self.transform(sample)
        shapes = [tuple(get_size(leaf)) for leaf in leaves if _is_wrapped_image(leaf)]
        most = max(array.ndim for array in arrays)
        widest = [array for array in arrays if array.ndim == most]
        images = {id(a): image for a in widest if (image := _channels_first(a)) is not None}
        grey = max(widest, key=np.size)
        if not (images or shapes) and grey.shape[-1] > max(_CHANNELS):
            images = {id(grey): grey[..., None, :, :]}
        shapes += [image.shape[-2:] for image in images.values()]

        def wrapped(array: np.ndarray) -> Any:
            if (image := images.get(id(array))) is not None:
                if self._output == "pil":
                    return as_output(np.moveaxis(image, 0, -1), "pil", is_mask=False)
                return tv_tensors.Image(_for_torch(image, np.float32))
            if _is_numeric_plane(array) and any(_is_mask(array, shape) for shape in shapes):
                return tv_tensors.Mask(_for_torch(array, np.int32))
            return array

        made = self.transform(tree_map_only(np.ndarray, wrapped, sample))
        # Plain tensors are written straight to the slab.
        plain = (tv_tensors.Image, tv_tensors.Mask)
        return tree_map_only(plain, lambda tensor: tensor.data, made)


def _steps(transform: Any) -> Iterator[Any]:
    if inner := getattr(transform, "transforms", None):
        for step in inner:
            yield from _steps(step)
    else:
        yield transform


def _is_numeric_plane(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.dtype.kind in "buif"


def _is_wrapped_image(value: Any) -> bool:
    import torch
    from PIL.Image import Image

    return isinstance(value, Image) or (isinstance(value, torch.Tensor) and value.ndim > 2)


def _channels_first(array: np.ndarray) -> np.ndarray | None:
    if array.ndim > 2 and array.shape[-1] in _CHANNELS:
        return np.moveaxis(array, -1, -3)
    return array if array.ndim > 2 and array.shape[-3] in _CHANNELS else None


def _is_mask(array: np.ndarray, shape: Shape) -> bool:
    """Boxes and points have at most four columns."""
    own = array.shape[-2:]
    return own == shape or (min(own) > max(_CHANNELS) and in_proportion(own, shape))


def _for_torch(array: np.ndarray, wider: type) -> np.ndarray:
    """torch takes no reversed or read-only array, and can't flip 16 bits without a sign."""
    if array.dtype == np.uint16:
        return array.astype(wider) / 65535 if wider is np.float32 else array.astype(wider)
    return array if array.flags.writeable and min(array.strides) >= 0 else array.copy()
