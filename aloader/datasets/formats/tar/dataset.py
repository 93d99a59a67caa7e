"""A dataset of tar shards in the WebDataset convention. It never unpickles or extracts."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from aloader.datasets.folders import splits
from aloader.datasets.folders.survey import Undecided
from aloader.datasets.formats import limits
from aloader.datasets.formats.base import FileOptions, Found, IndexedFiles, Source, Span
from aloader.datasets.formats.columns import check_known
from aloader.datasets.formats.tar import fields
from aloader.datasets.formats.tar.headers import BLOCK, error_at, text_of
from aloader.datasets.formats.tar.members import is_packed, is_picture, parsed
from aloader.datasets.formats.tar.scan import TarRescanner, TarScanner, lists_field, may_list_litter
from aloader.datasets.formats.text.lines import check_encoding
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.media import images
from aloader.media.audio.clips import BadClip, Header, read_header
from aloader.media.audio.containers import FORMAT_NAMES
from aloader.media.audio.lengths import clip_lengths
from aloader.media.decoding import RATE, Decode, Decoding, is_named_as_clip
from aloader.media.specs import Audio
from aloader.storage import File

_MAX_GAP = 64 << 10
_PROBED = 501
_NUMBER = operator.attrgetter("number")


class _Entry(NamedTuple):
    """What the index says of a sample."""

    number: int
    key: str
    members: dict[str, tuple[int, int]]
    """Each field's offset and size."""
    extensions: dict[str, str]
    """Those of the members that ``columns`` chose for the fields."""

    def name_of(self, field: str) -> str:
        return f"{self.key}.{self.extensions.get(field, field)}"


