"""Accelerate's scenarios."""

import contextlib
import gc
import json
import pickle
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
from torch.utils import data

import aloader
from aloader import DataLoader, Loader
from aloader.integrations.accelerate import prepare
from tests.integrations.launch import expect, run_program
from tests.integrations.support import (
    Overtaken,
    Rows,
    Stream,
    Unsized,
    drawn,
    indices,
    of_all_ranks,
    rank,
    read_shard,
    seed_all,
)

warnings.filterwarnings("error", "set_epoch|A new loop|.*holds no state")


def accelerator_of(accumulate=2, **config):
    config = accelerate.DataLoaderConfiguration(**config)
    options = {"gradient_accumulation_steps": accumulate, "dataloader_config": config}
    return accelerate.Accelerator(cpu=True, **options)


def train(make, *, save=False, resume=None, validate=None, **config):
    """Each step's epoch, whether it applied its gradients, and its batch."""
    seed_all(rank() + (100 if resume else 0))  # A resumed run can't lean on its seed.
    accelerator, seen = accelerator_of(**config), []
    with prepare(accelerator, make()) as loader:
        validation = prepare(accelerator, validate()) if validate else ()
        if resume:
            accelerator.load_state(resume)
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                with accelerator.accumulate():
                    torch.rand(1)  # As dropout does.
                    seen.append([epoch, accelerator.sync_gradients, batch.tolist()])
                if save and epoch < 2:
                    accelerator.save_state(str(len(seen)))
            for _ in validation:
                pass
    accelerator.wait_for_everyone()
    return seen


def check_resumes(make, steps=3, only=None, **config):
    unbroken = train(make, save=True, **config)
    applied = [at % 2 == 1 or at == steps - 1 for at in range(steps)]
    expect([each[:2] for each in unbroken], [[e, a] for e in range(3) for a in applied], "steps")
    for done in only or range(1, 2 * steps + 1):
        expect(train(make, resume=str(done), **config), unbroken[done:], f"{done} with {config}")
    return unbroken


def gathered(loader, **config):
    accelerator = accelerator_of(**config)
    with prepare(accelerator, loader) as prepared:
        return indices([accelerator.gather_for_metrics(batch).tolist() for batch in prepared])


def split(length, size=2, **options):
    return Loader(Rows(length, drawn), size, **{"distributed": True, "workers": 0} | options)


def check_gathers_out_of_order(ranks):
    """The short last step arrives first. On two ranks, it has a repeat."""
    for kind in DataLoader, Loader:
        rows = Overtaken(3 * ranks + 1, slow=3 * rank() + 2)
        if kind is Loader:
            given = Loader(rows, 3, distributed=True, workers=0, ordered=False)
        else:
            given = DataLoader(rows, 3, num_workers=1, in_order=False)
        accelerator, steps = accelerator_of(), []
        with prepare(accelerator, given) as loader:
            for batch in loader:
                rows.word.touch()
                steps.append(indices([accelerator.gather_for_metrics(batch).tolist()]))
        expect(steps, [[3 * ranks], list(range(3 * ranks))], kind)


def alone_the_guides_program_runs():
    expect(run_program("Accelerate")["loader"].epoch, 3)


def alone_a_plain_prepare_says_that_it_drops_aloader():
    with pytest.warns(UserWarning, match=r"aloader\.integrations\.accelerate\.prepare"):
        theirs = accelerator_of().prepare(DataLoader(range(4), 2))
    expect([batch.tolist() for batch in theirs], [[0, 1], [2, 3]])
    with warnings.catch_warnings(action="error"):
        ours = prepare(accelerator_of(), DataLoader(range(4), 2))
    expect(type(ours.loader), DataLoader)
    with pytest.raises(AttributeError, match="leave out skip_first_batches"):
        accelerate.skip_first_batches(ours, 1)


def alone_each_kind_of_loader_resumes_and_ends_its_accumulation():
    check_resumes(lambda: DataLoader(Rows(6), 2, shuffle=True))
    check_resumes(lambda: DataLoader(Rows(6), 2, shuffle=True), use_seedable_sampler=True)
    check_resumes(lambda: DataLoader(Rows(6), 2, sampler=Unsized()))
    check_resumes(lambda: DataLoader(Stream(6), 2))
    check_resumes(lambda: split(5, shuffle=True))
    check_resumes(lambda: Loader(Stream(6), 2, workers=0))
    check_resumes(lambda: Loader(aloader.Shards([0], read_shard), 1, workers=0), 4)


