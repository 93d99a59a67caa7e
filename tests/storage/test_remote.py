"""Whatever a server does, a read gives the right bytes or an error that names the file."""

import contextlib
import datetime
import io
import ipaddress
import os
import pickle
import socket
import ssl
import threading
import time
from concurrent.futures import Future
from email.utils import formatdate

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from aloader import DataError
from aloader.storage import Storage, cache, remote
from aloader.storage.remote import CHUNK
from tests.storage.servers import WebServer
from tests.storage.support import (
    as_s3,
    drafts,
    entries,
    file_at,
    files_of,
    finish_fetching,
    noise,
    whole,
)

LARGE = 2 * CHUNK + 1000
SIZES = pytest.mark.parametrize("size", [5000, LARGE], ids=["small", "large"])
LACKS = [
    "",
    "Range",
    "HEAD",
    "HEAD Range",
    "If-Match",
    "ETag",
    "ETag Last-Modified",
    "Content-Length",
    "HEAD Range ETag Last-Modified Content-Length",
]


@pytest.mark.parametrize("size", [0, 1, CHUNK, LARGE])
@pytest.mark.parametrize("lacks", LACKS)
def test_any_server_gives_the_right_ranges_and_sends_them_once(tmp_path, web, lacks, size):
    data, web.lacks = noise(tmp_path / "a.bin", size), set(lacks.split())
    file = file_at(f"{web.url}/a.bin")
    assert (file.size, file.remote) == (size, True)
    for start, end in [(size // 2, size), (0, size // 3), (size, size), (0, size)]:
        assert file.read(start, end - start) == data[start:end]
    finish_fetching()
    web.reset()
    assert whole(pickle.loads(pickle.dumps(file))) == data
    assert not web.requests
    with pytest.raises(DataError, match=f"a.bin' has {size:,} bytes, so not 2 at offset"):
        file.read(max(size - 1, 0), 2)


@SIZES
@pytest.mark.parametrize("lacks", ["", "Range", "ETag Last-Modified"])
def test_ranges_are_right_with_no_room_in_the_cache(tmp_path, web, lacks, size):
    data, web.lacks = noise(tmp_path / "a.bin", size), set(lacks.split())
    file = file_at(f"{web.url}/a.bin", cache_size=0)
    assert file.read(size - 2000, 1500) == data[-2000:-500]
    assert whole(file) == data


def test_only_the_chunks_that_are_read_are_downloaded(tmp_path, web):
    data = noise(tmp_path / "a.bin", LARGE)
    file = file_at(f"{web.url}/a.bin")
    assert not web.gets
    with file.open() as stream:
        assert stream.seek(-10, io.SEEK_END) == LARGE - 10
        assert stream.read() == data[-10:]
    assert file.read(CHUNK + 5, 10) == data[CHUNK + 5 : CHUNK + 15]
    assert web.bytes_sent == CHUNK + 1000


def test_a_whole_local_copy_is_made_from_the_chunks_at_hand(tmp_path, web, cache_dir, monkeypatch):
    # So that reading ahead always wins its race with the read.
    monkeypatch.setattr(remote, "in_background", lambda pool, call, *args: call(*args) or Future())
    data = noise(tmp_path / "a.bin", LARGE)
    file = file_at(f"{web.url}/a.bin")
    file.read(CHUNK, 1)
    with open(file.local_path(), "rb") as copy:
        assert copy.read() == data
    assert file_at(f"{web.url}/a.bin").read(5, CHUNK) == data[5 : CHUNK + 5]
    assert (web.bytes_sent, len(entries(cache_dir))) == (LARGE, 1)


@SIZES
@pytest.mark.parametrize("fault", ["drop", "cut", "short", 408, 429, 500, 503])
def test_a_passing_fault_is_tried_again(tmp_path, web, fault, size):
    data = noise(tmp_path / "a.bin", size)
    file = file_at(f"{web.url}/a.bin")
    web.fail(fault, fault, fault)
    assert file.read(0, 3000) == data[:3000]
    assert len(web.gets) == 4
    assert whole(file) == data


@pytest.mark.parametrize("lacks", LACKS[1:])
def test_a_cut_download_is_tried_again_with_any_server(tmp_path, web, lacks):
    data, web.lacks = noise(tmp_path / "a.bin", LARGE), set(lacks.split())
    file = file_at(f"{web.url}/a.bin")
    web.fail("cut", "short", "cut")
    assert whole(file) == data


@SIZES
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("drop", "the connection was lost"),
        ("cut", "the connection was lost"),
        ("short", r"got [\d,]+ of [\d,]+ bytes"),
        (503, "the server answered 503 Service Unavailable"),
    ],
)
def test_a_lasting_fault_is_named_and_nothing_is_kept(tmp_path, web, cache_dir, fault, cause, size):
    data = noise(tmp_path / "a.bin", size)
    file = file_at(f"{web.url}/a.bin")
    web.fail(*[fault] * 4)
    with pytest.raises(
        DataError, match=rf"can't read '{web.url}/a.bin': {cause} \(tried 4 times"
    ) as caught:
        file.read(0, 10)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ConnectionError)
    assert entries(cache_dir) == drafts(cache_dir) == []
    assert whole(file) == data


