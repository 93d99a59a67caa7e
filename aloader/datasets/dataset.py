"""``Dataset``: the operations that every indexed dataset has."""

from __future__ import annotations

from aloader.datasets.protocol import Indexed


class Dataset(Indexed):
    """The base of every indexed dataset that aloader gives."""
