"""``Trainer``: transformers', with aloader's loaders, whose positions its checkpoints hold."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from aloader.errors import StateError, require

if not TYPE_CHECKING:
    require("transformers", "transformers", "aloader.integrations.transformers")

import torch
import transformers
from torch.utils import data
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import get_last_checkpoint

from aloader.compat.data_loader import DataLoader
from aloader.compat.generators import Generators
from aloader.datasets.packing.rows import LABELS, MASK, POSITIONS, SEGMENTS, TOKENS, USE_CACHE
from aloader.integrations.accelerate import PreparedLoader
from aloader.integrations.accelerate.dealing import in_step
from aloader.integrations.accelerate.repeats import MarkedBatch
from aloader.integrations.steering import is_ours, keep_order, replaced

__all__ = ["Trainer"]
_NAME = "aloader"
_IGNORED = -100
_ARGUMENTS = inspect.signature(DataLoader).parameters.keys() - {"shuffle", "device"}


class _TrainingLoader(PreparedLoader):
    """Trainer numbers epochs from its count of steps, so a resumed stream is always in its 0th."""

    resumed = False
    skip = 0
    """Batches to read and drop, where a checkpoint has no position."""
    before_step: tuple[int, dict[str, Any]] | None = None
    """A count of steps, and the state before the next one's batches were read."""
    _lead = 0

    def set_epoch(self, epoch: int) -> None:
        if self.resumed:
            self._lead, self.resumed = self.epoch - epoch, False
        super().set_epoch(epoch + self._lead)

    def __iter__(self) -> Iterator[Any]:
        batches, skip, self.skip = super().__iter__(), self.skip, 0
        for _ in itertools.islice(batches, skip):  # Now, so that a state comes after them.
            pass
        return batches


class _EvaluationLoader(PreparedLoader):
    """Trainer gathers at every step, so each rank must take as many as the others."""

    def _steps(self) -> Iterator[MarkedBatch]:
        is_even = self._processes == 1 or self._share.dealt or self._share.rows
        return super()._steps() if is_even else in_step(super()._steps())

    def _weight_of(self, batch: Any) -> int | None:
        """Its samples. The rows are a last resort, since a collator may join samples into one."""
        rows, most = find_batch_size(batch), self.batch_size  # type: ignore[no-untyped-call]
        return self._share.rows or (min(rows, most) if rows and most else rows or most)


