"""From what a user passes as ``device`` to the back end for it.

Only a name makes this import a framework: whoever has a framework's object has imported it.
Nothing here initialises a device.
"""

from __future__ import annotations

import sys
from typing import Any

from aloader.devices.base import Device
from aloader.errors import require


def choose_device(device: Any) -> Device:
    if isinstance(device, Device):
        return device
    if isinstance(device, str) or _is(device, "torch", "device"):
        return _choose_torch(device)
    if _is(device, "jax", "Device") or _is(device, "jax.sharding", "Sharding"):
        from aloader.devices._jax import JaxDevice

        return JaxDevice(device)
    if _is(device, "pyopencl", "Context"):
        from aloader.devices._opencl import OpenCLDevice

        return OpenCLDevice(device)
    raise TypeError(
        "device must be a torch device or its name (such as 'cuda:0'), a JAX device or sharding, "
        f"a PyOpenCL context or an instance of aloader.devices.Device, not {device!r}"
    )


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _choose_torch(device: Any) -> Device:
    require("torch", "torch", f"device={device!r}")
    from aloader.devices._accelerator import AcceleratorDevice
    from aloader.devices._cuda import CudaDevice
    from aloader.devices._torch import TorchDevice, find

    found = find(device)
    # MPS has one stream, and a copy that doesn't block reads its source whenever that is committed.
    if found.type in ("cpu", "mps"):
        return TorchDevice(found)
    backend = CudaDevice if found.type == "cuda" else AcceleratorDevice
    return backend(found).indexed_if_initialised()
