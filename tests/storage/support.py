"""Files to serve, and looks into a cache folder."""

import os
import random
import sys
import threading
from importlib import import_module
from pathlib import Path

from aloader.storage import Storage, find_files
from tests.support import eventually

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

QUICK = {"retry_config": {"max_retries": 3, "backoff": {"init_backoff": 0}}}
"""``storage_options`` that try four times, with no pause."""


def as_s3(url):
    """``storage_options`` with which a web server's folders are buckets."""
    return {"endpoint": url, "access_key_id": "id", "secret_access_key": "key", "region": "here"}


def noise(path, size, seed=0):
    """Write that many random bytes, by a rename and with a time of their own, and return them."""
    data = random.Random(f"{path.name} {seed}").randbytes(size)
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(".draft")).write_bytes(data)
    os.utime(draft, (1_700_000_000 + seed,) * 2)
    draft.replace(path)
    return data


def files_of(source, storage_options=None, **options):
    storage = Storage(storage_options={**QUICK, **(storage_options or {})}, **options)
    return find_files(source, storage, lambda suffix: suffix == ".tar")


def file_at(source, storage_options=None, **options):
    [file] = files_of(source, storage_options, **options)
    return file


def whole(file):
    with file.open() as stream:
        return stream.read()


def entries(cache_dir):
    return sorted(Path(cache_dir).glob("entries/*/" + "?" * 40))


def stored_bytes(cache_dir):
    return sum(path.stat().st_size for path in Path(cache_dir).glob("entries/*/*"))


def drafts(cache_dir):
    return sorted(Path(cache_dir).glob("drafts/*"))


def finish_reading_ahead():
    _outlast("aloader-read-ahead")


def finish_fetching():
    """A read of several chunks may return before a request that it began in the background."""
    _outlast("aloader-fetch")


def _outlast(name):
    eventually(lambda: all(thread.name != name for thread in threading.enumerate()))
