"""A lock has one holder at a time, and leaves no file."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from aloader.storage.locks import locked


def test_threads_take_turns_and_leave_no_file(tmp_path):
    path, holders = str(tmp_path / "a.lock"), []

    def hold(number):
        with locked(path), locked(path, wait=False) as again:
            holders.append(number)
            time.sleep(0.001)
            assert (again, holders) == (False, [number])
            holders.clear()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hold, range(100)))
    assert not os.path.exists(path)


@pytest.mark.posix
def test_a_file_that_was_renamed_while_it_was_being_locked_is_not_the_lock(tmp_path, monkeypatch):
    """That is how NFS removes a file that is open."""
    import fcntl

    path, flock = str(tmp_path / "a.lock"), fcntl.flock

    def rename_first(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        os.rename(path, tmp_path / ".nfs1")
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", rename_first)
    with locked(path), locked(path, wait=False) as again:
        assert not again
