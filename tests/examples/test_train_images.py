import os
import re
import subprocess
import sys

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.scripts import ROOT

SCRIPT = ROOT / "examples" / "train_images.py"
SMALL = ["--size", "32", "--batch-size", "12", "--epochs", "5", "--device", "cpu"]
STOPPED_AT_ITS_FIRST_SAVE = f"""
import os, runpy
replace = os.replace
os.replace = lambda old, new: (replace(old, new), str(new).endswith(".pt") and os._exit(9))
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


def run(folder, *arguments):
    env = {**os.environ, "PYTHONWARNINGS": "error", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments, "photos", *SMALL]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")


def test_it_learns_photographs_and_a_resumed_run_ends_with_the_same_weights(tmp_path):
    random = np.random.default_rng(0)
    for name in "china", "flower":
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        pixels = load_sample_image(f"{name}.jpg")
        for number, (top, left) in enumerate(random.integers(150, size=(20, 2))):
            Image.fromarray(pixels[top:, left:][::4, ::4]).save(folder / f"{number}.jpg")
    whole = run(tmp_path, SCRIPT, "--checkpoint=a.pt")
    assert (whole.returncode, whole.stderr) == (0, "")
    assert "2 classes, 36 images, 4 held out" in whole.stdout
    assert float(re.search(r"epoch 5: held-out accuracy ([\d.]+)%", whole.stdout)[1]) >= 75

    stopped = run(tmp_path, "-c", STOPPED_AT_ITS_FIRST_SAVE, "--checkpoint=b.pt", "--save-every=2")
    assert stopped.returncode == 9
    assert "resuming at step 2 of 15" in run(tmp_path, SCRIPT, "--checkpoint=b.pt").stdout
    torch.testing.assert_close(*(torch.load(tmp_path / name)["model"] for name in ("a.pt", "b.pt")))
