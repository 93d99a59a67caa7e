"""How a loader finds its rank, and which options about order it refuses."""

import pytest

from aloader import BatchSampler, Loader, TokenBatches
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


def test_the_rank_is_read_at_first_use_and_then_kept(make, launch):
    batches = make(distributed=True)
    assert len(batches) == 6
    launch(1, 3)
    assert len(batches) == 2
    launch(0, 2)
    assert plain(list(batches)) == [[1], [4]]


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


def test_not_choosing_under_several_ranks_warns_once_at_the_users_line(make, launch):
    launch(1, 2)
    batches = make()
    with pytest.warns(UserWarning, match="distributed=True") as caught:
        assert plain([*batches, *batches]) == EVERYTHING * 2
    assert [warning.filename for warning in caught] == [__file__]
    assert plain(list(make(distributed=False))) == EVERYTHING


async def test_the_warning_points_at_an_async_loop_too(launch):
    launch(1, 2)
    with pytest.warns(UserWarning, match="distributed=True") as caught:
        async with MAKERS["loader"]() as loader:
            async for _ in loader:
                pass
    assert [warning.filename for warning in caught] == [__file__]


def test_a_users_sampler_under_several_ranks_does_not_warn(launch):
    launch(1, 2)
    assert plain(list(MAKERS["loader"](sampler=range(6)))) == EVERYTHING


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
        ({"sampler": [0], "shuffle": True}, "shuffle"),
        ({"sampler": [0], "even": False}, "even"),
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


def test_a_launch_after_the_first_pass_is_a_warning(monkeypatch):
    loader = Loader(range(4), 2, distributed=True, workers=0)
    list(loader)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="launched after"):
        list(loader)


def test_the_loaders_ranks_apply_to_a_batch_sampler_that_names_none():
    loader = Loader(range(4), batch_sampler=BatchSampler(4, 1), rank=1, world_size=2, workers=0)
    assert [batch.tolist() for batch in loader] == [[1], [3]]