def check_validation_moves_nothing(ranks):
    def training():
        return DataLoader(Rows(6 * ranks), 2, shuffle=True)

    for make in (
        lambda: DataLoader(range(4), 2),
        lambda: DataLoader(Stream(4), 2),
        lambda: DataLoader(range(4), 2, sampler=range(4)),
        lambda: DataLoader(range(4), batch_sampler=[[0, 1], [2, 3]]),
    ):
        check_resumes(training, only=[2, 3], validate=make)


def alone_it_resumes_without_the_validation_that_follows_a_save():
    check_validation_moves_nothing(1)


def ranks_resume_without_the_validation_that_follows_a_save():
    check_validation_moves_nothing(2)


def alone_loaders_that_keep_their_order_still_have_seeds_of_their_own():
    def passes():
        seed_all(0)
        loaders = prepare(accelerator_of(), *(DataLoader(Rows(2), 2, num_workers=1) for _ in "ab"))
        return [str(batch.tolist()) for each in loaders for _ in range(2) for batch in each]

    expect(len(set(first := passes())), 4)
    expect(passes(), first)


def alone_seeding_before_a_pass_repeats_it():
    def seeded(loader):
        torch.manual_seed(0)
        return [batch.tolist() for batch in loader]

    given = DataLoader(Rows(2), 2, num_workers=1)
    prepared = prepare(accelerator_of(), given)
    expect([seeded(prepared), seeded(prepared)], [seeded(given)] * 2)


def alone_a_live_source_ends_its_accumulation_and_loses_nothing():
    accelerator = accelerator_of()
    loader = prepare(accelerator, Loader(iter(range(5)), 1, workers=0))
    expect(next(iter(loader)).tolist(), [0])
    accelerator.save_state("live")
    ends = [(batch.item(), accelerator.gradient_state.end_of_dataloader) for batch in loader]
    expect(ends, [(1, False), (2, False), (3, False), (4, True)])


def alone_batches_are_on_the_accelerators_device():
    given = Loader(range(4), 2, workers=0)
    expect(type(next(iter(prepare(accelerator_of(), given)))), torch.Tensor)
    expect([batch.tolist() for batch in given], [[0, 1], [2, 3]], "the given one hasn't moved")
    unplaced = accelerate.Accelerator(cpu=True, device_placement=False)
    expect(type(next(iter(prepare(unplaced, given)))).__name__, "ndarray")


def alone_each_loader_has_its_own_file_and_a_dropped_one_has_none():
    accelerator = accelerator_of()
    loaders = list(prepare(accelerator, split(4), split(6), split(8)))
    del loaders[1]
    gc.collect()
    accelerator.save_state("saved")
    names = sorted(path.name for path in Path("saved").glob("aloader*"))
    expect(names, ["aloader_0_0.json", "aloader_2_0.json"])
    state = json.loads(Path("saved/aloader_0_0.json").read_text())["state"]
    stored = {"kind": "PreparedLoader", "epoch": 0, "processes": 1, "sampler_seed": None}
    expect(state, state | stored | {"sampler": split(4).state_dict()})
    expect(state["stamp"], {"saves": 1, "place": [0, 0], "began": mock.ANY, "time": mock.ANY})
    loaders.append(prepare(accelerator, split(2)))
    with pytest.warns(UserWarning, match="holds no state"):
        accelerator.load_state("saved")
    other = prepare(accelerator := accelerator_of(), split(5))
    with other, pytest.raises(aloader.StateError, match=r"from saved: .*length=4"):
        accelerator.load_state("saved")


def alone_a_mean_that_is_repeated_for_each_sample_counts_none_too_often():
    for loader in DataLoader(Rows(5), 3), DataLoader(Stream(5), 3), split(5, 3):
        accelerator = accelerator_of()
        counts = [
            len(accelerator.gather_for_metrics(torch.zeros(3)))
            for _ in prepare(accelerator, loader)
        ]
        expect(counts, [3, 2], loader.dataset)
    expect(len(gathered(DataLoader(Rows(7), 2, sampler=Unsized()))), 6)


def alone_a_state_that_was_loaded_before_prepare_is_not_dropped():
    next(iter(native := split(4)))
    (given := split(4)).load_state_dict(native.state_dict())
    expect(gathered(given), [2, 3])
    (given := DataLoader(Rows(4), 2)).load_state_dict(given.state_dict())
    with pytest.raises(aloader.StateError, match="Prepare it first"):
        prepare(accelerator_of(), given)


