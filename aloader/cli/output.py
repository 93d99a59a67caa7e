"""What a command gives back, and how it is made fit to print."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

_Printed = TypeVar("_Printed")

_LOGIN = re.compile(r"(?<=://)[^/?#\s]*@")
# In a bucket, a "?" with no "=" after it is a glob.
_QUERY = re.compile(r"(https?://[^\s?'\"]*|://[^\s?'\"]*(?=\?\S*=))\?[^\s'\"]+", re.IGNORECASE)
_STORAGE_OPTION = re.compile(r"storage_options(?P<key>[^=]*)=(?P<value>.*)")
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|sas|auth", re.IGNORECASE)
_SHORTEST_SECRET = 4  # Hiding every "1" would hide the message.


class CommandError(Exception):
    """Its message is all that the user needs."""


class UsageError(CommandError):
    """The command line itself is wrong."""


class Report(NamedTuple):
    facts: dict[str, Any]
    """For ``--json``."""
    lines: list[str]


def secrets_in(argv: Iterable[str]) -> list[str]:
    """The parts of a command line that no message may repeat, even where they are malformed."""
    found = []
    for argument in argv:
        login = argument.rpartition("@")[0].rpartition("://")[2]
        found.append(login.partition(":")[2] if not os.path.lexists(argument) else "")
        if "://" in argument and "=" in (query := argument.partition("?")[2]):
            found.append(query)
        option = _STORAGE_OPTION.search(argument)
        if option and (not option["key"] or _SECRET_NAME.search(option["key"])):
            found.append(option["value"])
    return sorted((text for text in found if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)


def scrubbed(value: _Printed, secrets: Sequence[str] = ()) -> _Printed:
    """Text, or JSON's containers of it, with no ``secrets`` and no login or query in any URL."""
    result: Any = value
    if isinstance(value, dict):
        result = {key: scrubbed(item, secrets) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        result = [scrubbed(item, secrets) for item in value]
    elif isinstance(value, str):
        for secret in secrets:
            result = result.replace(secret, "***")
        result = _QUERY.sub(r"\1?***", _LOGIN.sub("***@", result))
    return cast(_Printed, result)


def one_line(text: str) -> str:
    return printable(" ".join(filter(None, map(str.strip, text.splitlines()))))


def printable(text: str) -> str:
    """Names come from the data, and may hold a terminal's control codes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_units(size: int) -> str:
    for unit, bytes_in_one in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= bytes_in_one:
            return f"{size / bytes_in_one:,.1f} {unit}"
    return counted(size, "byte")


def table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if numbers else str.ljust
    return ["  ".join(map(pad, row, widths)).rstrip() for row in rows]
