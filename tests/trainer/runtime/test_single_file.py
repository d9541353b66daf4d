"""Single files, against diffusers' own loader and against the same weights in a folder."""

import re
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch

from lorapod.formats import events
from lorapod.models import DISTILLED, FAMILIES, MODELS
from lorapod.report.model_card import model_card
from lorapod.report.snippets import diffusers_snippet
from lorapod.report.summary import TrainingSummary
from lorapod_trainer.runtime.single_file import SingleFile
from tests.support.families.krea2 import save_transformer
from tests.support.single_files import (
    FORMATS,
    PREFIX,
    TOKEN,
    folder_tensors,
    in_format,
    native_tensors,
    save_single_file,
    save_tensors,
)

ONE_OF_EACH = [next(key for key, model in MODELS.items() if model.family == family) for family in FAMILIES]


def assert_reads(key, path, expected):
    file = SingleFile(MODELS[key], path)
    read = {name: file.read(name, like) for name, like in expected.items()}
    torch.testing.assert_close(read, dict(expected), rtol=0, atol=0)


def bf16_tensors(folder):
    return {name: tensor.bfloat16() for name, tensor in folder_tensors(folder).items()}


def on_files(tiny, key, **model):
    return {"model": {"extras_name_or_path": str(tiny(key)), **model}, "save": {"dtype": "fp32"}, "steps": 2}


@pytest.mark.parametrize("key", ONE_OF_EACH)
def test_native_and_diffusers_names_give_the_folders_weights(tiny, tmp_path, key):
    folder = tiny(key) / "transformer"
    expected = bf16_tensors(folder)
    native = native_tensors(MODELS[key], expected)
    as_comfyui_saves = {name.replace("y_norm.scale", "y_norm.weight"): tensor for name, tensor in native.items()}
    prefixed = {f"transformer.{name}": tensor for name, tensor in expected.items()}

    assert_reads(key, save_single_file(tmp_path / "all", key, folder, prefix=PREFIX), expected)
    for index, tensors in enumerate((native, as_comfyui_saves, expected, prefixed)):
        assert_reads(key, save_tensors(tmp_path / str(index), tensors, folder), expected)


@pytest.mark.parametrize("key", [key for key in ONE_OF_EACH if key != "flux_dev"])
def test_from_single_file_gives_the_same_weights(tiny, tmp_path, key):
    path = save_single_file(tmp_path / "model.safetensors", key, tiny(key) / "transformer")
    loader = getattr(diffusers, MODELS[key].transformer_class)
    stock = loader.from_single_file(str(path), config=str(tiny(key)), subfolder="transformer", dtype=torch.bfloat16)

    assert_reads(key, path, dict(stock.named_parameters()))


@pytest.mark.long
def test_from_single_file_gives_the_same_weights_for_flux_at_the_only_width_that_it_takes(tmp_path):
    with torch.device("meta"):
        empty = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    empty.save_config(tmp_path)
    shapes = {name: tensor.shape for name, tensor in native_tensors(MODELS["flux_dev"], empty.state_dict()).items()}
    # Each row is constant, and differs from its neighbours.
    columns = {name: torch.randn(shape[0], *[1] * (len(shape) - 1)).bfloat16() for name, shape in shapes.items()}
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({name: columns[name].expand(shapes[name]).contiguous() for name in shapes}, path)
    stock = diffusers.FluxTransformer2DModel.from_single_file(str(path), config=str(tmp_path), dtype=torch.bfloat16)

    file = SingleFile(MODELS["flux_dev"], path)
    assert all(torch.equal(file.read(name, weight), weight) for name, weight in stock.named_parameters())


@pytest.mark.parametrize("file_format", FORMATS)
def test_each_float_format_is_read_with_its_scales_also_in_fused_layers(tiny, tmp_path, file_format):
    folder = tiny("flux_dev") / "transformer"
    original = folder_tensors(folder)
    *_, meant = in_format(native_tensors(MODELS["flux_dev"], original), file_format)
    file = SingleFile(MODELS["flux_dev"], save_single_file(tmp_path / "m", "flux_dev", folder, file_format, PREFIX))

    read = {name: file.read(name, like.bfloat16()) for name, like in original.items()}

    torch.testing.assert_close(native_tensors(MODELS["flux_dev"], read), meant, rtol=0, atol=0)
    torch.testing.assert_close(read, original, rtol=0.15, atol=0.002, check_dtype=False)


