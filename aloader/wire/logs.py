"""Workers' log records, which go to the handlers that the program has set up in its own process."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

_PLAIN = (str, int, float, bool, bytes, type(None))
_SENT, _FILTERED = "_aloader_sent", "_aloader_filtered"


class LogSetUp(NamedTuple):
    disabled_level: int
    loggers: list[tuple[str, int, bool, bool, bool]]
    """Each one's name, ``level``, ``propagate`` and ``disabled``, and whether it has a handler."""

    @classmethod
    def here(cls) -> LogSetUp:
        loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
        described = [
            (each.name, each.level, each.propagate, each.disabled, _has_handler(each))
            for each in loggers
            if isinstance(each, logging.Logger)
        ]
        return cls(logging.root.manager.disable, described)


class Forwarder(logging.Handler):
    """In a worker, it takes the place of the handlers of each logger that has any in the parent."""

    def __init__(self, set_up: LogSetUp, send: Callable[[dict[str, Any]], object]) -> None:
        super().__init__()
        self._send, self._pid = send, os.getpid()
        for name, level, propagate, disabled, has_handler in set_up.loggers:
            logger = logging.getLogger(name)
            logger.level, logger.propagate, logger.disabled = level, propagate, disabled
            if has_handler:
                logger.handlers = [self]
        logging.disable(set_up.disabled_level)  # This also makes the new levels count.

    def emit(self, record: logging.LogRecord) -> None:
        if vars(record).get(_SENT) is self:
            return
        try:
            fields = _fields(record)
            vars(record)[_SENT] = self
            if os.getpid() != self._pid:
                _print(record)
            else:
                self._send(fields)
        except Exception:
            self.handleError(record)
        except BaseException:  # The parent has closed the pipe.
            _print(record)


def handle(fields: dict[str, Any]) -> None:
    """In the parent. A fault in a handler or a filter is none of the loader's."""
    filtered, record = fields.pop(_FILTERED), logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    try:
        logger.callHandlers(record) if filtered else logger.handle(record)
    except Exception:
        logging.NullHandler().handleError(record)


def _has_handler(logger: logging.Logger) -> bool:
    return any(type(handler) is not logging.NullHandler for handler in logger.handlers)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    fields[_FILTERED] = bool(logging.getLogger(record.name).filters)  # They must run only once.
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {name: each if type(each) in _PLAIN else str(each) for name, each in fields.items()}


def _print(record: logging.LogRecord) -> None:
    if logging.lastResort is not None and record.levelno >= logging.lastResort.level:
        logging.lastResort.handle(record)
