"""Handwritten digits as PNG files, and a small NumPy classifier, for the other examples.

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak (1998), from the UCI Machine Learning Repository: 1,797 images of 8 by 8 pixels.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 8


def write_digits(root: str | Path) -> None:
    """Write each digit to `root/<label>/<number>.png`."""
    # Imported here because it is slow, and workers that import this module don't need it.
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    for number, (image, label) in enumerate(zip(images, digits.target, strict=True)):
        folder = Path(root, str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number:04}.png")


def features(image: np.ndarray) -> np.ndarray:
    """Turn a `uint8` image into the model's input: a flat vector in [-1, 1]."""
    return image.reshape(-1).astype(np.float32) / 127.5 - 1


class Model:
    """A network with one hidden layer, trained by gradient descent with momentum."""

    def __init__(self, inputs: int, classes: int, hidden: int = 128, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.weights = [
            rng.standard_normal((inputs, hidden), np.float32) / inputs**0.5,
            np.zeros(hidden, np.float32),
            rng.standard_normal((hidden, classes), np.float32) / hidden**0.5,
            np.zeros(classes, np.float32),
        ]
        self._velocities = [np.zeros_like(weight) for weight in self.weights]

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The most likely label of each row."""
        labels: np.ndarray = self._forward(x)[1].argmax(axis=1)
        return labels

    def step(self, x: np.ndarray, labels: np.ndarray, rate: float = 0.02) -> float:
        """Learn from one batch, and return its cross-entropy loss."""
        hidden, log_probabilities = self._forward(x)
        rows = np.arange(len(x))
        d_logits = np.exp(log_probabilities)
        d_logits[rows, labels] -= 1
        d_logits /= len(x)
        d_hidden = d_logits @ self.weights[2].T * (hidden > 0)
        gradients = [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)]
        for weight, velocity, gradient in zip(
            self.weights, self._velocities, gradients, strict=True
        ):
            velocity *= 0.9
            velocity += gradient
            weight -= rate * velocity
        return float(-log_probabilities[rows, labels].mean())

    def _forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        w1, b1, w2, b2 = self.weights
        hidden = np.maximum(x @ w1 + b1, 0)
        logits = hidden @ w2 + b2
        logits -= logits.max(axis=1, keepdims=True)
        return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
