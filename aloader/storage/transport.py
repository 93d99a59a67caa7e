"""Single requests, made with obstore.

Each is a generator of plain values, so that another process can make it instead. Whatever goes
wrong is a ``RequestError`` in our own words. obstore's errors repeat the URL and the server's
reply, credentials and all, so they are never passed on, even as a cause.
"""

from __future__ import annotations

import base64
import enum
import functools
import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes

from aloader.errors import require
from aloader.storage.thread_pools import PerProcess
from aloader.storage.urls import Url

_PIECE = 256 << 10  # Small enough to be written out while it is still in the CPU's cache.
_MAX_STORES = 64
_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_")  # obstore takes options from these too.
_STALL = 30  # Seconds of silence. A whole request may take a day, since objects can be huge.


class ErrorKind(enum.Enum):
    TRANSIENT = enum.auto()
    UNREACHABLE = enum.auto()
    FINAL = enum.auto()
    NO_RANGES = enum.auto()
    NO_LENGTH = enum.auto()


_NO_CREDENTIALS = (
    "no credentials were found. Give them in storage_options or the environment, "
    "or for public data pass storage_options={'skip_signature': True}"
)
_BAD_HEADER = "a credential or header has a character that HTTP forbids, such as a line break"
# obstore has one type for nearly all errors, so they are told apart by their text.
_KNOWN_ERRORS = (
    ("RangeNotSupported|NotPartial", ErrorKind.NO_RANGES, "the server doesn't send parts of files"),
    ("MissingContentLength", ErrorKind.NO_LENGTH, "the server gave no length"),
    (
        "InvalidCertificate|CERTIFICATE_VERIFY",
        ErrorKind.FINAL,
        "the server's certificate isn't valid",
    ),
    ("InvalidHeaderValue|parse header value", ErrorKind.FINAL, _BAD_HEADER),
    ("BareRedirect", ErrorKind.FINAL, "the bucket is in another region. Set it in storage_options"),
    ("BadScheme", ErrorKind.FINAL, "plain HTTP isn't allowed. Set allow_http in client_options"),
    (
        "/latest/api/token|/computeMetadata/|/metadata/identity",
        ErrorKind.UNREACHABLE,
        _NO_CREDENTIALS,
    ),
    ("Connection ?[Rr]efused", ErrorKind.UNREACHABLE, "the connection was refused"),
    ("dns error|^URLError", ErrorKind.UNREACHABLE, "the host wasn't found"),
    ("TimedOut|timed out", ErrorKind.TRANSIENT, "the request timed out"),
    (
        "HttpError|^(Incomplete|Connection|Remote|SSL)",
        ErrorKind.TRANSIENT,
        "the connection was lost",
    ),
)


class StoreOptions(NamedTuple):
    """The user's ``storage_options``."""

    values: Mapping[str, Any]
    identity: str
    """The same for options that can share a store, even after pickling."""

    def __repr__(self) -> str:
        return f"<options {', '.join(self.values)}>"


class RequestError(Exception):
    def __init__(self, kind: ErrorKind, text: str, status: int = 0) -> None:
        super().__init__(kind, text, status)
        self.kind, self.text, self.status = kind, text, status


class Meta(NamedTuple):
    """What a server says of an object."""

    size: int
    """-1 if the server gives none."""
    tag: str
    """The ETag without its quotes, else the time of the last change after "@", else ""."""


def perform(action: str, url: Url, options: StoreOptions, *args: Any) -> Generator[Any, None, None]:
    obstore()
    try:
        yield from _ACTIONS[action](url, options, *args)
        return
    except (GeneratorExit, KeyboardInterrupt, MemoryError, SystemExit):
        raise
    except BaseException as error:  # A panic in obstore isn't an Exception.
        failure = _failure(error, url, options)
    raise failure


def obstore() -> Any:
    require("obstore", "obstore", "Reading remote data")
    return require("obstore.store", "obstore", "Reading remote data")


def _head(url: Url, options: StoreOptions) -> Iterator[Meta]:
    store, path = _store(url, options)
    yield _meta(store.head(path))


def _get(url: Url, options: StoreOptions, span: tuple[int, int] | None, tag: str) -> Iterator[Any]:
    """The ``Meta``, and then the body in pieces."""
    store, path = _store(url, options)
    conditions: dict[str, Any] = {"range": span} if span else {}
    if tag and not tag.startswith(("@", "W/")):  # A weak ETag never matches.
        conditions["if_match"] = f'"{tag}"'
    response = store.get(path, options=conditions)
    yield _meta(response.meta)
    yield from response.stream(_PIECE)


