"""Counting an MP3 file's frames from their headers.

The count is stated only in an optional first frame, the Xing header. Without one, libsndfile
guesses from the first frame's size, and stops at its guess. Such a file is given a Xing header.
"""

from __future__ import annotations

import functools
import struct

from aloader.media.file_parts import Read

SLACK = 1152 + 529
"""Some encoders count the Xing header as a frame, or leave no room for the decoder's delay."""

_MPEG_1 = 3
_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KILOBITS_1 = 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320
_KILOBITS_2 = 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160
_HAS_FRAMES, _HAS_BYTES = 1, 2
_LONGEST_ID3V1 = 355


def is_frame(start: bytes) -> bool:
    return len(start) >= 4 and start[0] == 0xFF and _frame_size(start[:3]) > 0


def stream(read: Read, start: int, size: int, thorough: bool) -> tuple[int, int, bytes]:
    """Where its frames start and stop, and a header to put before them. Raises ``ValueError``."""
    first = read(start, 64).ljust(64, b"\0")
    name, flags, stated, stated_bytes = struct.unpack_from(">4s3I", first, _xing_offset(first))
    has_xing = name in (b"Xing", b"Info")
    stated *= has_xing and flags & _HAS_FRAMES
    stated_bytes *= bool(stated and flags & _HAS_BYTES)
    if stated and not thorough and stated_bytes <= size:
        return start, size, b""
    after = start + has_xing * _frame_size(first[:3])
    count, length = _count(read(after, size - after), first, after)
    if not stated:
        return after, after + length, _xing_header(first, count)
    if count < stated - (stated_bytes <= after + length - start):
        raise ValueError(f"it is cut short: it has {count:,} of its {stated:,} frames")
    if count > stated + 1:
        raise ValueError(
            f"it has {count:,} frames but states {stated:,}, as when files are joined. "
            "Encode it again"
        )
    return start, after + length, b""


def _count(data: bytes, first: bytes, offset: int) -> tuple[int, int]:
    """The number of frames and their bytes. Only tags may follow them."""
    sizes, at, count = _sizes_like(first[1], first[2] & 0x0C), 0, 0
    while size := sizes.get(data[at : at + 3]):
        at, count = at + size, count + 1
    rest = data[at:].lstrip(b"\0")
    if at > len(data) or rest in (b"\xff", first[:2]):
        raise ValueError("it is cut short within a frame")
    is_tag = rest.startswith((b"APETAGEX", b"LYRICSBEGIN"))
    if rest and not is_tag and not (rest.startswith(b"TAG") and len(rest) <= _LONGEST_ID3V1):
        raise ValueError(f"it is damaged at byte {offset + at:,}, or another file is joined there")
    return count, at


@functools.cache
def _sizes_like(kind: int, rate: int) -> dict[bytes, int]:
    """By its first three bytes, the size of each frame that has this version and rate."""
    starts = [
        bytes([0xFF, kind & 0xFE | no_checksum, third])
        for no_checksum in (0, 1)
        for third in range(256)
        if third & 0x0C == rate
    ]
    return {start: _frame_size(start) for start in starts}


def _frame_size(start: bytes) -> int:
    """0 unless these bytes start a frame of layer III."""
    _, kind, third = start
    version, bitrate, rate = kind >> 3 & 3, third >> 4, third >> 2 & 3
    if kind & 0xE6 != 0xE2 or version not in _RATES or bitrate in (0, 15) or rate == 3:
        return 0
    kilobits, samples = (_KILOBITS_1, 1152) if version == _MPEG_1 else (_KILOBITS_2, 576)
    return samples * 125 * kilobits[bitrate - 1] // _RATES[version][rate] + (third >> 1 & 1)


def _xing_offset(frame: bytes) -> int:
    is_mono = frame[3] >> 6 == 3
    return ((36, 21) if frame[1] >> 3 & 3 == _MPEG_1 else (21, 13))[is_mono]


def _xing_header(like: bytes, count: int) -> bytes:
    start = bytes([0xFF, like[1] | 1, 0x90 | like[2] & 0x0C, like[3]])
    filled = start.ljust(_xing_offset(like), b"\0") + b"Xing" + struct.pack(">2I", 1, count)
    return filled.ljust(_frame_size(start[:3]), b"\0")
