"""Connections to web servers: how ``client_options`` shape them, and keeping them for reuse.

Nothing here locks. A thread owns a connection from when it pops it until it puts it back.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import http.client
import ipaddress
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from aloader.storage import system
from aloader.storage.thread_pools import PerProcess
from aloader.storage.transport import STALL, ErrorKind, RequestError, StoreOptions, is_set

_MAX_IDLE = 128
_IDLE = 30.0  # Seconds for which an unused connection is kept.
_LOOK_EVERY = 0.1
_UNITS = {"ns|nsec": 1e-9, "us|usec": 1e-6, "ms|msec": 1e-3, "s|sec|seconds?": 1}
_UNITS |= {"m|min|minutes?": 60, "h|hr|hours?": 3600, "d|days?": 86_400, "w|weeks?": 604_800}
_UNITS |= {"M|months?": 2_630_016, "y|years?": 31_557_600}


class WebConnection:
    """A connection to the origin of a URL, through a proxy if one is set."""

    def __init__(self, address: SplitResult, options: StoreOptions) -> None:
        self.key, client = _key(address, options), options.client
        self.longest = _seconds(client, "timeout", 86_400)
        self._stall = min(_seconds(client, "read_timeout", STALL), self.longest)
        timeout = min(_seconds(client, "connect_timeout", 5), self.longest)
        proxy, secure = _proxy(address, client), address.scheme == "https"
        host, port = address.hostname or "", address.port or (443 if secure else 80)
        peer = (proxy.hostname or "", proxy.port or 80) if proxy else (host, port)
        login = proxy and proxy.netloc.rpartition("@")[0]
        self._prefix, self._headers = "", {"Proxy-Authorization": basic(login)} if login else {}
        self._http: http.client.HTTPConnection
        if secure:
            checked = not is_set(client.get("allow_invalid_certificates"))
            context = _tls(client.get("root_certificate"), checked)
            self._http = http.client.HTTPSConnection(*peer, timeout=timeout, context=context)
            if proxy:
                self._http.set_tunnel(host, port, self._headers)
                self._headers = {}
        else:
            self._http = http.client.HTTPConnection(*peer, timeout=timeout)
            self._prefix = f"http://{address.netloc.rpartition('@')[2]}" if proxy else ""

    def request(
        self, method: str, target: str, headers: Mapping[str, Any]
    ) -> http.client.HTTPResponse:
        if not self._http.sock:
            self._http.connect()
        self._http.sock.settimeout(self._stall)
        self._http.request(method, self._prefix + target, headers={**headers, **self._headers})
        return self._http.getresponse()

    def is_usable(self) -> bool:
        """False if the server has hung up, or has sent what nobody asked for."""
        if self._http.sock:
            try:
                self._http.sock.setblocking(False)
                self._http.sock.recv(1)
            except OSError as error:
                return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    def close(self) -> None:
        self._http.close()


class _Idle:
    """A process's unused connections. While there are any, a thread closes the stale ones."""

    def __init__(self) -> None:
        self._since: dict[WebConnection, float] = {}
        self._watcher: dict[None, object] = {}

    def take(self, address: SplitResult, options: StoreOptions) -> WebConnection:
        key = _key(address, options)
        for connection in reversed([*self._since]):
            if connection.key == key and self._since.pop(connection, 0):
                if connection.is_usable():
                    return connection
                connection.close()
        return WebConnection(address, options)

    def keep(self, connection: WebConnection) -> None:
        self._since[connection] = time.monotonic()
        for oldest in [*self._since][: -min(_MAX_IDLE, system.descriptor_limit() // 4)]:
            if self._since.pop(oldest, None):
                oldest.close()
        if self._become_watcher():
            with contextlib.suppress(RuntimeError):  # The process is ending.
                threading.Thread(target=self._watch, name="aloader-web", daemon=True).start()

    def _become_watcher(self) -> bool:
        return self._watcher.setdefault(None, mine := object()) is mine

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY)
            for connection in [*self._since]:
                if since := self._since.pop(connection, None):
                    if time.monotonic() < since + _IDLE and connection.is_usable():
                        self._since[connection] = since
                    else:
                        connection.close()
            # Leave first and look afterwards. ``keep`` does the reverse, so none goes unwatched.
            self._watcher.clear()
            if not (self._since and self._become_watcher()):
                return


idle = PerProcess(_Idle)


def origin(address: SplitResult) -> tuple[str, str | None, int]:
    return address.scheme, address.hostname, address.port or (80, 443)[address.scheme == "https"]


def basic(login: str) -> str:
    """The header for a URL's "user:password"."""
    plain = unquote_to_bytes(login if ":" in login else f"{login}:")
    return f"Basic {base64.b64encode(plain).decode()}"


def _key(address: SplitResult, options: StoreOptions) -> tuple[Any, ...]:
    return *origin(address), options.identity


def _seconds(client: Mapping[str, Any], name: str, default: float) -> float:
    """A ``timedelta``, or text such as "1m 30s"."""
    if (value := client.get(name)) is None or isinstance(value, timedelta):
        return default if value is None else value.total_seconds()
    spans = re.findall(r"([\d.]*)\s*(\S[^\d\s]*)\s*", str(value))
    sizes = [
        size for _, unit in spans for names, size in _UNITS.items() if re.fullmatch(names, unit)
    ]
    if not spans or len(sizes) != len(spans) or not all(count for count, _ in spans):
        raise RequestError(ErrorKind.FINAL, f"{name} must be a timedelta, or text such as '30s'")
    return sum(float(count) * size for (count, _), size in zip(spans, sizes, strict=True))


@functools.lru_cache(16)
def _tls(root: str | bytes | None, checked: bool) -> ssl.SSLContext:
    context = system.tls_context()
    if root:
        context.load_verify_locations(cadata=root.decode() if isinstance(root, bytes) else root)
    if not checked:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _proxy(address: SplitResult, client: Mapping[str, Any]) -> SplitResult | None:
    if proxy := client.get("proxy_url"):
        excluded = client.get("proxy_excludes") or ""
    else:
        proxies = urllib.request.getproxies()
        proxy, excluded = proxies.get(address.scheme) or proxies.get("all"), proxies.get("no", "")
    if not proxy or any(_covers(rule.strip(), address) for rule in excluded.lower().split(",")):
        return None
    if (found := urlsplit(proxy if "://" in proxy else f"http://{proxy}")).scheme != "http":
        raise RequestError(ErrorKind.FINAL, "the URL of a proxy must start with http://")
    return found


def _covers(rule: str, address: SplitResult) -> bool:
    """Whether an item of NO_PROXY, which is a domain or a block of addresses, has this host."""
    host = address.hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
    return rule in ("*", address.netloc) or f".{host}".endswith(f".{rule.lstrip('.')}")
