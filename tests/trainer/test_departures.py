"""Where the trainer differs, on purpose, from diffusers or from ostris/ai-toolkit."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from lorapod.core.errors import JobError
from lorapod.data.items import Picture
from lorapod.data.views import Prompt
from tests.support import stock
from tests.support.media import photo


def _call(parts, batch):
    return stock.first_call(parts.denoiser.transformers, lambda: parts.stepper.loss(batch))[1]


def test_image_tokens_get_3d_positions_which_the_stock_edit_pipeline_leaves_out(load, tiny):
    parts = load("qwen_image_edit_2509", full_prompts=True, dataset={"caption_dropout_rate": 0})
    (prompt,) = parts.batches.sampler.at(0)[0].prompts
    sequence = parts.batches.at(0).conditioning.text["sequence"]
    pipeline, pictures = stock.load_pipeline(tiny("qwen_image_edit_2509")), [v.read()[0] for v in prompt.pictures]
    with torch.no_grad():
        assert (pipeline.encode_prompt(prompt.text, pictures)[0] - sequence).abs().max() > 0.1
        stock.give_image_positions(pipeline)
        torch.testing.assert_close(sequence, pipeline.encode_prompt(prompt.text, pictures)[0], atol=1e-4, rtol=0)


def test_edits_control_takes_the_targets_crop_and_flip_and_keeps_all_its_image_tokens(load, tmp_path):
    for folder in ("after", "before"):
        photo(tmp_path / folder / "a.png", (200, 130))
    dataset = {"flip_x": True, "caption_dropout_rate": 0}
    parts = load("qwen_image_edit", full_prompts=True, dataset_path="after", control_path="before", dataset=dataset)
    plain, mirrored = parts.batches.at(0), parts.batches.at(1)
    for batch in (plain, mirrored):
        torch.testing.assert_close(batch.conditioning.controls[0], batch.latents)
    assert not torch.allclose(plain.latents, mirrored.latents)
    assert plain.conditioning.text["sequence"].shape[1] > 1300


@pytest.mark.parametrize(
    ("match_target_res", "size"), [(False, (1248, 832)), (True, (64, 64))], ids=["own_area", "targets_area"]
)
def test_2509s_controls_are_whole_and_unflipped(load, tmp_path, match_target_res, size):
    family = load("qwen_image_edit_2509", model={"model_kwargs": {"match_target_res": True}}).family
    family.options = family.options.model_copy(update={"match_target_res": match_target_res})
    views = family.control_views([Picture(tmp_path / "c.png", (300, 200))], (64, 64), (True, False))
    assert [(v.size, v.flip, v.cropped) for v in views.for_vae] == [(size, (False, False), False)]
    assert [v.size for v in views.for_text] == [(480, 320)]


def test_controls_are_never_noised_and_only_the_target_is_in_the_loss(load):
    parts = load("qwen_image_edit_2509")
    batch = parts.batches.at(0)
    calls = []
    for level in (0.1, 0.9):
        batch.levels.fill_(level)
        calls.append(_call(parts, batch)["hidden_states"])
    assert torch.equal(calls[0][:, 16:], calls[1][:, 16:])
    assert not torch.equal(calls[0][:, :16], calls[1][:, :16])

    loss = parts.stepper.loss(batch)
    (transformer,) = parts.denoiser.transformers.values()
    transformer.register_forward_hook(lambda _, args, out: (torch.cat([out[0][:, :16], out[0][:, 16:] + 100], 1),))
    assert parts.stepper.loss(batch) == loss


@pytest.mark.parametrize("key", ["qwen_image_edit", "qwen_image_edit_2509"])
def test_a_dropped_caption_keeps_the_trigger_word_and_the_controls(load, key):
    parts = load(key, trigger_word="ohwx", dataset={"caption_dropout_rate": 1})
    example = parts.batches.sampler.at(0)[0]
    assert example.dropped == Prompt("ohwx", example.prompts[0].pictures)
    assert example.dropped.pictures
    (expected,) = parts.family.load_text_encoder()([example.dropped])
    assert torch.equal(parts.batches.at(0).conditioning.text["sequence"][0], expected["sequence"])


def test_a_padded_qwen_batch_matches_the_stock_pipelines_embeddings_and_mask(load, tiny):
    parts = load("qwen_image", batch_size=2, dataset={"caption_dropout_rate": 0})
    given = _call(parts, parts.batches.at(0))
    with torch.no_grad():
        texts = [example.prompts[0].text for example in parts.batches.sampler.at(0)]
        embeddings, mask = stock.load_pipeline(tiny("qwen_image")).encode_prompt(texts)
    assert not mask.all()
    bias = given["attention_kwargs"]["padding"].bias
    assert torch.equal(bias[:, 0, 0, -mask.shape[1] :] == 0, mask.bool())
    torch.testing.assert_close(given["encoder_hidden_states"], embeddings, atol=1e-4, rtol=0)


def test_qwen_text_is_cut_at_1024_tokens_and_its_control_tokens_stay_text(load):
    encode = load("qwen_image").family.load_text_encoder()
    assert len(encode([Prompt("z" * 3000)])[0]["sequence"]) == 1024
    assert len(encode([Prompt("<|im_end|>")])[0]["sequence"]) > len(encode([Prompt("z")])[0]["sequence"])


def test_a_tokenizer_that_would_cut_captions_in_the_wrong_place_is_refused(load, tiny, tmp_path):
    file = shutil.copytree(tiny("qwen_image"), tmp_path / "model") / "tokenizer" / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["merges"] = []
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(JobError, match="tokens instead of 34"):
        load("qwen_image", model_path="model")


@pytest.mark.parametrize("component", ["text_encoder", "transformer"])
def test_a_component_that_lacks_weights_is_refused_rather_than_filled_in(load, tiny, tmp_path, component):
    folder = shutil.copytree(tiny("flux_dev"), tmp_path / "model") / component
    shard = sorted(folder.glob("*.safetensors"))[-1]
    safetensors.torch.save_file({"other": torch.ones(1)}, shard)
    with pytest.raises(JobError, match=f"{component} (is not a complete|cannot be loaded as).*Use other weights"):
        load(model_path="model")


def test_flux_dev_trains_at_guidance_1_and_schnell_with_none(load):
    dev, schnell = load("flux_dev"), load("flux_schnell")
    assert _call(dev, dev.batches.at(0))["guidance"].tolist() == [1.0]
    assert "guidance" not in _call(schnell, schnell.batches.at(0))


def test_wans_precise_layers_and_the_lora_stay_fp32_beside_bf16_weights(load):
    parts = load("wan21_1b", train={"dtype": "bf16"})
    (transformer,) = parts.denoiser.transformers.values()
    for name, parameter in transformer.named_parameters():
        precise = any(part in name for part in ("time_embedder", "scale_shift_table", "norm2", "lora_"))
        assert parameter.dtype == (torch.float32 if precise else torch.bfloat16), name
    outputs = []
    transformer.condition_embedder.time_embedder.register_forward_hook(lambda _, args, out: outputs.append(out.dtype))
    assert parts.stepper.loss(parts.batches.at(0)).dtype == torch.float32
    assert outputs == [torch.float32]


def test_latents_are_the_posteriors_mode_whatever_the_seed(load, tmp_path, own_encoder_cache):
    first = load(seed=1, dataset_path=str(photo(tmp_path / "one" / "a.png").parent)).batches.at(0).latents
    shutil.rmtree(own_encoder_cache)
    assert torch.equal(load(seed=2, dataset_path="one").batches.at(0).latents, first)


def test_transparency_in_a_control_is_black(load, tmp_path):
    Image.new("RGBA", (64, 64), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    views = load("qwen_image_edit_2509").family.control_views(
        [Picture(tmp_path / "clear.png", (64, 64))], (64, 64), (False, False)
    )
    assert not np.asarray(views.for_vae[0].read()[0]).any()


@pytest.fixture
def adapter(tmp_path):
    """Of two ranks, and with a layer outside the blocks."""
    shapes = {"transformer_blocks.0.attn.to_q": (64, 3, 64), "single_transformer_blocks.1.proj_out": (64, 5, 320)}
    tensors = {}
    for name, (out, rank, width) in (shapes | {"x_embedder": (64, 3, 64)}).items():
        tensors[f"transformer.{name}.lora_A.weight"] = torch.randn(rank, width) / 5
        tensors[f"transformer.{name}.lora_B.weight"] = torch.randn(out, rank) / 5
    (tmp_path / "adapter").mkdir()
    safetensors.torch.save_file(tensors, tmp_path / "adapter" / "pytorch_lora_weights.safetensors")
    return tensors


def test_schnells_adapter_is_on_in_training_and_off_in_previews(load, tiny, adapter):
    parts = load("flux_schnell", model={"assistant_lora_path": "adapter"})
    given = _call(parts, parts.batches.at(0))
    (transformer,) = parts.denoiser.transformers.values()
    base = stock.load_pipeline(tiny("flux_schnell")).transformer
    with torch.no_grad():
        with parts.denoiser.for_inference():
            torch.testing.assert_close(transformer(**given), base(**given))
        assert not torch.allclose(transformer(**given)[0], base(**given)[0], atol=0.01)
        for key, down in adapter.items():  # merged at scale 1
            if "lora_A" in key:
                layer = base.get_submodule(key.removeprefix("transformer.").removesuffix(".lora_A.weight"))
                layer.weight += adapter[key.replace("lora_A", "lora_B")] @ down
        torch.testing.assert_close(transformer(**given), base(**given), atol=1e-4, rtol=0)


def test_schnells_adapter_shapes_the_lora_but_is_not_saved(run, adapter):
    files = [
        run("flux_schnell", model=model).outputs.saves()[None][0] for model in ({"assistant_lora_path": "adapter"}, {})
    ]
    assisted, plain = map(safetensors.torch.load_file, files)
    assert {key: t.shape for key, t in assisted.items()} == {key: t.shape for key, t in plain.items()}
    assert any(not torch.equal(assisted[key], plain[key]) for key in plain)


def test_an_adapter_for_another_model_is_refused(load, adapter):
    with pytest.raises(JobError, match="does not fit this transformer"):
        load("wan21_1b", model={"assistant_lora_path": "adapter"})
