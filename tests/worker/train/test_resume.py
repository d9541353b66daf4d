"""A job that is sent again, each time to a worker with an empty disk."""

import asyncio
import hashlib
import json
import os
import shutil
import urllib.request
from pathlib import Path

import pytest

from lorapod.worker.storage import lease
from lorapod.worker.train import captions, dataset
from tests.support import lora_headers
from tests.support.handler import use_upstream
from tests.support.media import photo, photos
from tests.support.s3 import KEY_ID, SECRET
from tests.support.weights import model_folder


def steps_and_replay(result):
    """Assert that the job succeeded, and return its first step, its last step and whether it was replayed."""
    assert result["status"] == "success", result
    return result["resumed_from_step"], result["steps_done"], result["replayed"]


def conflict(result):
    """Assert that the job was refused as a conflict, and return the message."""
    assert result.get("code") == "conflict", result
    assert result["job_name"] == "n", result
    return result["error"]


def test_everything_lands_in_the_store_and_a_second_sending_changes_nothing(jobs, any_store):
    first = jobs(any_store)
    assert steps_and_replay(first) == (0, 6, False)
    assert first["store"] == any_store.url
    assert first["finished"] is True
    files = any_store.files()
    assert {"n.safetensors", "config.yaml", "log.txt", "result.json", "resume/000000006.checkpoint"} <= files.keys()
    assert [sample["step"] for sample in first["samples"]] == [0, 6]
    assert b"Stored step 6" in files["log.txt"]
    stored = json.loads(files["result.json"])
    assert stored["format"] == 2
    assert stored["loras"][0]["sha256"] == first["loras"][0]["sha256"]
    assert b"Signature" not in files["result.json"]
    assert [path.name for path in jobs.disk.glob("output/n/*") if "0000" in path.name or path.name == "resume"] == []

    again = jobs(any_store)
    assert steps_and_replay(again) == (6, 6, True)
    assert jobs.launches == 1
    assert any_store.files() == files
    assert again["loss"] == first["loss"]
    for result in (first, again):
        for entry in result["loras"] + result["samples"]:
            assert files[entry["file"]] == Path(entry["path"]).read_bytes()
            assert hashlib.sha256(files[entry["file"]]).hexdigest() == entry["sha256"]
            assert ("url" in entry) == (any_store.kind != "folder")
            assert Path(entry["path"]).is_relative_to(any_store.url) == (any_store.kind == "folder")


@pytest.mark.long_but("folder")
def test_it_resumes_after_a_failure_and_with_more_steps(jobs, any_store):
    assert "The save of step 4 is in" in jobs.unfinished(any_store, sample_every=2)["error"]
    assert json.loads(any_store.read("result.json"))["code"] == "gpu"
    result = jobs(any_store, sample_prompts=["a dog"])
    assert steps_and_replay(result) == (4, 6, False)
    assert [(s["step"], s["prompt"][2:]) for s in result["samples"]] == [(0, "cat"), (2, "cat"), (4, "cat"), (6, "dog")]
    assert steps_and_replay(jobs(any_store, steps=9)) == (6, 9, False)
    assert any_store.read("log.txt").count(b"Starting n") == 3
    assert any_store.checkpoints() == [9]
    fewer = jobs(any_store, steps=7)
    assert steps_and_replay(fewer) == (9, 9, True)
    assert "had reached step 9" in fewer["warnings"][0]


def test_the_same_job_id_is_the_same_job(jobs, folder):
    jobs.unfinished(folder, name=None, job={"job_id": "a"})
    assert [steps_and_replay(jobs(folder, name=None, job={"job_id": id_}))[0] for id_ in "ab"] == [4, 0]


def test_with_no_store_the_output_folder_serves(jobs):
    jobs.unfinished(None, output_path="out")
    result = jobs(output_path="out")
    assert steps_and_replay(result) == (4, 6, False)
    assert result["store"] is None
    assert steps_and_replay(jobs(output_path="out")) == (6, 6, True)
    assert "seed was 42" in conflict(jobs(output_path="out", seed=1))
    assert jobs(output_path="out", name="typo", dataset_path="nowhere")["code"] == "dataset"
    assert [path.name for path in Path("out").iterdir()] == ["n"]


