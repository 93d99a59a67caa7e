"""``Arrays`` and ``Tokens``."""

import gzip
import itertools
import os
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import aloader
from aloader import DataError
from aloader.datasets.formats import limits
from aloader.datasets.formats.arrays import rows as array_rows
from aloader.datasets.formats.arrays.dataset import Arrays
from aloader.datasets.formats.arrays.tokens import Tokens
from aloader.datasets.protocol import Out
from tests.datasets.formats.tars import everything

X, Y = np.arange(60, dtype=np.float32).reshape(10, 2, 3), np.arange(10)
ROWS = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
_numbers = itertools.count()


def described(rows):
    return [(type(r), r.dtype, r.shape, repr(r.tolist())) for r in rows]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    hnp.arrays(
        hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | st.just(np.dtype("i1,>f4")),
        st.builds(
            lambda n, rest: (n, *rest), st.integers(1, 4), st.lists(st.integers(0, 3), max_size=2)
        ),
    ),
    st.sampled_from("CF"),
    st.sampled_from([np.save, np.savez, np.savez_compressed]),
)
def test_rows_equal_numpys_by_every_path(tmp_path, array, order, save):
    path = tmp_path / f"{next(_numbers)}.{'npy' if save is np.save else 'npz'}"
    save(path, np.asarray(array, order=order))
    dataset = Arrays(path)
    every = np.arange(len(array))
    for dataset._maps_all in (True, False):
        for rows in (everything(dataset), dataset.read_batch(every, Out(every))):
            rows = rows if save is np.save else [row["arr_0"] for row in rows]
            assert described(rows) == described(array)
            assert all(row.flags.writeable for row in rows if isinstance(row, np.ndarray))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_version_of_the_format(tmp_path, version):
    array = np.array([(1,), (2,)], [("漢" if version == (3, 0) else "é", "i4")])
    with open(tmp_path / "a.NPY", "wb") as file:
        np.lib.format.write_array(file, array, version)
    assert described(everything(Arrays(tmp_path))) == described(array)


@pytest.mark.parametrize("count", [3, 50])
def test_files_are_joined_and_threads_can_share_the_dataset(tmp_path, count):
    whole = np.arange(600).reshape(100, 2, 3)
    for n, part in enumerate([whole[:0], *np.array_split(whole, count)]):
        np.save(tmp_path / f"{n:02}.npy", np.asfortranarray(part) if n % 5 else part)
    dataset, order = Arrays(tmp_path), np.random.default_rng(0).permutation(100)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal([*pool.map(dataset.__getitem__, order)], [*whole[order]])
    np.testing.assert_equal(dataset.read_batch(np.array(order), Out(order)), [*whole[order]])
    assert len(dataset._mappings) <= 32 + 4


def test_a_row_is_a_copy_and_a_pickle_holds_no_data(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((100, 10_000)))
    dataset = Arrays(tmp_path)
    dataset[0][:] = 5
    kept = dataset[0]
    assert dataset.read_batch(np.arange(2), Out(range(2))) is None  # Those are staged singly.
    assert len(pickle.dumps(dataset)) < 10_000
    os.truncate(tmp_path / "a.npy", 0)
    assert (kept == 1).all()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("change", ["cut", "emptied", "rewritten"])
def test_a_file_that_changes_while_open_is_an_error(tmp_path, order, used, change):
    np.save(path := tmp_path / "a.npy", np.ones((100, 1000), order=order))
    os.utime(path, (1, 1))
    dataset = Arrays(path)
    if used:
        dataset[0]
    if change == "rewritten":
        np.save(path, np.zeros((100, 1000)))
    else:
        os.truncate(path, 5000 if change == "cut" else 0)
    with pytest.raises(DataError, match=r"a\.npy"):
        dataset[99]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_columns_choose_among_an_archives_arrays(tmp_path, save):
    save(tmp_path / "a.npz", x=X, y=Y, test=Y[:3], version=1)
    with pytest.raises(DataError, match=r"x \(10, 2, 3\), y \(10,\), test \(3,\).*columns="):
        Arrays(tmp_path)
    save(tmp_path / "b.npz", names=np.array([{}] * 10), y=Y, x=X)
    with pytest.raises(DataError, match=r"b\.npz.*'names'.*never unpickles.*columns="):
        Arrays(tmp_path / "b.npz")
    with pytest.raises(DataError, match="no array 'z', only x, y, test, version"):
        Arrays(tmp_path, columns=["z"])
    dataset = Arrays(tmp_path, columns=["x", "y"])
    np.testing.assert_equal(everything(dataset), ROWS * 2)
    assert (dataset.blocks().window is None) == (save is np.savez)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([X, Y], r"0\.npy' has float32 \(2, 3\), and .*1\.npy' has int64 \(\)"),
        ([np.array([{}])], "never unpickles"),
        ([np.array(1)], "single value"),
        ([X[:0]], "no samples"),
    ],
)
def test_arrays_that_make_no_dataset(tmp_path, arrays, cause):
    for n, array in enumerate(arrays):
        np.save(tmp_path / f"{n}.npy", array)
    with pytest.raises(DataError, match=cause):
        Arrays(tmp_path)