def alone_batches_out_of_order_are_gathered_whole():
    check_gathers_out_of_order(1)


def alone_an_evaluation_that_was_left_starts_afresh_and_a_training_goes_on():
    def run(make, looks, stop=9, resume=False):
        seed_all(100 * resume)
        accelerator, seen = accelerator_of(), []
        training, evaluation = prepare(accelerator, split(8), make())
        model = accelerator.prepare(torch.nn.Identity())
        if resume:
            accelerator.load_state("left")
        for batch in training:
            accelerator.backward(torch.zeros((), requires_grad=True))
            model.train(stop == 2)  # Either way of switching training off is enough.
            with torch.set_grad_enabled(stop != 2):
                looked = [each.tolist() for _, each in zip(range(looks), evaluation, strict=False)]
            model.train()
            seen.append([batch.tolist(), looked])
            if len(seen) == stop:
                break
        accelerator.save_state("left")
        return seen

    for make in (
        lambda: DataLoader(Rows(8), 2, shuffle=True),
        lambda: DataLoader(Stream(8), 2),
        lambda: split(8, shuffle=True),
        lambda: Loader(Stream(8), 2, workers=0),
    ):
        for looks, stop in (1, 1), (1, 2), (2, 1):
            unbroken = run(make, looks)
            expect(run(make, looks, stop) + run(make, looks, resume=True), unbroken, (looks, stop))


def alone_a_loop_that_was_left_goes_on_where_nothing_is_trained():
    next(iter(loader := prepare(accelerator := accelerator_of(), split(4))))
    accelerator.save_state("stopped")
    loader = prepare(accelerator := accelerator_of(), split(4))
    accelerator.load_state("stopped")
    expect(indices(batch.tolist() for batch in loader), [2, 3])


def alone_a_training_goes_on_however_it_takes_batches_and_gradients():
    def by_itself(accelerator, loader):
        for _ in loader:
            torch.zeros((), requires_grad=True).backward()
            break

    def from_rollouts(accelerator, loader):
        with torch.no_grad():
            next(batches := iter(loader))
        accelerator.backward(torch.zeros((), requires_grad=True))
        with torch.no_grad():
            del batches

    for second_phase in by_itself, from_rollouts:
        first, second = prepare(accelerator := accelerator_of(), split(2), split(6))
        for _ in first:
            accelerator.backward(torch.zeros((), requires_grad=True))
        second_phase(accelerator, second)
        accelerator.save_state("phases")
        first, second = prepare(accelerator := accelerator_of(), split(2), split(6))
        accelerator.load_state("phases")
        expect(indices(batch.tolist() for batch in second), [2, 3, 4, 5], second_phase.__name__)


def alone_the_accelerator_can_be_pickled_and_a_loader_prepared_again():
    loader = prepare(accelerator := accelerator_of(), split(4, ordered=False))
    expect(prepare(accelerator, loader), loader)
    twin = pickle.loads(pickle.dumps(accelerator))
    twin.backward(weight := torch.zeros((), requires_grad=True))
    expect(twin.gather_for_metrics(weight.grad[None]).tolist(), [0.5])


def alone_a_loop_can_be_left_when_the_exit_has_emptied_torch():
    next(batches := iter(prepare(accelerator_of(), split(4))))
    with mock.patch.object(torch, "is_grad_enabled", None):
        batches.close()


def alone_megatron_is_refused():
    accelerator, megatron = accelerator_of(), accelerate.DistributedType.MEGATRON_LM
    with mock.patch.object(accelerate.Accelerator, "distributed_type", megatron):
        for loader in split(4), DataLoader(Rows(4), 2):
            with pytest.raises(ValueError, match="Megatron-LM, whose tensor and pipeline ranks"):
                prepare(accelerator, loader)


def alone_deepspeed_gets_its_batch_size_from_the_loaders():
    """With its settings alone: the library isn't installed."""
    key, model = "train_micro_batch_size_per_gpu", torch.nn.Linear(1, 1)

    def prepared(given, *objects, sp_size=1):
        config = {key: given, "gradient_accumulation_steps": 1, "zero_optimization": {"stage": 0}}
        plugin, accelerator = accelerate.DeepSpeedPlugin(hf_ds_config=config), accelerator_of()
        settings = {"deepspeed_plugin": plugin, "parallelism_config": mock.Mock(sp_size=sp_size)}
        accelerator.prepare = lambda model: (model, plugin.get_value(key))
        unchanged = mock.patch("aloader.integrations.accelerate._kept", lambda _, each: each)
        with mock.patch.multiple(accelerate.Accelerator, **settings), unchanged:
            return prepare(accelerator, *objects)

    loaders = split(8, 4), DataLoader(Rows(8), 3)
    expect(prepared("auto", loaders[0], model, loaders[1]), (loaders[0], (model, 3), loaders[1]))
    expect(prepared(7, model, loaders[0])[0], (model, 7))
    with pytest.raises(ValueError, match="has no batch_size"):
        prepared("auto", model, split(8, None))
    with pytest.raises(ValueError, match="sequence parallelism"):
        prepared(7, model, loaders[0], sp_size=2)


