"""Credentials that obstore can't get alone: from an AWS profile, or a provider in any process."""

from __future__ import annotations

import asyncio
import atexit
import importlib.util
import inspect
import io
import pickle
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, timedelta
from typing import Any

import cloudpickle

from aloader._util.threads import ThreadPool
from aloader.errors import require, summary
from aloader.storage.thread_pools import PerProcess
from aloader.storage.transport import is_set

# boto3 renews credentials that have under ten minutes left, so those that it gives last this long.
_SURE_TO_LAST = timedelta(minutes=9)
_LOCKS: Mapping[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock)}


def from_profile(given: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """The S3 options that a profile adds to those that are given, in AWS's order of precedence."""
    known = {**environment, **given}
    name = known.get("profile") or known.get("default_profile")
    signed = given.keys() & {"access_key_id", "credential_provider"}
    unsigned = is_set(known.get("skip_signature"))
    if not name or ("profile" not in given and (signed or unsigned)):
        return {}
    # Keys in the environment outrank AWS_PROFILE's, and need no boto3.
    outranked = "access_key_id" in environment and "profile" not in given
    if outranked and not importlib.util.find_spec("boto3"):
        return {}
    require("boto3", "boto3", "An AWS profile")
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session, found = Session(profile=given.get("profile")), dict[str, Any]()
    profile = session.get_scoped_config()
    if not (signed or unsigned or outranked):
        found["credential_provider"] = Boto3CredentialProvider(session, ttl=_SURE_TO_LAST)
    if "region" in profile and not known.keys() & {"region", "default_region"}:
        found["region"] = profile["region"]
    if not (
        known.keys() & {"endpoint", "endpoint_url", "endpoint_url_s3"}
        or session.get_config_variable("ignore_configured_endpoint_urls")
    ) and (endpoint := ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()):
        found["endpoint"] = endpoint
    return found


class Provider:
    """The user's ``credential_provider``, as a plain function that pickles."""

    def __init__(self, provide: Callable[[], Any] | bytes) -> None:
        self._given = provide

    def __call__(self) -> Any:
        found = self._function()()
        if inspect.isawaitable(found):  # obstore awaits only in its async calls.
            found = _awaiting().submit(_complete, found).result()
        # obstore takes no other zone, though its own provider for STS gives one.
        if isinstance(found, Mapping) and getattr(found.get("expires_at"), "tzinfo", None):
            return {**found, "expires_at": found["expires_at"].astimezone(UTC)}
        return found

    def __getattr__(self, name: str) -> Any:
        """obstore reads a provider's attributes, such as the ``config`` that has its region."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._given, bytes):
            return Provider, (self._given,)
        try:
            _FreshPickler(out := io.BytesIO()).dump(self._given)
        except Exception as error:
            raise TypeError(
                f"credential_provider can't be sent to another process ({summary(error)}). "
                "Give a function that makes its session or client when it is called"
            ) from None
        return Provider, (out.getvalue(),)

    def _function(self) -> Any:
        # Loaded late: a forked child's proxy gets a copy with each request, and uses the first.
        if isinstance(given := self._given, bytes):
            self._given = pickle.loads(given)
        return self._given


class _FreshPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives the copy of a session new locks and connections, so it can renew its credentials."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if (aws := sys.modules.get("botocore.httpsession")) and type(value) is aws.URLLib3Session:
            pools = "_manager", "_proxy_managers"
            return _aws_client, ({k: v for k, v in vars(value).items() if k not in pools},)
        return super().reducer_override(value)


def _aws_client(settings: dict[str, Any]) -> Any:
    from botocore.httpsession import URLLib3Session

    names = "timeout", "max_pool_connections", "socket_options"
    files = settings["_cert_file"], settings["_key_file"]
    client = URLLib3Session(client_cert=files, **{name: settings[f"_{name}"] for name in names})
    vars(client).update(settings)
    return client


# One loop for every call, since a provider may keep a session that belongs to its loop.
_awaiting = PerProcess(lambda: ThreadPool(1, "aloader-credentials", elastic=True))


@PerProcess
def _loop() -> asyncio.AbstractEventLoop:
    atexit.register(lambda: _loop().is_running() or _loop().close())
    return asyncio.new_event_loop()


def _complete(awaitable: Awaitable[Any]) -> Any:
    return _loop().run_until_complete(awaitable)
