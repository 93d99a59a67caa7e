"""Each page is checked before its use, also where few of them are remembered."""

import contextlib

import numpy as np
import pytest

from aloader.errors import DataError
from aloader.prepare import pages
from aloader.prepare.pages import PAGE, Pages, PageWriter


@pytest.mark.parametrize("remembered", [1, 7, 1000])
@pytest.mark.parametrize("together", [False, True])
def test_a_range_is_refused_just_if_it_touches_a_damaged_page(
    remembered, together, tmp_path, monkeypatch
):
    monkeypatch.setattr(pages, "_REMEMBERED", remembered)
    count, damaged = 600, 301
    with contextlib.ExitStack() as files:
        PageWriter(tmp_path / "a", files).append(np.ones(count * PAGE, np.uint8))
    with open(tmp_path / "a.values", "r+b") as file:
        file.seek(damaged * PAGE + 5)
        file.write(b"x")
    found = Pages(tmp_path / "a", count * PAGE)
    for start in [*range(1, (count - 3) * PAGE, PAGE - 1)] * 2:
        stop = start + 2 * PAGE
        touches = start < (damaged + 1) * PAGE and stop > damaged * PAGE
        with pytest.raises(DataError, match="checksum") if touches else contextlib.nullcontext():
            if together:
                found.check(np.array([start]), np.array([stop]))
            else:
                found.check_one(start, stop)
