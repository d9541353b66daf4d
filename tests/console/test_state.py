import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import pytest

from lorapod.client import JobError, load_request
from lorapod.config.request import parse_request
from lorapod.console.dataset import PICTURES, ConsoleDataset
from lorapod.console.dataset_scan import survey
from lorapod.console.form import Form, as_curl, as_yaml
from lorapod.console.pages.start import DEMO, StartPage
from lorapod.console.state import ConsoleState
from lorapod.core.settings import Settings
from tests.support.media import photo, photos

TEXT = 'it\'s $HOME `x` "é"'
FULL = Form(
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
def collection():
    return ConsoleDataset(Path("desk/dataset").absolute())


def seen(folder):
    dataset = survey(Settings.from_env(), {"model": "flux_dev", "params": {"dataset_path": str(folder)}}).dataset
    return {item.name: item for item in dataset.items}, dataset


def test_the_yaml_and_the_curl_command_are_the_same_request():
    request = FULL.request({"dataset_path": "/photos"})
    Path("request.yaml").write_text(as_yaml(request, FULL.place()))
    body = json.loads(shlex.split(as_curl(request, "abc123", "hf://me/photos"))[-1])

    assert load_request("request.yaml") == request
    assert body["input"]["params"] == request["params"] | {"dataset_path": "hf://me/photos", "max_seconds": 10800}
    assert body["policy"]["executionTimeout"] > 10800_000
    assert parse_request(body["input"], {}).params.trigger_word == TEXT


def test_a_job_gives_back_the_settings_that_made_it_and_no_secret():
    request = FULL.request({"dataset_path": "/photos"})
    request["runpod"]["env"] = {"MY_LOGIN": "do not show"}

    assert Form.of(request, SimpleNamespace(model="flux_dev", where="pod", endpoint=None, gpu="H100")) == FULL
    with pytest.raises(JobError, match="could hold secrets"):
        Form(more="runpod: {env: {A: b}}").request({})


@pytest.mark.parametrize("more", ["just words", "a: [", "runpod: 3"])
def test_other_params_that_are_no_yaml_say_so(more):
    with pytest.raises(JobError, match="must be YAML"):
        Form(more=more).request({})


def test_files_of_one_name_are_all_kept_with_their_own_captions(collection):
    for source in (
        shutil.make_archive("one", "zip", photos(Path("a"))),
        "one.zip",
        shutil.make_archive("two", "zip", photos(Path("b"), 1, first=2, captions=False)),
    ):
        collection.add(str(source), PICTURES)
    for drop in (photo(Path("c/0.png"), which=3, caption="a rocket"), photo(Path("d/copy.png"))):
        collection.add_files({Path(file.name): file for file in drop.parent.iterdir()}, PICTURES)

    items, dataset = seen(collection.folder / PICTURES)
    assert {name: item.caption for name, item in items.items()} == {
        "0.png": "picture number 0",
        "1.png": "picture very number 1",
        "copy.png": "",
        "more (2)/0.png": "a rocket",
        "two (2)/0.png": "",
    }
    assert dataset.notes["copy.png"][0] == "Looks the same as 0.png."


def test_a_second_table_of_captions_leaves_the_first_alone(collection):
    for name in ("a", "b"):
        photo(Path(name, f"{name}.png"))
        Path(name, "metadata.csv").write_text(f"file_name,text\n{name}.png,of {name}\n")
        collection.add(name, PICTURES)

    assert [item.caption for item in seen(collection.folder / PICTURES)[0].values()] == ["of a", "of b"]


def test_start_refuses_a_quote_that_is_not_of_the_settings_as_they_are(laptop):
    desk = ConsoleState(laptop.folder / "state/console")
    desk.collection.add("photos", PICTURES)
    desk.kept.form = Form(where="endpoint", endpoint="abc123", more="model_path: me/flux")
    with gr.Blocks():
        page = StartPage(desk, gr.State())
    quoted = list(page.check("start"))[-1][-1]
    assert quoted[0].max_cost_usd == 5

    with pytest.raises(gr.Error, match="has changed"):
        page._start(quoted, DEMO)
    desk.kept.form.max_cost_usd = "1"
    with pytest.raises(gr.Error, match="has changed"):
        page._start(quoted, "start")
    assert laptop.endpoint.accepted == []


def test_edits_leave_a_jobs_copy_and_the_users_files_alone(collection):
    collection.add(str(photos(Path("mine"), 3)), PICTURES)
    frozen, (items, _) = collection.frozen(Path("shelf")), seen(collection.folder / PICTURES)
    assert collection.frozen(Path("shelf")) == frozen

    collection.set_caption(items["0.png"], "new")
    collection.set_caption(items["1.png"], "")
    collection.remove("2.png", items["2.png"])

    items, dataset = seen(collection.folder / PICTURES)
    assert ([item.caption for item in items.values()], dataset.skipped) == (["new", ""], [])
    assert collection.frozen(Path("shelf")) != frozen
    for folder in (frozen / PICTURES, "mine"):
        assert [item.caption[:7] for item in seen(folder)[0].values()] == ["picture"] * 3


def test_the_desk_of_format_1_opens(tmp_path):
    form = {"model": "wan21_1b", "steps": "7", "where": "endpoint", "endpoint": "abc123", "validation": True}
    (tmp_path / "desk.json").write_text(json.dumps({"format": 1, "form": form, "job": "1-n", "tab": "job"}))
    kept = ConsoleState(tmp_path).kept

    assert (kept.form.model_dump(exclude_unset=True), kept.job, kept.tab) == (form, "1-n", "job")