def test_a_short_body_is_not_taken_for_the_size_of_a_file_with_no_version(tmp_path, web):
    data, web.lacks = noise(tmp_path / "a.bin", 5000), {"ETag", "Last-Modified"}
    web.fail(None, "short")  # The first GET asks for one byte.
    assert whole(file_at(f"{web.url}/a.bin")) == data


def test_a_server_that_stalls_is_asked_again(tmp_path, web):
    data, asked_again = noise(tmp_path / "a.bin", 5000), threading.Event()
    options = {"client_options": {"read_timeout": "300ms"}, "retry_config": {}}
    file = file_at(f"{web.url}/a.bin", options)
    web.before = lambda _: asked_again.set() if len(web.gets) > 1 else asked_again.wait(60) and None
    assert whole(file) == data
    assert asked_again.is_set()


def test_the_pauses_double_up_to_a_limit(tmp_path, web, pauses, monkeypatch):
    # Or the time that the cache's lock takes would come off the first ones.
    monkeypatch.setattr(cache, "after_queueing", contextlib.nullcontext)
    noise(tmp_path / "a.bin", 10)
    file = file_at(f"{web.url}/a.bin", {"retry_config": {}})
    web.before = lambda _: 503
    with pytest.raises(DataError, match="tried 11 times"):
        file.read(0, 10)
    longest = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 15, 15]
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, longest, strict=True))


def test_retry_timeout_ends_the_tries(web, pauses):
    backoff = {"init_backoff": datetime.timedelta(seconds=10), "base": 1}
    web.before = lambda _: 503
    with pytest.raises(DataError, match=r"can't open .* 503 .*tried 2 times"):
        file_at(f"{web.url}/a.bin", {"retry_config": {"retry_timeout": 4, "backoff": backoff}})
    assert len(pauses) == 1


def test_a_server_that_never_answered_is_given_up_soon(pauses):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(DataError, match=r"the connection was refused \(tried 3 times\)"):
            file_at(f"http://127.0.0.1:{closed.getsockname()[1]}/a.bin", {"retry_config": {}})


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (404, FileNotFoundError),
        (410, FileNotFoundError),
        (401, PermissionError),
        (403, PermissionError),
        (400, DataError),
    ],
)
def test_a_refusal_is_final(tmp_path, web, pauses, status, error):
    noise(tmp_path / "a.bin", 10)
    file = file_at(f"{web.url}/a.bin")
    web.before = lambda _: status
    with pytest.raises(error, match=f"answered {status}") as caught:
        file_at(f"{web.url}/a.bin")
    assert f"{web.url}/a.bin" in str(caught.value)
    with pytest.raises(
        DataError, match=f"can't read .*a.bin': the server answered {status}"
    ) as caught:
        file.read(0, 1)
    assert not isinstance(caught.value, ConnectionError)
    assert not pauses


