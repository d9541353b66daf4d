"""The planner's arithmetic against traces at full width. `benchmarks/planner.py` does so at full depth."""

import pytest

from benchmarks import planner
from benchmarks.families import shapes_of
from lorapod.models import MODELS

OFFLOADED = {"layer_offloading": True, "layer_offloading_transformer_percent": 0.8}


@pytest.mark.long_but("flux_dev-1-model0-train0")
@pytest.mark.parametrize(
    ("key", "frames", "model", "train"),
    [
        ("flux_dev", 1, {}, {"batch_size": 2, "gradient_accumulation": 2}),
        (
            "flux_schnell",
            1,
            {"quantize": True, "qtype": "uint4", "quantize_te": True},
            {"gradient_checkpointing": True, "batch_size": 8},
        ),
        ("wan22_14b", 13, {"low_vram": True, **OFFLOADED}, {}),
        ("qwen_image", 1, {}, {"batch_size": 3, "gradient_checkpointing": False}),
        ("wan21_1b", 1, {}, {"dtype": "bf16", "batch_size": 4}),
        ("qwen_image_edit_2509", 1, {"quantize": True, "quantize_te": True, **OFFLOADED}, {}),
        ("qwen_image_edit_2511", 1, {}, {"batch_size": 2}),
        ("wan22_14b_i2v", 13, {}, {}),
        ("zimage", 1, {}, {"batch_size": 3}),
        ("krea2", 1, {"quantize": True, **OFFLOADED}, {"batch_size": 2}),
        ("flux2_klein_9b", 1, {"quantize_te": True}, {}),
        ("qwen_image_21", 1, {}, {}),
    ],
)
def test_each_phase_is_within_a_tenth_and_never_under(key, frames, model, train):
    sections = {"model": model, "train": train, "datasets": {"resolution": 944}}
    case = planner.Case(MODELS[key], 24, (1900, 1300), frames, sections, shapes_of(MODELS[key]).SHALLOW_CONFIG)
    fit = planner.plan_case(case)
    traced = planner.trace_case(case, fit)
    assert list(planner.misses(case, fit, traced)) == [], planner.report(case, fit, traced)
    assert fit.plan.estimated_peak_bytes["training"] < 1.1 * traced.peaks["training"], planner.report(case, fit, traced)
    assert traced.step.uploaded_bytes == pytest.approx(fit.plan.offloaded_bytes_per_step, rel=0.001)
