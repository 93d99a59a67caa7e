"""torch, or None where the core suite runs without it. A test that uses it is marked ``torch``."""

import importlib.util

import pytest

torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None


def stateful():
    """torchdata's samplers."""
    return importlib.import_module("torchdata.stateful_dataloader.sampler")


def with_torch(*values, id=None):
    """A test's parameters that need torch. They must not touch it until the test runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.torch)
