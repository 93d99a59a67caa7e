"""The command line, run as a user runs it: in a process of its own, on real files."""

import ctypes
import io
import json
import os
import signal
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import aloader
from aloader.cli.arguments import parse
from aloader.cli.bench_command import _notes
from aloader.cli.fields import FieldSummary
from aloader.cli.output import UsageError
from aloader.cli.source import _as_object
from aloader.cli.trials import Settings, Trial, search, timed
from tests.datasets.formats.tars import write_shard, write_tar
from tests.scripts import ROOT, in_own_group
from tests.storage.servers import Bucket, WebServer, moto_server
from tests.support import eventually

COMMAND = [sys.executable, "-m", "aloader"]
QUICK = ["--seconds", "0.05", "--batch-size", "4"]
COLOURS = {"blue": (0, 0, 255), "red": (255, 0, 0)}
MODULE = """
    import asyncio, os, pathlib, time
    import numpy as np
    import aloader

    print("noise")

    class Rows:
        def __init__(self, length=10, width=3):
            self.length, self.width = length, width
        def __len__(self):
            return self.length
        def __getitem__(self, index):
            return np.full(self.width, index, np.float32), index

    class Awaited(Rows):
        async def __getitem__(self, index):
            await asyncio.sleep(0)
            return Rows.__getitem__(self, index)

    class Stuck(Rows):
        def __getitem__(self, index):
            pathlib.Path("stuck").touch()
            time.sleep(600)

    class Broken(Rows):
        def __getitem__(self, index):
            raise KeyError("gone")

    def generated():
        yield from map(Rows().__getitem__, range(10))

    async def streamed():
        for index in range(10):
            yield Rows()[index]

    async def opened():
        return Rows()

    def native():
        os.write(1, b"native noise")
        return Rows()

    def failing():
        raise RuntimeError("two\\nlines")

    def leaving():
        raise SystemExit(0)

    rows, once, empty, number = Rows(), generated(), [], 7
    shards = aloader.Shards([0, 1], lambda shard: generated())
    short = aloader.Shards([0, 1], lambda shard: [Rows()[shard]] * 4)
    loader = aloader.Loader(rows)
"""


class Shell:
    def __init__(self, folder, cache):
        self.folder = folder
        self.env = {**os.environ, "PYTHONPATH": str(ROOT), "ALOADER_CACHE": str(cache)}

    def run(self, *arguments, command=COMMAND, **options):
        with in_own_group([*command, *arguments], self.env, self.folder, **options) as process:
            out, err = process.communicate(timeout=120)
        return process.returncode, out, err.replace("noise\n", "")

    def text(self, *arguments):
        status, out, err = self.run(*arguments)
        assert status == 0, err
        return out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments, status=1, **options):
        found, out, err = self.run(*arguments, **options)
        assert (found, out) == (status, ""), err
        assert err.startswith("aloader: error: ") and err.count("\n") == 1, err
        return err


@pytest.fixture
def shell(tmp_path, tmp_path_factory):
    (tmp_path / "mine.py").write_text(textwrap.dedent(MODULE))
    return Shell(tmp_path, tmp_path_factory.mktemp("cache"))


@pytest.fixture
def photos(tmp_path):
    for name, colour in COLOURS.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(2):
            image = Image.new("RGB", (20 + 10 * number, 20), colour)
            image.save(tmp_path / "photos" / name / f"{number}.png")
    return tmp_path / "photos"


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def fields_of(report):
    return {field.pop("name"): field for field in report["fields"]}


def colours_in(path):
    with Image.open(path) as sheet:
        pixels = np.asarray(sheet.convert("RGB"))
    return {name: np.argwhere((pixels == rgb).all(-1)) for name, rgb in COLOURS.items()}


def test_help_and_version(shell):
    assert all(name in shell.text("--help") for name in ("inspect", "index", "bench"))
    assert shell.text("--version").startswith("aloader 0.")
    for command in ("inspect", "index", "bench"):
        assert all(word in parse([command, "-h"]) for word in ("module:object", "--json", "-o"))