@SIZES
@pytest.mark.parametrize("growth", [0, 10, -10])
@pytest.mark.parametrize("lacks", ["", "Range", "If-Match", "ETag", "ETag Last-Modified", "weak"])
def test_a_changed_object_is_an_error_until_it_is_opened_again(tmp_path, web, lacks, growth, size):
    noise(tmp_path / "a.bin", size)
    web.lacks, web.weak_etags = set(lacks.split()), lacks == "weak"
    file = file_at(f"{web.url}/a.bin")
    new = noise(tmp_path / "a.bin", size + growth, seed=1)
    # With no version to go by, a smaller file looks like a short body.
    cause = "got " if "Last-Modified" in lacks and growth < 0 else "has changed since it was opened"
    with pytest.raises(DataError, match=f"a.bin'.*{cause}"):
        file.read(100, 10)
    assert whole(file_at(f"{web.url}/a.bin")) == new


def test_two_versions_are_never_joined_after_a_cut(tmp_path, web, cache_dir):
    noise(tmp_path / "a.bin", LARGE)
    web.lacks = {"If-Match"}
    file = file_at(f"{web.url}/a.bin")
    web.fail("cut")
    web.before = lambda _: len(web.gets) == 2 and noise(tmp_path / "a.bin", LARGE, 1) and None
    with pytest.raises(DataError, match="has changed"):
        file.local_path()
    assert not entries(cache_dir)


def test_what_is_cached_stays_the_version_that_was_opened(tmp_path, web):
    old = noise(tmp_path / "a.bin", LARGE)
    file = file_at(f"{web.url}/a.bin")
    file.read(0, 1)
    new = noise(tmp_path / "a.bin", LARGE, seed=1)
    assert whole(file_at(f"{web.url}/a.bin")) == new
    assert file.read(0, 100) == old[:100]
    with pytest.raises(DataError, match="has changed"):
        file.read(CHUNK, 1)


@pytest.mark.parametrize(
    ("name", "given", "sent"),
    [
        ("a b.bin", "a b.bin", "a%20b.bin"),
        ("a b.bin", "a%20b.bin", "a%20b.bin"),
        ("é.bin", "é.bin", "%C3%A9.bin"),
        ("a+b=1.bin", "a+b=1.bin", "a+b=1.bin"),
        ("a+b.bin", "a%2Bb.bin?x=%2f+1", "a%2Bb.bin?x=%2f+1"),
        ("50%.bin", "50%25.bin", "50%25.bin"),
        ("a(1).bin", "a(1).bin#part", "a(1).bin"),
        ("d/a.bin", "d//a.bin", "d//a.bin"),
    ],
)
def test_a_url_is_sent_as_it_is_spelt(tmp_path, web, name, given, sent):
    data = noise(tmp_path / name, 10)
    assert whole(file_at(f"{web.url}/{given}")) == data
    assert {request.target for request in web.requests} == {f"/{sent}"}


AMZ = "X-Amz-Algorithm=A&X-Amz-Credential=N&X-Amz-Date=N&X-Amz-Expires=N&X-Amz-Signature=N"


@pytest.mark.parametrize(
    "signature",
    [
        AMZ + "&X-Amz-Security-Token=N",
        AMZ.replace("Amz", "Goog"),
        "AWSAccessKeyId=N&Expires=N&Signature=N",
        "Policy=N&Signature=N&Key-Pair-Id=N",
        "sv=N&sr=b&st=N&se=N&sp=r&skoid=N&sig=N",
    ],
)
def test_a_new_signature_finds_the_cached_file(tmp_path, web, signature):
    noise(tmp_path / "a.bin", 10)
    for number in "12":
        whole(file_at(f"{web.url}/a.bin?n=1&{signature.replace('N', number)}"))
    assert len(web.gets) == 1


