"""Requests to buckets from a forked child, such as a worker of torch's DataLoader.

obstore's threads don't survive a fork. A child that uses it hangs, and can hang its parent too,
since they share a poller. So such a child starts a fresh interpreter that makes its requests.
Each request has a socket of its own. The proxy ends when the child's end of its input closes.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import sys
import threading
from collections.abc import Generator
from typing import Any

import cloudpickle

from aloader._util.interpreter import Launcher
from aloader._util.threads import ThreadPool, holding
from aloader.storage import buckets
from aloader.storage.thread_pools import PerProcess
from aloader.storage.transport import ErrorKind, RequestError


class _Proxy:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._control = self._pid = 0

    def connect(self) -> socket.socket:
        return holding(self._lock, self._connect)

    def _connect(self) -> socket.socket:
        assert sys.platform != "win32"
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            if not self._is_running():
                self._start()
            with socket.socket(fileno=os.dup(self._control)) as control:
                socket.send_fds(control, [b"."], [theirs.fileno()])
            on_failure.pop_all()
        return ours

    def _is_running(self) -> bool:
        assert sys.platform != "win32"
        with contextlib.suppress(ChildProcessError):
            return bool(self._pid) and not os.waitpid(self._pid, os.WNOHANG)[0]
        return False

    def _start(self) -> None:
        assert sys.platform != "win32"
        launcher = Launcher.here()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pid = os.posix_spawn(
                sys.executable,
                launcher.command(__name__),
                launcher.environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
                setpgroup=0,  # Ctrl-C is for the child to deal with.
            )
            if self._pid:
                os.close(self._control)
            self._pid, self._control = pid, ours.detach()


def _note_fork() -> None:
    if "obstore" in sys.modules:
        _inherited_obstore.set()


_proxy = PerProcess(_Proxy)
_inherited_obstore = threading.Event()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
# A worker may be the first to import this module, after a parent that used obstore by itself.
_processes = sys.modules.get("multiprocessing")
if _processes and _processes.parent_process() and _processes.get_start_method() == "fork":
    _note_fork()


def perform(*request: Any) -> Generator[Any, None, None]:
    """``buckets.perform``, through the proxy if this process inherited obstore by a fork."""
    return _by_proxy(request) if _inherited_obstore.is_set() else buckets.perform(*request)


def _by_proxy(request: tuple[Any, ...]) -> Generator[Any, None, None]:
    try:
        with _proxy().connect() as connection, connection.makefile("rb") as replies:
            connection.sendall(cloudpickle.dumps(request))
            while (reply := pickle.load(replies)) is not Ellipsis:
                if isinstance(reply, RequestError):
                    raise reply
                yield reply
    except (OSError, EOFError, pickle.UnpicklingError):
        raise RequestError(ErrorKind.UNKNOWN, "the process that makes the requests ended") from None


def _serve(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rwb") as stream:
        try:
            for reply in buckets.perform(*pickle.load(stream)):
                pickle.dump(reply, stream)
                stream.flush()
            pickle.dump(Ellipsis, stream)
        except RequestError as failure:
            pickle.dump(failure, stream)


def main() -> None:
    assert sys.platform != "win32"
    pool, control = ThreadPool(1024, "aloader-proxy", elastic=True), socket.socket(fileno=0)
    control.setblocking(True)
    with contextlib.suppress(OSError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            pool.submit(_serve, descriptors[0])
    os._exit(0)
