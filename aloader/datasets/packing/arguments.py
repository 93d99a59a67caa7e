"""``pack``: from its arguments to a plan, and to the fields that are packed."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from aloader._util import checks
from aloader.batch.padding import IGNORED, held_in
from aloader.datasets.dataset import Dataset
from aloader.datasets.packing import saved
from aloader.datasets.packing.documents import PackedField, as_sequence, places_of
from aloader.datasets.packing.packed import PackedRows
from aloader.datasets.packing.plan import PLAN_VERSION, PackPlan, plan_words
from aloader.datasets.packing.rows import LABELS, MASK, POSITIONS, SEGMENTS, TOKENS, USE_CACHE
from aloader.datasets.protocol import Indexed, digest, version_of, within
from aloader.datasets.reading import awaits, lengths_of
from aloader.datasets.views.mapped import Mapped
from aloader.datasets.views.split import listed
from aloader.prepare.place import root_for

_LONGEST = 1 << 26
_WORTH_SAVING = 1 << 14
_MADE = POSITIONS, SEGMENTS, USE_CACHE


def pack(
    dataset: Any,
    length: int,
    *,
    whole: bool = False,
    pad: float | Mapping[str, float] = 0,
    fields: Iterable[str] | None = None,
) -> Dataset:
    """An indexed dataset of rows of ``length`` tokens, filled with the documents of ``dataset``.

    A row is a dict of the documents' fields, with ``position_ids``, ``segment_ids`` and, where
    there are ``input_ids``, ``labels``. Those are -100 on padding and at each piece's first token.
    No token is added, so end each document with your end-of-text id.
    So that ``model(**batch)`` keeps documents apart in transformers, a row has a false
    ``use_cache`` and no ``attention_mask``.

    Args:
        dataset: Its samples are dicts of sequences of one length, or are sequences of token ids.
        length: The tokens in a row.
        whole: Keep each document in one piece, by best fit among its neighbours, and pad the rows.
            A document that is longer than a row is then a ``ValueError``. By default documents run
            on from row to row, and only the last row is padded.
        pad: What to pad with. For several fields, 0 or a dict by field, such as ``{"input_ids":
            50256}``. The other fields get 0.
        fields: The fields to pack. By default all, and one that isn't a sequence of numbers is a
            ``TypeError``.
    """
    length, whole = checks.integer("length", length, 1, _LONGEST), checks.boolean("whole", whole)
    inner = (dataset if isinstance(dataset, Dataset) else Dataset(dataset))._beneath("pack")
    if awaits(inner):
        raise TypeError("pack needs its documents' lengths, so prepare an async dataset first")
    if not len(inner):
        raise ValueError(f"there are no documents to pack in {inner!r}")
    names = _names(inner[0], fields)
    pads = _pads(pad, [TOKENS if name is None else name for name in names])
    plan = _plan(inner, names[0], length, whole)
    if not plan.count:
        raise ValueError(f"the documents of {inner!r} are all empty")
    _, _, _, document, _ = plan.pieces(0)[0]
    first = inner[document]
    names = sorted(_names(first, fields), key=lambda name: (name != names[0], name == MASK))
    packed = [_field(name, first, length, pads) for name in names]
    if names[0] in (TOKENS, None) and packed[0].padding.ndim > 1 and plan.tokens == len(inner):
        raise ValueError(
            f"each document is a batch of one, of shape {(1, *packed[0].padding.shape[1:])}. "
            "Tokenise without return_tensors="
        )
    return PackedRows(inner, plan, whole, packed, fields is not None, pads[LABELS])


def _names(sample: Any, fields: Iterable[str] | None) -> list[Any]:
    """Of the fields to pack. The first one's lengths are planned by."""
    if not isinstance(sample, Mapping):
        array = as_sequence(sample)
        if fields is not None or (sample is not None and (array is None or array.ndim != 1)):
            wanted = "dicts of lists of numbers" + ", or such lists" * (fields is None)
            raise TypeError(f"pack needs samples that are {wanted}, not {_shown(sample)}")
        return [None]
    names = list(sample) if fields is None else list(dict.fromkeys(listed("fields", fields)))
    if not names or not all(name in sample for name in names):
        raise ValueError(f"fields must be some of the samples' {list(sample)}, not {names}")
    usable = [
        name
        for name in names
        if name not in _MADE and (sample[name] is None or as_sequence(sample[name]) is not None)
    ]
    for name in (name for name in names if name not in usable):
        cause = f"is {_shown(sample[name])}, not a list of numbers"
        cause = "is one that pack makes itself" if name in _MADE else cause
        advice = f"Pass fields={usable}" if usable else "Tokenise the documents first, with prepare"
        raise TypeError(f"can't pack the field {name!r}, which {cause}. {advice}")
    if names == [MASK]:
        raise ValueError(f"there is no field to pack but {MASK!r}, which rows don't have")
    return sorted(names, key=lambda name: (name != TOKENS, name == MASK))


