"""The recommended save, the advice and the early stop, from scores and losses alone."""

import pytest

from lorapod.config.schema import ProcessConfig
from lorapod.formats.metrics import Evaluation, ScoreBasis, TrainingHistory, read_metrics
from lorapod.formats.scores import Scores, advice, is_memorising, recommended_step, scores_in
from tests.support import FORMAT_1


def rounds(*likeness, **of_last):
    """Rounds every 100 steps from 0. The keywords change the last one."""
    scores = [Scores(step=100 * n, likeness=value, copying=0.5, drift=0.1) for n, value in enumerate(likeness)]
    return [*scores[:-1], scores[-1].model_copy(update=of_last)]


@pytest.mark.parametrize(
    ("scores", "step", "words"),
    [
        (rounds(0.4, 0.5, 0.6, 0.7), 300, "still rising"),
        (rounds(0.4, 0.7, 0.69, 0.65), 300, "levelled off"),
        (rounds(0.4, 0.7, 0.69, 0.71, drift=0.6), 300, "still rising"),
        (rounds(0.4, 0.7, 0.69, 0.705, drift=0.6), 300, "lower its strength"),
        (rounds(0.4, 0.7, 0.6, 0.55), 100, "look less like"),
        (rounds(0.4, 0.7, 0.5, 0.69), 300, "levelled off"),
        (rounds(0.4, 0.7, 0.69, is_memorising=True), 200, "train no further"),
        (rounds(0.4, 0.7, 0.69, copying=0.95), 100, "memorise"),
        (rounds(0.4, 0.7, 0.8, copying=0.95), 200, "nearly copies"),
        (rounds(0.4, 0.7, 0.71, is_memorising=True), 200, "train no further"),
        (rounds(0.4, 0.7, 0.69, drift=0.3), 100, "change other pictures"),
        (rounds(0.4, 0.7, 0.69, drift=None), 200, "latest"),
        (rounds(0.4, 0.45, 0.3), 200, "hardly risen"),  # as for a style that the encoder misses
        (rounds(0.4, 0.7, 0.7, 0.7)[1:], 300, "levelled off"),  # a job that has no scores for step 0
    ],
)
def test_an_earlier_save_is_recommended_only_for_a_clear_reason(scores, step, words):
    assert recommended_step(scores, scores[-1].step) == step
    assert words in advice(scores, scores[-1].step)


@pytest.mark.parametrize(
    ("likeness", "is_memorising", "step"),
    [
        ((0.4, 0.7, 0.71, 0.712, 0.715), True, 100),
        ((0.4, 0.7, 0.71, 0.712, 0.715), False, 400),
        ((0.4, 0.7, 0.71, 0.712), True, 300),
        ((0.4, 0.7, 0.71, 0.712, 0.725), True, 400),
    ],
)
def test_a_memorising_job_returns_the_start_of_a_long_plateau(likeness, is_memorising, step):
    scores = [each.model_copy(update={"is_memorising": is_memorising}) for each in rounds(*likeness)]
    assert recommended_step(scores, scores[-1].step) == step


def test_unscored_steps_count_for_the_latest_save():
    assert recommended_step(rounds(0.4, 0.7), 180) == 180
    peaked = rounds(0.4, 0.7, 0.5)
    assert [recommended_step(peaked, step) for step in (250, 300, 301)] == [100, 100, 301]
    assert "after step 200" in advice(peaked, 900)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([2], False), ([2, 1], False), ([2, 1, 1.9], False), ([2, 1, 2], True), ([0.55, 0.53, 0.56], True)],
)
def test_a_loss_shows_memorising_once_it_is_back_at_its_first_value(losses, expected):
    assert is_memorising(losses) == expected


def history_of(losses, scores):
    validations = [Evaluation(kind="validation", step=50 * n, losses={"": loss}) for n, loss in enumerate(losses)]
    return TrainingHistory(losses=[1.0] * validations[-1].step, evaluations=validations, scores=scores)


def test_the_metrics_file_holds_all_that_the_choice_needs():
    scores = rounds(0.4, 0.7, 0.69, drift=None, is_memorising=True)
    data = history_of([2, 1, 1.2, 1.4, 2.1], scores).dump_metrics()
    assert scores_in(read_metrics(data + b'{"step": 7, "likeness": NaN, "copying": 0}\n')) == scores


def test_metrics_of_format_1_have_no_scores_and_no_advice():
    scores = scores_in(read_metrics((FORMAT_1 / "worker/store/finished/metrics.jsonl").read_bytes()))
    assert (scores, recommended_step(scores, 3), advice(scores, 3)) == ([], 3, "")


@pytest.mark.parametrize(
    ("last_loss", "scores", "step", "stops"),
    [
        (2.1, [], 400, True),
        (1.9, [], 400, False),
        (2.1, rounds(0.4, 0.7, 0.7, 0.7), 400, True),
        (2.1, rounds(0.4, 0.7, 0.7, 0.7, 0.9), 400, True),  # the final save was written before that last score
        (2.1, rounds(0.4, 0.7, 0.7, 0.7), 350, False),
        (2.1, rounds(0.4, 0.5, 0.6, 0.7), 400, False),
        (1.9, rounds(0.4, 0.7, 0.7, 0.7), 400, False),
        (2.1, rounds(0.4, 0.5), 400, True),  # the scores ended long ago
    ],
)
def test_a_job_stops_once_it_memorises_and_its_likeness_has_levelled_off(last_loss, scores, step, stops):
    block = {"datasets": [{"folder_path": "d"}], "model": {"name_or_path": "m"}, "validation": True}
    process = ProcessConfig.model_validate(block | {"sample": {"sample_every": 100}})
    assert history_of([2, 1, *[last_loss] * 6], scores).has_stalled(step, process) == stops


def test_a_job_that_is_to_be_scored_does_not_stop_before_its_first_scores():
    block = {"datasets": [{"folder_path": "d"}], "model": {"name_or_path": "m"}, "validation": True}
    process = ProcessConfig.model_validate(block | {"sample": {"sample_every": 500}})
    history = history_of([2, 1, *[2.1] * 6], [])
    history.score_basis = ScoreBasis(digest="d", since_step=0)
    assert [history.has_stalled(step, process) for step in (350, 500, 501)] == [False, False, True]
