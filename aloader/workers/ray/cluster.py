"""This process's connection to Ray, which another thread may shut down at any moment.

During ``ray.shutdown``, to call Ray or to free one of its references ends the process. After it, a
call starts a new Ray. So each call and each freeing holds the lock that a shutdown holds, and no
reference or handle leaves this module, where a traceback or a cycle could keep it.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from typing import Any

import ray

from aloader.errors import LoaderError
from aloader.workers.parcel import Portable
from aloader.workers.ray.relay import CALLS_AT_ONCE, WorkerHost

# It is private. Should a later Ray rename it, only a shutdown under an open loader is unsafe.
_LOCK = getattr(ray._private.worker, "_connect_or_shutdown_lock", None) or threading.RLock()


class Cluster:
    """An actor is known by the key that ``new_actor`` gives."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._connection = _connection()
        if self._connection is None:
            raise LoaderError("RayWorkers needs a cluster: call ray.init() before the first batch")
        options = options | {"max_concurrency": CALLS_AT_ONCE}
        self._host: Any = ray.remote(**options)(WorkerHost)
        self._actors: dict[object, Any] = {}
        self._parcel: Any = None

    def is_connected(self) -> bool:
        return _connection() == self._connection

    def check(self) -> None:
        if not self.is_connected():
            raise LoaderError("Ray was shut down while the loader was using it")

    def share(self, portable: Portable) -> None:
        """Store the parcel, for calls to send."""
        with _LOCK:
            self.check()
            self._parcel = ray.put(portable)

    def new_actor(self) -> object:
        with _LOCK:
            self.check()
            self._actors[actor := object()] = self._host.remote()
        return actor

    async def call(self, actor: object, method: str, *args: Any, with_parcel: bool = False) -> Any:
        """Run a method of the actor's ``Relay``, where the parcel is the last argument."""
        with _LOCK:
            if actor not in self._actors or not self.is_connected():
                raise ConnectionError("it was killed, or Ray was shut down")
            future = (
                self._actors[actor]
                .relay.remote(method, *args, *([self._parcel] if with_parcel else []))
                .future()
            )
        try:
            return await asyncio.wrap_future(future)
        finally:
            with _LOCK:
                future.object_ref = None  # Where Ray keeps the call's reference.

    def kill(self, actor: object) -> None:
        with _LOCK:
            if self.is_connected():
                with contextlib.suppress(Exception):
                    ray.kill(self._actors[actor])
            del self._actors[actor]

    def close(self) -> None:
        with _LOCK:
            self._actors.clear()
            self._parcel = None


def _connection() -> str | None:
    """Differs after each ``ray.init``."""
    with _LOCK:
        if not ray.is_initialized():
            return None
        context = ray.get_runtime_context()
        return str(context.get_node_id() + context.get_job_id())
