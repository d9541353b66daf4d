"""Short forms of `benchmarks.learning`. The demo itself is judged where the image's package runs it."""

import statistics

import pytest

from benchmarks import lessons
from benchmarks.judge import CONCEPT, PASS_MARK, UNSEEN, Judge

SHORT = {"steps": 200, "batch_size": 4, "regularised": False}


@pytest.mark.long
def test_a_quantised_base_learns_the_concept_and_not_what_is_masked_out(tmp_path):
    pictures, masks = lessons.write_stamped(tmp_path)

    def taught(name, **options):
        judge = Judge(lessons.teach(tmp_path, name, dataset_path=str(pictures), **options, **SHORT).pick)
        return judge.score(CONCEPT), statistics.fmean(map(lessons.stamp_strength, judge.draw(CONCEPT), CONCEPT))

    concept, stamp = taught("masked", dataset={"mask_path": str(masks)}, config={"model": {"quantize": True}})
    assert concept > PASS_MARK
    assert stamp < 0.1 < 0.5 < taught("unmasked")[1]


@pytest.mark.long
def test_an_over_long_run_is_cut_short_and_its_pick_is_better_on_unseen_pictures(tmp_path):
    lesson = lessons.over_long(tmp_path, 6, validation={"every": 50, "patience": 3})
    assert lesson.saved.final
    assert lesson.saved.step <= 500
    assert Judge(lesson.pick).loss(UNSEEN) < 0.9 * Judge(lesson.last).loss(UNSEEN)