def test_the_manual_has_every_flag():
    manual = (ROOT / "docs/command-line.md").read_text("utf-8")
    words = " ".join(parse([command, "-h"]) for command in ("inspect", "index", "bench")).split()
    assert not [word for word in words if word.startswith("--") and f"`{word}" not in manual]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--size 224 --format tar", {"size": 224, "format": "tar"}),
        ("--size 48x64", {"size": (48, 64)}),
        ("-o decode=false -o progress=True", {"decode": False, "progress": True}),
        ("-o window=None -o length=8 -o dtype=u2", {"window": None, "length": 8, "dtype": "u2"}),
        ("-o columns=a -o missing=NA,0", {"columns": ["a"], "missing": ["NA", "0"]}),
        ("-o columns=['a,b'] -o decimal=,", {"columns": ["a,b"], "decimal": ","}),
        (r"-o delimiter=\t -o cache_dir=2024", {"delimiter": "\t", "cache_dir": "2024"}),
        ("-o storage_options.key=12=3", {"storage_options": {"key": "12=3"}}),
        ("-o dtypes.a.b=str -o dtypes.c=int", {"dtypes": {"a.b": "str", "c": "int"}}),
    ],
)
def test_options(flags, options):
    arguments = parse(["inspect", "a", *flags.split(), "b"])
    assert (arguments.sources, arguments.options) == (["a", "b"], options)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "choose a command"),
        ("show a", "invalid choice"),
        ("inspect", "SOURCE"),
        ("inspect a --js", "unrecognized"),
        ("inspect a --size 0", "480x640"),
        ("inspect a --size 8 -o size=9", "twice"),
        ("inspect a -o dtypes=str -o dtypes.a=int", "twice"),
        ("inspect a -o decode", "NAME=VALUE"),
        ("bench a --workers 1,-1", "0,2,4"),
        ("bench a --batch-size 0", "from 1"),
        ("bench a --seconds nan", "above 0"),
    ],
)
def test_wrong_flags(line, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse(line.split())


def test_paths_and_urls_are_not_objects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in (r"C:\data", "C:/data", "s3://a/b.py:c", "http://host:80", "a/b:c", "a:b-*.tar"):
        assert _as_object(text) is None
    assert (_as_object("C:data") is None) == (sys.platform == "win32")
    assert all(map(_as_object, ("pkg.mod:a.b", "dir/file.py:make", r"C:\dir\file.py:make")))


def test_inspect_shows_varying_shapes_and_draws_a_grid(shell, photos):
    text = shell.text("inspect", "photos")
    assert "(20, 20..30, 3), varies" in text and "2: blue (2), red (2)" in text
    report = shell.json("inspect", "photos", "--size", "8x6", "--grid", "sheet.png")
    size = sum(path.stat().st_size for path in photos.glob("*/*"))
    assert [report[key] for key in ("format", "files", "bytes", "samples")] == [
        "images",
        4,
        size,
        4,
    ]
    image = fields_of(report)["image"]
    assert image["types"] == ["uint8 array"]
    assert image["min_shape"] == image["max_shape"] == [8, 6, 3]
    places = colours_in(shell.folder / "sheet.png")
    assert len(places["blue"]) == len(places["red"]) == 2 * 144 * 108
    assert places["blue"][:, 0].max() < places["red"][:, 0].min()


def test_a_grid_shows_normalised_random_crops_in_their_own_colours(shell, photos):
    decode = "decode=Image(8, crop=random, flip=True, mean=(0.1, 0.5, 0.9), std=(0.1, 0.2, 0.4))"
    image = fields_of(shell.json("inspect", "photos", "--grid", "a.png", "-o", decode))["image"]
    assert (image["types"], image["max_shape"]) == (["float32 array"], [3, 8, 8])
    places = colours_in(shell.folder / "a.png")
    assert len(places["blue"]) == len(places["red"]) == 2 * 144 * 144


def test_decoders_are_written_as_in_python_and_never_run():
    def decode(*texts):
        return parse(["inspect", "a", *(f"--option={text}" for text in texts)]).options["decode"]

    expected = {"jpg": aloader.Image(8, crop=None), "seg.png": aloader.Mask()}
    assert decode("decode={'jpg': aloader.Image(8, crop=None), 'seg.png': Mask()}") == expected
    assert decode("decode.jpg=Image(8, crop=None)", "decode.seg.png=Mask()") == expected
    for text, cause in ("Image(print(1))", "none of Image, Mask and"), ("Image(0)", "positive int"):
        with pytest.raises(UsageError, match=cause):
            decode(f"decode={text}")


def test_a_grid_decodes_bytes_and_shows_captions(shell):
    Image.new("RGB", (9, 9), "red").save(png := io.BytesIO(), "PNG")
    write_tar(shell.folder / "a.tar", [("1.png", png.getvalue()), ("1.json", b"{}")])
    table = pa.Table.from_pylist([{"image": {"bytes": png.getvalue()}, "caption": r"$\x$ coin"}])
    pq.write_table(table, shell.folder / "a.parquet")
    shell.text("inspect", "a.tar", "-o", "decode=false", "--grid", "a.png")
    assert len(colours_in(shell.folder / "a.png")["red"]) == 144 * 144
    shell.text("inspect", "a.parquet", "--grid", "a.svg")
    assert r"$\x$ coin" in (shell.folder / "a.svg").read_text()


def test_inspect_joins_sources_and_reaches_the_last_sample(shell):
    write_lines(shell.folder / "a.jsonl", [{"ids": [], "meta": {"n": 1}}] * 99)
    write_lines(shell.folder / "b.jsonl", [{"ids": [1, 2], "meta": {"n": None, "\x1b": "é"}}])
    report = shell.json("inspect", "a.jsonl", "b.jsonl")
    fields = fields_of(report)
    assert (report["files"], report["samples"], report["examined"]) == (2, 100, 64)
    assert fields["ids"] == {
        **{"types": ["list of int"], "min_shape": [0], "max_shape": [2]},
        **{"present": 64, "example": "[1, 2]"},
    }
    assert fields["meta.n"]["types"] == ["int", "None"]
    shell.env["PYTHONIOENCODING"] = "ascii"
    assert r"meta.\x1b  str (in 1 of 64)" in shell.text("inspect", "a.jsonl", "b.jsonl")


def test_inspect_shows_arrays_and_tokens(shell):
    records = np.zeros(3, [("a", "i4"), ("b", "f4")])
    np.savez(shell.folder / "a.npz", x=np.ones((3, 2), "f2"), y=[4, 5, 6], s=[*"abc"], r=records)
    fields = fields_of(shell.json("inspect", "a.npz"))
    assert {name: (*field["types"], field["example"]) for name, field in fields.items()} == {
        "x": ("float16 array", "[1, 1]"),
        "y": ("int64", "4"),
        "s": ("str", "'a'"),
        "r": ("structured", "(0, 0.0)"),
    }
    np.arange(10, dtype="u2").tofile(shell.folder / "a.bin")
    report = shell.json("inspect", "a.bin", "-o", "length=3", "-o", "dtype=uint16")
    assert (report["format"], report["samples"]) == ("tokens", 3)
    assert fields_of(report)["sample"]["example"] == "[0, 1, 2]"


def test_an_example_of_mixed_objects():
    (field := FieldSummary("x")).add(np.array([0.5, None, "a"], object))
    assert field.example == "[0.5, None, 'a']"


def test_options_reach_the_format(shell):
    (shell.folder / "a.dat").write_text("code;price\n12;1,5\n")
    options = ["--format", "csv", "-o", "dtypes.code=str", "-o", "decimal=,"]
    fields = fields_of(shell.json("inspect", "a.dat", *options))
    assert [field["example"] for field in fields.values()] == ["'12'", "1.5"]


@pytest.mark.parametrize(
    ("name", "samples", "examined"),
    [
        *[(name, 10, 10) for name in ("rows", "loader.dataset", "Awaited", "opened", "native")],
        *[(name, None, 10) for name in ("generated", "streamed", "once")],
        ("shards", None, 20),
    ],
)
def test_inspect_takes_any_kind_of_object(shell, name, samples, examined):
    report = shell.json("inspect", f"mine:{name}")
    assert (report["samples"], report["examined"]) == (samples, examined)
    assert fields_of(report)["[0]"]["max_shape"] == [3]


def test_a_function_in_a_file_gets_the_options(shell):
    (shell.folder / "code").mkdir()
    (shell.folder / "mine.py").rename(shell.folder / "code/mine.py")
    assert shell.json("inspect", "code/mine.py:Rows", "-o", "length=7")["samples"] == 7


@pytest.mark.parametrize(
    ("line", "status", "complaint"),
    [
        ("inspect missing.tar", 1, "missing.tar'"),
        ("inspect bad.jsonl", 1, "bad.jsonl', line 1"),
        ("inspect bad.jsonl --size 8", 1, "has no option 'size'"),
        ("inspect yours:rows", 1, "no module 'yours'"),
        ("inspect mine:nothing", 1, "no attribute 'nothing'"),
        ("inspect mine:number", 1, "isn't a dataset"),
        ("inspect mine:loader", 1, "Name its dataset"),
        ("inspect mine:empty", 1, "no samples"),
        ("inspect mine:failing", 1, "RuntimeError: two lines ("),
        ("inspect mine:leaving", 1, "SystemExit"),
        ("inspect mine:rows -o length=3", 2, "isn't a function"),
        ("inspect mine:rows bad.jsonl", 2, "only SOURCE"),
        ("inspect mine:rows --grid a.png", 1, "no images"),
        ("inspect mine:rows --grid no/a.png", 1, "no folder"),
        ("index mine:rows", 1, "no index"),
        ("bench mine:once", 1, "only once"),
        ("bench mine:empty --workers 0", 1, "no samples"),
        ("bench mine:Broken --workers 1", 1, "KeyError: 'gone'. Raised in worker 0"),
        ("bench", 2, "aloader bench --help"),
    ],
)
def test_errors_are_one_line(shell, line, status, complaint):
    (shell.folder / "bad.jsonl").write_text("{\n")
    assert complaint in shell.error(*line.split(), status=status)


def test_a_warning_is_one_line_and_dev_mode_gives_a_traceback(shell, photos):
    (photos / "green").mkdir()
    status, _, err = shell.run("inspect", "photos")
    assert status == 0 and err.startswith("aloader: warning: ") and err.count("\n") == 1
    shell.env["PYTHONDEVMODE"] = "1"
    assert "in failing" in shell.run("inspect", "mine:failing")[2]


@pytest.mark.parametrize(
    ("module", "package", "flags"),
    [("PIL", "pillow", []), ("matplotlib", "matplotlib", ["--grid", "a.png"])],
)
def test_a_missing_extra_is_named(shell, photos, module, package, flags):
    script = f"""if True:
        import sys, aloader.cli
        class Hide:
            def find_spec(name, *rest):
                if name == {module!r}:
                    raise ModuleNotFoundError(name=name)
        sys.meta_path.insert(0, Hide)
        sys.exit(aloader.cli.main())"""
    err = shell.error("inspect", "photos", *flags, command=[sys.executable, "-c", script])
    assert f"pip install {package}" in err


@pytest.mark.posix
@pytest.mark.parametrize("line", ["inspect mine:Stuck", "bench mine:Stuck --workers 1"])
def test_ctrl_c(shell, line):
    def listen():  # A shell's background jobs ignore it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*COMMAND, *line.split()]
    with in_own_group(command, shell.env, shell.folder, preexec_fn=listen) as process:
        eventually((shell.folder / "stuck").exists, timeout=60)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)  # The workers hold the pipe too.
    assert (process.returncode, err.replace("noise\n", "")) == (130, "aloader: interrupted\n")


