"""From a source to its files, and what a local file does when it changes."""

import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, strategies as st

from aloader import DataError
from aloader.storage.names import expand_braces
from tests.storage.support import file_at, files_of, noise, whole

TREE = """
a/1.tar a/10.tar a/2.TAR.gz a/deep/3.tar a/notes.md a/.4.tar a/.cache/5.tar
a/index-tar-0.aloader b/1.tar b[1]/6.tar __MACOSX/a/1.tar top.tar
"""


def make(root, names):
    for name in names:
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def found(source, root, options=None):
    names = [file.name.removeprefix(str(root))[1:] for file in files_of(source, options)]
    return [name.replace(os.sep, "/") for name in names]


@pytest.mark.parametrize("store", ["disk", "bucket"])
def test_a_tree_gives_the_same_files_on_disk_and_in_a_bucket(tmp_path, bucket, store):
    make(tmp_path, TREE.split())
    bucket.upload(tmp_path, "data/")
    for marker in "data/", "data/a/", "data/empty/", "data-2/7.tar":
        bucket.put(marker, b"")
    root, options = (tmp_path, None) if store == "disk" else (f"{bucket.url}/data", bucket.options)
    a = "a/1.tar a/10.tar a/2.TAR.gz a/deep/3.tar"
    cases = {
        "": f"{a} b/1.tar b[1]/6.tar top.tar",
        "a": a,
        "a/": a,
        "a/notes.md": "a/notes.md",
        "a/.4.tar": "a/.4.tar",
        "a/*": f"{a} a/notes.md",
        "a/*.tar": "a/1.tar a/10.tar",
        "a/.*.tar": "a/.4.tar",
        "a/?.tar": "a/1.tar",
        "[ab]/1.tar": "a/1.tar b/1.tar",
        "b[1]": "b[1]/6.tar",
        "b[1]/*.tar": "b[1]/6.tar",
        "**/[13].tar": "a/1.tar a/deep/3.tar b/1.tar",
        "**/deep": "a/deep/3.tar",
        "*/": f"{a} b/1.tar b[1]/6.tar",
        "a/*/": "a/deep/3.tar",
        "a/**/": a,
        "a/*/**": "a/deep/3.tar",
        "{b,a}/1.tar": "b/1.tar a/1.tar",
        "{b,a/deep}/*.tar": "b/1.tar a/deep/3.tar",
    }
    assert {case: " ".join(found(f"{root}/{case}", root, options)) for case in cases} == cases
    listed = [f"{root}/top.tar", f"{root}/b", f"{root}/top.tar"]
    assert found(listed, root, options) == ["top.tar", "b/1.tar", "top.tar"]
    for missing in "c", "c.tar", "a/{1..2}.tar":
        with pytest.raises(FileNotFoundError, match=r"(c|c\.tar|2\.tar)'"):
            files_of(f"{root}/{missing}", options)
    with pytest.raises(DataError, match=r"no files match .*\*\.csv'"):
        files_of(f"{root}/a/*.csv", options)


def test_every_spelling_of_a_local_path(tmp_path, monkeypatch):
    make(tmp_path, ["d/a b.tar"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    path = tmp_path / "d" / "a b.tar"
    for source in path, "d/a b.tar", "~/d", path.as_uri(), (path,), tmp_path.glob("*/*"), ".":
        assert file_at(source).name == str(path)


@pytest.mark.posix
def test_dots_go_up_as_the_system_does_and_leave_one_name(tmp_path, monkeypatch):
    make(tmp_path, ["d/a.tar", "d/inner/..b.tar"])
    (tmp_path / "link").symlink_to(tmp_path / "d/inner")
    monkeypatch.chdir(tmp_path / "d/inner")
    for source in "../a.tar", "../inner/../*.tar", "..", tmp_path / "link/../a.tar":
        assert file_at(source).name == str(tmp_path / "d/a.tar")
    assert file_at("..b.tar").name == str(tmp_path / "d/inner/..b.tar")


def test_urls_keep_their_order_and_can_be_mixed_with_paths(tmp_path, web):
    make(tmp_path, [f"{number:03}.tar" for number in range(100)])
    files = files_of([web.url + "/{099..001}.tar\n", tmp_path / "000.tar"])
    assert [whole(file) for file in files] == [b"%03d.tar" % n for n in reversed(range(100))]
    with pytest.raises(FileNotFoundError, match=r"/100\.tar"):
        files_of(web.url + "/{090..200}.tar")
    for source in web.url, f"{web.url}/d/", f"{web.url}/*.tar":
        with pytest.raises(DataError, match="a web server has no folders or globs"):
            files_of(source)


def test_a_file_that_exists_is_not_a_pattern(tmp_path):
    make(tmp_path, ["{1,2}.tar", "[1].tar", "1.tar", "2.tar"])
    assert found([tmp_path / "{1,2}.tar", tmp_path / "[1].tar"], tmp_path) == [
        "{1,2}.tar",
        "[1].tar",
    ]


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ([], ValueError, "source is an empty list"),
        ({"a.tar"}, TypeError, "not a set"),
        (None, TypeError, "source must be a path or a URL, not NoneType"),
        (b"a.tar", TypeError, "not bytes"),
        ({"train": "a.tar"}, TypeError, "not dict"),
        ([["a.tar"]], TypeError, "not list"),
        ("", FileNotFoundError, "''"),
        ("file://data/a.tar", ValueError, "absolute path"),
        ("{0..9999999999}.tar", ValueError, "the limit is 1,000,000"),
        ("{0..1000}{0..1000}.tar", ValueError, "the limit is 1,000,000"),
    ],
)
def test_a_bad_source_is_explained(source, error, words):
    with pytest.raises(error, match=words):
        files_of(source)


