"""A prepared dataset under ``with_decode``: crops are made from the mapped arrays as they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aloader.datasets.protocol import Out, digest
from aloader.datasets.views.forwarding import Forwarding
from aloader.media.decoding import HOLDS_VALUES, Decoding
from aloader.prepare.values import plain_copy


class Cropped(Forwarding):
    _inner: Any
    """The ``Prepared``."""

    def __init__(self, prepared: Any, decoding: Decoding) -> None:
        super().__init__(prepared)
        self._decoding = decoding
        if len(prepared):
            self._check(prepared.table.sample(0, copy=False))

    @property
    def decoding(self) -> Decoding:
        return self._decoding

    def read_sample(self, index: int) -> Any:
        return self._decoding.sample(self._stored(index), f"{{}} of sample {index}".format)

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        if not self._decoding.fills_rows:
            return None
        return self._decoding.batch(map(self._stored, indices.tolist()), len(indices), out)

    def read_column(self, name: str) -> np.ndarray | None:
        return None if self._is_decoded(name) else super().read_column(name)

    def read_lengths(self, name: str) -> np.ndarray | None:
        return None if self._is_decoded(name) else super().read_lengths(name)

    def version(self) -> str:
        return digest([super().version(), self._decoding.key])

    def with_decode(self, spec: Any) -> Any:
        return self._inner.with_decode(spec)

    def _is_decoded(self, name: str) -> bool:
        return bool(len(self)) and name in self._decoding.specs_for(self._stored(0))

    def _stored(self, index: int) -> dict[str, Any]:
        """Only the pictures stay views of the file, and decoding replaces those."""
        sample = self._inner.table.sample(index, copy=False)
        pictures = self._decoding.specs_for(sample)
        return {name: v if name in pictures else plain_copy(v) for name, v in sample.items()}

    def _check(self, sample: Any) -> None:
        pictures = self._decoding.specs_for(sample) if isinstance(sample, dict) else {}
        if not pictures:
            raise TypeError(
                f"with_decode found no picture in {self._inner!r}. Samples must be dicts that "
                "hold uint8 arrays with the channels last, so prepare them without mean, std, "
                "dtype or layout. For a file's bytes, name the field: {'image': aloader.Image()}."
            )
        shapes = {name: v.shape for name, v in sample.items() if isinstance(v, np.ndarray)}
        sizes = {shape[:2] for name, shape in shapes.items() if name in pictures}
        is_shared = len(pictures) > 1 and not isinstance(self._decoding.spec, dict)
        for name, shape in shapes.items():
            if name not in pictures and shape[:2] in sizes:
                fault = "is as large as its sample's picture, but wouldn't be cropped with it"
            elif (
                name in pictures and is_shared and (shape[2:] == (1,) or HOLDS_VALUES.search(name))
            ):
                fault = "may hold class ids or depths, which scaling it as a picture would change"
            else:
                continue
            kinds = "".join(f"{each!r}: aloader.Image(...), " for each in pictures if each != name)
            raise TypeError(
                f"{name!r} {fault}. Say what each field is, as in "
                f"with_decode({{{kinds}{name!r}: aloader.Mask()}})"
            )
