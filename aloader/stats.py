"""``Stats``: where a loader's time has gone, what holds it up, and what to do about that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from aloader.environment import usable_cpus

if TYPE_CHECKING:
    from aloader.engine.meter import Meter
    from aloader.options import Options

Bottleneck = Literal["read", "transform", "collate", "copy", "consumer"]

# Shares of the time. Waiting for less than the first costs too little to be worth a change.
_NEGLIGIBLE, _MOST = 0.1, 0.5
# Workers that use less than this share of the CPU time that they could get are waiting.
_COMPUTING = 0.3


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals over a loader's life. Print it for a summary."""

    batches: int
    samples: int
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
    waited: float
    """The share of ``seconds`` in which the consumer waited for a batch."""
    read_seconds: float
    """This and the next two are summed over the workers."""
    transform_seconds: float
    collate_seconds: float
    copy_seconds: float
    slabs: int
    slab_bytes: int
    bottleneck: Bottleneck | None
    """None until there have been two batches."""
    advice: str

    def __str__(self) -> str:
        stages = ("read", "transform", "collate", "copy")
        times = ", ".join(f"{name} {getattr(self, f'{name}_seconds'):.2f} s" for name in stages)
        lines = [
            f"{self.batches:,} batches, {self.samples:,} samples, {self.samples_per_second:,.0f} "
            f"samples/s. The consumer waited {self.waited:.0%} of {self.seconds:.2f} s.",
            f"Time in {times}. {self.slabs} slabs hold {self.slab_bytes / 1e6:,.1f} MB.",
        ]
        if self.restarts or self.bad_samples:
            latest = ", ".join(map(repr, self.skipped[-5:]))
            bad = f"{self.bad_samples:,}" + (f" (latest: {latest})" if latest else "")
            lines.append(f"Workers replaced: {self.restarts:,}. Bad samples: {bad}.")
        verdict = "" if self.bottleneck is None else f"Bottleneck: {self.bottleneck}. "
        return "\n".join([*lines, verdict + self.advice])


def summarise(meter: Meter, options: Options, slabs: tuple[int, int]) -> Stats:
    seconds, skipped = meter.waited + meter.consumed, meter.skipped.copy()
    bottleneck, advice = None, "There have been too few batches to tell what holds them up."
    if seconds > 0:
        bottleneck, advice = _diagnose(meter, options, seconds)
    return Stats(
        batches=meter.batches,
        samples=meter.samples,
        restarts=meter.restarts,
        bad_samples=meter.bad_samples,
        skipped=tuple(index for index, _ in skipped),
        errors=tuple(text for _, text in skipped),
        seconds=seconds,
        samples_per_second=meter.timed_samples / seconds if seconds else 0.0,
        waited=meter.waited / seconds if seconds else 0.0,
        read_seconds=meter.read + meter.source,
        transform_seconds=meter.transform,
        collate_seconds=meter.collate,
        copy_seconds=meter.copy,
        slabs=slabs[0],
        slab_bytes=slabs[1],
        bottleneck=bottleneck,
        advice=advice,
    )


def _diagnose(meter: Meter, options: Options, seconds: float) -> tuple[Bottleneck, str]:
    stages: dict[Bottleneck, float] = {
        "read": meter.read,
        "transform": meter.transform,
        "collate": meter.collate,
    }
    stage, work = max(stages, key=stages.__getitem__), sum(stages.values())
    working, waited = work / max(1, options.workers), meter.waited / seconds
    busiest = max(working, meter.copy, meter.source)
    if waited < _NEGLIGIBLE:
        return "consumer", "The loader keeps up, so nothing in it needs to change."
    if waited < _MOST and busiest < _MOST * seconds:
        rest = "Raise prefetch" if options.workers else "Use workers"
        return "consumer", f"Your own step takes most of the time. {rest} to hide the rest."
    if meter.copy == busiest:
        return "copy", (
            "The copy to the device takes longest. Send fewer bytes: keep images as uint8, and "
            "convert them on the device."
        )
    if meter.source == busiest:
        return "read", (
            "The live source or the sampler takes longest, and it runs in this process. Move its "
            "work into transform, or read with aloader.Shards."
        )
    if working < _MOST * seconds:
        slow_to_send = "" if options.ray is None else ", or slow to cross the network"
        return stage, (
            f"The workers are idle {1 - working / seconds:.0%} of the time, because batches are "
            f"quick to make or uneven{slow_to_send}. Raise batch_size or prefetch."
        )
    return stage, _for_busy_workers(stage, meter.computing / work, options)


def _for_busy_workers(stage: Bottleneck, computing: float, options: Options) -> str:
    workers, cpus, concurrency = options.workers, usable_cpus(), options.recipe.concurrency
    if options.ray is not None:
        cpus = workers + 1  # Each has its own, and the cluster may have more.
    if computing < _COMPUTING * min(1, cpus / max(1, workers)) and stage != "collate":
        return f"It is waiting, as for a disk or a network: raise concurrency from {concurrency}."
    if workers < cpus:
        return f"It is computing: raise workers from {workers}."
    return (
        f"It is computing, on all {cpus} CPUs: make {stage} cheaper, or raise workers where there "
        "are more CPUs, as with aloader.RayWorkers."
    )
