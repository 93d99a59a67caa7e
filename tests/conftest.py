"""Every async test runs on stock asyncio and on uvloop, and every test is checked for leaks."""

import asyncio
import gc
import inspect

import hypothesis
import pytest
import uvloop

from tests import resources
from tests.support import Gate, eventually

hypothesis.settings.register_profile("aloader", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("aloader")


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


def pytest_collection_finish(session):
    gc.freeze()  # Collecting after a test need not walk through torch and the other imports.


@pytest.fixture(scope="session", autouse=True)
def _uvloop_has_made_its_process_wide_descriptors():
    uvloop.run(asyncio.sleep(0))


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


@pytest.fixture(params=["asyncio", "uvloop"])
def loop_module(request):
    """For scripts: the module whose ``run`` they call."""
    return request.param
