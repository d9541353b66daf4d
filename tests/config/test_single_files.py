"""How single files are named, and how Wan 2.2's two are paired."""

import pytest

from lorapod.config.checks import check_fit, is_stock
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params
from lorapod.config.schema import ModelConfig
from lorapod.config.single_files import transformer_sources
from lorapod.core.errors import JobError
from lorapod.core.hub_files import HubFile, hub_file_of
from lorapod.models import MODELS

WAN = MODELS["wan22_14b"]


def experts(source, low=None):
    return tuple(transformer_sources(WAN, ModelConfig(name_or_path=source, low_noise_name_or_path=low)).values())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("me/repo/a/m.safetensors", HubFile("me/repo", "a/m.safetensors")),
        ("hf://me/repo@v2/m.safetensors", HubFile("me/repo", "m.safetensors", "v2")),
        ("https://huggingface.co/me/repo/blob/main/a/my%20m.safetensors", HubFile("me/repo", "a/my m.safetensors")),
        (" https://hf.co/me/repo/resolve/main/m.gguf?download=true", HubFile("me/repo", "m.gguf")),
        ("https://huggingface.co/me/repo/blob/refs%2Fpr%2F3/m.sft", HubFile("me/repo", "m.sft", "refs/pr/3")),
        ("https://huggingface.co/me/repo/tree/main?show_file_info=m.safetensors", HubFile("me/repo", "m.safetensors")),
        ("https://huggingface.co.example.com/me/repo/blob/main/m.safetensors", None),
        ("https://huggingface.co/datasets/me/repo/resolve/main/m.safetensors", None),
        ("me/repo/../m.safetensors", None),
        ("models/m.safetensors", None),
    ],
)
def test_a_hub_file_is_recognised(source, expected):
    assert hub_file_of(ModelConfig(name_or_path=source).name_or_path) == expected


@pytest.mark.parametrize("page", ["https://huggingface.co/me/repo", "https://huggingface.co/me/repo/tree/main"])
def test_a_repos_page_is_the_repo(page):
    assert ModelConfig(name_or_path=page).name_or_path == "me/repo"


@pytest.mark.parametrize(
    "pair",
    [
        ("/high/wan2.2_t2v_high_noise_14B.safetensors", "/high/wan2.2_t2v_low_noise_14B.safetensors"),
        ("/m/FLOW_slow_HIGH_fp8.safetensors", "/m/FLOW_slow_LOW_fp8.safetensors"),
        ("me/low-res/HighNoise/mixHighV2.safetensors", "me/low-res/LowNoise/mixLowV2.safetensors"),
        ("https://example.com/a-highnoise.safetensors", "https://example.com/a-lownoise.safetensors"),
    ],
)
def test_either_experts_file_names_the_other(pair):
    assert experts(pair[0]) == experts(pair[1]) == experts(*pair) == pair
    with pytest.raises(JobError, match="Swap"):
        experts(*reversed(pair))


@pytest.mark.parametrize("source", ["/m/Highlights.safetensors", "https://example.com/high.safetensors?token=a"])
def test_one_file_is_never_paired_with_the_stock_expert_unless_that_is_asked_for(source):
    with pytest.raises(JobError, match="has two experts"):
        experts(source)
    assert experts(source, source) == (source, source)
    assert experts(source, WAN.repo) == (source, WAN.repo)


def test_a_stock_expert_beside_your_own_is_a_warning():
    process = parse_process(merge_params(load_preset(WAN), Params(low_noise_model_path="/m/mine.safetensors")))
    assert not is_stock(WAN, process.model)
    assert any("high_noise expert is the stock one" in warning for warning in check_fit(WAN, process))
