"""Ways for a sample to end or stall its worker. Workers import this module, so it stays light."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading

import cloudpickle

REPLACEMENTS = "ignore:aloader's worker"
"""A filter for the warning that a worker was replaced."""
CRASH = "STATUS_ACCESS_VIOLATION" if sys.platform == "win32" else "SIGSEGV"


def send_by_value(module):
    """Spare the many workers that a module's tests start from importing it, and pytest with it."""
    cloudpickle.register_pickle_by_value(sys.modules[module])


def exit_quietly():
    os._exit(0)


def crash():
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler._read_null() if sys.platform == "win32" else ctypes.string_at(0)


def be_killed():
    if sys.platform == "win32":
        os._exit(15)
    os.kill(os.getpid(), signal.SIGKILL)


def channel():
    from aloader.worker.main import Channel

    return next(found for found in gc.get_objects() if type(found) is Channel)


def garble():
    os.write(channel().output, b"this is not a frame at all")


def hang_up():
    os.close(channel().output)
    hang()


def hang():
    threading.Event().wait()


def be_stopped():
    import psutil

    psutil.Process().suspend()


def hold_the_gil():
    sum(range(10**15))


def first_times(gate, fault, times=1):
    """Run ``fault`` unless it has been run so many times already, by any process."""
    if len(gate.notes()) < times:
        gate.note(os.getpid())
        fault()
