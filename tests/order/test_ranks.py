"""How a loader finds its rank, and which options about order it refuses."""

import array
import collections
import functools
import zlib

import numpy as np
import pytest

from aloader import BatchSampler, Loader, Shards, StateError, TokenBatches
from aloader.order.state import seal
from tests.optional import torch
from tests.resuming import plain

MAKERS = {
    "loader": lambda **options: Loader(range(6), 1, workers=0, **options),
    "batch sampler": lambda **options: BatchSampler(6, 1, **options),
    "token batches": lambda **options: TokenBatches([1] * 6, 1, **options),
}
EVERYTHING = [[index] for index in range(6)]


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


@pytest.fixture(autouse=True)
def launch(monkeypatch):
    def launch(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    launch("", "")
    return launch


def test_the_ranks_are_read_when_each_pass_begins(make, launch):
    batches = make(distributed=True)
    assert len(batches) == 6
    assert plain(list(batches)) == EVERYTHING
    launch(1, 3)
    assert len(batches) == 2
    launch(0, 2)
    assert plain(list(batches)) == [[0], [2], [4]]


def test_a_process_that_lightning_has_started_is_alone_until_its_group_is(
    make, launch, monkeypatch
):
    launch("", 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert len(make(distributed=True)) == 6


SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "3", "SLURM_PROCID": "0"}
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SBATCH, EVERYTHING),
        (SRUN, [[2], [5]]),
        (SRUN | {"WORLD_SIZE": "3"}, [[2], [5]]),
        (SRUN | {"SLURM_PTY_PORT": "4000"}, EVERYTHING),
        (SRUN | {"SLURM_PTY_PORT": "4000", "PMI_RANK": "0", "PMI_SIZE": "3"}, EVERYTHING),
        (SRUN | OPEN_MPI, [[1], [4]]),
        (SRUN | OPEN_MPI | {"RANK": "0", "WORLD_SIZE": "3"}, [[0], [3]]),
        ({"PMI_RANK": "1", "PMI_SIZE": "3"}, [[1], [4]]),
        ({"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "3"}, [[1], [4]]),
    ],
)
def test_the_innermost_launcher_names_the_rank(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert plain(list(MAKERS["loader"](distributed=True))) == expected


@pytest.mark.torch
def test_torch_distributed_comes_before_the_environment(make, launch, monkeypatch):
    launch(0, 3)
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert plain(list(make(distributed=True))) == [[1], [3], [5]]


def test_given_ranks_come_before_both(make, launch):
    launch(0, 2)
    assert plain(list(make(distributed=True, rank=2, world_size=3))) == [[2], [5]]


def test_with_no_launch_distributed_gives_everything(make):
    assert plain(list(make(distributed=True))) == EVERYTHING


def test_an_environment_that_names_no_rank_is_an_error_only_where_it_was_asked_for(make, launch):
    launch(2, 2)
    with pytest.raises(ValueError, match="RANK='2' and WORLD_SIZE='2'"):
        list(make(distributed=True))
    assert plain(list(make())) == EVERYTHING


def test_not_choosing_under_several_ranks_is_refused(make, launch):
    early = make()
    launch(1, 2)
    for batches in lambda: early, make:
        with pytest.raises(
            ValueError, match=r"one of 2 ranks.*distributed=True.*distributed=False"
        ):
            list(batches())
    assert plain(list(make(distributed=False))) == EVERYTHING


@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": range(6), "sampler": [0, 1]},
        {"dataset": range(6), "batch_sampler": [[0, 1]]},
        {"dataset": Shards([range(6)], iter)},
    ],
)
def test_plain_lists_and_shards_need_an_answer_too(launch, arguments):
    launch(1, 2)
    with pytest.raises(ValueError, match="distributed=True"):
        Loader(**arguments)


class Own:
    def __iter__(self):
        return iter(range(6))


class Shared(Own):
    num_replicas = 2


class Around:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return ([index] for index in self.sampler)


def test_a_sampler_object_and_a_live_source_need_no_answer(launch):
    launch(1, 2)
    assert plain(list(MAKERS["loader"](sampler=Own()))) == EVERYTHING
    assert plain(list(Loader(Own(), workers=0))) == EVERYTHING


def test_a_sampler_that_splits_itself_is_left_and_any_other_refused(launch):
    launch(1, 2)
    make = functools.partial(MAKERS["loader"], distributed=True)
    assert plain(list(make(sampler=Shared()))) == EVERYTHING
    assert plain(list(make(batch_sampler=Around(Shared())))) == EVERYTHING
    assert plain(list(make(batch_sampler=BatchSampler(6, 1, distributed=True)))) == EVERYTHING[1::2]
    unbatched = Loader(np.arange(6), None, sampler=BatchSampler(6, 1), distributed=True, workers=0)
    assert plain(list(unbatched)) == EVERYTHING[1::2]
    for given in {"sampler": Own()}, {"batch_sampler": Around(Own())}, {"batch_sampler": [[0]]}:
        with pytest.raises(ValueError, match="can't split this"):
            make(**given)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda _: range(0, 40, 2)])
