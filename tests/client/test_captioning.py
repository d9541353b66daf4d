"""`lorapod caption` and `Client.caption`. An endpoint's requests go to the real action, in this process."""

import base64
import io
import signal
import warnings
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from lorapod.client import Client, JobError
from lorapod.client.captioning import places
from lorapod.core.files import atomic_write
from tests.support.footage import shot, write_video
from tests.support.handler import send
from tests.support.intake import inspect
from tests.support.media import photo
from tests.support.terminal import cli_json, run_cli
from tests.worker import test_caption

caption_model = test_caption.caption_model
caption_model_folder = test_caption.caption_model_folder
REMOTE = ["--endpoint", "abc123", "--trigger-word", "ohwx"]


@pytest.fixture
def endpoint(world, caption_model, monkeypatch):
    def status(job_id):
        request = world.queue.accepted[-1]["input"]
        for key, path in world.store.files.items():  # the worker's store is a folder with the same files
            atomic_write(Path("store/_generated", key), path.read_bytes())
        params = request["params"] | {"store": "store"}
        return {"status": "COMPLETED", "output": send(request | {"params": params})}

    monkeypatch.setattr(world.queue, "status", status)
    return world


def captions_in(folder):
    return {item["file"]: item["caption"] for item in inspect(dataset_path=folder)["dataset"]["items"]}


def bench(width):
    return f"ohwx sitting on a bench {width}."


def test_captions_are_written_beside_their_pictures_and_replace_others_only_if_asked(endpoint):
    photo(Path("data/a.png"), (64, 48))
    photo(Path("data/a.jpg"), (72, 48))
    photo(Path("data/trip/é.png"), (80, 48), caption="from a file")
    photo(Path("data/t.png"), (88, 48))
    Path("data/captions.json").write_text('{"t.png": "from a table"}')

    assert "2 items already had a caption" in run_cli("caption", "data", *REMOTE, "--yes").stdout
    written = {"a.png": bench(64), "a.jpg": bench(72)}
    assert captions_in("data") == written | {"trip/é.png": "from a file", "t.png": "from a table"}
    assert cli_json("caption", "data", *REMOTE)["captions"] == {}
    assert len(endpoint.queue.accepted) == 1

    run_cli("caption", "data", *REMOTE, "--yes", "--overwrite")
    assert captions_in("data") == written | {"trip/é.png": bench(80), "t.png": bench(88)}


def test_nothing_is_sent_before_a_yes_and_then_only_small_bare_copies_under_a_cap(endpoint):
    exif = Image.Exif()
    exif[0x010E] = "my home"
    Path("data").mkdir()
    Image.new("RGB", (1600, 1200)).save("data/private name.jpg", exif=exif, comment="my home")
    assert "Cap" in run_cli("caption", "data", *REMOTE, typed="n\n", code=2).stderr
    assert "too low" in run_cli("caption", "data", *REMOTE, "--max-cost-usd", "0.001", "--yes", code=2).stderr
    assert endpoint.queue.accepted == []

    run_cli("caption", "data", *REMOTE, "--max-cost-usd", "0.5", typed="y\n")
    (body,) = endpoint.queue.accepted
    params = body["input"]["params"]
    assert body["policy"]["executionTimeout"] / 3.6e6 * params["usd_per_hour"] <= 0.5
    (content,) = map(base64.b64decode, params["dataset_files"].values())
    assert Image.open(io.BytesIO(content)).size == (768, 576)
    assert b"my home" not in content
    assert "private" not in str(body)


def test_several_datasets_go_through_the_store_and_leave_nothing_in_it(endpoint):
    photo(Path("one/a.png"), (64, 48))
    photo(Path("class/a.png"), (72, 48))
    config = {"datasets": [{"folder_path": "one"}, {"folder_path": "class", "is_reg": True}]}
    params = {"trigger_word": "ohwx", "store": "hf://me/loras", "config": config}
    endpoint.client().caption({"params": params}, endpoint="abc123")
    assert (Path("one/a.txt").read_text(), Path("class/a.txt").read_text()) == (bench(64), "A dog 72.")
    assert endpoint.store.files == {}


