"""The random generators that a loader can draw from, and their states as plain builtins.

The names and the encodings are a stored format.
"""

from __future__ import annotations

import base64
import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

States = dict[str, Any]
"""By the generator's name."""
GLOBALS = frozenset({"torch", "random", "numpy"})


class Generators:
    def __init__(self, loaders: Any, samplers: Any) -> None:
        self._torch = {"torch": torch.default_generator}
        for name, generator in ("loader", loaders), ("sampler", samplers):
            if isinstance(generator, torch.Generator) and generator not in self._torch.values():
                self._torch[name] = generator

    @property
    def names(self) -> set[str]:
        return {*GLOBALS, *self._torch}

    def seeds(self) -> dict[str, int]:
        """What each was seeded with. Two don't tell, and are taken to go with torch's."""
        fallback = torch.default_generator
        return {name: self._torch.get(name, fallback).initial_seed() for name in sorted(self.names)}

    def capture(self) -> States:
        _, words, gauss = random.getstate()
        states: States = {"random": [_text(np.array(words, "<u4")), gauss]}
        legacy: Any = np.random.get_state(legacy=False)
        if legacy["bit_generator"] == "MT19937":
            key, place = _text(legacy["state"]["key"].astype("<u4")), legacy["state"]["pos"]
            states["numpy"] = [key, place, legacy["has_gauss"], legacy["gauss"]]
        return states | {name: _text(own.get_state().numpy()) for name, own in self._torch.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            if name == "random":
                random.setstate((3, tuple(_array(state[0], "<u4").tolist()), state[1]))
            elif name == "numpy":
                key, place, has_gauss, gauss = state
                np.random.set_state(("MT19937", _array(key, "<u4"), place, has_gauss, gauss))
            else:
                self._torch[name].set_state(torch.tensor(_array(state, "u1"), device="cpu"))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undo whatever the block draws."""
        before = self.capture()
        try:
            yield
        finally:
            self.restore(before)

    @contextlib.contextmanager
    def watched(self, used: States) -> Iterator[None]:
        """Put in ``used`` the earlier states of those that the block draws from."""
        before = self.capture()
        yield
        used.update(
            (name, before[name]) for name, now in self.capture().items() if now != before[name]
        )


def just_seeded() -> bool:
    """Whether nothing has been drawn from torch's global generator since its seed."""
    seeded = torch.Generator().manual_seed(torch.initial_seed())
    return torch.equal(seeded.get_state(), torch.get_rng_state())


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
