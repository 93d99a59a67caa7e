"""A ``DataLoader``'s passes, one after another: their seeds, and the state that leads to the next.

A pass takes from the generators exactly what torch's iterator takes, in the same order. Later
epochs depend on those generators, so a state holds them, and loading it puts them back.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from aloader.compat.generators import GLOBALS, Generators, just_seeded
from aloader.compat.passes import IndexedPass, IterablePass, Pass, Seeds
from aloader.compat.sampler_run import SamplerRun
from aloader.context import MIX_VERSION, MixStart
from aloader.datasets.protocol import Fingerprint
from aloader.datasets.sources import is_torch_iterable
from aloader.datasets.views.wrapped import fingerprint_of
from aloader.errors import StateError
from aloader.order import state as states
from aloader.order.index_source import IndexSource
from aloader.order.permutation import derive_key
from aloader.order.ranks import Placement, Ranks

_KIND = "DataLoader"


class LoaderState:
    """Each method takes the ``DataLoader``: a reference here would keep its workers alive."""

    def __init__(self) -> None:
        self.epoch = self.loads = 0
        self.latest: Pass | None = None
        """The pass that last began or delivered a batch."""
        self.loaded: dict[str, Any] | None = None
        """A state that no pass has gone on from yet."""
        self.waits = False
        """Whether the pass that goes on from it begins with its first batch, not its iterator."""
        self.aside: int | None = None
        """With a number here, seeds leave torch's global generator as it was, unless it has just
        been seeded. Loaders that are to have different seeds need different numbers."""
        self._seeds: Seeds | None = None
        self._used: set[str] = set()
        self._mix = MixStart(MIX_VERSION, 0)
        """Where mixes stand for the next pass that begins."""
        self._fingerprint: tuple[int, Fingerprint | None] = 0, None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy hasn't started."""
        return LoaderState, ()

    def begin(self, loader: Any, window: int) -> Pass:
        loaded, source = self.loaded, source_of(loader)
        saved, own = (None, None) if loaded is None else (loaded["pass"], loaded[states.FOREIGN])
        if saved and saved.get("sampler_epoch") not in (None, source.epoch()):
            saved = own = None  # The sampler has been told another epoch since.
        latest, in_place = self.latest, window and not loader.num_workers
        if isinstance(latest, IterablePass) and latest.is_consumed and in_place:  # noqa: SIM102
            if not latest.finished:
                return latest  # It has read ahead, which torch's loader wouldn't have.
        self._mix = self._next_mix()
        self._fingerprint = 0, None  # The dataset may change between passes.
        if is_torch_iterable(loader.dataset):
            seeds = self._next_seeds(loader) if saved is None else self._seeds
            assert seeds is not None
            self.latest = IterablePass(seeds, own)
        elif saved is None:
            self.latest = self._open(loader, window, just_loaded=own is not None)
        else:
            self.latest = self._resume(loader, window, saved, own)
        self.loaded = None
        return self.latest

    def settle(self, own: Pass) -> bool:
        """Count a pass as an epoch, once it has finished. The result is whether it has."""
        if own.finished and not own.counted:
            own.detach()
            own.counted, self.epoch = True, self.epoch + 1
        return own.counted

    def state_dict(self, loader: Any) -> dict[str, Any]:
        latest, saved, own = self.latest, None, None
        if latest is not None:
            latest.find_end()
            self.settle(latest)
        if self.loaded is not None:
            saved, own = copy.deepcopy((self.loaded["pass"], self.loaded[states.FOREIGN]))
        elif latest is not None and not latest.finished:
            saved, own = latest.describe()
        elif not is_torch_iterable(loader.dataset):
            own = source_of(loader).own(None)
        elif latest is not None and (loader.persistent_workers or not loader.num_workers):
            own = latest.describe()[1]  # The dataset lives on into the next epoch.
        generators, names = generators_of(loader), self._generators_in_use(loader)
        fields = {
            "epoch": self.epoch,
            **_ranks()._asdict(),
            **_settings(loader),
            "seeds": self._seeds and list(self._seeds),
            "generators": _only(generators.capture(), names),
            "generator_seeds": generators.seeds(),
            "pass": saved,
            "mix": list(self._next_mix()[:2]),
            **({"data": list(data)} if saved and (data := self._data(loader)) else {}),
            states.FOREIGN: own,
        }
        return states.seal(_KIND, fields)

    def check(self, loader: Any, state: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of ``state``, with only what applies here, or ``StateError``."""
        state = copy.deepcopy(dict(states.unseal(state, _KIND)))
        if states.FOREIGN not in state:
            raise StateError(f"the state is damaged: its {states.FOREIGN!r} is missing")
        settings, ranks, saved = _settings(loader), _ranks(), state["pass"]
        if saved is None:
            del settings["batch_size"]
        if saved is not None or state[states.FOREIGN] is not None:
            settings["world_size"] = ranks.world_size
        states.require_same(state, settings)
        self._fingerprint = 0, None
        if "data" in state:
            states.require_same_data(state, self._data(loader))
        seeds = generators_of(loader).seeds()
        if lacking := state["generator_seeds"].keys() - seeds.keys():
            raise StateError(f"the state is of a {min(lacking)} with a generator, unlike this one")
        if state["rank"] != ranks.rank:
            # Ranks that were seeded apart must not all go on with rank 0's random numbers.
            alike = {name for name, seed in state["generator_seeds"].items() if seed == seeds[name]}
            state["generators"] = _only(state["generators"], alike)
            for moment in {"at_iter", "at_first"} & set(saved or ()):
                saved[moment] = _only(saved[moment], alike)
        return state

    def load(self, loader: Any, state: dict[str, Any]) -> None:
        """``state`` is from ``check``."""
        source, saved = source_of(loader), state["pass"]
        if saved is None and not is_torch_iterable(loader.dataset):
            source.load_own(state[states.FOREIGN])
        elif saved and saved["sampler_epoch"] is not None and source.epoch() is not None:
            source.part_with("set_epoch").set_epoch(saved["sampler_epoch"])
        generators_of(loader).restore(state["generators"])
        self.epoch, self.latest, self.loaded = state["epoch"], None, state
        self._seeds = None if state["seeds"] is None else Seeds(*state["seeds"])
        self._mix = MixStart(*state.get("mix", (1, state["epoch"])))
        self.loads, self.waits = self.loads + 1, True
        self._used = set(state["generators"])

    def _open(self, loader: Any, window: int, *, just_loaded: bool) -> IndexedPass:
        run = _sampler_run_of(loader)
        # With new workers, torch asks the sampler for an iterator before and after its seed.
        twice = loader.num_workers and not (loader.persistent_workers and self._seeds)
        run.open(just_loaded=just_loaded)
        seeds = self._next_seeds(loader)
        if twice:
            run = _sampler_run_of(loader)
            run.open(just_loaded=just_loaded)
        # Ranks agree on their sampler's epoch, also where a trainer has loaded no state.
        mix = self._mix._replace(epoch=max(self._mix.epoch, source_of(loader).epoch() or 0))
        opened = _indexed_pass(loader, seeds, run, mix, window)
        opened.fill()
        return opened

    def _resume(self, loader: Any, window: int, saved: Any, own: Any) -> IndexedPass:
        assert self._seeds is not None
        run = _sampler_run_of(loader)
        # The loaded generators have been through all of this, and through the draws ahead.
        with generators_of(loader).kept():
            run.resume(saved, own)
            mix = self._mix._replace(epoch=saved.get("mix_epoch", 0))
            resumed = _indexed_pass(loader, self._seeds, run, mix, window)
            resumed.fill(saved["ahead"])
        return resumed

    def _next_mix(self) -> MixStart:
        """A pass moves mixes on, unless it was left after one batch, as for a look at the data."""
        latest = self.latest
        if isinstance(latest, IndexedPass) and (latest.finished or latest.delivered > 1):
            return latest.mix._replace(epoch=latest.mix.epoch + 1)
        return self._mix

    def _data(self, loader: Any) -> Fingerprint | None:
        if self._fingerprint[0] != id(loader.dataset):
            self._fingerprint = id(loader.dataset), fingerprint_of(loader.dataset)
        return self._fingerprint[1]

    def _next_seeds(self, loader: Any) -> Seeds:
        if loader.persistent_workers and self._seeds is not None:
            self._seeds = Seeds(self._seeds.base, self._seeds.reuse + 1)
        elif self.aside is not None and loader.generator is None and not just_seeded():
            copied = torch.Generator().set_state(torch.get_rng_state())
            seed = torch.empty((), dtype=torch.int64).random_(generator=copied)
            passes = (0, 0) if self._seeds is None else self._seeds
            self._seeds = Seeds(derive_key(int(seed), self.aside, *passes) >> 1)
        else:
            seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            self._seeds = Seeds(int(seed))
        return self._seeds

    def _generators_in_use(self, loader: Any) -> set[str]:
        names = {"loader", "sampler", *self._used}
        if isinstance(self.latest, IndexedPass):
            names |= self.latest.run.used
        if not loader.num_workers:
            names |= GLOBALS  # The dataset's own code draws from them.
        for owner in loader, source_of(loader).part_with("generator"):
            if owner is not None and owner.generator in (None, torch.default_generator):
                names.add("torch")
        return names


def source_of(loader: Any) -> IndexSource:
    if loader.batch_sampler is None:
        return IndexSource(loader.sampler, "sampler")
    kind = "batch_sampler" if loader.batch_size is None else "sampler"
    return IndexSource(loader.batch_sampler, kind)


def generators_of(loader: Any) -> Generators:
    part = source_of(loader).part_with("generator")
    return Generators(loader.generator, getattr(part, "generator", None))


def _sampler_run_of(loader: Any) -> SamplerRun:
    return SamplerRun(source_of(loader), generators_of(loader), loader.batch_sampler is not None)


def _indexed_pass(
    loader: Any, seeds: Seeds, run: SamplerRun, mix: MixStart, window: int
) -> IndexedPass:
    pinned = bool(loader.in_order) or not loader.num_workers
    return IndexedPass(seeds, run, mix, window=window, pinned=pinned, scope=_ranks().scope)


def _ranks() -> Ranks:
    return Placement(None, None, None).identity()


def _settings(loader: Any) -> dict[str, Any]:
    iterable = is_torch_iterable(loader.dataset)
    sized = not iterable and hasattr(loader.dataset, "__len__")
    length = len(loader.dataset) if sized else None
    return {"iterable": iterable, "length": length, "batch_size": loader.batch_size}


def _only(generators: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: state for name, state in generators.items() if name in names}
