"""When to try a request again, and when to give up."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from aloader._util import checks
from aloader.errors import DataError
from aloader.storage.transport import ErrorKind, RequestError

_TRIES_TO_REACH = 3
_queued = ContextVar("queued", default=0.0)


class Outage(DataError, ConnectionError):
    """A fault that might have passed has outlasted the retries."""


@contextlib.contextmanager
def after_queueing(seconds: float) -> Iterator[None]:
    """For work that another reader had in hand for that long, and didn't finish.

    That time counts as retries. Or each reader in the queue would wait out an outage in turn.
    """
    token = _queued.set(_queued.get() + seconds)
    try:
        yield
    finally:
        if _queued.get():  # Progress also counts for the work that this is part of.
            _queued.reset(token)


def note_progress() -> None:
    """The server is sending data, so any outage that was met in a queue is over."""
    _queued.set(0.0)


class Retries:
    """obstore's ``retry_config``, with its defaults."""

    def __init__(self, config: Any) -> None:
        config = mapping("retry_config", config, "max_retries", "retry_timeout", "backoff")
        backoff = mapping("backoff", config.get("backoff"), "init_backoff", "max_backoff", "base")
        self._most = checks.integer("max_retries", config.get("max_retries", 10), 0)
        self._timeout = _seconds(config, "retry_timeout", 180)
        self._first = _seconds(backoff, "init_backoff", 0.1)
        self._longest = _seconds(backoff, "max_backoff", 15)
        self._base = _seconds(backoff, "base", 2)

    def start(self, mistakes: Collection[ErrorKind] = ()) -> Callable[[RequestError], None]:
        """A function that waits before the next try, or raises the failure.

        ``mistakes`` are the faults that are more likely a mistyped URL than an outage.
        """
        tries, pause, deadline, spent = 0, self._first, 0.0, 0.0

        def wait(failure: RequestError) -> None:
            nonlocal tries, pause, deadline, spent
            if not failure.may_pass:
                raise failure
            if not tries:
                spent = _queued.get()
                deadline = time.monotonic() + self._timeout - spent
            tries, left = tries + 1, deadline - time.monotonic()
            mistyped = failure.kind in mistakes and tries >= _TRIES_TO_REACH
            if tries > self._most or left < 0 or mistyped:
                failure.text += f" (tried {tries} times)" * (tries > 1)
                raise failure
            # The ``random`` module's own state is the user's, and is seeded for their samples.
            seconds = min(pause, self._longest) * random.SystemRandom().uniform(0.5, 1)
            time.sleep(max(seconds - spent, min(failure.pause, left), 0))
            pause, spent = pause * self._base, max(spent - seconds, 0)

        return wait


def mapping(name: str, value: Any, *known: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    for key in (value or {}) if known else ():
        if key not in known:
            raise TypeError(f"{name} has no option {key!r}. It has {', '.join(known)}")
    return dict(value or {})


def _seconds(config: Mapping[str, Any], name: str, default: float) -> float:
    value = config.get(name, default)
    return checks.seconds(name, value.total_seconds() if isinstance(value, timedelta) else value)
