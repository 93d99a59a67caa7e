"""From what a user passes as ``device`` to the back end for it."""

from __future__ import annotations

from typing import Any

from aloader.devices.base import Device


def choose_device(device: Any) -> Device:
    if isinstance(device, Device):
        return device
    raise TypeError(f"device must be an aloader.devices.Device, not {device!r}")
