"""Which folder names each sample's class. It depends on the folders' names alone."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from aloader.datasets.folders.splits import OTHER, Split, plain, split_folders, use_of
from aloader.storage.entries import Entry, Root, is_archive
from aloader.storage.listing import Parts
from aloader.storage.names import sort_key

Place = tuple[Root, Parts]
"""A folder that holds samples."""
Covers = Callable[[Parts], bool]
_UNKNOWN = re.compile(r"unknown|unlabell?ed|unsup|pred|(data|all|files)$", re.IGNORECASE)
_NO_CLASS = re.compile(r"(jpeg_?)?(images|imgs)", re.IGNORECASE)
_NUMBERED_PART = re.compile(
    r"(.*[-_ ])?(part|batch|chunk|shard|fold|images|imgs)[-_ ]?\d+", re.IGNORECASE
)


class Group(NamedTuple):
    """The folders of one split of one root."""

    root: Root
    split: Split
    has_splits: bool
    folders: dict[Parts, Parts]
    """Each that holds samples, and its path without the split's own folder."""
    walked: list[Parts]
    """The latter, for every folder."""


class ClassFolders:
    """The splits and classes of some samples' folders.

    Attributes:
        splits: Each place's split.
        classes: Each place's class. None for one that lies beside the class folders.
        flat: The places of splits that have no classes, though others have.
        names: All classes, of all splits, sorted.
        are_parts: Whether those only divide the files, as ``part1`` and ``part2`` do.
        repeated: The folders that every class folder has, if they may be the real classes.
        respelt: Two names, of different splits, that seem to be one class.
    """

    def __init__(self, samples: Iterable[Entry], given: Collection[str], skips: Covers) -> None:
        places = defaultdict[Root, dict[Parts, None]](dict)
        for entry in samples:
            places[entry.root][entry.parts[:-1]] = None
        self.splits, self.classes = dict[Place, Split](), dict[Place, str | None]()
        self.flat, self.repeated = set[Place](), list[str]()
        self._given, found = {*given}, set[str]()
        groups = [g for root in places for g in _groups(root, [*places[root]], given, skips)]
        # As in a list of cat/{train,test} and dog/{train,test}.
        self._roots_are_classes = len(places) > 1 and not any(
            any(group.folders.values()) for group in groups
        )
        # Those with most classes come first, and tell the others' classes from their wrappers.
        self.respelt, spellings = tuple[str, ...](), dict[str, str]()
        for group in sorted(groups, key=lambda group: (-len(group.folders), not group.split.use)):
            own = self._place(group, found)
            for name in sorted(own - found) if group.has_splits and not given else ():
                if (other := spellings.get(_essence(name))) and other not in own:
                    self.respelt = other, name
            spellings |= {_essence(name): name for name in sorted(own)}
            found |= own
        self.names = sorted(found, key=sort_key)
        self.are_parts = bool(found and not given and all(map(_NUMBERED_PART.fullmatch, found)))

    def not_classes(self, places: Iterable[Place]) -> list[str]:
        """The folders, if they look like kinds of file, as ``images`` and ``masks`` do."""
        names = {self.classes[place] or "" for place in places} - {""}
        doubted = any(
            _NO_CLASS.fullmatch(name) or (use_of(name) and _NO_CLASS.search(name))
            for name in names - self._given
        )
        return sorted(names) if (doubted or self.are_parts) and len(names) > 1 else []

    def _place(self, group: Group, found: set[str]) -> set[str]:
        """Gives the group's places their classes, and returns the classes that it has."""
        inner, known = {*group.folders.values()}, found | self._given
        depth = _wrappers(inner, known)
        tops = {parts[depth] for parts in inner if parts[depth:]}
        is_flat = group.has_splits and not (tops & known or self._roots_are_classes)
        is_flat &= all(map(_NUMBERED_PART.fullmatch, tops)) or (
            len(tops) == 1 and _is_no_class(min(tops), group.split)
        )
        own = plain(os.path.basename(_real(group.root.name)))
        for folder, parts in group.folders.items():
            place = group.root, folder
            # Folders above a split that holds no folders are classes, and not subsets.
            above = folder[: len(group.split.above)] if folder[len(group.split.above) + 1 :] else ()
            self.splits[place] = group.split._replace(above=above)
            name = parts[depth] if parts[depth:] else None if tops else own
            self.classes[place] = None if is_flat else name
            if is_flat:
                self.flat.add(place)
        if is_flat or not tops:
            return set() if is_flat else {own}
        if not self._given:
            self.repeated = self.repeated or _repeated({parts[depth:] for parts in inner})
        top = next(iter(inner))[:depth]
        return tops | {p[depth] for p in group.walked if p[depth:] and p[:depth] == top}