@pytest.mark.posix
def test_a_closed_pipe(shell):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as out:
        options = {"env": shell.env, "stdout": out, "stderr": subprocess.PIPE, "text": True}
        done = subprocess.run([*COMMAND, "--help"], **options)
    assert done.returncode == 141
    assert done.stderr == "aloader: error: can't write the output: Broken pipe\n"


def test_credentials_are_never_printed(shell):
    with WebServer(shell.folder) as web:
        web.login, web.query = "me:hush-1", "token=hush-2"
        url = f"{web.url.replace('//', '//me:hush-1@')}/a.jsonl?token=hush-2"
        write_lines(shell.folder / "a.jsonl", [{"url": url}])
        for status, arguments in [
            (0, ["inspect", url]),
            (0, ["inspect", url, "--json"]),
            (1, ["inspect", url.replace("a.jsonl", "b.jsonl")]),
            (1, ["inspect", url.removeprefix("http://").partition("?")[0]]),
            (1, ["index", url]),
            (2, [url.replace("hush-1", "hush/1")]),
            (2, ["index", "a", "--opton=storage_options.secret_access_key=hush-3"]),
        ]:
            found, out, err = shell.run(*arguments)
            assert found == status and "hush" not in out + err, (out, err)


def test_index_spares_another_machine_the_scan(shell, tmp_path_factory):
    paths = [write_shard(shell.folder / f"shards/{n}.tar", range(5), 300_000) for n in range(2)]
    report = shell.json("index", "shards")
    [saved] = (shell.folder / "shards").glob("*.aloader")
    assert report == {
        **{"format": "tar", "files": 2, "bytes": sum(path.stat().st_size for path in paths)},
        **{"samples": 10, "written": [str(saved)]},
    }
    elsewhere = aloader.TarShards(paths, cache_dir=tmp_path_factory.mktemp("other"))
    assert len(elsewhere._index.borrowed) == 2


