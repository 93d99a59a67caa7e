"""What differs between operating systems: reading, dating and pinning a file, and trust."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from aloader._util.threads import holding

if TYPE_CHECKING:
    import ssl


def open_file(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)


def tls_context() -> ssl.SSLContext:
    """A client's context that trusts the system's certificate authorities."""
    import ssl

    if sys.platform == "darwin":  # There, they are in a keychain that OpenSSL can't read.
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    return context


if sys.platform == "win32":

    def reader(descriptor: int) -> Callable[[int, int], bytes]:
        def read(length: int, offset: int) -> bytes:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, length)

        return functools.partial(holding, threading.RLock(), read)

    def change_time(status: os.stat_result) -> int:
        """``st_ctime`` won't do: it is the time of creation, in some calls and versions."""
        return 0

    def pin(descriptor: int) -> None:
        """Windows never removes an open file."""

    def remove_unless_pinned(path: str) -> None:
        os.unlink(path)

    def descriptor_limit() -> int:
        return 2048

else:
    import fcntl
    import resource

    def reader(descriptor: int) -> Callable[[int, int], bytes]:
        """A thread-safe function of a length and an offset."""
        return functools.partial(os.pread, descriptor)

    def change_time(status: os.stat_result) -> int:
        """When the file or its attributes last changed. No program can set it back."""
        return status.st_ctime_ns

    def pin(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_SH)  # Until it is closed.

    def remove_unless_pinned(path: str) -> None:
        """Raises an ``OSError`` if the file stays."""
        with open(path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)

    def descriptor_limit() -> int:
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if soft == resource.RLIM_INFINITY else soft
