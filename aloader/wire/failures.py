"""An error in user code, on its way to the place of its batch in the consumer's loop."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aloader.batch import layout
from aloader.context import Job
from aloader.errors import WorkerError, can_be_raised, deliverable, summary

_MAX_NAMED = 8
VERDICT = "_aloader_verdict"
"""Set on an error that the parent made, whose traceback in the worker would say nothing."""


class RemoteTraceback(Exception):
    """The cause of an error from a worker process: that process's own traceback, as text."""


class Failure(Exception):
    """``error`` was raised ``where``, which reads like "while reading sample 7"."""

    def __init__(self, error: BaseException, where: str, index: Any = None) -> None:
        self.error, self.where, self.index = error, where, index

    @staticmethod
    def of_all(failures: list[Failure]) -> Failure:
        """The first, with word of the others."""
        for other in failures[1:]:
            failures[0].where += f", as was {summary(other.error)} {other.where}"
        return failures[0]

    def for_consumer(self) -> Exception:
        """The error to raise, where the code ran in the consumer's process."""
        return _annotated(self.error, self.where, self.index)

    def report(
        self, worker: int, known: Mapping[int, int], objects: Sequence[Any]
    ) -> FailureReport:
        """The error, ready to leave a worker process. ``objects`` are what ``known`` numbers."""
        index, is_verdict = None, vars(self.error).pop(VERDICT, False)
        with contextlib.suppress(Exception):
            index = layout.pack(self.index, known)
        return FailureReport(
            _pickled(self.error, known, objects) if can_be_raised(self.error) else None,
            summary(self.error),
            "" if is_verdict else "".join(traceback.format_exception(self.error)),
            f"in worker {worker} {self.where}",
            index,
        )


class FailureReport(NamedTuple):
    pickled: layout.Tree | None
    summary: str
    traceback: str
    where: str
    pickled_sample_index: layout.Tree | None

    def for_consumer(self, known: Sequence[Any]) -> Exception:
        error = _unpickled(self.pickled, known)
        if not isinstance(error, Exception):
            error = WorkerError(f"{self.summary} (raised {self.where})")
        if self.traceback:  # Not by assignment, which a frozen dataclass would refuse.
            object.__setattr__(error, "__cause__", RemoteTraceback(f"\n{self.traceback.rstrip()}"))
        return _annotated(error, self.where, _unpickled(self.pickled_sample_index, known))


def name_samples(job: Job) -> str:
    names = ", ".join(map(repr, job.indices[:_MAX_NAMED]))
    more = len(job.indices) - _MAX_NAMED
    plural = "s" if len(job.indices) > 1 else ""
    return f"sample{plural} {names}" + (f" and {more} more" if more > 0 else "")


def _annotated(error: BaseException, where: str, index: Any) -> Exception:
    error = deliverable(error, where)
    vars(error)["sample_index"] = index
    return error


def _pickled(
    error: BaseException, known: Mapping[int, int], objects: Sequence[Any]
) -> layout.Tree | None:
    """The first form of the error that comes back from a pickle with its type and message."""
    for form in (error, _WithoutConstructor(error)):
        with contextlib.suppress(Exception):
            pickled = layout.pack(form, known)
            copy = layout.unpack(pickled, objects)
            if type(copy) is type(error) and summary(copy) == summary(error):
                return pickled
    return None


def _unpickled(pickled: layout.Tree | None, known: Sequence[Any]) -> Any:
    with contextlib.suppress(Exception):
        return None if pickled is None else layout.unpack(pickled, known)
    return None


class _WithoutConstructor:
    """Pickles an exception whose constructor doesn't take its ``args``."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self._error), self._error.args, vars(self._error))


def _restore(kind: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    object.__setattr__(error, "args", args)
    vars(error).update(state)
    return error
