"""Other trainers' files for transformers of the real widths, which have no weights here."""

import functools
import json

import diffusers
import pytest
import safetensors.torch
import torch

from lorapod.core.errors import JobError
from lorapod.formats.peft_config import self_contained
from lorapod.models import MODELS
from lorapod_trainer.families import family_of
from lorapod_trainer.model.adapters.lora_reader import read_adapter_file
from tests.support.community_loras import FORMS, write_lora

ONE_OF_EACH_FAMILY = {model.family: key for key, model in reversed(MODELS.items())} | {"flux": "flux_dev"}


@functools.cache
def transformer_of(key):
    model = MODELS[key]
    config = model.stock_config | dict.fromkeys(family_of(model).depth_keys, 2)
    with torch.device("meta"):
        return getattr(diffusers, model.transformer_class).from_config(config)


def read(path, key):
    return read_adapter_file(path, MODELS[key], MODELS[key].experts[0], transformer_of(key))


def assert_changes(file, changes):
    assert file.layers.keys() == changes.keys()
    for name, (up, down) in changes.items():
        probe = torch.randn(down.shape[1])
        matrices = file.layers[name]
        torch.testing.assert_close(matrices["up"] @ (matrices["down"] @ probe), up @ (down @ probe), msg=name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter_model.safetensors"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key", ONE_OF_EACH_FAMILY.values())
def test_every_linear_layer_is_read_in_every_form(path, key, form):
    changes = write_lora(path, MODELS[key], transformer_of(key), form)
    file = read(path, key)
    assert_changes(file, changes)
    assert file.warnings == []


@pytest.mark.parametrize(
    ("key", "loader", "form"),
    [
        ("flux_dev", "Flux", "kohya"),
        ("flux_dev", "Flux", "comfyui"),
        ("flux2_klein_9b", "Flux2", "kohya"),
        ("flux2_klein_9b", "Flux2", "ai_toolkit"),
        ("flux3_klein", "Flux3", "ai_toolkit"),
        ("krea2", "Krea2", "ai_toolkit"),
        ("qwen_image", "QwenImage", "kohya"),
        ("qwen_image", "QwenImage", "peft_state_dict"),
        ("wan21_14b", "Wan", "kohya"),
        ("wan21_14b", "Wan", "comfyui"),
    ],
)
def test_the_blocks_are_read_as_diffusers_converters_read_them(path, key, loader, form):
    write_lora(path, MODELS[key], transformer_of(key), form, wanted=lambda name: "blocks." in name)
    converted = getattr(diffusers.loaders, f"{loader}LoraLoaderMixin").lora_state_dict(str(path))
    stems = [name.removesuffix(".lora_A.weight") for name in converted if name.endswith(".lora_A.weight")]
    changes = {
        stem.removeprefix("transformer."): (converted[f"{stem}.lora_B.weight"], converted[f"{stem}.lora_A.weight"])
        for stem in stems
    }
    assert_changes(read(path, key), changes)


def test_xlabs_keys_are_read_as_diffusers_reads_them(path):
    tensors = {}
    for layer, parts in {"qkv_lora1": 3, "qkv_lora2": 3, "proj_lora1": 1, "proj_lora2": 1}.items():
        tensors[f"double_blocks.1.processor.{layer}.down.weight"] = torch.randn(2, 3072)
        tensors[f"double_blocks.1.processor.{layer}.up.weight"] = torch.randn(parts * 3072, 2)
    safetensors.torch.save_file(tensors, path)
    converted = diffusers.loaders.FluxLoraLoaderMixin.lora_state_dict(str(path))
    layers = read(path, "flux_dev").layers
    assert len(converted) == 2 * len(layers) == 16
    for name, matrices in layers.items():
        assert torch.equal(matrices["down"], converted[f"transformer.{name}.lora_A.weight"])
        assert torch.equal(matrices["up"], converted[f"transformer.{name}.lora_B.weight"])


def test_pefts_config_travels_in_a_copy_and_its_absence_is_reported(path, tmp_path):
    changes = write_lora(path, MODELS["zimage"], transformer_of("zimage"), "peft", rslora=True)
    copy = self_contained(path, tmp_path / "copy")
    assert_changes(read(copy, "zimage"), changes)

    config = path.with_name("adapter_config.json")
    config.write_text(config.read_text(), encoding="utf-16")
    assert_changes(read(path, "zimage"), changes)
    config.write_text(json.dumps({"r": 0}))
    with pytest.raises(JobError, match="PEFT config that is not valid"):
        read(path, "zimage")
    config.unlink()
    assert "no adapter_config.json" in read(path, "zimage").warnings[0]


def test_a_layer_that_only_a_sibling_has_is_left_out_with_a_warning(path):
    changes = write_lora(path, MODELS["flux_dev"], transformer_of("flux_dev"), "kohya")
    file = read(path, "flux_schnell")
    assert_changes(file, {name: change for name, change in changes.items() if "guidance" not in name})
    assert "2 layers" in file.warnings[0]
    assert "lora_unet_guidance_in_in_layer" in file.warnings[0]


@pytest.mark.parametrize(
    ("down", "says"),
    [(torch.ones(2, 128), "other sizes .at img_in."), (torch.full((2, 64), torch.nan), "NaN or infinite")],
)
def test_what_only_the_trainer_can_see_is_refused(path, down, says):
    safetensors.torch.save_file({"img_in.lora_A.weight": down, "img_in.lora_B.weight": torch.ones(3072, 2)}, path)
    with pytest.raises(JobError, match=says):
        read(path, "flux_dev")
