"""Which of a folder's tables label its samples, and which row is each sample's.

Every row must name a file, and every file must have one row, unless the user has named the table.
"""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.dataset import Dataset
from aloader.datasets.folders import companions, splits
from aloader.datasets.folders.splits import OTHER, Split
from aloader.datasets.folders.survey import COMPANION, OTHER_SPLIT, SKIPPED, Survey
from aloader.datasets.formats.columns import check_known
from aloader.datasets.formats.folder.label_tables import (
    AMBIGUOUS,
    MISSING,
    FileNames,
    Join,
    join,
    open_tables,
)
from aloader.datasets.formats.folder.lists import open_list
from aloader.errors import DataError
from aloader.storage import File, find_files
from aloader.storage.entries import Entry
from aloader.storage.names import sort_key

_ABOUT_SAMPLES = re.compile(r"meta|label|class|annotation|caption|manifest", re.IGNORECASE)
_NAMED_AS_LABELS = re.compile(r"(^|[-_.])(meta|metadata|index|manifest)\.", re.IGNORECASE)


class Rows(NamedTuple):
    table: Any
    numbers: np.ndarray
    """Each sample's row."""
    file_column: str
    label_column: str | None


class Tables:
    def __init__(
        self,
        survey: Survey,
        samples: list[Entry],
        found: list[Split],
        suffixes: Collection[str],
        options: Mapping[str, Any],
    ) -> None:
        """``found`` has each sample's split, as its folders give it."""
        self._survey, self._samples, self._splits = survey, samples, found
        self._given = options.get("labels")
        self._file_column = _check_name("file_column", options.get("file_column"))
        self._label_column = _check_name("label_column", options.get("label_column"))
        if self._given is True or not isinstance(
            self._given, str | os.PathLike | Dataset | bool | None
        ):
            raise TypeError(f"labels must be a table, a table's path or False, not {self._given!r}")
        self._is_named = self._given is not None and self._given is not False
        skipped = [e for e in survey.left_out[SKIPPED] if companions.suffix_of(e) in suffixes]
        self._known = samples + skipped  # A row may name a file that is skipped.
        self._by_folder = defaultdict[Any, list[int]](list)
        self._scopes: dict[Any, FileNames] = {}
        self._joins: list[Join] = []
        self.splits_are_in_names = False

    def find(self, candidates: list[Entry], has_classes: bool) -> None:
        survey, strays, causes = self._survey, list[Entry](), list[str]()
        if self._is_named:
            self._joins.append(named := self._named())
            candidates = [e for e in candidates if not (named.entry and e.name == named.entry.name)]
        if self._given is not None:
            survey.leave_out(candidates, "passed over for labels=")
            return
        for entry in candidates:
            if "submission" in entry.parts[-1].lower():  # Its labels are guesses, or all 0.
                survey.leave_out([entry], COMPANION)
                continue
            is_likely = _is_about_samples(entry) and not _is_note(entry)
            try:
                tried = is_likely or not (has_classes and (survey.has_format or _is_note(entry)))
                found = self._join(entry.name, self._open([entry]), entry) if tried else None
            except DataError as error:
                if is_likely and companions.suffix_of(entry) != ".json":
                    raise DataError(
                        f"can't take labels from a table: {str(error).rstrip('.')}. For its "
                        "options, open it yourself and pass it as labels=. To do without it, "
                        f"pass skip={entry.parts[-1]!r}"
                    ) from error
                found = None
                causes += [str(error)] * (not _is_note(entry))
            if found:
                self._joins.append(found)
            elif _is_note(entry):
                survey.leave_out([entry], COMPANION)
            else:
                strays.append(entry)
        if has_classes or self._joins:
            doubtful = [] if survey.has_format else [e for e in strays if not _is_about_samples(e)]
        else:
            doubtful = strays
        if doubtful:
            remedy = "Name the column that does with file_column=, or"
            remedy = f"One can't be read ({causes[0]}). Mend it, or" if causes else remedy
            raise survey.refusal(doubtful, "tables in which no column names its files", remedy)
        survey.leave_out(strays, "a table that names none of the samples")
        for option in ("file_column", "label_column"):
            if getattr(self, f"_{option}") and not self._joins:
                raise DataError(f"{option} is given, but no table in {survey.where} has it")

    def chosen(self, field: str, hint: str) -> tuple[Sequence[int], Rows | None]:
        """The numbers of the samples that were asked for, and their rows."""
        survey, samples, count = self._survey, self._samples, len(self._samples)
        if not self._joins:
            if all(kept := self._choose(samples, self._splits, hint)):
                return range(count), None
            survey.leave_out((e for e, k in zip(samples, kept, strict=True) if not k), OTHER_SPLIT)
            return [*itertools.compress(range(count), kept)], None
        # An item is a sample, a table and a row. A sample that no row names has -1 for those.
        items = [
            (sample, number, row)
            for number, each in enumerate(self._joins)
            for row, sample in enumerate(each.samples.tolist())
            if 0 <= sample < count
        ]
        items += [(n, -1, -1) for n in set(range(count)).difference(item[0] for item in items)]
        items.sort()
        if any(split != OTHER for split in self._splits):
            found = [self._splits[item[0]] for item in items]
        else:
            own = [*map(_splits_of, self._joins)]
            found, hint = [own[n][row] if n >= 0 else OTHER for _, n, row in items], ""
        if self._is_named:  # It says which samples there are, and so which splits.
            named = [item[1] >= 0 for item in items]
            unnamed = (samples[item[0]] for item in items if item[1] < 0)
            survey.leave_out(unnamed, "named by no row of the table")
            items, found = [*itertools.compress(items, named)], [*itertools.compress(found, named)]
            self._check_rows(self._joins)
            if not items:
                raise DataError(f"skip leaves out every file that {self._joins[0].name!r} names")
        kept = self._choose([samples[item[0]] for item in items], found, hint)
        before, items = {item[0] for item in items}, [*itertools.compress(items, kept)]
        numbers = [item[0] for item in items]
        survey.leave_out((samples[n] for n in sorted(before.difference(numbers))), OTHER_SPLIT)
        return numbers, self._rows(items, field)

    @property
    def are_found(self) -> bool:
        return bool(self._joins)

    def classes(self) -> list[str] | None:
        """The labels that are text, in the tables of all splits."""
        every = set[str]()
        for table in (each.table for each in self._joins):
            if (name := self._label_column or _column_called("label", table)) in table[0]:
                every.update(value for value in table.column(name) if isinstance(value, str))
        return sorted({*map(_class_name, every)} - {""}, key=sort_key) or None

    def name_any(self, numbers: Collection[int]) -> bool:
        """Whether a row names one of those samples."""
        return any(np.isin(each.samples, [*numbers]).any() for each in self._joins)

    def labels(
        self, rows: Rows, given: list[str] | None, folders: Sequence[str]
    ) -> tuple[Any, np.ndarray | None]:
        """The classes, and for labels that are text, their indices.

        ``folders`` has the classes of any split that takes its labels from its folders.
        """
        name, where = rows.label_column, self._survey.tables[0]
        values = rows.table.column(name)[rows.numbers]
        numbered = {int(each): each for each in folders if each.isascii() and each.isdigit()}
        if values.dtype.kind in "iu" and numbered and len(numbered) == len(folders):
            values = [numbered.get(value, str(value)) for value in values.tolist()]
        if folders and not given and all(isinstance(value, str) for value in values):
            more = {*map(_class_name, values), *(self.classes() or ())} - {""}
            given = [*folders, *sorted(more.difference(map(_class_name, folders)), key=sort_key)]
        if not any(isinstance(value, str) for value in values):
            whole = values.dtype.kind in "iu"
            if given and not (whole and 0 <= values.min() <= values.max() < len(given)):
                raise DataError(
                    f"classes has {len(given):,} names, so the column {name!r} of {where!r} must "
                    f"hold those, or whole numbers from 0 to {len(given) - 1:,}"
                )
            return given, None
        given = given or self.classes() or []
        order = {_class_name(each): label for label, each in enumerate(given)}
        values = [_class_name(value) if isinstance(value, str) else value for value in values]
        for value, row in zip(values, rows.numbers.tolist(), strict=True):
            if not isinstance(value, str) or value not in order:
                file = rows.table[row][rows.file_column]
                what = f"the label {value!r}, which classes lacks" if value else "no label"
                raise DataError(f"{where!r} gives {file!r} {what}. Mend that, or use skip=")
        return given, np.fromiter(map(order.__getitem__, values), np.int32, len(values))

    def _choose(self, samples: list[Entry], found: list[Split], hint: str) -> list[bool]:
        """The samples' own names count where no folder or table tells their splits."""
        if found.count(OTHER) == len(found) and (
            told := splits.of_samples([entry.parts for entry in samples])
        ):
            found, hint, self.splits_are_in_names = told, "", True
        return self._survey.choose(samples, found, hint)

    def _rows(self, items: list[tuple[int, int, int]], field: str) -> Rows | None:
        survey, used = self._survey, sorted({item[1] for item in items} - {-1})
        joins = [self._joins[number] for number in used]
        idle = [each for number, each in enumerate(self._joins) if number not in used]
        self._check_rows(joins + [each for each in idle if not (each.samples >= 0).any()])
        survey.leave_out((each.entry for each in idle if each.entry), OTHER_SPLIT)
        if not joins:
            return None
        survey.tables = [each.name for each in joins]
        self._check_one_row_each(items, joins[0])
        table = joins[0].table
        if joins[1:]:  # As one, so that a column has one type.
            table = self._open([each.entry for each in joins if each.entry])
        firsts = dict(
            zip(used, itertools.accumulate((len(j.table) for j in joins), initial=0), strict=False)
        )
        columns, key = [*table[0]], joins[0].column
        label = self._label_column or _column_called("label", table)
        if label and (self._label_column is None or label in columns or len(self._joins) == 1):
            check_known("label_column", [label], columns)
        elif label:  # A split to predict has no such column, though another has.
            check_known("label_column", [label], [c for j in self._joins for c in j.table[0]])
            label = None
        if field in columns and field != key:
            raise DataError(
                f"{joins[0].name!r} has a column {field!r}, which is the field for the files "
                "themselves. Leave it out, as in labels=aloader.Csv(path, columns=[...])"
            )
        return Rows(table, np.array([firsts[n] + row for _, n, row in items], np.int64), key, label)

    def _check_one_row_each(self, items: list[tuple[int, int, int]], first: Join) -> None:
        if self._is_named or first.entry is None:
            return
        survey, choice = self._survey, f"labels={'/'.join(first.entry.parts)!r}"
        for one, other in itertools.pairwise(items):
            if one[0] == other[0]:
                file = "/".join(self._samples[one[0]].parts)
                a, b = (self._joins[item[1]].name for item in (one, other))
                if a != b:
                    raise DataError(
                        f"both {a!r} and {b!r} name {file!r}. Choose one table, as with {choice}"
                    )
                raise DataError(
                    f"{a!r} has several rows for {file!r}. For a sample for each row, pass "
                    f"{choice}. To do without the table, pass skip={os.path.basename(a)!r}"
                )
        if unnamed := [self._samples[item[0]] for item in items if item[1] < 0]:
            remedy = f"Read just the files that it names with {choice}, or"
            raise survey.refusal(unnamed, f"files that have no row in {first.name!r}", remedy)

    def _check_rows(self, joins: list[Join]) -> None:
        for each, fault in itertools.product(joins, (AMBIGUOUS, MISSING)):
            if not len(rows := np.flatnonzero(each.samples == fault)):
                continue
            names = [str(name) for name in each.table.column(each.column)[rows]]
            if fault == MISSING:
                names = [n for n in names if not self._survey.skip.cover((*n.split("/"),))]
            if names:
                more = f" and {len(names) - 1:,} more" * (len(names) > 1)
                raise DataError(
                    f"the column {each.column!r} of {each.name!r} has {names[0]!r}{more}, "
                    + (
                        "which fits several files. Give whole paths, or leave the other files "
                        "out with skip="
                        if fault == AMBIGUOUS
                        else f"which {self._survey.where} lacks. Add what is missing, or leave "
                        "those rows out by naming it in skip="
                    )
                )

    def _named(self) -> Join:
        table: Any = self._given
        name, entry = "labels", None
        if not isinstance(table, Dataset):
            name = os.fspath(table)
            parts = tuple(part for part in name.replace(os.sep, "/").split("/") if part != ".")
            everything = itertools.chain(self._survey.entries, *self._survey.left_out.values())
            entry = next((e for e in everything if e.parts == parts or e.name == name), None)
            storage = self._survey.storage
            files = [File(entry.stored(), storage)] if entry else find_files(name, storage, bool)
            is_list, name = [file.suffix for file in files] == [".txt"], files[0].name
            table = open_list(files[0], storage) if is_list else open_tables(files, storage)
            for entries in self._survey.left_out.values():
                entries[:] = [each for each in entries if each is not entry]
        if self._file_column:
            check_known("file_column", [self._file_column], table[0])
        if not (found := self._join(name, table, entry)):
            example = "/".join(self._samples[0].parts)
            raise DataError(f"no column of {name!r} names the files, such as {example!r}")
        return found

    def _open(self, entries: list[Entry]) -> Any:
        storage = self._survey.storage
        return open_tables([File(e.stored(), storage) for e in entries], storage)

    def _join(self, name: str, table: Any, entry: Entry | None) -> Join | None:
        return join(name, table, entry, self._scope(entry), self._file_column)

    def _scope(self, table: Entry | None) -> FileNames:
        """A table speaks of the files below it, and of its own split's, wherever there are any."""
        use = splits.of_file(table.parts).use if table else ""
        if (key := (table and (table.root, table.parts[:-1]), use)) not in self._scopes:
            if not self._by_folder:
                for number, entry in enumerate(self._known):
                    self._by_folder[entry.root, entry.parts[:-1]].append(number)
            places = [*self._by_folder]
            if table:
                depth, places = len(table.parts) - 1, [p for p in places if p[0] is table.root]
                if companions.suffix_of(table) != ".txt":  # A list may lie among the masks.
                    places = [p for p in places if p[1][:depth] == table.parts[:-1]] or places
            if use and any(split.use == use for split in self._splits):
                places = [p for p in places if splits.of_file((*p[1], "")).use in (use, "")]
            paths = {n: self._known[n].parts for place in places for n in self._by_folder[place]}
            self._scopes[key] = FileNames(paths, len(self._samples))
        return self._scopes[key]


