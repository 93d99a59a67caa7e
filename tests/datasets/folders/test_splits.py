"""Rows that are held out never join the rest unless the user says so."""

import pytest

import aloader
from aloader import DataError, open_dataset
from tests.datasets.folders.trees import labelled, origins, tree, zipped


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        (
            "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl",
            "data/validation-00000-of-00001.jsonl",
        ),
        ("train/0.jsonl train/dev_notes.jsonl", "val/0.jsonl"),
        ("en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json"),
        ("mnist_train.csv", "mnist_valid.csv"),
        ("Train.csv", "dev.csv"),
        ("trainSet.csv", "valset.csv"),
        ("train2017/a.jsonl", "val2017/a.jsonl"),
        ("split=train/a.jsonl", "split=validation/a.jsonl"),
        ("train_test_split/train.csv", "train_test_split/val.csv"),
    ],
)
def test_splits_are_told_by_the_names_of_files_and_folders(tmp_path, train, held_out):
    tree(tmp_path, f"{train} {held_out} README.md")
    with pytest.raises(DataError, match=r"has the splits [Tt]rain.* \(\d files?\), .*split="):
        open_dataset(tmp_path)
    assert origins(tmp_path, split="train") == train
    assert origins(tmp_path, split="validation") == held_out
    both = sorted([*train.split(), held_out])
    for split in ("all", ["val", "train"]):
        assert origins(tmp_path, split=split).split() == both


@pytest.mark.parametrize(
    "names",
    [
        "contest.csv devices.csv latest.csv trains.csv VALUES.csv",
        "env=dev/a.csv env=test/a.csv",
        "extra.csv train.csv",
        "test-0.csv test-1.csv",
        "a-00000-of-00001.csv b-00000-of-00001.csv",
    ],
)
def test_other_names_make_one_dataset(tmp_path, names):
    assert origins(tree(tmp_path, names)) == " ".join(sorted(names.split()))


def test_a_formats_own_class_keeps_splits_apart_too(tmp_path):
    tree(tmp_path, "data.csv test.csv sample_submission.csv")
    with pytest.raises(DataError, match=r"splits other \(1 file\), test"):
        aloader.Csv(tmp_path)
    assert [*aloader.Csv(tmp_path, split="other")] == [{"from": "data.csv"}]


def test_a_source_that_names_each_split_joins_them(tmp_path):
    tree(tmp_path, "a/test/0.csv a/train/0.csv")
    for source in ("a/*/0.csv", "a/*/", "a/{test,train}"):
        assert origins(f"{tmp_path}/{source}") == "a/test/0.csv a/train/0.csv"
        assert origins(f"{tmp_path}/{source}", split="test") == "a/test/0.csv"
    with pytest.raises(DataError, match="has the splits"):
        open_dataset(f"{tmp_path}/*/")


def test_a_split_that_is_missing_or_unclear_is_refused(tmp_path):
    names = [f"{name}-00000-of-00001.csv" for name in ("train_gen", "train_sft", "unsupervised")]
    tree(tmp_path / "a", " ".join(names))
    assert origins(tmp_path / "a", split="unsupervised") == names[2]
    with pytest.raises(DataError, match=r"could be any of .*'train_gen', 'train_sft'\."):
        open_dataset(tmp_path / "a", split="train")
    with pytest.raises(DataError, match=r"'test', which isn't one of .*'unsupervised'"):
        open_dataset(tmp_path / "a", split="test")
    with pytest.raises(DataError, match=r"no file or folder .* is named as a split"):
        open_dataset(tree(tmp_path / "b", "0.csv"), split="train")
    with pytest.raises(TypeError, match="split must be a name"):
        open_dataset(tmp_path / "b", split=0.9)


@pytest.mark.parametrize("name", ["0.csv", "cat/0.png"])
def test_subsets_with_splits_of_their_own_are_not_joined(tmp_path, name):
    tree(tmp_path, " ".join(f"{a}/{b}/{name}" for a in ("v1", "v2") for b in ("train", "test")))
    with pytest.raises(DataError, match=r"subsets .*'v1', 'v2'\. Open one"):
        open_dataset(tmp_path, split="train")
    assert len(open_dataset([tmp_path / "v1", tmp_path / "v2"], split="train")) == 2


@pytest.mark.parametrize("archived", [False, True])
def test_the_splits_that_save_to_disk_wrote(tmp_path, archived, monkeypatch):
    import datasets

    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would stay.
    parts = {"first": [1, 2], "second": [3]}
    whole = {name: datasets.Dataset.from_dict({"x": x}) for name, x in parts.items()}
    datasets.DatasetDict(whole).save_to_disk(source := tmp_path / "saved")
    [shard] = (source / "first").glob("*.arrow")
    (source / "first/data-00001-of-00002.arrow").write_bytes(shard.read_bytes())  # An older save's.
    if archived:
        files = {p.relative_to(source).as_posix(): p.read_bytes() for p in source.rglob("*.*")}
        source = zipped(tmp_path / "saved.zip", files)
    with pytest.raises(DataError, match=r"splits first \(2 files\), second"):
        open_dataset(source)
    assert {name: open_dataset(source, split=name).column("x").tolist() for name in parts} == parts


@pytest.mark.parametrize(
    "form",
    [
        "{split}/{kind}/1.png",
        "unzipped/pets/{split}/{kind}/1.png",
        "seg_{split}/seg_{split}/{kind}/1.png",
        "{split}/{kind}/images/1.png",
        "{kind}/{split}/1.png",
    ],
)
def test_splits_of_images_share_their_classes(tmp_path, form):
    kinds = {"train": ["ant", "cow", "train"], "val": ["bee", "cow"], "test": ["cow"]}
    if form.startswith("{kind}"):
        kinds["train"][2] = "elk"
    classes = sorted({*kinds["train"], "bee"})
    paths = {s: {form.format(split=s, kind=k): classes.index(k) for k in kinds[s]} for s in kinds}
    tree(tmp_path, " ".join(path for split in paths.values() for path in split))
    with pytest.raises(DataError, match=r"has the splits .*train \(3 files\)"):
        open_dataset(tmp_path)
    for split in kinds:
        assert labelled(tmp_path, split=split) == (classes, paths[split])


