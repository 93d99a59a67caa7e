"""Credentials go to the server, and into nothing that is shown or stored."""

import base64
import pickle
import traceback

import pytest

import aloader
from aloader import DataError
from tests.datasets.formats.tars import write_shard
from tests.storage.servers import WebServer
from tests.storage.support import QUICK, as_s3, file_at, files_of, noise, whole

SECRET = "hunter2hunter2"
BILLED = "X-Goog-User-Project"
SPELLINGS = [
    SECRET,
    base64.b64encode(f"me:{SECRET}".encode()).decode(),
    "dummy-secret",
    "dummy-key",
]


def assert_clean(*things):
    text = " ".join(map(str, things))
    assert not [spelling for spelling in SPELLINGS if spelling in text], text


def assert_fails_cleanly(error, words, function, *args):
    with pytest.raises(error, match=words) as caught:
        function(*args)
    link = caught.value
    assert_clean(traceback.format_exception(link), pickle.dumps(link))
    while link:  # Error trackers also follow the links that a traceback hides.
        assert_clean(repr(link), vars(link))
        link = link.__cause__ or link.__context__


@pytest.fixture(params=["login", "signature", "other query", "header"])
def locked_url(request, web):
    """A function from a name to its URL and options, on a server that wants credentials."""
    if request.param in ("signature", "other query"):
        web.query = f"X-Amz-Signature={SECRET}" if request.param == "signature" else f"k={SECRET}"
        return lambda name: (f"{web.url}/{name}?{web.query}", QUICK)
    web.login = f"me:{SECRET}"
    if request.param == "login":
        return lambda name: (f"{web.url.replace('//', f'//{web.login}@')}/{name}", QUICK)
    headers = {"default_headers": {"Authorization": f"Basic {SPELLINGS[1]}"}}
    return lambda name: (f"{web.url}/{name}", {**QUICK, "client_options": headers})


@pytest.mark.parametrize("lacks", ["HEAD", "Content-Length"])
def test_they_reach_the_server_but_no_error(tmp_path, web, locked_url, lacks):
    data, web.lacks = noise(tmp_path / "a.bin", 100), {lacks}
    file = file_at(*locked_url("a.bin"), cache_size=0)
    assert whole(file) == data
    assert_fails_cleanly(FileNotFoundError, "b.bin", file_at, *locked_url("b.bin"))
    for fault in [400, 403, 503, "drop"]:
        web.before = lambda _, fault=fault: fault
        assert_fails_cleanly(DataError, "a.bin", whole, file)
        assert_fails_cleanly((DataError, PermissionError), "a.bin", file_at, *locked_url("a.bin"))


def test_without_them_the_server_refuses(tmp_path, web, locked_url):
    noise(tmp_path / "a.bin", 100)
    whole(file_at(*locked_url("a.bin")))
    with pytest.raises(PermissionError):
        file_at(f"{web.url}/a.bin")


@pytest.mark.parametrize("lacks", ["", "Content-Length"])
def test_a_redirect_is_followed_without_them(tmp_path, web, locked_url, lacks):
    data = noise(tmp_path / "a.bin", 5 << 20)
    with WebServer(tmp_path) as other:
        web.moved_to, other.lacks = other.url, {lacks}
        assert whole(file_at(*locked_url("a.bin"))) == data
        assert_clean(other.requests)
    assert web.bytes_sent == 0


@pytest.mark.parametrize("header", ["X-Api-Key", "Private-Token", "Cookie"])
def test_a_redirect_keeps_a_header_only_within_its_origin(tmp_path, web, header):
    data, options = noise(tmp_path / "b" / "a.bin", 10), {"default_headers": {header: SECRET}}
    with WebServer(tmp_path) as other:
        route = {"a.bin": "/b", "b/a.bin": other.url}
        web.before = lambda request: setattr(web, "moved_to", route[request.path])
        assert whole(file_at(f"{web.url}/a.bin", {"client_options": options})) == data
    assert {(seen.path, SECRET in seen.headers) for seen in web.requests} == {
        (p, True) for p in route
    }
    assert_clean(other.requests)


@pytest.mark.parametrize("header", ["X-Api-Key", "Authorization"])
@pytest.mark.parametrize("name", ["a.bin", "*.bin"])
def test_a_bucket_takes_no_header_that_a_redirect_would_pass_on(tmp_path, web, header, name):
    noise(tmp_path / "b" / "a.bin", 10)
    options = as_s3(web.url) | {"client_options": {"default_headers": {header: SECRET}}}
    with WebServer(tmp_path) as other:
        web.moved_to = other.url
        words = "takes no default_headers.*redirect"
        assert_fails_cleanly(DataError, words, files_of, f"s3://b/{name}", options)
    assert web.requests == other.requests == []


