"""``gather_for_metrics`` for steps that Accelerate's can't put right.

That needs tensors of one shape, and only cuts the end off an epoch's last step. Here each rank
leaves out its own repeats, at any step, and the ranks' batches may differ in size.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply


def mend_gathering(accelerator: Any) -> None:
    """On that one accelerator. Every rank must do this, since it adds an exchange of sizes."""
    theirs = accelerator.gather_for_metrics
    if getattr(theirs, "func", None) is not _gather:
        accelerator.gather_for_metrics = functools.partial(_gather, accelerator, theirs)


def _gather(accelerator: Any, theirs: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    state = accelerator.gradient_state
    kept = getattr(state.active_dataloader, "_kept", None)
    if kept is None and state.end_of_dataloader and state.remainder > 0:
        return theirs(input_data, use_gather_object)
    alone = accelerator.num_processes == 1
    if use_gather_object or not _has_only_tensors(input_data):
        sliced = kept is not None and hasattr(input_data, "__len__")
        return gather_object(_first(input_data, kept) if sliced else input_data)
    if alone:
        return recursively_apply(functools.partial(_first, count=kept), input_data)
    return recursively_apply(functools.partial(_of_all_ranks, accelerator, kept), input_data)


def _has_only_tensors(value: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, value, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _first(value: Any, count: int | None) -> Any:
    """What has no rows, such as a dict of lists or a mean, stays whole."""
    try:
        return value[:count]
    except (TypeError, KeyError, IndexError):
        return value


def _of_all_ranks(accelerator: Any, kept: int | None, tensor: torch.Tensor) -> torch.Tensor:
    own = (tensor if tensor.ndim else tensor[None])[:kept]
    sizes = accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
    if not (most := max(sizes)):
        return own
    padded = torch.cat([own, own.new_zeros(most - len(own), *own.shape[1:])])
    parts = accelerator.gather(padded).split(most)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
