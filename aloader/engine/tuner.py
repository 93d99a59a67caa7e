"""How many workers, how far ahead, and how many jobs in a message. A state machine with no I/O.

- While the consumer waits or is quick, small batches get enough prefetch for ``_BUFFER`` seconds of
  work, in bundles of ``_MESSAGE`` seconds. That is cheap, so it isn't tested.
- Any other change is a trial: one at a time, and judged by the reading after next. More is kept
  only if it helps, and less only if it doesn't hurt. After a failure, that kind of change waits
  twice as long as it last did.
- The workers, and the batches that they make ahead, fit in ``Limits.memory``. Prefetch
  gives way first, and then workers. What the user chose is never changed.

None of the three is part of a job, so none changes the data.
"""

from __future__ import annotations

import enum
import math
import sys
from typing import NamedTuple

LEAST_PREFETCH = 2
MOST_BUNDLED = 64
LARGEST_BUNDLED = 64 * 1024
"""Bytes of a batch. A larger one is worth a message, and a slab, of its own."""
_MESSAGE, _MESSAGES_AHEAD = 0.004, 4
_BUFFER = _MESSAGE * _MESSAGES_AHEAD
_LONG_BUFFER = 0.125  # For the smallest batches, which cost next to nothing to keep.
_LONG_MESSAGE, _LONGEST_MESSAGE, _MOST_MESSAGES = 0.016, 0.020, 1000  # The last is for a second.
_LARGEST_BUFFERED = 1 << 20  # Bytes of a batch. For a larger one, more prefetch must prove itself.
_MOST_TRIED = 16  # Prefetch, where the time of a batch doesn't call for more.
# Shares of the consumer's time, and of the workers'.
_STARVED = 0.02
_IDLE, _COMFORTABLE, _BUSY, _SATURATED = 0.4, 0.6, 0.75, 0.93
# Batches a second, from which their messages slow the consumer's own code even if it never waits.
_QUICK = 500
_NOTICEABLE = 1.05
_SHORTEST_TRIAL = 0.1  # Seconds of a reading. A shorter one is mostly noise.
# New slabs are slow to touch, so a run must have lasted this long for each byte of them.
_SECONDS_PER_TRIED_BYTE = 50e-9
# Seconds of passes. Ending a worker waits longest, since it takes with it whatever it had warmed.
_FIRST_PAUSE, _LONGEST_PAUSE, _CALM_FOR_PREFETCH, _CALM_FOR_WORKERS = 2.0, 300.0, 1.0, 5.0


class Choice(NamedTuple):
    workers: int
    prefetch: int
    bundle: int = 1
    """The most jobs in one message."""


class Limits(NamedTuple):
    workers: int | None
    """The most that there may be. None where their number is fixed."""
    prefetch: bool
    """Whether it may change."""
    bundles: bool
    memory: int


class Measurement(NamedTuple):
    """What has happened since the last one."""

    seconds: float
    waited: float
    """The part of ``seconds`` in which the consumer waited."""
    delivered: int
    work: float
    """Seconds in which a worker had a job, summed over the workers."""
    made: int
    batch_bytes: int
    worker_bytes: int

    @property
    def rate(self) -> float:
        return self.delivered / self.seconds

    @property
    def wait(self) -> float:
        return self.waited / self.seconds

    @property
    def working(self) -> float:
        """How many workers had a job, on average."""
        return self.work / self.seconds

    @property
    def cost(self) -> float:
        return self.work / self.made


class _Move(enum.Enum):
    HIRE = enum.auto()
    DEEPEN = enum.auto()
    DISMISS = enum.auto()
    SHORTEN = enum.auto()


class _Experiment(NamedTuple):
    move: _Move
    choice: Choice
    reading: Measurement
    """This and ``choice`` are from before the move."""