def _shown(value: Any) -> str:
    return f"a {type(value).__name__}"


def _pads(pad: Any, names: list[Any]) -> dict[Any, Any]:
    given = pad if isinstance(pad, Mapping) else {names[0]: pad}
    for name, value in given.items():
        if not isinstance(value, (numbers.Real, np.bool_)):
            raise TypeError(f"pad must be a number or a dict of them by field, not {value!r}")
        if name not in names and name != LABELS:
            raise ValueError(f"pad has the field {name!r}, but the documents have only {names}")
    if not isinstance(pad, Mapping):
        names = [name for name in names if name != MASK]
        if pad != 0 and len(names) > 1:
            raise ValueError(
                f"pad={pad!r} would go into all of {names}. Give a dict by field, such as "
                f"pad={given}, whose other fields get 0, and labels {IGNORED}"
            )
        given = {name: pad for name in names if name != LABELS}
    return {LABELS: IGNORED, **given}


def _field(name: Any, sample: Any, length: int, pads: Mapping[Any, Any]) -> PackedField:
    """Integers become ``int64``, which models take, and in which any two datasets' rows mix."""
    key, array = (TOKENS, sample) if name is None else (name, sample[name])
    if (array := as_sequence(array)) is None:
        raise TypeError(f"can't pack the field {key!r}, which is None beside a document's tokens")
    dtype = np.dtype(np.int64) if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
    for each in {key, LABELS} if key == TOKENS else {key}:
        if held_in(value := pads.get(each, 0), dtype) is None:
            raise ValueError(f"{each!r} holds {dtype}, so it can't be padded with {value!r}")
    return PackedField(name, np.full((length, *array.shape[1:]), pads.get(key, 0), dtype))


def _plan(inner: Indexed, name: Any, length: int, whole: bool) -> PackPlan:
    def words() -> Iterator[np.ndarray]:
        lengths = lengths_of(inner, name)
        if whole and lengths.max() > length:
            longer = np.flatnonzero(lengths > length)
            raise ValueError(
                f"whole=True can't fit document {longer[0]:,}, of {lengths[longer[0]]:,} tokens, "
                f"in a row of {length:,}. {len(longer):,} of the {len(lengths):,} are too long, "
                f"up to {lengths.max():,}. Cut them when you prepare them, or leave them out with "
                f"ds.select(ds.lengths({name!r}) <= {length})"
            )
        return plan_words(lengths, length, whole, functools.partial(places_of, inner))

    # A mapped function may change in ways that its version doesn't show.
    is_mapped = any(type(each) is Mapped for each in within(inner))
    # A selection's lengths take reading those of all that it selects from.
    is_small = max(map(len, within(inner))) < _WORTH_SAVING
    if is_mapped or is_small or (version := version_of(inner)) is None:
        return saved.in_memory(words)
    key = digest([PLAN_VERSION, version, repr(name), length, whole])[:32]
    return saved.in_file(root_for(inner, None) / "plans" / f"{key}.plan", words)
