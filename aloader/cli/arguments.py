"""The commands and their flags. Parsing imports nothing heavy, so that help is immediate."""

from __future__ import annotations

import argparse
import ast
import contextlib
import io
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from aloader.cli.output import UsageError

_SOURCE = """\
SOURCE is a file, folder, zip, glob, brace range such as 'train-{000..127}.tar',
or an http(s)://, s3://, gs://, az:// or hf:// URL. Several make one dataset.

It may also be module:object, which names a dataset or a function that returns
one. The module is looked for in the working directory first, and the function
gets the dataset options as keyword arguments.
"""
_COMMANDS = {
    "inspect": (
        "show a dataset's splits, classes and fields, and how to open it",
        "aloader inspect shards/",
        "aloader inspect photos/ --grid sheet.png",
        "aloader inspect photos/ --grid crops.png -o 'decode=Image(224, crop=random, flip=True)'",
        "aloader inspect sales.csv -o 'delimiter=;' -o dtypes.postcode=str",
    ),
    "index": (
        "store the index beside the data, so that other machines need no scan",
        "aloader index shards/",
        "aloader index s3://bucket/corpus/ -o storage_options.region=eu-west-1",
    ),
    "bench": (
        "measure throughput, and find the loader's best settings",
        "aloader bench photos/ --size 224",
        "aloader bench train:make_dataset --batch-size 256 --workers 4,8,16",
    ),
}
_LISTS = ("classes", "columns", "include", "missing", "skip", "split")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working as soon as a similar flag was added.
        style = argparse.RawDescriptionHelpFormatter
        super().__init__(**options, allow_abbrev=False, formatter_class=style)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`")


def parse(argv: Sequence[str]) -> argparse.Namespace | str:
    """The arguments, with the dataset's in ``options``, or else the help that was asked for."""
    parser, commands = _parsers()
    try:
        with contextlib.redirect_stdout(io.StringIO()) as help_text:
            if argv and argv[0] in commands:  # Only then can flags lie between the sources.
                arguments = commands[argv[0]].parse_intermixed_args(argv[1:])
            else:
                arguments = parser.parse_args(argv)
    except SystemExit:
        return help_text.getvalue().rstrip()
    if arguments.version:
        from importlib import metadata

        return f"aloader {metadata.version('aloader')}"
    if arguments.command is None:
        parser.error(f"choose a command: {', '.join(commands)}")
    flags = [(name, getattr(arguments, name)) for name in ("format", "size", "split")]
    arguments.options = _gathered([pair for pair in flags if pair[1]] + arguments.option)
    return arguments


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog="aloader",
        description="Look at a dataset, index it, or find how fast it loads.",
        epilog="For a command's flags and examples: aloader COMMAND --help",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    chooser = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands = {}
    for name, (purpose, *examples) in _COMMANDS.items():
        command = commands[name] = chooser.add_parser(
            name,
            help=purpose,
            description=f"{purpose.capitalize()}.\n\n{_SOURCE}",
            epilog="\n  ".join(["examples:", *examples]),
        )
        command.set_defaults(command=name, version=False)
        command.add_argument("sources", nargs="+", metavar="SOURCE", help="the data, as above")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        _add_dataset_options(command)

    commands["inspect"].add_argument(
        "--grid",
        metavar="PATH",
        help="draw images and labels, as .png, .jpg, .svg or .pdf",
    )
    add = commands["bench"].add_argument
    add("--batch-size", type=_count, default=64, metavar="N", help="samples in a batch (64)")
    add("--pad", action="store_true", help="pad arrays whose shapes differ, with pad_collate()")
    counts = "worker counts to try (0, 1, 2, 4, ... up to the usable CPUs)"
    add("--workers", type=_workers, metavar="N,N", help=counts)
    add("--seconds", type=_seconds, default=2.0, metavar="S", help="time for each setting (2)")
    return parser, commands


def _add_dataset_options(command: _Parser) -> None:
    add = command.add_argument_group("dataset options").add_argument
    formats = "tar, jsonl, csv, parquet, arrow, text, arrays, tokens, megatron, images, audio"
    add("--format", metavar="NAME", help=f"{formats} or documents (by the files' extensions)")
    add("--split", metavar="NAME", help="such as train, validation, test or all")
    add("--size", type=_size, metavar="N|HxW", help="scale and crop images to this size")
    add(
        *("-o", "--option"),
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other option of aloader.open_dataset, such as decode=false or columns=text,label."
        " VALUE is JSON, a Python literal or text. NAME.KEY sets one key of a dict. Repeatable",
    )


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _workers(text: str) -> list[int]:
    counts = [part.strip() for part in text.split(",")]
    if not all(map(str.isdecimal, counts)):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 0,2,4, not {text!r}")
    return sorted(set(map(int, counts)))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def _size(text: str) -> int | tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"expected a size such as 224 or 480x640, not {text!r}")
    return (int(sides[1]), int(sides[2])) if sides[2] else int(sides[1])


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.partition(".")[0].isidentifier()):
        raise argparse.ArgumentTypeError("expected NAME=VALUE")  # The text may be a secret.
    if name.startswith("storage_options.") or name in ("cache_dir", "file_column", "label_column"):
        return name, value  # These may look like numbers.
    if name in _LISTS and not value.startswith(("[", "(")):
        return name, value.split(",")
    if name.partition(".")[0] == "decode" and re.search(r"\b(Image|Mask|Audio)\(", value):
        return name, _decoder(value)
    if value == r"\t":
        return name, "\t"
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return name, read(value)
    return name, value


def _decoder(text: str) -> Any:
    """``Image(...)``, ``Mask(...)``, ``Audio(...)`` or a dict of them. Nothing in it is run."""
    from aloader.media.specs import Audio, Image, Mask

    kinds: dict[str, Any] = {"Image": Image, "Mask": Mask, "Audio": Audio}

    def value(node: Any) -> Any:
        if isinstance(node, ast.Dict):
            return dict(zip(map(value, node.keys), map(value, node.values), strict=True))
        if isinstance(node, ast.Name):  # A shell may have taken its quotes.
            return node.id
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        if (kind := kinds.get(ast.unparse(node.func).removeprefix("aloader."))) is None:
            raise ValueError(f"{ast.unparse(node.func)} is none of Image, Mask and Audio")
        return kind(*map(value, node.args), **{str(k.arg): value(k.value) for k in node.keywords})

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError) as error:
        example = "Image(224, crop=random, flip=True)"
        raise argparse.ArgumentTypeError(f"{error}. Expected a decoder such as {example}") from None


def _gathered(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for path, value in pairs:
        name, dot, key = path.partition(".")
        holder, key = (options.setdefault(name, {}), key) if dot else (options, name)
        if not isinstance(holder, dict) or key in holder:
            raise UsageError(f"the option {path} is given twice")
        holder[key] = value
    return options
