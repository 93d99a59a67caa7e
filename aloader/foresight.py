"""Whether a recipe's samples depend on nothing that can change without the loader seeing it.

Only then are they made before their pass begins. Other code may read a file, a database or a clock,
also from C, where nothing can watch it. A file that aloader reads gives its old bytes or an error.
"""

from __future__ import annotations

from typing import Any

from aloader.datasets.protocol import Indexed
from aloader.datasets.views.mapped import Mapped
from aloader.datasets.views.wrapped import Wrapped
from aloader.wire.recipe import Recipe, is_built_in

_TORCHS_VIEWS = "Subset", "ConcatDataset"
_TRANSFORMS = "aloader.media.transforms", "torchvision.transforms.", "torch.nn.modules.container"


def reads_nothing_else(recipe: Recipe) -> bool:
    collates = recipe.collate is None or is_built_in(recipe.collate)
    return collates and _only_computes(recipe.transform) and _is_aloaders(recipe.dataset)


def _is_aloaders(dataset: Any) -> bool:
    kind = type(dataset)
    if kind.__module__ == "torch.utils.data.dataset" and kind.__name__ in _TORCHS_VIEWS:
        parts = [dataset.dataset] if kind.__name__ == "Subset" else dataset.datasets
        return all(map(_is_aloaders, parts))
    if kind is Wrapped or (kind is Mapped and not _only_computes(dataset._function)):
        return False
    is_own = str(kind.__module__).startswith("aloader.") and isinstance(dataset, Indexed)
    return is_own and all(map(_is_aloaders, dataset._inners))


def _only_computes(part: Any) -> bool:
    """Of a transform, or anything in one."""
    if isinstance(part, (list, tuple, dict)):
        return all(map(_only_computes, part.values() if isinstance(part, dict) else part))
    if not callable(part):
        return True
    return str(type(part).__module__).startswith(_TRANSFORMS) and _only_computes(vars(part))
