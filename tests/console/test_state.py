import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import pytest

from lorapod.client import JobError, load_request
from lorapod.config.request import parse_request
from lorapod.console.dataset import BEFORE, PICTURES, ConsoleDataset
from lorapod.console.dataset_scan import scan_first_dataset
from lorapod.console.form import SettingsForm
from lorapod.console.pages.data import DataPage
from lorapod.console.pages.settings import SettingsPage
from lorapod.console.pages.start import DEMO, StartPage
from lorapod.console.request_text import as_curl, as_yaml
from lorapod.console.state import ConsoleState
from lorapod.core.settings import Settings
from lorapod.models.default_jobs import DEFAULT_JOBS
from tests.support.media import photo, photos

TEXT = 'it\'s $HOME `x` "é"'
FULL_FORM = SettingsForm(
    model="flux_dev",
    trigger_word=TEXT,
    steps="10",
    where="pod",
    pod="H100",
    image="me/lorapod",
    resolution="512, 768",
    sample_prompts="a\nb",
    write_captions=True,
    more="save_every: 5\nrunpod:\n  cloud: community\n",
)


@pytest.fixture
def console_dataset():
    return ConsoleDataset(Path("console/dataset").absolute())


def scan(folder):
    """Return a folder's items by name, and the whole scanned dataset."""
    request = {"model": "flux_dev", "params": {"dataset_path": str(folder)}}
    dataset = scan_first_dataset(Settings.from_env(), request).dataset
    return {item.name: item for item in dataset.items}, dataset


def test_the_yaml_and_the_curl_command_are_the_same_request():
    request = FULL_FORM.to_request({"dataset_path": "/photos"})
    Path("request.yaml").write_text(as_yaml(request, FULL_FORM.target()))
    body = json.loads(shlex.split(as_curl(request, "abc123", "hf://me/photos"))[-1])

    assert load_request("request.yaml") == request
    assert body["input"]["params"] == request["params"] | {"dataset_path": "hf://me/photos", "max_seconds": 10800}
    assert body["policy"]["executionTimeout"] > 10800_000
    assert parse_request(body["input"], {}).params.trigger_word == TEXT


def test_a_job_gives_back_the_settings_that_made_it_and_no_secret():
    request = FULL_FORM.to_request({"dataset_path": "/photos"})
    request["runpod"]["env"] = {"MY_LOGIN": "do not show"}
    status = SimpleNamespace(model="flux_dev", where="pod", endpoint=None, gpu="H100")

    assert SettingsForm.from_job(request, status) == FULL_FORM
    with pytest.raises(JobError, match="could hold secrets"):
        SettingsForm(more="runpod: {env: {A: b}}").to_request({})


@pytest.mark.parametrize("more", ["just words", "a: [", "runpod: 3"])
def test_other_params_that_are_no_yaml_say_so(more):
    with pytest.raises(JobError, match="must be YAML"):
        SettingsForm(more=more).to_request({})


def test_files_of_one_name_are_all_kept_with_their_own_captions(console_dataset):
    for source in (
        shutil.make_archive("one", "zip", photos(Path("a"))),
        "one.zip",
        shutil.make_archive("two", "zip", photos(Path("b"), 1, first=2, captions=False)),
    ):
        console_dataset.add(str(source), PICTURES)
    for upload in (photo(Path("c/0.png"), which=3, caption="a rocket"), photo(Path("d/copy.png"))):
        console_dataset.add_files({Path(file.name): file for file in upload.parent.iterdir()}, PICTURES)

    items, dataset = scan(console_dataset.folder / PICTURES)
    assert {name: item.caption for name, item in items.items()} == {
        "0.png": "picture number 0",
        "1.png": "picture very number 1",
        "copy.png": "",
        "more (2)/0.png": "a rocket",
        "two (2)/0.png": "",
    }
    assert dataset.notes["copy.png"][0] == "This image looks the same as 0.png."


def test_a_second_table_of_captions_leaves_the_first_alone(console_dataset):
    for name in ("a", "b"):
        photo(Path(name, f"{name}.png"))
        Path(name, "metadata.csv").write_text(f"file_name,text\n{name}.png,of {name}\n")
        console_dataset.add(name, PICTURES)

    assert [item.caption for item in scan(console_dataset.folder / PICTURES)[0].values()] == ["of a", "of b"]


def test_start_refuses_a_quote_that_is_not_of_the_settings_as_they_are(laptop):
    state = ConsoleState(laptop.folder / "state/console")
    state.dataset.add("photos", PICTURES)
    state.saved.form = SettingsForm(model="flux_dev", where="endpoint", endpoint="abc123", more="model_path: me/flux")
    with gr.Blocks():
        page = StartPage(state, gr.State())
    shown_offer = list(page.check("start"))[-1][-1]
    assert shown_offer.offer.max_cost_usd == 5

    with pytest.raises(gr.Error, match="has changed"):
        page.start_job(shown_offer, DEMO)
    state.saved.form.max_cost_usd = "1"
    with pytest.raises(gr.Error, match="has changed"):
        page.start_job(shown_offer, "start")
    assert laptop.endpoint.accepted == []


