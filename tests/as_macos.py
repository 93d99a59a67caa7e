"""Importing this leaves a Linux interpreter with only what macOS has, as far as aloader can tell.

``make test-posix`` imports it from a ``.pth`` file, so it applies to workers and scripts too.
"""

import _posixshmem
import ctypes
import errno
import fcntl
import mmap
import os
import signal
import sys

_LONGEST_NAME = 31
_SHARED_MEMORY = os.stat("/dev/shm").st_dev


def _refuse(code):
    raise OSError(code, f"{os.strerror(code)}, as on macOS")


def _is_shared_memory(descriptor):
    return descriptor >= 0 and os.fstat(descriptor).st_dev == _SHARED_MEMORY


def _guard(owner, name, is_refused, code):
    function = getattr(owner, name)

    def guarded(*args, **kwargs):
        if is_refused(*args):
            _refuse(code)
        return function(*args, **kwargs)

    setattr(owner, name, guarded)


def _was_sized(descriptor, _):
    return _is_shared_memory(descriptor) and os.fstat(descriptor).st_size


def _find_function(library, name, find=ctypes.CDLL.__getitem__):
    if name in ("mallopt", "memfd_create"):
        raise AttributeError(name)
    function = find(library, name)
    if name == "mmap":
        function.errcheck = _check_mmap
    return function


def _check_mmap(address, _, arguments):
    flags, descriptor = arguments[3:5]
    if flags & mmap.MAP_PRIVATE and _is_shared_memory(descriptor):
        _refuse(errno.EINVAL)
    return address


def _hide_proc_and_sys(event, arguments):
    """From the package only. The tests read them to count what it holds."""
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        frame = sys._getframe(1)
        while frame.f_back and _package_of(frame) in sys.stdlib_module_names:
            frame = frame.f_back
        if _package_of(frame) == "aloader":
            _refuse(errno.ENOENT)


def _package_of(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


for _name in dir(os):
    if _name.startswith(("memfd_", "MFD_", "posix_fa", "sched_", "SCHED_")):
        delattr(os, _name)
del fcntl.F_SETSIG, mmap.MAP_POPULATE
_guard(_posixshmem, "shm_open", lambda name, *_: len(name) > _LONGEST_NAME, errno.ENAMETOOLONG)
_guard(os, "ftruncate", _was_sized, errno.EINVAL)
for _name in "read", "write", "pread", "pwrite", "readv", "writev":
    _guard(os, _name, lambda descriptor, *_: _is_shared_memory(descriptor), errno.ENXIO)
ctypes.CDLL.__getitem__ = _find_function
signal.signal(signal.SIGIO, signal.SIG_IGN)  # Linux's default is to end the process.
sys.addaudithook(_hide_proc_and_sys)
