"""torch's IterableDataset, with Hugging Face's and webdataset's as they are."""

import functools
import json
import os
import random
import tarfile

import datasets
import pytest
import torch
import webdataset
from torch.utils.data import IterableDataset, get_worker_info

import aloader
from aloader import Loader, StateError
from tests import resuming
from tests.scripts import run_script
from tests.support import lists, outcomes


def flat(batches):
    return [sample for batch in batches for sample in batch]


def epoch(loader, field=None):
    return [[int(x) for x in (batch if field is None else batch[field])] for batch in loader]


def assert_resumes(fresh, steps, field=None):
    """From ``steps`` batches into the second epoch, in a new loader."""
    with fresh() as loader:
        first, batches = epoch(loader, field), iter(loader)
        head = epoch([next(batches) for _ in range(steps)], field)
        state = json.loads(json.dumps(loader.state_dict()))
        expected = [epoch(batches, field), epoch(loader, field)]
    with fresh() as loader:
        loader.load_state_dict(state)
        assert [epoch(loader, field), epoch(loader, field)] == expected
    assert sorted(flat(first)) == sorted(flat(head + expected[0])) == sorted(set(flat(first)))
    return flat(first), flat(head + expected[0])


def numbers(count):
    class Numbers(IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return count

        def __iter__(self):
            info = get_worker_info()
            share = range(count)[info.id :: info.num_workers] if info else range(count)
            return iter(random.Random(self.epoch).sample(share, len(share)))

    return Numbers()


def test_the_batches_are_those_of_torchs_own_loader(workers):
    dataset = numbers(11)
    expected = epoch(torch.utils.data.DataLoader(dataset, 2, num_workers=workers))
    with Loader(dataset, 2, workers=workers) as loader:
        assert epoch(loader) == expected
        assert flat(second := epoch(loader)) != flat(expected)
    assert sorted(flat(second)) == list(range(11))


def test_it_has_one_worker_by_default_and_then_a_length():
    options = {"transform": lambda _: aloader.worker_info().num_workers}
    with Loader(numbers(5), 2, **options) as loader:
        assert epoch(loader) == [[1, 1], [1, 1], [1]] and len(loader) == 3
    with pytest.raises(TypeError, match="no length"):
        len(Loader(numbers(5), workers=2))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


@pytest.mark.filterwarnings("ignore:The IterableDataset never asks")
@pytest.mark.parametrize(
    ("samples", "delivered"),
    [
        (lambda: range(8), 1),
        (lambda: (torch.full((3,), n + 0 * get_worker_info().id) for n in range(8)), 1),
        (lambda: random.sample(range(8), 8), 3),
    ],
)
def test_workers_that_give_the_same_samples_are_refused(samples, delivered):
    with Loader(Stream(samples), 4, workers=2) as loader:
        batches = iter(loader)
        for _ in range(delivered):
            next(batches)
        with pytest.raises(aloader.LoaderError, match=r"same samples.*get_worker_info"):
            next(batches)


def test_workers_whose_samples_only_look_alike_are_not():
    with Loader(Stream(lambda: [0] * (4 + 0 * get_worker_info().id)), 2, workers=2) as loader:
        assert epoch(loader) == [[0, 0]] * 4


def test_workers_learn_of_ranks_that_start_after_them(monkeypatch):
    with Loader(Stream(lambda: [int(os.environ.get("RANK", -1))]), 1) as loader:
        assert epoch(loader) == [[-1]]
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert epoch(loader) == [[1]]


class Shared(IterableDataset):
    def __init__(self):
        self.numbers = iter(range(40))

    def __iter__(self):
        yield from iter(self.numbers.__next__, None)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Loader, {"workers": 0}),
        (Loader, {"workers": 0, "device": "cpu"}),
        (Loader, {"workers": 1}),
        (aloader.DataLoader, {}),
        (aloader.DataLoader, {"device": "cpu"}),
    ],
)
def test_break_loses_nothing_of_an_iterator_that_the_dataset_holds(kind, options):
    with kind(Shared(), 4, **options) as loader:
        assert flat(next(iter(loader)).tolist() for _ in range(10)) == list(range(40))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("kind", [functools.partial(Loader, workers=0), aloader.DataLoader])
