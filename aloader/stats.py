"""``Stats``: where a loader's time has gone, what holds it up, and what to do about that."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from aloader._util.environment import usable_cpus
from aloader.datasets.sources import SourceKind
from aloader.engine.tuner import Choice

if TYPE_CHECKING:
    from aloader.config import Config
    from aloader.engine.engine import Engine
    from aloader.engine.metrics import Metrics

Bottleneck = Literal["read", "transform", "collate", "copy", "consumer"]

# Shares of the time. Waiting for less than the first costs too little to be worth a change.
_NEGLIGIBLE, _MOST = 0.1, 0.5
# Workers that use less than this share of the CPU time that they could get are waiting.
_COMPUTING = 0.3


class _Names(NamedTuple):
    """What the loader that is being advised calls its arguments."""

    workers: str = "workers"
    prefetch: str = "prefetch"


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals over a loader's life. Print it for a summary."""

    batches: int
    """Batches delivered."""
    samples: int
    """Samples delivered."""
    restarts: int
    """Workers that died or were stuck, and were replaced."""
    bad_samples: int
    """How many samples ``on_error`` has skipped or replaced."""
    skipped: tuple[Any, ...]
    """Their indices, or their positions in a stream: the latest 10,000."""
    errors: tuple[str, ...] = field(repr=False)
    """What was wrong with each of ``skipped``."""
    seconds: float
    """Spent in passes, from the first batch on."""
    samples_per_second: float
    """The rate over ``seconds``."""
    waited: float
    """The share of ``seconds`` in which the consumer waited for a batch."""
    read_seconds: float
    """Spent reading, summed over the workers. It includes a live source or your own sampler.

    Samples that overlap share their worker's time, here and in the next two fields.
    """
    transform_seconds: float
    """Spent in the transform, summed over the workers."""
    collate_seconds: float
    """Spent collating and writing to shared memory, summed over the workers."""
    copy_seconds: float
    """In which any copy to the device was under way."""
    slabs: int
    """The segments of shared memory that hold batches now."""
    slab_bytes: int
    """Their total size."""
    workers: int
    """The workers in use now, whether you or the loader chose the number."""
    prefetch: int
    """The batches that each worker may be ahead now."""
    batches_per_message: int
    """How many small batches travel together now."""
    bottleneck: Bottleneck | None
    """The slowest stage, or ``"consumer"``. None until there have been two batches."""
    advice: str
    """What to change, in a sentence."""

    def __str__(self) -> str:
        stages = ("read", "transform", "collate", "copy")
        times = ", ".join(f"{name} {getattr(self, f'{name}_seconds'):.2f} s" for name in stages)
        lines = [
            f"{self.batches:,} batches, {self.samples:,} samples, {self.samples_per_second:,.0f} "
            f"samples/s. The consumer waited {self.waited:.0%} of {self.seconds:.2f} s.",
            f"Time in {times}. {self.slabs} slabs hold {self.slab_bytes / 1e6:,.1f} MB.",
            f"Workers: {self.workers}. Prefetch: {self.prefetch}. "
            f"Batches per message: {self.batches_per_message}.",
        ]
        if self.restarts or self.bad_samples:
            latest = ", ".join(map(repr, self.skipped[-5:]))
            bad = f"{self.bad_samples:,}" + (f" (latest: {latest})" if latest else "")
            lines.append(f"Workers replaced: {self.restarts:,}. Bad samples: {bad}.")
        verdict = "" if self.bottleneck is None else f"Bottleneck: {self.bottleneck}. "
        return "\n".join([*lines, verdict + self.advice])


def summarise(metrics: Metrics, config: Config, engine: Engine | None) -> Stats:
    slabs = (0, 0) if engine is None else engine.executor.slabs()
    seconds, skipped = metrics.waited + metrics.consumed, metrics.skipped.copy()
    choice = metrics.choice or Choice(config.workers, config.prefetch)
    config = replace(config, workers=choice.workers)
    bottleneck, advice = None, "There have been too few batches to tell what holds them up."
    if seconds > 0:
        bottleneck, advice = _diagnose(metrics, config, seconds)
    return Stats(
        batches=metrics.batches,
        samples=metrics.samples,
        restarts=metrics.restarts,
        bad_samples=metrics.bad_samples,
        skipped=tuple(index for index, _ in skipped),
        errors=tuple(text for _, text in skipped),
        seconds=seconds,
        samples_per_second=metrics.timed_samples / seconds if seconds else 0.0,
        waited=metrics.waited / seconds if seconds else 0.0,
        read_seconds=metrics.read + metrics.source,
        transform_seconds=metrics.transform,
        collate_seconds=metrics.collate,
        copy_seconds=metrics.copy,
        slabs=slabs[0],
        slab_bytes=slabs[1],
        workers=choice.workers,
        prefetch=choice.prefetch,
        batches_per_message=choice.bundle,
        bottleneck=bottleneck,
        advice=advice,
    )


