"""A strict stand-in for ``torch.cuda``, or for ``torch.accelerator``, on a machine with neither.

It keeps the rules that the real ones only punish now and then. The current device, the current
stream and the last error belong to a thread. A copy reads its source as late as it may. Breaking
a rule is noted in ``faults``, since the loader would catch an exception.
"""

import enum
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from aloader.devices import _cuda

_real_to, _real_ones = torch.Tensor.to, torch.ones


class Code(enum.Enum):
    """Like torch's ``cudaError``, it converts to an integer but doesn't equal one."""

    SUCCESS = 0
    NO_MEMORY = 2

    def __int__(self):
        return self.value


@dataclass(frozen=True)
class Call:
    name: str
    thread: threading.Thread
    index: int | None


@dataclass(eq=False)
class FakeStream:
    device: torch.device
    is_default: bool = False
    priority: int = 0
    copies: list = field(default_factory=list)
    """Each is its destination and its source, or None once it has ended."""
    waited_for: list = field(default_factory=list)

    def wait_stream(self, other):
        self.waited_for.append(other)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def device(self):
        return self.allocated_on.device

    def cpu(self):
        return self.detach().clone()

    def record_stream(self, stream):
        self.fake.note("record_stream", stream.device.index)
        if not self.fake.has_record_stream or self.layout is not torch.strided:
            raise NotImplementedError("Could not run 'aten::record_stream'")
        self.fake.check(stream.device == self.device, "record_stream for another device")
        self.used_on.append(stream)


class FakeEvent:
    def __init__(self, fake):
        self._fake, self._stream, self._count = fake, None, 0

    def record(self, stream=None):
        self._stream = stream or self._fake.current_stream()
        self._count = len(self._stream.copies)
        self._fake.use("record", self._stream.device.index)

    def query(self):
        if self._stream is not None and self._fake.gate.is_set():
            self._fake.finish(self._stream, self._count)
        return self._stream is None or not any(self._stream.copies[: self._count])

    def synchronize(self):
        self._fake.check(self._stream is not None, "waited for an event that was never recorded")
        self._fake.use("synchronize", self._stream.device.index)
        self._fake.check(self._fake.gate.wait(60), "the gate never opened")
        self._fake.finish(self._stream, self._count)


class _PerThread(threading.local):
    def __init__(self):
        self.index, self.selected, self.streams, self.error = 0, False, {}, None
        self.capture_mode = 0


