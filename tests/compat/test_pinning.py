"""``pin_memory=True`` beside torch's own, with a stand-in for the accelerator."""

import dataclasses
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from aloader import DataLoader
from tests.compat.support import Stream, augmented, draws, exact, seed_all
from tests.devices.fake_accelerator import FakeAccelerator
from tests.faults import send_by_value
from tests.scripts import run_script
from tests.support import Made, collect

send_by_value(__name__)


class Pinned(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.fixture
def fake(monkeypatch):
    fake = FakeAccelerator("xpu")
    fake.install(monkeypatch)

    def pin_memory(tensor, device=None):
        fake.use("pin_memory")
        if tensor.numel() and tensor.flatten()[0] == -1:
            raise RuntimeError("out of pinned memory")
        return tensor.clone().as_subclass(Pinned)

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    fake.set_device(2)
    yield fake
    torch.set_num_threads(torch.get_num_threads())  # For the threads of later tests.
    assert (fake.faults, fake.contexts) == ([], {2})


@dataclasses.dataclass
class PinsItself:
    wanted: torch.Tensor
    unwanted: torch.Tensor

    def pin_memory(self):
        return "pinned", self.wanted.pin_memory(), self.unwanted


def mixed(samples):
    numbers = torch.tensor(samples)
    return {
        "large": numbers.repeat(5000),
        "nested": [numbers, (numbers.float(), "text")],
        "array": np.array(samples),
        "own": PinsItself(numbers, numbers),
    }


def pinning_threads(fake):
    return {call.thread.name for call in fake.calls if call.name == "pin_memory"}


@pytest.mark.parametrize("dataset", [range(10), Stream(10)], ids=["indexed", "iterable"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_it_pins_what_torch_pins(fake, dataset, num_workers):
    theirs = list(data.DataLoader(dataset, 4, collate_fn=mixed, pin_memory=True))
    assert type(theirs[0]["large"]) is type(theirs[0]["own"][1]) is Pinned
    fake.calls.clear()
    options = {"collate_fn": mixed, "pin_memory": True, "num_workers": num_workers}
    with DataLoader(dataset, 4, **options) as loader:
        assert exact(list(loader)) == exact(list(loader)) == exact(theirs)
    assert pinning_threads(fake) == {"aloader-copy" if num_workers else "MainThread"}
    assert len(fake.names("set_device")) == 2 * num_workers  # The second pass started nothing.


def test_without_workers_it_reads_no_further_ahead_than_torch(fake):
    def run(kind):
        seed_all(0)
        return [(exact(batch), draws()) for batch in kind(Made(6, augmented), 2, pin_memory=True)]

    assert run(DataLoader) == run(data.DataLoader)


async def test_async_for_pins_off_the_loop(fake):
    async with DataLoader(range(4), 2, pin_memory=True) as loader:
        assert [type(batch) for batch in await collect(loader)] == [Pinned] * 2
    assert threading.current_thread().name not in pinning_threads(fake)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_failure_to_pin_is_that_batchs_error_and_a_state_tries_it_again(fake, num_workers):
    with DataLoader([0, -1, 2, 3], pin_memory=True, num_workers=num_workers) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0]
        with pytest.raises(RuntimeError, match="out of pinned memory"):
            next(batches)
        state = loader.state_dict()
        assert next(batches).tolist() == [2]
        loader.load_state_dict(state)
        batches = iter(loader)
        with pytest.raises(RuntimeError, match="out of pinned memory"):
            next(batches)
        assert [batch.item() for batch in batches] == [2, 3]


def test_a_ctrl_c_while_pinning_loses_no_batch(fake):
    interruptions = [KeyboardInterrupt()]

    class Interrupted(list):
        def pin_memory(self):
            if self == [1] and interruptions:
                raise interruptions.pop()
            return self

    with DataLoader(range(3), collate_fn=Interrupted, pin_memory=True) as loader:
        with pytest.raises(KeyboardInterrupt):
            list(loader)
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == [[1], [2]]


@pytest.mark.parametrize(("num_workers", "bottleneck"), [(0, "collate"), (1, "copy")])
def test_stats_count_the_pinning(fake, num_workers, bottleneck):
    class Slow(list):
        def pin_memory(self):
            time.sleep(0.05)

    options = {"collate_fn": Slow, "pin_memory": True, "num_workers": num_workers}
    with DataLoader(range(20), **options) as loader:
        list(loader)
        stats = loader.stats()
    assert stats.bottleneck == bottleneck
    assert ("in place of pin_memory" in stats.advice) == (bottleneck == "copy")


def test_the_consumers_thread_keeps_its_number_of_threads(tmp_path):
    source = """
        import torch

        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda: torch.device("xpu")
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda index: None
        with aloader.DataLoader(["text"], pin_memory=True) as loader:
            assert run(collect(loader)) == [["text"]]
        assert torch.get_num_threads() == 2
        """
    run_script(tmp_path, source, env={"OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "false"})


def test_a_device_takes_its_place(fake):
    with DataLoader(range(4), 2, pin_memory=True, device="xpu") as loader:
        assert [str(batch.device) for batch in loader] == ["xpu:2"] * 2
    assert pinning_threads(fake) == set()


def test_nothing_is_pinned_for_mps(fake):
    fake.kind = "mps"
    with DataLoader(range(4), 2, pin_memory=True) as loader:
        assert [type(batch) for batch in loader] == [torch.Tensor] * 2
