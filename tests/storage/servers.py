"""Servers on loopback for remote data: a web server that can misbehave, and moto's S3.

``python -m tests.storage.servers FOLDER [LATENCY]`` serves a folder from a process of its own, and
prints its URL. It ends when its standard input does.
"""

import base64
import contextlib
import email.utils
import http.server
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.parse
from collections import deque
from pathlib import Path
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    """Decoded, without the leading slash or the query."""
    target: str
    """As it was sent."""
    range: str | None
    headers: str


class WebServer:
    """Serves the files under ``root``, with keep-alive and a thread for each connection.

    Use it as a context manager. Its attributes can be changed while it runs.
    """

    def __init__(self, root, latency=0.0, tls=None, port=0):
        """``tls`` is an ``ssl.SSLContext``, for HTTPS."""
        self.root = Path(root)
        self.latency = latency
        """Seconds before each response."""
        self.lacks = set()
        """Any of "Range", "HEAD", "If-Match", "ETag", "Last-Modified" and "Content-Length"."""
        self.weak_etags = False
        self.query = None
        """The query string without which a request is refused, as for a signed URL."""
        self.login = None
        """The "user:password" without which a request is refused."""
        self.moved_to = None
        """The URL of another server, to redirect to."""
        self.headers = {}
        """Added to every response."""
        self.before = None
        """Called with each ``Request``, on its thread. It may block, or return a fault."""
        self.requests = []
        self.bytes_sent = 0
        """Of files' content."""
        self._faults = deque()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.owner = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))

    def fail(self, *faults):
        """Spoil the next GET requests, one for each fault.

        A fault is a status such as 503, "drop" (hang up with no answer), "cut" (hang up half way
        through the body) or "short" (half the body, with a Content-Length to match).
        """
        self._faults.extend(faults)

    def reset(self):
        """Count from zero."""
        with self._lock:
            self.requests, self.bytes_sent = [], 0

    @property
    def gets(self):
        return [request for request in self.requests if request.method == "GET"]

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._thread.join()
        for connection in list(self._server.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()

    def _arrive(self, request):
        with self._lock:
            self.requests.append(request)
            fault = self._faults.popleft() if self._faults and request.method == "GET" else None
        time.sleep(self.latency)
        return (self.before and self.before(request)) or fault

    def _count(self, size):
        with self._lock:
            self.bytes_sent += size


class _Server(http.server.ThreadingHTTPServer):
    daemon_threads = False  # So that closing joins them.
    request_queue_size = 512

    def __init__(self, *args):
        self.connections = set()
        super().__init__(*args)

    def server_bind(self):
        # The base class would look the host's name up.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def process_request(self, request, address):
        self.connections.add(request)
        super().process_request(request, address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            super().handle_error(request, address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        owner = self.server.owner
        path, _, query = self.path.partition("?")
        name = urllib.parse.unquote(path).lstrip("/")
        request = Request(self.command, name, self.path, self.headers["Range"], str(self.headers))
        fault = owner._arrive(request)
        login = f"Basic {base64.b64encode((owner.login or '').encode()).decode()}"
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int):
            self._refuse(fault)
        elif self.command in owner.lacks:
            self._refuse(405)
        elif owner.login and self.headers["Authorization"] != login:
            self._refuse(401)
        elif owner.query and query != owner.query:
            self._refuse(403)
        elif owner.moved_to:
            self._start(302, {"Location": owner.moved_to + path, "Content-Length": 0})
        elif ".." in name.split("/") or not (owner.root / name).is_file():
            self._refuse(404)
        else:
            with open(owner.root / name, "rb") as file:
                self._serve(file, fault)

    do_HEAD = do_GET

    def _refuse(self, status):
        # Real servers repeat the request in their error pages too, credentials and all.
        body = f"Refused: {self.path} {self.headers['Authorization']}".encode()
        self._start(status, {"Content-Length": len(body)})
        if self.command == "GET":
            self.wfile.write(body)

    def _serve(self, file, fault):
        owner, stat = self.server.owner, os.fstat(file.fileno())
        etag = f'{"W/" * owner.weak_etags}"{stat.st_mtime_ns:x}-{stat.st_size:x}"'
        expected = None if "If-Match" in owner.lacks else self.headers["If-Match"]
        if expected and (expected != etag or owner.weak_etags):
            return self._refuse(412)
        headers = {
            "ETag": etag,
            "Last-Modified": email.utils.formatdate(stat.st_mtime, usegmt=True),
        }
        status, start, stop = 200, 0, stat.st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if asked and "Range" not in owner.lacks:
            status, start, stop = 206, int(asked[1]), min(stop, int(asked[2] or stop) + 1)
            if start >= stop:
                return self._refuse(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        length = (stop - start) // 2 if fault in ("cut", "short") else stop - start
        headers["Content-Length"] = length if fault == "short" else stop - start
        chunked = "Content-Length" in owner.lacks
        if chunked:
            headers["Transfer-Encoding"] = "chunked"
        self._start(status, {key: headers[key] for key in headers if key not in owner.lacks})
        if self.command == "HEAD":
            return None
        owner._count(length)  # First, so that the count is right once the client has the bytes.
        self.close_connection |= fault == "cut"
        if length:
            self.wfile.write(b"%x\r\n" % length * chunked)
            self.connection.sendfile(file, start, length)
            self.wfile.write(b"\r\n" * chunked)
        if chunked and fault != "cut":
            self.wfile.write(b"0\r\n\r\n")
        return None

    def _start(self, status, headers):
        self.send_response_only(status)
        for key, value in (
            {"Date": self.date_time_string()} | headers | self.server.owner.headers
        ).items():
            self.send_header(key, str(value))
        self.end_headers()


@contextlib.contextmanager
def reserved_port():
    """A port for another process to listen on, which Linux meanwhile gives to no one else.

    That process must set ``SO_REUSEADDR``, as servers do.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


_MOTO = """\
import logging, os, sys
os.environ["MOTO_S3_DEFAULT_MAX_KEYS"] = "5"  # So that small listings have several pages.
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def moto_server():
    """The URL of an S3 server, in a process that ends with this one."""
    command = [sys.executable, "-c", _MOTO]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


class Bucket:
    """A new bucket on moto's server. Read ``url`` with ``storage_options=options``."""

    def __init__(self, endpoint, name):
        import boto3

        self.name, self.url = name, f"s3://{name}"
        # With all of these given, neither client looks for instance metadata.
        self.options = {
            "endpoint": endpoint,
            "access_key_id": "dummy-key-id",
            "secret_access_key": "dummy-secret-key",
            "region": "us-east-1",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            aws_access_key_id=self.options["access_key_id"],
            aws_secret_access_key=self.options["secret_access_key"],
            region_name=self.options["region"],
        )
        self.client.create_bucket(Bucket=name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, prefix=""):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(prefix + path.relative_to(folder).as_posix(), path.read_bytes())

    def close(self):
        self.client.close()


if __name__ == "__main__":
    with WebServer(sys.argv[1], *map(float, sys.argv[2:])) as web:
        print(web.url, flush=True)
        sys.stdin.read()