class FakeAccelerator:
    def __init__(self, kind, count=3):
        self.kind, self.count = kind, count
        self.calls, self.faults, self.contexts, self.pinned = [], [], set(), {}
        self.defaults = [FakeStream(torch.device(kind, i), True) for i in range(count)]
        self.side_streams = []
        self.staged = {}
        """By address, what ``pin_memory`` has made."""
        self.capturing = False
        """Whether another thread is capturing a graph, in the default mode."""
        self.initialised = False
        self.gate = threading.Event()
        self.gate.set()
        self.pin_code = self.unpin_code = Code.SUCCESS
        self.has_record_stream = True
        self.out_of_memory = lambda tensor: False
        self._thread = _PerThread()
        self._lock = threading.RLock()

    def replacements(self):
        """Each as its owner in torch, its name there, and the function that stands in."""
        shared = {
            "device_count": self.device_count,
            "current_stream": self.current_stream,
            "set_stream": self.set_stream,
        }
        if self.kind == "cuda":
            owner, classes = torch.cuda, torch.cuda
            shared |= {
                "set_device": self.set_device,
                "current_device": self.current_device,
                "cudart": self.cudart,
            }
        else:
            owner, classes = torch.accelerator, torch
            shared |= {
                "set_device_index": self.set_device,
                "current_device_index": self.current_device,
                "current_accelerator": self.current_accelerator,
            }
        return [
            *((owner, name, function) for name, function in shared.items()),
            (getattr(torch, self.kind), "is_initialized", self.is_initialized),
            (classes, "Stream", self.new_stream),
            (classes, "Event", self.cuda_event if self.kind == "cuda" else self.generic_event),
        ]

    def install(self, monkeypatch):
        for owner, name, function in self.replacements():
            monkeypatch.setattr(owner, name, function)
        monkeypatch.setattr(torch.Tensor, "to", lambda *args, **options: self.to(*args, **options))
        monkeypatch.setattr(torch, "ones", self.ones)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pin_memory(tensor))
        monkeypatch.setattr(_cuda, "_exchange_capture_mode", lambda: self.exchange_capture_mode)

    def names(self, *wanted):
        return [call.name for call in self.calls if call.name in wanted]

    def check(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    def note(self, name, index=None):
        self.initialised = True
        self.calls.append(Call(name, threading.current_thread(), index))

    def use(self, name, index=None):
        """A call that needs a context, and creates one on the thread's current device."""
        current = self._thread.index
        self.note(name, current)
        self.contexts.add(current)
        self.check(self._thread.selected, f"{name} on a thread that selected no device")
        self.check(index in (None, current), f"{name} for device {index} while on {current}")
        if self.capturing and name in ("register", "unregister", "synchronize", "copy"):
            self.check(self._thread.capture_mode == 2, f"{name} broke a capture")

    def finish(self, stream, count):
        with self._lock:
            for place, copy in enumerate(stream.copies[:count]):
                if copy is not None:
                    copy[0].copy_(copy[1])
                    stream.copies[place] = None

    def _raise_last_error(self):
        error, self._thread.error = self._thread.error, None
        if error is not None:
            raise RuntimeError(f"CUDA error: {error.name}")

    def _index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self._thread.index if index is None else index

    # What stands in for torch.

    def device_count(self):
        return self.count

    def is_initialized(self):
        return self.initialised

    def current_accelerator(self):
        return torch.device(self.kind)

    def current_device(self):
        self.note("current_device")
        return self._thread.index

    def set_device(self, device):
        self._thread.index, self._thread.selected = self._index(device), True
        self.use("set_device")

    def current_stream(self, device=None):
        index = self._index(device)
        self.note("current_stream", index)
        return self._thread.streams.get(index, self.defaults[index])

    def set_stream(self, stream):
        self.use("set_stream", stream.device.index)
        self._thread.streams[stream.device.index] = stream

    def new_stream(self, device=None, priority=0):
        index = self._index(device)
        self.use("Stream", index)
        stream = FakeStream(torch.device(self.kind, index), priority=priority)
        self.side_streams.append(stream)
        return stream

    def cuda_event(self, *, blocking=False):
        self.check(blocking, "an event that spins while it waits")
        return FakeEvent(self)

    def generic_event(self, device=None):
        self.check(device is not None, "an event for no device")
        return FakeEvent(self)

    def exchange_capture_mode(self, pointer):
        self._thread.capture_mode = pointer._obj.value

    def is_pinned(self, tensor):
        return tensor.data_ptr() in self.staged or any(
            0 <= tensor.data_ptr() - start <= size - tensor.nbytes
            for start, size in list(self.pinned.items())
        )

    def pin_memory(self, tensor):
        if self.is_pinned(tensor):
            return tensor
        if self.pin_code is not Code.SUCCESS:
            self._thread.error = self.pin_code
            raise RuntimeError("CUDA error: out of memory")
        staged = tensor.clone()
        self.staged[staged.data_ptr()] = staged
        return staged

    def cudart(self):
        return SimpleNamespace(
            cudaHostRegister=self._register,
            cudaHostUnregister=self._unregister,
            cudaGetErrorString=lambda code: {Code.NO_MEMORY: "out of memory"}[code],
        )

    def _register(self, address, size, flags, /):
        self.use("register")
        self.check(type(address) is type(size) is int and size > 0, "not an address and a size")
        self.check(flags == 1, "not portable")
        for start, length in list(self.pinned.items()):
            self.check(address + size <= start or start + length <= address, "pinned twice")
        if self.pin_code is Code.SUCCESS:
            self.pinned[address] = size
        else:
            self._thread.error = self.pin_code
        return self.pin_code

    def _unregister(self, address, /):
        self.use("unregister")
        self.check(address in self.pinned, "unpinned what wasn't pinned")
        size = self.pinned.pop(address, 0)
        for stream in self.side_streams:
            for _, source in filter(None, stream.copies):
                self.check(not 0 <= source.data_ptr() - address < size, "unpinned under a copy")
        if self.unpin_code is not Code.SUCCESS:
            self._thread.error = self.unpin_code
        return self.unpin_code

    def ones(self, *size, device=None, **options):
        tensor = _real_ones(*size, **options)
        if device is None:
            return tensor
        self.use("kernel", self._index(device))
        self._raise_last_error()
        return self._allocate(tensor, self.current_stream(device))

    def to(self, tensor, device, *, non_blocking=False):
        if isinstance(device, torch.dtype):
            return _real_to(tensor, device)
        if device.type != self.kind:
            return tensor.cpu() if isinstance(tensor, OnDevice) else _real_to(tensor, device)
        self.check(device.index is not None, "a copy to whichever device is current")
        self.use("copy", device.index)
        # The real runtime would report it at the next kernel, whenever that came.
        self._raise_last_error()
        if self.out_of_memory(tensor):
            raise torch.OutOfMemoryError("CUDA out of memory")
        stream = self.current_stream(device)
        source = tensor.detach()
        if not non_blocking:
            return self._allocate(source.clone(), stream)
        memory = torch.zeros_like(source)
        result = self._allocate(memory, stream)
        result.was_pinned = self.is_pinned(source)
        stream.copies.append((memory, source))
        return result

    def _allocate(self, memory, stream):
        result = torch.Tensor._make_subclass(OnDevice, memory)
        result.fake, result.allocated_on, result.used_on = self, stream, []
        return result