def _repeated(folders: Collection[Parts]) -> list[str]:
    """As in ``{colour,grey}/{cat,dog}``. Many classes may well share a few, such as years."""
    below = defaultdict[Parts, set[Parts]](set)
    for parts in folders:
        below[parts[:1]].add(parts[1:2])
    first, *others = below.values()
    if () in first or not 0 < len(others) < len(first) or any(each != first for each in others):
        return []
    return sorted((name for (name,) in first), key=sort_key)


def _essence(name: str) -> str:
    """What ``Cat``, ``cats`` and ``test_cat`` share, as ``7`` and ``007`` do."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).casefold())
    return "".join(word for word in words if not use_of(word)).lstrip("0").removesuffix("s") or name


def _is_no_class(name: str, split: Split) -> bool:
    """As the only folder in ``test/images`` or ``test/unknown`` isn't."""
    return bool(
        name == split.name or use_of(name) or _NO_CLASS.fullmatch(name) or _UNKNOWN.match(name)
    )


def _real(name: str) -> str:
    return name if "://" in name else os.path.realpath(name)


def _groups(root: Root, folders: list[Parts], given: Collection[str], skips: Covers) -> list[Group]:
    splits = split_folders(folders, given)
    archives = defaultdict[Parts, set[Parts]](set)
    for parts in folders:
        for depth in (n + 1 for n, name in enumerate(parts) if is_archive(name)):
            archives[parts[:depth]].add(parts)
    # An archive of class folders is as if unpacked where it lies. One of samples is a folder.
    unpacked = any(len(inside) > 1 for inside in archives.values())

    # The folders that all splits lie in are no classes.
    tops = [parts[:-1] for parts in (*splits, *folders)]
    around = len(os.path.commonprefix(tops))  # noqa: RUF071 - tuples are compared by item

    def divided(parts: Parts) -> tuple[Split, Parts]:
        split = OTHER
        for depth, name in enumerate(parts):
            # A class may lack all splits but one.
            alone = splits and use_of(name) and any(name == other[-1] for other in splits)
            if parts[: depth + 1] in splits or (alone and depth and parts[:depth] not in splits):
                split = splits.get(parts[: depth + 1]) or Split(plain(name), use_of(name))
                parts = parts[around:depth] + parts[depth + 1 :]
                break
        return split, tuple(plain(n) for n in parts if not (unpacked and is_archive(n)))

    groups: dict[str, Group] = {}
    for parts in folders:
        split, inner = divided(parts)
        groups.setdefault(split.name, Group(root, split, bool(splits), {}, [])).folders[parts] = (
            inner
        )
    for split, inner in (divided(parts) for parts in root.folders if not skips(parts)):
        if split.name in groups:
            groups[split.name].walked.append(inner)
    return [*groups.values()]


def _wrappers(folders: Collection[Parts], known: Collection[str]) -> int:
    """How many folders lie around the class folders, each holding only the next."""
    depth = 0
    while len(names := {parts[depth] for parts in folders if parts[depth:]}) == 1:
        if not names.isdisjoint(known):
            return depth
        if any(len(parts) == depth for parts in folders):
            return 0
        depth += 1
    return depth if names else 0
