"""The guide's recipe for timm, as it is written."""

import ast
import functools
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import aloader
from tests.integrations.launch import expect, program, run_program
from tests.integrations.support import of_all_ranks, rank, seed_all


def write_pictures(count):
    for number in range(0 if rank() else count):
        (folder := Path("pets", ("cat", "dog")[number % 2])).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (48, 64, 3), "u1")
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    of_all_ranks(None)


def with_workers(count):
    """Each spends seconds on importing timm."""
    return mock.patch("aloader.Loader", functools.partial(aloader.Loader, workers=count))


def alone_the_guides_program_runs():
    write_pictures(8)
    with with_workers(0):
        names = run_program("timm")
    expect((names["images"].shape, names["targets"].shape), ((4, 3, 224, 224), (4, 2)))
    expect(torch.allclose(names["targets"].sum(1), torch.ones(4)), True)


def ranks_resume_with_the_same_mixtures():
    def rest(seed):
        seed_all(seed)
        return [(*batch, loader.state_dict()) for _ in range(loader.epoch, 2) for batch in loader]

    write_pictures(16)
    setup = ast.parse(program("timm").replace('"cuda"', '"cpu"'))
    del setup.body[-1]  # The loop.
    with with_workers(1):
        exec(compile(setup, "guide", "exec"), names := {"__name__": "__main__"})
    with names["loader"] as loader:
        expect(len(unbroken := rest(0)), 4)
        for done in 1, 2:
            loader.load_state_dict(unbroken[done - 1][2])
            pairs = zip(rest(done), unbroken[done:], strict=True)
            expect({a[0].equal(b[0]) and a[1].equal(b[1]) for a, b in pairs}, {True}, done)
    shares = {value for own in of_all_ranks(unbroken) for b in own for value in b[1][:, 0].tolist()}
    expect(len(shares) > 8, True, "each rank and step mixes by a draw of its own")
