"""``PreparedLoader``: a rank's share of a loader, which tells Accelerate where an epoch ends.

Accelerate's own loaders learn that by reading a batch ahead. This one asks the loader, so its state
is always that of the batch in hand. That state, and the names of its files, are stored formats.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.utils import send_to_device, synchronize_rng_states

from aloader.checkpoint import read_state, write_state
from aloader.datasets.sources import is_torch_iterable
from aloader.errors import StateError
from aloader.integrations import steering
from aloader.integrations.accelerate.dealing import MarkedBatch, dealt, rows_of
from aloader.integrations.accelerate.sharing import share_of
from aloader.order import state as states
from aloader.stats import Stats

_KIND = "PreparedLoader"


class PreparedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """What ``prepare`` gives for a loader. Each loop over it is an epoch.

    Attributes:
        loader: The copy that it reads from. The loader that was given keeps its position.
    """

    _drop_last = True
    """So that the mixin leaves the remainder to us."""

    def __init__(self, accelerator: Any, loader: Any) -> None:
        self._share = share_of(accelerator, loader)
        self.loader, self.gradient_state = self._share.loader, accelerator.gradient_state
        self._process, self._processes = accelerator.process_index, accelerator.num_processes
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking, self._rng_types = accelerator.non_blocking, accelerator.rng_types
        self._is_native = steering.is_loader(self.loader)
        self._reads = not self._share.dealt or self._process == 0
        self._epoch: int = self.loader.epoch
        self._held: list[Any] = []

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
        batches = self._marked()
        if self._share.dealt:
            batches = dealt(batches if self._reads else None, self._share.ranks)
        self.begin()
        try:
            for batch, self.end_of_dataloader, self.remainder in batches:
                self._epoch += self.end_of_dataloader
                yield self._placed(batch)
            self._epoch += not self.end_of_dataloader
        finally:
            self.end()

    def state_dict(self) -> dict[str, Any]:
        """This rank's position. ``accelerator.save_state`` saves it by itself."""
        seed = getattr(self._seedable(), "initial_seed", None)
        fields = {"epoch": self.epoch, "processes": self._processes, "sampler_seed": seed}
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
        """Each process writes a file of its own, so that none waits for another."""
        if not (self._is_native and self.loader.sampler._kind == "live"):
            os.makedirs(folder, exist_ok=True)
            path = os.path.join(folder, f"{name}_{self._process}.json")
            write_state(state or self.state_dict(), path)

    def _files(self, folder: str, name: str) -> list[str]:
        """Rank 0's and then this one's, of those that exist."""
        paths = (os.path.join(folder, f"{name}_{each}.json") for each in (0, self._process))
        return list(filter(os.path.exists, paths))

    def _load(self, folder: str, name: str) -> bool:
        """Whether there was a state. Rank 0's stands in for a missing one, where that can work."""
        if not (found := [read_state(path) for path in self._files(folder, name)]):
            return False
        # Beside rank 0's may lie those of an earlier save, by another number of ranks.
        state = found[-1] if found[0].get("processes") == self._processes else found[0]
        try:
            self.load_state_dict(state)
        except StateError as error:
            raise StateError(f"the loader can't resume from {folder}: {error}") from None
        return True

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
        loader = self.loader
        parts = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
        for name in "batch_sampler", "sampler":
            if hasattr(parts[-1], name):
                parts.append(getattr(parts[-1], name))
        return parts

    def _begin_epoch(self) -> None:
        loader, generator = self.loader, self._share.generator
        kinds = [kind for kind in self._rng_types or () if kind != "generator" or generator]
        if kinds and not self._share.dealt and not steering.is_within_loaded_pass(loader):
            synchronize_rng_states(kinds, generator)
        for part in *self._samplers(), loader.dataset:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)

    def _marked(self) -> Iterator[MarkedBatch]:
        if steering.hides_its_end(self.loader):
            # What has been taken can't be read again, so a loop that is left keeps it for the next.
            for batch in self.loader:
                self._held.append(batch)
                if len(self._held) > 1:
                    yield MarkedBatch(self._held.pop(0), False)
            if self._held:
                yield self._last(self._held.pop(), 0)
            return
        offset = self._offset()
        for batch in self.loader:
            if steering.has_ended(self.loader):
                yield self._last(batch, offset)
            else:
                offset = self._offset()
                yield MarkedBatch(batch, False)

    def _offset(self) -> int:
        return self.loader.sampler._position.point.offset if self._is_native else 0

    def _last(self, batch: Any, offset: int) -> MarkedBatch:
        is_stream = not self._is_native and is_torch_iterable(self.dataset)
        is_whole_step = is_stream and self._processes == 1 and self.batch_size is not None
        return MarkedBatch(
            batch, True, rows_of(batch) if is_whole_step else self._real_samples(offset)
        )

    def _real_samples(self, offset: int) -> int:
        """In the last step. After a resume with another batch size, steps count from ``offset``."""
        if (step_size := self._share.step_size) is None:
            return -1
        if self._is_native:
            return int(self.loader.sampler._length - offset) % step_size
        sampler = self._samplers()[-1]
        return len(sampler if hasattr(sampler, "__len__") else self.dataset) % step_size

    def _placed(self, batch: Any) -> Any:
        """The loader has copied what it could. This moves objects that have a ``to`` method."""
        if self._device is None or self._is_native:
            return batch
        return send_to_device(batch, self._device, non_blocking=self._non_blocking)
