"""Which split a file is in, by the names that Hugging Face and Kaggle give files and folders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from aloader.storage.entries import is_archive
from aloader.storage.listing import Parts

_USES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("holdout", "heldout", "hold_out", "held_out"), "holdout"),
    **{"dev": "dev", "trainval": "trainval"},
}
_STANDS_FOR = {"dev": "validation", "eval": "test", "holdout": "test"}
_WORD = re.compile(
    rf"(?:^|[-_. ])((?i:{'|'.join(_USES)}))(?i:set)?(?=$|[-_. \d]|(?<=[a-z])[A-Z])", re.ASCII
)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


class Split(NamedTuple):
    name: str
    use: str = ""
    """What the name's keyword says that it is for, if it has one."""
    above: Parts = ()
    """The folder that holds it beside the other splits."""


OTHER = Split("other")


def use_of(name: str) -> str:
    """Of a partition's names, such as ``env=test``, only ``split=`` speaks of a split."""
    key, equals, value = name.partition("=")
    found = None if equals and key != "split" else _WORD.search(value or name)
    return _USES[found[1].lower()] if found else ""


def plain(name: str) -> str:
    """A folder's name, or what an archive's would be."""
    return name[:-4] if is_archive(name) else name


def of_file(parts: Parts, start: int = 0, declared: Collection[Parts] = ()) -> Split:
    """The first folder from ``start`` on that has a keyword decides, or else the file's name."""
    for depth, name in enumerate(parts[start:-1], start):
        if (use := use_of(name)) or parts[:depth] in declared:
            return Split(plain(name).removeprefix("split="), use, parts[:depth])
    if (shard := _SHARD.match(parts[-1])) and shard[1] != "data":
        return Split(shard[1], use_of(shard[1]), parts[:-1])
    word = _WORD.search(parts[-1])
    return Split(word[1], _USES[word[1].lower()], parts[:-1]) if word else OTHER


def of_files(paths: Sequence[Parts], declared: Collection[Parts]) -> list[Split]:
    """For one root's shards. All folders in those that are ``declared`` are splits.

    A folder that they all share, such as ``test_data``, counts only if nothing below it does.
    """
    shared = next((n for n, names in enumerate(zip(*paths)) if len({*names}) > 1), 1 << 30)  # noqa: B905
    for start in (shared, 0):
        found = [of_file(parts, start, declared) for parts in paths]
        if any(split.use or split.above in declared for split in found if split is not OTHER):
            return found
    return [OTHER] * len(paths)


def split_folders(folders: Iterable[Parts], classes: Collection[str]) -> dict[Parts, Split]:
    """Those of the folders, and of the folders above them, that are splits and not classes.

    A class may be called ``train`` or ``test_tube``, so the folders beside one decide.
    """
    below = defaultdict[Parts, dict[str, None]](dict)
    for parts in folders:
        for depth, name in enumerate(parts):
            below[parts[:depth]][name] = None

    def find(top: Parts) -> dict[Parts, Split]:
        names = [*below[top]]
        keyed = [name for name in names if plain(name) not in classes and use_of(name)]
        # Such as train, which has the classes, beside extra or unlabelled.
        is_divided = any(len(below[*top, name]) > 1 for name in keyed)
        if (len({*map(use_of, keyed)}) > 1 and 2 * len(keyed) >= len(names)) or (
            is_divided and 1 < len(names) <= 3 * len(keyed)
        ):
            return {(*top, name): Split(plain(name), use_of(name), top) for name in names}
        return {parts: split for name in names for parts, split in find((*top, name)).items()}

    return find(())


def named(wanted: str, splits: Collection[Split]) -> list[str]:
    """The names that ``split=wanted`` may mean: itself, or those with the same use."""
    if any(split.name == wanted for split in splits):
        return [wanted]
    use = _USES.get(wanted.lower())
    alike = [split.name for split in splits if split.use == use]
    near = [
        s.name for s in splits if _STANDS_FOR.get(s.use, s.use) == _STANDS_FOR.get(use or "", use)
    ]
    return sorted({*(alike or near)})
