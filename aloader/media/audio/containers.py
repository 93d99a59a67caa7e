"""Telling an audio file's format by its content, and whether all of it is there.

libsndfile plays what it can: it gives a cut WAV or Ogg file as a shorter one, and only the first
part of joined files. So those are found here. Every fault is a ``ValueError``.
"""

from __future__ import annotations

import re
import struct
import zlib
from typing import NamedTuple

from aloader.media.audio import mp3
from aloader.media.file_parts import Read

EXTENSIONS = frozenset({".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus"})
FORMAT_NAMES = "WAV, FLAC, MP3, Ogg"

_WAVS = b"RIFF", b"RIFX", b"RF64"
# A program that writes WAV to a pipe can't know the size, and states about 2 or 4 GiB.
_UNKNOWN_SIZES = range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 1 << 32)
_MOST_CHUNKS = 1000
_FLAC_READ_AHEAD = 1 << 15  # Four times libFLAC's buffer.
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OGG_PAGE = struct.Struct("<4sxB16xIB")
_FIRST_PAGE, _LAST_PAGE = 2, 4
# What only the start of a file has. Each is too long to be among its samples by chance.
_STARTS = b"fLaC\0\0\0\x22", b"fLaC\x80\0\0\x22", b"WAVEfmt ", b"OggS\0\2\0\0", b"NIST_1A\n"
_JOINED = "another file is joined to it. Split them, or join their samples and encode those"


class Playable(NamedTuple):
    """What libsndfile is given: ``header``, and then a range of the file."""

    start: int
    stop: int
    header: bytes = b""
    slack: int = 0
    """By how many samples a whole file may fall short of the length that it states."""


def looks_like_audio(start: bytes) -> bool:
    if start.startswith(_WAVS):
        return start[8:12] == b"WAVE"
    return start.startswith((b"fLaC", b"OggS", b"ID3", b"NIST_1A")) or mp3.is_frame(start)


def playable(read: Read, size: int, thorough: bool) -> Playable:
    """Unless ``thorough``, it reads no more than the file's length depends on."""
    start = _after_tags(read, size)
    head = read(start, 32)
    if not looks_like_audio(head):
        # The first bytes give away a saved error page, a Git LFS pointer or an M4A file.
        raise ValueError(f"it is damaged, or is none of {FORMAT_NAMES}. It starts with {head!r}")
    if head.startswith(_WAVS):
        _check_wav(read, start, size, thorough)
    elif head.startswith(b"NIST"):
        _check_sphere(read(start, 1024), size - start)
        if thorough:
            _check_alone(read(start + 1, size))
    elif head.startswith(b"OggS") and thorough:
        return Playable(start, start + _ogg_size(read(start, size - start)))
    elif mp3.is_frame(head):
        return Playable(*mp3.stream(read, start, size, thorough), slack=mp3.SLACK)
    return Playable(start, size)


def _after_tags(read: Read, size: int) -> int:
    """Taggers put ID3 before any format, and some leave zeros after it."""
    start = 0
    while len(tag := read(start, 10)) == 10 and tag.startswith(b"ID3"):
        start += _tag_size(tag)
        start += len(after := read(start, 4096)) - len(after.lstrip(b"\0"))
    if start >= size:
        raise ValueError("it is cut short within its tags" if size else "the file is empty")
    return start


def _tag_size(tag: bytes) -> int:
    length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(tag[9:5:-1]))
    return 10 + length + 10 * bool(tag[5] & 0x10)


def _check_wav(read: Read, start: int, size: int, thorough: bool) -> None:
    order, at, long_size = ">" if read(start, 4) == b"RIFX" else "<", start + 12, None
    for _ in range(_MOST_CHUNKS):
        if at + 8 > size:
            break
        name, length = struct.unpack(f"{order}4sI", read(at, 8))
        if name == b"ds64":
            long_size = int.from_bytes(read(at + 16, 8), "little")
        elif name == b"data":
            if long_size is not None or not any(length in sizes for sizes in _UNKNOWN_SIZES):
                length = length if long_size is None else long_size
                _check_has(size - at - 8, length)
                _check_wav_end(read, at + 8 + length, size, order)
            elif thorough:
                _check_alone(read(at, size))
            return
        at += 8 + length + length % 2
    raise ValueError("it is cut short or damaged within its header")


