"""What the shared tests cannot see in FLUX.3."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
from PIL import Image

from lorapod.config.schema import ModelConfig
from lorapod.core.settings import Settings
from lorapod.data.views import Prompt
from lorapod.formats.diffusers_folder import is_whole
from lorapod.hub import lookups
from lorapod.models import MODELS
from lorapod.report.snippets import diffusers_snippet
from lorapod.report.summary import TrainingSummary
from lorapod.weights.download import download_missing
from lorapod.weights.resolve import parts_of
from lorapod_trainer.batch import Conditioning
from tests.support import small, stock
from tests.support.families import reference_for
from tests.support.media import photo
from tests.support.tasks import use_hub_here

KEY = "flux3_klein"
MODEL = MODELS[KEY]
REFERENCE = reference_for(MODEL)


def test_each_prompt_of_a_batch_keeps_its_own_window_of_padding(load, tiny):
    captions = ["", "a cat on a mat, " * 12, "a cat on a mat, " * 22]
    encoded = load(KEY).family.load_text_encoder()([Prompt(caption) for caption in captions])
    pipeline = REFERENCE.load_pipeline(tiny(KEY))

    assert len({len(text["sequence"]) for text in encoded}) == 3
    assert pipeline.default_call_parameters["max_sequence_length"] == MODEL.spec.text.max_tokens
    for caption, text in zip(captions, encoded, strict=True):
        generate = functools.partial(REFERENCE.generate, pipeline, prompt=caption, **REFERENCE.call_options((16, 16)))
        _, given = stock.first_call({"transformer": pipeline.transformer}, generate)
        torch.testing.assert_close(text["sequence"], given["encoder_hidden_states"][0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02)])
def test_the_forward_pass_is_the_stock_one_for_items_at_different_noise_levels(load, tiny, dtype, tolerance):
    parts = load(KEY, train={"dtype": dtype})
    family = parts.family
    torch.manual_seed(0)
    controls = [torch.randn(2, 128, 1, 2, 3), torch.randn(2, 128, 1, 4, 1)]
    text = family.random_conditioning(parts.denoiser.transformers[MODEL.experts[0]].config, 2, 80, []).text
    inputs = (torch.randn(2, 128, 1, 3, 5).to(family.dtype), torch.tensor([0.2, 0.9]), Conditioning(text, controls), 1)

    with torch.no_grad():
        given = family.predict(parts.denoiser.transformers[MODEL.experts[0]], *inputs)
        expected = family.predict(REFERENCE.load_pipeline(tiny(KEY), family.dtype).transformer, *inputs)

    assert (given - expected).float().norm() < tolerance * expected.float().norm()


def test_a_lone_control_is_padded_as_the_stock_pipeline_pads_it(load, tiny):
    photo(Path("after/a.png"), (64, 64))
    control = photo(Path("before/a.png"), (75, 50), which=1)
    options = {"model_kwargs": {"match_target_res": False}}
    parts = load(KEY, dataset_path="after", control_path="before", default_caption="a cat", model=options)
    pipeline = REFERENCE.load_pipeline(tiny(KEY))
    call_options = REFERENCE.call_options((64, 64), controls=[Image.open(control)])

    _, given = stock.first_call(parts.denoiser.transformers, lambda: parts.stepper.loss(parts.batches.at(0)))
    _, expected = stock.first_call(
        {"transformer": pipeline.transformer}, lambda: REFERENCE.generate(pipeline, prompt="a cat", **call_options)
    )

    assert given["image_cond_ids"].shape == (5 * 4, 4)
    for name in ("image_cond_hidden_states", "image_cond_ids"):
        torch.testing.assert_close(given[name], expected[name])


def test_the_vae_runs_in_fp32_in_a_bf16_job(load):
    in_bf16, in_fp32 = (load(KEY, train={"dtype": dtype}).batches.at(0).latents for dtype in ("bf16", "fp32"))
    assert torch.equal(in_bf16, in_fp32)


@pytest.mark.parametrize(("controls", "layers"), [(0, 36), (1, 48)])
def test_the_blocks_for_controls_are_trained_only_in_a_job_that_has_controls(run, controls, layers):
    done = run(KEY, controls=controls, steps=2)
    saved = safetensors.torch.load_file(done.outputs.lora(MODEL.experts[0]))
    ups = {name: tensor for name, tensor in saved.items() if "lora_B" in name}

    assert len(ups) == layers
    assert any(".image_cond." in name for name in ups) == bool(controls)
    assert all(tensor.any() for tensor in ups.values())


@pytest.mark.parametrize(
    "choices",
    [{"whole": 2, "selective": 3, "keeps_mlp_output": True}, {"whole": 3, "offloaded_blocks": small.BLOCKS}],
    ids=["checkpointing", "offloading"],
)
def test_passes_with_and_without_controls_can_alternate_under_any_plan(choices):
    """A pass without controls skips blocks in the middle of the transformer's order."""

    def outcomes(stepper):
        edit = small.batch(stepper, items=2)
        plain = replace(edit, conditioning=Conditioning(edit.conditioning.text, []))
        results = [stepper.forward_backward.run([batch]) for batch in (plain, edit, plain)]
        return [(loss, list(gradients.values())) for loss, gradients in results]

    expected = outcomes(small.stepper(KEY, padded_text=True))

    assert [len(gradients) for _, gradients in expected] == [48, 60, 48]
    torch.testing.assert_close(outcomes(small.stepper(KEY, padded_text=True, **choices)), expected)


