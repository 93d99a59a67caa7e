"""This process's connection to Ray, which another thread may shut down at any moment.

During ``ray.shutdown``, to call Ray or to free one of its references ends the process. After it, a
call starts a new Ray. So each call and each freeing holds the lock that a shutdown holds, and no
reference or handle leaves this module, where a traceback or a cycle could keep it.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import ray

from aloader.errors import LoaderError
from aloader.executors.ray.actor import CALLS_AT_ONCE, WorkerActor
from aloader.wire.shared_pickle import Portable

# It is private. Should a later Ray rename it, only a shutdown under an open loader is unsafe.
_RAYS_LOCK = getattr(ray._private.worker, "_connect_or_shutdown_lock", None) or threading.RLock()
# Engines take turns, so that Ray's lock is busy only when a connection is ending or has ended. They
# must not wait for that lock: a signal handler in the thread that holds it may be waiting for them.
_TURN = threading.RLock()
# The few references of connections that have ended. A shutdown may have been interrupted, so there
# is no time at which it is safe to free them.
_never_freed: list[Any] = []


class Cluster:
    """Used on the engine's thread. An actor is known by the key that ``new_actor`` gives."""

    def __init__(self, options: dict[str, Any]) -> None:
        if not ray.is_initialized():
            raise LoaderError("RayWorkers needs a cluster: call ray.init() before the first batch")
        options = options | {"max_concurrency": CALLS_AT_ONCE}
        self._host: Any = ray.remote(**options)(WorkerActor)
        self._connection: str | None = None
        self._actors: dict[object, Any] = {}
        self._pickled: Any = None

    def is_connected(self) -> bool:
        with self._held() as connected:
            return connected

    def share(self, portable: Portable) -> None:
        """Store the shared pickle, for calls to send."""
        with self._held() as connected:
            if not connected:
                raise shut_down()
            self._pickled = ray.put(portable)

    def new_actor(self) -> object:
        with self._held() as connected:
            if not connected:
                raise shut_down()
            self._actors[actor := object()] = self._host.remote()
        return actor

    async def call(self, actor: object, method: str, *args: Any, with_pickle: bool = False) -> Any:
        """Run a method of the actor's ``Relay``, where the shared pickle is the last argument."""
        with self._held() as connected:
            if not connected or actor not in self._actors:
                raise ConnectionError("it was killed, or Ray was shut down")
            future = (
                self._actors[actor]
                .relay.remote(method, *args, *([self._pickled] if with_pickle else []))
                .future()
            )
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._free(vars(future), "object_ref")  # Where Ray keeps the call's reference.

    def kill(self, actor: object) -> None:
        with self._held() as connected, contextlib.suppress(Exception):
            if connected:
                ray.kill(self._actors[actor])
        self._free(self._actors, actor)

    def close(self) -> None:
        """Each link has killed its actor by now, so only the shared pickle is left."""
        self._free(vars(self), "_pickled")

    def _free(self, owner: dict[Any, Any], key: object) -> None:
        with self._held() as connected:
            if connected:
                owner.pop(key, None)
            else:
                _never_freed.append(owner.pop(key, None))

    @contextlib.contextmanager
    def _held(self) -> Iterator[bool]:
        """Whether the connection stands. If so, no shutdown can begin before the block ends."""
        with _TURN:
            if not _RAYS_LOCK.acquire(blocking=False):
                yield False
                return
            try:
                yield bool(ray.is_initialized()) and self._is_the_first_connection()
            finally:
                _RAYS_LOCK.release()

    def _is_the_first_connection(self) -> bool:
        context = ray.get_runtime_context()
        connection = context.get_node_id() + context.get_job_id()  # New with each ``ray.init``.
        self._connection = self._connection or connection
        return bool(connection == self._connection)


def shut_down() -> LoaderError:
    return LoaderError("Ray was shut down while the loader was using it")
