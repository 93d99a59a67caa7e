"""Every async test runs on two kinds of loop, and every test is checked for leaks."""

import asyncio
import gc
import inspect
import os
import sys

import hypothesis
import pytest

from tests import other_loop, resources
from tests.support import Gate, eventually

hypothesis.settings.register_profile("aloader", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("aloader")

# A marker, what it says, and whether this is such a system. Nothing else may skip a core test.
_SYSTEMS = {
    "posix": ("isn't for Windows", sys.platform != "win32"),
    "linux": ("is for Linux only", hasattr(os, "memfd_create")),
    "windows": ("is for Windows only", sys.platform == "win32"),
}


def pytest_addoption(parser):
    parser.addoption("--one-loop", action="store_true", help="use only asyncio's default loop")


def pytest_configure(config):
    config.addinivalue_line("markers", "torch: needs torch, so isn't in the core suite")
    for name, (meaning, _) in _SYSTEMS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_runtest_setup(item):
    for name, (meaning, is_here) in _SYSTEMS.items():
        if not is_here and item.get_closest_marker(name):
            pytest.skip(f"it {meaning}")


def pytest_asyncio_loop_factories(config, item):
    factories = {"asyncio": asyncio.new_event_loop}
    if not config.option.one_loop:
        factories[other_loop.NAME] = other_loop.new_event_loop
    return factories


def pytest_generate_tests(metafunc):
    """``loop_module`` is for scripts: the module whose ``run`` they call."""
    if "loop_module" in metafunc.fixturenames:
        modules = ["asyncio", pytest.param("tests.other_loop", id=other_loop.NAME)]
        metafunc.parametrize("loop_module", modules[: 1 if metafunc.config.option.one_loop else 2])


def pytest_collection_finish(session):
    gc.freeze()  # Collecting after a test need not walk through torch and the other imports.


@pytest.fixture(scope="session", autouse=True)
def _uvloop_has_made_its_process_wide_descriptors():
    other_loop.run(asyncio.sleep(0))


@pytest.fixture(autouse=True)
def _nothing_leaks():
    before = resources.held()
    yield

    def leaked():
        if resources.held() - before:
            gc.collect()
        return resources.held() - before

    # A loader that was dropped closes in the background.
    eventually(lambda: not leaked(), lambda: f"leaked: {sorted(leaked())}", timeout=10)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail an async test that leaves a task behind, which the loop's end would quietly cancel."""
    test = item.obj
    if inspect.iscoroutinefunction(test):

        async def checked(*args, **kwargs):
            await test(*args, **kwargs)
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                _, pending = await asyncio.wait(others, timeout=5)
                assert not pending

        item.obj = checked
    return (yield)


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture(params=[0, 2], ids="workers={}".format)
def workers(request):
    return request.param
