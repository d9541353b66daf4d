"""The scores and the recommended save in a result and in its report."""

import asyncio
import json
import signal
from pathlib import Path

import pytest

from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.worker.train import score_model
from tests.support.handler import send
from tests.support.media import photos
from tests.support.pages import parsed, section, texts
from tests.support.scores import PEAK_AT_2, RISING, score_in_quick_trainer, use_stand_in_encoder


def choice_of(result):
    likeness = {save["step"]: save.get("likeness") for save in result["saves"]}
    return likeness, result["recommended_step"], result["advice"]


def test_an_earlier_save_is_recommended_kept_and_replayed(jobs, folder, monkeypatch):
    score_in_quick_trainer(monkeypatch, PEAK_AT_2)
    use_stand_in_encoder(monkeypatch)
    params = {"sample_every": 2, "sample_prompts": None}

    result = jobs(folder, **params)

    likeness, step, advice = choice_of(result)
    assert (likeness, step, result["loras"][0]["step"]) == ({2: 0.8, 4: 0.45, 6: 0.4}, 2, 6)
    assert (result["saves"][0]["copying"], result["saves"][0]["drift"]) == (0.5, 0.125)
    assert "step 2" in advice
    assert Path(result["saves"][0]["loras"][0]["path"]).exists()
    assert choice_of(json.loads(folder.read("result.json"))) == choice_of(result)

    page = folder.read("report.html")
    previews = section(page, "previews")
    assert texts(parsed(page), ".//p[@id='advice']") == [advice]
    assert texts(previews, ".//figcaption")[:4] == ["Base model", "Recommended: step 2", "Step 4", "Last LoRA: step 6"]
    assert texts(previews, ".//span[@class='tag']") == ["Drift check"]
    assert texts(section(page, "scores"), ".//h3") == ["Likeness", "Copying", "Drift"]
    assert DRIFT_PROMPT.encode() not in folder.read("README.md")

    for record in Path(result["loras"][0]["path"]).parent.glob("resume/attempt-*"):
        record.unlink()
    again = jobs(folder, **params)
    assert (again["replayed"], choice_of(again), again["warnings"]) == (True, choice_of(result), result["warnings"])
    assert "scores" not in again


def test_a_deleted_save_is_not_recommended(jobs, folder, monkeypatch):
    score_in_quick_trainer(monkeypatch, {0: 0.1, 2: 0.9, 4: 0.7, 6: 0.4})
    result = jobs(folder, sample_every=2, config={"device": "cpu", "save": {"max_step_saves_to_keep": 1}})
    likeness, step, advice = choice_of(result)
    assert (likeness, step, "step 4" in advice) == ({4: 0.7, 6: 0.4}, 4, True)


def test_a_trainer_that_ends_before_its_second_final_save_still_returns_the_recommended_one(jobs, folder, monkeypatch):
    score_in_quick_trainer(monkeypatch, RISING)  # whose final save names step 4 as the best
    result = jobs(folder, sample_every=2, validation=True, dataset_path=str(photos(Path("more"), 4)))
    assert (result["recommended_step"], result["loss"]["best_step"]) == (6, 6)
    assert result["loras"] == result["last_loras"]


def test_own_prompts_that_all_lack_the_trigger_word_get_a_warning_before_the_job(jobs, monkeypatch):
    use_stand_in_encoder(monkeypatch)

    def warns(*prompts):
        request = jobs.request(trigger_word="ohwx", sample_prompts=list(prompts)) | {"action": "plan"}
        return any("not scored" in warning for warning in send(request)["warnings"])

    assert (warns("a cat"), warns("a cat", "ohwx runs"), warns()) == (True, False, False)


@pytest.mark.parametrize("stop_at, warnings", [(0, 0), (2, 1), (99, 1)])
def test_a_download_that_hangs_is_reported_once_it_has_cost_a_round(jobs, folder, monkeypatch, stop_at, warnings):
    use_stand_in_encoder(monkeypatch)
    monkeypatch.setattr(score_model, "provide_weights", lambda *_: asyncio.Event().wait())
    does = f"if step == {stop_at}: Path({str(Path('held').absolute())!r}).touch()\n{jobs.held_at(stop_at)}"

    async def run():
        job = jobs.start(folder, does=does, sample_every=2)
        await jobs.until(lambda: job.done() or Path("held").exists())
        if not job.done():
            signal.raise_signal(signal.SIGTERM)
        return await job

    result = asyncio.run(run())
    assert result["finished"] == (stop_at == 99)
    assert sum("not scored" in warning for warning in result["warnings"]) == warnings


def test_a_job_without_scores_recommends_nothing(jobs, folder):
    assert choice_of(jobs(folder)) == ({2: None, 4: None, 6: None}, None, None)
    page = folder.read("report.html")
    assert (b'id="scores"' in page, b'id="advice"' in page, b"Recommended" in page) == (False, False, False)