def _diagnose(metrics: Metrics, config: Config, seconds: float) -> tuple[Bottleneck, str]:
    stages: dict[Bottleneck, float] = {
        "read": metrics.read,
        "transform": metrics.transform,
        "collate": metrics.collate,
    }
    stage, work = max(stages, key=stages.__getitem__), sum(stages.values())
    working, waited = work / max(1, config.workers), metrics.waited / seconds
    busiest = max(working, metrics.copy, metrics.source)
    names = _Names("num_workers", "prefetch_factor") if config.recipe.like_torch else _Names()
    tunes_prefetch = config.limits is not None and config.limits.prefetch
    if waited < _NEGLIGIBLE:
        return "consumer", "The loader keeps up, so nothing in it needs to change."
    if metrics.starting > _MOST * metrics.waited and busiest < _MOST * seconds and config.workers:
        keep = ", or pass persistent_workers=True" if config.recipe.like_torch else ""
        return "consumer" if waited < _MOST else stage, (
            f"Most of the waiting is for each epoch's first batch. Make epochs longer{keep}."
        )
    if waited < _MOST and busiest < _MOST * seconds:
        rest = f"Raise {names.prefetch}" if config.workers else f"Use {names.workers}"
        rest = "" if tunes_prefetch else f" {rest} to hide the rest."
        return "consumer", f"Your own step takes most of the time.{rest}"
    if metrics.copy == busiest:
        return "copy", (
            "The copy to the device takes longest. Send fewer bytes: keep images as uint8, and "
            "convert them on the device."
        )
    if metrics.source == busiest and config.recipe.kind is SourceKind.LIVE:
        return "read", (
            "The live source takes longest, and it runs in this process. Move its work into "
            "transform, or read with aloader.Shards."
        )
    if metrics.source == busiest:
        return "read", (
            "Choosing the samples takes longest, and the sampler runs in this process. Make it "
            "cheaper, or raise batch_size."
        )
    if working < _MOST * seconds:
        slow_to_send = "" if config.ray is None else ", or slow to cross the network"
        shards = (
            config.recipe.kind in (SourceKind.SHARDS, SourceKind.ITERABLE) and config.workers > 1
        )
        return stage, (
            f"The workers are idle {1 - working / seconds:.0%} of the time, because batches are "
            f"quick to make or uneven{slow_to_send}. Raise batch_size"
            + ("." if tunes_prefetch else f" or {names.prefetch}.")
            + (" If there are fewer shards or lanes than workers, make more." if shards else "")
        )
    advice = _for_busy_workers(stage, metrics.computing / work, config, names)
    if stage == "read" and config.recipe.kind is SourceKind.SHARDS:
        advice += " A lane is read in turn, so that helps only while there are lanes to spare."
    elif stage == "read" and config.recipe.kind is SourceKind.ITERABLE:
        advice += " The dataset must split itself among them."
    return stage, advice


def _for_busy_workers(stage: Bottleneck, computing: float, config: Config, names: _Names) -> str:
    recipe, workers, cpus = config.recipe, config.workers, usable_cpus()
    if config.ray is not None:
        cpus = workers + 1  # Each has its own, and the cluster may have more.
    more_workers = f"raise {names.workers} from {workers}"
    if computing < _COMPUTING * min(1, cpus / max(1, workers)):
        waiting = "It is waiting, as for a disk or a network"
        in_turn = stage == "collate" or (stage == "read" and recipe.kind is SourceKind.ITERABLE)
        if in_turn or recipe.like_torch:
            return f"{waiting}: {more_workers}, even past the number of CPUs."
        blocks = ", and see that no sync call blocks its loop" if recipe.samples_await else ""
        return f"{waiting}: raise concurrency from {recipe.concurrency}{blocks}."
    if workers < cpus:
        return f"It is computing: {more_workers}."
    cluster = "" if recipe.like_torch else ", as with aloader.RayWorkers"
    return (
        f"It is computing, on all {cpus} CPUs: make {stage} cheaper, or raise {names.workers} "
        f"where there are more CPUs{cluster}."
    )
