from lorapod.formats.events import Saved
from lorapod.formats.metrics import TrainingHistory
from lorapod.formats.scores import Scores, recommended_step


def test_a_save_after_very_many_rounds_is_a_short_line_that_keeps_the_recommendation():
    rounds = [Scores(step=step, likeness=0.9 if step == 7 else 0.2, copying=0.5) for step in range(20_001)]
    saved = Saved.of(20_000, TrainingHistory(scores=rounds), final=True)
    assert len(saved.model_dump_json()) < 100_000
    assert (saved.scores[0].step, recommended_step(saved.scores, 20_000)) == (0, 7)