def ranks_gather_batches_out_of_order():
    check_gathers_out_of_order(2)


def ranks_follow_a_sampler_that_the_program_changes():
    sampler = data.WeightedRandomSampler([1, 0], 4)
    loader = prepare(accelerator_of(), DataLoader(range(2), 2, sampler=sampler))
    sampler.weights = sampler.weights.flip(0)
    expect([batch.tolist() for batch in loader], [[1, 1]])


def ranks_get_the_batches_that_accelerate_gives_from_torchs_loader():
    def batches(kind, prepare, config, options):
        seed_all(0)
        loader = prepare(accelerator_of(**config), kind(range(11), 2, shuffle=True, **options))
        return len(loader), [batch.tolist() for _ in range(2) for batch in loader]

    configs = {"split_batches": True}, {"even_batches": False}, {"use_seedable_sampler": True}
    for config, options in ({}, {}), ({}, {"drop_last": True}), *((c, {}) for c in configs):
        theirs = batches(data.DataLoader, accelerate.Accelerator.prepare, config, options)
        expect(batches(DataLoader, prepare, config, options), theirs, config | options)


def ranks_share_the_data_and_resume():
    def sampled():
        return DataLoader(Rows(12), 2, sampler=data.DistributedSampler(Rows(12)))

    def unbatched():
        return DataLoader(Rows(6, lambda at: torch.tensor([[at], [at + 6]])), None, shuffle=True)

    for make in (
        lambda: DataLoader(Rows(12), 2, shuffle=True),
        lambda: DataLoader(Stream(12), 2),
        lambda: split(12, shuffle=True),
        sampled,
        unbatched,
    ):
        seen = of_all_ranks(check_resumes(make, only=[1, 3, 5]))
        epochs = [indices(b for own in seen for e, _, b in own if e == at) for at in range(3)]
        expect([sorted(each) for each in epochs], [list(range(12))] * 3)
        expect(epochs[0] == epochs[1], False, "a new order in each epoch")


def ranks_resume_streams_short_steps_and_workers():
    source = aloader.Shards(range(4), read_shard, steps=3)
    check_resumes(lambda: Loader(source, 2, shuffle=True, distributed=True, workers=0))
    check_resumes(lambda: DataLoader(Stream(9), 2), only=[2, 3])
    check_resumes(lambda: DataLoader(Stream(9), 2), only=[2, 3], dispatch_batches=False)
    check_resumes(lambda: DataLoader(Stream(9), 4), only=[2], split_batches=True)
    check_resumes(lambda: split(9, shuffle=True), only=[2, 3])
    check_resumes(lambda: DataLoader(Rows(9), 2, shuffle=True, num_workers=1), only=[2])


def ranks_gather_each_sample_once_for_metrics():
    for length in range(1, 14):
        for loader in DataLoader(Rows(length), 3), split(length, 3), DataLoader(Stream(length), 3):
            expect(gathered(loader), list(range(length)), type(loader.dataset))
    expect(sorted(gathered(split(7, shuffle=True))), list(range(7)))
    expect(gathered(DataLoader(Rows(7), 4), split_batches=True), list(range(7)))


