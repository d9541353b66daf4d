"""The sizes of capped controls. tests/trainer/families/test_flux2.py compares their pixels with diffusers'."""

import itertools

import pytest

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.models import MODELS
from lorapod.models.sizes import bucket_size, control_sizes, is_aligned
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


@pytest.mark.parametrize("key", ["flux2_klein_4b", "flux3_klein", "qwen_image_21", "qwen_image_edit_2511"])
def test_a_control_of_its_targets_shape_gets_the_targets_size_and_crop(key):
    model = MODELS[key]
    photos = [(4032, 3024), (1080, 1350), (1920, 1080), (3000, 2000), (1000, 1000), (1170, 2532), (700, 500)]
    for photo, resolution in itertools.product(photos, (512, 768, 1024)):
        target = bucket_size(photo, resolution, model.side_multiple)
        assert control_sizes(model, photo, target, match_target=True)[0] == target
        assert is_aligned(model, photo, target, match_target=True)
        assert not is_aligned(model, photo, target, match_target=False)
    assert not is_aligned(model, (1000, 1000), (1184, 880), match_target=True)