def test_without_workers_no_sample_is_read_before_it_is_needed(kind, drop_last):
    def taking(left):
        return Stream(lambda: (left.pop() for _ in range(len(left))))

    loader = kind(taking(list(range(20))), 4, drop_last=drop_last)
    assert flat(next(iter(loader)).tolist() for _ in range(5)) == list(range(19, -1, -1))
    for count in 8, 9:
        make = functools.partial(kind, Stream(lambda n=count: range(n)), 4, drop_last=drop_last)
        resuming.assert_resumes(make)


def test_a_data_loader_goes_on_after_an_error_as_torchs_does():
    def fails_at_five(n):
        return n + 0 // (n - 5)

    def found(kind):
        batches, seen = iter(kind(Stream(lambda: map(fails_at_five, range(16))), 4)), []
        while True:
            try:
                seen.append(next(batches).tolist())
            except ZeroDivisionError:
                seen.append(None)
            except StopIteration:
                return seen

    assert found(aloader.DataLoader) == found(torch.utils.data.DataLoader)


@pytest.mark.parametrize("kind", [functools.partial(Loader, workers=0), aloader.DataLoader])
def test_a_shuffled_hugging_face_stream_resumes_with_its_buffer(kind):
    def fresh():
        stream = datasets.Dataset.from_dict({"x": range(200)}).to_iterable_dataset(4)
        return kind(stream.shuffle(seed=0, buffer_size=50).map(dict), 10)

    assert sorted(assert_resumes(fresh, 7, "x")[1]) == list(range(200))


def test_resume_by_skipping_repeats_the_global_generators_and_transforms_nothing_skipped(gate):
    class Shuffled(IterableDataset):
        def __iter__(self):
            left = list(range(get_worker_info().id, 20, 2))
            while left:
                yield left.pop(random.randrange(len(left)))

    first, second = assert_resumes(lambda: Loader(Shuffled(), 2, transform=gate.note, workers=2), 5)
    assert first != second and len(gate.notes()) == 3 * 20 + 10 + 20


@pytest.mark.parametrize("holder", ["dataset", "iterator"])
def test_resume_through_its_own_state_reads_nothing_again(holder):
    read = []

    class Counter:
        at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

        def __next__(self):
            if self.at == 9:
                self.at = 0
                raise StopIteration
            read.append(self.at)
            self.at += 1
            return self.at - 1

    class Itself(Counter, IterableDataset):
        def __iter__(self):
            return self

    class Other(IterableDataset):
        def __iter__(self):
            return Counter()

    assert_resumes(lambda: Loader(Itself() if holder == "dataset" else Other(), 2, workers=0), 2)
    assert read[27:] == [*range(4, 9), *range(9)]


async def test_an_error_arrives_in_its_batchs_place():
    class Failing(IterableDataset):
        def __iter__(self):
            yield from range(2)
            raise KeyError("gone")

    async with Loader(Failing(), 2, workers=0) as loader:
        first, error = await outcomes(loader)
    assert first.tolist() == [0, 1] and type(error) is KeyError


def test_a_state_is_for_the_same_workers_and_what_cannot_be_honoured_is_refused():
    loader = Loader(numbers(9), 2, workers=0)
    next(iter(loader))
    with pytest.raises(StateError, match="workers=1"):
        Loader(numbers(9), 2, workers=2).load_state_dict(loader.state_dict())
    for options in {"shuffle": True}, {"distributed": True}, {"max_wait": 1}, {"sampler": [0]}:
        with pytest.raises(ValueError, match=next(iter(options))):
            Loader(numbers(9), **options)


def test_a_saved_state_always_loads():
    loader = Loader(numbers(9), 2, workers=0)
    loader.load_state_dict(
        {
            "version": 1,
            "kind": "iterable",
            "seed": 0,
            "epoch": 0,
            "offset": 1,
            "rank": 0,
            "world_size": 1,
            "workers": 1,
            "batch_size": 2,
            "drop_last": False,
            "cycle": 0,
            "turn": 1,
            "cursors": [[2, [3465843456]]],
            "sampler": [None],
            "checksum": 3496726774,
        }
    )
    assert epoch(loader) == epoch(Loader(numbers(9), 2, workers=0))[1:]


