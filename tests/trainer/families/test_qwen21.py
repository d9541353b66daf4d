"""What the shared tests cannot see in Qwen-Image-2.1."""

import inspect
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import QwenImage21Pipeline, QwenImage21Transformer2DModel
from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_dimensions
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Qwen3VLProcessor

from benchmarks.families.qwen21 import TINY_CONFIG
from lorapod.config.checks import check_fit, has_stock_weights, model_of
from lorapod.config.job_file import parse_process
from lorapod.config.samples import previews_of
from lorapod.config.schema import ModelOptions
from lorapod.config.supported_keys import check_support
from lorapod.core.errors import JobError
from lorapod.data.items import Picture
from lorapod.data.views import Prompt
from lorapod.models import MODELS
from lorapod.models.sizes import control_sizes
from lorapod.planning.workload import bucket_of
from lorapod.report.snippets import diffusers_snippet
from lorapod.report.summary import TrainingSummary
from lorapod_trainer.families import family_of
from lorapod_trainer.inference.sample import starting_noise
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.model.pixels import to_frames
from tests.support import small, stock
from tests.support.families import reference_for
from tests.support.media import photo
from tests.support.tiny_parts import qwen_tokenizer, with_random_vectors

KEY = "qwen_image_21"
MODEL = MODELS[KEY]


class _AttentionCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_queries = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.by_queries[args[0].shape[2]] += 1
        return func(*args, **kwargs or {})


@pytest.fixture
def family(tiny, tmp_path):
    """A family whose processor is a copy, which a test may change."""
    paths = {name: tiny(KEY) / name for name in MODEL.components}
    paths["processor"] = shutil.copytree(paths["processor"], tmp_path / "processor")
    with torch.no_grad():
        yield family_of(MODEL)(MODEL, paths, ModelOptions(match_target_res=True), torch.device("cpu"), torch.float32)


def edit_prompt(family, folder, size):
    pictures = [Picture(photo(folder / f"{which}.png", size, which), size) for which in range(2)]
    return Prompt("add a hat", family.control_views(pictures, size, (False, False)).for_text)


def web_ui_job(**model_kwargs):
    """The model's keys that ostris/ai-toolkit's web UI writes."""
    quantising = {"quantize": True, "qtype": "convrot8", "quantize_te": True, "qtype_te": "convrot8", "low_vram": True}
    model = {"name_or_path": "Comfy-Org/Qwen-Image-2.1", "arch": "qwen_image_2", **quantising}
    return parse_process(
        {
            "model": model | {"model_kwargs": {"rgba": False, **model_kwargs}},
            "network": {"type": "lora"},
            "datasets": [{"folder_path": "photos"}],
            "train": {"timestep_type": "shift", "dtype": "bf16", "noise_scheduler": "flowmatch"},
            "sample": {"samples": [{"prompt": "a cat"}], "width": 1008, "height": 752, "guidance_scale": 3.0},
        }
    )


