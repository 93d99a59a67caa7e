"""Which systems and kinds of loop a test runs on. Every test is checked for leaks."""

import asyncio
import gc
import inspect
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
    "linux": ("is for Linux only", resources.IS_LINUX),
    "windows": ("is for Windows only", sys.platform == "win32"),
}


def pytest_addoption(parser):
    parser.addoption(
        "--both-loops",
        choices=["none", "marked", "all"],
        default="marked",
        help="which async tests also run on the other kind of event loop",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "torch: needs torch, so isn't in the core suite")
    config.addinivalue_line("markers", "both_loops: depends on the kind of the caller's loop")
    # Hypothesis looks for what refers to its generator, and can't see objects that are frozen.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    for name, (meaning, _) in _SYSTEMS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_runtest_setup(item):
    for name, (meaning, is_here) in _SYSTEMS.items():
        if not is_here and item.get_closest_marker(name):
            pytest.skip(f"it {meaning}")


def _on_both_loops(config, test):
    choice = config.option.both_loops
    return choice == "all" or (choice == "marked" and test.get_closest_marker("both_loops"))


def pytest_asyncio_loop_factories(config, item):
    factories = {"asyncio": asyncio.new_event_loop}
    if _on_both_loops(config, item):
        factories[other_loop.NAME] = other_loop.new_event_loop
    return factories


def pytest_generate_tests(metafunc):
    """``loop_module`` is for scripts: the module whose ``run`` they call."""
    if "loop_module" in metafunc.fixturenames:
        modules = ["asyncio", pytest.param("tests.other_loop", id=other_loop.NAME)]
        both = _on_both_loops(metafunc.config, metafunc.definition)
        metafunc.parametrize("loop_module", modules if both else modules[:1])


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