def fused_flux3(folder):
    tensors = native_tensors(MODELS["flux3_klein"], bf16_tensors(folder))
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return tensors


def test_comfyuis_fused_flux3_is_split(tiny, tmp_path):
    folder = tiny("flux3_klein") / "transformer"
    assert_reads("flux3_klein", save_tensors(tmp_path / "m", fused_flux3(folder), folder), bf16_tensors(folder))


@pytest.mark.long_but("wan22_14b", "flux_schnell")
@pytest.mark.parametrize("key", MODELS)
def test_a_job_on_files_trains_the_lora_that_it_trains_on_the_folder(run, tiny, tmp_path, key):
    model = MODELS[key]
    files = []
    for expert in model.experts:
        folder = tiny(key) / expert.component
        tensors = native_tensors(model, folder_tensors(folder))
        files.append(save_tensors(tmp_path / f"my_{expert.name}.safetensors", tensors, folder))
    previews = {"sample_prompts": [] if model.needs_controls else ["a cat"], "sample": {"sample_steps": 1}}
    on_folder = run(key, steps=2, save={"dtype": "fp32"})
    extras = on_folder.job.process.model.name_or_path

    done = run(key, model_path=str(files[-1]), **on_files(tiny, key, extras_name_or_path=extras), **previews)

    assert any(isinstance(event, events.Sample) for event in done.events) != model.needs_controls
    for expert in model.experts:
        lora, expected = (safetensors.torch.load_file(each.outputs.lora(expert)) for each in (done, on_folder))
        torch.testing.assert_close(lora, expected, rtol=0, atol=0)


def test_previews_on_a_turbo_file_leave_the_weights_of_an_fp8_file_as_they_were(load, tiny, tmp_path):
    raw = save_single_file(tmp_path / "raw.safetensors", "krea2", tiny("krea2") / "transformer", "comfy_quant")
    turbo = save_single_file(tmp_path / "turbo.safetensors", "krea2", save_transformer(tmp_path / "t", seed=1))
    options = on_files(tiny, "krea2", distilled_name_or_path=str(turbo))
    parts = load("krea2", model_path=str(raw), sample_prompts=[{"prompt": "a cat", "sample_steps": 1}], **options)
    (transformer,) = parts.denoiser.transformers.values()
    before = transformer.img_in.weight.clone()

    parts.previewer.generate(0, lambda: False, is_last=True)
    assert parts.job.weights[DISTILLED] == turbo
    assert not torch.equal(transformer.img_in.weight, before)

    parts.previewer.restore_weights()
    assert torch.equal(transformer.img_in.weight, before)


@pytest.mark.long_but("flux2_klein_4b")
@pytest.mark.parametrize("key", [key for key in ONE_OF_EACH if key != "flux_dev"])
def test_the_cards_snippet_loads_the_weights_that_were_trained_on(run, tiny, tmp_path, model_site, monkeypatch, key):
    model = MODELS[key]
    folder = tiny(key) / "transformer"
    tensors = fused_flux3(folder) if model.spec.file_layout.fused else native_tensors(model, folder_tensors(folder))
    stored, *_ = in_format(tensors, "scaled_fp8")
    stored = {PREFIX + name.replace("y_norm.scale", "y_norm.weight"): tensor for name, tensor in stored.items()}
    path = save_tensors(tmp_path / "transformer.safetensors", stored, folder)
    done = run(
        key, model_path=model_site.share(path.read_bytes()), **on_files(tiny, key), sample={"width": 64, "height": 64}
    )
    summary = TrainingSummary.in_folder(model, done.job.process, done.outputs)
    card = model_card(summary).decode()
    assert re.search(f"^base_model: {model.makers_repo}$", card, re.MULTILINE)
    assert TOKEN not in card
    assert TOKEN.encode() not in done.outputs.lora(model.experts[0]).read_bytes()
    monkeypatch.chdir(done.outputs.folder)
    Path(path.name).symlink_to(path)

    code = diffusers_snippet(summary).replace(model.makers_repo, str(tiny(key))).replace('"cuda"', '"cpu"')
    exec(code, names := {})

    loaded = names["pipe"].transformer.named_parameters()
    assert_reads(key, path, {name.replace(".base_layer", ""): weight for name, weight in loaded if "lora" not in name})
    assert list(Path().glob("output.*"))
