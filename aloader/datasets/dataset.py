"""``Dataset``: the operations that every indexed dataset has.

Each gives a view, which is index arithmetic over the dataset beneath it. So a loader shuffles,
splits and resumes any chain of them as it does a plain dataset.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from aloader._util import checks
from aloader.datasets.protocol import Indexed, within
from aloader.datasets.reading import column_of, lengths_of
from aloader.datasets.views.concat import Concat, check_same_classes
from aloader.datasets.views.forwarding import Forwarding
from aloader.datasets.views.mapped import Mapped
from aloader.datasets.views.picks import picks_of
from aloader.datasets.views.selection import Selection
from aloader.datasets.views.split import split
from aloader.datasets.views.wrapped import Wrapped, as_indexed, check_indexed
from aloader.media.transforms import adapt
from aloader.order.mix_position import Mixing


class Dataset(Indexed):
    """An indexed dataset that can be selected from, split, joined, mapped and prepared.

    Every dataset that aloader opens is one. ``Dataset(x)`` wraps any other, and a format of your
    own subclasses it.

    Args:
        dataset: Anything with ``__len__`` and a sync or async ``__getitem__``.
        version: Text that you change whenever its samples do. ``prepare`` needs it for a dataset
            of your own.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(_View if cls is Dataset else cls)

    def __init__(self, dataset: Any = None, *, version: str | None = None) -> None:
        pass

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def __getitem__(self, index: Any) -> Any:
        return self.select(index) if type(index) is slice else super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        """Python's own loop over indices would end quietly at a sample's ``IndexError``."""
        return (self[index] for index in range(len(self)))

    def __add__(self, other: Any) -> Dataset:
        """These samples, and then those of ``other``."""
        return _joined(self, other)

    def __radd__(self, other: Any) -> Dataset:
        """The samples of ``other``, and then these. ``sum(datasets)`` works too."""
        return self if type(other) is int and other == 0 else _joined(other, self)

    def column(self, name: Any) -> np.ndarray:
        """One field of every sample. Stored fields are read without decoding the others.

        Args:
            name: The field. A folder of files also has "path".
        """
        return column_of(self._beneath("column"), name)

    def lengths(self, name: Any) -> np.ndarray:
        """Each sample's length in one field. Where lengths are stored, no sample is read.

        Args:
            name: The field.
        """
        return lengths_of(self._beneath("lengths"), name)

    def select(self, which: Any) -> Dataset:
        """The samples at some indices, in that order, or those where a boolean mask is true.

        Args:
            which: The indices or the mask. ``dataset[a:b]`` selects a slice.
        """
        return Dataset(Selection(self._beneath("select"), picks_of(which, len(self))))

    def split(
        self, shares: Iterable[float], *, seed: int = 0, stratify: Any = None
    ) -> list[Dataset]:
        """Random disjoint parts, the same on every machine. Each keeps the samples' order.

        Args:
            shares: Fractions that add up to 1, or counts that add up to the length.
            seed: Chooses the parts.
            stratify: A column's name, or a value for each sample. Each part gets its share of
                each value.
        """
        beneath, seed = self._beneath("split"), checks.seed(seed)
        strata = self.column(stratify) if isinstance(stratify, (str, int)) else stratify
        return [Dataset(part) for part in split(beneath, shares, seed, strata)]

    def map(self, function: Callable[[Any], Any], *, batched: bool = False) -> Dataset:
        """Apply ``function`` to each sample whenever it is read, which is in a loader's workers.

        Args:
            function: From a sample to a sample, sync or async.
            batched: It takes a dict of columns, and returns one with the same number of rows.
        """
        if not callable(function):
            raise TypeError(f"map takes a function, not {function!r}")
        function = function if checks.boolean("batched", batched) else adapt(function)
        return Dataset(Mapped(self._beneath("map"), function, bool(batched)))

    def prepare(
        self,
        fn: Callable[[Any], Any] | None = None,
        *,
        key: str,
        batched: bool = False,
        folder: str | os.PathLike[str] | None = None,
        workers: Any = None,
        progress: bool | None = None,
    ) -> Dataset:
        """Apply ``fn`` to every sample once, in parallel, and store the results for later calls.

        The call blocks, also inside a running loop, where ``asyncio.to_thread`` avoids that.

        Args:
            fn: From a sample to a sample, or to None to drop it. It may be sync or async, and must
                be deterministic. Without it, samples are stored as they are.
            key: Names the result. Change it when ``fn`` changes.
            batched: ``fn`` takes a dict of columns with up to 1,024 rows, and returns one with any
                number of rows, or None.
            folder: By default ``prepared`` in the cache folder. Nothing is evicted from it.
            workers: A number of processes, 0 for this one, or ``RayWorkers``. By default, all of
                this rank's CPUs.
            progress: Whether to show a bar. By default on a terminal, if tqdm is installed.
        """
        from aloader.prepare.run import prepare

        source = self._beneath("prepare")
        return Dataset(prepare(source, fn, key, batched, folder, workers, progress))

    def _beneath(self, operation: str) -> Indexed:
        """What a view of this dataset reads from."""
        if any(isinstance(each, Mixing) for each in within(self)):
            raise TypeError(
                f"{operation} can't be used on a mix, whose indices give other samples in each "
                "epoch. Use it on the sources, and mix them last."
            )
        return self


class _View(Forwarding, Dataset):
    def __init__(self, dataset: Any, *, version: str | None = None) -> None:
        if version is not None and not (isinstance(version, str) and version):
            raise TypeError(f"version must be some text, not {version!r}")
        check_indexed(dataset, "dataset")
        if isinstance(dataset, Dataset):
            dataset = dataset._beneath("Dataset")
        super().__init__(as_indexed(dataset) if version is None else Wrapped(dataset, version))

    def _beneath(self, operation: str) -> Indexed:
        super()._beneath(operation)
        return self._inner


def _joined(*datasets: Any) -> Dataset:
    parts = [(d if isinstance(d, Dataset) else Dataset(d))._beneath("+") for d in datasets]
    check_same_classes(parts)
    return Dataset(Concat(parts))