@pytest.mark.long_but("folder")
def test_a_damaged_checkpoint_is_skipped_and_removed(jobs, any_store):
    jobs.unfinished(any_store, at=2)
    jobs.unfinished(any_store, at=4)
    key = "resume/000000004.checkpoint"
    any_store.write(key, any_store.read(key)[:-1] + b"x")
    any_store.write(next(key for key in any_store.versions() if "attempt" in key), b"{")
    result = jobs(any_store, save_every=100)
    assert steps_and_replay(result) == (2, 6, False)
    assert any_store.checkpoints() == [6]
    assert "000000004.checkpoint is damaged" in " ".join(result["warnings"])


def test_a_finished_job_outlasts_a_failed_try_at_more_steps(jobs, folder):
    first = jobs(folder)
    jobs.unfinished(folder, at=8, steps=20)
    again = jobs(folder)
    assert steps_and_replay(again) == (6, 6, True)
    assert again["loras"] == first["loras"]


@pytest.mark.parametrize("content", [None, b"damaged"])
def test_a_lora_that_is_gone_or_damaged_is_made_again(jobs, s3, content):
    jobs(s3)
    lora = s3.read("n.safetensors")
    s3.write("n.safetensors", content)
    assert steps_and_replay(jobs(s3)) == (6, 6, True)
    assert s3.read("n.safetensors") == lora


def test_without_its_checkpoints_a_finished_job_is_replayed_and_never_overwritten(jobs, folder):
    jobs(folder)
    shutil.rmtree(folder.folder / "n" / "resume")
    files = folder.files()
    assert steps_and_replay(jobs(folder)) == (6, 6, True)
    assert "pretrained_lora_path" in conflict(jobs(folder, steps=9))
    assert "lora_rank was" in conflict(jobs(folder, lora_rank=2))
    assert folder.files() == files


@pytest.mark.parametrize("key", ["n.safetensors", "n_000000002.safetensors"])
def test_an_unknown_jobs_loras_are_never_overwritten(jobs, s3, key):
    s3.write(key, b"mine")
    assert "choose another name" in conflict(jobs(s3)).lower()
    assert s3.files() == {key: b"mine"}


def test_a_later_releases_record_is_left_alone(jobs, folder):
    folder.write("result.json", b'{"format": 3}')
    assert "newer lorapod" in conflict(jobs(folder))


def test_a_result_cannot_lead_a_download_out_of_its_folder(jobs, folder):
    jobs(folder)
    result = json.loads(folder.read("result.json"))
    result["samples"][0]["file"] = "../elsewhere"
    folder.write("result.json", json.dumps(result).encode())
    folder.write("../elsewhere", b"x")
    assert steps_and_replay(jobs(folder))[1] == 6
    assert not list(jobs.disk.rglob("elsewhere"))


@pytest.mark.parametrize("finished", [False, True])
def test_each_difference_is_named_and_nothing_is_overwritten(jobs, folder, finished):
    if finished:
        jobs(folder)
    else:
        jobs.unfinished(folder)
    files = folder.files()
    photo(photos(Path("pixels")) / "1.png", which=3)
    photos(Path("captions")).joinpath("1.txt").write_text("other words")
    other = model_folder(Path("other"), "flux_dev")
    for path in other.glob("transformer/*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x02")
    start = lora_headers.save("start.safetensors", lora_headers.lora())
    changes = {
        "The base weights differ": {"model_path": "other"},
        "The pictures, clips, controls or masks differ": {"dataset_path": "pixels"},
        "The captions differ": {"dataset_path": "captions"},
        'trigger_word was "" and is now "ohwx"': {"trigger_word": "ohwx"},
        "lora_rank was 16 and is now 8": {"lora_rank": 8},
        "lora_alpha was 16": {"lora_alpha": 8},
        "learning_rate was": {"learning_rate": 0.5},
        "train.optimizer was": {"config": {"train": {"optimizer": "prodigy"}}},
        "batch_size was 1 and is now 2": {"batch_size": 2},
        "resolution was [64] and is now [96]": {"resolution": 96},
        "seed was 42 and is now 1": {"seed": 1},
        "pretrained_lora_path) differs": {"config": {"network": {"pretrained_lora_path": start}}},
    }
    for message, params in changes.items():
        assert message in conflict(jobs(folder, **params))
    assert folder.files() == files
    assert jobs.launches == 1


