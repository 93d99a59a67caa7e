"""The labels of a folder with a file for each sample: from its folders, or from a table."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import aloader
from aloader import DataError, Loader, StateError, TextFolder, open_dataset
from tests.batch.test_collation import described
from tests.datasets.folders.trees import labelled, tree, zipped
from tests.resuming import assert_resumes

TWO = "images/1.png images/2.png"


@pytest.mark.parametrize("above", ["pets/", "unzipped/pets/images/"])
def test_folders_around_the_classes_are_no_classes(tmp_path, above):
    tree(tmp_path, f"{above}cat/1.png {above}dog/2019/1.png README.md annotations/")
    assert labelled(tmp_path) == (
        ["cat", "dog"],
        {f"{above}cat/1.png": 0, f"{above}dog/2019/1.png": 1},
    )


def test_classes_fixes_the_labels(tmp_path):
    tree(tmp_path, "a/ant/1.png a/cow/1.png b/cow/2019/1.png b/cow/2020/1.png")
    classes = ["cow", "bee", "ant"]
    assert labelled(tmp_path / "a", classes=classes) == (
        classes,
        {"a/ant/1.png": 2, "a/cow/1.png": 0},
    )
    assert [*labelled(tmp_path / "b", classes=classes[::-1])[1].values()] == [2, 2]
    with pytest.raises(DataError, match=r"of 'ant', which classes lacks.*skip="):
        open_dataset(tmp_path / "a", classes=["cow"])
    for wrong in ("cow", {"cow"}, [], [0]):
        with pytest.raises(TypeError, match="classes must be a list"):
            open_dataset(tmp_path / "a", classes=wrong)
    with pytest.raises(ValueError, match="'cow' twice"):
        open_dataset(tmp_path / "a", classes=["cow", "cow"])


def test_several_folders_have_one_list_of_classes(tmp_path):
    tree(tmp_path, "b/cow/1.png b/dog/1.png a/ant/1.png a/cow/1.png a/cow/2.jpg")
    classes, found = labelled([tmp_path / "b", tmp_path / "a"], skip="*.jpg")
    assert (classes, [*found.values()]) == (["ant", "cow", "dog"], [1, 2, 0, 1])
    assert labelled([tmp_path / "b/dog", tmp_path / "a/ant"])[1] == {
        "b/dog/1.png": 1,
        "a/ant/1.png": 0,
    }
    assert labelled(tmp_path / "a/*/*.png")[1] == {"a/ant/1.png": 0, "a/cow/1.png": 1}


def test_images_and_masks_are_no_classes(tmp_path):
    with pytest.raises(DataError, match="'images', 'masks', which don't look like classes"):
        open_dataset(tree(tmp_path, "images/1.png masks/1.png"))


def test_numbered_parts_are_no_classes(tmp_path):
    tree(tmp_path, "skin_part_1/a.png skin_part_2/b.png")
    with pytest.raises(DataError, match=r"don't look like classes.*labels=False"):
        open_dataset(tmp_path)
    assert labelled(tmp_path, classes=["skin_part_2", "skin_part_1"])[1]["skin_part_1/a.png"] == 1
    tree(tmp_path, "", metadata_csv="image_id,dx\na,mel\nb,bkl\n")
    assert [*labelled(tmp_path)[1].values()] == [None, None]
    assert [*labelled(tmp_path, label_column="dx")[1].values()] == [1, 0]


def test_two_levels_that_could_each_be_the_classes_are_refused(tmp_path):
    tops = ["colour", "grey"]
    tree(tmp_path, " ".join(f"{top}/{kind}/1.png" for top in tops for kind in ("cat", "dog")))
    with pytest.raises(DataError, match="'colour', 'grey' each hold 'cat', 'dog'"):
        open_dataset(tmp_path)
    assert [*labelled(tmp_path, classes=tops)[1].values()] == [0, 0, 1, 1]
    assert [*labelled([tmp_path / top for top in tops])[1].values()] == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["info_csv", "image_info_csv", "classes_csv"])
def test_a_table_that_is_named_as_a_note_gives_labels_if_it_names_the_files(tmp_path, name):
    tree(tmp_path / "a", TWO, **{name: "file,label\n1.png,7\n2.png,0\n"})
    assert [*labelled(tmp_path / "a")[1].values()] == [7, 0]
    for note in ("key,value\nyear,late\n", '"cut'):
        assert labelled(tree(tmp_path / "b", TWO, **{name: note}))[0] == ["images"]


@pytest.mark.parametrize("format", [None, "images"])
def test_labels_in_a_text_file_are_not_passed_over(tmp_path, format):
    tree(tmp_path, TWO, labels_txt="1.png 7\n2.png 0\n")
    with pytest.raises(DataError, match=r"may hold labels.*'labels.txt'.*labels=aloader\.Csv"):
        open_dataset(tmp_path, format=format)
    table = aloader.Csv(tmp_path / "labels.txt", header=["file_name", "label"], delimiter=" ")
    assert [*labelled(tmp_path, format=format, labels=table)[1].values()] == [7, 0]


def test_a_label_is_one_class_however_it_was_typed(tmp_path):
    table = "File,Label\n1.png,caf\u00e9\n2.png,cafe\u0301 \n3.png,Caf\u00e9\n"
    classes, labels = labelled(tree(tmp_path, "1.png 2.png 3.png", labels_csv=table))
    assert (classes, [*labels.values()]) == (["Caf\u00e9", "caf\u00e9"], [1, 1, 0])


@pytest.mark.parametrize(
    "table",
    [
        "file_name,label\nimages/2.png,0\nimages/1.png,7\n",
        "label,image\n0,2.png\n7,1.png\n",
        "id,label\n2,0\n1,7\n",
        "\ufeffpath;label\r\n.\\images\\2.png;0\r\n/kaggle/input/x/images/1.png;7\r\n",
    ],
)
def test_a_table_gives_the_labels_however_it_names_the_files(tmp_path, table):
    tree(tmp_path, f"{TWO} sample_submission.csv", labels_csv=table)
    assert labelled(tmp_path) == (None, {"images/1.png": 7, "images/2.png": 0})


def test_names_with_zeros_in_front_or_accents_stored_another_way(tmp_path):
    tree(tmp_path / "a", "007.png 010.png", labels_csv="id,label\n010,1\n007,0\n")
    assert labelled(tmp_path / "a")[1] == {"007.png": 0, "010.png": 1}
    tree(tmp_path / "b", "e\u0301.png", labels_csv="file,label\n\u00e9.png,4\n")
    assert [*labelled(tmp_path / "b")[1].values()] == [4]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_hugging_faces_layout_gives_the_columns_and_one_list_of_classes(tmp_path, suffix, workers):
    labels = {"train": ["dog", "cat"], "test": ["dog", "emu"]}
    for split, names in labels.items():
        (tmp_path / split).mkdir()
        rows = [
            {"file_name": f"{n}.png", "label": names[n], "text": split[: n + 2], "x": n / 2}
            for n in (1, 0)
        ]
        for n in (0, 1):
            Image.new("L", (3, 2), n).save(tmp_path / split / f"{n}.png")
        path = tmp_path / split / f"metadata.{suffix}"
        path.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
    train = open_dataset(tmp_path, split="train", size=2)
    assert train.classes == ["cat", "dog", "emu"]
    assert [train.column(name).tolist() for name in ("label", "x")] == [[1, 0], [0, 0.5]]
    assert train.lengths("text").tolist() == [2, 3]
    assert open_dataset(tmp_path, split="all").column("label").tolist() == [1, 2, 1, 0]
    with Loader(train, 2, workers=workers * (suffix == "jsonl")) as loader:
        [batch] = loader
    assert (batch["image"][:, 0, 0, 0].tolist(), batch["label"].tolist()) == ([0, 1], [1, 0])
    assert (batch["text"], batch["x"].dtype) == (["tr", "tra"], np.float64)


def test_kaggles_layouts(tmp_path):
    names = "train/1.png train/2.png test/1.png"
    tree(tmp_path / "a", names, trainLabels_csv="id,breed\n1,pug\n2,boxer\n")
    sample = open_dataset(tmp_path / "a", split="train", decode=False)[0]
    assert sample == {"image": b"train/1.png", "id": 1, "breed": "pug"}
    options = {"label_column": "breed", "split": "train"}
    assert labelled(tmp_path / "a", **options) == (
        ["boxer", "pug"],
        {"train/1.png": 1, "train/2.png": 0},
    )
    assert labelled(tmp_path / "a", **options | {"split": "test"}) == (
        ["boxer", "pug"],
        {"test/1.png": None},
    )

    tables = {"train_csv": "id,label\n1.png,5\n", "test_csv": "id\n2.png\n"}
    with pytest.raises(DataError, match=r"splits train \(1 file\), test"):
        open_dataset(tree(tmp_path / "b", TWO, **tables))
    assert labelled(tmp_path / "b", split="train")[1] == {"images/1.png": 5}
    assert labelled(tmp_path / "b", split="test")[1] == {"images/2.png": None}

    zipped(tmp_path / "c/train.zip", "train/1.png train/2.png")
    zipped(tmp_path / "c/train.csv.zip", {"train.csv": "id,label\ntrain/2.png,3\ntrain/1.png,4\n"})
    assert labelled(tmp_path / "c")[1] == {"train/1.png": 4, "train/2.png": 3}


def test_one_table_may_span_the_splits_and_leave_the_labels_to_folders(tmp_path):
    names = "train/cat/1.png train/dog/1.png test/dog/1.png"
    table = "file_name,x\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names.split()))
    [sample] = open_dataset(tree(tmp_path, names, metadata_csv=table), split="test", decode=False)
    assert (sample["x"], sample["label"]) == (2, 1)


@pytest.mark.parametrize(
    ("tables", "cause", "options", "labels"),
    [
        (
            {"labels_csv": "f,label\n2.png,4\n"},
            "no row in .*'images/1.png'.*labels='labels.csv'",
            {"labels": "labels.csv"},
            [4],
        ),
        (
            {"labels_csv": "f,label\n1.png,3\n2.png,4\n3.png,5\n"},
            "has '3.png', which .* lacks",
            {"skip": ["3.png", "1.png"]},
            [4],
        ),
        (
            {"labels_csv": "f,label\n2.png,3\n1.png,4\n2.png,5\n"},
            "several rows for 'images/2.png'",
            {"labels": "labels.csv"},
            [4, 3, 5],
        ),
        (
            {"a_csv": "f,label\n1.png,3\n2.png,4\n", "b_csv": "f,label\n1.png,5\n2.png,6\n"},
            "both .* name",
            {"labels": "b.csv"},
            [5, 6],
        ),
        (
            {"labels_csv": "a,b,label\n1.png,2.png,3\n2.png,1.png,4\n"},
            "'a', 'b' may name.*file_column=",
            {"file_column": "b"},
            [4, 3],
        ),
        (
            {"labels_csv": "f,label\nx1,3\nx2,4\n"},
            "no column names its files",
            {"skip": "*.csv"},
            [0, 0],
        ),
        (
            {"labels_csv": "f,label\n1.png,\n2.png,a\n"},
            "gives '1.png' no label",
            {"skip": "1.png"},
            [0],
        ),
        (
            {"metadata_jsonl": '{"file_name": "1.png"'},
            "can't take labels from a table",
            {"skip": "*.jsonl"},
            [0, 0],
        ),
    ],
)
def test_a_table_that_fits_badly_is_refused_until_an_option_decides(
    tmp_path, tables, cause, options, labels
):
    with pytest.raises(DataError, match=cause):
        open_dataset(tree(tmp_path, TWO, **tables))
    assert open_dataset(tmp_path, **options).column("label").tolist() == labels


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    tree(tmp_path, "a/1.png b/1.png", labels_csv="f,label\n1.png,3\n")
    with pytest.raises(DataError, match=r"'1\.png', which fits several files"):
        open_dataset(tmp_path)


def test_labels_takes_a_table_from_elsewhere_or_one_that_is_open(tmp_path):
    tree(tmp_path, TWO, bare_csv="1.png,dog\n2.png,cat\n", named_csv="f,label\n2.png,1\n")
    assert labelled(tmp_path / "images", labels=tmp_path / "named.csv")[1] == {"images/2.png": 1}
    with pytest.raises(DataError, match="has no header"):
        open_dataset(tmp_path, labels="bare.csv")
    table = aloader.Csv(tmp_path / "bare.csv", header=["f", "label"])
    assert labelled(tmp_path, labels=table, classes=["dog", "cat"])[1] == {
        "images/1.png": 0,
        "images/2.png": 1,
    }
    assert labelled(tmp_path, labels=table[1:]) == (["cat"], {"images/2.png": 0})
    with pytest.raises(DataError, match="the label 'cat', which classes lacks"):
        open_dataset(tmp_path, labels=table, classes=["dog"])
    with pytest.raises(DataError, match="whole numbers from 0 to 0"):
        open_dataset(tmp_path, labels="named.csv", classes=["dog"])
    with pytest.raises(ValueError, match=r"label_column has 'lable'.*Did you mean 'label'"):
        open_dataset(tmp_path, labels=table, label_column="lable")


def test_a_changed_table_is_another_version_and_other_rows_are_other_data(tmp_path):
    def opened(table):
        return open_dataset(tree(tmp_path, "", labels_csv=table), decode=False, labels="labels.csv")

    tree(tmp_path, f"{TWO} images/3.png")
    first = opened("f,label\n1.png,0\n2.png,1\n")
    version = first.version()
    assert opened("f,label\n1.png,1\n2.png,1\n").version() != version
    with Loader(first, 1, workers=0) as loader:
        state = loader.state_dict() | {"offset": 1}
    with (
        Loader(opened("f,label\n1.png,0\n3.png,1\n"), 1, workers=0) as other,
        pytest.raises(StateError),
    ):
        other.load_state_dict(state)


def test_a_state_from_before_tables_were_read_resumes(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "states/image-folder-1.json").read_text())
    for n in range(12):
        (folder := tmp_path / ("ant", "bee", "bee/2019")[n % 3]).mkdir(exist_ok=True)
        Image.new("L", (1, 1), n).save(folder / f"{n}.png")
    tree(
        tmp_path,
        "",
        labels_csv="file,weight\n" + "".join(f"{n}.png,{n}\n" for n in range(11, -1, -1)),
    )
    with Loader(open_dataset(tmp_path), 2, shuffle=True, workers=0) as loader:
        loader.load_state_dict(stored["state"])
        found = [np.c_[b["image"][:, 0, 0, 0], b["label"], b["weight"]] for b in loader]
    assert np.concatenate(found).tolist() == [[n, label, n] for n, label in stored["after"]]


def test_texts_in_class_folders_are_a_sample_each(tmp_path):
    tree(tmp_path, "reviews/train/bad/1.txt reviews/train/bad/notes.txt reviews/README.txt")
    tree(tmp_path, "reviews/train/good/1.txt reviews/test/good/1.txt")
    (tmp_path / "reviews/test/good/1.txt").write_bytes("\ufeffPlzeň\r\nis\rfine\n".encode())
    texts = pickle.loads(pickle.dumps(open_dataset(tmp_path, split="test")))
    assert (texts.classes, [*texts]) == (
        ["bad", "good"],
        [{"text": "Plzeň\nis\nfine\n", "label": 1}],
    )
    assert open_dataset(tmp_path, split="train").column("label").tolist() == [0, 0, 1]
    assert len(open_dataset(tmp_path, split="test", format="text")) == 3
    assert_resumes(lambda: Loader(TextFolder(tmp_path, split="all"), 3, shuffle=True, workers=0))


def test_a_text_in_another_encoding_or_over_the_limit_is_a_bad_sample(tmp_path):
    tree(tmp_path, "a/1.txt b/1.txt")
    (tmp_path / "a/1.txt").write_bytes("\nPlzeň".encode("cp1250"))
    with pytest.raises(DataError, match=r"1\.txt', line 2: .*encoding="):
        open_dataset(tmp_path)[0]
    assert open_dataset(tmp_path, encoding="cp1250")[0]["text"] == "\nPlzeň"
    with open(tmp_path / "b/1.txt", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(DataError, match="format='text' for a sample on each line"):
        open_dataset(tmp_path)
    with pytest.raises(DataError, match="over the limit of 1,073,741,824"):
        open_dataset(tmp_path, format="documents")[1]


@pytest.mark.parametrize("options", [{}, {"labels": False}])
def test_a_batch_of_texts_equals_its_samples_and_a_bad_one_can_be_skipped(tmp_path, options):
    tree(tmp_path, "a/1.txt a/2.txt b/1.txt b/2.txt b/3.txt")
    (tmp_path / "a/1.txt").write_text("long " * 5000)
    (tmp_path / "b/3.txt").write_bytes(b"\xff")
    texts = TextFolder(tmp_path, **options)
    with Loader(texts, 3, sampler=[3, 0, 2, 4, 1], workers=0, on_error="skip") as loader:
        found = [*map(described, loader)]
    assert found == [described(aloader.collate([texts[n] for n in ns])) for ns in ([3, 0, 2], [1])]


def test_texts_beside_a_table_take_its_columns(tmp_path):
    tree(tmp_path, "1.txt 2.txt", metadata_csv="file_name,stars\n2.txt,5\n1.txt,3\n")
    assert open_dataset(tmp_path)[1] == {"text": "2.txt", "file_name": "2.txt", "stars": 5}
