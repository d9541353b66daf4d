"""The arguments of a command, the model, a single video's frames, a job's name and an endpoint's name."""

import re
import shutil
from pathlib import Path

import pytest

from lorapod.client import JobError
from lorapod.client.arguments import read_arguments
from lorapod.client.defaults import name_after
from tests.support.cloud import QUEUE_ONLY_KEY
from tests.support.media import clip, photos
from tests.support.terminal import cli_json, run_cli


def test_a_dataset_is_told_from_a_request_file_by_more_than_its_name():
    photos(Path("set.yaml"))
    Path(shutil.make_archive("packed", "zip", "set.yaml")).rename("download")
    Path("request").write_text("model: flux_dev")

    for dataset in ("set.yaml", "download", "https://example.com/a.json", "/runpod-volume/photos"):
        assert read_arguments([dataset]) == ({}, [dataset])
    assert read_arguments(["download", "request"]) == ({"model": "flux_dev"}, ["download"])


@pytest.mark.parametrize(
    ("paths", "advice"),
    [
        (["my", "photos"], 'as in "my photos"'),
        (["my photos/0.txt", "my photos/1.txt"], "at most one request file"),
        (["my photos/*.jpg"], "does not exist"),
        (["x" * 5000], "does not exist"),
        ([""], "is empty"),
    ],
)
def test_paths_that_are_no_dataset_get_advice(paths, advice):
    photos(Path("my photos"))
    with pytest.raises(JobError, match=advice):
        read_arguments(paths)


@pytest.mark.parametrize(
    ("dataset", "stem"), [("a/Café noir/", "Cafe-noir"), ("dog.tar.gz", "dog"), ("猫", None), ("s3://b/signed", None)]
)
def test_a_default_name_is_readable_and_new(dataset, stem):
    if stem:
        assert re.fullmatch(rf"{stem}-[0-9a-f]{{6}}", name_after(dataset))
    assert (name_after(dataset) == name_after(dataset)) == (stem is None)


@pytest.mark.parametrize("key", ["wan22_14b", "wan22_14b_i2v"])
@pytest.mark.parametrize(("frames", "flags", "trained"), [(160, [], 33), (20, [], 17), (40, ["--num-frames", "5"], 5)])
def test_a_single_video_is_a_dataset_with_as_many_frames_as_fit(key, frames, flags, trained):
    clip(Path("spin.mp4"), frames, grey=lambda index: 20 + index).with_suffix(".txt").write_text("a lamp turns")
    clip(Path("other.mp4"))

    items = cli_json("inspect", "spin.mp4", "--model", key, *flags)["dataset"]["items"]

    assert [(item["frames"], item["caption"]) for item in items] == [(trained, "a lamp turns")] * (frames // trained)


def test_a_link_to_a_video_gets_frames_and_keeps_its_resolution(world):
    params = {"dataset_path": "https://example.com/spin.MP4?signature=x", "resolution": 256}
    offer = world.client().prepare(world.request(**params) | {"model": "wan21_1b"}, endpoint="abc123")

    assert (offer.sent["params"]["num_frames"], offer.sent["params"]["resolution"]) == (33, [256])


def test_the_model_is_the_requests_or_the_endpoints_or_the_default(http_world, monkeypatch):
    def model(**request):
        return http_world.client().prepare(http_world.request() | {"model": None} | request, endpoint="abc123").model

    with pytest.raises(JobError, match="No model was chosen"):
        model()
    monkeypatch.setenv("LORAPOD_MODEL", "wan")
    with pytest.raises(JobError, match='LORAPOD_MODEL is "wan"'):
        model()
    monkeypatch.setenv("LORAPOD_MODEL", "wan21_1b")
    assert model() == "wan21_1b"
    http_world.endpoint.settings["env"]["LORAPOD_DEPLOYED_FOR"] = "qwen_image"
    assert model() == "qwen_image"
    assert model(model="wan21_14b") == "wan21_14b"


def test_an_endpoint_is_found_by_its_name_unless_two_have_it(http_world):
    client = http_world.client()
    http_world.endpoint.settings["name"] = "my endpoint"
    job = client.submit(client.prepare(http_world.request(), endpoint="my endpoint"))

    assert (job.status.endpoint, len(http_world.endpoint.accepted)) == ("abc123", 1)
    options = {"model": "qwen_image", "gpu": ["H100"], "store": "hf://me/loras"}
    assert client.plan_deployment(endpoint="my endpoint", **options).existing == "abc123"

    http_world.cloud.add_endpoint("def456", name="my endpoint")
    for command in ("train /runpod-volume/data", "plan", "deploy"):
        assert "abc123 or def456" in run_cli(*command.split(), "--endpoint", "my endpoint", code=2).stderr


def test_a_key_that_may_not_list_endpoints_works_with_an_id(http_world, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", QUEUE_ONLY_KEY)
    http_world.endpoint.settings["name"] = "mine"

    assert http_world.prepare("endpoint").endpoint == "abc123"
    with pytest.raises(JobError, match="Give the endpoint's id"):
        http_world.client().prepare(http_world.request(), endpoint="mine")
