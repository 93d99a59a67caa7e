"""For install-check: use the aloader that this Python has installed, `bare` or `with-extras`."""

import asyncio
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import aloader

README = Path(__file__).parent.parent / "README.md"


def is_installed_here(path: object) -> bool:
    return Path(str(path)).is_relative_to(sys.prefix)


def output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


async def load_an_epoch() -> None:
    data = np.arange(100 * 5000).reshape(100, 5000)

    def checked(row: np.ndarray) -> np.ndarray:
        assert is_installed_here(sys.modules["aloader"].__file__)  # The worker's
        return row

    async with aloader.Loader(data, 16, shuffle=True, transform=checked, workers=2) as loader:
        rows = np.concatenate([batch async for batch in loader])
    assert (np.sort(rows, axis=0) == data).all() and (rows != data).any()


def run_the_command() -> None:
    found = output(Path(sys.prefix, "bin/aloader"), "inspect", "web.jsonl")
    assert re.search(r"^Samples +20$", found, re.M), found


def run_the_readme() -> None:
    from PIL import Image

    for number, name in enumerate(["cat", "dog", "dog"]):
        (folder := Path("photos", name)).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((320, 240), 50).convert("RGB").save(folder / f"{number}.jpg")
    photos, text = re.findall(r"^```python\n(.*?)^```", README.read_text("utf-8"), re.S | re.M)
    found = output(sys.executable, "-c", photos.replace('"cuda"', '"cpu"'))
    assert found.startswith("torch.Size([3, 3, 224, 224]) tensor("), found
    found = output(sys.executable, "-c", text)
    assert found.splitlines() == ["(8, 2048) (8, 2048)", "(2, 2048) (2, 2048)"], found


def load_lightnings_callbacks() -> None:
    for package in "lightning.pytorch", "pytorch_lightning":
        [point] = importlib.metadata.entry_points(
            group=f"{package}.callbacks_factory", name="aloader"
        )
        assert is_installed_here(point.dist.locate_file(""))
        assert isinstance(point.load()(), importlib.import_module(package).Callback)


assert is_installed_here(aloader.__file__)
assert Path(aloader.__file__).with_name("py.typed").exists()
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    os.environ["ALOADER_CACHE"] = str(Path(scratch, "cache"))
    Path("web.jsonl").write_text(f"{json.dumps({'text': 'word ' * 200})}\n" * 20)
    if sys.argv[1] == "bare":
        assert not importlib.util.find_spec("torch")
        asyncio.run(load_an_epoch())
        run_the_command()
    else:
        run_the_readme()
        load_lightnings_callbacks()
