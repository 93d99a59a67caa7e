"""``pin_memory=True``: batches are copied to torch's pinned memory.

Slabs are not pinned in place. The consumer's own ``non_blocking`` copy may outlast its batch, and
only torch's allocator holds a block back until that copy has ended.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils import pin_memory as theirs

from aloader.devices._torch import TorchStream
from aloader.devices.base import Device, Stream

_pinned: Callable[[Any], Any] = theirs.pin_memory


def can_pin() -> bool:
    """Whether torch's loader would."""
    found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return bool(found and found.type != "mps")


@dataclass(frozen=True)
class PinningCollate:
    """For batches that are made in the consumer's thread, where a device would read ahead."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        return _pinned(self.collate(samples))


@dataclass(frozen=True)
class PinnedMemory(Device):
    """For all other batches."""

    index: int = 0
    """The consumer's current accelerator. Pinning under another would create a context there."""

    def bind(self) -> None:
        # As in torch's pinning thread, or the copies would take the workers' cores.
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(self.index)

    def open_stream(self) -> Stream:
        return _Pinning(torch.device("cpu"))

    def _settled(self) -> PinnedMemory:
        torch.get_num_threads()  # A thread that hasn't yet asked would take the count from `bind`.
        return PinnedMemory(torch.accelerator.current_device_index())


class _Pinning(TorchStream):
    _walks_batches = True  # A container may have a pin_memory method of its own.

    def _copy_leaf(self, value: Any, sources: list[Any]) -> Any:
        return _pinned(value)
