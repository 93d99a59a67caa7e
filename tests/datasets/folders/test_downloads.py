"""Folders that are laid out as well-known datasets are."""

import pytest

import aloader
from aloader import DataError, open_dataset
from aloader.cli.findings import open_somehow
from tests.datasets.folders.trees import labelled, origins, tree, zipped
from tests.resuming import assert_resumes


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("fraudTrain.csv", "fraudTest.csv"),
        ("trainingdata.csv", "testdata.csv"),
        ("SemEval-train.csv", "SemEval-test.csv"),
        ("training_data/train.csv", "training_data/test.csv"),
    ],
)
def test_a_keyword_may_be_joined_to_other_words(tmp_path, train, test):
    with pytest.raises(DataError, match="has the splits"):
        open_dataset(tree(tmp_path, f"{train} {test} holdout/0.csv gender_submission.csv"))
    assert (origins(tmp_path, split="train"), origins(tmp_path, split="test")) == (train, test)


def test_a_name_with_two_keywords_is_a_split_of_its_own(tmp_path):
    tree(tmp_path, "train.csv train_val.csv")
    assert origins(tmp_path, split="train") == "train.csv"
    assert origins(tmp_path, split="train_val") == "train_val.csv"


def carded(root, names, configs):
    return tree(root, names, README_md=f"---\r\nlicense: mit\r\nconfigs:{configs}\n---\n# Title\n")


def test_a_dataset_card_gives_the_splits(tmp_path):
    configs = """
- config_name: default
  data_files:
  - {split: train, path: ["a.jsonl", "more/**.jsonl"]}
  - {split: test, path: ./b.jsonl}
  - {split: small, path: a.jsonl}"""
    carded(tmp_path, "a.jsonl b.jsonl more/x/c.jsonl", configs)
    with pytest.raises(DataError, match=r"splits train \(2 files\), test"):
        open_dataset(tmp_path)
    assert origins(tmp_path, split="train") == "a.jsonl more/x/c.jsonl"
    assert origins(tmp_path, split="small") == "a.jsonl"
    assert [*aloader.JsonLines(tmp_path, split="test")] == [{"from": "b.jsonl"}]
    with pytest.raises(DataError, match=r"no place for 'old\.jsonl'.*subset='default'"):
        open_dataset(tree(tmp_path, "old.jsonl"), split="test")
    assert origins(tmp_path, subset="default", split="test") == "b.jsonl"
    assert len(open_dataset(tmp_path, skip="/README.md")) == 4


def test_the_subsets_of_a_dataset_card_are_not_joined(tmp_path):
    configs = """
- {config_name: sample, data_files: sample/*}
- {config_name: whole, data_dir: data, default: true}
- {config_name: not_downloaded, data_dir: other}"""
    carded(tmp_path, "data/train-0.csv data/train-1.csv sample/train-0.csv", configs)
    with pytest.raises(DataError, match=r"subsets 'whole', 'sample'\. Choose with subset='whole'"):
        open_dataset(tmp_path)
    assert origins(tmp_path, subset="sample", split="train") == "sample/train-0.csv"
    assert len(open_somehow([str(tmp_path)], {})[0].dataset) == 2
    with pytest.raises(DataError, match="subset is 'all', but"):
        open_dataset(tmp_path, subset="all")
    with pytest.raises(DataError, match="no dataset card"):
        open_dataset(tmp_path / "data", subset="whole")


@pytest.mark.parametrize("configs", [" [", " 3", " [{data_files: [{split: a}]}]", " !!python/none"])
def test_a_damaged_dataset_card_is_refused(tmp_path, configs):
    with pytest.raises(DataError, match=r"(?s)can't read the configs.*skip='/README\.md'"):
        open_dataset(carded(tmp_path, "a.csv", configs))
    assert origins(carded(tmp_path, "", "\n- old\n- names")) == "a.csv"


@pytest.mark.parametrize("name", ["part-0.csv", "part-0.json"])
def test_the_files_of_an_unfinished_spark_job_are_left_out(tmp_path, name):
    assert origins(tree(tmp_path, f"{name} _temporary/0/attempt_1/{name}")) == name