def test_index_writes_to_a_bucket(shell):
    with moto_server() as endpoint:
        bucket = Bucket(endpoint, uuid.uuid4().hex)
        bucket.put("data/a.jsonl", b'{"a": 1}\n')
        options = [f"-ostorage_options.{name}={value}" for name, value in bucket.options.items()]
        text = shell.text("index", f"{bucket.url}/data/", *options)
        listed = bucket.client.list_objects_v2(Bucket=bucket.name)["Contents"]
        bucket.close()
    assert text.splitlines()[1] == f"Wrote {bucket.url}/{listed[0]['Key']}"


def test_index_refuses_a_web_server_before_reading(shell):
    with WebServer(shell.folder) as web:
        assert "read-only" in shell.error("index", f"{web.url}/a.tar")
        assert not web.requests


@pytest.mark.linux
def test_index_refuses_a_read_only_folder(shell):
    def as_a_user():
        # Root can write anywhere, unless PR_CAPBSET_DROP takes away CAP_DAC_OVERRIDE.
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)

    folder = write_shard(shell.folder / "shards/a.tar", range(3)).parent
    folder.chmod(0o555)
    err = shell.error("index", "shards", preexec_fn=as_a_user)
    folder.chmod(0o755)
    assert f"'{folder}': it is read-only" in err


