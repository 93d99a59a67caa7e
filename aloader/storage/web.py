"""Single requests to a web server.

They aren't obstore's, which follows a redirect with the signed query as ``Referer`` and with the
user's headers, and refuses a reply that has no length. Here, credentials go only to the URL's own
origin, and the URL is sent as it is spelt, since a signature covers that.
"""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import re
import socket
import ssl
import string
import time
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from aloader.storage import connections, transport
from aloader.storage.transport import ErrorKind, Meta, RequestError, StoreOptions
from aloader.storage.urls import Url

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_ERROR_PAGE = 1 << 16  # The most that is read of a body that isn't data.
_CLOCK_ERROR = 24 * 3600
_SAFE = re.sub('["<>]', "", string.punctuation)
_CAUSES: tuple[tuple[Any, transport.Cause], ...] = (
    (ssl.SSLCertVerificationError, transport.BAD_CERTIFICATE),
    (ConnectionRefusedError, transport.REFUSED),
    (socket.gaierror, transport.NO_HOST),
    (TimeoutError, transport.TIMED_OUT),
    (ConnectionError | ssl.SSLEOFError | http.client.IncompleteRead, transport.LOST),
)


def perform(
    action: str, url: Url, options: StoreOptions, span: tuple[int, int] | None = None, tag: str = ""
) -> Generator[Any, None, None]:
    """The ``Meta`` from a "head" or a "get", and then the body in pieces."""
    try:
        yield from _follow(action.upper(), url, options, span, tag)
        return
    except (OSError, http.client.HTTPException, ValueError, TypeError) as error:
        kind = ErrorKind.FINAL if isinstance(error, ValueError | TypeError) else ErrorKind.TRANSIENT
        known = [cause for types, cause in _CAUSES if isinstance(error, types)]
        cause = known[0] if known else (kind, transport.redacted(error, url, options))
    raise RequestError(*cause)


def _follow(
    method: str, url: Url, options: StoreOptions, span: tuple[int, int] | None, tag: str
) -> Iterator[Any]:
    private, public = _own_headers(url, options), {}
    if span:
        public["Range"] = f"bytes={span[0]}-{span[1] - 1}"
    if transport.is_strong(tag):
        public["If-Match"] = f'"{tag}"'
    agent = {"User-Agent": options.client.get("user_agent") or "aloader"}
    allow_http = transport.is_set(options.client.get("allow_http", url.scheme == "http"))
    first = address = urlsplit(url.name + (url.query and f"?{quote(url.query, _SAFE)}"))
    for _ in range(_MAX_REDIRECTS + 1):
        if address.scheme not in ("http", "https") or not address.hostname:
            raise RequestError(ErrorKind.FINAL, "the server redirects to what isn't a web URL")
        if address.scheme == "http" and not allow_http:
            raise RequestError(*transport.NO_HTTP)
        if connections.origin(address) != connections.origin(first):
            private = {}  # For good: another server could choose where on the first they went.
        with _exchange(method, address, agent | private | public, options) as (response, deadline):
            if response.status in (200, 206):
                yield from _body(response, span, deadline) if method == "GET" else _head(response)
                return
            page = response.read(_ERROR_PAGE).decode("latin-1")
        if response.status not in _REDIRECTS or not (location := response.headers["Location"]):
            raise transport.refusal(response.status, page, _pause(response))
        address = urlsplit(urljoin(address.geturl(), quote(location, _SAFE, "latin-1")))
    raise RequestError(ErrorKind.FINAL, f"the server redirects more than {_MAX_REDIRECTS} times")


def _own_headers(url: Url, options: StoreOptions) -> dict[str, Any]:
    unknown = options.values.keys() - {"client_options"}
    for name in sorted(unknown | options.client.keys() - transport.CLIENT_OPTIONS):
        raise RequestError(ErrorKind.FINAL, f"a web URL takes no option {name!r}")
    headers = {"Authorization": connections.basic(url.login)} if url.login else {}
    for name, value in (options.client.get("default_headers") or {}).items():
        data = value if isinstance(value, bytes) else str(value).encode()
        if re.search(rb"[\x00-\x08\n-\x1f\x7f]", name.encode() + data):
            raise RequestError(*transport.BAD_HEADER)
        headers.setdefault(name.title(), data.decode("latin-1"))
    return headers


@contextlib.contextmanager
def _exchange(
    method: str, address: SplitResult, headers: dict[str, Any], options: StoreOptions
) -> Iterator[tuple[http.client.HTTPResponse, float]]:
    """A response and its deadline. The connection is kept if the whole response is read."""
    connection, reusable = connections.idle().take(address, options), False
    try:
        deadline = time.monotonic() + connection.longest
        target = (address.path or "/") + (address.query and f"?{address.query}")
        with connection.request(method, target, headers) as response:
            try:
                yield response, deadline
            finally:
                reusable = response.length == 0 and not response.will_close
    finally:
        if reusable:
            connections.idle().keep(connection)
        else:
            connection.close()


def _head(response: http.client.HTTPResponse) -> Iterator[Meta]:
    length = response.headers.get("Content-Length", "").strip()
    yield Meta(int(length) if length.isdecimal() else -1, _tag(response))


def _body(
    response: http.client.HTTPResponse, span: tuple[int, int] | None, deadline: float
) -> Iterator[Any]:
    size = -1 if response.length is None else response.length
    if span or response.status == 206:
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if not (span and sent and response.status == 206 and int(sent[1]) == span[0]):
            raise RequestError(*transport.NO_RANGES)
        size = int(sent[2])
    yield Meta(size, _tag(response))
    while piece := response.read(transport.PIECE):
        if time.monotonic() > deadline:
            raise TimeoutError
        yield piece
    if response.length:
        raise RequestError(*transport.LOST)


def _tag(response: http.client.HTTPResponse) -> str:
    if etag := response.headers.get("ETag", "").strip().replace('"', ""):
        return etag
    changed, now = _time(response, "Last-Modified"), _time(response, "Date")
    # A time in whole seconds is no version until that second is over. Many servers give the time
    # of the reply, and without their Date, that may be by a clock that is far from ours.
    settled = now - 1 if now else time.time() - _CLOCK_ERROR
    return f"@{changed}" if 0 < changed < settled else ""


def _pause(response: http.client.HTTPResponse) -> float:
    if (text := response.headers.get("Retry-After", "").strip()).isdecimal():
        return float(text)
    return _time(response, "Retry-After") - (_time(response, "Date") or time.time())


def _time(response: http.client.HTTPResponse, header: str) -> int:
    """0 if there is none."""
    parts = email.utils.parsedate_tz(response.headers.get(header, ""))
    return email.utils.mktime_tz(parts) if parts else 0
