"""The options of ``pad_collate``, as they apply to one field of the samples."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aloader._util import checks
from aloader.errors import CollateError

IGNORED = -100
"""The label that torch's and transformers' losses leave out."""
_COUNTED = ("token_type_ids", "position_ids", "segment_ids")
_BESIDE_TOKENS = ("attention_mask", "special_tokens_mask", *_COUNTED)


@dataclasses.dataclass(frozen=True, slots=True)
class Padding:
    value: Any = 0
    side: str = "right"
    multiple_of: int = 1
    axis: int = 0
    """Of a sample. ``side`` and ``multiple_of`` are for it. The others are padded at the end."""
    name: str = ""
    """The field's, unless ``value`` was given for this very field."""
    by_field: Mapping[Any, Mapping[str, Any]] = dataclasses.field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, **options: Any) -> Padding:
        """Each option is one value, or a dict by field."""
        common: dict[str, Any] = {}
        by_field: dict[Any, dict[str, Any]] = {}
        for option, given in options.items():
            if not isinstance(given, Mapping):
                common[option] = _CHECKS[option](option, given)
                continue
            for key, each in given.items():
                by_field.setdefault(key, {})[option] = _CHECKS[option](f"{option}[{key!r}]", each)
        return cls(**common, by_field=by_field)

    def at(self, key: Any) -> Padding:
        """For the child ``key`` of this field."""
        own = self.by_field.get(key, {})
        if self.by_field and isinstance(key, str) and key.endswith(_BESIDE_TOKENS):
            prefix = next(key.removesuffix(end) for end in _BESIDE_TOKENS if key.endswith(end))
            tokens = self.by_field.get(f"{prefix}input_ids", {})
            own = {**{n: tokens[n] for n in ("side", "multiple_of") if n in tokens}, **own}
        return Padding(
            own.get("value", self.value),
            own.get("side", self.side),
            own.get("multiple_of", self.multiple_of),
            own.get("axis", self.axis),
            "" if "value" in own else key if isinstance(key, str) else self.name,
            self.by_field,
        )

    def value_for(self, dtype: np.dtype[Any], axes: int) -> Any:
        """One value for all fields is a token's id, which must not become a label or a mask."""
        name = self.name
        if dtype.kind not in "biuf" or not name:
            return self.value
        if name.endswith("special_tokens_mask"):
            return 1
        if name.endswith(("attention_mask", *_COUNTED)):
            return 0
        if name.endswith(("mask", "masks")) and axes == 1:
            return 0
        if name == "labels" or name.endswith("_labels"):
            is_picture = axes > 1 and (dtype == np.uint8 or self.value == 255)
            is_token = isinstance(self.value, numbers.Real) and not self.value < 0
            if dtype.kind in "iu" and is_token and not is_picture:
                return IGNORED
        return self.value

    def rounded(self, length: int) -> int:
        return length + -length % self.multiple_of

    def check_sides(self, sample: Mapping[Any, Any]) -> None:
        """A decoder's labels lie beside its tokens, and a translator's don't."""
        tokens, labels = (self.by_field.get(name, {}) for name in ("input_ids", "labels"))
        if (
            tokens.get("side") == "left"
            and "side" not in labels
            and np.iterable(sample.get("labels"))
        ):
            raise CollateError(
                "side pads 'input_ids' on the left, and doesn't say where to pad 'labels'. Name "
                "them too, or pass side='left' for all fields"
            )

    def must_find(self) -> set[Any]:
        """The names that are mistakes if no field has them. A batch for inference has no labels."""
        return self.by_field.keys() - {"labels", "attention_mask", *_COUNTED}


def held_in(value: Any, dtype: np.dtype[Any]) -> np.ndarray | None:
    """``value`` in ``dtype``, or None if that would change it by more than a float's rounding."""
    if value == 0:
        return np.zeros((), dtype)  # Also the empty string, and a record of zeros.
    try:
        with np.errstate(all="ignore"):
            cast = np.array(value).astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return None
    return cast if dtype.kind in "fc" or cast.item() == value else None


def _value(option: str, value: Any) -> Any:
    if not isinstance(value, (numbers.Number, np.generic, str, bytes)):
        advice = " Call pad_collate to get the function: collate=aloader.pad_collate()."
        raise TypeError(
            f"{option} must be a number or text to pad with, not {type(value).__name__}."
            + advice * isinstance(value, list)
        )
    return value


def _side(option: str, side: Any) -> Any:
    if not isinstance(side, str) or side not in ("left", "right"):
        raise ValueError(f"{option} must be 'left' or 'right', not {side!r}")
    return side


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "value": _value,
    "side": _side,
    "multiple_of": lambda option, value: checks.integer(option, value, 1),
    "axis": lambda option, value: checks.integer(option, value, -64, 63),
}
