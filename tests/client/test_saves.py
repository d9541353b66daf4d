"""Listing and downloading the saves of a remote job. Time is simulated."""

from pathlib import Path

from tests.client.worlds import running_job
from tests.support.laptop import steps_in
from tests.support.terminal import cli_json, run_cli


def finished_job(world):
    job = world.submit("endpoint")
    world.store.save("an-earlier-run", 2)
    world.store.save("another-earlier-run", 4)
    world.endpoint_returns("job1", 6, "completed")
    job.wait(60)
    return job


def local_files():
    return sorted(path.name for path in Path("output/n").iterdir())


def test_saves_are_listed_and_pulled_one_by_one_or_all_at_once(world):
    job = finished_job(world)
    assert [line.split()[0] for line in run_cli("saves").stdout.splitlines()] == ["Step", "2", "4", "6"]
    assert not any("path" in save["loras"][0] for save in cli_json("saves", "n")["saves"])

    pulled = cli_json("pull", "n", "--step", "4, 2", "--step", "4")["saves"]
    assert [steps_in(save["loras"][0]["path"]) for save in pulled] == [2, 4]
    assert local_files() == ["n_2.safetensors", "n_4.safetensors"]
    assert job.saves()[:2] == pulled
    assert "lorapod saves n" in run_cli("pull").stderr

    everything = cli_json("pull", "--all", "--out", "elsewhere")
    assert [steps_in(save["loras"][0]["path"]) for save in everything["saves"]] == [2, 4, 6]
    assert everything["saves"][-1]["loras"][0]["path"] == everything["loras"][0]["path"]


def test_generated_pictures_in_the_jobs_folder_are_not_pulled(world):
    finished_job(world)
    world.store.files["generated/0a-1b/001_seed1.png"] = b"a picture"
    world.store.files["generated/0a-1b/result.json"] = b'{"status": "success", "finished": true}'
    assert [save["step"] for save in cli_json("pull", "--all")["saves"]] == [2, 4, 6]
    assert "generated" not in local_files()


def test_a_wrong_step_or_a_damaged_save_downloads_nothing(world):
    finished_job(world)
    assert "Choose one of these steps: 2, 4, 6." in run_cli("pull", "--step", "2,3", code=2).stderr
    assert "without a comma" in run_cli("pull", "--step", "1,000", code=2).stderr
    assert "must be a whole number" in run_cli("pull", "--step", "best", code=2).stderr
    assert "only one of --step and --all" in run_cli("pull", "--step", "2", "--all", code=2).stderr
    world.store.files["n_2.safetensors"] = world.store.files["n_4.safetensors"]
    assert "does not match its checksum" in run_cli("pull", "--step", "2", code=1).stderr
    assert local_files() == []


def test_a_running_job_lists_what_it_has_stored_so_far(world):
    job = running_job(world)
    assert [save["step"] for save in job.saves()] == [2]
    assert [steps_in(save["loras"][0]["path"]) for save in job.fetch()["saves"]] == [2]


def test_another_jobs_saves_are_neither_listed_nor_pulled(world):
    world.store.save("their-job", 6, stop_reason="completed", data="theirs")
    job = world.submit("endpoint")
    job.cancel()
    assert (job.saves(), job.fetch()["saves"]) == ([], [])
    assert "n has no LoRA in the store" in run_cli("pull", "--step", "6", code=2).stderr
    assert "n has no LoRA in its store, " in run_cli("saves").stdout