@pytest.mark.parametrize("is_whole_pipeline", [True, False])
def test_the_snippet_runs_without_the_prompt_rewriter(run, tiny, monkeypatch, is_whole_pipeline):
    """The first job is an edit on a whole pipeline. The second generates, on a folder with only a transformer."""
    options = {"controls": 1}
    if not is_whole_pipeline:
        shutil.copytree(tiny(KEY) / "transformer", "tuned/transformer")
        options = {"model_path": str(Path("tuned").absolute()), "model": {"extras_name_or_path": str(tiny(KEY))}}
    sample = {"width": 48, "height": 32, "guidance_scale": 2.5}
    done = run(KEY, steps=1, sample=sample, sample_prompts=["a cat"], **options)
    code = diffusers_snippet(TrainingSummary.in_folder(MODEL, done.job.process, done.outputs))
    monkeypatch.chdir(done.outputs.folder)
    photo(Path("input_1.png"))

    exec(code.replace(MODEL.repo, str(tiny(KEY))).replace('"cuda"', '"cpu"'), names := {})

    pipeline = names["pipe"]
    assert Image.open("output.png").size == (48, 32)
    assert ("input_1.png" in code) == is_whole_pipeline
    assert "prompt_upsampler" in diffusers.ModularPipeline.from_pretrained(str(tiny(KEY))).components
    assert "prompt_upsampler" not in pipeline.components
    assert (pipeline.transformer is not names.get("transformer")) == is_whole_pipeline
    assert len(pipeline.transformer.peft_config) == 1
    assert (pipeline.guider.guidance_scale, pipeline.vae.dtype) == (2.5, torch.float32)


def test_only_the_three_folders_are_downloaded_and_the_tokenizer_comes_with_its_encoder(hub, tiny, monkeypatch):
    use_hub_here(monkeypatch, hub.url)
    repo = shutil.copytree(tiny(KEY), hub.repo(MODEL.repo), dirs_exist_ok=True)
    for name in ("model.safetensors", "ae.safetensors", "config.json"):  # the same model, in its maker's format
        (repo / name).write_text("{}")
    base = ModelConfig(name_or_path=MODEL.repo)
    settings = Settings.from_env()

    encoder = download_missing(settings, parts_of(settings, MODEL, base))["text_encoder"]

    assert sorted(hub.downloads) == sorted(f"{MODEL.repo}/{file.relative_to(repo)}" for file in repo.glob("*/*"))
    (encoder / "tokenizer_config.json").unlink()
    assert not is_whole(MODEL.spec.roles["text_encoder"], encoder)


def test_a_token_with_access_is_recognised_although_the_repo_has_no_model_index(hub, monkeypatch):
    hub.repo(MODEL.repo).mkdir(parents=True)
    hub.gated[MODEL.repo] = "hf_accepted"
    assert not lookups.may_download(MODEL.repo)
    monkeypatch.setenv("HF_TOKEN", "hf_accepted")
    assert lookups.may_download(MODEL.repo)
