"""A dataset of the user's, behind the protocol."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aloader.datasets.protocol import Fingerprint, Indexed, Out, digest
from aloader.datasets.reading import awaits
from aloader.datasets.sources import has_torchs, is_async, is_torch_iterable
from aloader.datasets.views.concat import Concat
from aloader.datasets.views.picks import picks_of
from aloader.datasets.views.selection import Selection


class Wrapped(Indexed):
    def __init__(self, dataset: Any, version: str | None) -> None:
        self._dataset, self._version = dataset, version
        self._length, self._awaits = len(dataset), awaits(dataset)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Dataset of a {type(self._dataset).__name__}: {len(self):,} samples>"

    @property
    def classes(self) -> Any:
        return self._dataset.classes

    def read_sample(self, index: int) -> Any:
        return self._dataset[index]

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        read = getattr(self._dataset, "__getitems__", None)
        if read is None or is_async(read) or self._awaits:
            return None
        out.turn_to(0)
        samples = read(indices.tolist())
        return samples if type(samples) is list and len(samples) == len(indices) else None

    def version(self) -> str | None:
        return self._version and digest([self._version, len(self)])


def as_indexed(dataset: Any) -> Indexed:
    """torch's ``Subset`` and ``ConcatDataset`` become views, which keep the storage order."""
    if isinstance(dataset, Indexed):
        return dataset
    check_indexed(dataset, "the dataset")
    if _is_torchs(dataset, "Subset") and hasattr(dataset.dataset, "__len__"):
        inner, indices = as_indexed(dataset.dataset), np.asarray(dataset.indices)
        if indices.ndim == 1 and indices.dtype.kind in "iu":
            return Selection(inner, picks_of(indices, len(inner)))
    if _is_torchs(dataset, "ConcatDataset"):
        return Concat([*map(as_indexed, dataset.datasets)])
    return Wrapped(dataset, None)


def check_indexed(dataset: Any, name: str) -> None:
    kind = type(dataset)
    indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if not indexed or isinstance(dataset, (str, bytes)) or is_torch_iterable(dataset):
        raise TypeError(
            f"{name} must be an indexed dataset, with __len__ and __getitem__, and "
            f"{kind.__name__} is not"
        )


def fingerprint_of(dataset: Any) -> Fingerprint | None:
    if _is_torchs(dataset, "Subset") or _is_torchs(dataset, "ConcatDataset"):
        try:
            dataset = as_indexed(dataset)
        except (TypeError, IndexError):  # torch's don't check what they are given.
            return None
    return dataset.fingerprint() if isinstance(dataset, Indexed) else None


def _is_torchs(dataset: Any, name: str) -> bool:
    return has_torchs(dataset, "__getitem__", name) and has_torchs(dataset, "__len__", name)
