import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorapod.client import Client, JobError
from tests.support import FORMAT_1, eventually
from tests.support.cloud.machines import kill_all_with
from tests.support.laptop import steps_in


def test_a_damaged_or_newer_record_hides_no_other_and_is_left_alone(tmp_path):
    shutil.copytree(FORMAT_1 / "client", tmp_path / "state", ignore=shutil.ignore_patterns("4-waiting"))
    first, second, _ = sorted((tmp_path / "state").glob("jobs/*/job.json"))
    first.write_text("{")
    second.write_text(newer := json.dumps(json.loads(second.read_text()) | {"format": 2}))

    assert [status.name for status in Client(tmp_path / "state").statuses()] == ["rented"]
    assert second.read_text() == newer


def test_one_offer_submitted_twice_at_once_is_one_job(laptop):
    laptop.cloud.has_workers = False
    offers = [Client().prepare(laptop.request(name=None), endpoint="abc123") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(Client().submit, offers)

    assert (first.name, len(laptop.endpoint.accepted)) == (second.name, 1)
    with pytest.raises(JobError, match="is under way"):
        laptop.submit("endpoint", name=first.name, steps=7)


def test_a_job_here_goes_on_after_the_computer_has_restarted(laptop, monkeypatch):
    monkeypatch.setenv("LORAPOD_UPLOAD_SECONDS", "0")
    laptop.hold_at(3)
    laptop.submit("local")
    laptop.wait_for_checkpoint(2)
    kill_all_with("LORAPOD_HOME", str(laptop.folder / "state"))
    laptop.let_go()

    eventually(lambda: [status.state for status in Client().statuses()] == ["paused"])
    assert (job := Client().job("n")).wait(300).result["resumed_from_step"] == 2
    assert steps_in(job.fetch()["loras"][0]["path"]) == 6
