"""Runs a module's scenarios in one launch, since importing a framework costs more than they do.

The launch imports the module and forks. Functions named ``alone_*`` run in one process, and those
named ``ranks_*`` in two that meet on loopback. ``expect`` notes a difference without raising, so
that the ranks stay in step.
"""

import ast
import datetime
import importlib
import json
import multiprocessing
import os
import re
import sys
import tomllib
import traceback
from pathlib import Path

from tests.scripts import ROOT, in_own_group

_differences = []


def expect(found, expected, what=""):
    if found != expected:
        _differences.append(f"{what}:\n   found {found}\nexpected {expected}"[:700])


def program(heading):
    """The one that opens that section of the guide."""
    page = (ROOT / "docs/frameworks.md").read_text()
    return re.search(rf"^## {heading}\n\n```python\n(.*?)^```", page, re.S | re.M)[1]


def run_program(heading):
    names = {"__name__": "__main__"}
    exec(program(heading).replace('"cuda"', '"cpu"'), names)
    return names


def scenarios(module):
    tree = ast.parse(Path(__file__).with_name(f"{module}.py").read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    return [name for name in names if name.startswith(("alone_", "ranks_"))]


def launched(module, folder, names):
    """For each scenario, what went wrong in any of its processes."""
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    variables |= {"HF_HOME": str(folder / "hf"), "XDG_CACHE_HOME": str(folder / "cache")}
    variables |= {"PYTHONPATH": os.pathsep.join([str(ROOT), str(_entry_points(folder))])}
    command = [sys.executable, "-c", f"import {__name__} as it; it.main()", module, *names]
    with in_own_group(command, os.environ | variables, folder) as process:
        _, err = process.communicate()
    outcomes = {}
    for name in names:
        reports = [json.loads(path.read_text()) for path in (folder / name).glob("report*.json")]
        outcomes[name] = [text for report in reports for text in report]
        if len(reports) != (2 if name.startswith("ranks_") else 1):
            outcomes[name].append(f"It didn't finish:\n{err[-1000:]}")
    return outcomes


def _entry_points(folder):
    """pyproject.toml's, which an editable install has only as they were when it was made."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := folder / "site/aloader-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: aloader\nVersion: 0\n")
    lines = [f"[{group}]\naloader = {points['aloader']}\n" for group, points in groups.items()]
    (info / "entry_points.txt").write_text("".join(lines))
    return info.parent


def main():
    module, names = importlib.import_module(f"{__package__}.{sys.argv[1]}"), sys.argv[2:]
    forked = multiprocessing.get_context("fork").Process
    processes = [forked(target=_run, args=(module, names, rank)) for rank in (None, 0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def _run(module, names, rank):
    import torch.distributed

    multiprocessing.set_start_method(None, force=True)
    folder = Path.cwd()
    if rank is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        meeting = {"init_method": (folder / "meeting").as_uri(), "rank": rank, "world_size": 2}
        torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(0, 120), **meeting)
    for name in names:
        if name.startswith("ranks_") == (rank is not None):
            (folder / name).mkdir(exist_ok=True)
            os.chdir(folder / name)
            raised = False
            try:
                getattr(module, name)()
            except Exception:
                _differences.append(traceback.format_exc(-6))
                raised = True
            (folder / name / f"report{rank}.json").write_text(json.dumps(_differences))
            _differences.clear()
            if raised and rank is not None:
                return  # The other rank is somewhere else by now.
    if rank is not None:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
