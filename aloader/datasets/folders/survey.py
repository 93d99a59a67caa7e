"""What a source holds, and what becomes of each of its files.

A file that could be data is read, or is left out because an option says so, or stops the opening.
Every file that is left out is noted with the reason.
"""

from __future__ import annotations

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from aloader._util import checks
from aloader.datasets.folders import cards, companions, delta, splits
from aloader.datasets.folders.patterns import Patterns, patterns_for
from aloader.datasets.folders.splits import OTHER, Split
from aloader.errors import DataError
from aloader.storage import File, Storage
from aloader.storage.entries import Entry, Root, files_of, is_archive, members_of, nothing_in
from aloader.storage.find import list_source
from aloader.storage.listing import FILES, EntryKind, Parts

COMPANION, ANOTHER_FORMAT, SKIPPED = "not data", "of another format", "named by skip="
OTHER_SPLIT = "in another split"
_SHOWN = 8
_PROBES = 16


class SourceOptions(TypedDict, total=False):
    """What every dataset of files takes."""

    split: str | Iterable[str] | None
    skip: str | Iterable[str] | None
    include: str | Iterable[str] | None
    cache_dir: str | os.PathLike[str] | None
    cache_size: int | None
    storage_options: Mapping[str, Any] | None


class Undecided(DataError):
    """A refusal that one choice of options settles, which ``aloader inspect`` then makes."""

    def __init__(self, message: str, options: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.options = options or {}


class Survey:
    """Pass one to a folder's dataset in place of the source, so that it isn't listed twice."""

    def __init__(self, source: Any, options: Mapping[str, Any], folders: bool = False) -> None:
        self.storage = Storage(*map(options.get, ("cache_dir", "cache_size", "storage_options")))
        self.skip = Patterns("skip", options.get("skip"))
        self.include = Patterns("include", options.get("include"))
        self._wanted = _check_split(options.get("split"))
        self._allow_empty = checks.boolean("allow_empty", options.get("allow_empty", False))
        self._subset = options.get("subset")
        if not isinstance(self._subset, str | None):
            raise TypeError(f"subset must be a name, not {self._subset!r}")
        self.has_format = True
        """Whether the user has said which format is the data."""
        self.left_out = defaultdict[str, list[Entry]](list)
        self.splits: dict[str, int] = {}
        """How many files each split has."""
        self.chosen: list[str] = []
        self.tables: list[str] = []
        """The names of those that give labels."""
        listed = list_source(source, self.storage, folders)
        self.roots, self.entries = [*listed], [*itertools.chain(*listed.values())]
        for root, entries in listed.items():
            if not entries and (root.pattern or not folders):
                raise nothing_in(root, [])
        self._drop_skipped()
        ends = (e for e in self.entries if e.parts[-1][-1:] in "pP")  # There may be millions.
        if archives := [e for e in ends if is_archive(e.parts[-1]) and e.kind in FILES]:
            self._open_archives(archives)
            self._drop_skipped()
            for entry in self.entries:
                if is_archive(entry.parts[-1]) and entry.kind in FILES:
                    raise self.refusal(
                        [entry], "an archive inside another", "Unpack the outer one, or"
                    )
        if self.left_out[SKIPPED] and not self.entries:
            raise DataError(f"skip leaves out every file of {self.where}")

    @property
    def where(self) -> str:
        more = len(self.roots) - 1
        return repr(self.roots[0].name) + (f" and {more:,} more" if more else "")

    def leave_out(self, entries: Iterable[Entry], why: str) -> None:
        if gone := {id(entry): entry for entry in entries}:
            self.left_out[why] += gone.values()
            self.entries = [entry for entry in self.entries if id(entry) not in gone]

    def refusal(self, entries: Sequence[Entry], what: str, remedy: str = "") -> Undecided:
        """For files that can't be read with the rest. ``remedy`` ends in "or", if there is one."""
        own = patterns_for(entries, self.entries)
        skip = self.skip.texts + own
        shown = repr(skip) if len(skip) <= _SHOWN else f"{repr(skip[:_SHOWN])[:-1]}, ...]"
        them = "them" if entries[1:] else "it"
        leave = f"{remedy} leave" if remedy else "Leave"
        return Undecided(
            f"{self.where} has {what}: {some(entries)}. {leave} {them} out with skip={shown}",
            {"skip": skip} if len(own) <= 4 * _SHOWN else None,
        )

    def files(self, suffixes: Collection[str]) -> list[File]:
        """The shards of the format with those suffixes, in the splits that were asked for."""
        listed = self.entries + self.left_out[COMPANION]
        declared = [entry for entry in listed if entry.parts[-1] == "dataset_dict.json"]
        if ".parquet" in suffixes:
            self.drop_old_versions()
        unfinished = [e for e in self.entries if "_temporary" in e.parts[:-1]]
        if len(unfinished) < len(self.entries):
            self.leave_out(unfinished, "of an unfinished job")
        self._keep_only(suffixes)
        found: list[Split] = []
        of_cards = self._follow_cards()
        for root, run in itertools.groupby(self.entries, lambda entry: entry.root):
            above = [entry.parts[:-1] for entry in declared if entry.root is root]
            paths = [entry.parts for entry in run]
            by_name = splits.of_files(paths, above)
            found += map(of_cards.get(root, {}).get, paths, by_name)
        self.refuse_subsets(self.entries, found)
        kept = self.choose(self.entries, found)
        self.leave_out((e for e, k in zip(self.entries, kept, strict=True) if not k), OTHER_SPLIT)
        return self._without_empty(files_of(self.entries, self.storage))

    def drop_old_versions(self) -> None:
        log, old = delta.not_current(self.entries, self.left_out[SKIPPED], self.storage)
        self.leave_out(log, "the log of a Delta table")
        self.leave_out(old, "no longer in the Delta table")
        delta.refuse_other_tables(self.entries, self.left_out[COMPANION])

    def choose(
        self, entries: Sequence[Entry], found: Sequence[Split], hint: str = ""
    ) -> list[bool]:
        """Which of the entries, whose splits are ``found``, were asked for."""
        kinds = Counter(found)
        if self._wanted is None:
            if (
                len({split.use for split in kinds}) > 1
                or len({s.name for s in kinds if not s.use}) > 1
            ):
                self._refuse_merging(entries, found, hint)
        elif kinds.keys() == {OTHER}:  # The source may be a split's own folder.
            own = {r: splits.of_file((os.path.basename(r.name), "")) for r in self.roots}
            kinds = Counter(found := [own[entry.root] for entry in entries])
        if kinds.keys() != {OTHER}:
            self.splits = _counted(kinds)
        self.chosen = [*self.splits]
        if self._wanted is None or "all" in self._wanted:
            return [True] * len(entries)
        self.chosen = [self._split_named(name, kinds.keys()) for name in self._wanted]
        return [split.name in self.chosen for split in found]

    def refuse_subsets(self, entries: Sequence[Entry], found: Sequence[Split]) -> None:
        """Folders that each have their own splits are versions or languages of a dataset."""
        uses = defaultdict[tuple[Any, Parts], set[str]](set)
        for entry, split in zip(entries, found, strict=True):
            if split.use and not entry.root.pattern:
                uses[entry.root, split.above].add(split.use)
        for root in self.roots:
            subsets = [
                "/".join(up) for (r, up), kinds in uses.items() if r is root and len(kinds) > 1
            ]
            if len(subsets) > 1:
                deepest = max(subsets, key=lambda name: (bool(name), name.count("/")))
                first = f"{root.name}/{deepest}"
                raise DataError(
                    f"{root.name!r} has subsets that each have their own splits: "
                    f"{_listed([name or '.' for name in subsets])}. Open one, such as {first!r}, "
                    "or give a list of those to join"
                )

    def _follow_cards(self) -> dict[Root, dict[Parts, Split]]:
        """Keeps the files of one subset, and gives the splits that dataset cards declare."""
        found = dict[Root, dict[Parts, Split]]()
        for card in [e for e in self.left_out[COMPANION] if e.parts == (cards.NAME,)]:
            own = [entry for entry in self.entries if entry.root is card.root]
            if card.kind is not EntryKind.FILE or card.root.pattern:
                continue
            if not (subsets := cards.subsets_in(card, [entry.parts for entry in own])):
                continue
            name = next(iter(subsets)) if self._subset is None else self._subset
            if name not in subsets:
                raise DataError(
                    f"subset is {name!r}, but {card.root.name!r} has the files of "
                    f"{_listed([*subsets])}"
                )
            files = subsets[name]
            others = [entry for entry in own if entry.parts not in files]
            if self._subset is None and (others or any(s != files for s in subsets.values())):
                what = f"the subsets {_listed([*subsets])}"
                what = what if len(subsets) > 1 else f"no place for {some(others)}"
                raise Undecided(
                    f"the dataset card of {card.root.name!r} has {what}. Choose with "
                    f"subset={name!r}, or do without the card with skip='/{cards.NAME}'",
                    {"subset": name},
                )
            self.leave_out(others, "not in that subset")
            known = {n: Split(n, splits.use_of(n)) for names in files.values() for n in names}
            asked = {n for each in self._wanted or () for n in splits.named(each, known.values())}
            found[card.root] = {  # A file may be in several.
                parts: known[min(names, key=lambda n: n not in asked)]
                for parts, names in files.items()
                if names
            }
        if self._subset is not None and not found:
            raise DataError(f"subset is given, but {self.where} has no dataset card with configs")
        return found

    def _refuse_merging(self, entries: Sequence[Entry], found: Sequence[Split], hint: str) -> None:
        """Splits are joined only if the source names each. Files of none may join training."""
        held = defaultdict[Any, set[Split]](set)
        for entry, split in zip(entries, found, strict=True):
            if not entry.named:
                held[entry.root, entry.parts[: len([*filter(None, entry.root.pattern)])]].add(split)
        for kinds in held.values():
            uses = {split.use or split.name for split in kinds}
            if len(uses) > 1 and uses != {"train", OTHER.name}:
                counts = _counted(Counter(found))
                first = min(
                    kinds, key=lambda split: (split.use != "train", not split.use, split.name)
                )
                shown = [f"{name} ({n:,} file{'s' * (n > 1)})" for name, n in counts.items()]
                raise Undecided(
                    f"{self.where} has the splits {_listed(shown, str)}. Choose with "
                    f"split={first.name!r} or a list of them, or join them with split='all'{hint}",
                    {"split": first.name},
                )

    def _split_named(self, wanted: str, kinds: Collection[Split]) -> str:
        if not self.splits:
            raise DataError(
                f"split is {wanted!r}, but no file or folder in {self.where} is named as a split. "
                "Open it whole, and hold a part out with its split() method"
            )
        if len(names := splits.named(wanted, kinds)) != 1:
            what = "could be any of" if names else "isn't one of"
            raise DataError(
                f"split is {wanted!r}, which {what} the splits of {self.where}: "
                f"{_listed(names or [*self.splits])}. Name one, or give a list"
            )
        return names[0]

    def _drop_skipped(self) -> None:
        if self.skip:
            self.leave_out((e for e in self.entries if self.skip.cover(e.parts)), SKIPPED)

    def _open_archives(self, archives: list[Entry]) -> None:
        """An archive stands for its members, unless they lie unpacked beside it."""
        members = {id(entry): members_of(entry, self.storage) for entry in archives}
        loose = {(e.root, e.parts): e for e in self.entries if id(e) not in members}
        suffixes = _data_suffixes([entry for entry in loose.values() if not entry.named])
        for entry in archives:
            if entry.named:
                continue
            if _is_unpacked(entry, members[id(entry)], loose):
                self.leave_out([entry], "an archive that lies unpacked here too")
                entry.root.folders = [
                    f for f in entry.root.folders if f[: len(entry.parts)] != entry.parts
                ]
            elif suffixes & _data_suffixes(members[id(entry)]):
                raise self.refusal(
                    [entry],
                    "an archive that may be a copy of the files beside it, or may hold more",
                    "Give a list that names it and them, or",
                )
        self.entries = [each for e in self.entries for each in members.get(id(e), [e])]

    def _keep_only(self, suffixes: Collection[str]) -> None:
        before = self.entries
        self.leave_out([e for e in self.entries if e.kind not in FILES], "not a file")
        free = [e for e in self.entries if not (e.named or self.include.cover(e.parts))]
        groups = companions.by_suffix(free)
        if ".idx" in suffixes:  # Megatron's data, and not some other format's index.
            groups.pop(".idx", None)
        self.leave_out(companions.certain_companions(groups), COMPANION)
        free = [e for e in self.entries if not (e.named or self.include.cover(e.parts))]
        groups = companions.by_suffix(free)
        for suffix in companions.likely_companions(groups):
            rest = any(other in suffixes for other in groups if other != suffix)
            if suffix not in suffixes or (suffix == ".json" and rest):
                self.leave_out(groups.pop(suffix), COMPANION)
        others = [entry for suffix in groups if suffix not in suffixes for entry in groups[suffix]]
        doubtful = [entry for entry in others if _may_be(entry, suffixes)]
        if doubtful and len(others) < len(self.entries):
            remedy = "Read them as they are with include=, or"
            raise self.refusal(doubtful, "files that may be more of the data", remedy)
        self.leave_out(others, ANOTHER_FORMAT)
        kept = {entry.root for entry in self.entries}
        skipped = {entry.root for entry in self.left_out[SKIPPED]} if kept else ()
        for root in self.roots:
            if root not in kept and root not in skipped:
                raise nothing_in(root, [entry for entry in before if entry.root is root])

    def _without_empty(self, files: list[File]) -> list[File]:
        empty = {file.name for file in files if not file.size}
        if not empty or len(empty) == len(files):
            return files
        entries = [entry for entry in self.entries if entry.name in empty]
        if not self._allow_empty:
            raise Undecided(
                f"{self.where} has files with no bytes, as after a failed download: "
                f"{some(entries)}. If they are meant to be empty, pass allow_empty=True",
                {"allow_empty": True},
            )
        self.leave_out(entries, "empty")
        return [file for file in files if file.size]


def some(entries: Sequence[Entry]) -> str:
    shown = ", ".join(repr("/".join(entry.parts)) for entry in entries[:3])
    return shown if len(entries) <= 3 else f"{shown} and {len(entries) - 3:,} more"


def _listed(names: Sequence[str], show: Any = repr) -> str:
    more = len(names) - 2 * _SHOWN
    return ", ".join(map(show, names[: 2 * _SHOWN])) + (f" and {more:,} more" if more > 0 else "")


def _counted(kinds: Counter[Split]) -> dict[str, int]:
    counts = Counter[str]()
    for split in sorted(kinds, key=lambda split: (split.use != "train", split.name)):
        counts[split.name] += kinds[split]
    return dict(counts)


def _check_split(split: Any) -> list[str] | None:
    if split is None:
        return None
    listed = [split] if isinstance(split, str) or not isinstance(split, Iterable) else [*split]
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"split must be a name, such as 'train', or a list of names, not {split!r}")
    return listed


