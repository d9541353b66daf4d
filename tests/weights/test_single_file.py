"""Checking a single file from its header, at a path and behind a link."""

import json
import re
from pathlib import Path

import pytest

from lorapod.core.errors import JobError
from lorapod.formats.safetensors_header import parse_header
from lorapod.models import MODELS
from lorapod.weights.single_file import check_header, naming_file
from tests.support.handler import send, use_upstream
from tests.support.lora_headers import WAN_LAYER, lora, save
from tests.support.single_files import TOKEN, full_width_header, header_of

WAN = "wan21_1b"
LAYER = "blocks.0.ffn.0"


def check(key, content):
    with naming_file("my.safetensors"):
        return check_header(MODELS[key], parse_header(*content), "my.safetensors")


def changed(key, changes, blocks=1):
    """Return a file with other tensors. None removes those that start with the name."""
    tensors = parse_header(*full_width_header(key, blocks=blocks)).tensors
    removed = tuple(name for name, value in changes.items() if value is None)
    merged = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()} | changes
    return header_of({name: value for name, value in merged.items() if not name.startswith(removed)})


def plan(key=WAN, **params):
    return send({"action": "plan", "model": key, "params": {"gpu": "H100", **params}})


@pytest.mark.parametrize("key", MODELS)
def test_a_pruned_file_has_the_stock_sizes_and_its_own_depth(key):
    model = MODELS[key]
    stock = model.spec.architecture(model.stock_config)

    read = model.spec.architecture(check(key, full_width_header(key, blocks=2)).config(model))

    assert (read.width, read.heads, read.text_width, read.kinds) == (
        stock.width,
        stock.heads,
        stock.text_width,
        stock.kinds,
    )
    assert len(read.blocks) == 2 * len(stock.kinds)


@pytest.mark.parametrize(
    ("file", "config", "key", "message"),
    [
        ("flux_dev", {}, "qwen_image", "fits flux_dev, and not qwen_image"),
        ("flux_dev", {}, "flux_schnell", "fits flux_dev, and not.*arch flux:dev"),
        ("flux_schnell", {}, "flux_dev", "fits flux_schnell, and not"),
        ("flux_dev", {"in_channels": 384}, "flux_dev", "384 input channels"),
        ("flux2_klein_9b", {}, "flux2_klein_4b", "fits flux2_klein_9b, and not"),
        ("flux2_klein_4b", {}, "flux2_klein_9b", "fits flux2_klein_4b, and not"),
        ("flux3_klein", {"flow_map": True}, "flux3_klein", "the distilled FLUX.3"),
        ("wan21_1b", {}, "wan21_14b", "fits wan21_1b, and not"),
        ("wan21_14b", {}, "wan21_1b", "fits wan21_14b or wan22_14b, and not"),
        ("wan21_14b", {}, "wan22_14b_i2v", "fits wan21_14b or wan22_14b, and not"),
        ("wan22_14b_i2v", {}, "wan22_14b", "fits wan22_14b_i2v, and not"),
        ("wan22_14b_i2v", {"image_dim": 1280}, "wan22_14b_i2v", "Wan 2.1 I2V"),
        ("qwen_image", {"use_additional_t_cond": True}, "qwen_image", "Qwen-Image-Layered"),
        ("qwen_image_21", {}, "qwen_image", "fits qwen_image_21, and not"),
    ],
)
def test_another_models_file_is_refused_with_the_model_that_it_fits(file, config, key, message):
    content = full_width_header(file, **config)
    if config.get("flow_map"):
        content = changed(file, {"ref_time_in.in_layer.weight": ("BF16", (3072, 256))})
    with pytest.raises(JobError, match=message):
        check(key, content)


