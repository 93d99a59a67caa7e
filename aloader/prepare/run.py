"""``Dataset.prepare``: find the data or make it, once among all who share its folder.

Workers only compute. This process holds the lock and does all the writing, so when it dies nothing
else can still write, and the next one to get the lock goes on from the journal.
"""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
from xxhash import xxh3_64_intdigest as hash_of

from aloader._util import checks
from aloader._util.environment import usable_cpus
from aloader._util.functions import source_of
from aloader._util.progress import progress_bar
from aloader.context import Job
from aloader.datasets.protocol import Indexed, digest, version_of
from aloader.errors import DataError, LoaderError, warn
from aloader.executors.ray.settings import RayWorkers
from aloader.loader import Loader
from aloader.prepare.encoding import Encoded
from aloader.prepare.folder import Draft, Manifest, Origin, read_manifest
from aloader.prepare.pages import DAMAGED
from aloader.prepare.place import root_for
from aloader.prepare.plan import PROBE_ROWS, GivenJobs, JobPlan
from aloader.prepare.prepared import Prepared
from aloader.prepare.work import as_it_is, work_for
from aloader.storage.locks import locked

_Run = Callable[[Iterable[Job]], Iterator[Encoded]]
_PREFETCH = 4
_SHOWN_LINES = 12


def prepare(
    source: Indexed,
    function: Callable[[Any], Any] | None,
    key: str,
    batched: bool,
    folder: str | os.PathLike[str] | None,
    workers: int | RayWorkers | None,
    progress: bool | None,
) -> Prepared:
    checks.function("fn", function)
    if checks.boolean("batched", batched) and function is None:
        raise ValueError("batched=True needs a function")
    if progress is not None:
        progress = checks.boolean("progress", progress)
    if not isinstance(workers, RayWorkers):
        workers = usable_cpus() if workers is None else checks.integer("workers", workers, 0)
    place = root_for(source, folder) / _name(source, key)
    return _Preparation(source, function, bool(batched), key, place).get(workers, progress)