@pytest.mark.parametrize("opener", [open_dataset, aloader.Parquet])
@pytest.mark.parametrize(
    "names",
    [
        "data/0.parquet metadata/v1.metadata.json metadata/snap-1.avro",
        "f-0_0-1-2_20240101120000.parquet f-0_0-3-4_20240102120000.parquet",
    ],
)
def test_other_tables_that_keep_old_rows_are_refused(tmp_path, names, opener):
    with pytest.raises(DataError, match=r"(Iceberg|Hudi) table"):
        opener(tree(tmp_path, names))


def test_splits_with_no_classes_have_no_labels(tmp_path):
    tree(tmp_path / "a", "train/1.png test/2.png")
    tree(tmp_path / "b", "train/1.png unlabeled/2.png")
    tree(tmp_path / "c", "trainimages/1.png testimages/2.png")
    for split in ("train", "test"):
        zipped(tmp_path / f"d/{split}.zip", f"{split}/1.png")
    for folder in "abcd":
        classes, labels = labelled(tmp_path / folder, split="train")
        assert (classes, [*labels.values()]) == (None, [None])
    with pytest.raises(DataError, match="don't look like classes"):
        open_dataset(tree(tmp_path / "e", "train_images/1.png train_masks/1.png"))


def test_the_folder_around_the_splits_is_no_class(tmp_path):
    tree(tmp_path, "archive/train/cat/1.png archive/train/dog/1.png archive/test/1.png")
    assert labelled(tmp_path, split="test") == (["cat", "dog"], {"archive/test/1.png": None})


def test_a_list_of_class_folders_that_each_have_splits(tmp_path):
    kinds = ["ant", "bee", "cow"]
    tree(tmp_path, " ".join(f"{kind}/{s}/1.png" for kind in kinds for s in ("train", "test")))
    classes, labels = labelled([tmp_path / kind for kind in kinds], split="test")
    assert (classes, [*labels.values()]) == (kinds, [0, 1, 2])


@pytest.mark.parametrize("name", ["submission_csv", "sample_submission_v2_csv"])
def test_a_submission_gives_no_labels(tmp_path, name):
    tables = {"train_csv": "id,label\na,x\n", name: "id,label\nb,x\n"}
    tree(tmp_path, "train/a.png test/b.png", **tables)
    assert labelled(tmp_path, split="test") == (["x"], {"test/b.png": None})


def test_a_second_copy_inside_the_first_is_no_split(tmp_path):
    names = [f"{split}/{kind}/1.png" for split in ("train", "test") for kind in ("well", "ill")]
    tree(tmp_path, " ".join(names + [f"scans/{name}" for name in names]))
    with pytest.raises(DataError, match=r"subsets .*such as '.*/scans'"):
        open_dataset(tmp_path, split="train")
    assert labelled(tmp_path / "scans", split="train")[0] == ["ill", "well"]


@pytest.mark.parametrize(("one", "other"), [("Cat", "cats"), ("7", "007"), ("cat", "test_cat")])
def test_a_class_that_splits_spell_differently_is_refused(tmp_path, one, other):
    tree(tmp_path, f"train/{one}/1.png train/dog/1.png test/{other}/1.png test/dog/1.png")
    with pytest.raises(DataError, match="would get different labels"):
        open_dataset(tmp_path, split="test")
    assert labelled(tmp_path, split="test", classes=[one, other, "dog"])[0] == [one, other, "dog"]


def test_unlabelled_samples_are_no_class(tmp_path):
    tree(tmp_path, "train/neg/1.txt train/pos/1.txt test/pos/1.txt")
    tree(tmp_path, "train/unsup/1.txt train/unsup/2.txt")
    with pytest.raises(DataError, match="'unsup', which doesn't look like a class"):
        open_dataset(tmp_path, split="train")
    assert open_somehow([str(tmp_path)], {})[0].dataset.classes == ["neg", "pos"]