def test_two_arrays_saved_in_one_file_are_refused(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, X), np.save(file, X)
    with pytest.raises(DataError, match="one array in each file"):
        Arrays(tmp_path)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_damaged_file_never_gives_fewer_rows_or_columns(tmp_path, save):
    suffix = ".npy" if save is np.save else ".npz"
    save(path := tmp_path / f"a{suffix}", **({"arr": X} if save is np.save else {"x": X, "y": Y}))
    good = path.read_bytes()
    for cut in range(0, len(good), 7):
        (path := tmp_path / f"cut{cut}{suffix}").write_bytes(good[:cut])
        with pytest.raises(DataError, match=path.name):
            Arrays(path)
    for place in range(len(good)):
        path = tmp_path / f"flip{place}{suffix}"
        path.write_bytes(good[:place] + bytes([good[place] ^ 0x41]) + good[place + 1 :])
        try:
            rows = everything(Arrays(path))
        except DataError as error:
            assert path.name in str(error)
        else:
            assert [len(row) for row in rows] == [2] * 10
            if save is np.savez_compressed:
                np.testing.assert_equal(rows, ROWS)


def test_limits(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "a.npz", x=X)
    monkeypatch.setattr(limits, "MAX_UNPACKED_ARRAY_BYTES", 300)
    with pytest.raises(DataError, match="decompress to 368 bytes, over the limit of 300"):
        Arrays(path)
    np.save(tmp_path / "a.npy", X)
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 23)
    with pytest.raises(DataError, match="has 24 bytes, over the limit of 23"):
        Arrays(tmp_path / "a.npy")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(tmp_path / "a.npy", "x.npy")
    with pytest.raises(DataError, match="compressed in a way"):
        Arrays(path)


def test_remote_and_compressed_arrays_through_a_loader(tmp_path, web, workers):
    np.savez(tmp_path / "0.npz", x=X, y=Y)
    np.savez(tmp_path / "1.npz", x=np.asfortranarray(X), y=Y)
    np.savez_compressed(tmp_path / "2.npz", x=X, y=Y)
    (tmp_path / "3.npz.gz").write_bytes(gzip.compress((tmp_path / "0.npz").read_bytes()))
    dataset = Arrays([web.url + "/{0..2}.npz", web.url + "/3.npz.gz"])
    with aloader.Loader(dataset, 40, shuffle=True, workers=workers) as loader:
        [batch] = loader
    assert sorted(batch["y"]) == sorted([*Y] * 4)
    assert np.array_equal(batch["x"], X[batch["y"]])


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_saved_index_is_not_trusted_for_a_mapped_array_that_changed(tmp_path, web, save):
    path, array = tmp_path / f"a.{'npy' if save is np.save else 'npz'}", np.asfortranarray(X)
    save(path, array)
    Arrays(path)._save_index()
    save(path, np.asfortranarray(array.reshape(10, 3, 2)))
    with pytest.raises(DataError, match="since the index beside it was saved"):
        Arrays(f"{web.url}/{path.name}")[5]


def test_a_large_file_has_blocks_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(array_rows, "BLOCK_BYTES", 100)
    np.savez(path := tmp_path / "a.npz", x=X, y=Y)
    dataset, asked = Arrays(path), []
    assert dataset.blocks().ends.tolist() == [3, 6, 10]
    monkeypatch.setattr(type(dataset._files[0]), "read_ahead", lambda _, *span: asked.append(span))
    dataset.read_ahead([1])
    assert [path.read_bytes()[at : at + n] for at, n in asked] == [
        X[3:6].tobytes(),
        Y[3:6].tobytes(),
    ]


@pytest.mark.parametrize("remote", [False, True])
def test_tokens_are_whole_windows_of_each_file(tmp_path, web, remote):
    tokens = np.arange(65_000, 65_011, dtype=np.uint16)
    tokens.tofile(tmp_path / "0.bin")
    tokens[:3].tofile(tmp_path / "1.bin")
    np.save(tmp_path / "2.npy", tokens)
    (tmp_path / "3.bin.gz").write_bytes(gzip.compress(tokens.tobytes()))
    source = [f"{web.url}/{name}" for name in sorted(os.listdir(tmp_path))] if remote else tmp_path
    dataset = Tokens(source, 4, dtype="uint16")
    assert described(everything(dataset)) == described([tokens[:4], tokens[4:8]] * 3)
    assert dataset[0].flags.writeable
    assert len(Tokens(tmp_path / "2.npy", 11)) == 1


@pytest.mark.parametrize(
    ("name", "options", "error", "cause"),
    [
        ("a.bin", {}, DataError, "Pass dtype="),
        ("a.bin", {"dtype": "int32"}, DataError, "6 bytes aren't a whole number of int32"),
        ("a.bin", {"dtype": "uint16", "length": 4}, DataError, "no file has length=4 tokens"),
        ("a.bin", {"dtype": "float32"}, ValueError, "dtype"),
        ("a.bin", {"dtype": "wide"}, TypeError, "dtype"),
        ("a.bin", {"length": 0}, ValueError, "length"),
        ("y.npy", {"dtype": "uint16"}, DataError, "holds int64, not uint16"),
        ("x.npy", {}, DataError, "not a flat array of integers"),
    ],
)
def test_tokens_refuse_what_they_would_misread(tmp_path, name, options, error, cause):
    (tmp_path / "a.bin").write_bytes(bytes(6))
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "y.npy", Y)
    with pytest.raises(error, match=cause):
        Tokens(tmp_path / name, **{"length": 1} | options)


@pytest.mark.parametrize("batch_size", [2, 20])
def test_a_subclass_gives_its_own_samples(tmp_path, batch_size):
    class Targets(Tokens):
        def __getitem__(self, index):
            return super().__getitem__(index)[1:]

    np.save(tmp_path / "a.npy", tokens := np.arange(80))
    with aloader.Loader(Targets(tmp_path, 4), batch_size, workers=0) as loader:
        np.testing.assert_equal(np.concatenate([*loader]), tokens.reshape(20, 4)[:, 1:])
