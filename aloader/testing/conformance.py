"""Checks that a device keeps its side of the contract in ``aloader.devices``.

It uses the device as a loader does: the same threads, and host memory that is written over as soon
as the event is done and nothing refers to it. So a device that aliases its source passes, provided
that it keeps a reference.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from aloader._util.threads import ThreadPool
from aloader.batch import tensors
from aloader.devices import copier
from aloader.devices.base import Device, Event, Stream
from aloader.devices.choice import choose_device
from aloader.errors import summary
from aloader.loader import Loader

T = TypeVar("T")

_ROWS = 240  # A sharding over any likely number of devices divides it.
_SHAPES = [(_ROWS, 4), (_ROWS, 4, 2, 3), (_ROWS,), (0, 4), (_ROWS, 0), ()]
_LARGE = (_ROWS, 4096)  # Copying a few of these outlasts a switch of threads.
_LETTING_GO = 5.0  # Seconds for a framework's own threads to drop what they refer to.
_REQUIRED = ["bool", "uint8", "int8", "int16", "int32", "int64", "float32"]
_OPTIONAL = ["uint16", "uint32", "uint64", "float16", "float64", "complex64", "complex128"]
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def check_device(device: Any, *, read: Callable[[Any], Any] | None = None) -> None:
    """Raise ``AssertionError``, saying which rule was broken, if a loader can't rely on ``device``.

    It checks that:

    - Every dtype and shape arrives exactly. 64-bit types may be narrowed to 32 bits. Complex types,
      ``float16``, ``float64`` and unsigned types wider than a byte may be a ``TypeError``.
    - No integer is changed by narrowing. Any error will do instead.
    - Copies have ended when ``wait`` returns or ``done`` is true: their sources are then written
      over. A device array may alias a source that it refers to.
    - The same holds from pinned memory, unless ``pin`` raises.
    - Device arrays outlast later copies and their stream, and two streams are independent.
    - No source is kept once its device array is gone.
    - A loader with a worker delivers the right batches.

    Args:
        device: Anything that ``Loader(..., device=...)`` takes.
        read: From an array that was handed over to its values on the host. Not needed for torch
            tensors, PyOpenCL arrays, or anything that ``numpy.asarray`` converts.
    """
    chosen = choose_device(device)._settled()
    check = _Check(chosen, read or _read)
    try:
        check.run()
    except BaseException:
        check.give_up()
        raise
    finally:
        check.end_threads()


def _read(device_array: Any) -> Any:
    if tensors.is_tensor_type(type(device_array)):
        return device_array.cpu().numpy()
    if (opencl := sys.modules.get("pyopencl.array")) and isinstance(device_array, opencl.Array):
        return device_array.get()
    if (array := np.asarray(device_array)).dtype == object:
        raise TypeError(f"can't read a {type(device_array).__name__}: pass read= to check_device")
    return array


def _values(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    """Random, so that no stale or misplaced bytes match, and exact even when narrowed."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype)
    if kind.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    if kind.kind in "iu":
        limits = np.iinfo(_NARROWED.get(dtype, dtype))
        return np.array(rng.integers(limits.min, limits.max, shape, np.int64), kind)
    real, imaginary = rng.integers(-1000, 1000, (2, *shape)) / 4
    return np.array(real + 1j * imaginary if kind.kind == "c" else real, kind)


def _sample(index: int) -> dict[str, Any]:
    return {"values": _values((_ROWS, 128), "float32", index), "name": str(index)}


class _Samples:
    def __len__(self) -> int:
        return 12

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _sample(index)