class _Preparation:
    def __init__(
        self, source: Indexed, function: Any, batched: bool, key: str, folder: Path
    ) -> None:
        self._source, self._key, self._folder, self._plan = source, key, folder, JobPlan(source)
        self._work = work_for(source, function, batched, self._plan.arranged)
        text = "no function" if function is None else source_of(function)
        self._text = f"batched = {batched}\n{text}"

    def get(self, workers: int | RayWorkers, progress: bool | None) -> Prepared:
        if (prepared := self._open(manifest := read_manifest(self._folder))) is None:
            with contextlib.ExitStack() as stack:
                with self._writing():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(str(self._folder / "lock")))
                if (prepared := self._open(manifest := read_manifest(self._folder))) is None:
                    with self._workers(workers) as run:
                        made = self._make(run, manifest, progress)
                    return Prepared(self._folder, made, self._source)
        assert manifest is not None
        # In a worker, since the results may depend on its hash seed, threads or machine.
        with self._workers(_one_of(workers)) as run:
            self._compare_results(run, manifest.origin)
        return prepared

    def _open(self, manifest: Manifest | None) -> Prepared | None:
        """None if there is work to do."""
        if manifest is None:
            return None
        if manifest.origin.source != self._text:
            old, new = manifest.origin.source.splitlines(), self._text.splitlines()
            lines = [*difflib.unified_diff(old, new, n=0)][2:]
            shown = [line[:200] for line in lines if line[0] != "@"][:_SHOWN_LINES]
            raise self._stale("has changed", "".join(f"\n    {line}" for line in shown))
        with contextlib.suppress(DataError):
            prepared = Prepared(self._folder, manifest, self._source)
            if not (self._folder / DAMAGED).exists() and prepared.table:
                return prepared
        return None

    def _make(self, run: _Run, damaged: Manifest | None, progress: bool | None) -> Manifest:
        if damaged is not None:
            self._compare_results(run, damaged.origin)
        plan, probes = self._plan, self._plan.probes()
        # Twice, since each job seeds the random generators differently.
        tried = [(_checksum(b), max(b.weight, len(b.data))) for b in run(_jobs(probes * 2))]
        results = [result for result, _ in tried]
        for indices, first, second in zip(probes, results, results[len(probes) :], strict=False):
            if first != second:
                raise LoaderError(
                    f"prepare stores one result for each sample, but samples {indices} gave two "
                    "different ones when they were made twice. Do what is random afterwards, in "
                    "map or the loader's transform."
                )
        origin = Origin(self._text, probes, results[: len(probes)])
        rows = plan.block_rows(2 * sum(map(len, probes)), sum(size for _, size in tried))
        stem = self._folder / digest([origin, rows, plan.facts()])[:16]
        files = contextlib.ExitStack()
        try:
            with self._writing():
                draft = Draft(stem, -(-plan.length // rows), files)
            missing = draft.missing()
            counts = (plan.length - missing * rows).clip(max=rows)
            bar = {"desc": f"Preparing {self._key}", "unit": " samples", "total": plan.length}
            with progress_bar(progress, initial=plan.length - int(counts.sum()), **bar) as advance:
                for at, block in enumerate(run(plan.jobs(missing, rows))):
                    with self._writing():
                        draft.add(missing.item(at), block)
                    advance(counts.item(at))
            with self._writing():
                manifest = draft.finish(origin)
        finally:
            with contextlib.suppress(OSError):  # Closing tries a write that has failed again.
                files.close()
        if plan.length and not manifest.samples:
            warn(f"prepare(key={self._key!r}) dropped every sample. Does the function return one?")
        return manifest

    def _compare_results(self, run: _Run, origin: Origin) -> None:
        results = [*map(_checksum, run(_jobs(origin.probes)))]
        for indices, old, new in zip(origin.probes, origin.results, results, strict=True):
            if old != new:
                raise self._stale(f"gives other results for samples {indices}")

    def _stale(self, how: str, details: str = "") -> LoaderError:
        return LoaderError(
            f"since key={self._key!r} was prepared, the function {how}, so the stored samples are "
            f"stale. Pass a new key, or delete {str(self._folder)!r} to prepare them again."
            + details
        )

    @contextlib.contextmanager
    def _workers(self, workers: int | RayWorkers) -> Iterator[_Run]:
        sampler = GivenJobs(self._plan.length)
        options: dict[str, Any] = {"collate": as_it_is, "workers": workers, "prefetch": _PREFETCH}
        with (
            _unfinished_modules_by_value(),
            Loader(self._work, batch_sampler=sampler, **options) as loader,
        ):

            def run(jobs: Iterable[Job]) -> Iterator[Encoded]:
                sampler.jobs = jobs
                return iter(loader)

            yield run

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"can't write the prepared data in {str(self._folder)!r}: {error.strerror}. "
                "Finished blocks are kept. Make room or give access, and call prepare again to go "
                "on, or pass another folder.",
            ) from error


def _name(source: Indexed, key: Any) -> str:
    """Of the folder. Only the digest tells two apart."""
    if not isinstance(key, str) or not key:
        raise TypeError(f"key must be some text that names this preparation, not {key!r}")
    if getattr(getattr(source, "decoding", None), "is_random", False):
        raise ValueError(
            "prepare would keep one random crop or flip for all epochs. Decode without them first, "
            "as in ds.with_decode(Image(256, crop=None)).prepare(key=...).with_decode(random)."
        )
    if (version := version_of(source)) is None:
        raise TypeError(
            f"prepare can't tell when the samples of {source!r} change. Wrap your own dataset as "
            'aloader.Dataset(dataset, version="1"), and change the version whenever they do.'
        )
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', key)[:40]}-{digest([version, key])[:32]}"


@contextlib.contextmanager
def _unfinished_modules_by_value() -> Iterator[None]:
    """A worker that imported a module which calls ``prepare`` would wait for its parent's lock."""
    modules, frame = [], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        name = frame.f_globals.get("__name__")
        is_new = name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value()
        if frame.f_code.co_name == "<module>" and is_new and name != "__main__":
            cloudpickle.register_pickle_by_value(module := sys.modules[str(name)])
            modules.append(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _one_of(workers: int | RayWorkers) -> int | RayWorkers:
    return RayWorkers(1, **workers._options) if isinstance(workers, RayWorkers) else min(workers, 1)


def _jobs(probes: list[list[int]]) -> list[Job]:
    return [Job(indices, 0, 0, PROBE_ROWS * at) for at, indices in enumerate(probes)]


def _checksum(block: Encoded) -> int:
    return hash_of(block.data[: block.origins].data, hash_of(json.dumps(block.fields).encode()))
