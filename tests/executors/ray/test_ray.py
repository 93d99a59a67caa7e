import sys

import pytest

from tests.executors.ray.isolation import run_isolated

pytestmark = pytest.mark.linux
_PRELUDE = """
import aloader
from tests.executors.ray.isolation import start_ray
"""


@pytest.mark.timeout(900)
def test_the_cases_pass_on_a_real_ray():
    options = ["--noconftest", "-p", "no:cacheprovider", "-o", "filterwarnings=default"]
    options += ["--verbose", "--capture=no"]  # Ray may end the process, and what was captured.
    command = [sys.executable, "-m", "pytest", "tests/executors/ray/cases.py", *options]
    status, out, err = run_isolated(command, 880)
    assert status == 0, out + err


def test_a_loader_that_is_never_closed_exits_silently():
    script = """
start_ray(2)
batches = iter(aloader.Loader(range(1000), 2, workers=aloader.RayWorkers(2)))
print(next(batches))
"""
    status, out, err = run_isolated([sys.executable, "-c", _PRELUDE + script], 150)
    assert (status, out) == (0, "[0 1]\n"), err
    assert [line for line in err.splitlines() if "authentication token" not in line] == []


@pytest.mark.parametrize("handler", ["loader.close()", "raise KeyboardInterrupt"])
def test_a_signal_in_the_middle_of_a_shutdown_neither_hangs_nor_ends_the_process(handler):
    script = f"""
import contextlib
ray = start_ray(2)
loader = aloader.Loader(range(1000), 2, workers=aloader.RayWorkers(1))
batches = iter(loader)
next(batches)

def as_the_core_worker_is_deleted(worker, name):
    if name == "core_worker":
        del type(worker).__delattr__
        print("signal")
        {handler}
    object.__delattr__(worker, name)

ray._private.worker.Worker.__delattr__ = as_the_core_worker_is_deleted
with contextlib.suppress(KeyboardInterrupt):
    ray.shutdown()
loader.close()
print("closed")
"""
    status, out, err = run_isolated([sys.executable, "-c", _PRELUDE + script], 150)
    assert (status, out) == (0, "signal\nclosed\n"), err


def test_bad_arguments_are_named():
    script = """
import pytest
for error, text, count, options in [
    (ValueError, "n must be at least 1", 0, {}),
    (TypeError, "n must be an integer", "2", {}),
    (ValueError, "max_restarts: the loader replaces", 1, {"max_restarts": 3}),
    (ValueError, "num_cpu", 1, {"num_cpu": 3}),
]:
    with pytest.raises(error, match=text):
        aloader.RayWorkers(count, **options)
print(aloader.RayWorkers(3, memory=1))
"""
    expected = (0, "RayWorkers(3, num_cpus=1, memory=1)\n", "")
    assert run_isolated([sys.executable, "-c", _PRELUDE + script], 150) == expected
