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
_STARTS = ("train", "val", "test", "eval", "hold", "held", "dev")
_STANDS_FOR = {"dev": "validation", "eval": "test", "holdout": "test"}
_ENDS = r"(?i:set|data(?:set)?|images|imgs)?(?=$|[-_. \d]|(?<=[a-z])[A-Z])"
_WORD = re.compile(rf"(?:^|(?<=[-_. ]))((?i:{'|'.join(_USES)})){_ENDS}", re.ASCII)
_LATER_WORD = re.compile(rf"(?<=[A-Za-z\d])((?:Train|Test)(?:ing)?|Val(?:id(?:ation)?)?){_ENDS}")
UNLABELLED = re.compile(r"unlabell?ed|unsup(ervised)?", re.IGNORECASE)
_NUMBER = re.compile(r"[^\W_]*\d[^\W_]*")  # Or a hash.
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
    return "" if equals and key != "split" else _keyed(value or name)[1]


def _keyed(name: str) -> tuple[str, str]:
    """The part of a name that has its keywords, and their use. ``train_val`` is neither of them."""
    if not (words := [*_WORD.finditer(name)] or [*_LATER_WORD.finditer(name)]):
        return "", ""
    uses = dict.fromkeys(_USES[word[1].lower()] for word in words)
    return name[words[0].start(1) : words[-(len(uses) > 1)].end(1)], "+".join(uses)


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
    name, use = _keyed(parts[-1])
    return Split(name, use, parts[:-1]) if use else OTHER


def of_files(paths: Sequence[Parts], declared: Collection[Parts]) -> list[Split]:
    """For one root's shards. All folders in those that are ``declared`` are splits.

    A folder that they all share, such as ``test_data``, counts only if nothing below it does.
    """
    shared = next((n for n, names in enumerate(zip(*paths)) if len({*names}) > 1), 1 << 30)  # noqa: B905
    for start in (shared, 0):
        found = [of_file(parts, start, declared) for parts in paths]
        if any(split.use or split.above in declared for split in found if split is not OTHER):
            return _divided_further(paths, found)
    return [OTHER] * len(paths)


def _divided_further(paths: Sequence[Parts], found: list[Split]) -> list[Split]:
    """A folder such as ``training_data`` is no one split if it holds ``train`` and ``val``."""
    inner = [of_file(p, len(s.above) + 1) for p, s in zip(paths, found, strict=True)]
    uses = defaultdict[Split, set[str]](set)
    for outer, split in zip(found, inner, strict=True):
        uses[outer].update([split.use] * bool(split.use))
    return [
        split if split.use and len(uses[outer]) > 1 else outer
        for outer, split in zip(found, inner, strict=True)
    ]


def of_samples(paths: Sequence[Parts]) -> list[Split] | None:
    """For files that are each a sample. None if their names tell no splits.

    A picture may show a train or a test tube. So keywords count only where two files of a folder
    are named alike but for those and their numbers, as ``train_0.jpg`` and ``test_7.jpg`` are.
    """
    text = "/".join([parts[-1] for parts in paths]).lower()  # There may be millions.
    if sum(start in text for start in _STARTS) < 2:
        return None
    found, uses = [], defaultdict[Parts, set[str]](set)
    for parts in paths:
        word, use = _keyed(parts[-1])
        found.append(Split(word.lower(), use) if use else OTHER)
        if use:
            rest = _LATER_WORD.sub("/", _WORD.sub("/", parts[-1].rsplit(".", 1)[0]))
            form, numbers = _NUMBER.subn("0", rest)
            if numbers:
                uses[*parts[:-1], form].add(use)
    return found if any(len(each) > 1 for each in uses.values()) else None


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
        are_unlabelled = all(name in keyed or UNLABELLED.match(name) for name in names)
        are_splits = (
            (len({*map(use_of, keyed)}) > 1 and 2 * len(keyed) >= len(names))
            or (is_divided and 1 < len(names) <= 3 * len(keyed))
            or (are_unlabelled and 0 < len(keyed) < len(names))
        )
        found = dict[Parts, Split]()
        for name in names:  # One with no keyword may hold a second copy of all the splits.
            inner = {} if are_splits and name in keyed else find((*top, name))
            own = {(*top, name): Split(plain(name), use_of(name), top)} if are_splits else {}
            found |= inner or own
        return found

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
