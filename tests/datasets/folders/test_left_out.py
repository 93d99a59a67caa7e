"""A file that could be data is read, or an option says that it isn't."""

import bz2
import lzma

import pytest

import aloader
from aloader import DataError, open_dataset
from aloader.datasets.folders.survey import Undecided
from aloader.datasets.opening import open_surveyed
from tests.datasets.folders.trees import content, labelled, origins, tree

NAMES = "a.csv b[1].csv old/a.csv old/x/b.csv x/c.csv"


@pytest.mark.parametrize(
    ("skip", "kept"),
    [
        ("a.csv", "b[1].csv old/x/b.csv x/c.csv"),
        ("/a.csv", "b[1].csv old/a.csv old/x/b.csv x/c.csv"),
        ("x/", "a.csv b[1].csv old/a.csv"),
        (["/x", "b[1].csv"], "a.csv old/a.csv old/x/b.csv"),
        ("old/*.csv", "a.csv b[1].csv old/x/b.csv x/c.csv"),
        (["/*.csv", "**/x/b.*"], "old/a.csv x/c.csv"),
    ],
)
def test_skip_takes_names_and_patterns(tmp_path, skip, kept):
    assert origins(tree(tmp_path, NAMES), skip=skip) == kept


def test_a_wrong_skip_is_refused(tmp_path):
    with pytest.raises(TypeError, match="skip must be a name"):
        open_dataset(tree(tmp_path, NAMES), skip=3)
    for format in (None, "csv"):
        with pytest.raises(DataError, match="skip leaves out every file"):
            open_dataset(tmp_path, skip="*", format=format)


def test_every_compression_of_a_format_is_read(tmp_path):
    tree(tmp_path, "0.jsonl")
    (tmp_path / "1.jsonl.xz").write_bytes(lzma.compress(content("1.jsonl")))
    (tmp_path / "2.json.bz2").write_bytes(bz2.compress(content("2.jsonl")))
    assert origins(tmp_path) == origins(tmp_path, format="jsonl") == "0.jsonl 1.jsonl 2.jsonl"


@pytest.mark.parametrize("other", ["1.jsonl.lz4", "1.jsonl.part", "part-00001"])
@pytest.mark.parametrize("opener", [open_dataset, aloader.JsonLines])
def test_what_may_be_more_shards_is_refused_even_with_a_format(tmp_path, other, opener):
    tree(tmp_path, "0.jsonl 0.jsonl.md5 _SUCCESS Makefile")
    (tmp_path / other).write_bytes(content("1.jsonl"))
    with pytest.raises(DataError, match=rf"'{other}'.*include=.*skip=\['/{other}'\]"):
        opener(tmp_path)
    assert (len(opener(tmp_path, skip=other)), len(opener(tmp_path, include=other))) == (1, 2)


def test_a_json_file_is_data_if_others_are_whatever_its_name(tmp_path):
    tree(tmp_path, "ny_state.json texas.json dataset_info.json")
    assert origins(tmp_path) == "ny_state.json texas.json"


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        ("a.csv " + " ".join(f"papers/{n}.pdf" for n in range(21)), 1),
        ("a.csv store.db x/1.bin2 x/2.bin2", 1),
        ("cat/1.png cat/1.txt dog/[2].png dog/[2].txt", 2),
        ("cat/1.png cat/2 cat/[3] dog/1.png dog/2.tga", 2),
        ("thumbs/1.png thumbs/2.png 1.png 2.png 3.png", 3),
        ("cat/1.png cat/2.png dog/1.png a.png b.png", 3),
        ("pets/cat/1.png pets/dog/1.png pets/preview.png", 2),
        ("good/1.txt bad/1.txt urls_good.txt words.vocab", 2),
    ],
)
def test_the_options_that_a_refusal_gives_leave_out_only_what_it_names(tmp_path, names, kept):
    tree(tmp_path, names)
    options = {}
    for _ in range(3):
        try:
            dataset, survey = open_surveyed(tmp_path, **options)
        except Undecided as refusal:
            assert repr(refusal.options["skip"]) in str(refusal)
            options |= refusal.options
    left_out = [entry for entries in survey.left_out.values() for entry in entries]
    assert options and (len(dataset), len(left_out)) == (kept, len(names.split()) - kept)


def test_naming_the_format_passes_over_the_others(tmp_path):
    tree(tmp_path, "cat/1.png cat/1.txt cat/1.xml dog/1.png dog/1.json all.tar table.csv")
    assert labelled(tmp_path, format="images")[1] == {"cat/1.png": 0, "dog/1.png": 1}
    assert origins(tmp_path, format="csv") == "table.csv"


def test_images_with_no_extension_at_all(tmp_path):
    tree(tmp_path, "cat/1 dog/2 README")
    with pytest.raises(DataError, match=r"no files of a known type.*include="):
        open_dataset(tmp_path)
    assert labelled(tmp_path, format="images", include="*")[1] == {"cat/1": 0, "dog/2": 1}


@pytest.mark.parametrize("data", ["a/1.csv", "a/1.png", "a/1.txt"])
def test_litter_is_ignored_in_every_format(tmp_path, data):
    litter = "Thumbs.db a/DESKTOP.INI a/~$1.csv a/._1.png __MACOSX/a/1.csv $Recycle.Bin/2.txt"
    dataset, survey = open_surveyed(tree(tmp_path, f"{data} {litter}"))
    assert (len(dataset), any(survey.left_out.values())) == (1, False)


@pytest.mark.parametrize("name", ["1.csv", "1.txt", "1.jsonl"])
def test_a_file_that_git_lfs_has_not_fetched_is_no_data(tmp_path, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    (tmp_path / name).write_text(pointer)
    options = {"on_bad_line": "skip"} if name.endswith("jsonl") else {}
    with pytest.raises(DataError, match="Git LFS pointer"):
        open_dataset(tmp_path, **options)
