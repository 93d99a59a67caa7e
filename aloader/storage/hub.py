"""Single requests to the Hugging Face Hub, in the form of those to a bucket.

``huggingface_hub`` finds the endpoint and the token, and lists. Bytes come as from any web server,
so they get the same ranges, retries and cache, and the token doesn't follow a redirect elsewhere.
Every request names one commit, so a push during a run changes nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import unquote

from aloader.errors import require
from aloader.storage import transport
from aloader.storage.transport import ErrorKind, Meta, RequestError, StoreOptions
from aloader.storage.urls import HUB_PATH, Url, locate

_ACCESS = (
    ". Check the name. A private or gated dataset needs the token of an account that has access: "
    "run `hf auth login`, or set HF_TOKEN"
)


def commit_of(url: Url, options: StoreOptions) -> str:
    place = _place(url)
    revision = place["revision"] and unquote(place["revision"])
    with _api(url, options) as api:
        info = api.dataset_info(place["repository"], revision=revision, timeout=transport.STALL)
    return str(info.sha)


def perform(action: str, url: Url, options: StoreOptions, *args: Any) -> Generator[Any, None, None]:
    """A "list", "head" or "get". A file's tag is the hash that Git knows it by."""
    place, where = _place(url), {"repo_type": "dataset", "revision": url.commit}
    repository, path = place["repository"], place["path"] or ""
    if action == "get":
        yield from _get(url, options, where, *args)
        return
    with _api(url, options) as api:
        if action == "head":
            found = api.get_paths_info(repository, [path], **where) if path else []
        else:
            found = [*api.list_repo_tree(repository, path or None, recursive=args[0], **where)]
    metas = {each.path: Meta(each.size, each.blob_id) for each in found if hasattr(each, "size")}
    if action == "head":
        if path not in metas:
            raise transport.refusal(404)
        yield metas[path]
    else:
        listed = metas if args[0] else [each.path for each in found]
        yield from ((f"{url.revision}/{name}", metas.get(name)) for name in listed)


def _get(
    url: Url, options: StoreOptions, where: dict[str, str], span: tuple[int, int] | None, tag: str
) -> Iterator[Any]:
    from aloader.storage import web

    hub, place, values = _library(), _place(url), options.values
    address = hub.hf_hub_url(place["repository"], place["path"], **where)
    with _api(url, options):
        headers = hub.utils.build_hf_headers(token=values.get("token"), library_name="aloader")
    headers |= options.client.get("default_headers") or {}
    client = {**options.client, "default_headers": headers}
    own = options._replace(values={"client_options": client})
    if not isinstance(target := locate(address), Url) or not target.web:
        raise RequestError(ErrorKind.FINAL, "HF_ENDPOINT must be a web URL")
    with contextlib.closing(web.perform("get", target, own, span)) as replies:
        yield next(replies)._replace(tag=tag)  # The servers that hold the bytes have other tags.
        yield from replies


def _place(url: Url) -> Any:
    return HUB_PATH.fullmatch(url.path.rstrip("/"))


def _library() -> Any:
    return require("huggingface_hub", "huggingface_hub", "Reading hf:// URLs")


@contextlib.contextmanager
def _api(url: Url, options: StoreOptions) -> Iterator[Any]:
    """The library's client, with its errors in our words."""
    hub, values = _library(), options.values
    for name in sorted(values.keys() - {"token", "client_options"}):
        raise RequestError(ErrorKind.FINAL, f"an hf:// URL takes no option {name!r}")
    if hub.constants.HF_HUB_OFFLINE:
        raise RequestError(ErrorKind.FINAL, "HF_HUB_OFFLINE is set")
    try:
        yield hub.HfApi(token=values.get("token"), library_name="aloader")
        return
    except hub.errors.HfHubHTTPError as error:
        status = error.response.status_code
        failure = transport.refusal(status)
        if isinstance(error, hub.errors.RevisionNotFoundError):
            failure = RequestError(failure.kind, "the dataset has no such revision", status)
        elif status in (401, 403) or isinstance(error, hub.errors.RepositoryNotFoundError):
            failure = RequestError(failure.kind, failure.text + _ACCESS, status)
    except Exception as error:  # Which HTTP client raises them depends on the library's version.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "ConnectError" in kinds:
            failure = RequestError(ErrorKind.REFUSED, transport.redacted(error, url, options))
        elif "LocalProtocolError" in kinds:
            failure = RequestError(*transport.BAD_HEADER)
        else:
            kind = ErrorKind.TRANSIENT if "TransportError" in kinds else ErrorKind.FINAL
            failure = RequestError(kind, transport.redacted(error, url, options))
    raise failure
