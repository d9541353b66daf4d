"""`lorapod publish`, through huggingface_hub and the stand-in for the Hub."""

from pathlib import Path

import pytest

from lorapod.client import Client, JobError
from lorapod.data.default_samples import DRIFT_PROMPT
from tests.support.hub import READ_TOKEN, REPOS_TOKEN
from tests.support.laptop import steps_in
from tests.support.media import photos
from tests.support.pages import read_card, texts
from tests.support.scores import use_stand_in_encoder
from tests.support.terminal import cli_json, run_cli
from tests.support.weights import model_folder

pytestmark = pytest.mark.parametrize("laptop", ["folder"], indirect=True)
CAPTION = "my neighbour Private at home"


@pytest.fixture
def the_hub(laptop, make_store):
    return make_store("hf").hub


def train(laptop, **params):
    for path in (laptop.folder / "photos").glob("*.txt"):
        path.write_text(f"{CAPTION} {path.stem}")
    job = laptop.submit("local", trigger_word="ohwx", sample_every=2, **params)
    assert job.wait(300).state == "finished", job.status.detail
    return job


def test_a_save_goes_to_a_private_repo_with_its_own_card_and_no_caption(laptop, the_hub, monkeypatch):
    use_stand_in_encoder(monkeypatch)
    job = train(laptop, sample_prompts=None)
    assert job.status.result["samples"][-1]["prompt"] == DRIFT_PROMPT  # which is not published

    output = run_cli("publish", "n", "--step", "4", "--repo", "me/cat")

    assert "Step 4 of n is in the private repo" in output.stdout
    assert "me/cat" in the_hub.private
    repo = the_hub.repo("me/cat")
    ((lora, *previews, card),) = the_hub.commits["me/cat"]
    assert (lora, steps_in(repo / lora), card) == ("n_000000004.safetensors", 4, "README.md")
    assert [(repo / preview).read_text() for preview in previews] == ["4 0", "4 1"]
    data, body = read_card((repo / card).read_bytes())
    assert [entry["output"]["url"] for entry in data["widget"]] == previews
    assert f'load_lora_weights("me/cat", weight_name="{lora}")' in texts(body, ".//pre")[0]
    assert 'prompt="ohwx"' in texts(body, ".//pre")[0]
    assert "for 4 steps" in (repo / card).read_text()
    assert "Private" not in (repo / card).read_text()
    assert str(laptop.folder.parent) not in (repo / card).read_text()
    assert "/path/to/" in (repo / card).read_text()


def test_nothing_of_the_users_is_replaced_or_made_public_without_a_flag(laptop, the_hub):
    train(laptop)
    repo = the_hub.repo("me/cat")
    repo.mkdir(parents=True)
    (repo / "n.safetensors").write_text("another LoRA")
    (repo / "README.md").write_text("Mine")

    assert "pass --public" in run_cli("publish", "--repo", "me/cat", code=2).stderr
    assert "pass --replace" in run_cli("publish", "--repo", "me/cat", "--public", code=1).stderr
    assert the_hub.commits == {}

    result = cli_json("publish", "--repo", "me/cat", "--public", "--replace", "--no-previews")
    assert (result["step"], result["private"], result["files"]) == (6, False, ["n.safetensors"])
    assert (steps_in(repo / "n.safetensors"), (repo / "README.md").read_text()) == (6, "Mine")
    assert len(result["warnings"]) == 2


@pytest.mark.long
def test_own_prompts_are_shown_and_a_private_repo_stays_private(laptop, the_hub, monkeypatch):
    job = train(laptop)
    monkeypatch.setenv("HF_TOKEN", REPOS_TOKEN)
    job.publish("me/cat", step=2)
    again = job.publish("me/cat", step=2, public=True)
    assert again["private"]
    assert ["still private" in warning for warning in again["warnings"]] == [True]
    data, _ = read_card((the_hub.repo("me/cat") / "README.md").read_bytes())
    assert [entry["text"] for entry in data["widget"]] == ["a cat"]
    assert not job.publish("me/dog", public=True)["private"]
    assert the_hub.private == {"me/cat"}


@pytest.mark.long
def test_a_bad_repo_or_token_is_refused_with_its_fix(laptop, the_hub, monkeypatch):
    job = train(laptop)
    with pytest.raises(JobError, match='must have the form "owner/name"'):
        job.publish("cat")
    for token, cause in (("", "this computer has none"), ("unknown", "does not know"), (READ_TOKEN, "HTTP 403")):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(JobError, match=f"{cause}.*settings/tokens.*HF_TOKEN"):
            job.publish("me/cat")
    assert not the_hub.repo("me/cat").exists()


@pytest.mark.long
def test_the_jobs_store_is_refused_as_the_repo(laptop, the_hub):
    job = train(laptop, store="hf://me/loras")
    with pytest.raises(JobError, match="is the job's store"):
        job.publish("Me/Loras", public=True)
    assert job.publish("me/cat", step=2)["files"][0] == "n_000000002.safetensors"


def test_the_previews_of_an_edit_stay_out_of_even_a_private_repo(laptop, the_hub, monkeypatch):
    laptop.train_here()
    monkeypatch.setenv("LORAPOD_PARAM_MODEL_PATH", str(model_folder(Path("edit").absolute(), "qwen_image_edit")))
    request = laptop.request(control_path=str(photos(Path("before").absolute(), first=2, captions=False)))
    client = Client()
    job = client.submit(client.prepare(request | {"model": "qwen_image_edit"}))
    assert job.wait(300).result["samples"]

    job.publish("me/edit")

    assert the_hub.commits["me/edit"] == [["n.safetensors", "README.md"]]