class TarShards(IndexedFiles):
    """The samples of tar files: ``a/1.jpg`` and ``a/1.cls`` give ``__key__``, ``jpg`` and ``cls``.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        columns: The fields to keep, in this order. ``"jpg;png"`` is the first of those that a
            sample has, as ``jpg``. A sample that lacks one is bad, but ``"txt?"`` is then None.
        decode: Decode images, ``.npy``, ``.npz``, ``.json``, ``.txt`` and ``.cls``, compressed or
            not. All else stays ``bytes``. An ``aloader.Image`` says how for every image, an
            ``aloader.Audio`` for every clip, and a dict of decoders for the fields that it names.
        size: An int or (height, width), to scale and crop images to, as ``ImageFolder`` does.
        encoding: Such as ``"cp1252"``, for ``.txt`` and ``.cls`` members that aren't UTF-8.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".tar"})
    decoding: Decoding | None

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        decode: Decode = True,
        size: int | tuple[int, int] | None = None,
        encoding: str | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self.decoding = Decoding.of(decode, size)
        self._choices, self._encoding = fields.check_columns(columns), check_encoding(encoding)
        super().__init__(source, TarScanner(), options)
        if any(map(self._has_litter, range(len(self._files)))):
            super().__init__(Found(self._files, self._storage), TarRescanner(), options)
        # Steps of a large prime, so that no pattern in the shards hides from them.
        count = len(self)
        spread = (step * (2**61 - 1) % count for step in range(min(count, _PROBED)))
        entries = [self._listed(*self._locate(index)) for index in spread]
        if options.get("split") is None:
            self._refuse_splits_within(entries)
        probed = [entry.members for entry in entries]
        self._usual = fields.usual_fields(probed)
        self._known = dict.fromkeys(field for members in probed for field in members)
        self._check_choices(self._choices or {})
        self._check_has_clips()

    def _refuse_splits_within(self, entries: list[_Entry]) -> None:
        """A whole dataset may be packed in one archive, with its test samples."""
        for number, own in itertools.groupby(sorted(entries, key=_NUMBER), _NUMBER):
            name, paths = self._files[number].name, [(*entry.key.split("/"),) for entry in own]
            found = splits.split_folders(sorted({parts[:-1] for parts in paths}), ())
            if len({split.use for split in found.values() if split.use}) > 1:
                names = sorted("/".join(parts) + "/" for parts in found)
            # A shard that is named as a split may be of samples that were divided anew.
            elif not splits.use_of(os.path.basename(name)) and (told := splits.of_samples(paths)):
                names = sorted({split.name for split in told})
            else:
                continue
            raise Undecided(
                f"{name!r} holds the splits {', '.join(names)}. Unpack it and open the folder with "
                "split=, or join them with split='all' and then select() by the column '__key__'",
                {"split": "all"},
            )

    def _has_litter(self, number: int) -> bool:
        if "tidy" in self._index.summaries[number].facts:
            return False
        return may_list_litter(self._index.of(number, "names").tobytes())

    def _check_choices(self, choices: dict[str, fields.Alternatives]) -> None:
        """``_known`` are some samples' fields. Any other is looked for among all the names."""
        for name, choice in choices.items():
            if self._known.keys().isdisjoint(choice.extensions) and not any(
                lists_field(
                    self._index.of(number, "names"), self._index.of(number, "samples"), each
                )
                for number in range(len(self._files))
                for each in choice.extensions
            ):
                check_known("columns", [name], self._known)

    def _is_media(self, field: str) -> bool:
        """Whether a single decoder is for it."""
        is_audio = self.decoding and isinstance(self.decoding.spec, Audio)
        return any(map(is_named_as_clip if is_audio else is_picture, self._extensions(field)))

    def _extensions(self, field: str) -> Sequence[str]:
        choice = self._choices and self._choices.get(field)
        return choice.extensions if choice else [field]

    def _clip_spec(self, field: Any) -> Audio | None:
        is_field = isinstance(field, str) and (not self._choices or field in self._choices)
        return (
            self.decoding.clip_spec(field, self._is_media(field))
            if self.decoding and is_field
            else None
        )

    def _check_has_clips(self) -> None:
        fields = self._choices or self._known
        is_audio = self.decoding and isinstance(self.decoding.spec, Audio)
        if is_audio and not any(map(self._is_media, fields)):
            raise ValueError(
                f"no field of {self._where()} is named as a file in {FORMAT_NAMES} is: there are "
                f"{[*fields]}. If one holds such files, name it, as in decode={{name: Audio()}}"
            )

    def with_decode(self, spec: Decode) -> Self:
        """The same samples under another ``decode``."""
        other = copy.copy(self)
        other.decoding = Decoding.of(spec)
        other._check_has_clips()
        return other

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]] | None:
        if self.decoding is None or not self.decoding.fills_rows:
            return None
        if any(choice.is_optional for choice in (self._choices or {}).values()):
            return None
        samples = (self._stored(self._entry(*self._locate(index))) for index in indices.tolist())
        return self.decoding.batch(samples, len(indices), out, self._is_media)

    def read_column(self, name: str) -> np.ndarray | None:
        """``__key__`` comes from the index, and a member is read and decoded without the others."""
        if isinstance(name, str) and self._clip_spec(name.removesuffix(RATE)):
            return None
        values: list[Any] = []
        choice = self._choices and self._choices.get(name)
        if self._choices and name not in ("__key__", "path"):
            check_known("name", [name], self._choices)
        for index in range(len(self)):
            entry = self._listed(*self._locate(index))
            if name in ("__key__", "path"):
                values.append(entry.key if name == "__key__" else self._files[entry.number].name)
                continue
            entry = self._chosen(entry, {name: choice}) if choice else entry
            if name not in entry.members:
                if choice:
                    values.append(None)
                    continue
                what = f"has no {name!r}, only {', '.join(map(repr, entry.members))}"
                raise self._error(entry, None, f"the sample {entry.key!r} {what}")
            decoding = self.decoding
            if decoding and name in decoding.specs_for(entry.members, self._is_media):
                return None  # Its crop can depend on the sample's other pictures.
            values.append(self._stored(entry._replace(members={name: entry.members[name]}))[name])
        return _column(values)

    def read_lengths(self, name: str) -> np.ndarray | None:
        if (spec := self._clip_spec(name)) is None:
            return None
        if not self._choices:
            self._check_choices({name: fields.Alternatives([name], False)})
        return clip_lengths(spec, range(len(self)), functools.partial(self._header, name))

    def _header(self, field: str, index: int) -> Header | None:
        entry = self._listed(*self._locate(index))
        for stored in filter(entry.members.__contains__, self._extensions(field)):
            start, size = entry.members[stored]
            try:
                read = functools.partial(_read_from, self._files[entry.number], start)
                return read_header(read, size, entry.name_of(stored))
            except BadClip as error:
                raise BadClip(str(self._error(entry, stored, str(error)))) from None
        return None

    def _settings(self) -> Any:
        key = self.decoding and self.decoding.key
        return [key, self._choices, self._encoding] if self._choices or self._encoding else key

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        entry = self._entry(number, row)
        sample = self._stored(entry)
        try:
            if self.decoding is not None:
                sample = self.decoding.sample(sample, entry.name_of, self._is_media)
        except DataError as error:
            named = (f for f in entry.members if images.quoted(entry.name_of(f)) in str(error))
            raise self._error(entry, next(named, None), str(error)) from error.__cause__
        if self._choices is None:
            return sample
        return dict.fromkeys(("__key__", *self._choices)) | sample

    def _entry(self, number: int, row: int) -> _Entry:
        return self._chosen(self._listed(number, row), self._choices)

    def _chosen(self, entry: _Entry, choices: dict[str, fields.Alternatives] | None) -> _Entry:
        try:
            if choices is None:
                fields.check_complete(self._usual, entry.members)
                return entry
            extensions = fields.chosen_extensions(choices, entry.members)
        except ValueError as error:
            raise self._error(entry, None, f"the sample {entry.key!r} {error}") from None
        members = {name: entry.members[each] for name, each in extensions.items()}
        return _Entry(entry.number, entry.key, members, extensions)

    def _listed(self, number: int, row: int) -> _Entry:
        """With all of its members."""
        arrays, starts = self._index.arrays, self._index.starts
        at = starts["samples"][number] + 2 * row
        members_start, names_start, members_end, names_end = arrays["samples"][at : at + 4].tolist()
        at = starts["members"][number]
        places = arrays["members"][at + members_start : at + members_end].tolist()
        at = starts["names"][number]
        names = text_of(arrays["names"][at + names_start : at + names_end].tobytes())
        key, *stored = names.split("\0")
        members = zip(places[::2], places[1::2], strict=True)
        return _Entry(number, key, dict(zip(stored, members, strict=True)), {})

    def _stored(self, entry: _Entry) -> dict[str, Any]:
        """The sample, with its pictures still as bytes."""
        number, key, members, extensions = entry
        if not members:
            return {"__key__": key}
        offsets, sizes = zip(*sorted(members.values()), strict=True)
        if (total := sum(sizes)) > min(images.LONG_FILE, limits.MAX_RECORD_BYTES):
            self._check_long(entry, total)

        # Headers are read too, so that the check of a borrowed index covers the names.
        start, end = offsets[0] - BLOCK, offsets[-1] + sizes[-1]
        sample: dict[str, Any] = {"__key__": key}
        if end - start <= total + _MAX_GAP:
            data = self._read(number, start, end - start)
            for field, (offset, size) in members.items():
                sample[field] = data[offset - start : offset - start + size]
        else:
            for field, (offset, size) in members.items():
                sample[field] = self._read(number, offset - BLOCK, size + BLOCK)[BLOCK:]
        for field in members if self.decoding else ():
            try:
                sample[field] = parsed(sample[field], extensions.get(field, field), self._encoding)
            except ValueError as error:
                advice = "Mend it, or pass decode=False and decode it in a transform"
                message = f"can't decode {images.quoted(entry.name_of(field))}: {error}. {advice}"
                raise self._error(entry, field, message) from error
        return sample

    def _check_long(self, entry: _Entry, total: int) -> None:
        if total > limits.MAX_RECORD_BYTES:
            what = f"has {total:,} bytes, over the limit of {limits.MAX_RECORD_BYTES:,}"
            raise self._error(entry, None, f"the sample {entry.key!r} {what}")
        file, decoding = self._files[entry.number], self.decoding
        pictures = decoding.specs_for(entry.members, self._is_media) if decoding else ()
        for field, (offset, size) in entry.members.items():
            stored = entry.extensions.get(field, field)
            is_file = not stored.endswith("npy") and not is_packed(stored)
            if field in pictures and is_file and not self._clip_spec(field):
                try:
                    read = functools.partial(_read_from, file, offset)
                    images.check_header(read, size, entry.name_of(field))
                except DataError as error:
                    raise self._error(entry, field, str(error)) from error.__cause__

    def _error(self, entry: _Entry, field: str | None, message: str) -> Exception:
        file = self._files[entry.number]
        if not entry.members:
            return DataError(f"{file.name!r}, sample {entry.key!r}: {message}")
        offset, _ = entry.members[field or next(iter(entry.members))]
        return error_at(file, offset - BLOCK, message)

    def _offset(self, number: int, row: int) -> int:
        first = self._index.of(number, "samples")[2 * row]
        return int(self._index.of(number, "members")[first]) - BLOCK

    def _spans(self, number: int) -> Iterator[Span]:
        samples, size, facts = self._index.summaries[number]
        return super()._spans(number) if facts["in_order"] else iter([Span(samples, 0, size)])


def _read_from(file: File, start: int, offset: int, length: int) -> bytes:
    return file.read(start + offset, length)


def _column(values: list[Any]) -> np.ndarray:
    """Numbers, and arrays of one shape, are stacked. All else is one object for each sample."""
    kinds = {(v.shape, v.dtype) if isinstance(v, np.ndarray) else type(v) for v in values}
    if kinds <= {int, float} or kinds == {bool} or [*map(type, kinds)] == [tuple]:
        return np.array(values)
    return np.fromiter(values, object, len(values))