def test_links_paths_steps_caps_previews_and_the_plan_may_change(jobs, folder, monkeypatch):
    jobs.unfinished(folder)
    monkeypatch.setenv("LORAPOD_USD_PER_HOUR", "1")
    moved = {"dataset_path": shutil.make_archive("zipped", "zip", "data"), "model_path": shutil.move("model", "moved")}
    config = {"train": {"gradient_checkpointing": False}, "save": {"dtype": "fp32"}}
    rest = {"steps": 8, "max_seconds": 9000, "max_cost_usd": 5, "sample_prompts": [], "save_every": 3}
    assert steps_and_replay(jobs(folder, **moved, **rest, config=config, output_path="out")) == (4, 8, False)


def test_a_name_with_nothing_to_lose_is_free_for_the_corrected_job(jobs, folder):
    jobs.unfinished(folder, at=1)
    result = jobs(folder, lora_rank=2)
    assert steps_and_replay(result) == (0, 6, False)
    assert sorted(key for key in folder.versions() if "samples" in key) == sorted(s["file"] for s in result["samples"])


def test_a_finished_job_is_replayed_when_its_link_has_expired_or_its_weights_are_not_local(jobs, folder, hub):
    shutil.move("model", hub.repo("me/model"))
    jobs(folder, model_path="me/model")
    shutil.rmtree(Path(os.environ["HOME"]))
    Path("data/2.png").write_bytes(Path("data/1.png").read_bytes()[:200])
    assert jobs(folder, model_path="me/model")["code"] == "dataset"
    shutil.rmtree("data")
    hub.downloads.clear()
    result = jobs(folder, model_path="me/model")
    assert steps_and_replay(result) == (6, 6, True)
    assert hub.downloads == []
    assert "was not compared" in result["warnings"][0]
    assert jobs(folder, model_path="me/model", dataset_path="typo")["code"] == "dataset"


def test_a_warm_worker_never_mixes_two_stores_jobs_of_one_name(jobs, folder):
    jobs("first", steps=8, seed=1)
    assert steps_and_replay(jobs(folder, same_worker=True)) == (0, 6, False)
    jobs.unfinished("second", output_path="mine", seed=1)
    assert "belongs to another job" in conflict(jobs("third", output_path="mine"))
    assert Path("mine/n/resume/000000004.checkpoint").exists()


@pytest.mark.long_but("folder")
def test_automatic_captions_are_stored_and_reused(jobs, any_store, monkeypatch):
    written = []

    async def never_the_same_twice(items, *args):
        written.extend(items)
        return {item: f"wording {len(written)}" for item in items}

    monkeypatch.setattr(captions, "write_captions", never_the_same_twice)
    jobs.unfinished(any_store, caption="all")
    results = [jobs(any_store, caption="all") for _ in range(2)]
    assert [steps_and_replay(result) for result in results] == [(4, 6, False), (6, 6, True)]
    assert len(written) == 2
    assert any_store.read("captions/0.txt") == Path(results[1]["captions_path"], "0.txt").read_bytes() == b"wording 2"
    assert "The captions differ" in conflict(jobs(any_store))


