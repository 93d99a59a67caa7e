"""A sampler's saved state: a flat dict of plain builtins, with a version and a checksum.

Every later release must go on reading each version that was ever written.
"""

from __future__ import annotations

import copy
import json
import zlib
from collections.abc import Mapping
from typing import Any

from aloader.datasets.protocol import Fingerprint
from aloader.errors import StateError

VERSION = 2
"""Version 2 added the data's fingerprint, and where a mix stands."""
FOREIGN = "sampler"
"""The one key whose value is the user's own. It may be anything, so the checksum leaves it out."""


def seal(kind: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    state = {"version": VERSION, "kind": kind, **fields}
    return {**state, "checksum": _checksum(state)}


def unseal(state: Any, kind: str) -> Mapping[str, Any]:
    """The state, once it has proved to be whole, readable and of this kind."""
    if not isinstance(state, Mapping):
        raise StateError(f"a state is a dict from state_dict(), not a {type(state).__name__}")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise StateError(
            f"the state has format version {version}, and this release of aloader reads up to "
            f"version {VERSION}. Upgrade aloader."
        )
    if missing := [key for key in ("version", "kind", "checksum") if key not in state]:
        raise StateError(
            f"this is not a loader's state, or it is damaged: it has no {missing[0]!r}"
        )
    try:
        whole = type(state["checksum"]) is int and state["checksum"] == _checksum(state)
    except (TypeError, ValueError):
        whole = False
    if not whole:
        raise StateError("the state is damaged or was edited: its checksum doesn't match")
    if state["kind"] != kind:
        raise StateError(f"the state was saved from {state['kind']!r} order, but this is {kind!r}")
    return state


def require_same(state: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    for key, value in expected.items():
        if state.get(key) != value:
            raise StateError(
                f"the state was saved with {key}={state.get(key)!r}, but here {key}={value!r}"
            )


def require_same_data(state: Mapping[str, Any], here: Fingerprint | None) -> None:
    """Within an epoch, since a position means nothing in other data."""
    if here is not None and not here.matches(Fingerprint(*state["data"])):
        raise StateError(
            "the state was saved within an epoch over other data: other files, the same ones in "
            "another order, another selection, or a mix with other weights. Finish the epoch on "
            "the same data, or load a state from between epochs."
        )


def own_states(holders: Mapping[str, Any]) -> dict[str, Any] | None:
    """Copies of the states of those of the user's objects that can save and load one, if any."""
    own = {
        name: copy.deepcopy(holder.state_dict())
        for name, holder in holders.items()
        if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
    }
    return own or None


def _checksum(state: Mapping[str, Any]) -> int:
    covered = {key: value for key, value in state.items() if key not in ("checksum", FOREIGN)}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())
