"""Decoding a tar's members, other than pictures, by their extensions. It never unpickles."""

from __future__ import annotations

import functools
import io
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from aloader.datasets.formats import limits
from aloader.datasets.formats.arrays import npy
from aloader.datasets.formats.json_values import parse_json
from aloader.datasets.formats.text.lines import decode_text
from aloader.errors import DataError
from aloader.media.images import EXTENSIONS
from aloader.storage import names
from aloader.storage.compression import decompress

_PARSED = frozenset({".cls", ".txt", ".json", ".npy", ".npz"})


@functools.lru_cache(1024)
def _kind(field: str) -> tuple[str, str | None]:
    return names.kind(f"_.{field}")


def is_picture(field: str) -> bool:
    return _kind(field)[0] in EXTENSIONS


def is_packed(field: str) -> bool:
    return _kind(field)[1] is not None


def parsed(data: bytes, field: str, encoding: str | None) -> Any:
    """Pictures are only decompressed, and unknown types not even that. Raises ``ValueError``."""
    suffix, compression = _kind(field)
    if compression and (suffix in _PARSED or suffix in EXTENSIONS):
        data = _decompressed(data, compression)
    if suffix == ".cls":
        return int(data) if data.isdigit() else int(decode_text(data, encoding))
    if suffix == ".txt":
        return decode_text(data, encoding)
    if suffix == ".json":
        return parse_json(data)
    if suffix == ".npz":
        return _arrays(data)
    return _array(data) if suffix == ".npy" else data


def _decompressed(data: bytes, compression: str) -> bytes:
    pieces, size = [], 0
    try:
        for piece in decompress(io.BytesIO(data), compression, "the member", 1 << 62):
            _check_unpacked([size := size + len(piece)])
            pieces.append(piece)
    except DataError as error:
        raise ValueError(str(error).removeprefix("'the member', ")) from None
    return b"".join(pieces)


def _check_unpacked(sizes: Iterable[int]) -> None:
    if sum(sizes) > limits.MAX_RECORD_BYTES:
        raise ValueError(f"it is over {limits.MAX_RECORD_BYTES:,} bytes when decompressed")


def _array(data: bytes) -> np.ndarray:
    header, start = npy.read_header(io.BytesIO(data).read)
    layout = npy.layout_of(header)
    npy.check_size(layout, len(data) - start)
    return layout.view(data, start).copy()


def _arrays(data: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_unpacked(info.file_size for info in archive.infolist())
            for info in archive.infolist():
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it is compressed in a way that NumPy doesn't write")
                with archive.open(info) as member:  # With a size, no more is ever decompressed.
                    arrays[info.filename.removesuffix(".npy")] = _array(member.read(info.file_size))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is damaged, or no .npz file ({error})") from None
    return arrays
