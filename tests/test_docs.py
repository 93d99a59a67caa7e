"""The manual's code runs, its links lead somewhere, and its API is described in full."""

import json
import os
import re
import shlex
import sys
import tarfile

import griffe
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from PIL import Image

import aloader
import aloader.devices
import aloader.testing
from tests.datasets.formats.megatron import write_megatron
from tests.executors.ray.isolation import run_isolated
from tests.media.sounds import sound
from tests.scripts import ROOT, in_own_group

README, FRONT = ROOT / "README.md", ROOT / "docs/index.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
API = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.M)
MADE_BY_ALOADER = ("Stats", "PreparedLoader")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def each(find):
    return [
        pytest.param(found, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, found in enumerate(find(page))
    ]


def programs(page):
    """A page's blocks go on from one another, but each of the README's stands alone."""
    if page.name == "frameworks.md":  # tests/integrations runs those.
        return []
    found = blocks(page, "python")
    return found if page == README or not found else ["\n".join(found)]


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith("aloader ")]


@pytest.fixture
def files(tmp_path):
    """A folder with the data that the manual speaks of."""
    pyarrow.enable_signal_handlers(False)  # They would keep a pipe open.
    folder, random = tmp_path / "work", np.random.default_rng(0)
    for root in "photos", "pets":
        for number in range(8):
            path = folder / root / ("cat", "dog")[number % 2] / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8)).save(path)
    for name in "animals/train/cat", "animals/train/dog", "animals/val/dog", "dogs/images":
        (folder / name).mkdir(parents=True)
        for number in 1, 2:
            (folder / name / f"{number}.jpg").write_bytes(path.read_bytes())
    (folder / "dogs/labels.csv").write_text("id,breed\n1,pug\n2,boxer\n")
    (label := tmp_path / "label").write_text("3")
    (folder / "shards").mkdir()
    for shard in range(2):
        with tarfile.open(folder / f"shards/train-{shard:03}.tar", "w") as tar:
            for key in "abcd":
                tar.add(path, f"v1.{shard}/{key}.jpg")
                tar.add(label, f"v1.{shard}/{key}.cls")
    for name in "web", "books":
        rows = (json.dumps({"text": f"{name} {number}"}) for number in range(100))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    (folder / "reviews.csv").write_text("text,stars\nArrived late,2\nFine,4\n")
    (folder / "sales.csv").write_text("postcode;total\n01067;12,5\n10115;NA\n")
    reviews = pyarrow.csv.read_csv(folder / "reviews.csv")
    pyarrow.parquet.write_table(reviews, folder / "reviews.parquet")
    np.savez(folder / "digits.npz", x_train=np.zeros((9, 8, 8)), y_train=np.arange(9))
    np.arange(5000, dtype="uint16").tofile(folder / "train.bin")
    write_megatron(folder / "corpus", [[1, 2, 3], [4, 5]])
    (folder / "speech/clips").mkdir(parents=True)
    (folder / "speech/clips/0.flac").write_bytes(sound())
    (folder / "speech/metadata.csv").write_text("file_name,text\nclips/0.flac,Good morning\n")
    return folder


def run(command, folder):
    variables = {"PYTHONPATH": str(ROOT), "RANK": "0", "WORLD_SIZE": "1"}
    environment = os.environ | variables | {"XDG_CACHE_HOME": str(folder.parent / "cache")}
    with in_own_group([sys.executable, *command], environment, folder) as process:
        out, err = process.communicate(timeout=170)
    assert (process.returncode, err) == (0, ""), out + err


@pytest.mark.parametrize("source", each(programs))
def test_a_program_runs(source, files):
    assert "://" not in source, "point it at a server of the tests' own"
    source = source.replace('"cuda"', '"cpu"')
    if "import ray" not in source:
        return run(["-c", source], files)
    start = "import os, tests.executors.ray.isolation as alone; "
    start += f"os.chdir({str(files)!r}); alone.start_ray()"
    source, replaced = re.subn(r"ray\.init\(\)", start, source)
    assert replaced == 1
    status, out, err = run_isolated([sys.executable, "-c", source], 170)
    assert status == 0, out + err


@pytest.mark.parametrize("line", each(commands))
def test_a_command_runs(line, files):
    assert "://" not in line, "point it at a server of the tests' own"
    run(["-m", *shlex.split(line, comments=True)], files)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)\s]+)\)", text)):
        if "://" not in path:
            target = page.parent / path if path else page
            assert target.exists(), path
            if anchor.startswith("aloader."):  # The site's build checks the members.
                assert any(f"{anchor}.".startswith(f"{name}.") for name in API), anchor
            elif anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_front_page_lists_every_page():
    others = [page.name for page in PAGES if page not in (README, FRONT)]
    assert [name for name in others if f"]({name})" not in FRONT.read_text()] == []


def test_the_api_page_has_every_public_name():
    modules = aloader, aloader.devices, aloader.testing
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert {*public, "aloader.DataLoader"} - set(API) == set()


def test_every_public_docstring_describes_its_arguments():
    package = griffe.load("aloader", search_paths=[ROOT], allow_inspection=False)
    wrong = {}
    for name in API:
        public = package[name.removeprefix("aloader.")]
        if public.is_class and "__init__" not in public.members:
            taken = set()
        else:
            taken = {parameter.name for parameter in public.parameters} - {"self"}
        assert public.docstring, name
        described = {
            entry.name.lstrip("*")
            for section in public.docstring.parse("google", warnings=False)
            for entry in (section.value if section.kind.value == "parameters" else ())
        }
        if described != taken and not name.endswith(MADE_BY_ALOADER):
            wrong[name] = described ^ taken
    assert wrong == {}
