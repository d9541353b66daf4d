"""The report and the card of whole jobs, in their stores."""

import asyncio
import json
from pathlib import Path
from unittest import mock

import pytest
import requests

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.core.cancellation import StoppedError
from lorapod.core.settings import Settings
from lorapod.formats.output_folder import OutputFolder
from lorapod.formats.records import StoredPreview
from lorapod.models import MODELS
from lorapod.report import push_to_hub
from lorapod.report.summary import LoraFile, TrainingSummary
from lorapod.stores import retention
from lorapod.stores.base import StoreLocation
from lorapod.worker.train import budget, report_files
from tests.support.handler import use_upstream
from tests.support.media import photos
from tests.support.pages import parsed, pictures, read_card, section, texts

pytestmark = pytest.mark.usefixtures("trainer_writes_previews_and_curves")
PUSH = {"device": "cpu", "save": {"push_to_hub": True, "hf_repo_id": "me/cat"}}

TERMINATE_WORKER = "os.kill(int(os.environ['WORKER_PID']), signal.SIGTERM); time.sleep(0.3)"


@pytest.mark.long_but("folder")
def test_the_report_is_beside_the_lora_and_in_the_store_and_a_replay_leaves_it(jobs, any_store):
    first = jobs(any_store, sample_every=3)
    page, card = any_store.read("report.html"), any_store.read("README.md")
    assert texts(section(page, "previews"), ".//figcaption") == ["Base model", "Step 3", "Step 6"]
    assert texts(section(page, "loss"), ".//h3") == ["Validation loss", "Probe loss", "Training loss"]
    assert b"Best: step" not in page
    assert b"validation" not in card
    assert any_store.read(read_card(card)[0]["widget"][0]["output"]["url"])
    assert "url" not in json.loads(any_store.read("result.json"))["report"]
    if any_store.kind == "hf":
        assert {"n/report.html", "n/README.md", "n/result.json"} <= set(any_store.hub.commits["me/loras"][-1])
        assert any_store.read(retention.DONE_KEY)

    before = any_store.versions()
    again = jobs(any_store, sample_every=3)
    assert (again["replayed"], any_store.versions()) == (True, before)
    for result in (first, again):
        report = result["report"]
        assert Path(report["path"]) == Path(result["loras"][0]["path"]).with_name(report["file"])
        assert Path(report["path"]).read_bytes() == page
        assert ("url" in report) == (any_store.kind != "folder")
    if any_store.kind == "s3":
        reply = requests.get(again["report"]["url"], timeout=60)
        assert (reply.content, reply.headers["Content-Type"]) == (page, "text/html")


def test_a_stopped_job_has_a_report_that_only_more_training_replaces(jobs, folder, monkeypatch):
    stop = f"if step == 2: stops.append(True); {TERMINATE_WORKER}"
    assert not jobs(folder, does=stop)["finished"]
    page = folder.read("report.html")
    assert texts(parsed(page), ".//header/p")[1].startswith("Unfinished")
    assert "3 of 6" in texts(parsed(page), ".//dd")

    with monkeypatch.context() as patch:  # stopped before it has read its dataset
        patch.setattr(budget, "begin_writing", mock.AsyncMock(side_effect=StoppedError))
        idle = jobs(folder)
    assert (idle["loras"], idle["report"], folder.read("report.html")) == ([], None, page)
    assert jobs(folder)["finished"]
    assert "6 of 6" in texts(parsed(folder.read("report.html")), ".//dd")
    assert b"for 6 steps" in folder.read("README.md")


def test_a_replay_is_not_given_the_report_of_a_later_attempt(jobs, folder):
    first = jobs(folder)
    stop = f"if step == 8: stops.append(True); {TERMINATE_WORKER}"
    assert not jobs(folder, steps=20, does=stop)["finished"]
    again = jobs(folder)
    assert (again["replayed"], again["loras"], again["report"]) == (True, first["loras"], None)


def test_a_result_from_before_reports_is_replayed_without_one(jobs, folder):
    jobs(folder)
    stored = json.loads(folder.read("result.json"))
    del stored["report"]
    folder.write("result.json", json.dumps(stored).encode())
    folder.write("report.html", None)
    again = jobs(folder)
    assert (again["replayed"], again["report"], again["warnings"]) == (True, None, [])


