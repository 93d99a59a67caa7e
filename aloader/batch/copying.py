"""A sample or batch with arrays of its own, which its maker can't change afterwards."""

from __future__ import annotations

from typing import Any

import numpy as np

from aloader.batch import tensors, tree


def with_own_arrays(value: Any) -> Any:
    return tree.map_leaves(_copy, value)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return np.array(leaf, order="C", subok=not isinstance(leaf, np.memmap))
    return leaf.clone() if tensors.is_plain(leaf) else leaf
