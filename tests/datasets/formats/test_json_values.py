import json

import pytest
from hypothesis import given, strategies as st

from aloader.datasets.formats.json_values import parse_json
from aloader.datasets.formats.limits import MAX_NESTING

awkward_text = st.text(st.sampled_from('[]{}"\\,:\n\u2028é😀a'), max_size=8) | st.text(max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=8,
)


def depth(value):
    if isinstance(value, (list, dict)):
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0


@given(values, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.booleans())
def test_values_are_those_of_the_standard_library(value, encoding, escaped):
    assert parse_json(json.dumps(value, ensure_ascii=escaped).encode(encoding)) == value


@given(values, awkward_text)
def test_the_limit_on_nesting_is_exact_whatever_the_strings_hold(value, text):
    while depth(value) < MAX_NESTING:
        value = [text, value] if depth(value) % 2 else {text: value}
    assert parse_json(json.dumps(value).encode()) == value
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        parse_json(json.dumps([value]).encode())


def test_many_shallow_lists_are_not_deep():
    assert parse_json(json.dumps([[1]] * 1000).encode()) == [[1]] * 1000


@pytest.mark.parametrize(
    "data", [b"", b"{", b'"\xff"', b"1 2", b"[" * 10**6, b"9" * 10**4], ids=len
)
def test_every_refusal_is_a_value_error(data):
    with pytest.raises(ValueError):
        parse_json(data)