def ranks_gather_each_sample_once_from_batches_of_any_size():
    def pairs(length):
        return Rows(length, lambda at: torch.tensor([[2 * at], [2 * at + 1]]))

    def tokens(length, **options):
        return aloader.TokenBatches([1 + at % 3 for at in range(length)], 4, **options)

    for length in range(1, 9):
        rows, sampler = Rows(length, drawn), data.DistributedSampler(range(length))
        own, whole = tokens(length, distributed=True), tokens(length, distributed=False)
        cases = {
            "shared stream": gathered(DataLoader(Stream(length), 3), dispatch_batches=False),
            "split stream": gathered(
                DataLoader(Stream(length), 4), dispatch_batches=False, split_batches=True
            ),
            "torch's sampler": gathered(DataLoader(rows, 2, sampler=sampler)),
            "in a Loader": gathered(Loader(rows, 2, sampler=sampler, distributed=False, workers=0)),
            "tokens": gathered(split(length, 1, batch_sampler=tokens(length))),
            "shared tokens": gathered(DataLoader(rows, batch_sampler=whole)),
            "own tokens": gathered(DataLoader(rows, batch_sampler=own)),
            "uneven": gathered(split(length, 3), even_batches=False),
        }
        for name, found in cases.items():
            expect(sorted(found), list(range(length)), name)
    for loader in DataLoader(pairs(3), None), Loader(pairs(3), None, distributed=True, workers=0):
        expect(gathered(loader), list(range(6)), "whole batches")
    seed_all(0)
    expect(sorted(gathered(DataLoader(Rows(7), 2, sampler=Unsized()))), list(range(6)))
    for dispatch in True, False:
        loader = DataLoader(Stream(7), 3, num_workers=2)
        expect(sorted(gathered(loader, dispatch_batches=dispatch)), list(range(7)), dispatch)
    accelerator = accelerator_of()
    texts = prepare(accelerator, DataLoader(Stream(5, str), 2))
    expect([text for each in texts for text in accelerator.gather_for_metrics(each)], [*"01234"])
    means = (torch.zeros(3) + rank() for _ in prepare(accelerator, split(4, 3)))
    expect([accelerator.gather_for_metrics(each).tolist() for each in means], [[0, 0, 1, 1]])


def ranks_leave_out_a_file_that_an_earlier_save_left():
    def stream():
        return Loader(Stream(8, first=8 * rank()), 2, workers=0)

    def saved(make, savers, folder):
        """The batches after the last of these saves, which are a step apart."""
        batches = iter(prepare(accelerator := accelerator_of(), make()))
        for who in savers:
            next(batches)
            if who == "all" or accelerator.is_main_process:
                accelerator.save_state(folder)
        rest = [batch.tolist() for batch in batches]
        accelerator.wait_for_everyone()
        return rest

    def resumed(make, folder):
        loader = prepare(accelerator := accelerator_of(), make())
        try:
            accelerator.load_state(folder)
        finally:
            accelerator.wait_for_everyone()
        return [batch.tolist() for batch in loader]

    for make in lambda: split(16, shuffle=True), lambda: DataLoader(range(16), 2, shuffle=True):
        rest = saved(make, ["all", "main"], "indexed")
        expect(resumed(make, "indexed"), rest)
    saved(lambda: split(16, shuffle=True, seed=1), ["all"], "runs")
    rest = saved(lambda: split(16, shuffle=True, seed=2), ["main"], "runs")
    expect(resumed(lambda: split(16, shuffle=True), "runs"), rest, "the same step of another run")
    rest = saved(stream, ["all", "main", "all"], "streams")
    expect(resumed(stream, "streams"), rest)
    saved(stream, ["all", "main"], "streams")
    refusal = pytest.raises(aloader.StateError, match="last save left out rank 1")
    with refusal if rank() else contextlib.nullcontext():
        resumed(stream, "streams")


def ranks_resume_from_a_state_that_only_the_first_saved():
    def shuffled(**options):
        return DataLoader(range(12), 2, shuffle=True, **options)

    def own_generator():
        return shuffled(generator=torch.Generator().manual_seed(rank()))

    for make in lambda: split(12, shuffle=True), shuffled, own_generator:
        seed_all(rank())
        accelerator = accelerator_of()
        batches = iter(loader := prepare(accelerator, make()))
        next(batches)
        if accelerator.is_main_process:
            accelerator.save_state("first")
        rest = [batch.tolist() for batch in batches]
        accelerator.wait_for_everyone()
        seed_all(100 + rank())
        loader = prepare(accelerator := accelerator_of(), make())
        accelerator.load_state("first")
        expect([batch.tolist() for batch in loader], rest, make.__name__)
        accelerator.wait_for_everyone()


def ranks_all_hear_of_an_error_in_a_stream_and_of_bad_settings():
    loader = prepare(accelerator_of(), DataLoader(Stream(8, lambda at: 1 // (at - 5)), 2))
    with pytest.raises(aloader.LoaderError if rank() else ZeroDivisionError, match="by zero"):
        list(loader)
    for loader in split(4), DataLoader(Stream(4), 3):
        with pytest.raises(ValueError, match="split_batches"):
            prepare(accelerator_of(split_batches=True), loader)
