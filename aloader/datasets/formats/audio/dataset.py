"""A dataset of the audio files in a folder, labelled by sub-folder or by a table."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self, Unpack

import numpy as np

from aloader.datasets.folders.survey import Survey
from aloader.datasets.formats.base import Source
from aloader.datasets.formats.folder.contents import SampleKind
from aloader.datasets.formats.folder.dataset import FolderOptions, SampleFolder
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.media.audio.clips import BadClip, Header, read_header
from aloader.media.audio.containers import EXTENSIONS, FORMAT_NAMES
from aloader.media.audio.lengths import clip_lengths
from aloader.media.decoding import Decode, Decoding
from aloader.media.specs import Audio
from aloader.storage.thread_pools import thread_map

_FIELD = "audio"


class AudioFolder(SampleFolder):
    """The WAV, FLAC, MP3 and Ogg files under ``root``, each as ``{"audio": samples, ...}``.

    A sample also has the columns of a table that names its file, such as ``metadata.csv``, or the
    ``label`` of its sub-folder.

    Args:
        root: A folder, a zip archive, a glob or a URL, or a list of them.
        decode: An ``aloader.Audio``, or False for the files' bytes. By default a clip is mono, at
            its file's rate, which is in ``audio_rate``.
        **options: The shared options that ``open_dataset`` lists.
    """

    decoding: Decoding | None
    _kind = SampleKind(_FIELD, EXTENSIONS, "clips", f"files in any of {FORMAT_NAMES}")
    _too_large = "Cut it into shorter files"

    def __init__(
        self, root: Source | Survey, *, decode: Decode = True, **options: Unpack[FolderOptions]
    ) -> None:
        self.decoding = _decoding(decode)
        super().__init__(root, options)

    def with_decode(self, spec: Decode) -> Self:
        """The same samples under another ``decode``."""
        other = copy.copy(self)
        other.decoding = _decoding(spec)
        return other

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]] | None:
        if not self._files.remote:
            return None
        return [*map(self._decoded, indices.tolist(), self._side_by_side(self._stored, indices))]

    def read_lengths(self, name: str) -> np.ndarray | None:
        if name != _FIELD or not (spec := self.decoding and self.decoding.clip_spec(name)):
            return super().read_lengths(name)
        each = thread_map if self._files.remote else map
        return clip_lengths(spec, range(len(self)), self._header, each)

    def _header(self, index: int) -> Header:
        try:
            return self._files.peek(index, self._check, read_header)
        except DataError as error:
            if self._files.remote:  # It may be the download that failed.
                raise
            raise BadClip(str(error)) from None

    def _sample(self, index: int) -> dict[str, Any]:
        return self._decoded(index, self._stored(index))

    def _decoded(self, index: int, sample: dict[str, Any]) -> dict[str, Any]:
        if self.decoding is None:
            return sample
        return self.decoding.sample(sample, lambda _: self._files.path(index))

    def _settings(self) -> Any:
        return self.decoding and self.decoding.key


def _decoding(decode: Decode) -> Decoding | None:
    if (decoding := Decoding.of(decode)) is None:
        return None
    spec = decoding.spec if decoding.is_said else Audio()
    specs = spec if isinstance(spec, dict) else {_FIELD: spec}
    if [*specs] != [_FIELD] or not isinstance(specs[_FIELD], Audio):
        raise TypeError(f"decode must be True, False or an aloader.Audio(...), not {decode!r}")
    return Decoding(specs)
