"""JAX, for a device or a sharding: ``device_put``, and events that wait for the arrays it gave.

A CPU device may alias the source. That is safe, since JAX then refers to it and so keeps its lease.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from aloader.devices.base import Device, Event, Stream


class JaxDevice(Device):
    def __init__(self, target: Any) -> None:
        self._target = target
        self._sharding = target if isinstance(target, Sharding) else SingleDeviceSharding(target)
        try:
            local = self._sharding.addressable_devices
        except ValueError as error:  # An abstract mesh.
            raise ValueError(f"device={target!r} names no devices: {error}") from None
        if not local:
            raise ValueError(f"device={target!r} is not available: it belongs to another process")

    def __repr__(self) -> str:
        return repr(self._target)

    def open_stream(self) -> Stream:
        return JaxStream(self._sharding)


class JaxStream(Stream):
    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._arrays: list[Any] = []
        self._last: _Ready | None = None
        self._warned = False

    def copy(self, array: np.ndarray) -> jax.Array:
        _check_narrowing(array)
        sharding = _for_rank(self._sharding, array.ndim)
        result: jax.Array
        if sharding.is_fully_addressable:
            result = jax.device_put(array, _for_shape(sharding, array.shape))
        else:
            result = _join_processes(array, sharding)
        self._arrays.append(result)
        return result

    def _copy_leaf(self, value: Any, sources: list[Any]) -> Any:
        if isinstance(value, jax.Array) and value.is_fully_addressable:
            value = np.asarray(value)  # It was made on whichever device JAX chose.
        return super()._copy_leaf(value, sources)

    def transform(self, function: Callable[[Any], Any], batch: Any) -> Any:
        # The function may donate its arrays, and then no one could wait for their copies.
        jax.block_until_ready(self._arrays)  # type: ignore[no-untyped-call]
        for array in self._arrays:
            self.hand_over(array)
        self._arrays = []
        made = function(batch)
        self._arrays = [leaf for leaf in jax.tree.leaves(made) if isinstance(leaf, jax.Array)]
        return made

    def _owns(self, value: Any, kinds: set[type]) -> bool:
        return False  # ``transform`` has handed over the arrays that were copied.

    def record(self) -> Event:
        self._last = _Ready(self._arrays, self._last)
        self._arrays = []
        return self._last

    def hand_over(self, device_array: jax.Array) -> jax.Array:
        if not self._warned and self._sharding.is_fully_addressable:
            wanted = _for_rank(self._sharding, device_array.ndim)
            if _for_shape(wanted, device_array.shape) is not wanted:
                self._warned = True
                warnings.warn(
                    f"An array of shape {device_array.shape} doesn't divide among the devices of "
                    f"{wanted}, so the axes that don't are replicated. To avoid that, use a "
                    "batch_size that divides, with drop_last=True.",
                    stacklevel=1,
                )
        return device_array

    def close(self) -> None:
        self._last = None


class _Ready(Event):
    """JAX has no queue to order transfers, so each event also covers the one before it."""

    def __init__(self, arrays: list[Any], previous: _Ready | None) -> None:
        self._arrays, self._previous = arrays, previous

    def done(self) -> bool:
        previous = self._previous
        return (previous is None or previous.done()) and all(a.is_ready() for a in self._arrays)

    def wait(self) -> None:
        if self._previous is not None:
            with contextlib.suppress(Exception):  # That error belongs to an earlier batch.
                self._previous.wait()
        errors = []
        for array in self._arrays:
            try:
                array.block_until_ready()
            except Exception as error:  # The others may still be reading.
                errors.append(error)
        # From here on the consumer may drop or donate them.
        self._arrays, self._previous = [], None
        if errors:
            raise errors[0]


def _check_narrowing(array: np.ndarray) -> None:
    if array.dtype.kind not in "iufc" or not array.size:
        return
    narrow = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    if narrow == array.dtype:
        return
    if array.dtype.kind in "iu":
        limits, ends = np.iinfo(narrow), (int(array.min()), int(array.max()))
        unfit = [value for value in ends if not limits.min <= value <= limits.max]
    else:
        with np.errstate(over="ignore"):
            infinite = np.isinf(array.astype(narrow))
        unfit = array[infinite & np.isfinite(array)][:1].tolist() if infinite.any() else []
    if unfit:
        raise OverflowError(
            f"JAX narrows {array.dtype} to {narrow}, which can't hold {unfit[0]}, in an array of "
            f"shape {array.shape}. Set JAX_ENABLE_X64=1, or leave that field on the host, for "
            "example as strings."
        )


def _for_rank(sharding: Sharding, ndim: int) -> Sharding:
    """Without the axes that an array lacks, so that one spec serves both images and labels."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > ndim:
        return _with_spec(sharding, tuple(sharding.spec)[:ndim])
    return sharding


def _for_shape(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    """With the axes that don't divide replicated, since JAX has no uneven shards."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = tuple(sharding.spec)
    fitted = tuple(
        None if length % _parts(sharding, axes) else axes
        for axes, length in zip(spec, shape, strict=False)
    )
    return sharding if fitted == spec else _with_spec(sharding, fitted)


def _parts(sharding: NamedSharding, axes: Any) -> int:
    names = axes if isinstance(axes, tuple) else (axes,)
    return math.prod(sharding.mesh.shape[name] for name in names if name is not None)


def _with_spec(sharding: NamedSharding, spec: tuple[Any, ...]) -> NamedSharding:
    partition = PartitionSpec(*spec)  # type: ignore[no-untyped-call]
    return NamedSharding(sharding.mesh, partition, memory_kind=sharding.memory_kind)


def _join_processes(array: np.ndarray, sharding: Sharding) -> Any:
    """The global array of which this process has ``array``.

    An axis that doesn't divide can't be replicated here: the other processes have the rest of it.
    """
    try:
        return jax.make_array_from_process_local_data(sharding, array)  # type: ignore[no-untyped-call]
    except ValueError as error:
        error.add_note(
            f"This process's part, of shape {array.shape}, must divide among its devices. "
            "Use a batch_size that does, with drop_last=True."
        )
        raise
