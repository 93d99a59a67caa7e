"""What single requests to web servers and to buckets have in common.

Each request is a generator of plain values, so that another process can make it instead. Whatever
goes wrong is a ``RequestError`` in our own words. A library's errors repeat the URL and the
server's reply, credentials and all, so they are never passed on, even as a cause.
"""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from aloader.storage.urls import Url

PIECE = 256 << 10  # Small enough to be written out while it is still in the CPU's cache.
STALL = 30  # Seconds of silence. A whole request may take a day, since objects can be huge.
VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
"""How the names start of the environment variables that hold each store's options."""
CLIENT_OPTIONS = frozenset(
    {
        *("allow_http", "allow_invalid_certificates", "root_certificate", "randomize_addresses"),
        *("default_content_type", "default_headers", "user_agent"),
        *("timeout", "connect_timeout", "read_timeout"),
        *("pool_idle_timeout", "pool_max_idle_per_host"),
        *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
        *("http1_only", "http2_only", "http2_max_frame_size", "http2_keep_alive_interval"),
        *("http2_keep_alive_timeout", "http2_keep_alive_while_idle"),
    }
)
"""The keys of obstore's ``client_options``."""


class ErrorKind(enum.Enum):
    TRANSIENT = enum.auto()
    REFUSED = enum.auto()  # Nothing listens at that address.
    UNKNOWN = enum.auto()  # The host or the credentials can't be found.
    FINAL = enum.auto()
    NO_RANGES = enum.auto()


Cause = tuple[ErrorKind, str]
LOST = ErrorKind.TRANSIENT, "the connection was lost"
TIMED_OUT = ErrorKind.TRANSIENT, "the request timed out"
REFUSED = ErrorKind.REFUSED, "the connection was refused"
NO_HOST = ErrorKind.UNKNOWN, "the host wasn't found"
NO_RANGES = ErrorKind.NO_RANGES, "the server doesn't send parts of files"
NO_HTTP = ErrorKind.FINAL, "plain HTTP isn't allowed. Set allow_http in client_options"
BAD_CERTIFICATE = ErrorKind.FINAL, "the server's certificate isn't valid"
BAD_HEADER = (
    ErrorKind.FINAL,
    "a credential or header has a character that HTTP forbids, such as a line break",
)


class StoreOptions(NamedTuple):
    """The user's ``storage_options``."""

    values: Mapping[str, Any]
    identity: str
    """The same for options that can share a store, even after pickling."""

    def __repr__(self) -> str:
        return f"<options {', '.join(self.values)}>"

    @property
    def client(self) -> Mapping[str, Any]:
        return self.values.get("client_options") or {}


class RequestError(Exception):
    def __init__(self, kind: ErrorKind, text: str, status: int = 0, pause: float = 0) -> None:
        """``pause`` is the seconds for which the server asks to be left alone."""
        super().__init__(kind, text, status, pause)
        self.kind, self.text, self.status, self.pause = kind, text, status, pause

    @property
    def may_pass(self) -> bool:
        return self.kind not in (ErrorKind.FINAL, ErrorKind.NO_RANGES)


class Meta(NamedTuple):
    """What a server says of an object."""

    size: int
    """-1 if the server gives none."""
    tag: str
    """The ETag without its quotes, else the time of the last change after "@", else ""."""


def is_strong(tag: str) -> bool:
    """Whether a tag is an ETag that stands for the exact bytes."""
    return bool(tag) and not tag.startswith(("@", "W/"))


def is_set(option: Any) -> bool:
    """A yes or no as obstore reads it, which may be text."""
    return str(option).lower() in ("true", "1", "on", "yes", "y")


def refusal(status: int, body: str = "", pause: float = 0) -> RequestError:
    from http.client import responses

    code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", body)
    words = f"the server answered {status} {responses.get(status, '')}".rstrip()
    transient = status in (408, 429) or (status >= 500 and status != 501)
    kind = ErrorKind.TRANSIENT if transient else ErrorKind.FINAL
    return RequestError(kind, f"{words} ({code[1]})" if code else words, status, pause)


def redacted(error: BaseException, url: Url, options: StoreOptions) -> str:
    """The text of an unrecognised error, without URLs, options or anything else that is secret."""
    text, prefixes = f"{type(error).__name__}: {error}", tuple(VARIABLES.values())
    secrets = [url.query, url.login, *_strings(options.values)]
    secrets += [value for name, value in os.environ.items() if name.startswith(prefixes)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "…").replace(repr(secret)[1:-1], "…")
    return re.sub(r"\w+://\S+", "…", text.partition("\n")[0])[:300]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode(errors="replace")
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
