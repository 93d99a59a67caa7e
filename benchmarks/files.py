"""Time the file datasets: beside their peers, behind a slow server, and while indexing."""

import argparse
import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import median

from benchmarks import file_data, file_readers
from benchmarks.harness import ROOT, Trial, alternate
from benchmarks.racing import Entrant, Result, print_results, race
from benchmarks.report import Check, machine, print_checks, print_table, save_json
from benchmarks.workloads import WORKERS

LATENCY = 0.030
TIMES_THE_PEER = 2
SHARE_OF_LOCAL = 0.8
GROWTH = 10
# Time in proportion to the data measures as ten times, give or take the noise.
NOISE = 1.2

ALOADER = Entrant(file_readers.with_aloader, [{"prefetch": count} for count in (None, 2, 8, 32)])
# The same batch again and again: what is left is the cost of handing batches over.
NO_READING = Entrant(file_readers.with_aloader, [{"prefetch": 32, "reading": False}])
DECODED = Entrant(file_readers.with_aloader, [{"prefetch": 32, "first_epoch": False}])
WEBDATASET = Entrant(
    file_readers.with_webdataset,
    [
        {"batching": batching, "prefetch_factor": count}
        for batching, count in itertools.product(("torch", "webdataset"), (2, 8))
    ],
)
HUGGING_FACE = Entrant(
    file_readers.with_hugging_face,
    [
        {"batching": batching, "shards_at_once": shards, "prefetch_factor": count}
        for batching in ("arrow", "datasets")
        for shards, count in ((1, 8), (1, 32), (10, 8))
    ],
)
# As it is usually written. The goal is judged against the faster of the two.
HUGGING_FACE_BY_ROW = Entrant(
    file_readers.with_hugging_face,
    [{"batching": "torch", "shards_at_once": 10, "prefetch_factor": 8}],
)
MAPPED_ARROW = Entrant(file_readers.with_mapped_arrow, [{"workers": 0}, {"workers": WORKERS}])
ARROW_FILES = Entrant(
    file_readers.with_arrow_files,
    [{"workers": 0}, *({"workers": WORKERS, "sent_as": each} for each in ("tensors", "arrays"))],
)
ZIPPED = Entrant(file_readers.with_aloader, [{"prefetch": 8, "suffix": ".zip"}])
PLAIN_FILES = Entrant(file_readers.with_plain_files, [{"workers": 0}, {"workers": WORKERS}])


