"""The fingerprint of a list of files. It is a stored format, and makes no request."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Sequence
from typing import Any

from aloader.datasets.protocol import Fingerprint, checksum, relative_names
from aloader.errors import DataError
from aloader.storage import File

_PROBED_FILES = 32
_PROBES = 8
_PROBE_BYTES = 512


def files_fingerprint(files: Sequence[File], sizes: Any) -> Fingerprint:
    """Plain local files may be renamed, since some of their bytes are compared instead."""
    listed = relative_names([file.name for file in files])
    names = checksum(listed)
    content = None
    if not any(file.remote or file.compression for file in files):
        probed = files[:: -(-len(files) // _PROBED_FILES)]
        # A file that has gone must not keep a state from being saved.
        with contextlib.suppress(DataError):
            content = checksum([*map(_probe, probed), len(probed) < len(files) and names])
    return Fingerprint(checksum(sizes), names, checksum(sorted(listed)), content)


def _probe(file: File) -> int:
    length = min(_PROBE_BYTES, file.size)
    offsets = [(file.size - length) * number // (_PROBES - 1) for number in range(_PROBES)]
    return zlib.crc32(b"".join(file.read_many(offsets, [length] * _PROBES))) if length else 0
