"""S3 as AWS's and obstore's docs set it up: variables, profiles, providers and policies."""

import json
import os
import sys

import pytest

from aloader import DataError
from aloader.storage import Storage, buckets
from tests.scripts import run_script
from tests.storage.support import as_s3, file_at, files_of, whole

pytestmark = pytest.mark.posix


@pytest.fixture(autouse=True)
def aws(tmp_path, web, _moto, monkeypatch):
    """Profiles that lead to ``web``, and to moto for roles. Nothing asks for instance metadata."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    keys = {"AccessKeyId": "process", "SecretAccessKey": "x", "Expiration": "2099-01-01T00:00:00Z"}
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))
    (tmp_path / "config").write_text(f"""
[profile plain]
aws_access_key_id = plain
aws_secret_access_key = x
region = eu-west-3
endpoint_url = {web.url}
[profile process]
credential_process = cat {tmp_path / "keys"}
region = eu-west-3
services = mine
[profile role]
role_arn = arn:aws:iam::123456789012:role/reader
source_profile = plain
region = eu-west-3
services = mine
[services mine]
s3 =
  endpoint_url = {web.url}
""")
    variables = {
        "AWS_CONFIG_FILE": tmp_path / "config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none",
        "BOTO_CONFIG": tmp_path / "none",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": web.url,
        "AWS_ENDPOINT_URL_STS": _moto,
        # If an endpoint is ever lost, the request still stays on this machine.
        "AWS_PROXY_URL": web.url,
        "AWS_PROXY_EXCLUDES": "127.0.0.1",
        "https_proxy": web.url,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket" / "a.jsonl").write_text('{"a": 1}\n')


def signers(web):
    """The start of the key, and the region, of each request."""
    scopes = [seen.headers.partition("Credential=")[2].split("/") for seen in web.requests]
    return {(scope[0][:4], scope[2]) for scope in scopes}


def test_client_options_come_from_the_environment(web, monkeypatch):
    options = as_s3(web.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", options.pop("endpoint"))
    with pytest.raises(DataError, match="plain HTTP isn't allowed"):
        file_at("s3://bucket/a.jsonl", options)
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true"), monkeypatch.setenv("AWS_USER_AGENT", "mine")
    assert file_at("s3://bucket/a.jsonl", options).size == 9
    assert "user-agent: mine" in web.requests[-1].headers


@pytest.mark.parametrize(
    ("name", "key"), [("plain", "plai"), ("process", "proc"), ("role", "ASIA")]
)
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(
    tmp_path, web, monkeypatch, name, key
):
    monkeypatch.setenv("AWS_PROFILE", name)
    source = """
        data = aloader.open_dataset("s3://bucket/a.jsonl", cache_size=0)
        with aloader.Loader(data, 1, workers=1) as loader:
            print([batch["a"].tolist() for batch in loader])
    """
    assert run_script(tmp_path, source)[0] == "[[1]]\n"
    assert signers(web) == {(key, "eu-west-3")}


@pytest.mark.parametrize(
    ("options", "signer"),
    [({}, ("envi", "eu-west-3")), ({"profile": "process", "region": "here"}, ("proc", "here"))],
)
def test_options_outrank_variables_which_outrank_a_profile(web, monkeypatch, options, signer):
    monkeypatch.setenv("AWS_PROFILE", "plain")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    file_at("s3://bucket/a.jsonl", options)
    assert signers(web) == {signer}


def test_a_profile_that_cannot_be_used_is_explained(web, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "missing")
    with pytest.raises(DataError, match="ProfileNotFound"):
        file_at("s3://bucket/a.jsonl", {"endpoint": web.url})
    assert file_at("s3://bucket/a.jsonl", as_s3(web.url)).size == 9
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ModuleNotFoundError, match="pip install boto3"):
        file_at("s3://bucket/a.jsonl", {"endpoint": web.url})


@pytest.mark.parametrize(
    ("provider", "key"),
    [
        ("Boto3CredentialProvider(Session(profile_name='process'))", "proc"),
        ("Boto3CredentialProvider(Session(profile_name='role'))", "ASIA"),
        ("StsCredentialProvider(Session(profile_name='plain'), **role)", "ASIA"),
        ("Async()", "asyn"),
    ],
)
def test_a_provider_works_here_in_a_worker_and_after_a_fork(tmp_path, web, provider, key):
    source = f"""
        import multiprocessing, warnings
        from boto3 import Session
        from obstore.auth.boto3 import Boto3CredentialProvider, StsCredentialProvider
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        role = dict(RoleArn="arn:aws:iam::123456789012:role/reader", RoleSessionName="test")

        class Async:
            config = dict(region="eu-west-3")
            async def __call__(self):
                await asyncio.sleep(0)
                return dict(access_key_id="async", secret_access_key="x", expires_at=None)

        options = dict(endpoint="{web.url}", credential_provider={provider})
        async def main():
            return aloader.JsonLines("s3://bucket/a.jsonl", storage_options=options, cache_size=0)
        data = asyncio.run(main())
        with aloader.Loader(data, 1, workers=1) as loader:
            print([batch["a"].tolist() for batch in loader], flush=True)
        child = multiprocessing.get_context("fork").Process(target=lambda: print(data[0]))
        child.start(), child.join()
    """
    assert run_script(tmp_path, source)[0] == "[[1]]\n{'a': 1}\n"
    assert signers(web) == {(key, "eu-west-3")}


def test_a_copy_of_a_boto3_provider_renews_its_credentials(tmp_path):
    import pickle

    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    keys = tmp_path / "keys"
    keys.write_text(keys.read_text().replace("2099", "2020"))
    provider = Boto3CredentialProvider(boto3.Session(profile_name="process"))
    copy = pickle.loads(pickle.dumps(Storage(storage_options={"credential_provider": provider})))
    keys.write_text(keys.read_text().replace("2020", "2099").replace("process", "renewed"))
    assert copy.client._options.values["credential_provider"]()["access_key_id"] == "renewed"


def test_a_prefix_needs_no_slash_where_a_missing_key_is_forbidden(tmp_path, bucket, monkeypatch):
    def forbidden(*args):
        raise OSError("status code: 403")

    bucket.put("team/data/a.tar", b"data")
    monkeypatch.setitem(buckets._ACTIONS, "head", forbidden)
    assert [*map(whole, files_of(f"{bucket.url}/team/data", bucket.options))] == [b"data"]
    for _ in range(2):
        with pytest.raises(PermissionError, match=r"team/data/a\.tar"):
            files_of(f"{bucket.url}/team/data/a.tar", bucket.options)
        monkeypatch.setitem(buckets._ACTIONS, "list", forbidden)
