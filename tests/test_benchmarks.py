"""Brief runs of the file and statistics benchmarks, so that they keep up with the package."""

import json
import subprocess
import sys

import numpy as np
import pytest

import aloader
from benchmarks import dali, file_data, racing
from tests.scripts import ROOT

pytestmark = pytest.mark.linux


def checks_of(name, folder, *arguments):
    saved = folder / "figures.json"
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments, "--json", saved]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    return json.loads(saved.read_text())["checks"]


@pytest.mark.parametrize(
    ("parts", "count"),
    [(["tar", "remote"], 2), (["parquet", "tokens", "documents"], 6), (["index"], 14)],
)
def test_a_quick_run_of_files_judges_nothing(tmp_path, parts, count):
    checks = checks_of("files", tmp_path, "--quick", "--parts", *parts)
    assert [check["met"] for check in checks] == [None] * count


def test_statistics_can_be_switched_off_and_on(tmp_path):
    assert len(checks_of("stats_cost", tmp_path, "--repeats=1", "--seconds=0.05")) == 2


def test_dalis_reference_is_the_picture_that_an_image_folder_makes(tmp_path):
    file_data.write_image_folder(tmp_path, file_data.photographs(2), 3)
    images = aloader.ImageFolder(tmp_path, dali.SIDE)
    for number, path in enumerate(dali._paths(tmp_path)):
        assert np.abs(images[number]["image"] - dali._reference(path)).max() < 1.5
    assert number == 2


def test_a_rate_leaves_out_the_start_and_the_warm_up(monkeypatch):
    class Clock:
        perf_counter = iter([50, 50.25, 51, 52, 53, 54]).__next__

    monkeypatch.setattr(racing, "time", Clock)
    assert racing.rate_of([1, 1, 1, 8, 8, 1], int, seconds=2, epoch=1000) == 8
