"""Workers' log records reach the handlers that the program has set up."""

import logging
import os

import pytest

import aloader
from tests.support import Made


def logs(index):
    logger = logging.getLogger("data.reader")
    logger.debug("below the level")
    logger.info("sample %d of %s", index, (each for each in ()).__name__, extra={"shard": 3})
    try:
        raise KeyError("missing")
    except KeyError:
        logger.exception("skipped")
    return index


def marks(record):
    record.msg = f"> {record.msg}"
    return True


LOADERS = [
    pytest.param(lambda data, init: aloader.Loader(data, workers=1, worker_init=init), id="Loader"),
    pytest.param(
        lambda data, init: aloader.DataLoader(data, num_workers=1, worker_init_fn=init),
        id="DataLoader",
        marks=pytest.mark.torch,
    ),
]


@pytest.mark.parametrize("load", LOADERS)
def test_each_record_comes_once_under_the_programs_levels_and_filters(load, tmp_path, monkeypatch):
    handler = logging.FileHandler(tmp_path / "log")
    handler.setFormatter(logging.Formatter("%(message)s %(shard)s", defaults={"shard": "-"}))
    parent, child = logging.getLogger("data"), logging.getLogger("data.reader")
    monkeypatch.setattr(parent, "handlers", [handler])
    monkeypatch.setattr(child, "filters", [marks])
    parent.setLevel(logging.INFO)
    try:
        with load(Made(1, logs), lambda _: logging.getLogger("data").info("started")) as loader:
            list(loader)
    finally:
        parent.setLevel(logging.NOTSET)
        handler.close()
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[:3] == ["started -", "> sample 0 of <genexpr> 3", "> skipped -"]
    assert lines[3].startswith("Traceback") and lines[-1] == "KeyError: 'missing'"
    assert sum("skipped -" in line for line in lines) == 1


def logs_and_dies(_):
    logging.getLogger("data").error("no licence for %s", "x" * 100_000)
    os._exit(3)


@pytest.mark.parametrize("load", LOADERS)
def test_a_record_comes_from_a_worker_that_never_gets_ready(load, caplog):
    with load(Made(1), logs_and_dies) as loader, pytest.raises(aloader.WorkerDied):
        list(loader)
    assert f"no licence for {'x' * 100_000}" in caplog.messages
