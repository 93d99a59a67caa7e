"""Devices that batches are copied to, and the three classes that plug a new one in."""

from aloader.devices.base import Device, Event, Stream

__all__ = ["Device", "Event", "Stream"]
