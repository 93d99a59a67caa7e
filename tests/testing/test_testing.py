"""The simulated device catches a caller's mistakes, and ``check_device`` catches a plug-in's."""

import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aloader import Loader, testing
from aloader.devices import Device, Event, Stream, copier
from aloader.testing import SimulatedDevice, check_device, conformance
from tests.scripts import ROOT, run_script
from tests.support import Made, eventually, picture


def test_the_public_names():
    assert testing.__all__ == ["SimulatedDevice", "check_device"]


def opened(device):
    device.bind()
    return device.open_stream()


def test_held_copies_stay_in_flight_until_they_are_let_through():
    with SimulatedDevice() as device:
        stream, sources = opened(device), [np.arange(3), np.arange(4), np.arange(5)]
        device.hold()
        copies = [(stream.copy(source), stream.record()) for source in sources]
        assert [event.done() for _, event in copies] == [False] * 3 and device.in_flight == 3
        device.hold(after=1)
        assert [event.done() for _, event in copies] == [True, False, False]
        device.resume()
        copies[2][1].wait()
        assert [stream.hand_over(array).size for array, _ in copies] == [3, 4, 5]
        stream.close()
    assert device.calls[:4] == ["bind", "open_stream", "copy", "record"]


def test_a_copy_takes_its_time():
    stream, source = opened(SimulatedDevice(copy_time=3600)), np.arange(3)
    stream.copy(source)
    assert not stream.record().done()


@pytest.mark.parametrize(("times", "expected"), [(1, ".x..."), (2, ".xx.."), (None, ".xxxx")])
def test_failures_come_at_the_calls_that_were_asked_for(times, expected):
    stream, found = opened(device := SimulatedDevice()), ""
    device.fail("record", OSError(), after=1, times=times)
    for _ in expected:
        try:
            stream.record()
            found += "."
        except OSError:
            found += "x"
    assert found == expected


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="copy_time"):
        SimulatedDevice(copy_time=-1)
    with pytest.raises(ValueError, match="call must be one of"):
        SimulatedDevice().fail("cpy", OSError())
    with pytest.raises(TypeError, match="device"):
        check_device(object())


def elsewhere(function):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function).result()


