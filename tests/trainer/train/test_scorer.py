"""Scoring in a job, with the real encoder."""

import shutil
from pathlib import Path

import pytest

from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.formats import events
from lorapod.formats.metrics import read_metrics
from lorapod.formats.scores import advice, scores_in
from tests.support.media import moving_clips
from tests.support.scores import script_likeness
from tests.support.weights import component

JOB = {"name": "n", "steps": 2, "learning_rate": 0.05, "trigger_word": "ohwx", "sample_prompts": None}
JOB |= {"sample_every": 1, "network": {"dropout": 0.1}, "train": {"ema_config": {"use_ema": False}}}


def curves(done):
    return read_metrics(done.outputs.metrics.read_bytes())


def lora(done):
    return done.outputs.saves()[None][0]


def test_scores_leave_training_alone_and_are_the_same_after_a_resume(run, scoring):
    done = run(**JOB)
    scores = scores_in(curves(done))
    assert [each.step for each in scores] == [0, 1, 2]
    assert scores[0].drift == 0 < scores[2].drift
    assert len({each.likeness for each in scores}) == 3
    scored = [event for event in done.events if isinstance(event, events.Scored)]
    assert [event.scores for event in scored] == scores
    assert (scored[-1].recommended_step, scored[-1].advice, done.warnings) == (2, advice(scores, 2), [])

    plain = run(output_path="plain", sample={"score": False}, **JOB)
    assert curves(plain) == {name: curves(done)[name] for name in ("loss", "probe_loss")}
    assert lora(plain).read_bytes() == lora(done).read_bytes()

    run(output_path="resumed", **JOB | {"steps": 1})
    assert scores_in(curves(run(output_path="resumed", **JOB))) == scores


def test_a_job_that_is_trained_further_keeps_the_scores_of_a_final_save_between_two_rounds(run, monkeypatch):
    script_likeness(monkeypatch, [0.1, 0.2, 0.3])
    run(**JOB | {"steps": 1, "sample_every": 2})
    assert curves(run(**JOB | {"sample_every": 2}))["likeness"] == [(0, 0.1), (1, 0.2), (2, 0.3)]


@pytest.mark.long
def test_drift_is_from_the_base_model_whatever_step_0_shows(run, scoring):
    first = run(**JOB)
    last = scores_in(curves(first))[-1]
    skipped = run(output_path="skipped", **JOB | {"train": JOB["train"] | {"skip_first_sample": True}})
    assert scores_in(curves(skipped)) == scores_in(curves(first))[1:]
    continued = run(output_path="continued", from_lora=str(lora(first)), **JOB | {"steps": 1})
    assert scores_in(curves(continued))[0].drift == pytest.approx(last.drift, rel=0.2)


def test_only_default_previews_of_stills_get_the_one_for_drift(make_job, monkeypatch):
    script_likeness(monkeypatch, [])

    def previews(*args, **params):
        job = make_job(*args, **{"sample_prompts": None} | params)
        return [preview.shows_subject for preview in job.previews], bool(job.score_model)

    assert make_job(sample_prompts=None).previews[-1].prompt == DRIFT_PROMPT
    assert previews() == previews(trigger_word="ohwx") == previews("wan21_1b") == ([True, True, False], True)
    assert previews(sample={"score": False}) == previews("qwen_image_edit") == ([True, True], False)
    assert not previews("wan21_1b", dataset_path=str(moving_clips(Path("clips"))), num_frames=5)[1]
    assert previews(sample_prompts=["a cat", "a dog"]) == ([True, True], True)
    prompts = ["[trigger] runs", "Ohwx sits", "a dog"]
    assert previews(sample_prompts=prompts, trigger_word="ohwx") == ([True, True, False], True)
    assert previews(sample_prompts=["a dog"], trigger_word="ohwx") == ([False], False)


def test_an_encoder_that_cannot_be_loaded_costs_one_warning(run, dinov2):
    folder = component(Path("other").absolute(), "text_encoder")
    shutil.copyfile(dinov2 / "config.json", folder / "config.json")
    done = run(sample={"score_model": str(folder)}, **JOB)
    (warning,) = done.warnings
    assert done.finished and "not scored" in warning and str(folder) in warning
    assert "likeness" not in curves(done)


def test_a_round_with_a_failed_preview_is_left_out_and_other_prompts_start_afresh(run, monkeypatch):
    script_likeness(monkeypatch, [0.1, 0.2, 0.3, 0.4])

    def lose_a_preview(event):
        if isinstance(event, events.Sample) and event.step == 1:
            Path(event.path).unlink()

    done = run(on_event=lose_a_preview, **JOB)
    assert curves(done)["likeness"] == [(0, 0.1), (2, 0.3)]
    changed = run(**JOB | {"steps": 3, "sample_prompts": ["ohwx on a beach"]})
    assert curves(changed)["likeness"] == [(2, 0.3), (3, 0.4)]
