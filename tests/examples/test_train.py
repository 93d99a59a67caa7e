import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

TRAIN = Path(__file__).parents[2] / "examples" / "train.py"


def train(cwd, *arguments, **variables):
    env = {**os.environ, "PYTHONWARNINGS": "error", **variables}
    command = [sys.executable, TRAIN, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")


def accuracy(run):
    assert run.returncode == 0, run.stderr
    assert "Traceback" not in run.stderr
    return float(re.search(r"held-out accuracy: ([\d.]+)%", run.stdout)[1])


@pytest.fixture
def photographs(tmp_path):
    """Crops of scikit-learn's two photographs, in many sizes and both JPEG and PNG."""
    rng = np.random.default_rng(0)
    for name in ("china", "flower"):
        pixels = load_sample_image(f"{name}.jpg")
        folder = tmp_path / "my photos" / name
        folder.mkdir(parents=True)
        for number in range(15):
            top, bottom, left, right = rng.integers(1, 130, 4)
            crop = Image.fromarray(pixels[top:-bottom, left:-right]).reduce(1 + number % 3)
            crop.save(folder / f"{number}.{'JPG' if number % 5 else 'png'}")
    return tmp_path / "my photos"


def test_it_learns_the_digits_without_torch_and_cleans_up(tmp_path):
    # This stand-in shadows torch, and leaves a mark even in a worker or inside a `try`.
    mark = tmp_path / "torch was imported"
    (tmp_path / "torch.py").write_text(f"open({str(mark)!r}, 'w').close()\nraise ImportError")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    run = train(scratch, PYTHONPATH=str(tmp_path), TMPDIR=str(scratch))
    assert accuracy(run) >= 95
    assert "10 classes, 1438 training images, 359 held out" in run.stdout
    assert "900/900" in run.stderr
    assert not mark.exists()
    assert list(scratch.iterdir()) == []


def test_it_learns_a_folder_of_mixed_size_photographs(photographs):
    run = train(photographs.parent, photographs.name)
    assert accuracy(run) == 100
    assert "2 classes, 24 training images, 6 held out" in run.stdout


@pytest.mark.parametrize(
    ("folder", "cause"), [("absent", "absent"), ("china", "two or more sub-folders")]
)
def test_an_unusable_folder_gets_a_one_line_error(photographs, folder, cause):
    run = train(photographs, folder)
    assert run.returncode == 1
    assert re.fullmatch(f"error: .*{cause}.*\n", run.stderr)


def test_a_damaged_photograph_is_named(photographs):
    (photographs / "flower" / "3.JPG").write_bytes(b"not a photograph")
    run = train(photographs, ".")
    assert run.returncode == 1
    assert re.search(r"error: can't decode '.*flower.3\.JPG'", run.stderr)
