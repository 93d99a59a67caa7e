import os
import re
import subprocess
import sys

import torch

from tests.scripts import ROOT


def train(scratch, *arguments):
    env = {**os.environ, "PYTHONWARNINGS": "error", "TMPDIR": str(scratch)}
    command = [sys.executable, ROOT / "examples" / "train_torch.py", *arguments]
    return subprocess.run(command, cwd=scratch, env=env, capture_output=True, encoding="utf-8")


def test_it_learns_the_digits_on_the_best_device_and_ends_quietly(tmp_path):
    run = train(tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    assert f"training on {device}: 1438 images, 359 held out" in run.stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", run.stdout)[1]) >= 95
    assert not list(tmp_path.rglob("*.png"))


def test_an_absent_device_gets_a_one_line_error(tmp_path):
    run = train(tmp_path, "--device", "cuda:99")
    assert run.returncode == 1
    assert re.fullmatch("error: device='cuda:99' is not available: .*\n", run.stderr)