def _splits_of(each: Join) -> list[Split]:
    """Each row's, by the table's name or else by a column that has the splits' names or numbers."""
    split = splits.of_file(each.entry.parts) if each.entry else OTHER
    if column := _column_called("split", each.table) or _column_called("partition", each.table):
        values = each.table.column(column)
        # As in list_eval_partition.csv, whose keyword says nothing of any one row.
        is_about_splits = column.lower() in os.path.basename(each.name).lower()
        if is_about_splits and values.dtype.kind in "iu":
            return [Split(str(number)) for number in values.tolist()]
        names = [v.strip() if isinstance(v, str) else "" for v in values]
        known = {name: Split(name, splits.use_of(name)) if name else OTHER for name in {*names}}
        if (is_about_splits or not split.use) and any(found.use for found in known.values()):
            return [*map(known.__getitem__, names)]
    return [split if split.use else OTHER] * len(each.samples)


def _column_called(name: str, table: Any) -> str | None:
    """In any case, if none has just that name."""
    columns: list[str] = [*table[0]]
    return name if name in columns else next((c for c in columns if c.lower() == name), None)


def _class_name(label: str) -> str:
    """Spaces around a label, or accents that are stored apart, make no other class."""
    return unicodedata.normalize("NFC", label.strip())


def _is_note(table: Entry) -> bool:
    """Such as ``stats.csv`` or ``classes.csv``, which count only if they name the files."""
    return companions.describes(table) and not _NAMED_AS_LABELS.search(table.parts[-1])


def _is_about_samples(table: Entry) -> bool:
    return bool(_ABOUT_SAMPLES.search(table.parts[-1]) or splits.use_of(table.parts[-1]))


def _check_name(option: str, name: Any) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{option} must be a column's name, not {name!r}")
    return name