def test_hugging_face_streaming(workers):
    def fresh():
        stream = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=8)
        return Loader(stream.map(lambda row: {"n": row["n"] * 2}), 3, workers=workers)

    first, second = assert_resumes(fresh, 5, "n")
    assert sorted(first) == list(range(0, 80, 2)) and first != second


def test_a_resumed_hugging_face_epoch_can_be_read_again_in_full():
    stream = datasets.Dataset.from_dict({"n": range(9)}).to_iterable_dataset()
    loader = Loader(stream, 2, workers=0)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert flat(epoch(loader, "n")) == list(range(2, 9))
    loader.set_epoch(0)
    assert flat(epoch(loader, "n")) == list(range(9))


@pytest.fixture
def tars(tmp_path):
    for shard in range(4):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for number in range(10 * shard, 10 * shard + 10):
                (tmp_path / "member").write_text(str(number))
                tar.add(tmp_path / "member", f"{number}.cls")
    return str(tmp_path / "{0..3}.tar")


# webdataset leaves its files for the garbage collector to close.
unclosed_files = pytest.mark.filterwarnings("ignore::ResourceWarning")


@unclosed_files
def test_webdataset(tars, workers):
    def fresh():
        stream = webdataset.WebDataset(tars, shardshuffle=4, detshuffle=True, seed=3)
        return Loader(stream.compose(webdataset.detshuffle(8, 4)).decode(), 3, workers=workers)

    first, second = assert_resumes(fresh, 5, "cls")
    assert sorted(first) == list(range(40)) and first != second


@unclosed_files
def test_a_pipeline_that_does_not_repeat_itself_is_an_error_and_never_other_data(tars):
    def fresh(seed):
        stream = webdataset.WebDataset(tars, shardshuffle=False).shuffle(40, seed=seed).decode()
        return Loader(stream, 3, workers=0)

    with fresh(1) as loader, fresh(2) as resumed:
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        with pytest.raises(StateError, match="didn't repeat"):
            next(iter(resumed))


def counting_epochs():
    class Counting(IterableDataset):
        epochs = at = 0

        def state_dict(self):
            return {"epochs": self.epochs, "at": self.at}

        def load_state_dict(self, state):
            vars(self).update(state)

        def __iter__(self):
            info = get_worker_info()
            share = range(3 + 4 * info.id if info else 5)
            first = 10 * info.id if info else 0
            while self.at < len(share):
                self.at += 1
                yield 100 * self.epochs + first + self.at
            self.epochs, self.at = self.epochs + 1, 0

    return Counting()


def test_its_own_state_carries_over_from_epoch_to_epoch(workers):
    chains = [[5, 1]] if workers else None  # After one lane has ended, and between epochs.
    resuming.assert_resumes(lambda: Loader(counting_epochs(), 2, workers=workers), chains)


async def test_after_a_peek_the_next_pass_is_a_whole_one():
    async with Loader(counting_epochs(), 2, workers=0) as loader:
        await anext(aiter(loader))
        assert [n % 100 for n in flat(await lists(loader))] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("form", [lambda n: (torch.rand(3), n), lambda n: torch.full((500,), n)])
def test_without_keys_a_dataset_that_does_not_repeat_itself_is_still_caught(form):
    def fresh(seed):
        class Shuffled(IterableDataset):
            def __iter__(self):
                return map(form, random.Random(seed).sample(range(99), 99))

        return Loader(Shuffled(), 4, workers=0)

    loader, same, other = fresh(0), fresh(0), fresh(1)
    next(iter(loader))
    for resumed in same, other:
        resumed.load_state_dict(loader.state_dict())
    assert sum(1 for _ in same) == 24
    with pytest.raises(StateError, match="didn't repeat"):
        next(iter(other))


def test_workers_know_the_rank_of_torch_distributed_and_can_use_a_managers_proxy(tmp_path):
    source = """
    import multiprocessing, torch
    from torch import distributed

    class Own(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.shared["seen"] = True
            yield (distributed.get_rank(), distributed.get_world_size())

    with multiprocessing.get_context("fork").Manager() as manager:
        dataset = Own()
        dataset.shared = manager.dict()
        loader = aloader.Loader(dataset, None)
        distributed.group.WORLD = distributed.ProcessGroup(2, 3)
        with loader:
            print(*loader, dataset.shared["seen"])
    """
    assert run_script(tmp_path, source)[0] == "(2, 3) True\n"