@pytest.mark.parametrize("lacks", ["", "ETag"])
@pytest.mark.parametrize(
    "query",
    [
        *(
            f"{name}=N"
            for name in ["skip", "sku", "sr", "st", "token", "policy", "sig", "x-amz-id"]
        ),
        "sv=1&sig=1&skip=N",
        AMZ.replace("N", "1") + "&versionId=N",
    ],
)
def test_any_other_parameter_may_choose_the_file(tmp_path, web, query, lacks):
    web.lacks = {lacks}
    for number in "12":
        (tmp_path / "a.bin").write_text(number)
        os.utime(tmp_path / "a.bin", (10**9, 10**9))
        assert whole(file_at(f"{web.url}/a.bin?{query.replace('N', number)}")) == number.encode()


@pytest.mark.parametrize("chosen_by", ["header", "endpoint", "variable"])
def test_options_may_choose_the_file_too(tmp_path, monkeypatch, chosen_by):
    (path := tmp_path / "bucket" / "a.bin").parent.mkdir()
    with WebServer(tmp_path) as first, WebServer(tmp_path) as second:
        for number, web in [("1", first), ("2", second)]:
            path.write_text(number), os.utime(path, (10**9, 10**9))
            url, options = "s3://bucket/a.bin", as_s3(web.url)
            if chosen_by == "header":
                url, first.lacks = f"{first.url}/bucket/a.bin", {"ETag"}
                options = {"client_options": {"default_headers": {"X-Tenant": number}}}
            elif chosen_by == "variable":
                monkeypatch.setenv("AWS_ENDPOINT_URL", options.pop("endpoint"))
                monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
            assert whole(file_at(url, options)) == number.encode()
        assert len(second.gets) == (chosen_by != "header")


def test_a_change_within_the_second_that_dates_a_file_is_noticed(tmp_path, web):
    web.lacks = {"ETag"}
    web.headers = dict.fromkeys(["Last-Modified", "Date"], formatdate(usegmt=True))
    for text in "12":
        (tmp_path / "a.bin").write_text(text)
        assert whole(file_at(f"{web.url}/a.bin")) == text.encode()


@pytest.mark.parametrize("lacks", ["", "Content-Length"])
def test_https_checks_the_certificate(tmp_path, pauses, lacks):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    times = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *times)
    certificate = draft.add_extension(address, False).sign(key, SHA256()).public_bytes(Encoding.PEM)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "pem").write_bytes(certificate + secret)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "pem")
    data = noise(tmp_path / "a.bin", CHUNK + 10)
    with WebServer(tmp_path, tls=tls) as web:
        with pytest.raises(DataError, match="the server's certificate isn't valid"):
            file_at(f"{web.url}/a.bin")
        assert not pauses
        web.lacks = {lacks}
        unchecked = {"client_options": {"allow_invalid_certificates": True}}
        assert file_at(f"{web.url}/a.bin", unchecked).size == len(data)
        web.fail("cut")
        trust = {"client_options": {"root_certificate": certificate}}
        assert whole(file_at(f"{web.url}/a.bin", trust)) == data
        with WebServer(tmp_path) as plain:
            web.moved_to = plain.url
            with pytest.raises(DataError, match="plain HTTP isn't allowed"):
                file_at(f"{web.url}/a.bin", trust)


def test_a_web_server_is_read_only(tmp_path, web):
    data = noise(tmp_path / "b b.bin", 10)
    noise(tmp_path / "a.bin", 10)
    file = file_at(f"{web.url}/a.bin")
    assert (whole(file.sibling("b b.bin")), file.sibling("c.bin")) == (data, None)
    with pytest.raises(DataError, match="web servers are read-only"):
        file.put_sibling("c.bin", b"")


def test_an_object_in_a_bucket_is_read_in_ranges_and_its_change_noticed(tmp_path, bucket):
    bucket.put("a.bin", data := noise(tmp_path / "a.bin", LARGE))
    file = file_at(f"{bucket.url}/a.bin", bucket.options)
    assert file.read(CHUNK - 5, 10) == data[CHUNK - 5 : CHUNK + 5]
    bucket.put("a.bin", data[::-1])
    with pytest.raises(DataError, match=f"'{bucket.url}/a.bin' has changed"):
        file.read(LARGE - 1, 1)
    assert whole(file_at(f"{bucket.url}/a.bin", bucket.options)) == data[::-1]