def test_another_trainer_gets_a_report_without_curves(jobs, monkeypatch, tmp_path):
    use_upstream(monkeypatch, tmp_path / "peer")
    result = jobs()
    page = Path(result["report"]["path"]).read_bytes()
    assert texts(section(page, "loss"), "p") == ["The trainer recorded no loss curves."]
    assert len(pictures(section(page, "dataset"))) == 2
    assert texts(section(page, "previews"), ".//span") == ["not shown"] * 2  # its previews are empty files
    assert Path(result["report"]["path"]).with_name("README.md").exists()


def test_a_report_or_card_that_cannot_be_made_is_a_warning(jobs, folder, make_store, monkeypatch):
    hub = make_store("hf").hub
    for module, name in ((report_files, "report_page"), (report_files, "model_card"), (push_to_hub, "model_card")):
        monkeypatch.setattr(module, name, lambda *args, **options: 1 / 0)
    result = jobs(folder, config=PUSH)
    assert (result["finished"], result["report"], json.loads(folder.read("result.json"))["report"]) == (
        True,
        None,
        None,
    )
    assert sum("division by zero" in warning for warning in result["warnings"]) == 3
    assert (hub.repo("me/cat") / "n.safetensors").exists()


def test_no_secret_reaches_either(jobs, s3, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "s3cr3t-<of>-the-worker")
    data = Path(jobs.params["dataset_path"])
    (data / "0.txt").write_text(f"{'x' * 990} {secret}")
    (data / "1.txt").write_text(f"{secret} from https://me:pass-word@example.com/a?Signature=abcdef")
    (data / "1.png").rename(data / f"{secret}.png")
    (data / "1.txt").rename(data / f"{secret}.txt")
    result = jobs(s3, sample_prompts=None)
    for page in (s3.read("report.html").decode(), s3.read("README.md").decode()):
        assert "[redacted]" in page
        assert not any(part in page for part in ("s3cr3t", "pass-word", "Signature", result["loras"][0]["url"][-20:]))


def test_a_readme_that_the_user_wrote_or_edited_stays(jobs, folder, make_store):
    hub = make_store("hf").hub
    jobs(folder, config=PUSH)
    pushed = hub.repo("me/cat") / "README.md"
    assert hub.validated == [pushed.read_text()]
    assert 'load_lora_weights("me/cat", weight_name="n.safetensors")' in pushed.read_text()
    jobs(folder, config=PUSH, steps=7)
    assert "for 7 steps" in pushed.read_text()

    folder.write("README.md", edited := folder.read("README.md").replace(b"A LoRA", b"My LoRA"))
    pushed.write_text("Mine")
    result = jobs(folder, config=PUSH, steps=8)
    assert (folder.read("README.md"), pushed.read_text()) == (edited, "Mine")
    assert (hub.repo("me/cat") / "n.safetensors").read_bytes() == folder.read("n.safetensors")
    assert sum(f"{folder.url}/n/README.md" in warning for warning in result["warnings"]) == 1
    assert sum("hf://me/cat/README.md was written or edited" in warning for warning in result["warnings"]) == 1


def test_a_card_that_the_hub_refuses_does_not_keep_the_lora_from_it(jobs, folder, make_store):
    hub = make_store("hf").hub
    hub.takes_cards = False
    result = jobs(folder, config=PUSH)
    assert hub.commits["me/cat"] == [["n.safetensors", result["samples"][-1]["file"]]]
    assert any("The model card could not be uploaded to hf://me/cat" in warning for warning in result["warnings"])


@pytest.mark.usefixtures("step_2_is_best")
def test_the_best_save_is_what_is_shown_pushed_and_kept(jobs, s3, make_store):
    hub = make_store("hf").hub
    params = {"config": PUSH, "sample_every": 2, "validation": True, "dataset_path": str(photos(Path("more"), 4))}
    result = jobs(s3, **params)
    assert all("url" in lora for lora in result["loras"] + result["last_loras"])
    best, preview = "n_000000002.safetensors", result["samples"][1]["file"]
    assert hub.commits["me/cat"] == [[best, "n.safetensors", preview, "README.md"]]
    assert sorted(path.name for path in (jobs.disk / "output" / "n").glob("*.safetensors")) == ["n.safetensors", best]
    data, body = read_card((hub.repo("me/cat") / "README.md").read_bytes())
    assert data["widget"] == [{"text": "a cat", "output": {"url": preview}}]
    page = s3.read("report.html")
    for snippet in (*texts(body, ".//pre"), *texts(parsed(page), ".//pre")):
        assert (best in snippet, "n.safetensors" in snippet) == (True, False)
    assert texts(section(page, "previews"), ".//figure[@class='best']") == ["Best: step 2"]
    assert texts(section(page, "loss"), ".//text[@class='best']") == ["Best: step 2"] * 3
    assert jobs(s3, **params, steps=8)["loras"][0]["sha256"] == result["loras"][0]["sha256"]
    assert "8 of 8" in texts(parsed(s3.read("report.html")), ".//dd")


