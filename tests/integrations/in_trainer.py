"""The scenarios of transformers' ``Trainer``."""

import warnings
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import aloader
from aloader.integrations.transformers import Trainer
from tests.integrations.launch import expect, run_program
from tests.integrations.support import Rows, Stream, drawn, of_all_ranks, read_shard, row

warnings.filterwarnings("error", "set_epoch|A new loop")
transformers.logging.set_verbosity_error()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.layer = [], torch.nn.Linear(1, 1)

    def forward(self, x, labels=None):
        if self.training:
            self.seen.append(x.tolist())
        return {"loss": self.layer(torch.rand(1)).sum(), "logits": x[:, 0]}


def sample(index):
    return {"x": row(index), "labels": index, "unused": "text"}


def fixed(index):
    return {"x": torch.tensor([index]), "labels": index}


def trainer_of(dataset, kind=Trainer, folder="out", evaluated=None, **options):
    defaults = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "use_cpu": True}
    defaults |= {"disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, **defaults | options)
    return kind(Model(), arguments, train_dataset=dataset, eval_dataset=evaluated)


def train(dataset, resume=None, **options):
    trainer = trainer_of(dataset, **options)
    trainer.train(resume)
    of_all_ranks(None)
    return trainer.model.seen


def check_resumes(make, done, **options):
    """``done`` has the batches that were trained on by each of some steps."""
    unbroken = train(make(), save_strategy="steps", save_steps=1, **options)
    for step, count in done.items():
        resumed = train(dataset := make(), f"out/checkpoint-{step}", **options)
        expect(resumed, unbroken[count:], f"step {step} with {options}")
        if isinstance(dataset, Rows) and not options.get("dataloader_num_workers"):
            expect(dataset.reads, sum(map(len, resumed)), "samples read")
    return unbroken


def check_everything(ranks):
    length, each = 6 * ranks, {step: step for step in (1, 3, 5)}
    check_resumes(lambda: Rows(length, sample), each)
    check_resumes(lambda: Rows(length, sample), {1: 2, 2: 3, 3: 5}, gradient_accumulation_steps=2)
    evaluates = {"evaluated": Rows(3, fixed), "eval_strategy": "epoch"}
    check_resumes(lambda: Rows(length, sample), {3: 3}, **evaluates)
    check_resumes(lambda: Stream(length, fixed), each, max_steps=8)

    def loader():
        options = {"shuffle": True, "distributed": True, "workers": 0}
        return aloader.Loader(Rows(length, lambda at: {"x": drawn(at)}), 2, **options)

    check_resumes(loader, each)

    class Own(Trainer):
        def get_train_dataloader(self):
            source = aloader.Shards(range(4), read_shard, steps=3)
            options = {"shuffle": True, "distributed": True, "workers": 0}
            return aloader.Loader(source, 2, transform=lambda x: {"x": x}, **options)

    check_resumes(lambda: None, each, kind=Own)


def check_order(length):
    for options in {}, {"dataloader_drop_last": True, "data_seed": 5}:
        theirs = train(Rows(length, fixed), kind=transformers.Trainer, **options)
        expect(train(Rows(length, fixed), **options), theirs, options)


def check_predictions():
    trainer = trainer_of(None)
    for length in 1, 5, 8:
        native = aloader.Loader(Rows(length, fixed), 2, distributed=True, workers=0)
        for dataset in Rows(length, fixed), Stream(length, fixed), native:
            expect(trainer.predict(dataset).predictions.tolist(), list(range(length)), dataset)
    source = aloader.Shards([range(7), range(7, 9)], lambda shard: map(fixed, shard))
    shards = aloader.Loader(source, 3, distributed=True, even=False, workers=0)
    expect(sorted(trainer.predict(shards).predictions.tolist()), list(range(9)), "shards")
    trainer.gather_function = trainer.accelerator.gather  # As Seq2SeqTrainer does.
    expect(trainer.predict(Rows(5, fixed)).predictions.tolist(), list(range(5)), "plain gather")
    undealt = trainer_of(None, accelerator_config={"dispatch_batches": False})
    expect(undealt.predict(Stream(5, fixed)).predictions.tolist(), list(range(5)), "undealt")
    expect(type(trainer.get_eval_dataloader(Rows(2)).loader), aloader.DataLoader)


def check_losses(ranks):
    class Mean(Model):
        def forward(self, x, labels=None):
            return {"loss": x.float().mean()}

    trainer = trainer_of(None)
    trainer.model = trainer.model_wrapped = Mean()
    # At these lengths, no batch has both real samples and repeats.
    datasets = [Rows(4 + ranks, fixed), Stream(5, fixed)]
    datasets += [aloader.DataLoader(Rows(5 + 2 * ranks, fixed), 3)]
    datasets += [aloader.Loader(Rows(7, fixed), 3, distributed=True, workers=0)]
    datasets += [aloader.Loader(Rows(4, fixed), 3, distributed=True, workers=0)]
    tokens = aloader.TokenBatches([1, 1, 1, 2, 2, 4, 4], 4, distributed=True)
    datasets += [aloader.Loader(Rows(7, fixed), batch_sampler=tokens, workers=0)]
    datasets += [aloader.DataLoader(Stream(7, fixed), 3, num_workers=2)]
    for dataset in datasets:
        mean = (getattr(dataset, "dataset", dataset).length - 1) / 2
        expect(round(trainer.evaluate(dataset)["eval_loss"], 4), mean, dataset)
    # On two ranks, one has three batches and the other has one. The last of each is short.
    source = aloader.Shards([range(7), range(7, 9)], lambda shard: map(fixed, shard))
    shards = aloader.Loader(source, 3, distributed=True, even=False, workers=0)
    expect(round(trainer.evaluate(shards)["eval_loss"], 4), 4, "shards")


def check_sudden_saves(ranks):
    """As ``enable_jit_checkpoint`` makes them, once a step's batches have been read."""

    def stopped(dataset, step, hook, **options):
        trainer = trainer_of(dataset, folder=hook, enable_jit_checkpoint=True, **options)
        [jit] = [
            each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
        ]

        def signal(arguments, state, control, **_):
            jit.jit_manager.is_checkpoint_requested = state.global_step == step

        def save_and_unmark(*arguments, **options):
            """transformers has every rank remove one marker file, and a rank that is late fails."""
            save(*arguments, **options)
            of_all_ranks(None)
            Path(hook, f"checkpoint-{step}/checkpoint-is-incomplete.txt").unlink(missing_ok=True)

        save, trainer._save_checkpoint = trainer._save_checkpoint, save_and_unmark
        setattr(signals := transformers.TrainerCallback(), hook, signal)
        trainer.callback_handler.callbacks.insert(0, signals)
        trainer.train()
        of_all_ranks(None)
        return f"{hook}/checkpoint-{step}"

    for kind, make, options in (Rows, sample, {}), (Stream, fixed, {"max_steps": 8}):
        unbroken = train(kind(6 * ranks, make), **options)
        for step, hook in (3, "on_step_begin"), (4, "on_pre_optimizer_step"), (4, "on_step_end"):
            folder = stopped(kind(6 * ranks, make), step, hook, **options)
            expect(train(kind(6 * ranks, make), folder, **options), unbroken[step:], folder)


def alone_the_guides_program_runs():
    expect(run_program("transformers")["trainer"].state.global_step, 12)


def alone_it_resumes_without_reading_what_it_skips():
    check_everything(1)


def alone_it_has_the_order_of_transformers_own():
    check_order(7)


def alone_it_predicts_each_sample_once():
    check_predictions()


def alone_its_loss_counts_each_sample_once():
    check_losses(1)


def alone_it_resumes_from_a_save_within_a_step():
    check_sudden_saves(1)


def alone_it_resumes_workers_from_the_last_checkpoint():
    options = {"dataloader_num_workers": 1, "dataloader_in_order": False, "num_train_epochs": 2}
    unbroken = train(Rows(6, sample), save_strategy="steps", save_steps=4, **options)
    Path("out/checkpoint-6").rename("out/finished")
    expect(train(Rows(6, sample), True, **options), unbroken[4:])


def alone_it_resumes_around_an_evaluation_with_persistent_workers():
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    options |= {"evaluated": Rows(2, fixed), "eval_strategy": "steps", "eval_steps": 1}
    ends = []
    for resume in None, "out/checkpoint-1":
        saves = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 1}
        (trainer := trainer_of(Rows(6, fixed), **saves, **options)).train(resume)
        ends.append([trainer.model.layer.weight.item(), torch.rand(1).item()])
    expect(ends[1], ends[0])