def test_a_bucket_takes_the_header_that_says_who_pays(tmp_path, web):
    data = noise(tmp_path / "b" / "a.bin", 10)
    options = as_s3(web.url) | {"client_options": {"default_headers": {BILLED: "ours"}}}
    assert whole(file_at("s3://b/a.bin", options)) == data
    assert "x-goog-user-project: ours" in web.gets[0].headers


def assert_an_epoch_leaves_none(dataset, cache_dir):
    with aloader.Loader(dataset, 2, shuffle=True, workers=0) as loader:
        batches = iter(loader)
        next(batches)
        assert_clean(loader.state_dict(), loader, loader.stats(), dataset, vars(dataset))
        assert len(list(batches)) == 3
    for file in dataset._files:
        assert_clean(vars(file), vars(file._stored), vars(file._storage.client))
    kept = [path for path in cache_dir.rglob("*") if path.is_file()]
    assert {path.relative_to(cache_dir).parts[0] for path in kept} == {"entries", "index", "usage"}
    assert_clean(kept, *(path.read_bytes() for path in kept))


def test_states_reprs_and_the_cache_hold_none_from_a_url(tmp_path, locked_url, cache_dir):
    write_shard(tmp_path / "0.tar", range(4)), write_shard(tmp_path / "1.tar", range(4, 8))
    url, options = locked_url("{0..1}.tar")
    assert_an_epoch_leaves_none(aloader.open_dataset(url, storage_options=options), cache_dir)


def test_states_reprs_the_cache_and_a_saved_index_hold_no_keys(tmp_path, bucket, cache_dir):
    bucket.put("0.tar", write_shard(tmp_path / "0.tar", range(8)).read_bytes())
    dataset = aloader.open_dataset(bucket.url, storage_options=bucket.options)
    [saved] = dataset._save_index()
    assert_clean(whole(file_at(saved, bucket.options)))
    assert_an_epoch_leaves_none(dataset, cache_dir)


def test_an_error_from_a_worker_holds_none(tmp_path, web):
    write_shard(tmp_path / "0.tar", range(4))
    dataset = aloader.open_dataset(f"{web.url}/0.tar?token={SECRET}", cache_size=0)
    web.before = lambda _: 403
    with aloader.Loader(dataset, 4, workers=1) as loader:
        assert_fails_cleanly(DataError, r"0\.tar': the server answered 403", list, loader)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"secret": SECRET}, "'secret' is not valid"),
        ({"session_token": SECRET.encode()}, "bytes"),
        ({"virtual_hosted_style_request": SECRET}, "can't open"),
        ({"session_token": SECRET + "\n"}, "such as a line break"),
        ({"access_key_id": SECRET + "\n"}, "such as a line break"),
        ({"client_options": {"default_headers": {BILLED: SECRET + "\n"}}}, "such as a line break"),
    ],
)
def test_a_bad_option_is_explained_without_its_value(bucket, capfd, extra, words):
    assert_fails_cleanly(DataError, words, file_at, f"{bucket.url}/a.tar", bucket.options | extra)
    assert_clean(capfd.readouterr())


def test_a_bad_value_in_the_environment_is_not_repeated(web, monkeypatch):
    key = f'{{"private_key": "{SECRET}"}}'
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", key)  # It should be the path of that key.
    options = {"base_url": web.url, "skip_signature": True}  # With this, no token is looked for.
    assert_fails_cleanly(DataError, "service account file", file_at, "gs://bucket/a.tar", options)


def test_a_provider_supplies_them(bucket):
    bucket.put("a.tar", b"data")
    asked = []

    def provider():
        asked.append(True)
        return {"access_key_id": "id", "secret_access_key": SECRET, "expires_at": None}

    options = bucket.options | {"credential_provider": provider}
    assert whole(file_at(f"{bucket.url}/a.tar", options)) == b"data"
    assert asked


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("http://me:SECRET/x@HOST/a.tar", "percent-encode"),
        ("ftp://me:SECRET@HOST/a.tar", "ftp:// isn't supported"),
        ("http:/me:SECRET@HOST/a.tar", "one slash"),
        ("pipe:curl http://HOST/a.tar?token=SECRET", "no command or prefix"),
        ("s3://id:SECRET@bucket/a.tar", "Credentials go in storage_options"),
        ("s3://bucket/a.tar?sig=SECRET", "Credentials go in storage_options"),
        (" http://HOST/a.tar?token=SECRET\n", r"404 Not Found: 'http://.*/a.tar'"),
        ("http://me:SECRET@HOST/*.tar", "no folders or globs"),
    ],
)
def test_a_bad_url_is_explained_without_them(web, bucket, source, words):
    source = source.replace("SECRET", SECRET).replace("HOST", web.url.removeprefix("http://"))
    options = bucket.options if source.startswith("s3") else None
    errors = ValueError, DataError, FileNotFoundError
    assert_fails_cleanly(errors, words, files_of, source, options)
