"""Requests that are checked, and tried again.

A body is used only if it has the length that was asked for, and is from the version of the object
that was found. The retries are ours and not obstore's, since it takes a short body for a whole
one, and its waits can't be interrupted.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import random
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from aloader._util import checks
from aloader.errors import DataError
from aloader.storage import fork_proxy
from aloader.storage.transport import ErrorKind, Meta, RequestError, StoreOptions
from aloader.storage.urls import Url

T = TypeVar("T")

DIGEST = "#"
"""Starts the tag of an object that only its content identifies. It can only be read whole."""
_TRIES_TO_REACH = 3


class NoRanges(Exception):
    """The server answers a request for a part with the whole."""


def changed(name: str) -> DataError:
    return DataError(f"{name!r} has changed since it was opened. Open it again")


class _Retries:
    """obstore's ``retry_config``, with its defaults."""

    def __init__(self, config: Any) -> None:
        config = _mapping("retry_config", config, "max_retries", "retry_timeout", "backoff")
        backoff = _mapping("backoff", config.get("backoff"), "init_backoff", "max_backoff", "base")
        self._most = checks.integer("max_retries", config.get("max_retries", 10), 0)
        self._timeout = _seconds(config, "retry_timeout", 180)
        self._first = _seconds(backoff, "init_backoff", 0.1)
        self._longest = _seconds(backoff, "max_backoff", 15)
        self._base = _seconds(backoff, "base", 2)

    def start(self, reached: bool) -> Callable[[RequestError], None]:
        """A function that waits before the next try, or raises the failure."""
        tries, pause, deadline = 0, self._first, 0.0

        def wait(failure: RequestError) -> None:
            nonlocal tries, pause, deadline
            tries, deadline = tries + 1, deadline or time.monotonic() + self._timeout
            if failure.kind not in (ErrorKind.TRANSIENT, ErrorKind.UNREACHABLE):
                raise failure
            # A server that has never answered is more likely mistyped than restarting.
            mistyped = (
                failure.kind is ErrorKind.UNREACHABLE and not reached and tries >= _TRIES_TO_REACH
            )
            if tries > self._most or time.monotonic() > deadline or mistyped:
                failure.text += f" (tried {tries} times)" * (tries > 1)
                raise failure
            # The ``random`` module's own state is the user's, and is seeded for their samples.
            time.sleep(min(pause, self._longest) * random.SystemRandom().uniform(0.5, 1))
            pause *= self._base

        return wait