def test_the_marker_proves_2511_and_its_absence_proves_nothing():
    marked = changed("qwen_image", {"__index_timestep_zero__": ("F32", (0,))})
    with pytest.raises(JobError, match="fits qwen_image_edit_2511, and not qwen_image_edit_2509"):
        check("qwen_image_edit_2509", marked)
    for content in (marked, full_width_header("qwen_image")):
        assert check("qwen_image_edit_2511", content).config(MODELS["qwen_image_edit_2511"])["zero_cond_t"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.weight": ("U8", (8960, 768)), f"{LAYER}.weight_scale_2": ("F32", ())}, "nvfp4"),
        ({f"{LAYER}.weight.quant_state.bitsandbytes__nf4": ("U8", (80,))}, "nf4"),
        ({f"{LAYER}.weight": ("I8", (8960, 1536))}, "quantised to integers"),
        ({f"{LAYER}.weight": ("F8_E4M3", (8960, 1536)), f"{LAYER}.weight_scale": ("U8", (8960, 48))}, "in blocks"),
        ({f"{LAYER}.weight": ("F8_E4M3", (8960, 1536)), f"{LAYER}.weight_scale_inv": ("F32", ())}, "another fp8"),
        ({"": None}, "no transformer"),
        ({f"{LAYER}.lora_down.weight": ("BF16", (4, 1536))}, "is a LoRA"),
        ({"blocks.1.ffn": None}, "lacks tensors of blocks.1"),
        ({"head.head": None}, "lacks head.head.weight. It may be one shard of a model, a ControlNet"),
        ({"patch_embedding": None}, "lacks patch_embedding.weight"),
        ({"patch_embedding.weight": ("BF16", ())}, "shapes"),
        ({"vace_blocks.0.after_proj.weight": ("BF16", (4, 4))}, "Wan VACE"),
        ({"blocks": None, "model.diffusion_model.input_blocks.0.0.weight": ("BF16", (4,))}, "Stable Diffusion"),
        ({"ema.blocks.0.cross_attn.norm_k.weight": ("BF16", (4,))}, "2 transformers"),
        ({"vae.weight": ("F32", (10**11,))}, "at most 44 GB"),
    ],
)
def test_a_file_that_cannot_be_trained_is_refused_by_its_cause(changes, message):
    with pytest.raises(JobError, match=message):
        check(WAN, changed(WAN, changes, blocks=2))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.gguf", b"GGUF\x03\0\0\0" + bytes(64), "is a GGUF file"),
        ("m.ckpt", b"PK\x03\x04" + bytes(64), "pickled checkpoint"),
        ("m.safetensors", b"\n<!DOCTYPE html><html>", "web page"),
        ("m.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("m.safetensors", b"", "not a safetensors file"),
        ("m.safetensors", header_of({"a": ("F32", (9,))})[0], "is truncated: it has"),
        ("m.safetensors", header_of({"a": ("F32", (9,))})[0][:20], "truncated inside its header"),
        ("m.safetensors", b'\x08\0\0\0\0\0\0\0{"a": 1}', "damaged header"),
    ],
)
def test_another_format_is_refused_at_a_path_and_behind_a_link(model_site, name, content, message):
    Path(name).write_bytes(content)
    for source in (name, model_site.share(content)):
        result = plan(model_path=source)
        assert result["code"] == "weights"
        assert message in result["error"]
        assert TOKEN not in json.dumps(result)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_links_quote_has_the_files_depth_and_size_without_a_download(model_site, takes_ranges):
    model_site.takes_ranges = takes_ranges
    stock = plan()
    pruned = plan(model_path=model_site.share(full_width_header(WAN, "F8_E4M3", blocks=3)))

    assert pruned["plan"]["blocks"] == 3
    assert pruned["quote"]["parts"]["weights"] < stock["quote"]["parts"]["weights"]
    assert (len(model_site.seen), model_site.downloads) == (1, [])


def test_a_starting_lora_is_checked_against_the_sizes_behind_a_link(model_site):
    link = model_site.share(full_width_header(WAN))
    assert "plan" in plan(model_path=link, from_lora=save("a.safetensors", lora(WAN_LAYER, 8, 1536, 1536)))
    assert "error" in plan(model_path=link, from_lora=save("b.safetensors", lora(WAN_LAYER, 8, 640, 640)))


def test_a_link_that_is_down_is_only_a_warning_and_a_wrong_one_is_an_error(model_site):
    link = model_site.share(b"")
    model_site.status = 503
    assert any("is not checked yet" in warning for warning in plan(model_path=link)["warnings"])
    model_site.status = 401
    assert "needs a login" in plan(model_path=link)["error"]


def test_a_link_to_a_private_address_is_not_read(model_site, monkeypatch):
    monkeypatch.delenv("LORAPOD_ALLOW_PRIVATE_URLS")
    assert "private or link-local" in plan(model_path=model_site.share(b""))["error"]
    assert model_site.seen == []


@pytest.mark.parametrize(
    ("key", "params", "message"),
    [
        (WAN, {"model_path": "gone.safetensors"}, "gone.safetensors must be a complete safetensors file"),
        (WAN, {"model_path": "s3://bucket/m.safetensors"}, "a signed one"),
        (WAN, {"low_noise_model_path": "m.safetensors"}, "has only one transformer"),
        ("wan22_14b", {"model_path": "m.safetensors"}, "has two experts.*low_noise_model_path"),
        ("krea2", {"model_path": "krea/Krea-2-Turbo/turbo.safetensors"}, "weights of Krea 2 Turbo"),
    ],
)
def test_a_source_that_cannot_work_is_refused(key, params, message):
    assert re.search(message, plan(key, **params)["error"])


def test_another_trainer_gets_no_single_file(monkeypatch, tmp_path):
    use_upstream(monkeypatch, tmp_path / "upstream")
    assert "single file needs lorapod's trainer" in plan(model_path="me/repo/m.safetensors")["error"]
