import pytest
from hypothesis import given, strategies as st

from aloader.storage.strings import PackedStrings


@given(st.lists(st.binary()))
def test_packed_strings_index_like_the_list(strings):
    packed = PackedStrings(strings)
    count = len(strings)
    assert len(packed) == count
    assert [packed[index] for index in range(-count, count)] == strings * 2
    for index in (count, -count - 1):
        with pytest.raises(IndexError):
            packed[index]
