"""A local file that is replaced by one of equal size and modification time."""

import gzip
import os
import pickle
import shutil
from pathlib import Path

import pytest

from aloader import DataError
from tests.storage.support import file_at, whole

pytestmark = pytest.mark.posix


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(text, mtime=0) if path.suffix == ".gz" else text)
    os.utime(path, (1, 1))
    return path


def swap_folders(new, old):
    old.parent.rename(old.parent.with_name("gone"))
    new.parent.rename(old.parent)


def derived(file):
    with file.derived("copy", lambda out: out.write(whole(file))) as path:
        return Path(path).read_bytes()


@pytest.mark.parametrize("replace", [shutil.copy2, os.replace, swap_folders])
@pytest.mark.parametrize("name", ["a.bin", "a.bin.gz"])
def test_opening_it_again_gives_the_new_content(tmp_path, name, replace):
    path, new = write(tmp_path / "data" / name, b"old"), write(tmp_path / "new" / name, b"new")
    before = file_at(path)
    assert before.read(0, 3) == derived(before) == b"old"
    replace(new, path)
    assert file_at(path).read(0, 3) == derived(file_at(path)) == b"new"
    with pytest.raises(DataError, match="has changed since it was opened"):
        pickle.loads(pickle.dumps(before)).read(0, 3)


@pytest.mark.parametrize("replace", [shutil.copy2, os.replace])
@pytest.mark.parametrize("read", [lambda file: file.read_many([0, 1], [1, 1]), whole, derived])
def test_a_file_that_is_open_never_gives_the_other_content(tmp_path, replace, read):
    file = file_at(write(tmp_path / "a.bin", b"old"))
    file.read(0, 1)
    replace(write(tmp_path / "new", b"new"), tmp_path / "a.bin")
    with pytest.raises(DataError, match="has changed since it was opened"):
        read(file)


def test_a_backup_by_hard_links_does_not_disturb_a_file_that_is_open(tmp_path):
    file = file_at(write(tmp_path / "a.bin", b"old"))
    file.read(0, 1)
    os.link(tmp_path / "a.bin", tmp_path / "backup")
    assert file.read(0, 3) == whole(file) == b"old"
