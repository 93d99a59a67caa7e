"""What a loader may ask of an indexed dataset besides its samples. Any module may import this."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

_WINDOW_BYTES = 256 << 20


class Blocks(NamedTuple):
    """The runs of an indexed dataset's samples that are stored together, such as shards.

    A dataset gives them as its attribute ``_blocks``. If it has ``_read_ahead(numbers)``, workers
    call that with the numbers of the blocks that are needed now and next, soonest first. It must
    return at once, and leave any error for the sample that needs the block.
    """

    ends: np.ndarray
    """The number of samples up to the end of each block, as ``int64``. No block is empty."""
    window: int | None
    """How many blocks a shuffle mixes at once. None where any sample is as near as any other."""


def blocks_of(dataset: Any) -> Blocks | None:
    try:
        blocks = dataset._blocks
    except Exception:  # Someone else's __getattr__ may raise anything.
        return None
    # A wrapper may pass on the attribute of a dataset that it takes only a part of.
    whole = isinstance(blocks, Blocks) and blocks.ends[-1:].tolist() == [len(dataset)]
    return blocks if whole else None


def batch_reader_of(dataset: Any) -> Callable[[Sequence[int]], Sequence[Any] | None] | None:
    """A file dataset's quicker way to many samples. Where it gives None, they are read singly."""
    return dataset._aloader_batch if hasattr(type(dataset), "_aloader_batch") else None


class Rows(Sequence[dict[str, Any]]):
    """Dicts with the same keys, which are made only if someone asks. Collation needn't."""

    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, place: Any) -> Any:
        return self._dicts[place]

    @functools.cached_property
    def _dicts(self) -> list[dict[str, Any]]:
        names = list(self.columns)
        return [dict(zip(names, row)) for row in zip(*self.columns.values())]  # noqa: B905


def default_window(blocks: int, size: int) -> int:
    """For ``size`` bytes in all. The order for a seed depends on it, so it can never change."""
    fitting = _WINDOW_BYTES * blocks // max(size, 1)
    return max(4, min(fitting, max(8, blocks // 16), 128))
