"""The trainer's inputs to the transformer, its latents and its previews, compared with the stock pipelines'."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from lorapod.data.media.start_picture import is_clip, read_first_frame
from lorapod.models import MODELS
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.inference.sample import starting_noise
from tests.support import stock
from tests.support.controls import shrink_controls
from tests.support.families import reference_for
from tests.support.media import clip, photo

CONTROL_SIDE = 128
CAPTION = "a  café sign &amp;amp; a {red} cat"  # exercises Wan's cleaning and Qwen's template


def _case(tmp_path, reference):
    """Params for a dataset of one item that needs no resizing, and its controls."""
    model = reference.model
    # Training treats an aligned control as the stock pipeline does only if the target has that pipeline's area.
    size = (CONTROL_SIDE, CONTROL_SIDE) if model.has_aligned_controls else (96, 64)
    params = {"dataset_path": str(tmp_path / "data"), "resolution": max(size), "default_caption": CAPTION}
    if model.kind == "video":
        clip(tmp_path / "data" / "a.mp4", frames=5, size=size, grey=lambda index: 40 * index + 20)
        params["num_frames"] = 5
    else:
        photo(tmp_path / "data" / "a.png", size)
    sizes = [size] if model.has_aligned_controls else [(300, 200), (120, 160), (64, 64)]
    controls = [
        photo(tmp_path / f"control{n}" / "a.png", size, which=n + 1)
        for n, size in enumerate(sizes[: reference.controls])
    ]
    if controls:
        params["control_path"] = [str(path.parent) for path in controls]
    params |= {
        "dataset": {"caption_dropout_rate": 0},
        "model": {"model_kwargs": {"match_target_res": reference.matches_target}},
    }
    if model.starts_from_picture:
        return params, size, [read_first_frame(tmp_path / "data" / "a.mp4")]
    pictures = [Image.open(path) for path in controls]
    if pictures and reference.matches_target:  # The first has the target's shape, so it is cropped as the target is.
        pictures[0] = ImageOps.fit(pictures[0], size)
    return params, size, pictures


def _noise_level(expert):
    return 0.931 if expert.name == "high_noise" else 0.377


_OPTIONAL_EDITS = [f"{key}+edit" for key, model in MODELS.items() if model.controls and not model.needs_controls]


@pytest.fixture(params=[*MODELS, *_OPTIONAL_EDITS])
def reference(request):
    """A model that both generates and edits is tested in both ways."""
    key, _, edit = request.param.partition("+")
    reference = reference_for(MODELS[key])
    if edit:
        reference.controls = reference.model.max_controls
    return reference


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_transformer_input_equals_the_stock_pipelines(load, tiny, tmp_path, reference, dtype, monkeypatch):
    model = reference.model
    shrink_controls(monkeypatch, reference, CONTROL_SIDE)
    params, size, controls = _case(tmp_path, reference)
    parts = load(model.key, full_prompts=True, train={"dtype": dtype}, **params)
    pipeline = reference.load_pipeline(tiny(model.key), parts.family.dtype)
    target = parts.batches.sampler.at(0)[0].target
    frames = target.read() if model.kind == "video" else [Image.open(target.path)]

    for expert in model.experts:
        level = _noise_level(expert)
        batch = replace(parts.batches.at(0), levels=torch.tensor([level]), expert=expert)
        options = reference.call_options(size, len(frames), controls)
        options["latents"] = reference.noised_latents(pipeline, frames, batch.noise, level)
        stock.use_levels(pipeline, level)
        called, given = stock.first_call(
            {e.component: transformer for e, transformer in parts.denoiser.transformers.items()},
            lambda batch=batch: parts.stepper.loss(batch),
        )
        stock_called, expected = stock.first_call(
            {e.component: getattr(pipeline, e.component) for e in model.experts},
            lambda options=options: reference.generate(pipeline, prompt=CAPTION, num_inference_steps=1, **options),
        )
        expected = reference.without_masked_text(expected)
        assert called == stock_called
        assert given.keys() == expected.keys()
        for name, value in expected.items():
            tolerances = {}
            if name == reference.noisy_argument:  # the pipelines noise in bf16, and the trainer in fp32
                tolerances = dict.fromkeys(("atol", "rtol"), 1e-5 if dtype == "fp32" else 2e-2)
            torch.testing.assert_close({name: given[name]}, {name: value}, **tolerances)


def test_the_loss_is_zero_for_the_latents_that_the_stock_pipeline_arrives_at(
    load, tiny, tmp_path, reference, monkeypatch
):
    """One step of the stock pipeline goes from a noisy input to the clean latents that the model believes in.

    Training on those latents, at that same input, must leave nothing to learn. With the wrong sign it would.
    """
    model = reference.model
    shrink_controls(monkeypatch, reference, CONTROL_SIDE)
    params, size, controls = _case(tmp_path, reference)
    parts = load(model.key, full_prompts=True, **params)
    pipeline = reference.load_pipeline(tiny(model.key))
    expert = model.experts[-1]
    level = _noise_level(expert)
    batch = replace(parts.batches.at(0), levels=torch.tensor([level]), expert=expert)
    noisy = batch.noise
    frames = len(parts.batches.sampler.at(0)[0].target.read())

    stock.use_levels(pipeline, level)
    arrived = reference.generate(
        pipeline,
        prompt=CAPTION,
        num_inference_steps=1,
        latents=reference.as_pipeline_latents(pipeline, noisy),
        output_type="latent",
        **reference.call_options(size, frames, controls),
    )
    with torch.no_grad():
        guidance = parts.job.process.train.cfg_scale
        velocity = parts.denoiser.predict(
            expert, noisy, batch.levels, batch.conditioning, guidance=guidance, strength=1
        )
        clean = noisy - level * velocity
        torch.testing.assert_close(reference.as_output_latents(pipeline, clean), arrived, atol=1e-4, rtol=0)
        noise = (noisy - (1 - level) * clean) / level
        assert parts.stepper.loss(replace(batch, latents=clean, noise=noise)) < 1e-6 * velocity.square().mean()
    assert velocity.abs().mean() > 0.01


def test_training_latents_decode_through_the_stock_pipeline_as_the_vaes_own_do(
    load, tiny, tmp_path, reference, monkeypatch
):
    model = reference.model
    shrink_controls(monkeypatch, reference, CONTROL_SIDE)
    params, size, controls = _case(tmp_path, reference)
    parts = load(model.key, **params | {"model": {}})
    latents, frames = parts.batches.at(0).latents, parts.batches.sampler.at(0)[0].target.read()
    pipeline = reference.load_pipeline(tiny(model.key))
    pixels = torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)[None] / 127.5 - 1
    with torch.no_grad():
        expected = reference.round_trip(pipeline.vae, pixels)
        torch.testing.assert_close(parts.family.decode_latents(pipeline.vae, latents), expected, atol=1e-4, rtol=0)
    generated = reference.decoded(pipeline, latents, reference.call_options(size, len(frames), controls))
    torch.testing.assert_close(generated, (expected / 2 + 0.5).clamp(0, 1), atol=1e-4, rtol=0)


def test_a_preview_is_what_the_stock_pipeline_generates(load, tiny, reference, monkeypatch):
    model = reference.model
    frames = 5 if model.kind == "video" else 1
    shrink_controls(monkeypatch, reference, 64)  # the size of the preview
    prompt = {"prompt": "a cat", "num_frames": frames}
    parts = load(
        model.key, full_prompts=True, controls=reference.controls, sample_prompts=[prompt], sample={"sample_steps": 4}
    )
    (preview,) = parts.job.previews
    with mock.patch.object(parts.family, "decode_latents", wraps=parts.family.decode_latents) as decode:
        parts.previewer.generate(0, lambda: False)
    _, latents = decode.call_args.args

    pipeline = reference.load_pipeline(tiny(model.key))
    reference.use_preview_schedule(pipeline)
    controls = [read_first_frame(path) if is_clip(path) else Image.open(path) for path in preview.controls]
    expected = reference.generate(
        pipeline,
        prompt="a cat",
        num_inference_steps=4,
        latents=reference.as_pipeline_latents(pipeline, starting_noise(model.spec.latent, preview)),
        output_type="latent",
        **reference.call_options((preview.width, preview.height), frames, controls, preview.guidance),
    )
    torch.testing.assert_close(reference.as_output_latents(pipeline, latents), expected, atol=1e-3, rtol=0)


def test_neither_a_batch_nor_padding_changes_an_items_prediction(load, reference):
    """On a GPU, captions of all lengths are padded to one shape."""
    parts = load(reference.model.key, controls=reference.controls)
    family = parts.family
    example = parts.batches.sampler.at(0)[0]
    batch = parts.batches.at(0)
    prompts = [replace(example.prompts[0], text=text) for text in ("a cat", "a cat on a mat, " * 12)]
    texts = family.load_text_encoder()(prompts)

    def predict(texts, *, padded=False):
        def repeated(tensor):
            return tensor.repeat_interleave(len(texts), dim=0)

        conditioning = Conditioning(family.stack_text(texts), list(map(repeated, batch.conditioning.controls)))
        if padded:
            conditioning = family.pad_text(conditioning, parts.denoiser.image_tokens(batch.noise, conditioning), 400)
        noisy, levels = repeated(batch.noise), repeated(batch.levels)
        with torch.no_grad():
            return parts.denoiser.predict(batch.expert, noisy, levels, conditioning, guidance=1, strength=1)

    alone = torch.cat([predict([text]) for text in texts])
    assert (alone[0] - alone[1]).abs().max() > 1e-3
    torch.testing.assert_close(predict(texts), alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(predict(texts, padded=True), alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(predict(texts[:1], padded=True), alone[:1], atol=1e-4, rtol=0)
