"""Planning for blocks that see only the target, only the controls or only the text."""

import pytest

from benchmarks import default_job, planner
from benchmarks.families import shapes_of
from lorapod.hardware.gpu_table import find_gpu_spec
from lorapod.hardware.machine import assumed_machine
from lorapod.models import MODELS
from lorapod.planning.memory import MemoryModel
from lorapod.planning.planner import make_plan
from lorapod.planning.precompile import PrecompileTask
from lorapod.planning.workload import bucket_of

MODEL = MODELS["flux3_klein"]


def job(controls):
    return default_job.synthetic_workload(MODEL, [(2048, 2048)], controls=controls)


def test_the_blocks_for_controls_count_only_in_a_job_that_has_controls():
    assert [MemoryModel(job(controls)).lora_parameters for controls in (0, 1)] == [70_975_488, 80_314_368]


def test_the_separate_blocks_are_compiled_once():
    fit = make_plan(job(1), assumed_machine(find_gpu_spec("H100"), 1))
    assert {variant.graph for share in PrecompileTask(fit, {}).shares() for variant in share} == {0, 1}


def test_a_caption_counts_with_the_padding_that_the_model_attends_to():
    process = job(0).process
    lengths = [bucket_of(MODEL, process, (64, 64), 1, [], "x" * size).text_tokens for size in (0, 150, 20_000)]
    assert lengths == [80, 160, 8192]


@pytest.mark.long
@pytest.mark.parametrize(
    ("with_controls", "train"), [(False, {"batch_size": 3}), (True, {"gradient_checkpointing": True, "batch_size": 2})]
)
def test_the_training_peak_is_within_a_tenth_and_never_under(with_controls, train):
    sections = {"train": train, "datasets": {"resolution": 944}}
    case = planner.Case(MODEL, 24, (1900, 1300), 1, sections, shapes_of(MODEL).SHALLOW_CONFIG, with_controls)
    fit = planner.plan_case(case)
    traced = planner.trace_case(case, fit)
    assert list(planner.misses(case, fit, traced)) == [], planner.report(case, fit, traced)
    assert fit.plan.estimated_peak_bytes["training"] < 1.1 * traced.peaks["training"], planner.report(case, fit, traced)