def _get_unmeasured(url: Url, options: StoreOptions) -> Iterator[Any]:
    """``_get`` for a response with no Content-Length, which obstore refuses."""
    import urllib.error
    import urllib.request

    request = urllib.request.Request(url.name + (url.query and f"?{url.query}"))
    for name, value in _headers(url, options).items():
        request.add_unredirected_header(name, value)
    try:
        with urllib.request.urlopen(request, timeout=_STALL) as response:
            yield Meta(-1, "")
            yield from iter(functools.partial(response.read, _PIECE), b"")
    except urllib.error.HTTPError as error:
        error.close()
        raise OSError(f"status code: {error.code}") from None


def _list(url: Url, options: StoreOptions, deep: bool) -> Iterator[tuple[str, Meta | None]]:
    """Each key with its ``Meta``, or with None if it is a folder."""
    # obstore retries each page here, since restarting a long listing might never finish.
    store, path = _store(url, options, retries=3)
    if deep:
        yield from ((item["path"], _meta(item)) for page in store.list(path) for item in page)
    else:
        found = store.list_with_delimiter(path)
        yield from ((folder, None) for folder in found["common_prefixes"])
        yield from ((item["path"], _meta(item)) for item in found["objects"])


def _put(url: Url, options: StoreOptions, data: bytes) -> Iterator[None]:
    store, path = _store(url, options)
    store.put(path, data)
    yield None


_ACTIONS: Mapping[str, Callable[..., Iterator[Any]]] = {
    "head": _head,
    "get": _get,
    "get unmeasured": _get_unmeasured,
    "list": _list,
    "put": _put,
}


def _meta(item: Mapping[str, Any]) -> Meta:
    changed = int(item["last_modified"].timestamp())
    tag = (item["e_tag"] or "").replace('"', "") or (f"@{changed}" if changed else "")
    return Meta(item["size"], tag)


def _headers(url: Url, options: StoreOptions) -> dict[str, Any]:
    headers = dict((options.values.get("client_options") or {}).get("default_headers") or {})
    if url.login:
        login = unquote_to_bytes(url.login if ":" in url.login else f"{url.login}:")
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    return headers


_stores = PerProcess(lambda: (threading.Lock(), dict[Any, Any]()))


def _store(url: Url, options: StoreOptions, retries: int = 0) -> tuple[Any, str]:
    """A store and the path in it. Stores are reused, for their open connections."""
    root, path = url.at(""), url.path
    if url.web:
        # obstore encodes a path in its own way, and a signature covers the exact spelling.
        path = unquote(path)
        odd = re.search(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]", path)
        if odd or quote(path, "/=,:+@") != url.path:
            root, path = url, ""
    key = (root, retries, options.identity)
    lock, stores = _stores()
    with lock:
        store = stores[key] = stores.pop(key, None) or _new_store(root, options, retries)
        if len(stores) > _MAX_STORES:
            del stores[next(iter(stores))]
    return store, path


def _new_store(root: Url, options: StoreOptions, retries: int) -> Any:
    config = dict(options.values)
    client: dict[str, Any] = {"timeout": "1day", "read_timeout": f"{_STALL}s"}
    settings = [*config.items(), *(config.get("config") or {}).items()]
    endpoints = [value for name, value in settings if re.search("(?i)endpoint|base_url", name)]
    if any(str(place).startswith("http://") for place in (root.name, *endpoints)):
        client["allow_http"] = True
    client |= config.get("client_options") or {}
    if headers := _headers(root, options):
        client["default_headers"] = headers
    config["client_options"] = client
    config["retry_config"] = {
        "max_retries": retries,
        "backoff": {},
        "retry_timeout": timedelta(seconds=10),
    }
    address = root.name + (root.query and f"?{root.query}")
    if not root.web:
        return obstore().from_url(address, **config)
    # Not by ``from_url``, which takes some hosts for S3's or Azure's and looks for credentials.
    return obstore().HTTPStore(address, **config)


def _failure(error: BaseException, url: Url, options: StoreOptions) -> RequestError:
    text = f"{type(error).__name__}: {error}"
    if refusal := re.search(r"status code: (\d{3})|status: (\d{3})", text):
        return _refusal(int(refusal[1] or refusal[2]), text)
    for pattern, kind, words in _KNOWN_ERRORS:
        if re.search(pattern, text):
            return RequestError(kind, words)
    return RequestError(ErrorKind.FINAL, _redacted(text, url, options))


def _refusal(status: int, text: str) -> RequestError:
    from http.client import responses

    code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
    words = f"the server answered {status} {responses.get(status, '')}".rstrip()
    transient = status in (408, 429) or (status >= 500 and status != 501)
    kind = ErrorKind.TRANSIENT if transient else ErrorKind.FINAL
    return RequestError(kind, f"{words} ({code[1]})" if code else words, status)


def _redacted(text: str, url: Url, options: StoreOptions) -> str:
    """The text of an unrecognised error, without URLs, options or anything else that is secret."""
    secrets = [url.query, url.login, *_strings(options.values)]
    secrets += [value for name, value in os.environ.items() if name.startswith(_VARIABLES)]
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
