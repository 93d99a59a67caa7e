"""What the tests of tables share."""

import contextlib
import itertools
from unittest import mock

from aloader.datasets.formats.csv import scan as csv_scan
from aloader.datasets.formats.text import lines as text_lines

_numbers = itertools.count()


def saved(folder, data, suffix=".csv"):
    """A new file each time, so that a property test's examples don't share an index."""
    path = folder / f"{next(_numbers)}{suffix}"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@contextlib.contextmanager
def chunks_of(size):
    with (
        mock.patch.object(text_lines, "_CHUNK_BYTES", size),
        mock.patch.object(text_lines, "_START_BYTES", max(size, 16)),
        mock.patch.object(csv_scan, "_PIECE_BYTES", size),
    ):
        yield


def exactly(rows):
    """For comparisons that tell 1 from 1.0 and True, mind the keys' order, and equate NaNs."""
    return [repr(row) for row in rows]