def alone_packed_rows_keep_their_documents_apart_under_its_collators():
    def masking(rows):
        batch = transformers.default_data_collator(rows)
        return transformers.BatchEncoding(batch | {"attention_mask": batch["labels"] * 0 + 1})

    def in_blocks(rows):
        batch = transformers.default_data_collator(rows)
        numbers = (batch.pop("position_ids") == 0).cumsum(1)
        mask = (numbers[:, :, None] == numbers[:, None]).tril()
        return batch | {"attention_mask": mask[:, None]}

    documents = [{"input_ids": list(range(first, first + 4))} for first in (1, 5, 9, 13)]
    rows = aloader.pack(documents, 8)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "initializer_range": 1.0}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.arange(1, 17).view(4, 4)
    apart = model(ids, labels=ids).loss.item()
    vocabulary = tokenizers.models.WordLevel({"pad": 0}, "pad")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="pad"
    )
    relabelling = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    for collator in None, masking, in_blocks, relabelling:
        trainer = Trainer(model, trainer_of(None).args, collator)
        expect(trainer.evaluate(rows)["eval_loss"], pytest.approx(apart, 1e-6), collator)
        first = transformers.TrainingArguments("out", max_steps=1, learning_rate=0, use_cpu=True)
        loss = Trainer(model, first, collator, rows).train().training_loss
        expect(loss, pytest.approx(apart, 1e-6), collator)
    padding = transformers.DataCollatorForLanguageModeling(tokenizer, False, pad_to_multiple_of=5)
    with pytest.raises(ValueError, match="rows of 8 tokens to 10"):
        Trainer(model, trainer.args, padding).evaluate(rows)
    trainer = Trainer(model, trainer.args, transformers.DataCollatorWithFlattening())
    expect(trainer.evaluate(documents)["eval_loss"], pytest.approx(apart, 1e-6), "flattened")
    trimmed = [{name: each[name] for name in each if name != "segment_ids"} for each in rows]
    for given in rows, trimmed:
        with pytest.raises(ValueError, match="each packed row for one document"):
            trainer.evaluate(given)
    expect(Trainer(model, trainer.args, train_dataset=rows).train().global_step, 3)