def test_a_folder_with_nothing_to_read_says_what_it_has(tmp_path):
    make(tmp_path, ["a.zip", "b"])
    with pytest.raises(DataError, match=r"no files to read .* only: \.zip, no extension"):
        files_of(tmp_path)


@pytest.mark.posix
def test_links_are_followed_once_and_a_broken_one_or_a_pipe_is_an_error(tmp_path):
    make(tmp_path, ["data/a.tar", "elsewhere/b.tar"])
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "data")
    assert found(tmp_path / "data", tmp_path) == ["data/a.tar", "data/more/b.tar"]
    (tmp_path / "data/c.tar").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"c\.tar"):
        files_of(tmp_path / "data")
    os.mkfifo(tmp_path / "pipe.tar")
    with pytest.raises(DataError, match="a pipe or a device"):
        files_of(tmp_path / "pipe.tar")


_words = st.text("ab-_.1", max_size=3)
_numbers = st.builds(lambda n, width: str(n).zfill(width), st.integers(0, 12), st.integers(0, 4))
_braces = st.one_of(
    st.builds("{{{}..{}}}".format, _numbers, _numbers),
    st.lists(_words, min_size=2, max_size=3).map(lambda words: "{" + ",".join(words) + "}"),
    st.sampled_from(["{a}", "{1}", "{1.2}", "{a,{b,c}}", "{0..6..3}", "{a..c}"]),
)


@pytest.mark.linux
@given(st.lists(_braces | _words, max_size=4).map(lambda parts: "x" + "".join(parts)))
def test_braces_expand_as_in_bash(text):
    bash = subprocess.run([shutil.which("bash"), "-c", f"echo {text}"], capture_output=True)
    assert expand_braces(text) == bash.stdout.decode().split()


@pytest.mark.parametrize(
    "form",
    ["C:\\data\\%s.tar", "\\\\host\\c$%s\\", "a}/%s/{b", "{a/%s", "https://[::1]/%s?a='b,c'"],
)
def test_the_text_around_braces_is_kept(form):
    assert expand_braces(form % "{8..9}") == [form % 8, form % 9]


_folders = st.lists(st.sampled_from(["a", "b", "ab", ".a"]), max_size=3)
_paths = st.builds(
    lambda up, name: "/".join([*up, name]), _folders, st.sampled_from(["a.tar", "b.md"])
)
_wilds = st.sampled_from(["*", "**", "?", "a*", "[!a]*", "[ab]", "a", "*.tar", "?.*", "*b*"])


@given(
    st.sets(_paths, min_size=2, max_size=12),
    st.lists(_wilds, min_size=1, max_size=3),
    st.booleans(),
)
@example({"a.tar", "a/a.tar"}, ["*", "**"], False)
@example({"a.tar", "a/a.tar"}, ["*"], True)
def test_globs_match_what_the_standard_library_does(names, wilds, slash):
    """A folder that matches stands for its files of the wanted type."""
    with tempfile.TemporaryDirectory() as root:
        make(root, names)
        pattern, expected = f"{root}/" + "/".join(wilds) + "/" * slash, set()
        for match in glob.glob(pattern, recursive=True):
            if os.path.isdir(match):
                expected.update(glob.glob(os.path.join(match, "**", "*.tar"), recursive=True))
            elif os.path.isfile(match):
                expected.add(match)
        try:
            actual = [Path(file.name) for file in files_of(pattern)]
        except (DataError, FileNotFoundError):
            actual = []
        assert actual == sorted(set(map(Path, expected)))


@pytest.mark.posix
@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("change", ["replace", "rewrite", "cut", "remove"])
def test_a_local_file_that_changed_is_an_error(tmp_path, change, read_before):
    data = noise(path := tmp_path / "a.tar", 100)
    file = file_at(path)
    assert not read_before or file.read(3, 4) == data[3:7]
    {
        "replace": lambda: noise(path, 100, seed=1),
        "rewrite": lambda: path.write_bytes(bytes(100)),
        "cut": lambda: os.truncate(path, 50),
        "remove": path.unlink,
    }[change]()
    for read in lambda: file.read(3, 4), lambda: whole(file), file.local_path:
        with pytest.raises(DataError, match=r"a\.tar'(: No such file| has changed since)"):
            read()


def test_a_local_file_that_changes_during_a_scan_is_an_error(tmp_path):
    noise(path := tmp_path / "a.tar", 1 << 18)
    with file_at(path).open() as stream:
        stream.read(10)
        path.write_bytes(b"short")
        with pytest.raises(DataError, match="has changed"):
            stream.read()