@pytest.mark.parametrize("format", [None, "images"])
def test_a_list_labels_one_split_and_folders_label_another(tmp_path, format):
    kinds = " ".join(f"train/n{n:02}/images/{n}.png train/n{n:02}/boxes.txt" for n in range(40))
    tree(tmp_path, f"{kinds} val/images/a.png val/images/b.png test/images/c.png words.txt")
    (tmp_path / "val/val_annotations.txt").write_text("b.png\tn02\t0\t9\na.png\tn31\t1\t8\n")
    found = {}
    for split in ("train", "val", "test"):
        options = {"split": split, "format": format, "decode": False}
        images = open_somehow([str(tmp_path)], options)[0].dataset
        found[split] = [sample.get("label") for sample in images]
        assert len(images.classes) == 40
    assert found == {"train": [*range(40)], "val": [31, 2], "test": [None]}


def test_a_number_in_a_table_is_the_class_folder_of_that_name(tmp_path):
    names = "train/1/a.png train/10/a.png train/2/a.png test/b.png test/c.png"
    tree(tmp_path, names, test_csv="file,label\nb.png,2\nc.png,10\n")
    assert labelled(tmp_path, split="train")[1]["train/2/a.png"] == 2
    assert labelled(tmp_path, split="test") == (
        ["1", "10", "2"],
        {"test/b.png": 2, "test/c.png": 1},
    )


def test_lists_of_each_splits_files_are_not_passed_over(tmp_path):
    tree(tmp_path, "images/pie/1.png images/pie/2.png images/taco/1.png images/taco/2.png meta/")
    (tmp_path / "meta/train.txt").write_text("pie/1\ntaco/1\npie/2\n")
    (tmp_path / "meta/test.txt").write_text("taco/2\r\n")
    for opener in (open_dataset, aloader.ImageFolder):
        with pytest.raises(DataError, match=r"labels or splits.*labels='meta/train\.txt'"):
            opener(tmp_path)
    assert labelled(tmp_path, labels="meta/test.txt") == (["pie", "taco"], {"images/taco/2.png": 1})
    assert len(open_dataset(tmp_path, skip="meta")) == 4
    train = open_dataset(tmp_path, labels="meta/train.txt", decode=False)
    assert_resumes(lambda: aloader.Loader(train, 2, shuffle=True, workers=0))


def test_a_note_that_is_named_as_a_split_is_no_list(tmp_path):
    tree(tmp_path, "cat/1.png dog/1.png test.txt")
    assert len(aloader.ImageFolder(tmp_path)) == 2
    with pytest.raises(DataError, match=r"skip=\['/test\.txt'\]"):
        open_dataset(tmp_path)


def test_skip_settles_a_name_that_fits_an_image_and_its_mask(tmp_path):
    tree(tmp_path, "images/pug_1.jpg annotations/trimaps/pug_1.png")
    (tmp_path / "annotations/test.txt").write_text("pug_1 7 2 1\n")
    options = {"labels": "annotations/test.txt"}
    with pytest.raises(DataError, match=r"fits several files.*skip="):
        open_dataset(tmp_path, **options)
    assert labelled(tmp_path, skip="trimaps", **options)[1] == {"images/pug_1.jpg": 7}


@pytest.mark.parametrize("line", ["{} {}\n", "{},{}\r\n", "{}\t{}\t\n", "\n{} {}"])
def test_a_list_is_read_however_it_was_saved(tmp_path, line):
    tree(tmp_path, "a.png b.png", labels_txt=line.format("b.png", 3) + line.format("a.png", 7))
    assert labelled(tmp_path, labels="labels.txt")[1] == {"a.png": 7, "b.png": 3}


@pytest.mark.parametrize(
    ("name", "column", "first", "second"),
    [
        ("list_eval_partition", "partition", "0", "2"),
        ("train_split", "split", "train", "test"),
    ],
)
def test_a_table_of_splits_is_no_split_itself(tmp_path, name, column, first, second):
    table = f"image_id,{column}\na.jpg,{first}\nb.jpg,{second}\n"
    tree(tmp_path, "images/a.jpg images/b.jpg", **{f"{name}_csv": table})
    with pytest.raises(DataError, match=f"has the splits {first} .*{second} "):
        open_dataset(tmp_path)
    assert [*labelled(tmp_path, split=second)[1]] == ["images/b.jpg"]