@dataclass(frozen=True)
class Plan:
    scratch: Path
    repeats: int
    seconds: float
    quick: bool

    def size(self, whole: int) -> int:
        return max(whole // 32, 1) if self.quick else whole

    def entrant(self, entrant: Entrant) -> Entrant:
        return entrant._replace(candidates=entrant.candidates[:: 2 if self.quick else 1])

    @functools.cached_property
    def shards(self) -> tuple[Path, int]:
        """The folder, and its number of samples."""
        folder, files, each = self.scratch / "tar", 24, self.size(256)
        file_data.write_shards(folder, files, each, file_data.photographs(each))
        return folder, files * each


def tar(plan: Plan) -> list[Check]:
    title = "Tar shards of 500x375 JPEGs, undecoded"
    return _against({"webdataset": WEBDATASET}, title, "tar", *plan.shards, plan)


def table(format: str, title: str, plan: Plan) -> list[Check]:
    folder, files, each = plan.scratch / format, 20, plan.size(50_000)
    file_data.write_tables(folder, format, files, each, row_group=10_000)
    peers = {"Hugging Face": HUGGING_FACE}
    if format == "arrow":
        peers["Hugging Face, mapped"] = MAPPED_ARROW
    elif format in ("jsonl", "parquet"):
        peers["Hugging Face, row by row"] = HUGGING_FACE_BY_ROW
    return _against(peers, title, format, folder, files * each, plan)


def documents(plan: Plan) -> list[Check]:
    folder, samples = plan.scratch / "documents", plan.size(50_000)
    file_data.write_documents(folder, folder.with_suffix(".zip"), samples)
    entrants = {"aloader": ALOADER, "aloader, in a zip": ZIPPED, "torch": PLAIN_FILES}
    entrants = {name: plan.entrant(entrant) for name, entrant in entrants.items()}
    inputs = {"format": "documents", "folder": str(folder), "epoch": samples}
    results, title = race(entrants, inputs, plan.repeats, plan.seconds), "A text in each file"
    print_results(f"{title}: {samples:,} samples", results)
    loose, zipped, peer = (results[name].rate for name in entrants)
    return [
        Check(f"{title}, against torch", loose / peer),
        Check(f"{title}, in a zip, against unpacked", zipped / loose),
    ]


def tokens(plan: Plan) -> list[Check]:
    """Both decode the files once. aloader does it during its first epoch, which is timed apart."""
    folder, files, each = plan.scratch / "tokens", 8, plan.size(8000)
    file_data.write_token_rows(folder, files, each, row_group=plan.size(1000))
    title, peer = f"Rows of {file_data.TOKENS:,} token ids", "Hugging Face's Arrow files"
    first = ALOADER._replace(candidates=[{"prefetch": 8, "first_epoch": True}])
    entrants = {"aloader": ALOADER, "aloader, first epoch": first, peer: ARROW_FILES}
    inputs = {"format": "tokens", "folder": str(folder), "epoch": files * each}
    entrants = {name: plan.entrant(entrant) for name, entrant in entrants.items()}
    results = race(entrants, inputs, plan.repeats, plan.seconds)
    print_results(f"{title}: {_amount(folder, files * each)}", results)
    later, early = (results[name].rate / results[peer].rate for name in entrants if name != peer)
    return [
        Check(f"{title}, against {peer}", later, TIMES_THE_PEER),
        Check(f"{title}, in the first epoch, against {peer}", early),
    ]


def _against(
    peers: dict[str, Entrant], title: str, format: str, folder: Path, samples: int, plan: Plan
) -> list[Check]:
    ours = {"aloader": ALOADER}
    ours |= {"aloader, no reading": NO_READING} if format in ("jsonl", "parquet") else {}
    ours |= {"aloader, later epochs": DECODED} if format in file_readers.DECODED_ONCE else {}
    entrants = {name: plan.entrant(each) for name, each in (ours | peers).items()}
    inputs = {"format": format, "folder": str(folder), "epoch": samples}
    results = race(entrants, inputs, plan.repeats, plan.seconds)
    print_results(f"{title}: {_amount(folder, samples)}", results)
    ratios = {name: results["aloader"].rate / results[name].rate for name in peers}
    goals = {min(ratios, key=ratios.__getitem__): TIMES_THE_PEER}
    return [Check(f"{title}, against {name}", ratios[name], goals.get(name)) for name in peers]


def remote(plan: Plan) -> list[Check]:
    (local, samples), served = plan.shards, plan.scratch / "served"
    served.mkdir()
    names = sorted(os.listdir(local))
    for name in names:
        os.link(local / name, served / name)
    # With no saved index, opening would download the shards before the clock starts.
    env = {**os.environ, "ALOADER_CACHE": str(plan.scratch / "served-cache")}
    command = [sys.executable, "-m", "aloader", "index", served]
    subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.DEVNULL)
    with _server(served) as url:
        sources = {"local": str(local), "remote": f"{url}/{{{','.join(names)}}}"}
        trials = {
            name: Trial(file_readers.first_epoch, {"source": source, "samples": samples})
            for name, source in sources.items()
        }
        runs = alternate(trials, plan.repeats)
    if max(run["cached"] for run in runs["remote"]) > _bytes_in(local) / 10:
        raise RuntimeError("opening filled the cache, so the epoch didn't start cold")

    results = {name: Result({}, [run["rate"] for run in runs[name]]) for name in runs}
    opening = {name: f"{median(run['opening'] for run in runs[name]):.2f} s" for name in runs}
    title = f"Decoded tar shards, {1000 * LATENCY:.0f} ms away with an empty cache"
    print_results(f"{title}: {_amount(local, samples)}", results, Opening=opening)
    share = results["remote"].rate / results["local"].rate
    return [Check(f"{title}, against local", share, at_least=SHARE_OF_LOCAL, template="{:.0%}")]


