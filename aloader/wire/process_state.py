"""The objects of which each process has its own, so that they travel by name.

``from random import choice`` gives a method of one. A copy would be cut off from ``random.seed``.
"""

from __future__ import annotations

import os
import pkgutil
import random
from typing import Any

import numpy as np

_NAMES = {
    id(vars(random)["_inst"]): "random:_inst",
    id(vars(np.random.mtrand)["_rand"]): "numpy.random.mtrand:_rand",
    id(os.environ): "os:environ",
}


def reduce(value: Any) -> Any:
    name = _NAMES.get(id(value))
    return NotImplemented if name is None else (pkgutil.resolve_name, (name,))
