"""The peers of `benchmarks.packing`, which read the same Megatron files through a memory map."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.racing import Settings, rate_of

LENGTH, WEIGHTS = 2048, (0.7, 0.3)
VOCABULARY, END = 50257, 50256
ENDLESS, ROWS = 10**12, 500_000


def tokens_in(batch: Any) -> int:
    ids = np.asarray(batch["input_ids" if "input_ids" in batch else "tokens"])
    assert ids.shape[1] == LENGTH and ids[:, ::512].max() < VOCABULARY  # It touches every page.
    return ids.size


def rate(batches: Iterable[Any], seconds: float) -> float:
    return rate_of(batches, tokens_in, seconds, ENDLESS)


class Documents:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        index = np.asarray(np.memmap(f"{prefix}.idx", mode="r"))
        [count] = struct.unpack_from("<Q", index, 18)
        self.lengths = np.frombuffer(index, "<i4", count, 34).copy()
        self.starts = np.frombuffer(index, "<i8", count, 34 + 4 * count) // 2
        self.tokens = np.asarray(np.memmap(f"{prefix}.bin", "<u2", "r"))

    def __reduce__(self) -> Any:
        return Documents, (self.prefix,)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        start = self.starts.item(index)
        return {"input_ids": self.tokens[start : start + self.lengths.item(index)]}


class Blend:
    """Megatron's method: tables made beforehand give each row's source, documents and offset.

    It is written for speed, in NumPy alone, and gives the same four fields as `pack`.
    """

    def __init__(self, prefixes: Sequence[str]) -> None:
        random, self.ramp = np.random.default_rng(0), np.arange(LENGTH)
        self.sources = []
        for documents in map(Documents, prefixes):
            order = random.permutation(len(documents))
            ends = documents.lengths[order].cumsum()
            bounds = np.arange(0, ends[-1], LENGTH)
            firsts = ends.searchsorted(bounds, "right")
            offsets = bounds - (ends - documents.lengths[order])[firsts]
            self.sources.append((documents, order, np.stack([firsts, offsets], 1)))
        counts = np.array([len(rows) - 1 for *_, rows in self.sources])
        chosen = random.choice(len(counts), ROWS, p=WEIGHTS)
        self.rows = np.stack([chosen, random.integers(counts[chosen])], 1)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        source, row = self.rows[index].tolist()
        documents, order, rows = self.sources[source]
        (first, skipped), (last, _) = rows[row : row + 2].tolist()
        ids, labels, positions, segments = np.empty((4, LENGTH), np.int64)
        at = 0
        for number, document in enumerate(order[first : last + 1].tolist(), 1):
            start = documents.starts.item(document) + skipped
            size = min(documents.lengths.item(document) - skipped, LENGTH - at)
            if size:
                ids[at : at + size] = documents.tokens[start : start + size]
                labels[at : at + size] = ids[at : at + size]
                labels[at] = -100
                positions[at : at + size], segments[at : at + size] = self.ramp[:size], number
            at, skipped = at + size, 0
        return dict(input_ids=ids, labels=labels, position_ids=positions, segment_ids=segments)  # noqa: C408


def stacked(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    if not isinstance(rows[0]["labels"], np.ndarray):
        rows = [{name: row[name].numpy() for name in row if name != "dataset_id"} for row in rows]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


class _Tokenizer:
    """What Megatron's datasets ask of one."""

    vocab_size, eod, pad = VOCABULARY, END, -1
    unique_identifiers = {"class": "made up"}  # noqa: RUF012


def _megatrons(prefixes: list[str]) -> Any:
    """It finds the documents by their last token, and gives a loss mask in place of segments."""
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=(prefixes, list(WEIGHTS)),
        split="99,1,0",
        tokenizer=_Tokenizer(),
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=True,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [ROWS, 8, 0], lambda: True, config).build()[0]


def with_torch(
    prefixes: list[str], batch_size: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    import torch

    torch.set_num_threads(1)
    blend = functools.cache(lambda tuned: (Blend if tuned else _megatrons)(prefixes))

    def run(tuned: bool, workers: int, collate: str, **options: Any) -> float:
        function = stacked if collate == "numpy" else None
        loader = torch.utils.data.DataLoader(
            blend(tuned), batch_size, num_workers=workers, collate_fn=function, **options
        )
        return rate(itertools.chain.from_iterable(itertools.repeat(loader)), seconds)

    return [run(**settings) for settings in candidates]


def with_grain(
    prefixes: list[str], batch_size: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    """It makes no labels, and keeps the tokens' two bytes."""
    import grain

    def rows(prefix: str) -> Any:
        shuffled = grain.MapDataset.source(Documents(prefix)).shuffle(0).repeat()
        return grain.experimental.ConcatThenSplitIterDataset(
            shuffled.to_iter_dataset(grain.ReadOptions(0, 0)), length_struct={"input_ids": LENGTH}
        )

    def run(workers: int) -> float:
        batches = grain.IterDataset.mix([*map(rows, prefixes)], WEIGHTS).batch(batch_size)
        if workers:
            options = grain.experimental.DatasetOptions(min_shm_size=2**20)
            batches = grain.experimental.WithOptionsIterDataset(batches, options)
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, 8))
        with contextlib.closing(iter(batches)) as iterator:
            return rate(iterator, seconds)

    return [run(**settings) for settings in candidates]