def test_a_sequence_of_indices_is_split_and_resumes_on_other_ranks(kind, shuffle):
    def ranks(count):
        options = {"sampler": kind(range(0, 40, 2)), "shuffle": shuffle, "workers": 0}
        return [Loader(range(40), 2, rank=n, world_size=count, **options) for n in range(count)]

    first, later = ranks(2), ranks(3)
    found = [next(iter(loader)).tolist() for loader in first]
    for loader in later:
        loader.load_state_dict(first[0].state_dict())
        found += plain(list(loader))
    indices = [index for batch in found for index in batch]
    assert sorted(indices) == list(range(0, 40, 2))
    assert (indices[:4] != [0, 2, 4, 6]) == shuffle


def test_a_sequence_may_hold_any_keys_and_change_between_epochs():
    keys = ["b", "a"]
    loader = Loader({"a": 1, "b": 2}, sampler=keys, workers=0)
    next(batches := iter(loader))
    state = loader.state_dict()
    assert plain(list(batches)) == [[1]]
    keys.insert(0, "a")
    assert (len(loader), plain(list(loader))) == (3, [[1], [2], [1]])
    with pytest.raises(StateError, match="indices"):
        loader.load_state_dict(state)


def test_fewer_samples_than_ranks_are_repeated_only_for_equal_steps():
    def batches(length, **options):
        return [
            plain(list(Loader(range(length), 4, rank=rank, world_size=3, workers=0, **options)))
            for rank in range(3)
        ]

    assert batches(2) == [[[0]], [[1]], [[0]]]
    assert batches(2, even=False) == [[[0]], [[1]], []]
    assert batches(0, shuffle=True) == [[], [], []]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rank": 0}, "world_size"),
        ({"world_size": 2}, "rank"),
        ({"rank": -1, "world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 0}, "world_size"),
        ({"distributed": False, "rank": 0, "world_size": 2}, "distributed"),
        ({"distributed": "auto"}, "distributed"),
        ({"batch_size": None, "drop_last": True}, "drop_last"),
        ({"sampler": 3}, "sampler"),
        ({"sampler": Own(), "shuffle": True}, "shuffle"),
        ({"sampler": Own(), "even": False}, "even"),
        ({"sampler": BatchSampler(6, 2)}, "batch_sampler"),
        ({"batch_sampler": [[0]], "sampler": [0]}, "sampler"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_size"),
        ({"batch_sampler": [[0]], "drop_last": True}, "drop_last"),
        ({"batch_sampler": [[0]], "shuffle": True}, "shuffle"),
        ({"batch_sampler": BatchSampler(6, 2), "seed": 1}, "seed"),
        (
            {"batch_sampler": BatchSampler(6, 2, distributed=False), "distributed": True},
            "distributed",
        ),
        (
            {
                "batch_sampler": TokenBatches([1] * 6, 1, distributed=False),
                "rank": 0,
                "world_size": 2,
            },
            "rank",
        ),
        ({"batch_sampler": TokenBatches([1] * 7, 1)}, "7 samples"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        Loader(range(6), **options)


def test_the_loaders_ranks_apply_to_a_batch_sampler_that_names_none():
    loader = Loader(range(4), batch_sampler=BatchSampler(4, 1), rank=1, world_size=2, workers=0)
    assert [batch.tolist() for batch in loader] == [[1], [3]]


@pytest.mark.parametrize("kind", [collections.deque, functools.partial(array.array, "i")])
def test_any_sequence_of_indices_is_split(kind):
    loader = Loader(range(6), sampler=kind([5, 4, 3, 2]), rank=1, world_size=2, workers=0)
    assert plain(list(loader)) == [[4], [2]]


def test_an_epoch_that_version_1_began_over_a_list_stays_unsplit():
    fields = {"version": 1, "seed": 0, "epoch": 0, "offset": 1, "length": 6, "world_size": 2}
    state = seal("sampler", fields | {"drawn": zlib.crc32(b"5,"), "generator": None})
    for expected in [4], [3], [2], [4]:
        loader = Loader(range(6), sampler=[5, 4, 3, 2], rank=1, world_size=2, workers=0)
        loader.load_state_dict(state)
        assert next(iter(loader)).tolist() == expected
        state = loader.state_dict()
