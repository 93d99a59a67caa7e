"""Connections to web servers: their reuse, proxies and options."""

import contextlib
import socket
import threading

import pytest

from aloader import DataError
from tests.storage.servers import WebServer
from tests.storage.support import file_at, noise, whole


def test_one_connection_serves_requests_in_turn(tmp_path, web, monkeypatch):
    monkeypatch.setattr("aloader.storage.connections._LOOK_EVERY", 1)
    noise(tmp_path / "a.bin", 10)
    threads = set()
    web.before = lambda _: threads.add(threading.current_thread())
    web.fail(503)
    for _ in range(3):
        whole(file_at(f"{web.url}/a.bin", cache_size=0))
    assert len(threads) < len(web.requests) / 2


@pytest.mark.parametrize("given_in", ["options", "environment"])
@pytest.mark.parametrize("excluded", ["", "10.0.0.1, 127.0.0.0/8", "127.0.0.1", "*"])
def test_a_proxy_is_used_unless_the_host_is_excluded(
    tmp_path, web, monkeypatch, given_in, excluded
):
    noise(tmp_path / "a.bin", 10)
    with WebServer(tmp_path) as proxy:
        proxy.before, address = lambda _: 403, proxy.url.replace("//", "//me:pw@")
        options = {"client_options": {"proxy_url": address, "proxy_excludes": excluded}}
        if given_in == "environment":
            monkeypatch.setenv("http_proxy", address), monkeypatch.setenv("no_proxy", excluded)
            options = None
        with contextlib.nullcontext() if excluded else pytest.raises(PermissionError):
            file_at(f"{web.url}/a.bin", options)
    assert (bool(web.requests), bool(proxy.requests)) == (bool(excluded), not excluded)
    for seen in proxy.requests:
        assert seen.target == f"{web.url}/a.bin"
        assert "Proxy-Authorization: Basic bWU6cHc=" in seen.headers


def test_a_proxy_sees_only_the_host_of_an_https_url():
    seen = []
    with socket.create_server(("127.0.0.1", 0)) as proxy:

        def refuse():
            with proxy.accept()[0] as connection, connection.makefile("rb") as lines:
                seen.extend(iter(lines.readline, b"\r\n"))
                connection.sendall(b"HTTP/1.1 403 No\r\n\r\n")

        (thread := threading.Thread(target=refuse)).start()
        here = f"127.0.0.1:{proxy.getsockname()[1]}"
        options = {"client_options": {"proxy_url": here}, "retry_config": {"max_retries": 0}}
        with pytest.raises(DataError, match="Tunnel connection failed: 403"):
            file_at(f"https://me:pw@{here}/a.bin?key=secret", options)
        thread.join()
    assert seen[0].split()[:2] == [b"CONNECT", here.encode()]
    assert not [line for line in seen if b"secret" in line or b"Authorization" in line]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"region": "here"}, "takes no option 'region'"),
        ({"client_options": {"time_out": "1s"}}, "takes no option 'time_out'"),
        ({"client_options": {"timeout": "soon"}}, "timeout must be a timedelta"),
        ({"client_options": {"read_timeout": 30}}, "read_timeout must be a timedelta"),
        ({"client_options": {"default_headers": {"X": "a\r\nY: b"}}}, "such as a line break"),
        ({"client_options": {"allow_http": False}}, "plain HTTP isn't allowed"),
        ({"client_options": {"proxy_url": "socks5://127.0.0.1:1"}}, "must start with http://"),
    ],
)
def test_a_bad_option_is_named_before_any_request(web, options, words):
    with pytest.raises(DataError, match=words):
        file_at(f"{web.url}/a.bin", options)
    assert not web.requests


@pytest.mark.parametrize(("to", "words"), [("/.", "more than 10 times"), ("file://", "web URL")])
def test_a_redirect_that_leads_nowhere_is_named(web, to, words):
    web.moved_to = to
    with pytest.raises(DataError, match=words):
        file_at(f"{web.url}/a.bin")