def test_an_archives_captions_go_to_a_folder_where_edits_are_kept(endpoint):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.write(photo(Path("a.png"), (64, 48)), "a.png")
    output = run_cli("caption", "photos.zip", *REMOTE, "--yes")
    (file,) = Path("output/captions").glob("photos-*/a.txt")
    assert file.read_text() == bench(64)
    assert f"its captions go to {file.parent.absolute()}" in output.stderr
    file.write_text("edited")
    run_cli("caption", "photos.zip", *REMOTE, "--yes")
    assert file.read_text() == "edited"


def test_a_request_that_is_interrupted_or_never_taken_is_cancelled(world):
    request = {"params": {"dataset_path": photo(Path("data/a.png")).parent}}

    def interrupt(phase):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        world.client().caption(request, endpoint="abc123", on_phase=interrupt)
    with pytest.raises(JobError, match="has not answered"):
        world.client().caption(request, endpoint="abc123")
    assert [job["status"] for job in world.queue.jobs.values()] == ["CANCELLED", "CANCELLED"]


def test_kohyas_folders_keep_their_subjects_and_their_places(endpoint):
    for name in ("img/10_ohwx woman", "img/5_sks dog", "reg/1_woman"):
        photo(Path("data", name, "a.png"), (64, 48))
    output = run_cli("caption", "data", "--endpoint", "abc123", "--store", "hf://me/loras", "--yes", "--out", "new")
    assert str(Path("reg/1_woman/a.txt")) in output.stdout
    assert {file.relative_to("new").as_posix(): file.read_text() for file in Path("new").rglob("*.txt")} == {
        "img/10_ohwx woman/a.txt": "ohwx woman sitting on a bench 64.",
        "img/5_sks dog/a.txt": "sks dog sitting on a bench 64.",
        "reg/1_woman/a.txt": "A dog 64.",
    }


def test_a_picture_in_two_subsets_is_captioned_once(endpoint):
    photo(Path("data/a.png"), (64, 48))
    Path("data/set.toml").write_text("".join(f"[[datasets]]\nimage_directory='.'\nresolution={n}\n" for n in (64, 96)))
    result = cli_json("caption", "data", *REMOTE, "--yes")
    assert (list(result["captions"].values()), result["folders"]) == ([bench(64)], [str(Path("data").absolute())])
    assert not any("no new caption" in warning for warning in result["warnings"])


def test_a_long_videos_captions_are_written_beside_it(endpoint):
    write_video(Path("walk.mp4"), shot(0, 18) + shot(1, 9))
    run_cli("caption", "walk.mp4", "--model", "wan21_1b", "--num-frames", "9", *REMOTE, "--yes")
    items = inspect("wan21_1b", dataset_path="walk.mp4", num_frames=9)["dataset"]["items"]
    assert [item["caption"] for item in items] == [bench(96)] * 3


@pytest.mark.parametrize("can_delete", [True, False])
def test_a_kill_cancels_the_request_and_deletes_or_names_its_uploads(world, monkeypatch, can_delete):
    photo(Path("one/a.png"))
    photo(Path("two/a.png"))
    monkeypatch.setattr(world.queue, "status", lambda _: signal.raise_signal(signal.SIGTERM))
    if not can_delete:
        monkeypatch.setattr(places, "remove_uploads", lambda *_: False)
    flags = ["--reg", "two", "--store", "hf://me/loras", "--yes"]
    with warnings.catch_warnings(action="always"):
        output = run_cli("caption", "one", *REMOTE, *flags, code=130)
    assert [job["status"] for job in world.queue.jobs.values()] == ["CANCELLED"]
    assert len(world.store.files) == (0 if can_delete else 2)
    assert all(key in output.stderr for key in world.store.files)


def test_a_pod_and_a_computer_without_a_gpu_are_refused_with_the_fix(world):
    photo(Path("data/a.png"))
    assert "pass --endpoint" in run_cli("caption", "data", "--pod", "auto", code=2).stderr
    assert "pass --endpoint" in run_cli("caption", "data", code=1).stderr


@pytest.mark.long
def test_this_computer_runs_the_model_in_a_process(caption_model_folder, monkeypatch):
    monkeypatch.setenv("LORAPOD_CAPTION_MODEL", str(caption_model_folder))
    photo(Path("data/a.png"))
    result = Client("home").caption({"params": {"dataset_path": "data", "trigger_word": "ohwx"}})
    assert result["captions"] == {str(Path("data/a.txt").absolute()): Path("data/a.txt").read_text()}
    assert Path("data/a.txt").read_text().startswith("ohwx")
