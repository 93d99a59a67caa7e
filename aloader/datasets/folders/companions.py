"""The files that come with data and aren't data, told by their names."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from aloader.storage import names
from aloader.storage.entries import Entry

_NEVER_DATA = frozenset(
    {".crc", ".idx", ".index", ".lock", ".log", ".md5", ".sha1", ".sha256", ".sha512", ".sig"}
    | {".bib", ".cff", ".dvc", ".ipynb", ".py", ".sh", ".cfg", ".ini", ".toml", ".yaml", ".yml"}
)
_DOCUMENTS = frozenset({".html", ".md", ".pdf", ".rst"})
_FEW = 20  # More documents or figures than this may be a collection of them.
_WELL_KNOWN = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|requirements|(md5|sha\d+|check)sums?)"
    r"(\.txt)?|authors|version|makefile|dockerfile"
    r"|(sample|gender|example)[-_ ]submission([-_ ].*)?\.csv"
    r"|_(success|metadata|common_metadata|committed_.*|started_.*)"
    r"|(dataset_(dict|infos?)|dataset-metadata|croissant)\.json|sample_?submission\.csv"
    # The orders of past runs, which Megatron keeps beside its data.
    r"|[0-9a-f]{32}-\w+dataset-[\w-]+\.(npy|txt)|.*_indexmap_.*\.npy"
)
_DESCRIBES = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|notes)(\..*)?"
    r"|(.*[-_.])?(meta|metadata|index|infos?|stats|sizes|manifest|config|state)\..*"
    r"|(classes|class_?names|label_?names|synsets?|synset_words)\.(txt|csv|json)|labels\.txt"
)
_FIGURES = frozenset({"assets", "docs", "figs", "figures"})


def suffix_of(entry: Entry) -> str:
    return names.kind(entry.parts[-1])[0]


def by_suffix(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups, known = defaultdict[str, list[Entry]](list), dict[str, list[Entry]]()
    for entry in entries:  # There may be millions, so each ending is looked into only once.
        name = entry.parts[-1]
        if (group := known.get(ending := name[name.rfind(".", 1) :])) is None:
            suffix, compression = names.kind(name)
            group = groups[suffix]
            if not compression and ending.lower() == suffix:
                known[ending] = group
        group.append(entry)
    return dict(groups)


def is_well_known(entry: Entry) -> bool:
    return bool(_WELL_KNOWN.fullmatch(entry.parts[-1].lower()))


def describes(entry: Entry) -> bool:
    """Whether it is named as metadata is. Such a file is data where others of its type are."""
    return is_well_known(entry) or bool(_DESCRIBES.fullmatch(entry.parts[-1].lower()))


def are_figures(pictures: Sequence[Entry]) -> bool:
    """As a README shows them."""
    return len(pictures) <= _FEW and all(_FIGURES.intersection(e.parts[:-1]) for e in pictures)


def certain_companions(groups: dict[str, list[Entry]]) -> list[Entry]:
    """Those that are no data even among files of their own type."""
    found = []
    saved = {_folder(e) for e in groups.get(".json", ()) if e.parts[-1] == "dataset_info.json"}
    for suffix, entries in groups.items():
        if suffix in _NEVER_DATA or (suffix in _DOCUMENTS and len(entries) <= _FEW):
            found += entries
        elif suffix in _DOCUMENTS:
            found += filter(describes, entries)
        elif suffix in ("", ".txt", ".json", ".csv", ".npy"):
            found += [
                entry
                for entry in entries
                if is_well_known(entry)
                or (entry.parts[-1] == "state.json" and _folder(entry) in saved)
            ]
    return found


def likely_companions(groups: dict[str, list[Entry]]) -> list[str]:
    """The types of which every file is one. A type is never passed over in part."""
    shards = {stem_of(entry) for entry in groups.get(".tar", ())}
    return [
        suffix
        for suffix, entries in groups.items()
        # The second is such as the table of URLs and captions that comes with each shard.
        if all(
            describes(e) or (suffix != ".tar" and shards and stem_of(e) in shards) for e in entries
        )
    ]


def stem_of(entry: Entry) -> str:
    """Its full name, without its type and compression."""
    suffix, compression = names.kind(name := entry.name.lower())
    stem = os.path.splitext(name)[0]
    return stem.removesuffix(suffix) if compression else stem


def _folder(entry: Entry) -> str:
    return os.path.dirname(entry.name)
