"""Decoding an audio file with soundfile and soxr, or reading only its header.

A clip has exactly the length that ``Header.length`` gives, or it is a ``DataError`` that names it.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from aloader._util.threads import interrupts_deferred
from aloader.errors import DataError, require
from aloader.media.audio.containers import check_flac_end, playable
from aloader.media.file_parts import FileParts, Read
from aloader.media.images import quoted
from aloader.media.specs import Audio

MAX_VALUES = 1 << 29
"""Samples times channels, before or after resampling: 2 GiB."""
_UNKNOWN = 1 << 62  # Or more: the length of a FLAC file that was written to a pipe.
_BLOCK = 1 << 16
_FILTER_REACH = 512  # In samples at the lower rate.


class BadClip(DataError):
    """The file's own fault, as a failed download is not."""


class Header(NamedTuple):
    format: str
    rate: int
    channels: int
    samples: int

    def length(self, spec: Audio) -> int:
        """Of the decoded clip."""
        rate = spec.rate or self.rate
        if spec.seconds is not None:
            return max(1, round(spec.seconds * rate))
        return max(1, (2 * self.samples * rate + self.rate) // (2 * self.rate))


def read_header(read: Read, size: int, name: str) -> Header:
    with _opened(read, size, name, thorough=False) as (_, header, _):
        return header


def reader_of(source: Any, name: str) -> tuple[Read, int]:
    """For a field that holds a file's bytes."""
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.ndim == 1:
        source = source.tobytes()
    if not isinstance(source, bytes):
        found = "is missing" if source is None else f"is a {type(source).__name__}"
        raise DataError(f"can't decode {quoted(name)}: it {found}, not an audio file's bytes")
    return lambda offset, length: source[offset : offset + length], len(source)


def decode(source: Any, spec: Audio, name: str) -> tuple[np.ndarray, int]:
    """The samples, and their rate."""
    with _opened(*reader_of(source, name), name, thorough=True) as (file, header, slack):
        rate, length, wanted = spec.rate or header.rate, header.length(spec), header.samples
        if spec.seconds is not None:
            reach = _FILTER_REACH * max(1, header.rate / rate)
            wanted = min(wanted, int(spec.seconds * header.rate + reach))
        _check_size(max(wanted, length) * header.channels)
        samples = file.read(out=np.empty((wanted, header.channels), np.float32))
        if len(samples) < wanted - slack:
            raise ValueError(
                f"it is cut short or damaged: it gave {len(samples):,} of {wanted:,} samples"
            )
        if file.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise ValueError("it is damaged: some of its samples are NaN or infinite")
    if spec.mono:
        samples = _mixed(samples)
    if rate != header.rate:
        samples = require("soxr", "soxr", "Resampling audio").resample(samples, header.rate, rate)
    if len(samples) < length:
        samples = np.pad(samples, [(0, length - len(samples)), (0, 0)][: samples.ndim])
    return samples[:length], rate


def _mixed(samples: np.ndarray) -> Any:
    """The mean of the channels. NumPy's own is twenty times slower along so short an axis."""
    first, *others = samples.T
    return sum(others, first) / np.float32(1 + len(others)) if others else first


@contextlib.contextmanager
def _opened(read: Read, size: int, name: str, thorough: bool) -> Iterator[tuple[Any, Header, int]]:
    """libsndfile calls Python for its bytes, and takes an exception there for the file's end."""
    kind, failure = _library()
    failed_reads: list[BaseException] = []

    def within(offset: int, length: int) -> bytes:
        return read(offset, min(length, size - offset)) if offset < size else b""

    def played(offset: int, length: int) -> bytes:
        added = part.header[offset : offset + length]
        start = part.start + max(0, offset - len(part.header))
        try:
            return added + within(start, length - len(added))
        except BaseException as error:
            failed_reads.append(error)
            return b""

    def open_file() -> Any:
        length = len(part.header) + part.stop - part.start
        if thorough:
            return kind(io.BytesIO(part.header + read(part.start, part.stop - part.start)))
        return kind(io.BufferedReader(FileParts(played, length)))

    try:
        part = playable(within, size, thorough)
        with interrupts_deferred(), open_file() as file:
            if file.format != "MP3" and file.subtype.startswith("MPEG"):
                raise ValueError("it is MP3 within a WAV file. Save it as one or the other")
            samples = file.frames
            if samples >= _UNKNOWN:
                with open_file() as again:
                    samples = _counted(again)
            if samples < 1:
                raise ValueError("it holds no samples")
            yield file, Header(file.format, file.samplerate, file.channels, samples), part.slack
            if thorough and file.format == "FLAC":
                check_flac_end(within, part.start, size, file.name.tell())
    except (ValueError, failure) as error:
        if not failed_reads:
            cause = str(error)
            if isinstance(error, failure):
                said = error.error_string.removeprefix("Error : ").rstrip(".")
                cause = f"it is cut short, damaged or of an unusual kind ({said})"
            raise BadClip(f"can't decode {quoted(name)}: {cause}") from None
    if failed_reads:
        raise failed_reads[0]


def _counted(file: Any) -> int:
    block, count = np.empty((_BLOCK, file.channels), np.int16), 0
    while found := len(file.read(out=block)):
        _check_size((count := count + found) * file.channels)
    return count


def _check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(
            f"it decodes to more than {MAX_VALUES:,} values. Cut it into shorter files, or keep "
            "only its start with Audio(seconds=...)"
        )


@functools.cache
def _library() -> tuple[Any, Any]:
    """A class for files that are read from start to end, and libsndfile's error."""
    soundfile = require("soundfile", "soundfile", "Decoding audio")

    class _Forwards(soundfile.SoundFile):  # type: ignore[misc, name-defined]
        def seekable(self) -> bool:
            """Otherwise soundfile seeks after each read, which fails where no length is stated."""
            return False

    return _Forwards, soundfile.LibsndfileError
