"""Devices whose copies are held in flight while a loader closes, and the order of what follows."""

import asyncio
import atexit
import itertools
import threading

from aloader.devices import Device, Event, Stream, copier
from aloader.testing import SimulatedDevice
from tests.support import eventually

IN_ORDER = "resume wait unpin close"


def opencl_context():
    from tests.devices import pocl  # Most scripts have no use for PyOpenCL, which is slow to load.

    return pocl.context()


def remove_the_drain(assign=setattr):
    async def only_the_opening(self):
        await asyncio.wait([self._opening])

    assign(copier.Copier, "_drain", only_the_opening)


class Held(Device):
    """Lets one batch of pictures through a simulated or an OpenCL device, and holds the others."""

    def __init__(self, kind, *, report_at_exit=False):
        self.log, self.events = [], []
        self.closed = threading.Event()
        self._report_at_exit = report_at_exit
        self._opener = self._gate = None
        self._resuming = threading.Lock()
        if kind == "opencl":
            import pyopencl

            from aloader.devices.choice import choose_device

            self.inner = choose_device(opencl_context())
            self._gate = pyopencl.UserEvent(opencl_context())
        else:
            self.inner = SimulatedDevice()
            self.inner.hold(after=2)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.resume()
        if self._opener is not None:
            self._opener.join()

    def bind(self):
        self.inner.bind()

    def open_stream(self):
        if self._report_at_exit:  # As a framework would: the loader's hook must run before this.
            atexit.register(lambda: print(self.order()))
        return _HeldStream(self, self.inner.open_stream())

    def is_full(self):
        """Whether, after the first batch was taken, all that may be in flight are."""
        return len(self.events) == 1 + copier.AHEAD

    def resume(self):
        with self._resuming:
            if "resume" in self.log:
                return
            self.log.append("resume")
        if self._gate is None:
            self.inner.resume()
        else:
            self._gate.set_status(0)

    def resume_once_closing(self, loader, *, patience=0.05, when=lambda: True):
        """``patience`` is how long a loader that doesn't wait for its copies gets to show it."""
        its_copier = loader._engine.copier

        def resume():
            try:
                eventually(lambda: "resume" in self.log or (its_copier._released and when()))
                self.closed.wait(patience)
            finally:
                self.resume()

        eventually(self.is_full)
        assert not any(event.done() for event in self.events[1:])
        self._opener = threading.Thread(target=resume, daemon=True)
        self._opener.start()

    def order(self):
        """What happened after the first batch, without repeats."""
        log = self.log.copy()
        if log.count("wait") != len(self.events) or log.count("pin") != log.count("unpin"):
            return f"unbalanced: {log}"
        log.remove("wait")
        return " ".join(name for name, _ in itertools.groupby(log) if name != "pin")

    def hold_from_here(self, stream):
        if self._gate is not None:
            import pyopencl

            pyopencl.enqueue_barrier(stream.queue, wait_for=[self._gate])


class _HeldStream(Stream):
    def __init__(self, device, inner):
        self._device, self._inner = device, inner

    def copy(self, array):
        return self._inner.copy(array)

    def record(self):
        event = self._inner.record()
        if not self._device.events:
            self._device.hold_from_here(self._inner)
        self._device.events.append(event)
        return _HeldEvent(self._device, event)

    def hand_over(self, device_array):
        return self._inner.hand_over(device_array)

    def pin(self, buffer):
        self._device.log.append("pin")
        self._inner.pin(buffer)

    def unpin(self, buffer):
        self._device.log.append("unpin")
        self._inner.unpin(buffer)

    def close(self):
        self._device.log.append("close")
        try:
            self._inner.close()
        finally:
            self._device.closed.set()


class _HeldEvent(Event):
    def __init__(self, device, inner):
        self._device, self._inner = device, inner

    def done(self):
        return self._inner.done()

    def wait(self):
        self._inner.wait()
        self._device.log.append("wait")
