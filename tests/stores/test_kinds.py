"""What is particular to S3 and to the Hub, and how a job's store is chosen."""

import asyncio
import collections
from pathlib import Path

import pytest

from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.stores import s3, s3_clients
from lorapod.stores.base import S3Account
from lorapod.stores.client import StoreClient
from lorapod.stores.url import choose_store, parse_store_url
from tests.stores.calls import call

KEYS = {"accessId": "id", "accessSecret": "secret", "bucketName": "mine"}


def chosen(requested=None, s3_config=None):
    return choose_store(Settings.from_env(), "n", requested, s3_config)


def test_s3_uses_nothing_that_runpods_lacks(make_store):
    store = make_store("s3")
    data = bytes(range(256)) * (s3.PART_BYTES // 256 + 1)
    Path("huge").write_bytes(data)
    call(store, ("prepare",), ("put", {"a": Path("huge"), "b": b"", "c": b""}, []), ("put", {}, ["b", "c"]))
    assert store.files() == {"a": data}
    assert max(request.size for request in store.proxy.seen) == s3.PART_BYTES < 500e6
    assert all(request.path.startswith(f"/{store.bucket}/my loras/n/") for request in store.proxy.seen)


def test_tidying_a_job_leaves_the_uploads_of_its_generated_clips(make_store):
    store = make_store("s3")
    keys = ["my loras/n/a.safetensors", "my loras/n/generated/1/a.mp4"]
    for key in keys:
        store.client.create_multipart_upload(Bucket=store.bucket, Key=key)
    call(store, ("tidy",))
    assert [upload["Key"] for upload in store.client.list_multipart_uploads(Bucket=store.bucket)["Uploads"]] == keys[1:]


def test_keys_that_may_not_delete_still_store(make_store):
    store = make_store("s3")
    store.proxy.fault = lambda request: 403 if request.method == "DELETE" or "uploads" in request.path else None
    call(store, ("put", {"a": b"1"}, []), ("put", {"b": b"2"}, ["a"]), ("tidy",))
    assert store.files() == {"a": b"1", "b": b"2"}


@pytest.mark.parametrize(
    ("endpoint", "region", "linked"),
    [
        ("https://s3api-eu-ro-1.runpod.io", "EU-RO-1", False),
        ("https://abc.r2.cloudflarestorage.com", "auto", True),
        ("https://s3.us-west-004.backblazeb2.com", "us-west-004", True),
        ("https://minio.example.com:9000", "us-east-1", True),
    ],
)
def test_an_endpoint_decides_the_region_and_the_links(endpoint, region, linked):
    store = s3.S3Store("mine", "n/", S3Account(key_id="id", secret="secret", endpoint=endpoint, public_only=False))
    assert store.client.meta.region_name == region
    link = store.links(["a"]).get("a", "")
    assert link.startswith(f"{endpoint}/mine/n/a?") == linked
    assert (f"%2F{region}%2Fs3" in link) == linked


def test_aws_links_are_signed_for_the_buckets_region_and_never_hold_a_token(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    store = s3.S3Store("mine", "n/", None)
    reply = {"ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": "eu-west-2"}}}
    monkeypatch.setattr(store.client, "head_bucket", lambda Bucket: reply)
    assert store.links(["a"])["a"].startswith("https://mine.s3.eu-west-2.amazonaws.com/n/a?X-Amz-Algorithm")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    assert s3.S3Store("mine", "n/", None).links(["a"]) == {}


def test_s3_without_keys_or_bucket(make_store, monkeypatch):
    store = make_store("s3")
    store.url = "s3://no-such-bucket"
    with pytest.raises(JobError, match=r"NoSuchBucket.*Check that the bucket exists"):
        call(store, ("keys", ""))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(JobError, match="Set the worker's AWS_ACCESS_KEY_ID"):
        call(store, ("keys", ""))


def stored_versions(store):
    """Count the versions and delete markers of each key in a versioned bucket."""
    listing = store.client.list_object_versions(Bucket=store.bucket)
    entries = listing.get("Versions", []) + listing.get("DeleteMarkers", [])
    return collections.Counter(entry["Key"].removeprefix("my loras/n/") for entry in entries)


@pytest.fixture
def versioned(make_store):
    store = make_store("s3")
    store.client.put_bucket_versioning(Bucket=store.bucket, VersioningConfiguration={"Status": "Enabled"})
    return store


REWRITTEN = {"log.txt": b"1", "resume/attempt-a.json": b"1"}
PRUNED = {"n_1.safetensors": b"1", "resume/1.checkpoint": b"1"}


@pytest.mark.parametrize("is_backblaze", [True, False])
def test_pruning_frees_a_versioned_bucket_but_keeps_the_history_that_its_owner_chose(
    versioned, monkeypatch, is_backblaze
):
    if is_backblaze:
        monkeypatch.setattr(s3_clients, "BACKBLAZE_DOMAIN", "127.0.0.1")
    for content in (b"mine", b"mine too"):
        versioned.write("notes.txt", content)
    call(versioned, ("put", REWRITTEN | PRUNED, []), ("put", REWRITTEN, list(PRUNED)))
    kept = {"log.txt": 1} if is_backblaze else {"log.txt": 2, "n_1.safetensors": 2}
    assert stored_versions(versioned) == kept | {"notes.txt": 2, "resume/attempt-a.json": 1}
    assert versioned.files() == REWRITTEN | {"notes.txt": b"mine too"}


