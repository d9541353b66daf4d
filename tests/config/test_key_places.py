"""The advice for a key that is misspelt, misplaced or unknown."""

import json
from pathlib import Path

import pytest

from lorapod.client import JobError, load_request
from lorapod.client.pod_options import RunPodOptions, parse_options
from lorapod.client.request_file import IgnoredKeyWarning
from lorapod.config.key_places import RUNPOD_KEYS
from lorapod.core.suggestions import did_you_mean
from lorapod.hardware.gpu_table import find_gpu_spec
from tests.support import ROOT
from tests.support.handler import send


def request_with(path, value=1):
    *parents, key = path.split(".")
    request = {key: value}
    for parent in reversed(parents):
        request = {parent: request}
    return request


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("webhook", '{"input": ..., "webhook": ...}.'),
        ("params.webhook", '{"input": ..., "webhook": ...}.'),
        ("policy", '{"input": ..., "policy": ...}.'),
        ("params.s3_config", '{"input": ..., "s3Config": ...}.'),
        ("input", "Move its keys up by one level."),
        ("runpod", "at the top level of a request file."),
        ("gpu", "Move it to params.gpu, or for a pod to runpod.gpu."),
        ("trigerword", "Did you mean params.trigger_word?"),
        ("optimizer", "Move it to params.config.train.optimizer."),
        ("colour", "The fields are action, model, params."),
        ("params.action", "Move it to the top level of the request."),
        ("params.flip_x", "Move it to params.config.datasets[0].flip_x."),
        ("params.shuffle_tokens", "Move it to params.config.datasets[0].shuffle_tokens."),
        ("params.model.quantize", "Move a job file's keys to params.config.model."),
        ("params.cloud", "Move it to runpod.cloud, which applies to a job on a pod."),
        ("params.learningRate", "Did you mean learning_rate?"),
        ("params.colour", "The params are listed in docs/requests.md."),
        ("params.config.model", "at the top level of the request."),
        ("params.config.steps", "Move it to params.config.train.steps."),
        ("params.config.train.learning_rate", "Use params.config.train.lr instead."),
        ("params.config.train.use_ema", "Move it to params.config.train.ema_config.use_ema."),
        ("params.config.sample.steps", "Did you mean sample_steps? If not, move it to params.config.train.steps."),
        ("params.config.max_cost_usd", "Set it as a request's params.max_cost_usd."),
        ("params.config.train.weight_jitter", "The keys are listed in docs/job-file-reference.md."),
    ],
)
def test_a_key_in_a_request_is_sent_to_its_place(path, advice):
    assert send(request_with(path))["error"].endswith(advice)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("max_cost_usd", "Move it to params.max_cost_usd."),
        ("model", "Move it to the top level of the request."),
        ("max_price", "Did you mean max_price_per_gpu_hour?"),
        ("colour", "The options are listed in docs/pods.md."),
    ],
)
def test_a_key_in_the_runpod_block_is_sent_to_its_place(key, advice):
    with pytest.raises(JobError) as raised:
        parse_options({key: 1})
    assert str(raised.value) == f"runpod.{key} is not an option. {advice}"


def test_the_worker_knows_every_key_of_the_runpod_block():
    assert set(RUNPOD_KEYS) == set(RunPodOptions.model_fields)


def test_a_key_outside_a_files_block_is_sent_to_its_place():
    Path("job.yaml").write_text((ROOT / "presets/flux_dev.yaml").read_text() + "\ntrigger_word: ohwx\n")
    with pytest.warns(IgnoredKeyWarning, match=r"Move it to config\.process\[0\]\.trigger_word"):
        load_request("job.yaml")
    Path("body.json").write_text(json.dumps({"input": {}, "steps": 5}))
    with pytest.warns(IgnoredKeyWarning, match=r"Move it to params\.steps"):
        load_request("body.json")


def test_only_a_close_name_is_suggested():
    names = ["flux_dev", "flux_schnell", "wan21_1b"]
    assert did_you_mean("Flux.Dev", names) == "Did you mean flux_dev?"
    assert did_you_mean("schnell", names) == "Did you mean flux_schnell?"
    assert [did_you_mean(name, names) for name in ("hidream", "", "?")] == ["", "", ""]
    assert "Did you mean" not in send({"model": "hidream"})["error"]
    with pytest.raises(JobError, match=r"Did you mean RTX 4090\? Use one of"):
        find_gpu_spec("RXT 4090")
    with pytest.raises(JobError, match=r"Ampere\. Use one of"):
        find_gpu_spec("Radeon")


def test_only_a_close_job_name_is_suggested():
    assert did_you_mean("my_dgo", ["my_dog", "portrait"]) == "Did you mean my_dog?"
    assert did_you_mean("landscape", ["my_dog", "portrait"]) == ""
