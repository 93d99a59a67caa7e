"""``pin_memory=True``: a device whose memory is torch's pinned host memory.

Batches are copied there, and slabs are not pinned in place. The consumer's own ``non_blocking``
copy may outlast its batch, and only torch's allocator holds a block back until that has ended.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from aloader.devices._torch import TorchStream
from aloader.devices.base import Device, Stream


@dataclass(frozen=True)
class PinnedMemory(Device):
    index: int
    """The consumer's current accelerator. Pinning under another would create a context there."""

    @classmethod
    def if_available(cls) -> PinnedMemory | None:
        """None where torch's loader doesn't pin either."""
        found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        if not found or found.type == "mps":
            return None
        return cls(torch.accelerator.current_device_index())

    def bind(self) -> None:
        torch.set_num_threads(1)  # For this thread, whose copies would take the workers' cores.
        torch.accelerator.set_device_index(self.index)

    def open_stream(self) -> Stream:
        return _Pinning(torch.device("cpu"))


class _Pinning(TorchStream):
    _walks_batches = True  # A container may have a pin_memory method of its own.

    def _copy_leaf(self, value: Any, sources: list[Any]) -> Any:
        return pinned(value)


def pinned(batch: Any) -> Any:
    return pin_memory(batch)  # type: ignore[no-untyped-call]
