"""The manual's code runs, its links lead somewhere, and its API page is complete."""

import inspect
import json
import os
import re
import shlex
import sys
import tarfile

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from PIL import Image

import aloader
from tests.executors.ray.isolation import run_isolated
from tests.scripts import ROOT, in_own_group

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def each(find):
    return [
        pytest.param(found, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, found in enumerate(find(page))
    ]


def programs(page):
    """tests/integrations runs those for frameworks, in processes that have imported them."""
    return [] if page.name == "frameworks.md" else blocks(page, "python")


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
    return folder


def run(command, folder):
    variables = {"PYTHONPATH": str(ROOT), "RANK": "0", "WORLD_SIZE": "1"}
    environment = os.environ | variables | {"XDG_CACHE_HOME": str(folder.parent / "cache")}
    with in_own_group([sys.executable, *command], environment, folder) as process:
        out, err = process.communicate(timeout=170)
    assert (process.returncode, err) == (0, ""), out + err


@pytest.mark.parametrize("source", each(programs))
def test_a_block_of_python_runs(source, files):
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
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", [*aloader.__all__, "DataLoader"])
def test_the_api_page_has_each_public_name_with_its_arguments(name):
    found = re.search(rf"`{name}(\(.*?\))?`", (ROOT / "docs/api.md").read_text())
    assert found
    if found[1] not in (None, "(...)"):
        listed = re.findall(r"(?:^\(|, )\**(\w+)", found[1])
        public = getattr(aloader, name)
        if public is aloader.Dataset:  # Its __new__ takes the arguments of any subclass.
            public = public([]).__init__
        assert listed == list(inspect.signature(public).parameters)
