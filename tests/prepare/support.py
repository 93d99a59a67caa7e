"""Workers import this module, so it stays light."""

import numpy as np

import aloader
from tests.support import Made


def numbers(length, make=int):
    return aloader.Dataset(Made(length, make), version="1")


def stored(samples, **options):
    dataset = aloader.Dataset(samples, version="1")
    return dataset.prepare(**{"key": "stored", "workers": 0} | options)


def document(number):
    return {"ids": [number * 7 % 50_000 + n for n in range(number % 40)], "number": number}


def assert_same(found, expected):
    """In type, dtype, shape and value, all the way down."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if isinstance(expected, (np.ndarray, np.generic)):
            assert found.tobytes() == expected.tobytes()
        else:
            assert (found == expected).all()
    else:
        assert repr(found) == repr(expected)
