"""Where a fit stands, and how to tell Lightning's loops to go on from just there.

Lightning works that out from counters whose meaning depends on the hook that saved them. From some
it takes a batch too many, skips an epoch's number, drops the rest of an epoch or leaves out a
validation, and each of those changes later batches. So the counters are rewritten as they are
loaded, to one of two forms: between epochs, or after a whole batch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

_STAGES = "ready", "started", "processed", "completed"


class FitPlace(NamedTuple):
    epoch: int
    batches: int
    """Of this epoch, that have been trained on."""
    total_batches: int
    last: bool = False
    """Whether those are all that the epoch has."""
    validates: bool = False
    """Whether the schedule has a validation after the last of them."""
    validated: bool = False

    @classmethod
    def at_start(cls, trainer: Any) -> FitPlace:
        return cls(trainer.current_epoch, 0, trainer.fit_loop.total_batch_idx + 1)

    @classmethod
    def after_batch(cls, trainer: Any) -> FitPlace:
        batches, total = trainer.fit_loop.batch_idx + 1, trainer.fit_loop.total_batch_idx + 1
        last = trainer.is_last_batch or batches == trainer.num_training_batches
        epochs, interval = trainer.check_val_every_n_epoch, trainer.val_check_batch
        this_epoch = trainer.enable_validation and (trainer.current_epoch + 1) % (epochs or 1) == 0
        if not this_epoch or interval is None:  # With None, it goes by the clock.
            validates = False
        elif interval == float("inf"):
            validates = last
        else:
            validates = (batches if epochs else total) % interval == 0
        return cls(trainer.current_epoch, batches, total, last, validates)

    def is_behind(self, trainer: Any) -> bool:
        """Whether the fit has finished with a batch since."""
        batches = trainer.fit_loop.epoch_loop.batch_progress
        is_idle = batches.current.processed == batches.current.ready
        return bool(is_idle and batches.total.ready > self.total_batches)

    def next_epoch(self) -> FitPlace:
        return FitPlace(self.epoch + 1, 0, self.total_batches)

    def write_to(self, loop: dict[str, Any]) -> None:
        """``loop`` is the fit loop's part of a checkpoint."""
        batches = loop["epoch_loop.batch_progress"]
        if batches["total"]["completed"] < self.total_batches and not self.validates:
            # Lightning counts a step for its loggers after the hook that saved this.
            counts = loop["epoch_loop.state_dict"]
            counts["_batches_that_stepped"] = counts.get("_batches_that_stepped", 0) + 1
        epochs = _counters(self.epoch, under_way=self.batches > 0)
        loop["epoch_progress"] |= {"total": epochs, "current": dict(epochs)}
        batches["total"], batches["current"] = map(_counters, (self.total_batches, self.batches))
        batches["is_last_batch"] = self.last
        # A validation that seems to be under way is run, here from its first batch.
        validation = loop["epoch_loop.val_loop.batch_progress"]
        owed = self.validates and not self.validated
        validation["total"] = _counters(validation["total"]["completed"], under_way=owed)
        validation |= {"current": _counters(0), "is_last_batch": False}


def _counters(done: int, under_way: bool = False) -> dict[str, int]:
    return dict.fromkeys(_STAGES, done) | dict.fromkeys(_STAGES[:2], done + under_way)
