"""Making prepared data: once, in order, never stale, and through failures."""

import asyncio
import errno
import functools
import gzip
import json
import os
import signal
import sys

import numpy as np
import psutil
import pytest

import aloader
from aloader import DataError, LoaderError
from aloader.datasets.protocol import Blocks
from tests.executors.ray.isolation import run_isolated
from tests.prepare.support import assert_same, document, numbers, stored
from tests.scripts import run_script, started
from tests.support import Awaited, Gate, Made, eventually

PROBED = 16


def odd_document(number):
    return document(number) if number % 2 else None


def test_it_maps_and_filters_in_order_and_only_once(workers, gate):
    def make(number):
        return odd_document(gate.note(number))

    for most in 1000 + 2 * PROBED, 1000 + 3 * PROBED:
        dataset = numbers(1000).prepare(make, key="odd", workers=workers)
        assert_same(list(dataset), [*map(document, range(1, 1000, 2))])
        assert len(gate.notes()) == most


def test_a_batched_function_drops_and_adds_rows():
    def repeat(columns):
        kept = columns["number"].repeat(columns["number"] % 3)
        return {"n": kept, "pair": np.stack([kept, kept], 1)} if len(kept) else None

    dataset = numbers(600, document).prepare(repeat, key="repeated", batched=True, workers=0)
    expected = [n for n in range(600) for _ in range(n % 3)]
    assert_same(list(dataset), [{"n": n, "pair": np.array([n, n])} for n in expected])


@pytest.mark.parametrize(
    ("made", "error", "text"),
    [
        ({"a": [1], "b": []}, ValueError, "columns of one length"),
        ([1], TypeError, "a dict of columns"),
        ({"a": "text"}, TypeError, "a list or an array for each column"),
    ],
)
def test_a_batched_function_must_give_columns(made, error, text):
    with pytest.raises(error, match=text):
        numbers(9, document).prepare(lambda _: made, key="bad", batched=True, workers=0)


async def test_async_datasets_and_functions_are_prepared_inside_a_running_loop(workers):
    async def make(number):
        await asyncio.sleep(0)
        return odd_document(number)

    dataset = aloader.Dataset(Awaited(600), version="1").prepare(make, key="a", workers=workers)
    assert_same(list(dataset), [*map(document, range(1, 600, 2))])
    assert list(numbers(3).prepare(key="b", workers=workers)) == [0, 1, 2]


def test_nothing_in_or_out_gives_an_empty_dataset():
    assert list(numbers(0).prepare(key="none", workers=0)) == []
    with pytest.warns(UserWarning, match="dropped every sample"):
        dataset = numbers(5).prepare(lambda _: None, key="none", workers=0)
    assert len(dataset) == len(dataset.column("x")) == len(dataset.lengths("x")) == 0


class Sharded(aloader.Dataset):
    classes = ("cat", "dog")

    def __init__(self):
        self.log = []

    def __len__(self):
        return 1000

    def read_sample(self, index):
        self.log.append(index)
        return {"n": index}

    def blocks(self):
        return Blocks(np.arange(100, 1001, 100), 2)

    def read_ahead(self, numbers):
        self.log.append(tuple(numbers))

    def version(self):
        return "1"