@contextlib.contextmanager
def _server(folder: Path) -> Iterator[str]:
    """It ends when its standard input is closed."""
    command = [sys.executable, "-m", "tests.storage.servers", str(folder), str(LATENCY)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as server:
        if not (url := server.stdout.readline().strip()):
            raise RuntimeError("the server didn't start")
        yield url


def index(plan: Plan) -> list[Check]:
    """One file at each size, since scanning several at once would flatter the larger."""

    def written(format: str, samples: int) -> Path:
        folder = plan.scratch / f"index-{format}-{samples}"
        if format == "tar":
            file_data.write_shards(folder, 1, samples, [bytes(2000)])
        else:
            file_data.write_tables(folder, format, 1, samples, row_group=1000)
        return folder

    rows, checks = [], []
    tables = dict.fromkeys(["jsonl", "json", "text", "csv", "parquet", "arrow"], 30_000)
    for format, least in ({"tar": 5000} | tables).items():
        inputs = {
            "format": {"json": "jsonl"}.get(format, format),
            "rehearsal": str(written(format, 3)),
        }
        folders = {n: written(format, n) for n in (plan.size(least), GROWTH * plan.size(least))}
        trials = {
            n: Trial(file_readers.indexing, inputs | {"folder": str(f), "samples": n})
            for n, f in folders.items()
        }
        figures = []
        for samples, runs in alternate(trials, min(plan.repeats, 3)).items():
            figures.append(typical := {key: median(run[key] for run in runs) for key in runs[0]})
            memory = [f"{typical[key] / 1e6:,.1f} MB" for key in ("peak", "added")]
            amount = _amount(folders[samples], samples)
            rows.append([format, amount, f"{1000 * typical['seconds']:,.0f} ms", *memory])
        small, large = figures
        name = f"Indexing {GROWTH} times as much {format}"
        checks += [
            Check(f"{name}: time", large["seconds"] / small["seconds"], at_most=GROWTH * NOISE),
            # Less than a megabyte is within what the allocator already holds.
            Check(f"{name}: added memory", large["added"] / max(small["added"], 1e6), None, GROWTH),
        ]
    print_table(["Format", "Data", "Time to index", "Peak memory", "Added by indexing"], rows)
    return checks


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _amount(folder: Path, samples: int) -> str:
    return f"{samples:,} samples, {_bytes_in(folder) / 1e6:,.0f} MB"


PARTS = {
    "tar": tar,
    "jsonl": functools.partial(table, "jsonl", "JSON Lines"),
    "json": functools.partial(table, "json", "JSON arrays"),
    "text": functools.partial(table, "text", "Plain text"),
    "parquet": functools.partial(table, "parquet", "Parquet"),
    "arrow": functools.partial(table, "arrow", "Arrow"),
    "documents": documents,
    "tokens": tokens,
    "remote": remote,
    "index": index,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    add("--repeats", type=int, default=5, help="runs to take the median of (default: 5)")
    add("--seconds", type=float, default=1.5, help="timed length of a run (default: 1.5)")
    add("--quick", action="store_true", help="a smoke run on little data, whose figures are noise")
    add("--json", type=Path, metavar="PATH", help="save the figures")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    repeats, seconds = (1, 0.05) if arguments.quick else (arguments.repeats, arguments.seconds)

    versions = {name: metadata.version(name) for name in ("datasets", "torch", "webdataset")}
    print(machine(), ", ".join(map(" ".join, versions.items())), "", sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        plan = Plan(Path(scratch), repeats, seconds, arguments.quick)
        checks = [check for part in dict.fromkeys(arguments.parts) for check in PARTS[part](plan)]
    if arguments.quick:
        checks = [Check(check.name, check.value, template=check.template) for check in checks]
    print_checks(checks)
    if arguments.json:
        save_json(arguments.json, checks, versions=versions, repeats=repeats, seconds=seconds)


if __name__ == "__main__":
    main()