@pytest.mark.long_but("folder-looking")
@pytest.mark.parametrize("notices_by", ["its next upload", "looking"])
def test_the_later_of_two_live_workers_takes_over(jobs, any_store, monkeypatch, notices_by):
    monkeypatch.setitem(lease.POLL_SECONDS, any_store.kind, 0.5 if notices_by == "looking" else 600)
    if notices_by == "its next upload":  # the later worker waits for the whole fence
        monkeypatch.setitem(lease.FENCE_SECONDS, any_store.kind, 1)

    async def both():
        earlier = jobs.start(any_store, does=jobs.held_at(3))
        await jobs.until(any_store.checkpoints)
        assert "seed was" in conflict(await jobs.start(any_store, seed=1))
        later = await jobs.start(any_store, steps=8)
        files = {key: data for key, data in any_store.files().items() if "attempt" not in key}
        if notices_by == "its next upload":
            Path("go").touch()
        assert "Another worker has taken over" in conflict(await earlier)
        assert files.items() <= any_store.files().items()
        return later

    assert steps_and_replay(asyncio.run(both())) == (2, 8, False)
    assert len(jobs.attempts(any_store)) == 2
    assert any_store.checkpoints()[-1] == 8


def test_of_two_different_jobs_that_start_at_once_one_gets_the_name(jobs, folder, monkeypatch):
    both_have_read = asyncio.Barrier(2)
    write = lease.JobLease.write

    async def in_step(self):
        if self.attempt.claim and not self.attempt.save and not self.attempt.ended:
            await both_have_read.wait()
        await write(self)

    async def both():
        first = jobs.start(folder, seed=1)
        await asyncio.sleep(0.2)  # it has read its settings
        return await asyncio.gather(first, jobs.start(folder, seed=2))

    monkeypatch.setattr(lease.JobLease, "write", in_step)
    codes = [result.get("code") for result in asyncio.run(both())]
    assert "conflict" in codes
    assert jobs.launches == codes.count(None)


def test_in_one_output_folder_the_earlier_trainer_is_killed(jobs):
    async def both():
        earlier = jobs.start(output_path="out", does=jobs.held_at(3))
        await jobs.until(Path("out/n/n_000000002.safetensors").exists)
        later = jobs.start(output_path="out", steps=8, does=jobs.held_at(7, "later"))
        assert "taken over" in conflict(await earlier)
        Path("later").touch()
        return await later

    (lora,) = asyncio.run(both())["loras"]
    assert hashlib.sha256(Path(lora["path"]).read_bytes()).hexdigest() == lora["sha256"]


def test_a_job_that_never_got_the_name_leaves_the_owners_result_alone(jobs, folder, monkeypatch):
    fetch_and_scan = dataset.fetch_and_scan
    owner_is_done = asyncio.Event()
    monkeypatch.setitem(lease.FENCE_SECONDS, "folder", 0.5)

    async def slow(job, *args):
        if job.params.dataset_path == "typo":
            await owner_is_done.wait()
        return await fetch_and_scan(job, *args)

    async def both():
        loser = jobs.start(folder, dataset_path="typo")
        await jobs.until(folder.versions)
        await jobs.start(folder)
        owner_is_done.set()
        return await loser

    monkeypatch.setattr(dataset, "fetch_and_scan", slow)
    assert asyncio.run(both())["code"] == "dataset"
    assert json.loads(folder.read("result.json"))["finished"] is True


def test_the_early_save_of_a_job_with_a_deadline_is_no_progress(jobs, folder):
    result = jobs(folder, does="assert step != 50", steps=99, save_every=99, max_seconds=600)
    assert "has given up" in result["error"]
    assert jobs.launches == 3


def test_three_failures_without_progress_end_the_job(jobs, folder):
    result = jobs(folder, does="assert step != 3")
    assert result["code"] == "trainer"
    assert jobs.launches == 3
    assert "failed 3 times with no save past step 3" in result["error"]
    assert "AssertionError" in jobs(folder)["error"]
    assert jobs.launches == 3
    assert steps_and_replay(jobs(folder, config={"train": {"gradient_checkpointing": False}})) == (2, 6, False)