def alone_it_resumes_a_checkpoint_of_transformers_own():
    saves = {"save_strategy": "steps", "save_steps": 1}
    unbroken = train(Rows(6, fixed), kind=transformers.Trainer, **saves)
    for step in 3, 4:
        expect(train(Rows(6, fixed), f"out/checkpoint-{step}"), unbroken[step:], step)


def alone_ignore_data_skip_starts_the_epoch_again():
    unbroken = train(Rows(6, fixed), save_strategy="steps", save_steps=4)
    expect(train(Rows(6, fixed), "out/checkpoint-4", ignore_data_skip=True)[:3], unbroken[3:6])


def alone_it_goes_with_another_subclass():
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    arguments = transformers.Seq2SeqTrainingArguments("out", use_cpu=True, disable_tqdm=True)
    trainer = Both(Model(), arguments, train_dataset=Rows(8, fixed))
    trainer.train()
    expect(len(list(Path("out").glob("*/aloader_0.json"))), 1)


def ranks_resume_without_reading_what_they_skip():
    check_everything(2)


def ranks_resume_from_a_save_within_a_step():
    check_sudden_saves(2)


def ranks_count_each_sample_once_in_the_loss():
    check_losses(2)


def ranks_have_the_order_of_transformers_own():
    check_order(11)


def ranks_predict_each_sample_once():
    check_predictions()
    lonely = aloader.Loader(Rows(1, fixed), distributed=True, even=False, workers=0)
    with pytest.raises(aloader.LoaderError, match="process 1 has no batch"):
        trainer_of(None).predict(lonely)
