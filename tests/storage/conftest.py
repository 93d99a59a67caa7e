import contextlib
import types
import uuid

import obstore.store
import pytest

from aloader.storage import client, retries
from tests.storage.servers import Bucket, WebServer, moto_server


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """The default cache folder, which is new for each test and outside its `tmp_path`."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ALOADER_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session", autouse=True)
def _obstore_has_made_its_process_wide_descriptors():
    obstore.store.MemoryStore().put("a", b"")


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, which pass on a clock of their own. No server has answered yet."""
    seconds = []
    clock = types.SimpleNamespace(sleep=seconds.append, monotonic=lambda: 1 + sum(seconds))
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(client, "_answered", set())
    return seconds


@pytest.fixture
def web(tmp_path):
    """A web server for the files in `tmp_path`."""
    with WebServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="package")
def _moto():
    """It ends with this package, since other tests count the children of their process."""
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(_moto):
    with contextlib.closing(Bucket(_moto, uuid.uuid4().hex)) as made:
        yield made