MISTAKES = {
    "copy was called after the stream was released": lambda s, a: (s.close(), s.copy(a)),
    "close was called after the stream was released": lambda s, a: (s.close(), s.close()),
    "wait was called after the stream was released": lambda s, a: [s.record(), s.close()][0].wait(),
    "record was called on a thread that is not bound": lambda s, a: elsewhere(s.record),
    "wait was called on a thread that is not bound": lambda s, a: elsewhere(s.record().wait),
    "released with a copy in flight": lambda s, a: (s.copy(a), s.close()),
    "released with memory still pinned": lambda s, a: (s.pin(a), s.close()),
    "already pinned": lambda s, a: (s.pin(a), s.pin(a[1:])),
    "is not pinned": lambda s, a: s.unpin(a),
    "unpinned with a copy from it in flight": lambda s, a: (s.pin(a), s.copy(a[2:]), s.unpin(a)),
    "handed over before": lambda s, a: s.hand_over(s.copy(a)),
    "didn't copy": lambda s, a: s.hand_over(a),
    "source changed": lambda s, a: (s.copy(a), a.fill(1), s.record().wait()),
    "source was freed": lambda s, a: (s.copy(a.copy()), s.record().wait()),
    "C-contiguous": lambda s, a: s.copy(a[::2]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_raised_reported_and_raised_again_at_the_end(message, monkeypatch):
    reports = []
    monkeypatch.setattr(threading, "excepthook", reports.append)
    with (
        pytest.raises(AssertionError, match=message),
        SimulatedDevice() as device,
        pytest.raises(AssertionError, match=message),
    ):
        MISTAKES[message](opened(device), np.zeros(8, np.uint8))
    assert [message in str(report.exc_value) for report in reports] == [True]


def test_a_stream_that_is_never_released_is_a_mistake():
    with pytest.raises(AssertionError, match="never released"), SimulatedDevice() as device:
        opened(device)


def test_a_mistake_that_the_loader_turns_into_a_warning_is_still_loud(tmp_path):
    source = """
        import warnings
        from aloader.devices.copier import Copier
        from aloader.testing import SimulatedDevice

        warnings.simplefilter("ignore")
        Copier._unpin = lambda self, slab: None
        with aloader.Loader(Made(4, picture), workers=1, device=SimulatedDevice()) as loader:
            list(loader)
    """
    _, err = run_script(tmp_path, source, quiet=False)
    assert "AssertionError: the stream was released with memory still pinned" in err


def test_leaving_the_device_lets_held_copies_end():
    with pytest.raises(ZeroDivisionError), SimulatedDevice() as device:
        device.hold(after=2)
        next(iter(loader := Loader(Made(20, picture), workers=0, device=device)))
        eventually(lambda: device.in_flight)
        raise ZeroDivisionError
    loader.close()
    assert device.in_flight == 0


class Sound(Device):
    """A plug-in whose copies are made when its events are asked about. The others spoil it."""

    def open_stream(self):
        return _Queue(self)

    def allocate(self, source):
        return np.zeros_like(source)

    def transfer(self, pairs):
        for source, target in pairs:
            target[...] = source

    def event(self, pairs):
        return _Lazy(lambda: (self.transfer(pairs), pairs.clear()))

    def closed(self, targets):
        pass


class _Queue(Stream):
    def __init__(self, device):
        self._device, self._pairs, self._targets = device, [], []

    def copy(self, array):
        self._targets.append(target := self._device.allocate(array))
        self._pairs.append((array, target))
        return target

    def record(self):
        pairs, self._pairs = self._pairs, []
        return self._device.event(pairs)

    def close(self):
        self._device.closed(self._targets)
        self._targets.clear()


class _Lazy(Event):
    def __init__(self, finish):
        self.finish = finish

    def done(self):
        self.finish()
        return True

    def wait(self):
        self.finish()


class Aliasing(Sound):
    def allocate(self, source):
        return source[...]


class Narrowing(Sound):
    def allocate(self, source):
        dtype = {"int64": "i4", "uint64": "u4", "float64": "f4"}.get(source.dtype.name)
        return np.zeros_like(source, dtype)


class NarrowingWithCare(Narrowing):
    def allocate(self, source):
        if source.dtype.kind == "c":
            raise TypeError("no complex numbers")
        if (source.astype((target := super().allocate(source)).dtype) != source).any():
            raise OverflowError
        return target


class WaitsForNothing(Sound):
    def event(self, pairs):
        return _Lazy(lambda: None)


class DoneEarly(Sound):
    def event(self, pairs):
        event = super().event(pairs)
        event.done = lambda: True
        return event


class NeverDone(Sound):
    def event(self, pairs):
        event = super().event(pairs)
        event.done = lambda: False
        return event


class ForgetsTheLastCopy(Sound):
    def transfer(self, pairs):
        super().transfer(pairs[:-1] or pairs)


class Reordering(Sound):
    def transfer(self, pairs):
        if len({source.shape for source, _ in pairs}) == 1 and pairs[0][0].dtype == "int32":
            pairs = zip([s for s, _ in pairs], [t for _, t in reversed(pairs)], strict=True)
        super().transfer(pairs)


class DropsTheLastByte(Sound):
    def transfer(self, pairs):
        for source, target in pairs:
            ctypes.memmove(target.ctypes.data, source.ctypes.data, max(0, source.nbytes - 1))


class MakesEverythingFloat(Sound):
    def allocate(self, source):
        return np.zeros_like(source, np.float32)


class GivesScalarsAnAxis(Sound):
    def allocate(self, source):
        return np.zeros_like(np.atleast_1d(source))


class RefusesEmptyArrays(Sound):
    def allocate(self, source):
        return super().allocate(source) if source.size else 1 / 0


class ReusesItsBuffers(Sound):
    def __init__(self):
        self._buffers = {}

    def allocate(self, source):
        ring = self._buffers.setdefault((source.shape, source.dtype), [])
        ring.append(ring.pop(0) if len(ring) == 4 else super().allocate(source))
        return ring[-1]


class AliasesWithoutAReference(Sound):
    def allocate(self, source):
        memory = (ctypes.c_char * source.nbytes).from_address(source.ctypes.data)
        return np.ndarray(source.shape, source.dtype, memory)


class DiesWithItsStream(Sound):
    def closed(self, targets):
        for target in targets:
            target.fill(0)


class KeepsItsSources(Sound):
    def __init__(self):
        self._kept = []

    def allocate(self, source):
        self._kept.append(source)
        return super().allocate(source)


class RecordsNothing(Sound):
    def event(self, pairs):
        self.transfer(pairs)


@pytest.mark.parametrize("kind", [Sound, Aliasing, NarrowingWithCare])
def test_a_sound_plug_in_passes(kind):
    check_device(kind())


@pytest.mark.parametrize("copy_time", [0, 0.001])
def test_the_simulated_device_passes_and_finds_no_fault_with_the_check(copy_time):
    with SimulatedDevice(copy_time=copy_time) as device:
        check_device(device)


def test_a_device_may_refuse_to_pin():
    with SimulatedDevice() as device:
        device.fail("pin", OSError(), times=8)
        check_device(device)


BROKEN = {
    WaitsForNothing: "wrong when its event was done",
    DoneEarly: r"int32\[240, 4096\] was wrong when its event was done",
    NeverDone: "not done after its wait",
    ForgetsTheLastCopy: "wrong when its event was done",
    Reordering: "wrong when its event was done",
    DropsTheLastByte: r"1 of \d+ values differ",
    MakesEverythingFloat: r"it is float32",
    GivesScalarsAnAxis: r"it is bool\[1\]",
    Narrowing: r"int64\[240, 4\] was wrong",
    RefusesEmptyArrays: r"copy of bool\[0, 4\] raised ZeroDivisionError",
    ReusesItsBuffers: "changed after later copies",
    AliasesWithoutAReference: "was wrong",
    DiesWithItsStream: "changed when its stream was closed",
    RecordsNothing: "not an Event",
}


@pytest.fixture
def kept(monkeypatch):
    """What a failed check would keep for ever is kept only until the test ends."""
    monkeypatch.setattr(copier, "keep_for_ever", (values := []).append)
    yield
    values.clear()


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_plug_in_is_told_what_is_wrong(kind, kept):
    with pytest.raises(AssertionError, match=BROKEN[kind]):
        check_device(kind())


def test_an_event_that_runs_ahead_of_a_copying_thread_is_caught(kept):
    class Hasty(Sound):
        def event(self, pairs):
            thread.submit(lambda: (go_on.wait(), self.transfer(pairs)))
            return _Lazy(lambda: None)

    go_on = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            with pytest.raises(AssertionError, match="wrong when its event was done"):
                check_device(Hasty())
        finally:
            go_on.set()


def test_a_plug_in_that_keeps_its_sources_is_caught(kept, monkeypatch):
    monkeypatch.setattr(conformance, "_LETTING_GO", 0)
    with pytest.raises(AssertionError, match="still referred to"):
        check_device(KeepsItsSources())


def test_a_call_that_never_returns_does_not_hang_the_check(kept, monkeypatch):
    class Stuck(Sound):
        def bind(self):
            go_on.wait()

    go_on = threading.Event()
    monkeypatch.setattr(copier, "DEADLINE", 0.05)
    try:
        with pytest.raises(AssertionError, match="bind had not returned"):
            check_device(Stuck())
    finally:
        go_on.set()


def test_a_failed_check_releases_its_streams(kept):
    with SimulatedDevice() as device:
        device.fail("wait", OSError("lost"), after=18)
        with pytest.raises(AssertionError, match="wait raised OSError: lost"):
            check_device(device)


def test_arrays_that_numpy_cannot_convert_need_a_way_to_read_them(kept):
    class Boxed:
        def __init__(self, array):
            self.array = array

    class Opaque(Sound):
        def open_stream(self):
            stream = super().open_stream()
            stream.hand_over = Boxed
            return stream

    with pytest.raises(AssertionError, match="pass read= to check_device"):
        check_device(Opaque())
    check_device(Opaque(), read=lambda box: box.array)


def test_the_example_plug_in_passes_and_loads(tmp_path):
    command = [sys.executable, "-W", "error", ROOT / "examples" / "custom_device.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.splitlines() == [
        "The device passes the check.",
        "['sample 0', 'sample 1'] sum to 3",
        "['sample 2', 'sample 3'] sum to 15",
        "['sample 4', 'sample 5'] sum to 27",
    ]