def test_a_split_may_have_any_name_beside_one_with_the_same_classes(tmp_path):
    tree(tmp_path, "train/cat/1.png train/dog/1.png extra/cat/2.png extra/dog/2.png")
    assert labelled(tmp_path, split="extra")[1] == {"extra/cat/2.png": 0, "extra/dog/2.png": 1}


@pytest.mark.parametrize("other", ["unlabelled/5.png", "extra/cat/5.png", "pred/pred/5.png"])
def test_a_training_folder_of_classes_is_no_class_itself(tmp_path, other):
    tree(tmp_path, f"train/cat/1.png train/dog/1.png {other}")
    with pytest.raises(DataError, match="has the splits train"):
        open_dataset(tmp_path)
    train = {"train/cat/1.png": 0, "train/dog/1.png": 1}
    assert labelled(tmp_path, split="train") == (["cat", "dog"], train)


@pytest.mark.parametrize("name", ["holdout.csv", "data_held_out.csv"])
def test_what_is_named_as_held_out_stands_for_the_test_split(tmp_path, name):
    with pytest.raises(DataError, match="has the splits train"):
        open_dataset(tree(tmp_path, f"train.csv {name}"))
    assert origins(tmp_path, split="test") == name


def test_a_table_of_labels_may_give_each_files_split(tmp_path):
    table = "file,label,Split\n1.png,dog,train\n2.png,cat,test\n3.png,emu,train\n"
    with pytest.raises(DataError, match=r"splits train \(2 files\), test \(1 file\)"):
        open_dataset(tree(tmp_path, "1.png 2.png 3.png", labels_csv=table))
    assert labelled(tmp_path, split="train") == (["cat", "dog", "emu"], {"1.png": 1, "3.png": 2})


@pytest.mark.parametrize("unknown", ["test1/5.png", "test/images/5.png"])
def test_a_split_with_no_class_folders_has_no_labels(tmp_path, unknown):
    tree(tmp_path, f"train/cat/1.png train/dog/1.png {unknown}")
    assert labelled(tmp_path, split="test") == (["cat", "dog"], {unknown: None})
    with pytest.raises(DataError, match=r"a split that has no classes.*labels=False"):
        open_dataset(tmp_path, split="all")


def test_a_class_may_be_named_as_a_split_is(tmp_path):
    names = ["bus", "car", "ship", "test_tube", "train"]
    assert labelled(tree(tmp_path / "a", " ".join(f"{n}/1.png" for n in names)))[0] == names
    tree(tmp_path / "b", "test/1.png train/1.png")
    with pytest.raises(DataError, match="If they are classes, name them with classes="):
        open_dataset(tmp_path / "b")
    assert labelled(tmp_path / "b", classes=["train", "test"])[1] == {
        "test/1.png": 1,
        "train/1.png": 0,
    }


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train_0.jpg Train_1.jpg", "test_0.jpg"),
        ("set_train2014_09.jpg", "set_test2015_42.png"),
        ("contest_train_0.jpg", "contest_test_0.jpg"),
        ("3fa9-train.jpg", "b07c-test.jpg"),
        ("cat/train0.jpg dog/train1.jpg", "cat/test0.jpg"),
    ],
)
def test_splits_are_told_by_samples_that_are_named_alike(tmp_path, train, test):
    tree(tmp_path, f"{train} {test}")
    with pytest.raises(DataError, match=r"has the splits train \(\d files?\), test .*'all'$"):
        open_dataset(tmp_path)
    for split, names in {"train": train, "test": test, "all": f"{train} {test}"}.items():
        assert labelled(tmp_path, split=split)[1].keys() == {*names.split()}


@pytest.mark.parametrize(
    "names",
    [
        "test_tube.jpg train.jpg",
        "test.jpg train.jpg cat.jpg",
        "test_tube_1.jpg train_1.jpg train_2.jpg",
        "0.jpg 1.jpg test_1.jpg",
        "contest_1.jpg strain_1.jpg",
        "exam/test_1.jpg rail/train_1.jpg",
    ],
)
def test_a_sample_may_be_named_as_a_split_is(tmp_path, names):
    assert labelled(tree(tmp_path, names))[1].keys() == {*names.split()}


def test_samples_names_count_only_where_no_folder_or_table_tells(tmp_path):
    tree(tmp_path / "a", "train/train_0.jpg train/val_0.jpg val/val_1.jpg")
    assert [*labelled(tmp_path / "a", split="val")[1]] == ["val/val_1.jpg"]
    names, table = "train_0.jpg val_0.jpg", "file,label\ntrain_0.jpg,3\nval_0.jpg,4\n"
    assert len(open_dataset(tree(tmp_path / "b", names, train_csv=table))) == 2
    tree(tmp_path / "c", names, labels_csv=table)
    assert labelled(tmp_path / "c", split="val")[1] == {"val_0.jpg": 4}
    with pytest.raises(DataError, match="lists that may hold labels"):
        open_dataset(tree(tmp_path / "d", names, train_txt="train_0.jpg 3"), split="train")


def test_the_names_of_clips_tell_their_splits_too(tmp_path):
    with pytest.raises(DataError, match="has the splits train"):
        open_dataset(tree(tmp_path, "train_0.wav dev_0.wav"))
