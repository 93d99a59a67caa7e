"""Checksums of samples, which tell whether a stream came out the same when it was read again."""

from __future__ import annotations

import hashlib
import os
import pickle
import zlib
from typing import Any

import numpy as np

from aloader.batch import tensors, tree


def of_identity(samples: list[Any]) -> int:
    """Of the samples' keys; else their labels and text, which augmentation spares; else arrays.

    This is a stored format.
    """
    if all(type(sample) is dict and "__key__" in sample for sample in samples):
        samples = [sample["__key__"] for sample in samples]
    labels, arrays, _ = _extracts(samples)
    return zlib.crc32(b",".join(labels or arrays))


def of_content(sample: Any) -> int:
    labels, arrays, others = _extracts(sample)
    return zlib.crc32(b",".join(labels + arrays + others))


def of_everything(sample: Any) -> int:
    """Equal for two samples only if they are."""
    digest = hashlib.blake2b(digest_size=16)

    def note(leaf: Any) -> Any:
        try:
            digest.update(pickle.dumps(tensors.to_array(leaf) if tensors.is_plain(leaf) else leaf))
        except Exception:
            digest.update(os.urandom(16))
        return leaf

    tree.map_leaves(note, sample)
    return int.from_bytes(digest.digest())


def _extracts(samples: Any) -> tuple[list[bytes], list[bytes], list[bytes]]:
    labels: list[bytes] = []
    arrays: list[bytes] = []
    others: list[bytes] = []

    def note(leaf: Any) -> Any:
        array = tensors.to_array(leaf) if tensors.is_plain(leaf) else leaf
        if isinstance(leaf, (int, np.integer)):
            labels.append(b"%d" % leaf)
        elif isinstance(leaf, (str, bytes)):
            labels.append(
                leaf[:256].encode(errors="replace") if isinstance(leaf, str) else leaf[:256]
            )
            if len(leaf) > 256:
                others.append(b"%d" % len(leaf))
        elif isinstance(array, np.ndarray) and not array.dtype.hasobject:
            arrays.append(np.asarray(array.flat[:: max(1, array.size // 64)]).tobytes())
        elif isinstance(leaf, (float, np.floating)):
            others.append(b"%a" % float(leaf))
        return leaf

    tree.map_leaves(note, samples)
    return labels, arrays, others