def _may_be(entry: Entry, suffixes: Collection[str]) -> bool:
    """As ``part-0``, ``a.tar.lz4`` and ``a.jsonl.part`` may be."""
    _, *endings = entry.parts[-1].lower().split(".")
    inner = any(f".{ending}" in suffixes for ending in endings[:-1])
    return not companions.suffix_of(entry) or (inner and endings[-1] not in ("json", "txt"))


def _data_suffixes(entries: Sequence[Entry]) -> set[str]:
    groups = companions.by_suffix(entries)
    certain = {*map(id, companions.certain_companions(groups))}
    return {s for s, group in groups.items() if not all(id(e) in certain for e in group)}


def _is_unpacked(archive: Entry, members: list[Entry], loose: dict[Any, Entry]) -> bool:
    """Whether every member is beside the archive, or in a folder of its name."""
    depth = len(archive.parts)
    for top in (archive.parts[:-1], (*archive.parts[:-1], splits.plain(archive.parts[-1]))):
        copies = [loose.get((archive.root, top + member.parts[depth:])) for member in members]
        if members and all(copies):
            pairs = [*zip(members, copies, strict=True)][:: -(-len(members) // _PROBES)]
            return all(
                copy and member.stored().size == copy.stored().size for member, copy in pairs
            )
    return False