@pytest.mark.parametrize(("status", "left"), [(403, 2), (400, 0)])
def test_a_version_that_cannot_be_deleted_stays_hidden_and_only_a_refusal_is_final(versioned, status, left):
    failures = [status]

    def fail_once(request):
        return failures.pop() if failures and "versionId" in request.path else None

    versioned.proxy.fault = fail_once
    call(versioned, ("put", PRUNED, []), ("put", {}, list(PRUNED)), ("put", REWRITTEN, []))
    assert versioned.files() == REWRITTEN
    assert stored_versions(versioned)["resume/1.checkpoint"] == left


def test_a_bucket_that_anyone_can_read_is_found_out_without_a_trace(make_store):
    store = make_store("s3")
    assert call(store, ("is_public",)) == [False]
    store.make_public()
    assert call(store, ("is_public",)) == [True]
    assert store.files() == {}


def test_a_repo_that_exists_is_tried_for_writing(hub_store, monkeypatch):
    store = hub_store
    store.hub.repo("me/loras").mkdir(parents=True)
    assert call(store, ("prepare",), ("is_public",)) == [[], True]
    monkeypatch.setenv("HF_TOKEN", "a-read-token")
    with pytest.raises(JobError, match="HTTP 403 You may not write here"):
        call(store, ("prepare",))
    assert not store.hub.commits


def test_the_hubs_own_rate_limit_header_is_honoured(make_store):
    store = make_store("hf")
    store.proxy.fault = lambda request: (429, {"RateLimit": '"api";r=0;t=300'})

    async def run():
        opened = StoreClient(parse_store_url(store.url, "store"), "n", 60)
        with pytest.raises(JobError, match="HTTP 429"):
            await opened.keys("")
        await opened.close()

    asyncio.run(run())
    assert len(store.proxy.seen) == 1


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://b", "s3://b"),
        (" S3://b//a b/c/ ", "s3://b/a b/c"),
        ("hf://me/repo/", "hf://me/repo"),
        ("hf://models/me/repo/jobs", "hf://me/repo/jobs"),
        ("/a/../b/", "/b"),
    ],
)
def test_ways_to_write_a_store(text, shown):
    assert str(chosen(text)) == shown


@pytest.mark.parametrize(
    "text",
    [" ", "s3://", "s3:/b", "s3://k:s@b/x", "s3://b/../c", "hf://me", "hf://datasets/me/x", "hf://me/x@v", "https://a"],
)
def test_what_is_no_store(text):
    with pytest.raises(JobError, match=r"params\.store must be s3://"):
        chosen(text)


def test_the_jobs_own_choice_comes_first(monkeypatch):
    monkeypatch.setenv("LORAPOD_STORE", "s3://operator")
    assert str(chosen()) == "s3://operator"
    assert chosen().account is None
    assert str(chosen(None, KEYS)) == "s3://mine"
    assert chosen(None, KEYS).account.key_id == "id"
    assert str(chosen("s3://other/x", KEYS)) == "s3://other/x"
    assert chosen("s3://other/x", KEYS).account.key_id == "id"
    assert str(chosen("hf://me/x", KEYS)) == "hf://me/x"
    assert "secret" not in repr(chosen(None, KEYS))
    monkeypatch.setenv("LORAPOD_PARAM_STORE", "s3://forced")
    assert chosen("s3://forced", KEYS).account is None


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("https://mine.s3.eu-west-1.amazonaws.com", None),
        ("mine.nyc3.digitaloceanspaces.com/", "https://nyc3.digitaloceanspaces.com"),
        ("https://abc.r2.cloudflarestorage.com/mine", "https://abc.r2.cloudflarestorage.com"),
        ("https://mine.example.com", "https://mine.example.com"),
        ("", None),
    ],
)
def test_an_endpoint_as_a_console_shows_it(given, used):
    assert chosen(None, KEYS | {"endpointUrl": given}).account.endpoint == used


@pytest.mark.parametrize(
    "config", ["text", {"accessId": "id"}, KEYS | {"endpointUrl": "ftp://a"}, KEYS | {"bucketName": "?"}]
)
def test_a_bad_s3_config(config):
    with pytest.raises(JobError, match=r"^s3Config"):
        chosen(None, config)


def test_a_callers_folder_must_be_allowed_and_the_operators_need_not(monkeypatch, tmp_path):
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", str(tmp_path / "in"))
    monkeypatch.setenv("LORAPOD_STORE", str(tmp_path / "out"))
    assert chosen().root == str(tmp_path / "out")
    assert chosen("in/x").root == str(tmp_path / "in" / "x")
    Path("in").mkdir()
    Path("in/n").symlink_to(tmp_path)
    for requested in ("out", "in"):
        with pytest.raises(JobError, match="outside the folders"):
            chosen(requested)