def test_a_guided_edit_equals_that_of_the_stock_pipeline_with_its_cache_and_all_its_text_rows(load, tiny):
    """The negative prompt is empty, as a dropped caption is."""
    parts = load(KEY, controls=2, sample_prompts=["a cat"], sample={"sample_steps": 3, "guidance_scale": 3})
    (preview,) = parts.job.previews
    with mock.patch.object(parts.family, "decode_latents", wraps=parts.family.decode_latents) as decode:
        parts.previewer.generate(0, lambda: False)

    reference = reference_for(MODEL)
    pipeline = stock.load_pipeline(tiny(KEY))
    controls = [Image.open(path) for path in preview.controls]
    options = reference.call_options((preview.width, preview.height), 1, controls, 3) | {"use_kv_cache": True}
    noise = reference.as_pipeline_latents(pipeline, starting_noise(MODEL.spec.latent, preview))
    expected = pipeline("a cat", num_inference_steps=3, latents=noise, output_type="latent", **options).images
    latents = reference.as_output_latents(pipeline, decode.call_args.args[1])
    assert len(controls) == 2
    torch.testing.assert_close(latents, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("causal_condition", [True, False])
def test_every_output_row_and_gradient_equals_the_stock_passes(family, causal_condition):
    torch.manual_seed(0)
    transformer = with_random_vectors(QwenImage21Transformer2DModel(**TINY_CONFIG, causal_condition=causal_condition))
    controls = [torch.randn(2, 64, 1, *grid) for grid in ((2, 6), (4, 2), (4, 4))]
    conditioning = family.random_conditioning(transformer.config, 2, 30, controls)
    noisy = torch.randn(2, 64, 1, 4, 6)
    _, given = stock.first_call(
        {"": transformer}, lambda: family.predict(transformer, noisy, torch.tensor([0.2, 0.9]), conditioning, 1)
    )

    def outcome():
        with torch.enable_grad():
            output = transformer(**given)[0]
            return output, torch.autograd.grad(output.square().sum(), list(transformer.parameters()))

    expected = outcome()
    family.install_attention(transformer, Attention())
    torch.testing.assert_close(outcome(), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("keeps_mlp", [False, True])
def test_a_selective_block_gives_the_same_bits_and_repeats_only_the_texts_attention(keeps_mlp):
    """The target's and the controls' outputs, which are kept, are as large as the planner takes them to be."""

    def run(**checkpointing):
        stepper = small.stepper(KEY, **checkpointing)
        with _AttentionCalls() as calls:
            return small.outcome(stepper, text=20), calls.by_queries

    expected, queries = run()
    outcome, more_queries = run(selective=small.BLOCKS, keeps_mlp_output=keeps_mlp)
    torch.testing.assert_close(outcome, expected, rtol=0, atol=0)
    assert queries == dict.fromkeys((24 + 20, 16, 20), small.BLOCKS)  # the target and the text, the control, the text
    assert more_queries - queries == {20: small.BLOCKS}


@pytest.mark.parametrize("size", [(96, 64), (96, 96), (128, 128)])
def test_the_texts_bias_has_aligned_rows_in_a_padded_edit_of_any_size(size):
    """Inductor compiles a block again for a bias whose rows are not a multiple of 8 long."""
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attend:
        small.outcome(small.stepper(KEY, padded_text=True), size=size)
    biases = [call.kwargs["attn_mask"] for call in attend.call_args_list]
    assert {bias.shape[1] % 8 for bias in biases if bias is not None and bias.ndim == 2} == {0}


def test_the_model_cards_snippet_runs(run, monkeypatch):
    done = run(KEY, steps=2, sample={"width": 96, "height": 64}, sample_prompts=["a cat"])
    code = diffusers_snippet(TrainingSummary.in_folder(MODEL, done.job.process, done.outputs))
    monkeypatch.chdir(done.outputs.folder)
    exec(code.replace('"cuda"', '"cpu"'), names := {})
    assert Image.open("output.png").size == (96, 64)
    assert len(names["pipe"].transformer.peft_config) == 1


def test_a_control_below_the_real_processors_smallest_size_keeps_its_slots(family, tmp_path):
    prompt = edit_prompt(family, tmp_path, (96, 64))
    expected = family.load_text_encoder()([prompt])
    processor = Qwen3VLProcessor.from_pretrained(family.paths["processor"])
    processor.image_processor.size["shortest_edge"] = 256**2
    processor.save_pretrained(family.paths["processor"])
    enlarged = Qwen3VLProcessor.from_pretrained(family.paths["processor"]).image_processor(prompt.pictures[0].read())
    assert enlarged.image_grid_thw.prod() >= 256

    torch.testing.assert_close(family.load_text_encoder()([prompt]), expected)


def test_a_tokenizer_that_moves_the_controls_is_refused(family, tmp_path):
    qwen_tokenizer().save_pretrained(family.paths["processor"])
    with pytest.raises(JobError, match="Use the stock processor"):
        family.load_text_encoder()([edit_prompt(family, tmp_path, (64, 64))])


def test_a_control_that_does_not_match_its_target_has_the_stock_pipelines_size_for_both_encoders():
    side = inspect.signature(QwenImage21Pipeline.__call__).parameters["output_resolution"].default
    expected = calculate_dimensions(side**2, 300 / 200)[:2]
    assert control_sizes(MODEL, (300, 200), (64, 64), match_target=False) == (expected, expected)


def test_the_planner_counts_a_controls_slots_for_the_text_encoder_only():
    process = web_ui_job()
    plain, edit = (bucket_of(MODEL, process, (1024, 1024), 1, controls, "a cat") for controls in ([], [(500, 500)]))
    assert (edit.tokens, edit.slot_tokens) == (8192, 1024)
    assert 6 <= edit.text_tokens - plain.text_tokens < 16


def test_a_preview_shows_transparency_on_white(family):
    vae = family.load_vae()
    rgba = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    decoded = torch.from_numpy(rgba).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    with mock.patch.object(vae, "decode", return_value=mock.Mock(sample=decoded)):
        (frame,) = to_frames(family, vae, torch.zeros(1, 64, 1, 1, 1))
    expected = Image.alpha_composite(Image.new("RGBA", (8, 8), "white"), Image.fromarray(rgba)).convert("RGB")
    np.testing.assert_allclose(np.asarray(frame, int), np.asarray(expected, int), atol=1)


def test_the_web_uis_job_file_trains_the_stock_weights_with_controls_at_the_targets_area():
    process = web_ui_job()
    assert model_of(process) is MODEL
    assert check_support(process, strict=False) + check_fit(MODEL, process) == []
    assert has_stock_weights(MODEL, process.model)
    assert (process.model.qtype, process.model.qtype_te) == ("int8", "int8")
    assert process.model.model_kwargs.match_target_res
    assert not web_ui_job(match_target_res=False).model.model_kwargs.match_target_res


@pytest.mark.parametrize("option", [{"rgba": True}, {"turbo": True}, {"control_image_max_pixels": 512**2}], ids=min)
def test_the_web_uis_other_options_are_refused(option):
    with pytest.raises(JobError, match=f"{min(option)} is not supported"):
        check_support(web_ui_job(**option), strict=False)


def test_a_previews_sides_are_rounded_down_as_the_stock_pipeline_rounds_them():
    (preview,) = previews_of(MODEL, web_ui_job())
    assert (preview.width, preview.height) == (992, 736)
