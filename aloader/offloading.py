"""Choosing what a loader leaves to its device: finishing images, and ``device_transform``.

A decoder's last steps move to the device only if no code of the user's could see the difference.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from aloader._util import checks
from aloader.batch.collation import collate
from aloader.datasets.sources import SourceKind, is_async
from aloader.datasets.views.concat import Concat
from aloader.datasets.views.forwarding import Forwarding
from aloader.datasets.views.selection import Selection
from aloader.datasets.views.wrapped import as_indexed
from aloader.devices.base import Device
from aloader.devices.stages import Stage, UsersStage
from aloader.media.decoding import Decoding
from aloader.media.transforms import is_v2
from aloader.order.mix_position import Mixing
from aloader.wire.recipe import Recipe


@dataclass(frozen=True, slots=True)
class Offload:
    finishes_images: bool = False
    transform: Callable[[Any], Any] | None = None

    def stages(self, device: Device) -> list[Stage]:
        stages: list[Stage] = [] if self.transform is None else [UsersStage(self.transform)]
        if self.finishes_images:
            from aloader.media.device.stage import ImageStage

            stages.insert(0, ImageStage(device._torch_device))
        return stages


def offload(recipe: Recipe, device: Device | None, transform: Any) -> tuple[Recipe, Offload]:
    """What is left for the workers, and what the device does."""
    checks.function("device_transform", transform)
    if is_async(transform) or inspect.isgeneratorfunction(transform):
        raise TypeError("device_transform must be a plain function, since it only enqueues work")
    if transform is not None and device is None:
        raise ValueError('device_transform needs a device, such as device="cuda" or device="cpu"')
    is_indexed = recipe.kind is SourceKind.INDEXED
    if is_indexed and is_v2(transform) and _gives_channels_last(recipe):
        raise ValueError(
            "torchvision's transforms take the channels first, and these images have them last. "
            'Decode them with aloader.Image(..., layout="CHW")'
        )
    dataset = _for_device(recipe, device) if is_indexed else None
    if dataset is None:
        return recipe, Offload(False, transform)
    return replace(recipe, dataset=dataset), Offload(True, transform)


def _as_views(dataset: Any) -> Any:
    with contextlib.suppress(TypeError, IndexError):  # torch's Subset doesn't check its indices.
        return as_indexed(dataset)
    return dataset


def _gives_channels_last(recipe: Recipe) -> bool:
    leaves = _leaves(_as_views(recipe.dataset), recipe.transform is None)
    images = [image for each, plain in leaves if each and plain for image in each.images]
    return recipe.collate in (None, collate) and any(i.layout == "HWC" for i in images)


def _for_device(recipe: Recipe, device: Device | None) -> Any:
    """A copy of the dataset that leaves its images unfinished, or None if they stay on the host."""
    dataset, target = _as_views(recipe.dataset), device and device._torch_device
    leaves = [*_leaves(dataset, True)]
    images = [image for decoding, _ in leaves if decoding for image in decoding.images]
    need = next(filter(None, (image.device_option for image in images)), None)
    obstacles = {
        "the loader has no torch device": target is None,
        "the loader has a transform": recipe.transform is not None,
        "the loader has a collate of its own": recipe.collate not in (None, collate),
        "the loader has batch_size=None": not recipe.batched,
        "a map or a subclass comes after the decoder": not all(plain for _, plain in leaves),
        "the dataset's parts are decoded to different forms": (
            len({decoding and decoding.form for decoding, _ in leaves}) > 1
        ),
    }
    obstacle = next((text for text, holds in obstacles.items() if holds), None)
    if need and obstacle:
        raise ValueError(
            f"Image({need}) gives pixels only on a loader's torch device, but {obstacle}. Pass "
            f'device="cuda" and do any further work in device_transform, or leave {need} out'
        )
    # On the CPU, the workers normalise side by side, where the loader has one thread for it.
    if obstacle or not (need or (target.type != "cpu" and any(i.defers for i in images))):  # type: ignore[union-attr]
        return None
    if any(image.on == "device" for image in images):
        from aloader.media.device.stage import check_can_decode

        check_can_decode(target)
    return _deferring(dataset)


def _leaves(dataset: Any, plain: bool) -> Iterator[tuple[Decoding | None, bool]]:
    """Each source's decoder, and whether its samples reach the loader as that gives them."""
    kind = type(dataset)
    readers = (getattr(kind, name, None) for name in ("__getitem__", "read_sample", "read_batch"))
    plain &= all(getattr(read, "__module__", "").startswith("aloader.") for read in readers)
    plain &= not hasattr(kind, "__getitems__")
    if own := _own_decoders(dataset):
        yield from ((decoding, plain) for decoding in own.values())
    elif issubclass(kind, Concat | Mixing):
        for part in dataset._inners:
            yield from _leaves(part, plain)
    elif isinstance(dataset, Forwarding):
        keeps_samples = kind.read_sample in (Forwarding.read_sample, Selection.read_sample)
        yield from _leaves(dataset._inner, plain and keeps_samples)
    else:
        yield None, True


def _own_decoders(dataset: Any) -> dict[str, Decoding]:
    """By attribute. A view that only forwards ``decoding`` has none."""
    attributes = getattr(dataset, "__dict__", {})
    return {name: value for name, value in attributes.items() if type(value) is Decoding}


def _deferring(dataset: Any) -> Any:
    kind: Any = type(dataset)
    if Mixing in kind.__mro__:
        return kind([*map(_deferring, dataset._sources)], dataset._counts, dataset._seed)
    if isinstance(dataset, Concat):
        return Concat([*map(_deferring, dataset._parts)])
    other = copy.copy(dataset)
    if own := _own_decoders(dataset):
        vars(other).update({name: decoding.deferring() for name, decoding in own.items()})
    else:
        other._inner = _deferring(dataset._inner)
    return other