def test_edits_leave_a_jobs_copy_and_the_users_files_alone(console_dataset):
    console_dataset.add(str(photos(Path("mine"), 3)), PICTURES)
    snapshot = console_dataset.snapshot(Path("snapshots"))
    items, _ = scan(console_dataset.folder / PICTURES)
    assert console_dataset.snapshot(Path("snapshots")) == snapshot

    console_dataset.set_caption(items["0.png"], "new")
    console_dataset.set_caption(items["1.png"], "")
    console_dataset.remove("2.png", items["2.png"])

    items, dataset = scan(console_dataset.folder / PICTURES)
    assert [item.caption for item in items.values()] == ["new", ""]
    assert dataset.skipped == []
    assert console_dataset.snapshot(Path("snapshots")) != snapshot
    for folder in (snapshot / PICTURES, "mine"):
        assert [item.caption[:7] for item in scan(folder)[0].values()] == ["picture"] * 3


def test_a_model_that_generates_and_edits_learns_what_the_user_chose(tmp_path):
    state = ConsoleState(tmp_path / "console")
    state.saved.form = SettingsForm(model="flux2_klein_4b", write_captions=True)
    state.dataset.add(str(photos(Path("mine"))), PICTURES)
    with gr.Blocks():
        data = DataPage(state)
        settings = SettingsPage(state, data.checkboxes)

    settings.choose_kind("edit")
    with pytest.raises(JobError, match="An edit needs 'before' images"):
        state.request()
    state.dataset.add(str(photos(Path("old"), first=2, captions=False)), BEFORE)
    request = ConsoleState(state.folder).request()
    grid, kind, before_upload, *_ = data.show()
    assert request["model"] == "flux2_klein_4b"
    assert request["params"].keys() & {"control_path", "caption"} == {"control_path"}
    assert (kind, before_upload["visible"], "as an instruction" in grid) == ("edit", True, True)

    settings.choose_kind("image")
    grid, kind, before_upload, *_ = data.show()
    assert state.request()["model"] == "flux2_klein_4b"
    assert state.request()["params"].keys() & {"control_path", "caption"} == {"caption"}
    assert (kind, before_upload["visible"], "as an instruction" in grid) == ("image", False, False)


@pytest.mark.parametrize(("earlier", "kind"), [("qwen_image_edit", "edit"), ("flux_dev", "image")])
def test_a_change_to_a_model_that_generates_and_edits_keeps_what_is_taught(tmp_path, earlier, kind):
    state = ConsoleState(tmp_path)
    state.saved.form = SettingsForm(model=earlier)
    with gr.Blocks():
        settings = SettingsPage(state, {})
    settings.save_all("flux2_klein_9b", *[None] * (len(settings.inputs) - 1))
    assert (state.saved.form.model, state.saved.kind) == ("flux2_klein_9b", kind)


@pytest.mark.parametrize(
    ("kind", "key", "frames"),
    [("image", "zimage_turbo", ""), ("video", "wan22_14b", "33"), ("edit", "flux2_klein_4b", "")],
)
def test_a_new_console_proposes_the_recommended_model(tmp_path, kind, key, frames):
    state = ConsoleState(tmp_path)
    with gr.Blocks():
        settings = SettingsPage(state, {})
    settings.choose_kind(kind)
    about_model, *_ = settings.show()

    assert (state.saved.form.model, state.saved.form.num_frames) == (key, frames)
    assert f"${DEFAULT_JOBS[key, kind].usd:.2f}" in about_model
    assert "Commercial use is allowed" in about_model


@pytest.mark.parametrize(("key", "takes_photos"), [("wan22_14b", True), ("wan22_14b_i2v", False)])
def test_photos_are_advised_only_for_a_video_model_that_takes_them(tmp_path, key, takes_photos):
    state = ConsoleState(tmp_path)
    state.saved.form = SettingsForm(model=key)
    with gr.Blocks():
        grid, *_ = DataPage(state).show()
    assert ("Use photos" in grid, "no photos" in grid) == (takes_photos, not takes_photos)


def test_the_settings_link_to_both_of_krea_2s_gates(tmp_path):
    state = ConsoleState(tmp_path)
    state.saved.form = SettingsForm(model="krea2")
    with gr.Blocks():
        about_model, *_ = SettingsPage(state, {}).show()
    assert all(f"https://huggingface.co/krea/Krea-2-{name}" in about_model for name in ("Raw", "Turbo"))


def test_a_state_file_of_format_1_opens(tmp_path):
    form = {"model": "wan21_1b", "steps": "7", "where": "endpoint", "endpoint": "abc123", "validation": True}
    (tmp_path / "desk.json").write_text(json.dumps({"format": 1, "form": form, "job": "1-n", "tab": "job"}))
    saved = ConsoleState(tmp_path).saved

    assert saved.form.model_dump(exclude_unset=True) == form
    assert saved.job == "1-n"
    assert saved.tab == "job"
