"""A URL, split so that its credentials can be kept out of everything but the request."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+)://")
_WEB = re.compile(
    r"(?:(?P<login>[^/?#]*)@)?(?P<host>(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::\d{1,5})?)"
    r"(?:/(?P<path>[^?#]*))?(?:\?(?P<query>[^#]*))?(?:#.*)?"
)
_SIGNATURES = (
    (
        "X-Amz-Signature",
        "X-Amz-Credential",
        "X-Amz-(Algorithm|Date|Expires|SignedHeaders|Security-Token)",
    ),
    ("X-Goog-Signature", "X-Goog-Credential", "X-Goog-(Algorithm|Date|Expires|SignedHeaders)"),
    ("Signature", "AWSAccessKeyId", "Expires|x-amz-security-token"),
    ("Signature", "GoogleAccessId", "Expires"),
    ("Signature", "Key-Pair-Id", "Expires|Policy"),
    ("sig", "sv", "s[eiprst]|sip|spr|srt|sk[stev]|skoid|sktid"),
)
"""How S3, Google, CloudFront and Azure sign: two names that mark each way, and its others."""
HUB_PATH = re.compile(
    r"(?P<top>(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?"
)
"""What follows ``hf://datasets/``."""
_UNESCAPED = "/%!$&'()*+,;=:@[]|^"


@dataclasses.dataclass(frozen=True)
class Url:
    scheme: str
    host: str
    """The host and port, or the bucket."""
    path: str
    """Without the first slash. Percent-encoded for the web, and the key itself in a bucket."""
    login: str = dataclasses.field(default="", repr=False)
    query: str = dataclasses.field(default="", repr=False)
    commit: str = ""
    """On the Hugging Face Hub, what the revision stood for when the source was opened."""

    @property
    def name(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}"

    @property
    def web(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def revision(self) -> str:
        """For the Hub: ``owner/name``, with ``@revision`` if that is given."""
        found = HUB_PATH.fullmatch(self.path)
        return found["top"] if found else ""

    @property
    def is_folder(self) -> bool:
        return not self.path or self.path.endswith("/")

    @property
    def selectors(self) -> list[Any]:
        """The user name and the query's parameters, less those of a signature that is known."""
        parts = self.query.split("&")
        names = [part.partition("=")[0] for part in parts]
        for first, second, others in _SIGNATURES:
            if first in names and second in names:
                signs = re.compile(f"({first}|{second}|{others})=").match
                parts = [part for part in parts if not signs(part)]
        user = self.login and self.login.partition(":")[0] + "@"
        return [part for part in (user, *parts) if part]

    def at(self, path: str) -> Url:
        return Url(self.scheme, self.host, path, self.login, self.query, self.commit)

    def beside(self, name: str) -> Url:
        folder, slash, _ = self.path.rpartition("/")
        return self.at(folder + slash + (quote(name) if self.web else name))


def text_of(source: Any, argument: str) -> str:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{argument} must be a path or a URL, not {type(source).__name__}")
    text = os.fsdecode(source)
    if re.match(r"(https?|s3|gs|az|hf):[/\\](?![/\\])", text):
        raise ValueError(f"{argument} has one slash after its scheme. Give a URL as a str")
    return text


def locate(text: str) -> Url | str:
    """A URL, or an absolute path. Errors don't repeat the text, which may hold credentials."""
    if not (start := _SCHEME.match(text)):
        if "://" in text and not os.path.lexists(text):  # Such as WebDataset's "pipe:curl ...".
            raise ValueError("a URL must start with its scheme, with no command or prefix")
        return _absolute(os.path.expanduser(text))
    scheme, rest = start[1].lower(), text[start.end() :].rstrip("\r\n")
    if scheme == "file":
        return _absolute(_local(rest))
    if scheme in ("http", "https"):
        if not (web := _WEB.fullmatch(rest.strip())):
            raise ValueError(
                f"this {scheme}:// URL has no valid host and port. In a user name or password, "
                "percent-encode any of / ? #"
            )
        login, host, path, query = (part or "" for part in web.groups())
        return Url(scheme, host.lower(), quote(path, _UNESCAPED), login, query)
    if scheme == "hf":
        kind, _, path = rest.partition("/")
        if kind != "datasets" or not HUB_PATH.fullmatch(path) or re.search(r"\?[\w-]+=", path):
            raise ValueError(
                "expected hf://datasets/owner/name, which @revision and a path may follow. "
                "A token goes in HF_TOKEN or storage_options"
            )
        return Url(scheme, kind, path)
    if scheme not in ("s3", "gs", "az"):
        raise ValueError(
            f"{scheme}:// isn't supported. "
            "Use http://, https://, s3://, gs://, az://, hf:// or a path"
        )
    bucket, _, key = rest.partition("/")
    if not re.fullmatch(r"[\w.$-]+", bucket) or re.search(r"\?[\w-]+=", key):
        raise ValueError(
            f"expected {scheme}://bucket/key, with no login or query. "
            "Credentials go in storage_options"
        )
    return Url(scheme, bucket, key)


def _absolute(path: str) -> str:
    """An absolute path with no "..", so ranks in different folders agree on a file's name."""
    if up := re.match(r"(?s)(.*/)?\.\.(?=/|$)", path):  # "link/.." isn't the link's own folder.
        path = os.path.join(os.path.realpath(up[0]), path[up.end() :].lstrip("/"))
    return path and os.path.abspath(path)  # "" isn't the working directory.


def _local(rest: str) -> str:
    host, slash, path = rest.partition("/")
    if host.lower() not in ("", "localhost"):
        raise ValueError("a file:// URL must have an absolute path, as in file:///data/train")
    path = unquote(path, errors="surrogateescape")
    return path if os.path.splitdrive(path)[0] else slash + path
