"""As much of ``benchmarks.gpu`` as runs without a GPU."""

import json
import os
import subprocess
import sys

from tests.scripts import ROOT


def benchmark(*arguments, name="gpu"):
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, encoding="utf-8")


def test_without_cuda_it_says_so_in_one_line():
    run = benchmark()
    assert (run.returncode, run.stdout) == (1, "")
    [line] = run.stderr.splitlines()
    assert "needs a CUDA device" in line


def test_a_rehearsal_runs_every_contender_and_judges_none(tmp_path):
    saved = tmp_path / "gpu.json"
    brief = ["--workers=1", "--batch-size=2", "--repeats=1", "--seconds=0.05"]
    run = benchmark("--rehearse", *brief, "--json", saved)
    assert run.returncode == 0, run.stderr
    record = json.loads(saved.read_text())
    assert [len(figures) for figures in record["runs"].values()] == [1] * 4
    assert [check["met"] for check in record["checks"]] == [None] * 3


def test_without_cuda_the_benchmark_of_photographs_says_so_too():
    run = benchmark(name="gpu_photos")
    assert (run.returncode, run.stdout) == (1, "")
    assert "needs a CUDA device" in run.stderr
