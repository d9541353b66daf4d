"""Short forms of `benchmarks.learning`. tests/project/test_image.py scores the demo's own LoRA."""

import statistics

import pytest

from benchmarks import variations
from benchmarks.judge import CONCEPT, PASS_MARK, Judge

SHORT = {"steps": 200, "batch_size": 4, "regularised": False}


@pytest.mark.long
def test_a_quantised_base_learns_the_concept_and_not_what_is_masked_out(tmp_path):
    pictures, masks = variations.write_stamped(tmp_path)

    def scores_after(name, **options):
        judge = Judge(variations.train(tmp_path, name, dataset_path=str(pictures), **options, **SHORT).best_lora)
        return judge.score(CONCEPT), statistics.fmean(map(variations.stamp_strength, judge.generate(CONCEPT), CONCEPT))

    concept, stamp = scores_after("masked", dataset={"mask_path": str(masks)}, config={"model": {"quantize": True}})
    assert concept > PASS_MARK
    assert stamp < 0.1 < 0.5 < scores_after("unmasked")[1]


@pytest.mark.long
def test_a_job_that_memorises_stops_early_even_without_scores_and_generates_the_concept(tmp_path):
    job = variations.train_too_long(tmp_path, 6)
    assert job.saved.final
    assert job.saved.step <= 1000
    assert Judge(job.best_lora).score(CONCEPT) > PASS_MARK
