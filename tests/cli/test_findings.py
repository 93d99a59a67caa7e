"""What ``aloader inspect`` says of a folder. The line of Python that it prints must open it."""

import json

import pytest

import aloader
from aloader.cli import main
from tests.datasets.folders.trees import tree
from tests.datasets.formats.test_image_folder import write


@pytest.fixture
def inspect(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("ALOADER_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status, (out, err) = main(["inspect", *arguments]), capfd.readouterr()
        assert (status, err) == (0, "")
        return json.loads(out) if "--json" in arguments else out

    return run


def opened_by(line):
    exec(line, names := {"aloader": aloader})
    return names["dataset"]


def test_splits_classes_and_what_is_left_out(tmp_path, inspect):
    write(
        tmp_path / "pets", "train/cat/1.png", "train/cat/2.png", "train/dog/1.png", "val/emu/1.png"
    )
    tree(tmp_path / "pets", "README.md train/cat/3.heic")
    lines = [" ".join(line.split()) for line in inspect("pets", "--size", "2").splitlines()]
    assert lines[2:6] == [
        "Splits train (3 files), val (1 file)",
        "Shown train",
        "Samples 3",
        "Classes 3: cat (2), dog (1), emu (0)",
    ]
    assert lines[lines.index("Left out, as not data:") + 1] == "README.md"
    assert lines[lines.index("Left out, as named by skip=:") + 1] == "train/cat/3.heic"
    assert any("aren't named as images" in line for line in lines)
    options = "size=2, skip=['train/cat/3.heic'], split='train'"
    assert lines[-1] == f"dataset = aloader.open_dataset('pets', {options})"
    assert len(opened_by(lines[-1])) == 3

    found = inspect("pets", "--split", "val", "--json")
    assert (found["splits"], found["split"]) == ({"train": 3, "val": 1}, ["val"])
    assert (found["class_counts"], len(found["refusals"])) == ([0, 0, 1], 1)
    every = {str(path) for path in (tmp_path / "pets").rglob("*.*")}
    read = {*opened_by(found["python"]).column("path")}
    assert sorted(each["name"] for each in found["left_out"]) == sorted(every - read)


def test_the_table_of_labels_and_a_decoder(tmp_path, inspect):
    write(tmp_path / "it's", "1.png", "2.png")
    tree(tmp_path / "it's", "", labels_csv="id,kind\n1,b\n2,a\n")
    decode = "decode=Image(2, crop=random, mean=(.5, .5, .5), std=.2, dtype=float16)"
    found = inspect("it's", "-o", "label_column=kind", "-o", decode, "--json")
    assert [field["name"] for field in found["fields"]] == ["image", "id", "kind", "label"]
    assert (found["labels"], found["left_out"]) == ([str(tmp_path / "it's/labels.csv")], [])
    spec = aloader.Image(2, crop="random", mean=(0.5,) * 3, std=0.2, dtype="float16")
    assert opened_by(found["python"]).decoding.spec == spec


def test_shards_with_an_empty_one_and_no_secret_in_the_line(tmp_path, inspect):
    tree(tmp_path / "rows", "0.csv", empty_csv="")
    found = inspect("rows", "-o", "dtypes.from=str", "--json")
    assert [each["why"] for each in found["left_out"]] == ["empty"]
    assert [*opened_by(found["python"])] == [{"from": "0.csv"}]
    assert "dummy" not in inspect("rows", "-o", "storage_options.token=dummy")
