"""A copy of a loader that gives one rank's share, on its device, by the accelerator's settings.

A ``DataLoader`` is split by Accelerate's own samplers, so it has the batches that torch's would.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import SeedableRandomSampler, prepare_data_loader
from torch.utils import data

from aloader.datasets.sources import is_torch_iterable
from aloader.devices.choice import choose_device
from aloader.errors import StateError
from aloader.integrations.accelerate import repeats
from aloader.integrations.steering import is_loader
from aloader.offloading import offload
from aloader.order.batch_sampler import BatchSampler, SplitSampler
from aloader.order.index_source import IndexSource
from aloader.order.ranks import Placement, Ranks


class Share(NamedTuple):
    loader: Any
    ranks: Ranks
    """Those that get different batches. Under tensor parallelism, several processes are one."""
    rows: int | None = None
    """Samples in each of a rank's batches, if only an epoch's last step can have fewer."""
    generator: torch.Generator | None = None
    """The sampler's, which must be the same on every rank."""
    dealt: bool = False
    """Whether the first process reads for all."""


def share_of(accelerator: Any, loader: Any) -> Share:
    if accelerator.distributed_type == "MEGATRON_LM":
        raise ValueError(
            "aloader can't be prepared under Megatron-LM, whose tensor and pipeline ranks must "
            "share batches of a size that it sets. Give accelerator.prepare one of torch's loaders."
        )
    if not is_loader(loader) and loader._aloader_state.loaded is not None:
        raise StateError(
            "this DataLoader has a loaded state, which doesn't say where its prepared copy stands. "
            "Prepare it first, and save and load the state of the result."
        )
    share = _of_loader if is_loader(loader) else _of_data_loader
    device = accelerator.device if accelerator.device_placement else None
    return share(accelerator, copy.copy(loader), _ranks_of(accelerator), device)


def _ranks_of(accelerator: Any) -> Ranks:
    """Accelerate tells them only by how it splits a loader."""
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
    probe = prepare_data_loader(data.DataLoader(data.Subset([], [])), torch_device_mesh=mesh)  # type: ignore[arg-type]
    shard = probe.batch_sampler
    return Ranks(getattr(shard, "process_index", 0), getattr(shard, "num_processes", 1))


def _of_loader(accelerator: Any, loader: Any, ranks: Ranks, device: Any) -> Share:
    if accelerator.split_batches and ranks.world_size > 1:
        raise ValueError("split_batches can't be used with a Loader, whose batch_size is a rank's")
    if loader._device is None and device is not None:
        loader._device = choose_device(device)
        recipe, stages = offload(loader._config.recipe, loader._device, None)
        loader._config = dataclasses.replace(loader._config, recipe=recipe, offload=stages)
    sampler = loader._sampler = copy.copy(loader.sampler)
    sampler._position = copy.deepcopy(sampler._position)
    placement = sampler._placement
    if placement._distributed and placement._ranks is None:
        sampler._placement = Placement(True, *ranks)
    if not isinstance(sampler, BatchSampler) or sampler._placement.get() != ranks:
        return Share(loader, ranks)
    sampler._pads = sampler._even and accelerator.even_batches  # accelerator.gather needs it.
    is_regular = (sampler._pads or sampler._drop_last) and loader._asked.batch_size is not None
    return Share(loader, ranks, sampler._batch_size if is_regular else None)


def _of_data_loader(accelerator: Any, loader: Any, ranks: Ranks, device: Any) -> Share:
    iterable = is_torch_iterable(loader.dataset)
    several = accelerator.num_processes > 1
    dealt = iterable and several and accelerator.dispatch_batches is not False
    # On the CPU there is nothing to copy, and a device would only make it read ahead.
    if loader._aloader_device is None and device is not None and device.type != "cpu":
        choose_device(device)
        loader.device = loader._aloader_device = device
    if dealt:
        loader.device = loader._aloader_device = None
    if not iterable:
        return _of_indexed(accelerator, loader, ranks)
    # torch refuses to set these attributes, since its iterators would be left behind.
    attributes, split = vars(loader), accelerator.split_batches
    if ranks.world_size > 1 and not dealt:
        how: tuple[Any, ...]
        how = loader.batch_size or 1, loader.drop_last, ranks.world_size, ranks.rank, split
        attributes["dataset"] = repeats.MarkingShard(loader.dataset, *how)
        how = loader.collate_fn, loader.batch_size is not None
        attributes["collate_fn"] = functools.partial(repeats.collate_marked, *how)
    if ranks.world_size > 1 and split:
        if not loader.batch_size or loader.batch_size % ranks.world_size:
            raise ValueError(
                f"split_batches needs a batch_size that {ranks.world_size} ranks can share, "
                f"not {loader.batch_size}"
            )
        attributes["batch_size"] = loader.batch_size // ranks.world_size
    return Share(loader, ranks, dealt=dealt)


def _of_indexed(accelerator: Any, loader: Any, ranks: Ranks) -> Share:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    attributes, source = vars(loader), getattr(loader, name)
    if isinstance(source, SplitSampler) and source._placement.asks_for_split:
        return Share(loader, ranks)
    if IndexSource(source, name).part_with("rank") is not None:  # Such as a DistributedSampler.
        return Share(loader, ranks)
    is_batched = name == "batch_sampler" or isinstance(source, data.BatchSampler)
    sampler: Any = getattr(source, "sampler", None) if is_batched else source
    generator = None
    if isinstance(sampler, data.RandomSampler) and accelerator.use_seedable_sampler:
        seedable = SeedableRandomSampler(
            sampler.data_source,
            sampler.replacement,
            len(sampler),
            sampler.generator or torch.Generator(),
            data_seed=accelerator.dataloader_config.data_seed,
        )
        source = _around(source, seedable) if is_batched else seedable
    elif ranks.world_size > 1 and hasattr(sampler, "generator"):
        # Not a copy, since the program may go on changing it, as with a sampler's weights.
        if sampler.generator is None:
            seed = torch.empty((), dtype=torch.int64).random_()
            sampler.generator = torch.Generator().manual_seed(int(seed))
        generator = sampler.generator
    rows = source.batch_size if type(source) is data.BatchSampler else None
    if ranks.world_size > 1:
        split, even = accelerator.split_batches, accelerator.even_batches
        kind = repeats.CountedShard if is_batched else repeats.UnbatchedShard
        batches = source if is_batched else data.BatchSampler(source, 1, drop_last=False)
        source = kind(batches, ranks.world_size, ranks.rank, split, even)
        rows = source.rows if even or source.drop_last else None
    elif not hasattr(sampler, "__len__"):
        rows = None
    attributes[name] = source
    return Share(loader, ranks, rows, generator)


def _around(batch_sampler: Any, sampler: Any) -> Any:
    batch_sampler = copy.copy(batch_sampler)
    batch_sampler.sampler = sampler
    return batch_sampler