@pytest.mark.long
def test_failures_count_across_workers_but_not_with_progress_between_or_a_full_disk(jobs, folder):
    for _ in range(4):
        assert jobs(folder, does="os.write(os.open('/dev/full', os.O_WRONLY), b'x')")["code"] == "disk_full"
    result = jobs(folder, steps=12, does="assert step != first + 3")
    assert steps_and_replay(result) == (0, 12, False)
    assert jobs.launches - 4 == 6
    assert "started again from its last checkpoint" in " ".join(result["warnings"])
    errors = [jobs(folder, name="other", does="os.kill(os.getpid(), 9)")["error"] for _ in range(4)]
    assert ["has given up" in error for error in errors] == [False, False, False, True]


@pytest.mark.long
def test_a_checkout_resumes_from_its_stored_lora(jobs, s3, monkeypatch):
    save = "safetensors.numpy.save_file({'x.lora_B.weight': up}, folder / 'n_000000002.safetensors')"
    use_upstream(monkeypatch, Path("checkout").absolute(), f"{save}; sys.exit(1)")
    assert "The save of step 2 is in s3://" in jobs(s3)["error"]
    use_upstream(monkeypatch, Path("checkout").absolute(), "assert (folder / 'n_000000002.safetensors').exists()")
    assert [steps_and_replay(jobs(s3)) for _ in range(2)] == [(2, 6, False), (6, 6, True)]
    for key in [key for key in s3.versions() if key.startswith("resume/")]:
        s3.write(key, None)
    monkeypatch.setenv("UPSTREAM_DOES", "assert (folder / 'n.safetensors').exists()")
    assert steps_and_replay(jobs(s3, steps=8)) == (6, 8, False)
    assert "only AI_TOOLKIT_DIR's trainer reads" in conflict(jobs(s3, config={"train": {"noise_offset": 0.1}}))


def test_a_jobs_own_s3_config(jobs, s3, monkeypatch, caplog):
    keys = {"accessId": KEY_ID, "accessSecret": SECRET, "bucketName": s3.bucket, "endpointUrl": s3.proxy.url}
    for name in s3.env:
        monkeypatch.delenv(name)
    assert "private or link-local" in jobs(job={"s3Config": keys})["error"]
    assert s3.proxy.seen == []
    monkeypatch.setenv("LORAPOD_ALLOW_PRIVATE_URLS", "1")
    assert jobs(job={"s3Config": keys})["store"] == f"s3://{s3.bucket}"
    assert SECRET not in caplog.text
    result = jobs(s3, job={"s3Config": keys}, does=f"print('{SECRET}')")
    with urllib.request.urlopen(result["loras"][0]["url"]) as reply:
        assert reply.read() == s3.read("n.safetensors")
    assert b"[redacted]" in s3.read("log.txt")
    assert not any(SECRET.encode() in data for data in [*s3.files().values(), json.dumps(result).encode()])


@pytest.mark.long
def test_a_lora_to_start_from_may_be_a_link_and_counts_by_its_content(jobs, s3, hub, monkeypatch):
    def starting(link, **params):
        config = {"network": {"pretrained_lora_path": link}}
        does = "assert Path(process.network.pretrained_lora_path[0]).name == 'n.safetensors'"
        return jobs(s3, name="second", config=config, does=does, **params)

    lora = jobs(s3)["loras"][0]
    lora_headers.save(lora["path"], lora_headers.lora())  # the stand-in's own file has no layer of the model
    s3.write("n.safetensors", Path(lora["path"]).read_bytes())
    assert "private or link-local" in starting(lora["url"])["error"]
    monkeypatch.setenv("LORAPOD_ALLOW_PRIVATE_URLS", "1")
    assert steps_and_replay(starting(lora["url"])) == (0, 6, False)
    assert not any(b"Signature" in data for data in s3.files("second").values())
    hub.repo("me/old").mkdir(parents=True)
    shutil.copy(lora["path"], hub.repo("me/old"))
    assert steps_and_replay(starting(f"{s3.url}/n/n.safetensors", steps=7)) == (6, 7, False)
    assert steps_and_replay(starting("hf://me/old/n.safetensors", steps=8)) == (7, 8, False)
    assert [starting(link, steps=9)["code"] for link in (f"{s3.url}/n", "hf://me/old", "missing")] == ["weights"] * 3