class _Slab:
    """Page-aligned host memory that holds one source, and knows whether anything refers to it."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, max(size, mmap.PAGESIZE))
        self.bytes = np.frombuffer(self._memory, np.uint8)
        self.lease: Callable[[], object] = lambda: None

    def holding(self, values: np.ndarray) -> np.ndarray:
        lease = np.frombuffer(self._memory, np.uint8)
        self.lease = weakref.ref(lease)
        source = np.ndarray(values.shape, values.dtype, lease)
        source[...] = values
        return source

    def reuse(self) -> None:
        if self.lease() is None:
            self.bytes[::-64] = 0xA5  # From the end, which a running copy reads last.
            self.bytes[:] = 0xA5


@dataclass(slots=True)
class _Sent:
    expected: np.ndarray
    slab: _Slab
    source: np.ndarray | None
    array: Any = None


class _Check:
    def __init__(self, device: Device, read: Callable[[Any], Any]) -> None:
        self._device, self._read = device, read
        self._enqueuer, self._waiter = ThreadPool(1, "aloader-copy"), ThreadPool(1, "aloader-event")
        self._open: list[Stream] = []
        self._pinned: list[tuple[Stream, _Slab]] = []
        self._sent: list[_Sent] = []
        self._events: list[Event] = []
        self._stuck = False

    def run(self) -> None:
        for thread in self._enqueuer, self._waiter:
            self._call(thread, "bind", self._device.bind)
        stream, other = self._open_stream(), self._open_stream()
        self._wait(self._record(stream))
        self._dtypes_and_shapes(stream)
        self._wide_integers(stream)
        for finish in self._wait, self._poll:
            self._several_in_flight(stream, finish, pin=False)
            self._several_in_flight(stream, finish, pin=True)
        self._compare_all("changed after later copies")
        self._close(stream)
        self._arrive(other, [self._send(other, _values((_ROWS, 4), "int32", 0))])
        self._close(other)
        self._compare_all("changed when its stream was closed")
        self._sources_are_let_go()
        self._through_a_loader()

    def give_up(self) -> None:
        """Release the streams if that is safe. A broken device may use the memory for ever."""
        copier.keep_for_ever((self._sent, self._events))
        with contextlib.suppress(AssertionError):
            while self._open and not self._stuck:
                stream = self._open[-1]
                self._call(self._waiter, "wait", self._record(stream).wait)
                self._close(stream)

    def end_threads(self) -> None:
        for thread in self._enqueuer, self._waiter:
            thread.close(0 if self._stuck else copier.DEADLINE)

    # The rules.

    def _dtypes_and_shapes(self, stream: Stream) -> None:
        for dtype in _REQUIRED + _OPTIONAL:
            refusal = TypeError if dtype in _OPTIONAL else ()
            values = [_values(shape, dtype, seed) for seed, shape in enumerate(_SHAPES)]
            self._arrive(stream, [self._send(stream, each, may_raise=refusal) for each in values])

    def _wide_integers(self, stream: Stream) -> None:
        """They arrive as they are or not at all, and a refusal leaves the stream usable."""
        wide = _values((_ROWS, 4), "int64", 0) + (1 << 40)
        refused = self._send(stream, wide, may_raise=Exception)
        self._arrive(stream, [refused, self._send(stream, _values((_ROWS, 4), "int32", 1))])

    def _several_in_flight(
        self, stream: Stream, finish: Callable[[Event], None], *, pin: bool
    ) -> None:
        # Made first, so that the copies follow one another as closely as they can.
        seeds = range(len(self._sent), len(self._sent) + 4)
        staged = [self._stage(_values(_LARGE, "int32", seed)) for seed in seeds]
        for sent in staged if pin else ():
            if self._call(self._enqueuer, "pin", _succeeds, Exception, stream.pin, sent.slab.bytes):
                self._pinned.append((stream, sent.slab))
        batches = []
        for batch in staged[:2], staged[2:]:
            for sent in batch:
                self._copy(stream, sent, ())
            batches.append((batch, self._record(stream)))
        for batch, event in batches:
            finish(event)
            self._receive(stream, batch)
        self._events.clear()
        self._unpin(stream)

    def _sources_are_let_go(self) -> None:
        for sent in self._sent:
            sent.array = None
        deadline = time.monotonic() + _LETTING_GO
        while any(sent.slab.lease() is not None for sent in self._sent):
            if time.monotonic() > deadline:
                raise AssertionError("a source is still referred to after its device array is gone")
            gc.collect()  # Which is also when JAX drops its references.
            time.sleep(0.01)

    def _through_a_loader(self) -> None:
        with (
            _blamed("a loader"),
            Loader(_Samples(), None, workers=1, device=self._device) as loader,
        ):
            batches = list(loader)
        for index, batch in enumerate(batches):
            self._compare(batch["values"], _sample(index)["values"], "was wrong from a loader")

    # The steps that they are made of.

    def _call(self, thread: ThreadPool, what: str, function: Callable[..., T], *args: Any) -> T:
        future = thread.submit(function, *args)
        try:
            future.exception(copier.DEADLINE)
        except TimeoutError:
            self._stuck = True
            raise AssertionError(f"{what} had not returned after {copier.DEADLINE:g} s") from None
        with _blamed(what):
            return future.result()

    def _open_stream(self) -> Stream:
        stream = self._call(self._enqueuer, "open_stream", self._device.open_stream)
        if not isinstance(stream, Stream):
            raise AssertionError(f"open_stream returned {stream!r}, which is not a Stream")
        self._open.append(stream)
        return stream

    def _unpin(self, stream: Stream) -> None:
        while self._pinned and self._pinned[-1][0] is stream:
            self._call(self._enqueuer, "unpin", stream.unpin, self._pinned.pop()[1].bytes)

    def _close(self, stream: Stream) -> None:
        self._open.remove(stream)
        self._unpin(stream)
        self._call(self._enqueuer, "close", stream.close)

    def _stage(self, values: np.ndarray) -> _Sent:
        slab = _Slab(values.nbytes)
        self._sent.append(sent := _Sent(values, slab, slab.holding(values)))
        return sent

    def _send(self, stream: Stream, values: np.ndarray, *, may_raise: Any = ()) -> _Sent:
        self._copy(stream, sent := self._stage(values), may_raise)
        return sent

    def _copy(self, stream: Stream, sent: _Sent, may_raise: Any) -> None:
        def copy() -> None:
            if (array := stream.copy(sent.source)) is None:  # type: ignore[arg-type]
                raise AssertionError("copy returned None in place of a device array")
            sent.array = array

        self._call(self._enqueuer, f"copy of {_name(sent.expected)}", _succeeds, may_raise, copy)

    def _record(self, stream: Stream) -> Event:
        event = self._call(self._enqueuer, "record", stream.record)
        if not isinstance(event, Event):
            raise AssertionError(f"record returned {event!r}, which is not an Event")
        self._events.append(event)
        return event

    def _wait(self, event: Event) -> None:
        self._call(self._waiter, "wait", event.wait)
        with _blamed("done"):
            if not event.done():
                raise AssertionError("an event was not done after its wait had returned")
        self._events.remove(event)

    def _poll(self, event: Event) -> None:
        deadline = time.monotonic() + copier.DEADLINE
        with _blamed("done"):
            while not event.done():
                if time.monotonic() > deadline:
                    raise AssertionError("an event that no one waits for never becomes done")
                time.sleep(0)

    def _arrive(self, stream: Stream, batch: list[_Sent]) -> None:
        self._wait(self._record(stream))
        self._receive(stream, batch)

    def _receive(self, stream: Stream, batch: list[_Sent]) -> None:
        for sent in reversed(batch):  # The last is the likeliest to be in flight still.
            sent.source = None
            sent.slab.reuse()
            if sent.array is not None:
                with _blamed("hand_over"):
                    sent.array = stream.hand_over(sent.array)
                self._compare(sent.array, sent.expected, "was wrong when its event was done")

    def _compare_all(self, fault: str) -> None:
        for sent in self._sent:
            sent.slab.reuse()
            if sent.array is not None:
                self._compare(sent.array, sent.expected, fault)

    def _compare(self, array: Any, expected: np.ndarray, fault: str) -> None:
        subject = f"the copy of {_name(expected)} {fault}"
        with _blamed(f"{subject}: reading it"):
            found = np.array(self._read(array))
        dtype = expected.dtype.name
        if found.shape != expected.shape or found.dtype.name not in (dtype, _NARROWED.get(dtype)):
            raise AssertionError(f"{subject}: it is {_name(found)}")
        if wrong := np.count_nonzero(found != expected):
            raise AssertionError(f"{subject}: {wrong} of {expected.size} values differ")


def _name(array: np.ndarray) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _succeeds(may_raise: Any, function: Callable[..., None], *args: Any) -> bool:
    try:
        function(*args)
    except may_raise:
        return False
    return True


@contextlib.contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"{what} raised {summary(error)}") from error
