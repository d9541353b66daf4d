"""Request files, as people save them."""

import json
import os
from pathlib import Path

import pytest

from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.request_file import IgnoredKeyWarning, load_request
from lorapod.config.job_file import load_job
from lorapod.config.samples import previews_of
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.models import MODELS
from tests.support import ROOT

REQUEST = {
    "model": "flux_dev",
    "params": {"trigger_word": "2024-01-02", "learning_rate": 1e-4, "sample_prompts": ["a café // at ${dusk}"]},
    "runpod": {"gpu": "H100"},
}
YAML = """\
model: flux_dev  # the base
params:
  trigger_word: 2024-01-02
  learning_rate: 1e-4
  sample_prompts:
    - a café // at ${dusk}
runpod: {gpu: H100}
"""
JOB = """\
job: extension
config:
  name: my_lora
  process:
    - type: sd_trainer
      training_folder: loras
      trigger_word: ${TRIGGER}
      performance_log_every: 1000
      network: {type: lora, linear: 8}
      datasets:
        - {folder_path: /data/me, cache_latents_to_disk: true, resolution: [512, 768]}
        - {folder_path: /data/class, is_reg: true}
      train: {steps: 300, lr: 4e-4, train_unet: true, train_text_encoder: false, optimizer: adamw8bit}
      model: {name_or_path: black-forest-labs/FLUX.1-schnell, is_flux: true, quantize: true}
      sample: {prompts: ["[trigger] by [name] --w 768"]}
meta: {name: "[name]"}
"""


def saved(text, name="request.yaml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


def draft_of(path):
    return TrainingDraft(Settings.from_env(), load_request(path), None, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.yaml", YAML),
        ("r.yml.txt", "---\n" + YAML.replace("\n", "\r\n")),
        ("r.JSON", "// mine\n" + json.dumps(REQUEST, indent="\t", ensure_ascii=False)),
        ("r.json", json.dumps({"input": REQUEST})),
        ("r", json.dumps(REQUEST)),
    ],
    ids=["yaml", "notepad", "json", "body", "no suffix"],
)
def test_a_request_reads_the_same_however_it_is_saved(name, text, encoding):
    assert load_request(saved(text, name, encoding)) == REQUEST


def test_what_is_beside_the_input_of_a_posted_body_is_named():
    body = {"input": {"model": "flux_dev"}, "policy": {"ttl": 1}, "runpod": {"gpu": "H100"}}
    with pytest.warns(IgnoredKeyWarning, match=r"^policy is ignored, because it is outside the input"):
        assert load_request(saved(json.dumps(body))) == {"model": "flux_dev", "runpod": {"gpu": "H100"}}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("key", [None, *MODELS])
def test_a_job_file_means_what_it_does_to_the_trainer_with_nothing_of_our_preset(monkeypatch, key):
    def meaning(process):
        previews = previews_of(draft.job.model, process)
        values = process.model_dump(exclude={"training_folder"})
        for dataset in values["datasets"]:
            dataset["folder_path"] = os.path.abspath(dataset["folder_path"])  # noqa: PTH100
        return own_keys(values, process), previews

    def own_keys(values, section):
        if isinstance(section, list):
            return [own_keys(*pair) for pair in zip(values, section, strict=True)]
        if not hasattr(type(section), "model_fields"):
            return values
        return {k: own_keys(values[k], getattr(section, k)) for k in type(section).model_fields if k in values}

    monkeypatch.setenv("TRIGGER", "ohwx")
    path = ROOT / "presets" / f"{key}.yaml" if key else saved(JOB)
    draft, (process,) = draft_of(path), load_job(path).processes
    ours, theirs = meaning(draft.job.process), meaning(process)
    theirs[0]["model"]["arch"] = theirs[0]["model"]["arch"] or "flux"
    assert (draft.job.model.key, ours) == (key or "flux_schnell", theirs)


def test_a_job_file_gives_its_name_its_folder_and_a_runpod_block(monkeypatch):
    monkeypatch.setenv("TRIGGER", "ohwx")
    with pytest.warns(IgnoredKeyWarning, match=r"train\.stpes .* is ignored\. Did you mean steps"):
        request = load_request(saved(JOB.replace("steps:", "stpes:") + "runpod: {gpu: H100}"))
    assert request.pop("runpod") == {"gpu": "H100"}
    draft = TrainingDraft(Settings.from_env(), request, None, {})
    assert (draft.job.name, draft.out, draft.job.params.output_path) == ("my_lora", Path("loras").absolute(), None)
    assert previews_of(draft.job.model, draft.job.process)[0].prompt == "ohwx by my_lora"


def test_a_job_files_name_in_any_letters_becomes_a_lasting_one_of_its_own(monkeypatch):
    def name_for(name):
        with pytest.warns(IgnoredKeyWarning, match="The job was renamed to "):
            return draft_of(saved(JOB.replace("my_lora", name))).job.name

    monkeypatch.setenv("TRIGGER", "ohwx")
    names = [name_for(name) for name in ("my lora", "café", "猫_v1", "犬_v1", "Луна", "Луна")]
    assert [name.partition("-")[0] for name in names] == ["my_lora", "cafe", "v1", "v1", "lora", "lora"]
    assert (names[2] != names[3], names[4]) == (True, names[5])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.yaml", "", "r.yaml is not a request"),
        ("r.yaml", "- flux_dev", "r.yaml is not a request"),
        ("r.yaml", YAML.replace("  ", "\t"), "r.yaml is not valid YAML: fix line 1"),
        ("r.json", '{"model":\n"flux_dev",}', "r.json cannot be parsed.* line 2"),
        ("r.yaml", "steps: 5", "steps is outside params. Move it to params.steps"),
        ("r.yaml", "params: {lr: 1}", "Did you mean learning_rate"),
        ("r.yaml", "params: {trigger_word: false}", "trigger_word must be text"),
        ("r.yaml", "params: {config: {training_folder: [a]}}", "training_folder must be the path of a folder"),
        ("r.yaml", "action: cleanup", "action is cleanup, but only train"),
        ("r.yaml", JOB.replace("TRIGGER", "UNSET"), r"uses \${UNSET}, which is not set"),
        ("r.yaml", JOB.replace("job: extension\n", ""), "only 'job: extension' is supported"),
        ("r.yaml", JOB.replace("encoder: false", "encoder: true"), "train_text_encoder is not supported"),
        ("r.yaml", JOB.replace("is_flux: true", "arch: unheard_of"), "model.arch must be one of"),
        ("r.yaml", JOB.replace("- type", "- &p\n      type").replace("meta", "    - *p\nmeta"), "has 2 processes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_file_is_named(monkeypatch, name, text, message):
    monkeypatch.setenv("TRIGGER", "ohwx")
    with pytest.raises(JobError, match=message):
        draft_of(saved(text, name))


def test_a_file_that_is_missing_or_in_a_code_page_is_named():
    with pytest.raises(JobError, match=r"typo\.yaml cannot be read"):
        load_request("typo.yaml")
    with pytest.raises(JobError, match="save it as UTF-8"):
        load_request(saved(YAML, encoding="cp1252"))
