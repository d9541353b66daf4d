"""The sizes of capped controls. tests/trainer/families/test_flux2.py compares their pixels with diffusers'."""

import pytest

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.models import MODELS
from lorapod.models.sizes import control_sizes
from lorapod.planning.workload import preview_buckets, usual_buckets

KLEIN = MODELS["flux2_klein_4b"]


@pytest.mark.parametrize(
    ("control", "expected"), [((4000, 3000), (1168, 880)), ((300, 200), (288, 192)), ((9, 40), (16, 32))]
)
def test_a_capped_control_is_shrunk_but_never_enlarged(control, expected):
    assert control_sizes(KLEIN, control, (512, 512), match_target=False) == (expected, (0, 0))


@pytest.mark.parametrize("control", [(4000, 1000), (400, 100)])
def test_match_target_res_overrides_the_cap(control):
    assert control_sizes(KLEIN, control, (512, 512), match_target=True) == ((1024, 256), (0, 0))


def test_a_control_that_has_not_been_read_is_planned_at_the_cap():
    block = load_preset(KLEIN)
    block["datasets"][0]["control_path"] = "before"
    block["sample"]["samples"] = [{"prompt": "a cat", "ctrl_img": "cat.png"}]
    process = parse_process(block)
    buckets = usual_buckets(KLEIN, process) + preview_buckets(KLEIN, process)
    assert [bucket.controls for bucket in buckets] == [((1024, 1024),)] * 4
