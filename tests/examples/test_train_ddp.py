import asyncio
import contextlib
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from aloader import load_state
from tests import resources
from tests.storage.servers import reserved_port
from tests.support import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"
LENGTH, STEPS = 4001, 63


@contextlib.contextmanager
def torchrun(ranks, checkpoint):
    """The run and its output. The pipe is small, so the run can't get far ahead of the reader."""
    launcher = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
    ]
    script = [EXAMPLE, checkpoint, "--epochs=2", "--show-samples"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TMPDIR": checkpoint.parent}
    with (
        reserved_port() as port,
        subprocess.Popen(
            [*launcher, f"--master-port={port}", *script],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            bufsize=0,
        ) as process,
    ):
        try:
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
            yield process
        finally:
            if process.poll() is None:
                kill(process)


def kill(process):
    """SIGKILL torchrun and its ranks. The loaders' workers must then end by themselves."""
    launcher = psutil.Process(process.pid)
    ranks, family = launcher.children(), launcher.children(recursive=True)
    for each in launcher, *ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    eventually(lambda: all(resources.is_gone(each.pid) for each in family))


def parse(line):
    _, epoch, _, step, _, _, *samples = line.split()
    return int(epoch), int(step), [int(sample) for sample in samples]


def run_to_the_end(ranks, checkpoint):
    with torchrun(ranks, checkpoint) as process:
        steps = [parse(line) for line in process.communicate()[0].splitlines()]
    assert process.returncode == 0
    return steps, asyncio.run(load_state(checkpoint))


@pytest.mark.timeout(600)
def test_two_ranks_killed_in_mid_epoch_resume_on_one_as_if_unbroken(tmp_path):
    unbroken, expected = run_to_the_end(2, tmp_path / "unbroken.json")
    assert len(unbroken) == 2 * STEPS
    for epoch in unbroken[:STEPS], unbroken[STEPS:]:
        assert sorted(sample for *_, step in epoch for sample in step) == list(range(LENGTH))

    checkpoint = tmp_path / "killed.json"
    with torchrun(2, checkpoint) as process:
        before = [parse(process.stdout.readline()) for _ in range(18)]
        kill(process)
        before += map(parse, process.stdout.read().splitlines())
    done = asyncio.run(load_state(checkpoint))["step"]
    assert 15 <= done < STEPS

    after, found = run_to_the_end(1, checkpoint)
    assert before[:done] + after == unbroken
    assert found["loader"] == expected["loader"]
    torch.testing.assert_close(found["model"], expected["model"], rtol=1e-4, atol=1e-5)
