"""A Hugging Face Hub on loopback, with the routes and replies that ``huggingface_hub`` expects.

Files are served by a second server, on another port, as the Hub's are by a CDN.
"""

import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

from tests.storage import servers

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
_PAGE = 3


class HubServer(servers.WebServer):
    """It has the dataset ``owner/name``. ``cdn`` is a ``WebServer``."""

    def __init__(self, cdn):
        super().__init__(cdn.root)
        self._server.RequestHandlerClass = _Handler
        self.cdn, self.token = cdn, None
        self.commits, self.revisions = {}, {}

    def push(self, files, revision="main"):
        """Make a commit that has just these files, and return its hash."""
        commit = hashlib.sha1(repr([len(self.commits), files]).encode()).hexdigest()
        self.commits[commit] = {path: self._stored(data) for path, data in files.items()}
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def _stored(self, data):
        (self.root / (oid := hashlib.sha1(data).hexdigest())).write_bytes(data)
        return {"type": "file", "oid": oid, "size": len(data)}


class _Handler(servers._Handler):
    def do_GET(self):
        hub, address = self.server.owner, urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        request = servers.Request(self.command, address.path, self.path, None, str(self.headers))
        if fault := hub._arrive(request):
            return self._error(fault, "")
        if not (found := _API.fullmatch(address.path) or _RESOLVE.fullmatch(address.path)):
            return self._error(404, "")
        repository, route, revision, path = (unquote(part or "") for part in found.groups())
        if repository != "owner/name":
            return self._error(401, "RepoNotFound")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._error(401, "GatedRepo")
        if not (commit := hub.revisions.get(revision or "main")):
            return self._error(404, "RevisionNotFound")
        files = hub.commits[commit]
        folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        known = files | {name: {"type": "directory", "oid": "0"} for name in folders}
        if route in ("", "revision"):
            return self._json({"id": repository, "sha": commit})
        if route == "paths-info":
            return self._json([known[p] | {"path": p} for p in form["paths"] if p in known])
        if path not in (files if route == "resolve" else {"", *folders}):
            return self._error(404, "EntryNotFound")
        if route == "resolve":
            place = f"{hub.cdn.url}/{files[path]['oid']}"
            return self._start(302, {"Location": place, "Content-Length": 0})
        query, prefix = parse_qs(address.query), path and f"{path}/"
        deep, start = query["recursive"][0].lower() == "true", int(query.get("cursor", [0])[0])
        below = sorted(name for name in known if name.startswith(prefix))
        below = [name for name in below if deep or "/" not in name[len(prefix) :]]
        later = f"{hub.url}{address.path}?recursive={deep}&cursor={start + _PAGE}"
        link = {"Link": f'<{later}>; rel="next"'} if below[start + _PAGE :] else {}
        return self._json([known[name] | {"path": name} for name in below[start:][:_PAGE]], link)

    do_POST = do_GET

    def _json(self, value, headers=None):
        body = json.dumps(value).encode()
        self._start(200, {"Content-Length": len(body), **(headers or {})})
        self.wfile.write(body)

    def _error(self, status, code):
        self._start(status, {"Content-Length": 0, "X-Error-Code": code})
