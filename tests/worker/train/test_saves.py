"""The `saves` of a result, and what another worker finds in the store with only the job's name."""

import asyncio
import hashlib
import shutil
import tempfile
from pathlib import Path

import pytest
import requests

from lorapod.core.errors import JobError
from lorapod.run_state.trained_job import fetch_lora, find_job
from lorapod.stores.client import StoreClient
from lorapod.stores.url import parse_store_url
from tests.support import FORMAT_1
from tests.support.handler import use_upstream
from tests.support.laptop import steps_in
from tests.support.pages import section, texts


def steps_of(result):
    return [save["step"] for save in result["saves"]]


def assert_are_stored(result, store):
    for save in result["saves"]:
        for lora in save["loras"]:
            content = store.read(lora["file"])
            assert (lora["sha256"], lora["bytes"]) == (hashlib.sha256(content).hexdigest(), len(content))
            assert lora["step"] == save["step"]
            assert "path" not in lora or Path(lora["path"]).read_bytes() == content
            assert ("url" in lora) == (store.kind != "folder")


def find_and_fetch(url, step, name="n"):
    async def run():
        store = StoreClient(parse_store_url(url, "store"), name, retry_seconds=0)
        try:
            job = await find_job(store, name)
            folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
            return job, [await fetch_lora(store, lora, folder) for lora in job.saves.loras_at(step)]
        finally:
            await store.close()

    return asyncio.run(run())


@pytest.mark.long_but("folder")
def test_saves_cover_every_attempt_a_replay_and_further_training(jobs, any_store):
    jobs.unfinished(any_store, at=3, trigger_word="ohwx", config={"device": "cpu", "save": {"save_early": True}})
    job, (path,) = find_and_fetch(any_store.url, None)
    assert (steps_in(path), [save.step for save in job.saves.saves]) == (2, [2])
    process = job.settings.process
    assert (job.settings.model.key, process.trigger_word, process.sample.width) == ("flux_dev", "ohwx", 64)
    assert process.model.name_or_path == jobs.params["model_path"]

    finished = jobs(any_store, trigger_word="ohwx")
    replayed = jobs(any_store, trigger_word="ohwx")
    for result in (finished, replayed):
        assert steps_of(result) == [2, 4, 6]
        assert result["saves"][-1]["loras"] == result["loras"]
        assert "settings" not in result
        assert_are_stored(result, any_store)
    if any_store.kind == "s3":
        reply = requests.get(replayed["saves"][0]["loras"][0]["url"], timeout=60)
        assert reply.content == any_store.read("n_000000002.safetensors")

    any_store.write("n_000000004.safetensors", None)
    further = jobs(any_store, trigger_word="ohwx", steps=7, save_every=100)
    assert steps_of(further) == [2, 6, 7]
    assert_are_stored(further, any_store)


def test_without_a_store_every_save_has_its_checksum_and_a_limit_prunes_the_list(jobs):
    result = jobs(steps=9, save_every=1, config={"device": "cpu", "save": {"max_step_saves_to_keep": 3}})
    assert steps_of(result) == [6, 7, 8, 9]
    for (lora,) in (save["loras"] for save in result["saves"]):
        assert lora["sha256"] == hashlib.sha256(Path(lora["path"]).read_bytes()).hexdigest()


def test_the_report_links_each_column_and_the_saves_outlast_the_resume_folder(jobs, folder):
    result = jobs(folder, sample_every=None)
    assert [sample["step"] for sample in result["samples"]] == [0, *steps_of(result)]
    previews = section(folder.read("report.html"), "previews")
    report = Path(result["report"]["path"])
    cells = previews.findall("ul[@id='saves']/li")
    linked = [[steps_in(report.with_name(link.get("href"))) for link in cell.iter("a")] for cell in cells]
    assert linked == [[], [2], [4], [6]]
    assert texts(previews, "ul/li/code") == ["lorapod pull n --step 2", "lorapod pull n --step 4"]

    shutil.rmtree(folder.folder / "n" / "resume")
    job, (path,) = find_and_fetch(folder.url, 4)
    assert (steps_in(path), job.settings.model.key) == (4, "flux_dev")
    folder.write("n_000000004.safetensors", folder.read("n_000000002.safetensors"))
    with pytest.raises(JobError, match="does not match its checksum"):
        find_and_fetch(folder.url, 4)


def test_another_trainers_final_lora_survives_further_training(jobs, folder, monkeypatch, tmp_path):
    use_upstream(monkeypatch, tmp_path / "peer")
    (first,) = jobs(folder)["loras"]
    further = jobs(folder, steps=8)
    assert steps_of(further) == [6, 8]
    assert further["saves"][0]["loras"][0]["sha256"] == first["sha256"]
    assert_are_stored(further, folder)


def test_the_first_releases_saves_are_checked_by_their_own_metadata():
    store = shutil.copytree(FORMAT_1 / "worker/store", Path("store").absolute())
    job, (path,) = find_and_fetch(str(store), 3, "finished")
    assert path.read_bytes() == (store / "finished/finished.safetensors").read_bytes()
    process = job.settings.process
    assert (job.settings.model.key, process.trigger_word, process.sample.width) == ("flux_dev", "ohwx", 32)
    assert (process.model.name_or_path, process.model.model_paths) == ("model", {})

    # That release recorded only a job's newest save.
    content = (store / "half/half_000000001.safetensors").read_bytes()
    earlier = store / "finished/finished_000000001.safetensors"
    earlier.write_bytes(content)
    job, (path,) = find_and_fetch(str(store), 1, "finished")
    assert ([save.step for save in job.saves.saves], path.read_bytes()) == ([1, 3], content)
    earlier.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(JobError, match="does not match its checksum"):
        find_and_fetch(str(store), 1, "finished")
    with pytest.raises(JobError, match="There is no job at"):
        find_and_fetch(str(store), None, "unknown")