def _check_wav_end(read: Read, at: int, size: int, order: str) -> None:
    """Only chunks, tags and zeros may follow the samples. Writers differ on the padding byte."""
    for _ in range(_MOST_CHUNKS):
        at += len(after := read(at, 4096)) - len(after.lstrip(b"\0"))
        if len(head := read(at, 32)) < 8:
            return
        name, length = struct.unpack_from(f"{order}4sI", head)
        if head.startswith(b"ID3") and head[3] < 5:
            at += _tag_size(head)
        elif head.startswith(b"TAG") and head[3:4] != b"+" and size - at >= 128:
            at += 128
        elif head.startswith((b"APETAGEX", b"LYRICSBEGIN", b"TAG")):
            return _check_alone(read(at, size))
        elif looks_like_audio(head) and not name.startswith(b"ID3"):
            raise ValueError(_JOINED)
        elif re.fullmatch(rb"[\w ]{4}", name) and at + 8 + length <= size + 8:
            at += 8 + length
        elif name == b"LIST":  # Only its tags are cut short.
            return
        elif head[0]:
            raise ValueError(
                f"{size - at:,} bytes follow the samples that it states, as when files are joined "
                "or a recording was never finished. Encode it again"
            )


def check_flac_end(read: Read, start: int, size: int, taken: int) -> None:
    """Only the decoder knows where the frames end: a little before the bytes that it has ``taken``.

    The blocks before the frames are passed over. They may hold the header of the original file.
    """
    at = start + 4
    while len(block := read(at, 4)) == 4:
        at += 4 + int.from_bytes(block[1:])
        if block[0] & 0x80:
            break
    _check_alone(read(max(at, start + taken - _FLAC_READ_AHEAD), size))


def _check_alone(data: bytes) -> None:
    if any(start in data for start in _STARTS):
        raise ValueError(_JOINED)


def _check_sphere(header: bytes, size: int) -> None:
    """Older speech corpora have NIST's format in files named ``.wav``."""
    stated = dict(re.findall(rb"(\w+) -\w+ (\d{1,18})\s", header))
    count, width = (int(stated.get(name, 0)) for name in (b"sample_count", b"sample_n_bytes"))
    if b"shorten" not in header:  # libsndfile refuses that by name.
        _check_has(max(0, size - 1024), count * width * int(stated.get(b"channel_count", 1)))


def _check_has(present: int, stated: int) -> None:
    if present < stated:
        raise ValueError(f"it is cut short: it has {present:,} of its {stated:,} bytes of samples")


def _ogg_size(data: bytes) -> int:
    """Up to the end of its last page, once every page has passed its checksum."""
    at = flags = 0
    while not flags & _LAST_PAGE:
        body = end = at + _OGG_PAGE.size
        if body <= len(data):
            mark, flags, checksum, segments = _OGG_PAGE.unpack_from(data, at)
            end += segments + sum(data[body : body + segments])
        if end > len(data):
            raise ValueError("it is cut short, or was never finished: its last page is missing")
        if mark != b"OggS" or _ogg_checksum(data[at:end]) != checksum:
            raise ValueError(f"it is damaged: the page at byte {at:,} fails its checksum")
        if at and flags & _FIRST_PAGE:
            break
        at = end
    if looks_like_audio(data[at : at + 32]) and not data.startswith(b"ID3", at):
        raise ValueError("it holds several streams, as when files are joined. Encode it again")
    _check_alone(data[at:])
    return at


def _ogg_checksum(page: bytes) -> int:
    """It is zlib's with every bit mirrored, and neither end inverted."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    checksum = zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(checksum.to_bytes(4, "little").translate(_MIRRORED))
