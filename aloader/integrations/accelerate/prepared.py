"""``PreparedLoader``: a rank's share of a loader, which tells Accelerate where an epoch ends.

Accelerate's own loaders learn that by reading a batch ahead. This one asks the loader, so its state
is always that of the batch in hand. That state is a stored format.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.utils import send_to_device, synchronize_rng_states
from torch.utils import data

from aloader.compat.loader_state import source_of
from aloader.datasets.sources import is_torch_iterable
from aloader.integrations import steering
from aloader.integrations.accelerate.dealing import dealt, rows_of
from aloader.integrations.accelerate.gathering import mend_gathering
from aloader.integrations.accelerate.repeats import MarkedBatch, MarkingShard, last_step
from aloader.integrations.accelerate.saves import Saves
from aloader.integrations.accelerate.sharing import share_of
from aloader.order import state as states
from aloader.order.batch_sampler import SplitSampler
from aloader.order.position import Point
from aloader.stats import Stats

_KIND = "PreparedLoader"


class PreparedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """What ``prepare`` gives for a loader. Each loop over it is an epoch.

    Attributes:
        loader: The copy that it reads from. The loader that was given keeps its position.
    """

    _drop_last = True
    """So that the mixin leaves the remainder to us."""
    _kept: int | None = None
    """Of the batch in hand, for gathering."""
    _left_evaluating = _starts_afresh = False
    _is_grad_enabled = staticmethod(torch.is_grad_enabled)
    """Held here, since a loop may be left at exit, when modules have been emptied."""

    def __init__(self, accelerator: Any, loader: Any) -> None:
        self._share, self._accelerator = share_of(accelerator, loader), weakref.ref(accelerator)
        self.loader, self.gradient_state = self._share.loader, accelerator.gradient_state
        self._process, self._processes = accelerator.process_index, accelerator.num_processes
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking, self._rng_types = accelerator.non_blocking, accelerator.rng_types
        self._is_native = steering.is_loader(self.loader)
        self._reads = not self._share.dealt or self._process == 0
        self._epoch: int = self.loader.epoch
        self._held: list[Any] = []
        self._saves = Saves(self._process, self._processes)
        is_plain = self._processes == 1 or (self._share.rows and not self._is_native)
        if not (is_plain and steering.is_ordered(self.loader)):
            mend_gathering(accelerator)

    def __getattr__(self, name: str) -> Any:
        advice = ""
        if name in ("sampler", "drop_last"):
            advice = (
                ". It sets its sampler's epoch itself, and load_state resumes it within an epoch, "
                "so leave out skip_first_batches."
            )
        raise AttributeError(f"aloader's PreparedLoader has no attribute {name!r}{advice}")

    @property
    def dataset(self) -> Any:
        """The loader's dataset."""
        return self.loader.dataset

    @property
    def batch_size(self) -> int | None:
        size: int | None = self.loader.batch_size
        return size

    @property
    def epoch(self) -> int:
        """The epoch that the position is in. It advances with each epoch's last batch."""
        return int(self.loader.epoch) if self._is_native else self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. If a loaded state is in that one, it goes on."""
        if self._is_native:
            self.loader.set_epoch(epoch)
        elif epoch != self._epoch:
            steering.leave_loaded_pass(self.loader)
        self._epoch = epoch

    def __len__(self) -> int:
        return -(-len(self.loader) // (self._share.ranks.world_size if self._share.dealt else 1))

    def __iter__(self) -> Iterator[Any]:
        if not self._is_native:
            self._begin_epoch()
        self._saves.loops, self._saves.batches = self._saves.loops + 1, 0
        self._left_evaluating = self._starts_afresh = False
        self.begin()
        try:
            for batch, last, real, kept in self._steps():
                self.end_of_dataloader, self.remainder, self._kept = last, real, kept
                self._epoch += last
                self._saves.batches += 1
                yield self._placed(batch)
            self._epoch += not self.end_of_dataloader
        except GeneratorExit:
            self._left_evaluating = not self.end_of_dataloader and self._is_training_off()
            raise
        finally:
            self.end()

    def state_dict(self) -> dict[str, Any]:
        """This rank's position. ``accelerator.save_state`` saves it by itself."""
        seed = getattr(self._seedable(), "initial_seed", None)
        fields = {"epoch": self.epoch, "processes": self._processes, "sampler_seed": seed}
        fields |= {"afresh": True} if self._starts_afresh else {}
        own = self.loader.state_dict() if self._reads else None
        return states.seal(_KIND, fields | {states.FOREIGN: own})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from ``state``, as ``accelerator.load_state`` does by itself."""
        state = states.unseal(state, _KIND)
        if self._reads:
            self._seed_as_saved(state[states.FOREIGN])
            self.loader.load_state_dict(state[states.FOREIGN])
        if state["sampler_seed"] is not None and (sampler := self._seedable()) is not None:
            sampler.initial_seed = state["sampler_seed"]
        self._epoch, self._held = state["epoch"], []
        self._left_evaluating, self._starts_afresh = False, state.get("afresh", False)
        if self._starts_afresh and self._is_native:
            steering.leave_loaded_pass(self.loader)
            self.loader.sampler._position._may_peek = False  # Only its first loop could be one.

    def stats(self) -> Stats:
        """``Loader.stats`` for the loader that it reads from."""
        stats: Stats = self.loader.stats()
        return stats

    def close(self) -> None:
        """Stop the workers and release everything."""
        self.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _save(self, folder: str, name: str, state: dict[str, Any] | None = None) -> None:
        if not (self._is_native and self.loader.sampler._kind == "live"):
            self._saves.write(folder, name, state or self.state_dict())

    def _load(self, folder: str, name: str) -> bool:
        return self._saves.read(folder, name, self.load_state_dict)

    def _is_training_off(self) -> bool:
        modes = {model.training for model in getattr(self._accelerator(), "_models", ())}
        return modes == {False} or not self._is_grad_enabled()

    def _give_up_left_evaluation(self) -> None:
        """So that a state leads to where the next loop starts, and not back into the last."""
        if self._left_evaluating and not steering.hides_its_end(self.loader):
            steering.leave_pass(self.loader)
            self._left_evaluating, self._starts_afresh = False, True

    def _seed_as_saved(self, state: Mapping[str, Any]) -> None:
        """Ranks share this generator, but a loader takes another rank's only if seeded alike."""
        if (generator := self._share.generator) is not None:
            name = "loader" if generator is self.loader.generator else "sampler"
            if (seed := state.get("generator_seeds", {}).get(name)) is not None:
                generator.manual_seed(seed)

    def _seedable(self) -> Any:
        sampler = None if self._is_native else self._samplers()[-1]
        return sampler if isinstance(sampler, SeedableRandomSampler) else None

    def _samplers(self) -> list[Any]:
        """A ``DataLoader``'s: what splits its batches, what makes them, and what gives indices."""
        return source_of(self.loader)._parts

    def _begin_epoch(self) -> None:
        loader, generator = self.loader, self._share.generator
        kinds = [kind for kind in self._rng_types or () if kind != "generator" or generator]
        if kinds and not self._share.dealt and not steering.is_within_loaded_pass(loader):
            synchronize_rng_states(kinds, generator)
        for part in *self._samplers(), loader.dataset:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)

    def _steps(self) -> Iterator[MarkedBatch]:
        if self._share.dealt:
            return dealt(self._marked() if self._reads else None, self._share.ranks)
        return self._marked()

    def _marked(self) -> Iterator[MarkedBatch]:
        loader, start = self.loader, Point(self.epoch)
        if self._is_native and loader.sampler._position.is_chosen:
            start = loader.sampler._position.point
        source, ordered = self._index_source(), steering.is_ordered(loader)
        counts_rows = self._processes == 1 and self.batch_size and not self._is_native
        for batch, last in self._with_ends():
            real, kept = -1, None
            if isinstance(loader.dataset, MarkingShard):
                batch, kept = batch
            elif source is None:
                real = rows_of(batch) if last and counts_rows else -1
            elif last if ordered else steering.gave_final_step(loader):
                real, kept = self._last_step(source, start, ended=last)
            yield MarkedBatch(batch, last, real if last and ordered else -1, kept)

    def _last_step(self, source: Any, start: Point, *, ended: bool) -> tuple[int, int | None]:
        if self._is_native:  # A loop that follows a break chooses its epoch only as it begins.
            start = start._replace(epoch=self.loader.sampler._position.point.epoch - ended)
        real, kept = last_step(source, start, self._share.ranks)
        if self._is_native and self.loader._asked.batch_size is None:  # Each sample is a batch.
            return -1, 0 if kept == 0 else None
        return real, kept

    def _with_ends(self) -> Iterator[tuple[Any, bool]]:
        if not steering.hides_its_end(self.loader):
            yield from ((batch, steering.has_ended(self.loader)) for batch in self.loader)
            return
        # What has been taken can't be read again, so a loop that is left keeps it for the next.
        for batch in self.loader:
            self._held.append(batch)
            if len(self._held) > 1:
                yield self._held.pop(0), False
        if self._held:
            yield self._held.pop(), True

    def _index_source(self) -> Any:
        """What gives the batches' indices, or its like. None where they have no repeats to find."""
        loader = self.loader
        if not self._is_native:
            return None if is_torch_iterable(loader.dataset) else self._samplers()[0]
        if isinstance(loader.sampler, SplitSampler):
            return loader.sampler
        asked = loader._asked
        if self._processes == 1 or asked.sampler is None:
            return None if self._processes == 1 else asked.batch_sampler
        return data.BatchSampler(asked.sampler, asked.size, asked.drop_last)

    def _placed(self, batch: Any) -> Any:
        """The loader has copied what it could. This moves objects that have a ``to`` method."""
        if self._device is None or self._is_native:
            return batch
        return send_to_device(batch, self._device, non_blocking=self._non_blocking)
