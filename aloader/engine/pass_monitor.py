"""On the consumer's side: times one pass, and counts its bad samples against ``max_errors``.

Bad samples count as their batch is delivered, so reading ahead never changes what is raised.
"""

from __future__ import annotations

import logging
from time import perf_counter

from aloader.engine.metrics import Metrics
from aloader.engine.trace import CONSUMER
from aloader.errors import add_note, summary
from aloader.executors.base import Outcome


class PassMonitor:
    def __init__(
        self, metrics: Metrics, on_error: str, max_errors: int, several_ranks: bool
    ) -> None:
        self.metrics = metrics
        self.asked = 0.0
        """When the consumer first asked for the next batch."""
        self._on_error, self._max_errors, self._several_ranks = on_error, max_errors, several_ranks
        self._errors = 0
        self._answered = 0.0

    def admit(self, outcome: Outcome) -> Outcome | None:
        """What the consumer is about to get, or None if the batch is left out."""
        metrics = self.metrics
        if outcome.bad:
            outcome = self._judge(outcome)
            if outcome.error is None and not outcome.samples:
                return None
        samples = 0
        if outcome.error is None:
            samples = outcome.samples
            metrics.batches += 1
            metrics.samples += samples
        asked, now = self.asked, perf_counter()
        if metrics.warm and not self._answered:
            metrics.starting += now - asked
        answered, self._answered, self.asked = self._answered or asked, now, 0.0
        if metrics.warm:
            metrics.consumed += asked - answered
            metrics.waited += now - asked
            metrics.timed_samples += samples
        metrics.warm = True
        if metrics.trace is not None:
            metrics.trace.span(CONSUMER, "step", answered, asked)
            metrics.trace.span(CONSUMER, "wait", asked, now)
        return outcome

    def _judge(self, outcome: Outcome) -> Outcome:
        self._errors += len(outcome.bad)
        why = None
        if self._errors > self._max_errors:
            why = (
                f"This pass has had {self._errors} bad samples, which is more than "
                f"max_errors={self._max_errors}."
            )
        elif not outcome.samples and self._on_error == "replace":
            why = "No good sample was found to take its place."
        elif not outcome.samples and self._several_ranks:
            why = (
                "Its whole batch is bad, and leaving that out would leave this rank a step short. "
                'Use on_error="replace".'
            )
        for error in outcome.bad[: -1 if why else None]:
            self._record(error)
        if why is None:
            return outcome
        add_note(outcome.bad[-1], why)
        return Outcome(error=outcome.bad[-1])

    def _record(self, error: Exception) -> None:
        metrics, index = self.metrics, getattr(error, "sample_index", None)
        notes = getattr(error, "__notes__", None) or [""]
        text = f"{summary(error)} ({notes[-1]})"
        metrics.bad_samples += 1
        metrics.skipped.append((index, text[:1000]))
        verb = "Replaced" if self._on_error == "replace" else "Skipped"
        logger = logging.getLogger("aloader")
        logger.warning("%s sample %r: %s", verb, index, text)
        logger.debug("The traceback of sample %r:", index, exc_info=error)
        if metrics.trace is not None:
            metrics.trace.instant(CONSUMER, "bad sample", text)