def test_a_public_store_is_refused_before_anything_is_written_unless_it_is_allowed(jobs, s3):
    s3.make_public()
    refused = jobs(s3)
    assert (refused["code"], s3.files(), jobs.launches) == ("invalid_request", {}, 0)
    assert "allow_public_store" in refused["error"]
    assert jobs(s3, allow_public_store=True)["report"]
    before = s3.versions()
    assert jobs(s3, steps=8)["code"] == "invalid_request"
    assert s3.versions() == before


@pytest.mark.long
def test_a_store_that_turns_public_during_training_gets_no_report(jobs, s3):
    async def run():
        job = jobs.start(s3, does=jobs.held_at(3))
        await jobs.until(lambda: jobs.launches)
        s3.make_public()
        Path("go").touch()
        return await job

    result = asyncio.run(run())
    assert (result["finished"], result["report"], s3.read("report.html")) == (True, None, None)
    assert any("Anyone can read the store" in warning for warning in result["warnings"])


@pytest.mark.long
def test_a_push_that_should_be_private_refuses_a_public_repo(jobs, folder, make_store):
    hub = make_store("hf").hub
    hub.repo("me/cat").mkdir(parents=True)
    assert "save.hf_private is true" in jobs(folder, config=PUSH)["error"]
    assert (jobs.launches, hub.commits) == (0, {})


@pytest.mark.parametrize("key", ["qwen_image_edit", "wan22_14b_i2v"])
def test_a_public_push_leaves_out_previews_that_were_made_from_control_images(make_store, key):
    hub = make_store("hf").hub
    model = MODELS[key]
    outputs = OutputFolder(Path("n").absolute(), "n")
    preview = outputs.preview(1, 6, 0, "png")
    preview.parent.mkdir(parents=True)
    preview.write_bytes(b"nearly a training photo")
    (outputs.folder / "n.safetensors").write_bytes(b"lora")
    trained = TrainingSummary(
        name="n",
        model=model,
        process=parse_process(load_preset(model)),
        steps=6,
        loras=[LoraFile(file="n.safetensors")],
        previews=[StoredPreview(file=outputs.key(preview), step=6, prompt="a cat")],
    )
    repo = StoreLocation(kind="hf", root="me/cat", private=False)
    assert asyncio.run(push_to_hub.push(Settings.from_env(), repo, outputs, "here", trained)) == []
    assert hub.commits["me/cat"] == [["n.safetensors", "README.md"]]
    assert "samples/" not in (hub.repo("me/cat") / "README.md").read_text()


@pytest.mark.parametrize(
    ("params", "shows_previews"),
    [
        ({}, True),
        ({"dataset_path": "pairs"}, False),
        ({"sample_prompts": [{"prompt": "a cat", "ctrl_img": "pairs/before/0.png"}]}, False),
    ],
)
def test_a_public_push_of_a_model_that_also_edits_shows_only_generated_previews(
    make_store, trained_job, params, shows_previews
):
    hub = make_store("hf").hub
    photos(Path("pairs/after"))
    photos(Path("pairs/before"), first=2, captions=False)
    job = trained_job("flux2_klein_4b", **params)
    job.write_previews(steps=[4])
    (job.outputs.folder / "n.safetensors").write_bytes(b"lora")
    repo = StoreLocation(kind="hf", root="me/cat", private=False)
    asyncio.run(push_to_hub.push(Settings.from_env(), repo, job.outputs, "here", job.trained))
    (files,) = hub.commits["me/cat"]
    assert any(file.startswith("samples/") for file in files) == shows_previews


def test_a_job_whose_checkpoint_made_room_is_replayed_but_not_trained_again(jobs, folder):
    jobs(folder)
    assert folder.checkpoints() == [6]
    folder.write("resume/000000006.checkpoint", None)
    folder.write(retention.REMOVED_KEY, retention.REMOVED_TEXT)
    assert jobs(folder)["replayed"]
    assert "its checkpoint was deleted to make room" in jobs(folder, steps=8)["error"]
    assert jobs.launches == 1
