"""Single requests to a bucket, made with obstore."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from datetime import timedelta
from typing import Any

from aloader._util.threads import holding
from aloader.errors import require
from aloader.storage import credentials, transport
from aloader.storage.thread_pools import PerProcess
from aloader.storage.transport import ErrorKind, Meta, RequestError, StoreOptions
from aloader.storage.urls import Url

_MAX_STORES = 64
_PLACE = re.compile(
    r"(storage_)?(endpoint(_url(_s3)?)?|base_url|account_name|use_emulator)|.*profile"
)
_STATUSES = {"FileNotFoundError": 404, "PermissionDeniedError": 403, "PreconditionError": 412}
_METADATA_SERVICE = "/latest/api/token|/computeMetadata/|/metadata/identity"
_NO_CREDENTIALS = (
    "no credentials were found. Give them in storage_options or the environment, name a profile "
    "in AWS_PROFILE, or for public data pass storage_options={'skip_signature': True}"
)
_BILLED_PROJECT = "x-goog-user-project"  # It is no secret, and no option of obstore's sets it.
_NO_HEADERS = (
    "a bucket takes no default_headers, since obstore would send them on to any host that a "
    "redirect names. Give credentials as the store's own storage_options, or use https:// URLs"
)
_CAUSES: Mapping[str, transport.Cause] = {
    "RangeNotSupported|NotPartial": transport.NO_RANGES,
    "MissingContentLength": (ErrorKind.NO_RANGES, "the server gave no length"),
    "InvalidCertificate": transport.BAD_CERTIFICATE,
    "InvalidHeaderValue|parse header value": transport.BAD_HEADER,
    "BareRedirect": (ErrorKind.FINAL, "the bucket is in another region. Set it in storage_options"),
    "BadScheme": transport.NO_HTTP,
    "Connection ?[Rr]efused": transport.REFUSED,
    "dns error": transport.NO_HOST,
    "TimedOut|timed out": transport.TIMED_OUT,
    "HttpError": transport.LOST,
}


def perform(action: str, url: Url, options: StoreOptions, *args: Any) -> Generator[Any, None, None]:
    # Redirects can't be turned off. Even Authorization, which the first drops, is in the second.
    if any(str(n).lower() != _BILLED_PROJECT for n in options.client.get("default_headers") or ()):
        raise RequestError(ErrorKind.FINAL, _NO_HEADERS)
    store = None
    try:
        # obstore retries each page of a listing, since restarting a long one might never finish.
        store = _store(url.at(""), options, retries=3 if action == "list" else 0)
        yield from _ACTIONS[action](store, url.path, *args)
        return
    except (GeneratorExit, KeyboardInterrupt, MemoryError, SystemExit, ModuleNotFoundError):
        raise
    except BaseException as error:  # A panic in obstore isn't an Exception.
        failure = _failure(error, url, options, sent=store is not None)
    raise failure


def variables(scheme: str) -> dict[str, str]:
    """A store's options in the environment, by their names in ``storage_options``."""
    prefix = transport.VARIABLES[scheme]
    names = sorted(name for name in os.environ if name.startswith(prefix))
    return {name.removeprefix(prefix).lower(): os.environ[name] for name in names}


def place(settings: Mapping[str, Any]) -> list[str]:
    """The settings that say which service has the bucket. Two can have buckets of one name."""
    return sorted(str(value) for name, value in settings.items() if _PLACE.fullmatch(name))


def settings_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """A store's own options, however they were spelt."""
    given = {**values, **(values.get("config") or {})}
    return {re.sub("^(aws|google|azure)_", "", name.lower()): given[name] for name in given}


def _head(store: Any, path: str) -> Iterator[Meta]:
    yield _meta(store.head(path))


def _get(store: Any, path: str, span: tuple[int, int] | None, tag: str) -> Iterator[Any]:
    """The ``Meta``, and then the body in pieces."""
    conditions: dict[str, Any] = {"range": span} if span else {}
    if transport.is_strong(tag):
        conditions["if_match"] = f'"{tag}"'
    response = store.get(path, options=conditions)
    yield _meta(response.meta)
    yield from response.stream(transport.PIECE)


def _list(store: Any, path: str, deep: bool) -> Iterator[tuple[str, Meta | None]]:
    """Each key with its ``Meta``, or with None if it is a folder."""
    if deep:
        yield from ((item["path"], _meta(item)) for page in store.list(path) for item in page)
    else:
        found = store.list_with_delimiter(path)
        yield from ((folder, None) for folder in found["common_prefixes"])
        yield from ((item["path"], _meta(item)) for item in found["objects"])


def _put(store: Any, path: str, data: bytes) -> Iterator[None]:
    store.put(path, data)
    yield None


_ACTIONS: Mapping[str, Callable[..., Iterator[Any]]] = {
    "head": _head,
    "get": _get,
    "list": _list,
    "put": _put,
}


def _meta(item: Mapping[str, Any]) -> Meta:
    changed = int(item["last_modified"].timestamp())
    tag = (item["e_tag"] or "").replace('"', "") or (f"@{changed}" if changed else "")
    return Meta(item["size"], tag)


_stores = PerProcess(lambda: (threading.RLock(), dict[Any, Any]()))


def _store(root: Url, options: StoreOptions, retries: int) -> Any:
    """Stores are reused, for their open connections and their credentials."""
    key, (lock, stores) = (root, retries, options.identity), _stores()

    def most_recent() -> Any:
        store = stores[key] = stores.pop(key, None) or _new_store(root, options, retries)
        if len(stores) > _MAX_STORES:
            del stores[next(iter(stores))]
        return store

    return holding(lock, most_recent)


def _new_store(root: Url, options: StoreOptions, retries: int) -> Any:
    obstore = require("obstore.store", "obstore", "Reading from a bucket")
    config, environment = dict(options.values), variables(root.scheme)
    if root.scheme == "s3":
        config |= credentials.from_profile(settings_of(config), environment)
        config.pop("profile", None)
    client: dict[str, Any] = {"timeout": "1day", "read_timeout": f"{transport.STALL}s"}
    # obstore reads these variables only if it is given no client_options at all.
    client |= {name: environment[name] for name in environment.keys() & transport.CLIENT_OPTIONS}
    if any(address.startswith("http://") for address in place(settings_of(config))):
        client["allow_http"] = True
    config["client_options"] = client | dict(options.client)
    config["retry_config"] = {
        "max_retries": retries,
        "backoff": {},
        "retry_timeout": timedelta(seconds=10),
    }
    return obstore.from_url(root.name, **config)


def _failure(error: BaseException, url: Url, options: StoreOptions, sent: bool) -> RequestError:
    """obstore has one type for every fault of the network, so that type is tried again.

    Its text only names the cause, and spares the wait where that is known to last.
    """
    name, text = type(error).__name__, str(error)
    told = re.search(r"status code: (\d{3})", text)
    if sent and (status := _STATUSES.get(name) or (told and int(told[1]))):
        return transport.refusal(status, text)
    if re.search(_METADATA_SERVICE, text) and not re.search(_METADATA_SERVICE, f"/{url.path}"):
        return RequestError(ErrorKind.UNKNOWN, _NO_CREDENTIALS)
    if name == "UnauthenticatedError":  # The provider failed.
        return RequestError(ErrorKind.UNKNOWN, transport.redacted(error, url, options))
    text = re.sub(r"\w+://\S+", "", text)  # A key can have any words in it.
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, text):
            return RequestError(*cause)
    kind = ErrorKind.TRANSIENT if sent and name == "GenericError" else ErrorKind.FINAL
    return RequestError(kind, transport.redacted(error, url, options))