def test_index_explains_a_failed_write(shell):
    write_shard(shell.folder / "a.tar", range(3))
    [saved] = map(Path, shell.json("index", "a.tar")["written"])
    saved.unlink()
    saved.mkdir()
    err = shell.error("index", "a.tar")
    assert "can't store the index" in err and saved.name in err


def test_bench_gives_a_line_that_runs(shell, photos):
    assert "--size 224" in shell.error("bench", "photos", "--workers", "1")
    lines = shell.text("bench", "photos", "--pad", "--workers", "0,1", *QUICK).splitlines()
    assert sum("<- use" in line for line in lines) == 1
    assert any(line.startswith("Bottleneck: ") for line in lines)
    assert any("epochs" in line for line in lines)
    names = {"aloader": aloader, "dataset": aloader.ImageFolder(photos)}
    exec(lines[-1], names)
    with names["loader"] as loader:
        assert [batch["image"].shape for batch in loader] == [(4, 20, 30, 3)]


@pytest.mark.parametrize("name", ["Awaited", "generated", "streamed", "short"])
def test_bench_repeats_any_kind_of_dataset(shell, name):
    """Each has under four batches, which is the least that a trial takes on any machine."""
    report = shell.json("bench", f"mine:{name}", "--workers", "1", *QUICK)
    assert report["best"] in report["runs"]
    assert all(run["samples_per_second"] > 0 for run in report["runs"])
    assert report["best"]["epochs"] > 1
    assert ("shuffle" in report["python"]) == (name in ("Awaited", "short"))


