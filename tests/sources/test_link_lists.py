import json
import logging
import pickle
import threading

import pytest

from lorapod.config.link_lists import as_source
from lorapod.config.request import Params
from lorapod.core.results import error_from, error_result
from lorapod.models import MODELS
from lorapod.preflight import dataset
from lorapod.run_state import fingerprint
from lorapod.sources.link_names import file_names
from tests.support.intake import clean_files, clean_twin, error_of, inspect, prepared, trained
from tests.support.link_site import SIGNATURE, Site
from tests.support.tasks import run_tasks_here

FILES = clean_files()
PICTURES = [content for name, content in FILES.items() if name.endswith(".png")]


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("LORAPOD_ALLOW_PRIVATE_URLS", "1")
    with Site() as site:
        yield site


@pytest.fixture
def fetch_here(monkeypatch):
    run_tasks_here(monkeypatch, dataset)


def test_links_are_fetched_together_and_train_as_their_folder_would(site):
    names = ["1/photo.png", "1/photo.txt", "2/photo.png", "2/photo.txt", "get/81f3", "notes.txt"]
    site.barrier = threading.Barrier(len(names))  # No file is served until all are asked for.

    assert trained(dataset_path=site.links(dict(zip(names, FILES.values(), strict=True)))) == clean_twin()


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("a.txt b.txt b.JPG a.jpg", "0003.txt 0002.txt 0002.jpg 0003.jpg"),
        ("1/a.jpg 2/a.jpg 1/a.txt 2/a.jpg.txt", "0000.jpg 0001.jpg 0000.txt 0001.txt"),
        ("images/a%20b.png images/c.png texts/a%20b.caption", "0000.png 0001.png 0000.txt"),
        ("a.jpg gone.txt", "0000.jpg 0001.txt"),
        ("a.jpg a.txt a.caption", "0000.jpg 0000.txt 0002.txt"),
        ("get.php?id=1 get.php?id=2 x.txt .hidden ../a.dng", "0000.image 0001.image 0001.txt 0003.image 0004.dng"),
    ],
)
def test_each_link_gets_its_own_name_and_a_caption_gets_its_pictures(paths, names):
    links = [f"https://photos.example/{path}" for path in paths.split()]

    assert file_names(links, 0) == [f"link-{name}" for name in names.split()]


def test_the_same_photos_under_other_links_are_the_same_job(site, fetch_here):
    def fingerprint_of(names, pictures):
        links = site.links(dict(zip(names, pictures, strict=True)), signature=names)
        job = prepared(MODELS["flux_dev"], Params(dataset_path=links))
        return fingerprint.of_data(job.process, job.datasets, fingerprint.file_digests(job.datasets), [])

    assert fingerprint_of("abc", PICTURES) == fingerprint_of("zyx", PICTURES) != fingerprint_of("ab", PICTURES[:2])


def test_only_a_signature_is_left_out_of_a_lists_address():
    def address(query):
        return as_source([f"https://photos.example/a?{query}"])

    assert address("id=1&X-Amz-Date=1&X-Amz-Signature=1") == address("id=1&X-Amz-Date=2&X-Amz-Signature=2")
    assert address("id=1&sig=1") != address("id=2&sig=1")
    assert address("st=1") != address("st=2")


def test_a_failure_says_which_links_are_bad(site, fetch_here, caplog):
    caplog.set_level(logging.DEBUG)
    first = site.links({"a.png": PICTURES[0], "dead.jpg": None, "text": b"no picture", "page.jpg": b"<html>"})
    params = {"dataset_path": first, "datasets": [{"path": site.links({"b.png": PICTURES[1], "gone.jpg": None})}]}

    failure = inspect(**params)
    skipping = inspect(**params, skip_bad_files=True)["dataset"]

    assert [(entry["dataset"], entry["index"], entry["link"]) for entry in failure["files"]] == [
        (0, 1, f"{site.url}/dead.jpg"),
        (0, 2, f"{site.url}/text"),
        (0, 3, f"{site.url}/page.jpg"),
        (1, 1, f"{site.url}/gone.jpg"),
    ]
    assert "HTTP 404" in failure["files"][0]["reason"]
    assert (failure["code"], failure["dataset"]["count"]) == ("dataset", 2)
    assert (skipping["count"], skipping["skipped"]) == (2, failure["files"])
    assert SIGNATURE not in json.dumps([failure, skipping]) + caplog.text
    assert (
        error_result(pickle.loads(pickle.dumps(error_from(failure).followed_by("More."))))["files"] == failure["files"]
    )


def test_private_addresses_are_refused_even_if_bad_files_may_be_skipped(site, fetch_here, monkeypatch):
    monkeypatch.delenv("LORAPOD_ALLOW_PRIVATE_URLS")

    failure = inspect(dataset_path=site.links({"a.png": PICTURES[0]}), skip_bad_files=True)

    assert "loopback, private or link-local" in failure["files"][0]["reason"]
    assert site.seen == []


@pytest.mark.parametrize(("limit", "value", "most_requests"), [("DATASET_GB", "0.001", 20), ("FILES", "99", 0)])
def test_all_links_share_one_budget(site, fetch_here, monkeypatch, limit, value, most_requests):
    monkeypatch.setenv(f"LORAPOD_MAX_{limit}", value)
    links = site.links({f"{number}.png": bytes(300_000) for number in range(100)})

    assert f"LORAPOD_MAX_{limit}" in error_of(dataset_path=links, skip_bad_files=True)
    assert len(site.seen) <= most_requests


@pytest.mark.parametrize("links", [[], ["/photos/a.jpg"], ["s3://bucket/a.jpg"], [7]])
def test_a_list_takes_only_web_links(links):
    assert "list of up to 10,000 http(s):// links" in error_of(code="invalid_request", dataset_path=links)
    assert "params.datasets[0].path" in error_of(code="invalid_request", datasets=[{"path": links}])
