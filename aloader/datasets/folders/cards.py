"""The subsets and splits that a Hugging Face dataset card declares, above its ``README.md``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from aloader.errors import DataError, summary
from aloader.storage.entries import Entry, fits
from aloader.storage.listing import Parts

NAME = "README.md"
Subset = dict[Parts, list[str]]
"""Each of its files, and the splits that have it. The card may name none."""
_HEAD = re.compile(r"\s*---[ \t]*\r?\n(.*?\n)---", re.DOTALL)
_LIMIT = 4 << 20


def subsets_in(card: Entry, paths: Sequence[Parts]) -> dict[str, Subset]:
    """The subsets that have any of those files, with the default one first."""
    with card.stored().open() as stream:
        head = _HEAD.match(stream.read(_LIMIT).decode("utf-8-sig", "replace"))
    if not (head and re.search(r"^configs *:", head[1], re.MULTILINE)):
        return {}
    import yaml

    joined, found = [*map("/".join, paths)], defaultdict[str, Subset](dict)
    try:
        # An old card only lists its script's names.
        configs = [c for c in yaml.safe_load(head[1])["configs"] or () if not isinstance(c, str)]
        configs.sort(key=lambda c: not (c.get("default") or _name(c) == "default"))
        for config in configs:
            for split, pattern in _patterns(config):
                start, wild = re.split(r"[*?[]", pattern)[0], pattern.split("/")
                for path, parts in zip(joined, paths, strict=True):
                    if path.startswith(start) and fits(parts, wild):
                        found[_name(config)].setdefault(parts, []).extend([split] * bool(split))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise DataError(
            f"can't read the configs of the dataset card {card.name!r} ({summary(error)}). Mend "
            f"them, or tell the splits by the files' names alone with skip='/{NAME}'"
        ) from None
    return dict(found)


def _name(config: Any) -> str:
    return str(config.get("config_name", "default"))


def _patterns(config: Any) -> Iterator[tuple[str, str]]:
    """Each with its split's name, or an empty one."""
    files = config.get("data_files") or "**"
    if isinstance(files, dict):
        files = [{"split": split, "path": path} for split, path in files.items()]
    for each in files if isinstance(files, list) else [files]:
        split, paths = ("", each) if isinstance(each, str) else (str(each["split"]), each["path"])
        for path in [paths] if isinstance(paths, str) else paths:
            whole = re.sub(r"\*\*(?=[^/])", "**/*", (config.get("data_dir") or "") + "/" + path)
            yield split, "/".join(name for name in whole.split("/") if name not in ("", "."))
