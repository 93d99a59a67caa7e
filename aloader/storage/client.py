"""Requests that are checked, and tried again.

A body is used only if it has the length that was asked for, and is from the version of the object
that was found. The retries are ours and not obstore's, since it takes a short body for a whole
one, and its waits can't be interrupted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, TypeVar

from aloader.errors import DataError
from aloader.storage import buckets, fork_proxy, hub
from aloader.storage.credentials import Provider
from aloader.storage.retries import Outage, Retries, mapping, note_progress
from aloader.storage.transport import ErrorKind, Meta, RequestError, StoreOptions, is_strong
from aloader.storage.urls import Url

T = TypeVar("T")

DIGEST = "#"
"""Starts the tag of an object that only its content identifies. It can only be read whole."""
_answered: set[tuple[str, str]] = set()
"""The schemes and hosts that this process has heard from."""


class NoRanges(Exception):
    """The server answers a request for a part with the whole."""


def changed(name: str, or_else: str = "") -> DataError:
    return DataError(f"{name!r} has changed since it was opened{or_else}. Open it again")


class Client:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        values = mapping("storage_options", storage_options)
        mapping("client_options", values.get("client_options"))
        self._retries = Retries(values.pop("retry_config", None))
        # A provider's repr may not tell it from another.
        identity = _hash(values, id(provider := values.pop("credential_provider", None)))
        if provider is not None:
            values["credential_provider"] = Provider(provider)
        self._options = StoreOptions(values, identity)
        self._by_scheme: dict[str, tuple[StoreOptions, str]] = {}

    def version(self, url: Url, meta: Meta) -> str:
        """With its name and size, this tells an object from every other one.

        A tag alone doesn't: many servers make it from the size and the time.
        """
        if meta.tag.startswith(DIGEST) or url.scheme == "hf":  # Both are hashes of the content.
            return meta.tag
        if not url.web:
            return meta.tag + self._for_bucket(url)[1]
        choices = [*url.selectors, *filter(None, [self._options.client.get("default_headers")])]
        if url.login and not is_strong(meta.tag):
            choices.append(url.login)
        return f"{meta.tag} {_hash(choices)[:32]}" if choices else meta.tag

    def pinned(self, url: Url) -> Url:
        """The URL, tied to the commit that its revision has now, if it is on the Hub."""
        if url.scheme != "hf":
            return url
        with _named("open", url, as_os_errors=True):
            commit = self._retried(url, lambda: hub.commit_of(url, self._options))
        return dataclasses.replace(url, commit=commit)

    def stat(self, url: Url, opening: bool = True) -> Meta:
        """Raises ``FileNotFoundError`` or ``PermissionError`` if that is what the server says."""
        with _named("open", url, as_os_errors=True):
            if url.web:
                return self._retried(url, lambda: self._probe(url), opening)
            return self._retried(url, lambda: self._first("head", url), opening)

    def listing(self, url: Url, deep: bool) -> list[tuple[str, Meta | None]]:
        with _named("list", url, as_os_errors=True):
            return self._retried(url, lambda: list(self._perform("list", url, deep)))

    def put(self, url: Url, data: bytes) -> None:
        if url.web or url.scheme == "hf":
            raise DataError(f"can't write {url.name!r}: web servers are read-only")
        with _named("write", url, as_os_errors=True):
            self._retried(url, lambda: self._first("put", url, data))

    def pieces(self, url: Url, meta: Meta, start: int, end: int) -> Iterator[bytes]:
        """Yield a range in pieces. They can be trusted only once the generator has ended."""
        if start == end:
            return
        span = None if end - start == meta.size else (start, end)
        wait, done, digest = self._retries.start(), 0, hashlib.sha256()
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
                            note_progress()
                            yield piece
                    if done < end - start:
                        raise RequestError(
                            ErrorKind.TRANSIENT, f"got {position:,} of {end - start:,} bytes"
                        )
                except RequestError as failure:
                    if failure.status in (412, 416):
                        raise changed(url.name) from None
                    if failure.kind is ErrorKind.NO_RANGES and span:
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
        return next(body := self._perform("get", url, span, tag)), body

    def _probe(self, url: Url) -> Meta:
        """Find a web file's size and version: by HEAD, else a one-byte GET, else a download."""
        announced = 0
        for request in (("head", url), ("get", url, (0, 1), "")):
            try:
                meta = self._first(*request)
            except RequestError as failure:
                if failure.may_pass or (
                    request[0] == "get" and failure.status in (401, 403, 404, 410)
                ):
                    raise
            else:
                if meta.size > 0 and meta.tag:
                    return meta
                announced = meta.size
        meta, body = self._get(url, None, "")
        with contextlib.closing(body):
            if meta.size >= 0 and meta.tag:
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
        if url.scheme == "hf":
            return hub.perform(action, url, self._options, *args)
        if not url.web:
            return fork_proxy.perform(action, url, self._for_bucket(url)[0], *args)
        from aloader.storage import web  # Local data needn't wait for ssl and http to load.

        return web.perform(action, url, self._options, *args)

    def _for_bucket(self, url: Url) -> tuple[StoreOptions, str]:
        """The options for a kind of store, and what a version says of the service that it is."""
        if url.scheme not in self._by_scheme:
            (values, identity), variables = self._options, buckets.variables(url.scheme)
            place = buckets.place(variables | buckets.settings_of(values))
            options = StoreOptions(values, _hash(identity, variables))
            self._by_scheme[url.scheme] = options, f" {_hash(place)[:32]}" if place else ""
        return self._by_scheme[url.scheme]

    def _retried(self, url: Url, attempt: Callable[[], T], opening: bool = True) -> T:
        # A server that has never answered is more likely mistyped than restarting. But a worker
        # that reads a sample may be new, and have heard nothing of a server that is in use.
        mistakes = [ErrorKind.UNKNOWN, ErrorKind.REFUSED] if opening else [ErrorKind.UNKNOWN]
        host = url.scheme, url.host
        wait = self._retries.start([] if host in _answered else mistakes)
        while True:
            try:
                found = attempt()
                _answered.add(host)
                return found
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
        error = Outage if failure.may_pass else DataError
        raise error(f"can't {verb} {url.name!r}: {failure.text}") from None


def _hash(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
