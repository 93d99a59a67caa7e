"""From the command line's SOURCE to a dataset, and what is known of its files."""

from __future__ import annotations

import asyncio
import dataclasses
import importlib
import inspect
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from aloader.cli.output import CommandError, UsageError
from aloader.datasets import opening
from aloader.datasets.folders.survey import Survey
from aloader.datasets.formats.base import IndexedFiles
from aloader.datasets.formats.folder.dataset import SampleFolder
from aloader.datasets.sources import SourceKind, kind_of
from aloader.loader import Loader

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_OBJECT = re.compile(rf"(?:(?P<file>.+\.py)|(?P<module>{_DOTTED})):(?P<name>{_DOTTED})")
_TYPES = {"int": int, "float": float, "bool": bool, "str": str}


class Files(NamedTuple):
    format: str
    number: int
    size: int


class Opened(NamedTuple):
    dataset: Any
    survey: Survey | None
    """None for an object of the user's."""


def open_source(sources: Sequence[str], options: dict[str, Any]) -> Opened:
    named = [*filter(None, map(_as_object, sources))]
    if not named:
        return Opened(*opening.open_surveyed(_one_or_all(sources), **_in_python(options)))
    if len(sources) > 1:
        raise UsageError(f"{named[0][0]} names a whole dataset, so it must be the only SOURCE")
    return Opened(_dataset_at(named[0], options), None)


def names_an_object(sources: Sequence[str]) -> bool:
    return any(map(_as_object, sources))


def python_for(sources: Sequence[str], options: dict[str, Any]) -> str:
    """The line that opens the same files. What ``storage_options`` holds may be secret."""
    options = _in_python(options)
    given = [
        f"{name}={'...' if name == 'storage_options' else _literal(options[name])}"
        for name in options
    ]
    return f"dataset = aloader.open_dataset({', '.join([repr(_one_or_all(sources)), *given])})"


def files_of(dataset: Any) -> Files | None:
    """None unless it is one of aloader's own datasets of files."""
    if isinstance(dataset, IndexedFiles):
        sizes = [file.size for file in dataset._every_file()]
    elif isinstance(dataset, SampleFolder):
        files = dataset._files  # Several rows of a table may share one.
        sizes = [*{files.path(n): files.size(n) for n in range(len(files))}.values()]
    else:
        return None
    return Files(opening.format_of(dataset) or type(dataset).__name__, len(sizes), sum(sizes))


def is_remote(dataset: Any) -> bool:
    if isinstance(dataset, IndexedFiles):
        return any(file.remote for file in dataset._files)
    return isinstance(dataset, SampleFolder) and dataset._files.remote


def kind(dataset: Any) -> SourceKind:
    return kind_of(dataset, has_sampler=False)


def is_iterator(dataset: Any) -> bool:
    return hasattr(dataset, "__next__") or hasattr(dataset, "__anext__")


def _one_or_all(sources: Sequence[str]) -> str | list[str]:
    return sources[0] if len(sources) == 1 else [*sources]


def _in_python(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"dtypes": _as_types(options["dtypes"])} if "dtypes" in options else options


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_literal(each)}' for key, each in value.items())}}}"
    if isinstance(value, type):
        return value.__name__
    if dataclasses.is_dataclass(value):  # A decoder.
        fields = [(f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value)]
        given = [f"{name}={each!r}" for name, each, default in fields if each != default]
        return f"aloader.{type(value).__name__}({', '.join(given)})"
    return repr(value)


def _as_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_types(each) for name, each in value.items()}
    return _TYPES.get(value, value) if isinstance(value, str) else value


def _as_object(text: str) -> re.Match[str] | None:
    """A file that exists is never taken for an object, and nor is Windows's ``C:data``."""
    if "://" in text or os.path.lexists(text) or not (match := _OBJECT.fullmatch(text)):
        return None
    return None if match["module"] and os.path.splitdrive(text)[0] else match


def _dataset_at(place: re.Match[str], options: dict[str, Any]) -> Any:
    found: Any = _imported(place)
    for name in place["name"].split("."):
        if not hasattr(found, name):
            raise CommandError(f"can't find {place[0]}: there is no attribute {name!r}")
        found = getattr(found, name)

    if not callable(found) or (not inspect.isclass(found) and _is_dataset(found)):
        if options:
            raise UsageError(f"{place[0]} isn't a function, so it can't take {', '.join(options)}")
        dataset = found
    else:
        dataset = _called(found, options)
        if _is_dataset(dataset) and kind(dataset) is SourceKind.LIVE and is_iterator(dataset):
            again = _AsyncAgain if hasattr(dataset, "__anext__") else _SyncAgain
            return again(dataset, lambda: _called(found, options))
    torchs = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
    if isinstance(dataset, (Loader, torchs)):
        raise CommandError(f"{place[0]} gives a loader. Name its dataset instead")
    if not _is_dataset(dataset):
        raise CommandError(
            f"{place[0]} gives a {type(dataset).__name__}, which isn't a dataset: that needs "
            "__len__ and __getitem__, or to be a sync or async iterable"
        )
    return dataset


def _imported(place: re.Match[str]) -> ModuleType:
    """Workers inherit ``sys.path``, so they find the module too."""
    folder, name = os.getcwd(), place["module"]
    sys.path.insert(0, folder)
    if place["file"]:
        os.stat(place["file"])
        folder, file = os.path.split(os.path.abspath(place["file"]))
        sys.path.insert(0, folder)
        name = file.removesuffix(".py")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(
            f"there is no file {place[0]!r}, and no module {name!r} in {folder!r} or installed"
        ) from None


def _called(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    result = function(**options)
    return asyncio.run(result) if isinstance(result, Coroutine) else result


def _is_dataset(value: Any) -> bool:
    try:
        kind(value)
    except TypeError:
        return False
    return True


class _Again:
    """A stream that starts again for each pass, by a new call of the function that made it."""

    def __init__(self, first: Any, make: Callable[[], Any]) -> None:
        self._unused, self._make = [first], make

    def _fresh(self) -> Any:
        return self._unused.pop() if self._unused else self._make()


class _SyncAgain(_Again):
    def __iter__(self) -> Iterator[Any]:
        yield from self._fresh()


class _AsyncAgain(_Again):
    async def __aiter__(self) -> AsyncIterator[Any]:
        stream = await asyncio.to_thread(self._fresh)
        try:
            async for sample in stream:
                yield sample
        finally:
            if inspect.isasyncgen(stream):
                await stream.aclose()