class Trainer(transformers.Trainer):
    """``transformers.Trainer``, with the same arguments and the same order of batches.

    A dataset may also be an ``aloader.Loader`` or ``aloader.DataLoader``, and so may the result of
    your own ``get_train_dataloader``. It then makes the batches, without ``data_collator``.
    """

    _aloader_training: _TrainingLoader | None = None
    _aloader_checkpoint: str | None = None
    """The one that is being resumed from, until it has been loaded."""

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        make = self.get_train_dataloader  # A subclass's, if there is one.

        def training_loader() -> Any:
            loader = self._made_by(make, _TrainingLoader)
            self._aloader_training = loader if isinstance(loader, _TrainingLoader) else None
            self._aloader_checkpoint = checkpoint or None
            saves = self.args.save_strategy != "no" or self.args.enable_jit_checkpoint
            if saves and self._aloader_training is not None:
                keep_order(loader.loader)  # Or it would have no position within an epoch.
            return loader

        with replaced(self, "get_train_dataloader", training_loader):
            return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        given, make = self.train_dataset, super().get_train_dataloader
        return self._made_by(lambda: given if is_ours(given) else make(), _TrainingLoader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given  # type: ignore[index]
        make = super().get_eval_dataloader
        return self._made_by(lambda: given if is_ours(given) else make(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        make = super().get_test_dataloader
        return self._made_by(lambda: test_dataset if is_ours(test_dataset) else make(test_dataset))

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        # A run that resumes from an epoch's last step leaves out that epoch's evaluation, and
        # any resumed run draws the seed of persistent workers once more.
        persists = getattr(getattr(dataloader, "loader", dataloader), "persistent_workers", False)
        with contextlib.ExitStack() as stack:
            if self.is_in_train and (self.args.eval_strategy == "epoch" or persists):
                stack.enter_context(Generators(None, None).kept())
            loader = self._made_by(lambda: dataloader)
            if isinstance(loader, _EvaluationLoader):
                stack.enter_context(self._counting_samples(loader))
            return super().evaluation_loop(loader, *arguments, **options)

    @contextlib.contextmanager
    def _counting_samples(self, loader: _EvaluationLoader) -> Iterator[None]:
        """Trainer repeats each batch's loss by the arguments' batch size, and then gathers it."""
        predict, gather = self.prediction_step, self.gather_function
        mended = self.accelerator.gather_for_metrics  # Trainer bound it before any loader came.
        if getattr(getattr(gather, "func", gather), "__self__", None) is self.accelerator:
            gather = functools.partial(mended, **getattr(gather, "keywords", {}))
        weighted: list[Any] = []

        def step(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            weight = loader._weight_of(inputs)
            result = predict(model, inputs, *arguments, **options)
            if weight and (loss := result[0]) is not None and loss.numel() == 1:
                weighted.append(loss.repeat(weight))
            return result

        def gathered(value: Any) -> Any:
            return gather(weighted.pop() if weighted else value)

        self.gather_function = gathered  # The loop's end puts Accelerate's back.
        try:
            with replaced(self, "prediction_step", step):
                yield
        finally:
            if self.gather_function is gathered:
                self.gather_function = gather

    def get_batch_samples(self, epoch_iterator: Any, *arguments: Any, **options: Any) -> Any:
        # A checkpoint within the step, as on a signal, must lead to these batches again.
        loader, before = self._aloader_training, None
        with contextlib.suppress(StateError):  # It has none now, which a save will report.
            before = None if loader is None else (self.state.global_step, loader.state_dict())
        mended = map(_kept_apart, epoch_iterator)  # Before their labels are counted.
        batches, items = super().get_batch_samples(mended, *arguments, **options)
        if loader is not None and batches:
            loader.before_step = before
        return batches, items

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._aloader_training is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if not self._resume(self._aloader_training):
            self._aloader_training.skip = num_batches
        return dataloader

    def _prepare_inputs(self, inputs: Any) -> Any:
        return super()._prepare_inputs(_kept_apart(inputs))

    def _save_rng_state(self, output_dir: str) -> None:
        """The one step of a checkpoint that every process takes, before it counts as whole."""
        super()._save_rng_state(output_dir)
        if (loader := self._aloader_training) is not None:
            steps, earlier = loader.before_step or (None, None)
            loader._save(output_dir, _NAME, earlier if steps == self.state.global_step else None)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        loader, loaded = self._aloader_training, self._aloader_checkpoint is None
        if loader is None or self.args.ignore_data_skip or not (loaded or self._resume(loader)):
            super()._load_rng_state(checkpoint)

    def _resume(self, loader: _TrainingLoader) -> bool:
        """The generators go back now. Trainer would wait until batches have drawn from them."""
        checkpoint = self._aloader_checkpoint
        if checkpoint is None or not loader._saves.exist(checkpoint, _NAME):
            return False
        super()._load_rng_state(checkpoint)
        loader._load(checkpoint, _NAME)  # Last, since its generators may be from before the step.
        loader.resumed, self._aloader_checkpoint = True, None
        return True

    def _made_by(self, make: Callable[[], Any], kind: type[Any] = _EvaluationLoader) -> Any:
        """Its result, with ours in the place of any loader that it has the accelerator prepare."""
        theirs = self.accelerator.prepare_data_loader

        def prepare(loader: Any, *arguments: Any, **options: Any) -> Any:
            if type(loader) is data.DataLoader:
                loader = _converted(loader)
                if isinstance(self.data_collator, transformers.DataCollatorWithFlattening):
                    loader.collate_fn = functools.partial(_unless_packed, loader.collate_fn)
            if is_ours(loader):
                return kind(self.accelerator, loader)
            return theirs(loader, *arguments, **options)

        with replaced(self.accelerator, "prepare_data_loader", prepare):
            loader = make()
        return prepare(loader) if is_ours(loader) else loader


def _kept_apart(given: Any) -> Any:
    """Undo what a collator does that would join the documents of packed rows.

    It makes an empty tensor of their ``use_cache``. With its mask of the padding they would attend
    to each other. With labels that it copies from the tokens, each one's first token would be
    predicted from the document before.
    """
    if not isinstance(given, Mapping) or getattr(given.get(USE_CACHE), "shape", ())[1:] != (0,):
        return given
    batch = dict(given) | {USE_CACHE: False}
    if getattr(batch.get(MASK), "ndim", None) == 2:
        del batch[MASK]
    tokens, labels, positions = (batch.get(name) for name in (TOKENS, LABELS, POSITIONS))
    if isinstance(tokens, torch.Tensor) and isinstance(positions, torch.Tensor):
        if tokens.shape[-1] != positions.shape[-1]:
            raise ValueError(
                f"the collator has padded packed rows of {positions.shape[-1]} tokens to "
                f"{tokens.shape[-1]}. Give pack that length, or leave out the collator."
            )
        if isinstance(labels, torch.Tensor) and labels.shape == tokens.shape == positions.shape:
            batch[LABELS] = labels.masked_fill((positions == 0) & (labels == tokens), _IGNORED)
    return batch


def _unless_packed(flatten: Callable[[Any], Any], rows: Any) -> Any:
    names = rows[0].keys() if isinstance(rows[0], Mapping) else ()
    if POSITIONS in names and (SEGMENTS in names or USE_CACHE in names):
        raise ValueError(
            "DataCollatorWithFlattening would take each packed row for one document. These rows "
            "need no collator, so leave out data_collator."
        )
    return flatten(rows)


def _converted(loader: Any) -> DataLoader[Any]:
    options = {name: getattr(loader, name) for name in _ARGUMENTS}
    if loader.batch_size is None and loader.batch_sampler is not None:
        del options["batch_size"], options["sampler"]
    else:
        del options["batch_sampler"]
    if isinstance(loader.dataset, data.IterableDataset):
        del options["sampler"]
    return DataLoader(**options)