@pytest.mark.parametrize("batched", [False, True])
def test_a_shuffled_selection_is_read_as_it_is_stored_and_keeps_its_order(batched):
    def keep(row):
        return {"n": row["n"][row["n"] % 3 > 0]} if batched else row if row["n"] % 3 else None

    source, order = Sharded(), np.random.default_rng(0).permutation(1000)
    dataset = source.select(order).prepare(keep, key="thirds", batched=batched, workers=0)
    expected = order[order % 3 > 0].tolist()
    assert dataset.column("n").tolist() == [sample["n"] for sample in dataset] == expected
    assert dataset.classes == ("cat", "dog")
    log = source.log[2 * PROBED :]
    assert [entry for entry in log if type(entry) is int] == [*range(1000)]
    assert log[0] == (0, 1, 2)
    assert log.index((3, 4, 5)) < log.index(400)
    assert {index // 100 for index in source.log[:PROBED]} == {0, 9}


def test_a_folder_of_files_is_prepared_in_its_own_cache_folder(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("one")
    notes = aloader.TextFolder(tmp_path / "notes", cache_dir=tmp_path / "own")
    for source in notes, notes[:1] + notes, aloader.Dataset(notes, version="1"):
        assert source.prepare(key="k", workers=0)[0]["text"] == "one"
    assert len([*(tmp_path / "own").glob("prepared/*")]) == 3


def test_other_files_operations_or_keys_are_prepared_apart(tmp_path):
    def values(dataset, key="k"):
        return dataset.prepare(key=key, workers=0).column("n").tolist()

    def written(*values):
        path = tmp_path / "rows.jsonl.gz"
        path.write_bytes(gzip.compress("\n".join(json.dumps({"n": n}) for n in values).encode()))
        return aloader.open_dataset(path, cache_dir=tmp_path / "own")

    def add(row, amount):
        return {"n": row["n"] + amount}

    assert values(written(1, 2)) == [1, 2]
    assert values(rows := written(3, 40, 500)) == values(rows, "../k?") == [3, 40, 500]
    assert values(rows[1:] + rows[:1]) == [40, 500, 3]
    assert values(rows.map(functools.partial(add, amount=1))) == [4, 41, 501]
    assert values(rows.map(functools.partial(add, amount=2))) == [5, 42, 502]
    assert len([*(tmp_path / "own/prepared").iterdir()]) == 6


def test_data_without_an_identity_is_refused():
    class Changed(Sharded):
        def __getitem__(self, index):
            return 0

    for dataset in aloader.Dataset(Made(3)), Changed(), numbers(1) + Made(3):
        with pytest.raises(TypeError, match=r"aloader.Dataset\(dataset, version="):
            dataset.prepare(key="k")
    with pytest.raises(TypeError, match="prepare can't be used on a mix"):
        aloader.mix([numbers(3), numbers(3)], [1, 1]).prepare(key="k")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"key": ""}, "key must be some text"),
        ({"fn": 3}, "fn must be callable"),
        ({"batched": True}, "needs a function"),
        ({"workers": -1}, "workers must be at least 0"),
        ({"folder": "s3://bucket/x"}, "local or mounted folder"),
        ({"progress": "yes"}, "progress must be True or False"),
    ],
)
def test_bad_arguments_are_named(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        stored([1], **options)


def test_a_changed_function_is_refused_with_its_difference(cache):
    numbers(100).prepare(lambda n: min(n, 500), key="k", workers=0)
    with pytest.raises(LoaderError, match=r"(?s)Pass a new key, or delete.*-.*500.*\+.*600"):
        numbers(100).prepare(lambda n: min(n, 600), key="k", workers=0)
    assert len(numbers(100).prepare(lambda n: min(n, 600), key="new", workers=0)) == 100


def test_a_function_that_gives_other_results_is_refused(workers):
    table = [*range(100)]
    numbers(100).prepare(table.__getitem__, key="k", workers=workers)
    table.reverse()
    with pytest.raises(LoaderError, match=r"gives other results for samples \[0, 1\]"):
        numbers(100).prepare(table.__getitem__, key="k", workers=workers)


@pytest.mark.parametrize("draw", [lambda _: aloader.rng().random(), lambda _: np.random.random()])
def test_a_random_function_is_refused_before_the_work(draw):
    with pytest.raises(LoaderError, match="Do what is random afterwards"):
        numbers(100).prepare(draw, key="k", workers=1)


@pytest.mark.parametrize("error", [ValueError, IndexError, StopIteration])
@pytest.mark.parametrize("batched", [False, True])
def test_a_failing_sample_is_named_and_loses_no_finished_block(error, batched, gate):
    def read(number):
        if gate.note(number) == 701 and not gate.is_open():
            raise error("not yet")
        return {"n": number}

    prepare = functools.partial(numbers(1000, read).prepare, dict, key="k", batched=batched)
    with pytest.raises((error, RuntimeError, aloader.WorkerError), match="while making sample 701"):
        prepare(workers=0)
    gate.open()
    before = len(gate.notes())
    assert prepare(workers=0).column("n").tolist() == [*range(1000)]
    assert gate.notes()[before + 2 * PROBED :] == [*range(699, 1000)]


@pytest.mark.filterwarnings("ignore:aloader's worker")
def test_a_sample_that_kills_its_worker_is_named():
    with pytest.raises(aloader.WorkerDied, match="sample 701"):
        numbers(1000).prepare(lambda n: os._exit(1) if n == 701 else n, key="k", workers=1)


def test_blocks_of_an_earlier_function_are_not_mixed_in(cache):
    with pytest.raises(ZeroDivisionError):
        numbers(1000).prepare(lambda n: 1 // (n - 701), key="k", workers=0)
    assert list(numbers(1000).prepare(lambda n: n, key="k", workers=0)) == [*range(1000)]
    assert len([*cache.rglob("*.values")]) == 1


@pytest.mark.posix
def test_a_full_disk_is_named_and_loses_no_finished_block(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import resource
        from tests.prepare.support import numbers
        made = []
        def prepare():
            made.clear()
            return numbers(1024).prepare(lambda n: made.append(n) or n, key="k", workers=0)

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100 * 4096 + 17, limits[1]))
        try:
            prepare()
        except OSError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert list(prepare()) == [*range(1024)]
        assert made[32:] == [*range(400, 1024)]
        """,
    )
    assert out.startswith(f"[Errno {errno.EFBIG}] can't write the prepared data in '{tmp_path}")
    assert "Finished blocks are kept" in out


def zero_a_block(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2 // 4096 * 4096)
        file.write(bytes(4096 if path.suffix == ".values" else 8))


@pytest.mark.parametrize("suffix", ["values", "sums"])
@pytest.mark.parametrize(
    "read",
    [
        list,
        lambda dataset: dataset.column("number"),
        lambda dataset: dataset.lengths("ids"),
        lambda dataset: list(
            aloader.Loader(dataset, 100, workers=0, collate=aloader.pad_collate())
        ),
    ],
)
def test_damage_is_never_served_and_only_it_is_made_again(suffix, read, cache):
    made = []
    source = numbers(1024, lambda n: made.append(n) or document(n))
    source.prepare(key="k", workers=0)
    zero_a_block(*cache.rglob(f"*.{suffix}"))
    with pytest.raises(DataError, match=r"is damaged.*Call prepare again"):
        read(source.prepare(key="k", workers=0))
    made.clear()
    assert_same(list(source.prepare(key="k", workers=0)), [*map(document, range(1024))])
    assert len(made) == 3 * PROBED + 4


@pytest.mark.parametrize("name", ["*.values", "*.sums", "*.journal", "prepared.json"])
@pytest.mark.parametrize("harm", ["cut", "zero", "remove"])
def test_files_that_a_crash_has_harmed_are_mended(name, harm, cache):
    source = numbers(600, document)
    source.prepare(key="k", workers=0)
    (path,) = cache.rglob(name)
    data = path.read_bytes()
    path.unlink()
    if harm != "remove":
        path.write_bytes(data[: len(data) // 2 + 3].ljust(len(data) * (harm == "zero"), b"\0"))
    if name == "*.journal":
        (path.parent / "prepared.json").unlink()
    assert_same(list(source.prepare(key="k", workers=0)), [*map(document, range(600))])


RANK = """
from tests.prepare.support import numbers
gate, stuck = Gate("gate"), Gate("stuck")
def make(number):
    if number == 701 and not gate.is_open():
        stuck.note(os.getpid())
        gate.wait()
    return gate.note(number)
print("calling", flush=True)
assert list(numbers(1000).prepare(make, key="k", workers=1)) == [*range(1000)]
"""


def test_ranks_prepare_once_and_one_goes_on_when_the_other_is_killed(tmp_path, gate, cache):
    stuck, env = Gate(tmp_path / "stuck"), {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
    with started(tmp_path, RANK, env=env | {"RANK": "0"}) as first:
        eventually(
            lambda: (
                stuck.notes() and b'"number": 232' in next(cache.rglob("*.journal")).read_bytes()
            )
        )
        with (
            started(tmp_path, RANK, env=env | {"RANK": "1"}) as second,
            started(tmp_path, RANK, env=env | {"RANK": "2"}) as third,
        ):
            assert second.stdout.readline() == third.stdout.readline() == "calling\n"
            before = len(gate.notes())
            first.kill()
            first.communicate()
            gate.open()
            assert second.communicate(timeout=60) == third.communicate(timeout=60) == ("", "")
    assert len(gate.notes()) - before == 1000 - 699 + 3 * PROBED


@pytest.mark.posix
def test_ctrl_c_leaves_nothing_running_and_the_work_goes_on(tmp_path, gate):
    stuck = Gate(tmp_path / "stuck")
    with started(tmp_path, RANK) as process:
        eventually(stuck.notes)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert err.count("Traceback") == 1
    assert err.endswith("KeyboardInterrupt\n")
    assert not psutil.pid_exists(*stuck.notes())
    gate.open()
    run_script(tmp_path, RANK)


def test_a_module_may_prepare_while_it_is_imported(tmp_path):
    (tmp_path / "corpus.py").write_text(
        "import aloader\n"
        "def double(n): return 2 * n\n"
        "rows = aloader.Dataset(range(3), version='1').prepare(double, key='k', workers=1)\n"
    )
    for _ in range(2):
        assert run_script(tmp_path, "import corpus; print(list(corpus.rows))")[0] == "[0, 2, 4]\n"


def test_the_bar_counts_samples(capsys):
    stored(range(500), progress=True)
    assert "Preparing stored: 100%" in (shown := capsys.readouterr().err)
    assert "500/500" in shown


@pytest.mark.linux
def test_it_runs_on_ray():
    script = """
import aloader
from tests.executors.ray.isolation import start_ray
start_ray(2)
for _ in range(2):
    rows = aloader.Dataset(range(600), version="1")
    rows = rows.prepare(lambda n: {"ids": [n] * (n % 3)}, key="k", workers=aloader.RayWorkers(2))
    print(rows.lengths("ids").sum(), rows[599])
"""
    status, out, err = run_isolated([sys.executable, "-c", script], 150)
    assert (status, out) == (0, "600 {'ids': [599, 599]}\n" * 2), err