def test_the_rate_leaves_out_start_up_and_counts_short_batches(monkeypatch):
    class Ticking:
        now = 0.0

        def perf_counter(self):
            return self.now

        def __len__(self):
            return 5

        def __getitem__(self, index):
            self.now += 0.01 if self.now else 1000
            return index

    monkeypatch.setattr("aloader.cli.trials.time", dataset := Ticking())
    trial = timed(dataset, {"batch_size": 4}, Settings(0, 1), 1.0)
    assert trial.rate == pytest.approx(100) and trial.passes > 20


@pytest.mark.parametrize(
    ("rate", "advice", "best", "trials"),
    [
        (lambda s: min(s.workers, 2) + s.workers / 100, "raise workers", Settings(2, 1), 4),
        (lambda s: 1.05 if s.workers == 0 else 1, "raise workers", Settings(1, 1), 4),
        (lambda s: 2 if s.workers == 0 else 1, "raise workers", Settings(0, 1), 4),
        (lambda s: min(s.concurrency, 16), "raise concurrency", Settings(1, 16), 7),
        (lambda s: s.concurrency, "raise concurrency", Settings(1, 64), 7),
    ],
)
def test_the_search_takes_the_cheapest_of_the_fastest(rate, advice, best, trials):
    stats = type("Stats", (), {"advice": advice})
    tried, chosen = search(lambda each: Trial(each, rate(each), 1, stats), [0, 1, 2, 4], 1)
    assert (chosen.settings, len(tried)) == (best, trials)


@pytest.mark.parametrize("gain", [1, 2])
def test_bench_says_when_its_runs_go_against_the_advice(gain):
    stats = type("Stats", (), {"advice": "It is computing: raise workers."})
    trials, best = search(lambda each: Trial(each, gain**each.workers, 1, stats), [1, 2], 1)
    notes = [note.partition(".")[0] for note in _notes(range(9), trials, best, 1, 64)]
    assert notes == (["But 2 workers gained too little here"] if gain == 1 else [])


def test_bench_tries_concurrency_where_workers_wait(shell):
    """The advice goes by shares of the time, so the waits are long enough to outweigh a stall."""
    (shell.folder / "slow.py").write_text(
        "import time, mine\n"
        "class Slow(mine.Rows):\n"
        "    def __getitem__(self, index):\n"
        "        return time.sleep(0.25) or index\n"
    )
    report = shell.json("bench", "slow:Slow", "-o", "length=9999", "--workers", "0", *QUICK)
    assert "raise concurrency" in report["runs"][0]["advice"]
    assert [run["concurrency"] for run in report["runs"][:2]] == [1, 4]
