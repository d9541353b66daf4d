"""A key that would change what ostris/ai-toolkit learns is refused, unless it has no effect."""

import pytest

from lorapod.config.supported_keys import check_support, known_keys
from lorapod.core.errors import JobError
from tests.config.test_supported_keys import process

FLUX_DEV = {"model.arch": "flux:dev"}


@pytest.mark.parametrize(
    ("key", "on", "off", "others"),
    [
        ("adapter", {"type": "ip"}, {}, {}),
        ("datasets[0].random_crop", True, "false", {}),
        ("datasets[0].loss_multiplier", 0, "1.0", {}),
        ("datasets[0].buckets", False, True, {}),
        ("datasets[0].replacements", ["a|b"], [], {}),
        ("datasets[0].dataset_path", "other", "d", {}),
        ("datasets[0].caption_type", "caption", "txt", {}),
        ("datasets[0].control_transparent_color", [255, 255, 255], [0, 0, 0], {"datasets[0].control_path": "c"}),
        ("train.noise_offset", 0.1, 0.0, {}),
        ("train.max_denoising_steps", 500, 999, {}),
        ("train.loss_target", "source", "noise", {}),
        ("train.bypass_guidance_embedding", True, False, FLUX_DEV),
        ("train.ema_config.use_feedback", True, False, {"train.ema_config.use_ema": True}),
        ("network.transformer_only", False, True, {}),
        ("network.network_kwargs.rank_dropout", 0.1, 0, {}),
        ("model.lora_path", "a.safetensors", "", {}),
        ("model.attn_masking", True, False, {}),
    ],
)
def test_a_feature_is_refused_only_where_it_has_an_effect(key, on, off, others):
    with pytest.raises(JobError) as raised:
        check_support(process(others | {key: on}), strict=False)
    assert str(raised.value).startswith(f"{key} would change what is learned")
    assert check_support(process(others | {key: off}), strict=True) == []
    if others:
        assert check_support(process({key: on}), strict=True) == []


def test_a_feature_that_is_off_does_not_change_the_request():
    assert known_keys(process({"train.noise_offset": 0})) == known_keys(process())


@pytest.mark.parametrize("arch", ["qwen_image", "flux:schnell", "wan22_14b"])
def test_the_web_uis_leftover_switches_mean_nothing_for_still_pictures(arch):
    leftovers = {"datasets[0].do_i2v": True, "train.bypass_guidance_embedding": True}
    assert check_support(process(leftovers | {"model.arch": arch}), strict=True) == []
