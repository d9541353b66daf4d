"""The scores and the recommended save in the command line and the client."""

import pytest

from tests.support.laptop import steps_in
from tests.support.media import photos
from tests.support.scores import PEAK_AT_2, RISING, score_in_quick_trainer
from tests.support.terminal import cli_json, run_cli

pytestmark = pytest.mark.parametrize("laptop", ["folder"], indirect=True)


def test_the_commands_point_to_an_earlier_recommended_save(laptop, monkeypatch):
    score_in_quick_trainer(monkeypatch, PEAK_AT_2)
    job = laptop.submit("local", sample_every=2)
    advice = job.wait(300).result["advice"]

    for command in ("watch", "saves"):
        output = run_cli(command)
        assert advice in output.stderr
        assert "`lorapod pull n --step 2`" in output.stderr
    headings, first, second, _ = (line.split() for line in output.stdout.splitlines())
    assert headings[:4] == ["Step", "Likeness", "Copying", "Drift"]
    assert (first[:4], second[:2]) == (["2", "*", "0.80", "0.50"], ["4", "0.45"])
    listed = cli_json("saves")
    assert (listed["recommended_step"], listed["advice"], listed["saves"][0]["likeness"]) == (2, advice, 0.8)
    assert job.glimpse().recommendation.advice == advice


@pytest.mark.parametrize(("likeness", "best"), [(PEAK_AT_2, 2), (RISING, 4)])
def test_a_failed_job_with_validation_gives_the_recommended_save(laptop, monkeypatch, likeness, best):
    score_in_quick_trainer(monkeypatch, likeness)  # In both, the save of step 4 names step 2 as the best.
    dataset = str(photos(laptop.folder / "more", 4))
    fails = "if step == 4: raise JobError('gpu', 'It broke.')"
    laptop.does(fails)
    job = laptop.submit("local", sample_every=2, validation=True, dataset_path=dataset)
    assert job.wait(300).state == "failed"

    result = job.fetch()

    assert (result["recommended_step"], steps_in(result["loras"][0]["path"])) == (best, best)
    assert [save["likeness"] for save in result["saves"]] == [likeness[2], likeness[4]]
    assert result["advice"] == job.compare_saves()["advice"]
    assert [lora.step for lora in job.trained().saves.loras] == [best]  # which `generate` and `publish` take
