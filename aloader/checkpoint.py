"""States in files: JSON, replaced atomically and flushed to disk. The file is a stored format.

It is ``{"version": 1, "checksum": ..., "state": ...}``. A value that JSON would change, such as a
tuple in the state of a user's sampler, is written as an object with one key that starts with "$".
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import errno
import json
import math
import os
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import aiofiles.os
import numpy as np

from aloader._util.threads import holding
from aloader.errors import StateError, require, summary

_VERSION = 1
# Windows won't replace a file while a reader or a virus scanner has it open. Seconds between tries:
_PAUSES = tuple(0.01 * 2**n for n in range(9)) if sys.platform == "win32" else ()
_latest_saves: dict[tuple[int, str], Future[None]] = {}
_lock = threading.RLock()


async def save_state(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write ``state`` to ``path``, which holds either the old state or the new one at all times.

    Cancelling this doesn't interrupt the write: the cancellation is raised once it has finished.
    Saves to one path land in the order in which they began.

    Args:
        state: A loader's state, or a dict of your own around it. It may hold what JSON does, and
            tuples, bytes, keys that aren't strings, and NumPy arrays and CPU tensors of numbers
            that NumPy can hold. Anything else is a ``StateError`` that names the field.
        path: The file to write. It is JSON, with a checksum.
    """
    text = _as_text(state)
    written = holding(_lock, _begin_save, os.fsdecode(path), text)
    try:
        await asyncio.wrap_future(written)
    except asyncio.CancelledError as cancelled:
        while not written.done():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                await asyncio.wrap_future(written)
        raise cancelled from written.exception()


def write_state(state: Mapping[str, Any], path: str) -> None:
    """``save_state``, for a framework's hook that can't await."""
    _replace(path, _as_text(state))


def _as_text(state: Mapping[str, Any]) -> str:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not a {type(state).__name__}")
    try:
        encoded = _encode(dict(state), "state")
    except RecursionError:
        raise StateError("the state can't be saved, because it contains itself") from None
    text = json.dumps({"version": _VERSION, "checksum": _checksum(encoded), "state": encoded})
    return f"{text}\n"


def _begin_save(path: str, text: str) -> Future[None]:
    """On a thread, which nothing can cancel, after the saves already begun for the same file."""
    key = os.getpid(), os.path.abspath(path)  # A forked child has none of its parent's threads.
    earlier, written = _latest_saves.get(key), Future[None]()
    written.set_running_or_notify_cancel()

    def write() -> None:
        if earlier is not None:
            earlier.exception()
        try:
            _replace(path, text)
            written.set_result(None)
        except BaseException as error:
            written.set_exception(error)
        with _lock:
            if _latest_saves.get(key) is written:
                del _latest_saves[key]

    threading.Thread(target=write).start()
    _latest_saves[key] = written
    return written


async def load_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What ``save_state`` wrote.

    Args:
        path: The file. A damaged one is a ``StateError``, and a missing one a
            ``FileNotFoundError``.
    """
    state: dict[str, Any] = await aiofiles.os.wrap(read_state)(os.fsdecode(path))
    return state


def _replace(path: str, text: str) -> None:
    target = os.path.realpath(path)  # A link stays a link.
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".aloader-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # No old file, or a file system without modes.
                shutil.copymode(target, temporary)
            file.write(text.encode("ascii"))
            file.flush()
            _flush(file.fileno())
        _rename(temporary, target)
        _flush_folder(folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, that leaves the data in the drive's own cache.
        import fcntl

        with contextlib.suppress(OSError):  # Not every file system has this.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _rename(temporary: str, target: str) -> None:
    for pause in _PAUSES if os.path.isfile(target) else ():
        with contextlib.suppress(PermissionError):
            return os.replace(temporary, target)
        time.sleep(pause)
    os.replace(temporary, target)


def _flush_folder(folder: str) -> None:
    """Until this, a power cut could undo the renaming."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows can't open a folder.
        return
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts can't flush one.
            raise
    finally:
        os.close(descriptor)


def read_state(path: str) -> Any:
    with open(path, "rb") as file:
        data = file.read()
    try:
        saved = json.loads(data)
        if type(saved["version"]) is int and saved["version"] > _VERSION:
            raise StateError(
                f"{path!r} has format version {saved['version']}, and this release of aloader "
                f"reads up to version {_VERSION}. Upgrade aloader."
            )
        if saved["version"] != _VERSION or saved["checksum"] != _checksum(saved["state"]):
            raise StateError(f"{path!r} is damaged or was edited: its checksum doesn't match")
        return _decode(saved["state"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise StateError(
            f"{path!r} is damaged, or was not written by save_state ({summary(error)})"
        ) from None


def _checksum(encoded: Any) -> int:
    return zlib.crc32(json.dumps(encoded, sort_keys=True).encode())


def _encode(value: Any, where: str) -> Any:
    kind = type(value)  # Exactly, since a subclass wouldn't come back as itself.
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind in (list, tuple):
        items = [_encode(item, f"{where}[{number}]") for number, item in enumerate(value)]
        return items if kind is list else {"$tuple": items}
    if kind is dict:
        pairs = [
            (_encode(key, f"a key of {where}"), _encode(item, f"{where}[{key!r}]"))
            for key, item in value.items()
        ]
        plain = all(type(key) is str and not key.startswith("$") for key in value)
        return dict(pairs) if plain else {"$dict": pairs}
    tag, array = "$scalar" if isinstance(value, np.generic) else "$array", value
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        with contextlib.suppress(TypeError, RuntimeError):  # On a device, bfloat16, or in a graph.
            tag, array = "$tensor", value.numpy()
    if (type(array) is np.ndarray or tag == "$scalar") and array.dtype.kind in "biufc":
        return {tag: [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}
    what = kind.__name__
    if hasattr(value, "requires_grad"):
        what += f" ({value.dtype}, on {value.device}, requires_grad={value.requires_grad})"
    raise StateError(
        f"{where} is a {what} that save_state can't bring back unchanged. Convert it to "
        "plain builtins, or save the state with pickle or torch.save."
    )


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") for key in value):
        return {key: _decode(item) for key, item in value.items()}
    [(tag, content)] = value.items()
    if tag in ("$array", "$scalar", "$tensor"):
        dtype, shape, data = content
        array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
        if tag == "$tensor":
            return require("torch", "torch", "A state that holds a tensor").from_numpy(array)
        return array if tag == "$array" else array[()]
    builders: dict[str, Any] = {
        "$float": float,
        "$bytes": base64.b64decode,
        "$tuple": tuple,
        "$dict": dict,
    }
    return builders[tag](_decode(content))
