"""A tab's settings: how they become a request, what survives a change or a restart, and what a job gives back."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from lorapod.client import Client, JobError, load_request
from lorapod.config.request import parse_request
from lorapod.console.dataset import ConsoleDataset
from lorapod.console.draft import Draft
from lorapod.console.drafts import MAX_DRAFTS, Drafts
from lorapod.console.request_text import as_curl, as_yaml
from lorapod.core import advice
from tests.support.media import clip, photo

TEXT = 'it\'s $HOME `x` "é"'
PROMPTS = ["a cat?style=oil", "like https://example.com/cat?style=oil&size=2"]
TOKEN = "hf_" + "a1" * 17
SIGNED_LINK = "https://example.com/a.safetensors?X-Amz-Signature=c0ffee"
FULL_FORM = {
    "model": "flux_dev",
    "trigger_word": TEXT,
    "steps": "10",
    "where": "pod",
    "pod": "H100",
    "image": "me/lorapod",
    "resolution": "512, 768",
    "sample_prompts": "\n".join(PROMPTS),
    "from_lora": "https://example.com/1?type=Model&format=SafeTensor",
    "write_captions": True,
    "more": "default_caption: why?style=oil\nrunpod:\n  cloud: community\n",
}


@pytest.fixture(autouse=True)
def console_wording():
    with advice.wording_for(advice.CONSOLE):
        yield


@pytest.fixture
def dataset():
    dataset = ConsoleDataset(Path("console/dataset").absolute())
    add(dataset, photo(Path("a.png")))
    return dataset


def add(dataset, path, **options):
    with path.open("rb") as file:
        dataset.add_files([(path.name, file)], **options)


def draft_with(**fields):
    draft = Draft()
    draft.update(fields)
    return draft


def job_of(request, where="pod"):
    return SimpleNamespace(request=request, status=SimpleNamespace(model=request["model"], where=where, endpoint=None))


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        *[("steps", text, 1000) for text in ("1,000", "1 000", "1'000", " 1000 ", "1e3")],
        *[("learning_rate", text, 1e-4) for text in ("0,0001", "1e-4", ".0001", "1,0e-4")],
        ("learning_rate", "0,001", 1e-3),
        *[("max_cost_usd", text, 2.5) for text in ("$2.50", "2,50", "2.5 $")],
        *[("resolution", text, [512, 768]) for text in ("512,768", "512 768", "512, 768,")],
        ("resolution", "1,024", [1024]),
        ("resolution", "512,1,024", [512, 1024]),
        ("seed", "0", 0),
    ],
)
def test_numbers_are_read_as_people_type_them(dataset, field, text, value):
    assert draft_with(where="pod", **{field: text}).request(dataset)["params"][field] == value


@pytest.mark.parametrize(
    ("field", "text", "words"),
    [
        ("steps", "2.000", "write either 2000 or 2"),
        ("steps", "1,5", '"Steps" must be a whole number'),
        ("steps", "1", '"Steps" is 1'),
        ("max_cost_usd", "1.000,50", "Write decimals with a point"),
        ("max_cost_usd", "$", '"Spending cap" must be'),
        ("learning_rate", "1e999", '"Learning rate" must be'),
        ("resolution", "512x512", '"Resolution" must be'),
        ("num_frames", "many", '"Frames from each clip" must be'),
        ("name", "my cat", '"Name" must be'),
        ("pod", ", ,", '"GPU" must'),
        ("from_lora", "https://example.com/a_high_noise.safetensors", "Give both files"),
        *[("more", text, "must be YAML") for text in ("just words", "a: [", "runpod: 3")],
        ("more", "runpod: {env: {A: b}}", "could hold secrets"),
        ("more", "save_every: often", 'save_every in "Other params" must be'),
        ("more", "config: {train: {lr: x}}", 'config.train.lr in "Other params" must be'),
        ("more", "runpod: {cloud: x}", 'runpod.cloud in "Other params" must be'),
    ],
)
def test_a_bad_value_is_its_own_fields_problem_and_leaves_the_sizes(dataset, field, text, words):
    add(dataset, clip(Path("b.mp4")))
    draft = draft_with(kind="video", where="pod", **{field: text})

    (name, message), *others = draft.problems().items()

    assert (name, others) == (field, [])
    assert words in message
    assert "params." not in message
    assert draft.sizes(dataset) == {"resolution": [632], "num_frames": 33}
    with pytest.raises(JobError) as refusal:
        draft.request(dataset)
    assert str(refusal.value) == message


def test_each_kind_keeps_its_model_and_sizes(dataset):
    draft = draft_with(model="wan21_1b", resolution="480", num_frames="49", steps="7")

    draft.choose_model("flux_dev")
    assert draft.request(dataset)["params"].keys() == {"dataset_path", "steps", "skip_bad_files"}
    draft.choose_kind("video")
    assert (draft.model.key, draft.sizes(dataset)) == ("wan21_1b", {"resolution": [480], "num_frames": 49})
    draft.choose_kind("image")
    assert draft.model.key == "flux_dev"


def test_a_video_models_defaults_follow_the_dataset(dataset):
    draft = draft_with(kind="video")
    assert draft.sizes(dataset) == {"resolution": [512, 768, 1024], "num_frames": 1}

    add(dataset, clip(Path("b.mp4")))
    assert draft.request(dataset)["params"].items() >= {"resolution": 632, "num_frames": 33}.items()
    draft.update({"num_frames": "49"})
    assert draft.sizes(dataset) == {"resolution": [632], "num_frames": 49}


def test_a_field_that_does_not_apply_is_not_sent_and_not_forgotten(dataset):
    draft = draft_with(where="local", store="hf://me/loras", max_cost_usd="much")
    assert not draft.request(dataset)["params"].keys() & {"store", "max_cost_usd"}

    draft.update({"where": "endpoint"})
    assert (draft.form.store, list(draft.problems())) == ("hf://me/loras", ["max_cost_usd", "endpoint"])


def test_a_model_that_generates_and_edits_learns_what_the_user_chose(dataset):
    draft = draft_with(model="flux2_klein_9b", write_captions=True)
    draft.choose_kind("edit")
    with pytest.raises(JobError, match="An edit needs 'before' images"):
        draft.request(dataset)
    add(dataset, photo(Path("old/a.png"), which=2), role="before")

    for kind, param in [("edit", "control_path"), ("image", "caption")]:
        draft.choose_kind(kind)
        request = draft.request(dataset)
        assert request["model"] == "flux2_klein_9b"
        assert request["params"].keys() & {"control_path", "caption"} == {param}


@pytest.mark.parametrize(("earlier", "kind"), [("qwen_image_edit", "edit"), ("flux_dev", "image")])
def test_a_change_to_a_model_that_generates_and_edits_keeps_what_is_taught(earlier, kind):
    draft = draft_with(model=earlier)
    draft.choose_model("flux2_klein_9b")
    assert (draft.model.key, draft.kind) == ("flux2_klein_9b", kind)


def test_the_saved_default_model_counts_until_the_user_chooses(monkeypatch):
    drafts = Drafts(Path("desk.json"))
    assert drafts.of("a").model.key == "zimage_turbo"

    monkeypatch.setenv("LORAPOD_MODEL", "wan21_1b")
    draft = drafts.of("a")
    assert (draft.kind, draft.model.key) == ("video", "wan21_1b")
    draft.choose_kind("edit")
    assert draft.model.key == "flux2_klein_4b"


def test_the_yaml_and_the_curl_command_are_the_same_whole_request(dataset):
    draft = draft_with(**FULL_FORM)
    request = draft.request(dataset)
    Path("request.yaml").write_text(as_yaml(request, draft.target()))
    body = json.loads(shlex.split(as_curl(request, "abc123", "hf://me/photos"))[-1])

    assert request["params"]["sample_prompts"] == PROMPTS
    assert load_request("request.yaml") == request
    assert body["input"]["params"] == request["params"] | {"dataset_path": "hf://me/photos", "max_seconds": 10800}
    assert body["policy"]["executionTimeout"] > 10800_000
    assert parse_request(body["input"], {}).params.trigger_word == TEXT


def test_no_secret_is_copied_or_stored(dataset):
    drafts = Drafts(Path("desk.json"))
    with drafts.editing("a") as draft:
        draft.update({"kind": "video", "from_lora": SIGNED_LINK})
        prompts = f"{TOKEN}\nhttps://me:c0ffee@example.com/?style=oil&token=c0ffee"
        draft.update({"kind": "image", "sample_prompts": prompts, "more": f"model_path: {SIGNED_LINK}"})
    request = drafts.of("a").request(dataset)

    assert request["params"]["model_path"] == SIGNED_LINK
    texts = [Path("desk.json").read_text(), as_yaml(request, {}), as_curl(request, "", None)]
    for text in map(str, texts):
        assert (TOKEN in text, "c0ffee" in text, "?style=oil" in text) == (False, False, True)
    assert Drafts(Path("desk.json")).of("a").problems().keys() == {"sample_prompts", "more"}


def test_tabs_keep_their_own_drafts_over_a_restart():
    drafts = Drafts(Path("desk.json"))
    with drafts.editing("a") as draft:
        draft.update(FULL_FORM)
    with drafts.editing("b") as second:
        assert second == draft
        second.update({"steps": "20"})
    drafts.remember_page("/history")

    drafts = Drafts(Path("desk.json"))
    assert [drafts.of(tab) for tab in "abc"] == [draft, second, second]
    assert drafts.last_page == "/history"

    for number in range(MAX_DRAFTS):
        assert drafts.of(f"tab-{number}") == second
        drafts.of("a")
    stored_tabs = json.loads(Path("desk.json").read_text())["by_tab"]
    assert (len(stored_tabs), "a" in stored_tabs, "b" in stored_tabs) == (MAX_DRAFTS, True, False)


def test_format_1_opens_at_its_job_and_a_damaged_file_at_the_defaults():
    form = {"model": "wan21_1b", "steps": "7", "where": "endpoint", "endpoint": "abc123", "validation": True}
    Path("desk.json").write_text(json.dumps({"format": 1, "form": form, "job": "1-n", "tab": "job"}))
    drafts = Drafts(Path("desk.json"))
    assert drafts.of("a").form.model_dump(exclude_unset=True) == form
    assert (drafts.of("a").kind, drafts.last_page) == ("video", "/jobs/1-n")

    Path("desk.json").write_text("{")
    assert Drafts(Path("desk.json")).last_page is None


def test_a_job_gives_back_the_settings_that_made_it_and_no_secret(dataset):
    draft = draft_with(**FULL_FORM)
    request = draft.request(dataset)
    request["runpod"] |= {"gpu": "H100", "env": {"MY_LOGIN": "do not show"}}

    assert Draft.from_job(job_of(request), draft) == (draft, [])


def test_each_setting_that_a_job_changes_is_told():
    current = draft_with(where="pod", pod="A100", steps="500", max_cost_usd="2")

    draft, changes = Draft.from_job(job_of({"model": "flux_dev", "params": {"name": "n", "seed": 7}}), current)

    assert draft.target() == {"pod": "auto"}
    assert changes == [
        "Model: from Z-Image-Turbo to FLUX.1 [dev]",
        "Steps: from 500 to the default",
        "Spending cap: from $2 to automatic",
        "Seed: from the default to 7",
        "Leave out damaged files: from on to off",
        "GPU: from A100 to auto",
    ]
    assert Draft.from_job(job_of({"model": "flux_dev"}, "local"), current)[0].form.max_cost_usd == "2"


def test_a_job_keeps_the_gpus_that_were_asked_for_and_is_the_same_job_on_others(laptop):
    offers = {pod: Client().prepare(laptop.request(), pod=pod) for pod in ("auto", "H100")}

    for pod, offer in offers.items():
        assert Draft.from_job(job_of(offer.asked), Draft())[0].target() == {"pod": pod}
    assert offers["auto"].digest == offers["H100"].digest


def test_a_value_that_is_set_twice_or_a_store_that_is_no_address_is_marked():
    problems = draft_with(where="pod", steps="500", more="steps: 9", store="foo").problems()
    assert 'also set by "Steps"' in problems["more"]
    assert "hf://" in problems["store"]


def test_other_params_that_are_only_written_differently_are_no_change():
    job = job_of({"model": "flux_dev", "params": {"config": {"device": "cpu"}}})
    _, changes = Draft.from_job(job, draft_with(more="config: {device: cpu}"))
    assert not any("Other params" in change for change in changes)
