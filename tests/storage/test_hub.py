"""``hf://`` sources, against a Hub on loopback."""

import sys
import traceback

import huggingface_hub
import pytest
from huggingface_hub import constants

import aloader
from aloader import DataError, Loader, open_dataset
from aloader.storage.remote import CHUNK
from tests.datasets.folders.trees import content, labelled, origins, zipped
from tests.storage.hub_server import HubServer
from tests.storage.support import QUICK, file_at

URL = "hf://datasets/owner/name"
TRAIN, TEST = "data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"


@pytest.fixture
def hub(web, tmp_path, monkeypatch):
    """The library reads its variables once, and each worker reads them again."""
    with HubServer(web) as server:
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        variables |= {"HF_TOKEN_PATH": tmp_path / "token", "HF_HUB_DISABLE_TELEMETRY": 1}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_STORED_TOKENS_PATH": str(tmp_path / "home/stored_tokens"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        server.push(files(f"{TRAIN} {TEST} README.md .gitattributes assets/overview.png"))
        yield server
        huggingface_hub.close_session()


def files(names):
    return {name: content(name) for name in names.split()}


def test_a_dataset_a_folder_a_glob_and_a_file(hub):
    with pytest.raises(DataError, match="has the splits train"):
        open_dataset(URL)
    assert origins(URL, split="train") == origins(f"{URL}/data/", split="train") == TRAIN
    assert origins(f"{URL}/data", split="test") == origins(f"{URL}/*/test-*") == TEST
    assert origins(f"{URL}/{TEST}") == TEST


def test_the_card_says_which_files_a_split_has(hub):
    card = b"---\nconfigs:\n- data_files: {train: a.jsonl, test: b.jsonl}\n---\n"
    hub.push(files("a.jsonl b.jsonl") | {"README.md": card})
    assert origins(URL, subset="default", split="test") == "b.jsonl"


def test_images_with_a_table_and_in_an_archive(hub, tmp_path):
    table = {"loose/metadata.csv": b"file_name,label\na #1%.png,7\n"}
    archive = zipped(tmp_path / "a.zip", "cat/1.png dog/1.png").read_bytes()
    hub.push({"loose/a #1%.png": b"a", "pets.zip": archive} | table)
    assert labelled(f"{URL}/loose")[1] == {"a": 7}
    assert labelled(f"{URL}/pets.zip")[1] == {"cat/1.png": 0, "dog/1.png": 1}


def test_revisions(hub):
    old = hub.revisions["main"]
    for revision in ("v1.0", "refs/convert/parquet", "a/b", "main"):
        hub.push({"x/0.jsonl": content(f"{revision}.jsonl")}, revision)
    for revision in ("v1.0", "refs/convert/parquet", "a%2Fb"):
        assert origins(f"{URL}@{revision}/x") == f"{revision.replace('%2F', '/')}.jsonl"
    assert origins(f"{URL}@{old}", split="test") == TEST
    with pytest.raises(FileNotFoundError, match="no such revision"):
        open_dataset(f"{URL}@v2")


def test_a_push_changes_nothing_that_is_open_and_spares_what_is_cached(hub, web):
    hub.push({"a.bin": (data := bytes(CHUNK) + b"old"), "b.bin": b"b"})
    a, b = file_at(f"{URL}/a.bin"), file_at(f"{URL}/b.bin")
    assert b.read(0, 1) == b"b"
    hub.push({"a.bin": data[:-3] + b"new", "b.bin": b"b"})
    web.fail("cut")
    assert (a.read(CHUNK, 3), file_at(f"{URL}/a.bin").read(CHUNK, 3)) == (b"old", b"new")
    assert web.bytes_sent < 20
    web.reset()
    assert (file_at(f"{URL}/b.bin").read(0, 1), web.requests) == (b"b", [])


@pytest.mark.parametrize("given_by", ["option", "variable", "login"])
def test_the_token_goes_to_the_hub_alone(hub, web, tmp_path, monkeypatch, given_by):
    hub.token, options = "hf_" + "dummy", {}
    hub.push(files("a/1.txt b/1.txt"))
    with pytest.raises(PermissionError, match=r"401.*HF_TOKEN"):
        open_dataset(URL)
    if given_by == "option":
        options["storage_options"] = {"token": hub.token}
    elif given_by == "variable":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    else:
        (tmp_path / "token").write_text(hub.token)
    with Loader(open_dataset(URL, **options), 2, workers=int(given_by == "login")) as loader:
        assert [batch["text"] for batch in loader] == [["a/1.txt", "b/1.txt"]]
    assert web.gets and not any(hub.token in request.headers for request in web.requests)


async def test_read_bytes(hub):
    assert await aloader.read_bytes(f"{URL}/README.md") == b"README.md"


def test_faults_are_tried_again_and_mistakes_are_named(hub, monkeypatch):
    hub.fail(503, 429)
    assert origins(URL, split="test", storage_options=QUICK) == TEST
    with pytest.raises(PermissionError, match="Check the name"):
        open_dataset("hf://datasets/owner/other")
    for missing in ("gone", "data/gone.jsonl"):
        with pytest.raises(FileNotFoundError, match=missing):
            open_dataset(f"{URL}/{missing}")
    for wrong in ("hf://owner/name", "hf://datasets/name", f"{URL}?token=x"):
        with pytest.raises(ValueError, match="expected hf://datasets/owner/name"):
            open_dataset(wrong)
    with pytest.raises(DataError, match="takes no option 'region'"):
        open_dataset(URL, storage_options={"region": "here"})
    with pytest.raises(DataError, match="a character that HTTP forbids") as caught:
        open_dataset(URL, storage_options={"token": "dummy\nvalue"})
    assert "dummy" not in "".join(traceback.format_exception(caught.value, limit=0))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="HF_HUB_OFFLINE is set"):
        open_dataset(URL)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModuleNotFoundError, match="pip install huggingface_hub"):
        open_dataset(URL)