class Tuner:
    def __init__(self, first: Choice, limits: Limits) -> None:
        self.choice, self.limits = first, limits
        self.room = sys.maxsize
        """How many batches fit in the memory that the workers leave."""
        self._clock = 0.0
        self._settling = False
        self._trial: _Experiment | None = None
        self._pauses = dict.fromkeys(_Move, _FIRST_PAUSE)
        self._not_before = dict.fromkeys(_Move, 0.0)
        self._put_off_shrinking()

    def hear(self, reading: Measurement) -> None:
        self._clock += reading.seconds
        settling, self._settling = self._settling, False
        if self._change(self._allowed(self.choice, reading)):
            self._trial = None
        elif not settling and (self._trial is None or self._judge(self._trial, reading)):
            is_pressed = reading.wait > _STARVED or reading.rate > _QUICK
            if is_pressed and self._change(self._buffered(reading)):
                self._put_off_shrinking()
            elif reading.seconds >= _SHORTEST_TRIAL:
                self._begin_trial(reading)
        left = self.limits.memory - self.choice.workers * reading.worker_bytes
        self.room = left // max(1, reading.batch_bytes)

    def no_more_than(self, workers: int) -> None:
        """Another one couldn't be started."""
        self.limits, self._trial = self.limits._replace(workers=workers), None
        self._change(self.choice._replace(workers=min(workers, self.choice.workers)))

    def forget_batches(self) -> None:
        prefetch = LEAST_PREFETCH if self.limits.prefetch else self.choice.prefetch
        if self._change(Choice(self.choice.workers, prefetch)):
            self._trial = None

    def _change(self, choice: Choice) -> bool:
        if choice == self.choice:
            return False
        self.choice, self._settling = choice, True
        return True

    def _buffered(self, reading: Measurement) -> Choice:
        workers, prefetch, bundle = self.choice
        bundle = max(bundle, _bundle_for(reading.cost))
        # With many workers, even messages of the usual length are too many for one engine.
        if reading.rate / bundle > _MOST_MESSAGES and 2 * bundle * reading.cost <= _LONG_MESSAGE:
            bundle = min(2 * bundle, MOST_BUNDLED)
        if self.limits.prefetch and reading.batch_bytes <= _LARGEST_BUFFERED:
            prefetch = max(prefetch, _prefetch_for(reading))
            if self._may_bundle(reading) and bundle > 1:
                prefetch = max(prefetch, bundle * _MESSAGES_AHEAD)
        return self._allowed(Choice(workers, prefetch, bundle), reading)

    def _begin_trial(self, reading: Measurement) -> None:
        before = self.choice
        for move in self._worth_trying(reading):
            if self._clock >= self._not_before[move] and self._change(self._after(move, reading)):
                self._trial = _Experiment(move, before, reading)
                return

    def _worth_trying(self, reading: Measurement) -> list[_Move]:
        busy = reading.working / self.choice.workers
        fewer = [_Move.DISMISS] if busy < _IDLE else []
        if reading.wait <= _STARVED:
            return fewer if reading.rate > _QUICK else [_Move.SHORTEN, *fewer]
        if busy > _SATURATED:
            return [_Move.HIRE]
        if busy > _BUSY:
            return [_Move.HIRE, _Move.DEEPEN]
        return [_Move.DEEPEN, *(fewer or [_Move.HIRE])]

    def _after(self, move: _Move, reading: Measurement) -> Choice:
        (workers, prefetch, bundle), limits = self.choice, self.limits
        if move is _Move.HIRE and limits.workers is not None:
            workers = min(2 * workers, limits.workers)
        elif move is _Move.DISMISS and limits.workers is not None:
            needed = math.ceil(reading.working / _COMFORTABLE)
            workers = min(workers, max(1, needed, workers // 4))
        elif move is _Move.DEEPEN and limits.prefetch and prefetch < max(_MOST_TRIED, 8 * bundle):
            fits = self._bytes(Choice(workers, 2 * prefetch), reading) <= limits.memory
            added = workers * prefetch * reading.batch_bytes
            prefetch *= 2 if fits and self._clock >= added * _SECONDS_PER_TRIED_BYTE else 1
        elif move is _Move.SHORTEN and limits.prefetch:
            prefetch = max(LEAST_PREFETCH, prefetch // 2)
        return self._allowed(Choice(workers, prefetch, bundle), reading)

    def _judge(self, trial: _Experiment, now: Measurement) -> bool:
        """Whether the change is kept."""
        move, before, self._trial = trial.move, trial.reading, None
        if move in (_Move.HIRE, _Move.DEEPEN):
            kept = now.rate > before.rate * _NOTICEABLE or now.wait < before.wait / 2
            # Prefetch helps only by keeping the workers busier. Any other gain was luck.
            kept &= move is _Move.HIRE or now.working > before.working or now.wait <= _STARVED
        elif before.wait > _STARVED:
            kept = now.rate * _NOTICEABLE > before.rate
        else:
            kept = now.wait <= _STARVED
        if not kept:
            self._not_before[move] = self._clock + self._pauses[move]
            self._pauses[move] = min(2 * self._pauses[move], _LONGEST_PAUSE)
            self._change(self._allowed(trial.choice, now))
        elif move in (_Move.HIRE, _Move.DEEPEN):
            self._pauses[move] = _FIRST_PAUSE
            self._put_off_shrinking()
        return kept

    def _put_off_shrinking(self) -> None:
        for move, calm in (_Move.SHORTEN, _CALM_FOR_PREFETCH), (_Move.DISMISS, _CALM_FOR_WORKERS):
            self._not_before[move] = max(self._not_before[move], self._clock + calm)

    def _allowed(self, choice: Choice, reading: Measurement) -> Choice:
        """``choice``, less whatever the memory or the batches as they now are rule out."""
        (workers, prefetch, bundle), limits = choice, self.limits
        # Four times as much as is called for stays, or noise would keep changing it.
        most = max(_MOST_TRIED, 4 * _prefetch_for(reading))
        while limits.prefetch and prefetch > LEAST_PREFETCH:
            if (
                prefetch <= most
                and self._bytes(Choice(workers, prefetch), reading) <= limits.memory
            ):
                break
            prefetch //= 2
        if limits.workers is not None:
            room = limits.memory // max(1, self._bytes(Choice(1, prefetch), reading))
            workers = max(1, min(workers, room, limits.workers))
        if not self._may_bundle(reading):
            bundle = 1
        elif bundle * reading.cost > _LONGEST_MESSAGE:
            bundle = _bundle_for(reading.cost)
        return Choice(workers, prefetch, max(1, min(bundle, prefetch // _MESSAGES_AHEAD)))

    def _may_bundle(self, reading: Measurement) -> bool:
        return self.limits.bundles and reading.batch_bytes <= LARGEST_BUNDLED

    @staticmethod
    def _bytes(choice: Choice, reading: Measurement) -> int:
        batches = choice.prefetch * reading.batch_bytes
        return choice.workers * (reading.worker_bytes + batches)


def _bundle_for(cost: float) -> int:
    return _power_of_two(min(_MESSAGE / cost, MOST_BUNDLED))


def _prefetch_for(reading: Measurement) -> int:
    seconds = _LONG_BUFFER if reading.batch_bytes <= LARGEST_BUNDLED else _BUFFER
    return _power_of_two(min(seconds / reading.cost, MOST_BUNDLED * _MESSAGES_AHEAD))


def _power_of_two(near: float) -> int:
    return 1 << max(0, round(math.log2(near)))