class Client:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        values = _mapping("storage_options", storage_options)
        _mapping("client_options", values.get("client_options"))
        self._retries = _Retries(values.pop("retry_config", None))
        # A provider's repr may not tell it from another.
        seen = repr((values, id(values.get("credential_provider"))))
        self._options = StoreOptions(values, hashlib.sha256(seen.encode()).hexdigest())

    def stat(self, url: Url) -> Meta:
        """Raises ``FileNotFoundError`` or ``PermissionError`` if that is what the server says."""
        with _named("open", url, as_os_errors=True):
            if url.web:
                return self._retried(lambda: self._probe(url))
            return self._retried(lambda: self._first("head", url))

    def listing(self, url: Url, deep: bool) -> list[tuple[str, Meta | None]]:
        with _named("list", url, as_os_errors=True):
            return self._retried(lambda: list(self._perform("list", url, deep)))

    def put(self, url: Url, data: bytes) -> None:
        if url.web:
            raise DataError(f"can't write {url.name!r}: web servers are read-only")
        with _named("write", url, as_os_errors=True):
            self._retried(lambda: self._first("put", url, data))

    def pieces(self, url: Url, meta: Meta, start: int, end: int) -> Iterator[bytes]:
        """Yield a range in pieces. They can be trusted only once the generator has ended."""
        if start == end:
            return
        span = None if end - start == meta.size else (start, end)
        wait, done, digest = self._retries.start(reached=True), 0, hashlib.sha256()
        by_content = meta.tag.startswith(DIGEST)
        with _named("read", url):
            while done < end - start:
                position = 0
                try:
                    for piece in self._body(url, meta, span):
                        if (position := position + len(piece)) > end - start:
                            raise changed(url.name)
                        if position > done:
                            piece, done = piece[len(piece) - (position - done) :], position
                            if by_content:
                                digest.update(piece)
                            yield piece
                    if done < end - start:
                        raise RequestError(
                            ErrorKind.TRANSIENT, f"got {position:,} of {end - start:,} bytes"
                        )
                except RequestError as failure:
                    if failure.status in (412, 416):
                        raise changed(url.name) from None
                    if failure.kind in (ErrorKind.NO_RANGES, ErrorKind.NO_LENGTH) and span:
                        raise NoRanges from None
                    wait(failure)
        if by_content and DIGEST + digest.hexdigest() != meta.tag:
            raise changed(url.name)

    def _body(self, url: Url, meta: Meta, span: tuple[int, int] | None) -> Iterator[bytes]:
        tag = "" if meta.tag.startswith(DIGEST) else meta.tag
        now, body = self._get(url, span, tag)
        with contextlib.closing(body):
            # Not every server heeds If-Match. A cache on the way may make an ETag weak.
            if tag and now.tag.removeprefix("W/") != tag.removeprefix("W/"):
                raise changed(url.name)
            # Less than the whole may be a short body, which the caller tries again.
            if now.size > meta.size or (span and now.size != meta.size):
                raise changed(url.name)
            yield from body

    def _get(
        self, url: Url, span: tuple[int, int] | None, tag: str
    ) -> tuple[Meta, Generator[bytes, None, None]]:
        try:
            return next(body := self._perform("get", url, span, tag)), body
        except RequestError as failure:
            if failure.kind is not ErrorKind.NO_LENGTH or span or not url.web:
                raise
        return next(body := self._perform("get unmeasured", url)), body

    def _probe(self, url: Url) -> Meta:
        """Find a web file's size and version: by HEAD, else a one-byte GET, else a download."""
        announced = 0
        for request in (("head", url), ("get", url, (0, 1), "")):
            try:
                meta = self._first(*request)
            except RequestError as failure:
                if failure.kind in (ErrorKind.TRANSIENT, ErrorKind.UNREACHABLE) or (
                    request[0] == "get" and failure.status in (401, 403, 404, 410)
                ):
                    raise
            else:
                if meta.size and meta.tag:
                    return meta
                announced = meta.size
        meta, body = self._get(url, None, "")
        with contextlib.closing(body):
            if meta.tag:
                return meta
            size, digest = 0, hashlib.sha256()
            for piece in body:
                size += len(piece)
                digest.update(piece)
        if size < announced:
            raise RequestError(ErrorKind.TRANSIENT, f"got {size:,} of {announced:,} bytes")
        return Meta(size, DIGEST + digest.hexdigest())

    def _first(self, *request: Any) -> Meta:
        with contextlib.closing(self._perform(*request)) as replies:
            return next(replies)  # type: ignore[no-any-return]

    def _perform(self, action: str, url: Url, *args: Any) -> Generator[Any, None, None]:
        return fork_proxy.perform(action, url, self._options, *args)

    def _retried(self, attempt: Callable[[], T]) -> T:
        wait = self._retries.start(reached=False)
        while True:
            try:
                return attempt()
            except RequestError as failure:
                wait(failure)


@contextlib.contextmanager
def _named(verb: str, url: Url, as_os_errors: bool = False) -> Iterator[None]:
    try:
        yield
    except RequestError as failure:
        if as_os_errors and failure.status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, failure.text, url.name) from None
        if as_os_errors and failure.status in (401, 403):
            raise PermissionError(errno.EACCES, failure.text, url.name) from None
        raise DataError(f"can't {verb} {url.name!r}: {failure.text}") from None


def _mapping(name: str, value: Any, *known: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    for key in (value or {}) if known else ():
        if key not in known:
            raise TypeError(f"{name} has no option {key!r}. It has {', '.join(known)}")
    return dict(value or {})


def _seconds(config: Mapping[str, Any], name: str, default: float) -> float:
    value = config.get(name, default)
    return checks.seconds(name, value.total_seconds() if isinstance(value, timedelta) else value)
