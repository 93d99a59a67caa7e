"""The base of views that keep another dataset's samples in their places."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from aloader.datasets.protocol import Blocks, Fingerprint, Indexed, Out, blocks_of, version_of
from aloader.datasets.reading import awaits, read_together, stored_column


class Forwarding(Indexed):
    def __init__(self, inner: Indexed) -> None:
        self._inner, self._awaits = inner, awaits(inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def _inners(self) -> Sequence[Indexed]:
        return (self._inner,)

    @property
    def classes(self) -> Any:
        return self._inner.classes  # type: ignore[attr-defined]

    @property
    def decoding(self) -> Any:
        return getattr(self._inner, "decoding", None)

    def read_sample(self, index: int) -> Any:
        return self._inner[index]

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        return read_together(self._inner, indices, out)

    def read_column(self, name: str) -> np.ndarray | None:
        return stored_column(self._inner, name)

    def read_lengths(self, name: str) -> np.ndarray | None:
        return stored_column(self._inner, name, "read_lengths")

    def blocks(self) -> Blocks | None:
        return blocks_of(self._inner)

    def read_ahead(self, numbers: Sequence[int]) -> None:
        self._inner.read_ahead(numbers)

    def fingerprint(self) -> Fingerprint | None:
        return self._inner.fingerprint()

    def version(self) -> str | None:
        return version_of(self._inner)

    def with_decode(self, spec: Any) -> Self:
        other = copy.copy(self)
        other._inner = self._inner.with_decode(spec)
        return other
