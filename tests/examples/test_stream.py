import json
import os
import subprocess
import sys
from collections import defaultdict
from itertools import chain

import pytest

from tests.scripts import ROOT


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """The batches that the example printed, by the word before them."""
    scratch = tmp_path_factory.mktemp("stream")
    env = {**os.environ, "PYTHONWARNINGS": "error", "TMPDIR": str(scratch)}
    command = [sys.executable, ROOT / "examples" / "stream.py"]
    run = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
    assert list(scratch.iterdir()) == []
    batches = defaultdict(list)
    for line in run.stdout.splitlines():
        word, batch = line.split(": ")
        batches[word].append(json.loads(batch))
    return batches


def test_every_live_reading_arrives_transformed_and_in_order(printed):
    assert list(chain(*printed["live"])) == list(range(0, 180, 10))
    assert all(1 <= len(batch) <= 4 for batch in printed["live"])


def test_the_resumed_loader_gives_exactly_the_rest_of_the_shuffled_shards(printed):
    assert (len(printed["shards"]), len(printed["resumed"])) == (3, 5)
    samples = list(chain(*printed["shards"], *printed["resumed"]))
    assert sorted(samples) == list(range(48))
    assert any(batch != sorted(batch) for batch in printed["resumed"])
