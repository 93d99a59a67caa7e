"""The files that the file benchmarks read. Each sample's label follows from its number."""

import io
import os
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.datasets import write_photographs

CLASSES = 1000
TOKENS = 2048
_WORDS = 20_000


def label_of(number: Any) -> Any:
    return number * 7 % CLASSES


def photographs(count: int) -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        write_photographs(folder, count)
        return [path.read_bytes() for path in sorted(Path(folder).iterdir())]


def write_shards(folder: Path, files: int, each: int, images: Sequence[bytes]) -> None:
    folder.mkdir()
    for file in range(files):
        with tarfile.open(folder / f"{file:03}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for number in range(file * each, (file + 1) * each):
                members = {"jpg": images[number % len(images)], "cls": b"%d" % label_of(number)}
                for extension, data in members.items():
                    header = tarfile.TarInfo(f"{number:08}.{extension}")
                    header.size = len(data)
                    shard.addfile(header, io.BytesIO(data))


def write_tables(folder: Path, format: str, files: int, each: int, row_group: int) -> None:
    """Rows of `id`, `label`, `score` and 200 to 600 characters of `text`.

    "json" is one array, and "text" has only the text.
    """
    import pyarrow as pa
    from pyarrow import csv, parquet

    folder.mkdir()
    for file, columns in enumerate(_tables(files, each)):
        path = folder / f"{file:03}.{format}"
        if format == "parquet":
            parquet.write_table(pa.table(columns), path, row_group_size=row_group)
        elif format == "arrow":  # As Hugging Face saves it.
            with pa.ipc.new_stream(path, (table := pa.table(columns)).schema) as writer:
                writer.write_table(table, 1000)
        elif format == "text":
            path.with_suffix(".txt").write_text("".join(f"{text}\n" for text in columns["text"]))
        elif format == "csv":
            csv.write_csv(pa.table(columns), path)
        else:
            line = '{{"id": {}, "label": {}, "score": {}, "text": "{}"}}'
            rows = map(line.format, *columns.values())
            path.write_text(
                "[" + ",\n".join(rows) + "]" if format == "json" else "\n".join([*rows, ""])
            )


def write_documents(folder: Path, archive: Path, count: int) -> None:
    """The tables' texts, each in a file of its class's folder, and the same files in a zip."""
    [columns] = _tables(1, count)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        for number, text in enumerate(columns["text"]):
            path = folder / f"{number % 2}" / f"{number:06}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            zipped.write(path, path.relative_to(folder))


def write_token_rows(folder: Path, files: int, each: int, row_group: int) -> None:
    """Rows of `id` and `TOKENS` `input_ids`, as Hugging Face saves them. The first is the label."""
    import pyarrow as pa
    from pyarrow import parquet

    folder.mkdir()
    rng = np.random.default_rng(0)
    for file in range(files):
        numbers = np.arange(file * each, (file + 1) * each)
        ids = (rng.zipf(1.2, (each, TOKENS)) % 50_000).astype(np.int32)
        ids[:, 0] = label_of(numbers)
        rows = pa.ListArray.from_arrays(np.arange(each + 1) * TOKENS, ids.ravel())
        table = pa.table({"id": numbers, "input_ids": rows})
        parquet.write_table(table, folder / f"{file:03}.parquet", row_group_size=row_group)


def write_image_folder(folder: Path, images: Sequence[bytes], names: int) -> None:
    """One class. Hard links make an epoch long, at no cost in disk."""
    (folder / "photos").mkdir(parents=True)
    paths = [folder / "photos" / f"{number:06}.jpg" for number in range(names)]
    for number, path in enumerate(paths):
        if number < len(images):
            path.write_bytes(images[number])
        else:
            os.link(paths[number % len(images)], path)


def mosaics(tiles: Sequence[bytes], count: int, across: int) -> list[bytes]:
    """Large photographs with detail in every pixel. Enlarged ones would be too easy to decode."""
    from PIL import Image

    pixels = np.array([Image.open(io.BytesIO(tile)) for tile in tiles])
    rng, made = np.random.default_rng(0), []
    for _ in range(count):
        rows = [np.hstack(rng.choice(pixels, across)) for _ in range(across)]
        Image.fromarray(np.vstack(rows)).save(out := io.BytesIO(), "JPEG", quality=90)
        made.append(out.getvalue())
    return made


def _tables(files: int, each: int) -> Iterator[dict[str, list[Any]]]:
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (_WORDS, 10), np.uint8)
    words = [bytes(row[: rng.integers(2, 10)]).decode() for row in letters]
    # Words as uneven as a language's, so that the text compresses about as much as one does.
    text = " ".join(words[rank] for rank in rng.zipf(1.2, 1_000_000) % _WORDS)
    for file in range(files):
        numbers = np.arange(file * each, (file + 1) * each)
        starts, lengths = rng.integers(len(text) - 600, size=each), rng.integers(200, 600, each)
        yield {
            "id": numbers.tolist(),
            "label": label_of(numbers).tolist(),
            "score": rng.random(each).round(6).tolist(),
            "text": [text[a:b] for a, b in zip(starts, starts + lengths, strict=True)],
        }
