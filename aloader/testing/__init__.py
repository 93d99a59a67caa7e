"""Tools for tests: a device that needs no hardware, and a check for device plug-ins."""

from aloader.testing.conformance import check_device
from aloader.testing.simulated import SimulatedDevice

__all__ = ["SimulatedDevice", "check_device"]