def test_any_key_in_a_bucket_can_be_listed_and_named(bucket):
    names = sorted(["a b", "50%", "a%20b", "a#b", "a?b", "a+b", "[x]", "é", "{x}"])
    for name in names:
        bucket.put(f"d/{name}.tar", name.encode())
    for source in f"{bucket.url}/d", [f"{bucket.url}/d/{name}.tar" for name in names]:
        assert [whole(file).decode() for file in files_of(source, bucket.options)] == names


def _gs(url):
    # With OAuth off, obstore sends an empty token and asks nobody for one.
    key = f'"gcs_base_url": "{url}", "disable_oauth": true, "client_email": "", "private_key": ""'
    return {
        "service_account_key": f'{{{key}, "private_key_id": ""}}',
        "client_options": {"allow_http": True},
    }


def _az(url):
    return {"endpoint": url, "account_name": "dummy", "account_key": "ZHVtbXk="}


@pytest.mark.parametrize("options", [as_s3, _gs, _az])
def test_each_kind_of_store_gets_the_same_checks_and_retries(tmp_path, web, options):
    data = noise(tmp_path / "bucket" / "d" / "a.bin", LARGE)
    folder = f"{options.__name__[-2:]}://bucket/d"
    file = file_at(f"{folder}/a.bin", options(web.url))
    web.fail(503, "cut", "short")
    assert file.read(CHUNK + 1, 100) == data[CHUNK + 1 : CHUNK + 101]
    assert len(web.gets) == 4
    noise(tmp_path / "bucket" / "d" / "a.bin", LARGE, seed=1)
    with pytest.raises(DataError, match=f"'{folder}/a.bin' has changed"):
        file.read(0, 1)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"storage_options": "key"}, TypeError, "storage_options must be a dict, not str"),
        ({"storage_options": {"client_options": []}}, TypeError, "client_options must be a dict"),
        ({"storage_options": {"retry_config": {"tries": 1}}}, TypeError, "no option 'tries'"),
        ({"storage_options": {"retry_config": {"max_retries": -1}}}, ValueError, "max_retries"),
        ({"cache_size": "1GB"}, TypeError, "cache_size"),
        ({"cache_size": -1}, ValueError, "cache_size"),
        ({"cache_dir": 1}, TypeError, "cache_dir must be a path"),
        ({"cache_dir": "s3://bucket/cache"}, ValueError, "cache_dir must be .* a local folder"),
    ],
)
def test_a_bad_option_is_named(options, error, words):
    with pytest.raises(error, match=words):
        Storage(**options)


@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_a_file_that_is_dated_by_each_reply_is_known_by_its_content(tmp_path, web, skew):
    ticks, web.lacks = iter(range(0, 1000, 2)), {"ETag"}

    def date_it(_):
        ours = time.time()  # Read once, so that no stall comes between the two headers.
        now = formatdate(ours + skew + next(ticks), usegmt=True)
        date = now if skew < 0 else formatdate(ours, usegmt=True)
        web.headers.update({"Last-Modified": now, "Date": date})

    data, web.before = noise(tmp_path / "a.bin", 5000), date_it
    assert whole(file_at(f"{web.url}/a.bin")) == data


@pytest.mark.parametrize("date", ["Sun Nov  6 08:49:37 1994", "Sunday, 06-Nov-94 08:49:37 GMT"])
def test_old_forms_of_date_and_latin_1_headers_are_understood(tmp_path, web, date):
    data, web.lacks = noise(tmp_path / "a.bin", 5000), {"ETag"}
    web.headers = {"Last-Modified": date, "Content-Disposition": 'inline; filename="caf\xe9"'}
    file = file_at(f"{web.url}/a.bin")
    assert (file.version, whole(file)) == ("@784111777", data)
