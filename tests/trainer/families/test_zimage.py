"""What the shared tests cannot see of Z-Image: its own forward pass, its refiners and Turbo's training adapter."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch

from lorapod.config.schema import ModelOptions
from lorapod.data.views import Prompt
from lorapod.models import MODELS
from lorapod.planning.workload import Bucket
from lorapod_trainer.batch import Conditioning
from lorapod_trainer.families import family_of
from lorapod_trainer.layers import attention
from tests.support import small, stock

MODEL = MODELS["zimage_turbo"]
ADAPTER_FILE_BYTES = 340_194_488  # of the stock training adapter


@pytest.fixture
def family(tiny):
    paths = {name: tiny(MODEL.key) / name for name in MODEL.components}
    with torch.no_grad():
        yield family_of(MODEL)(MODEL, paths, ModelOptions(), torch.device("cpu"), torch.float32)


def load_transformer(family, backend=None, **config):
    """Load the tiny transformer. Without a `backend` it stays the stock one."""
    transformer = family.transformer_class.from_pretrained(family.paths["transformer"], dtype=torch.float32, **config)
    if backend:
        family.install_attention(transformer, attention.Attention(backend))
    return transformer


def random_texts(*lengths):
    return [{"sequence": torch.randn(length, 48)} for length in lengths]


def stock_velocity(transformer, noisy, levels, texts):
    return -torch.stack(transformer(list(noisy), 1 - levels, [text["sequence"] for text in texts])[0])


def separate_sequences(query, key, value, boundaries, *_):
    """Compute what torch's `varlen_attn` does. It has no kernel for the CPU."""
    lengths = boundaries.diff().tolist()
    assert min(lengths) > 0
    parts = zip(*(tensor.transpose(0, 1).split(lengths, dim=1) for tensor in (query, key, value)), strict=True)
    return torch.cat([torch.nn.functional.scaled_dot_product_attention(*part) for part in parts], dim=1).transpose(0, 1)


@pytest.mark.parametrize("size", [(128, 64), (80, 112)], ids=["no filler", "filler"])
@pytest.mark.parametrize(("backend", "is_padded"), [("math", False), ("math", True), ("varlen", True)])
def test_a_batch_gets_the_stock_pass_whatever_its_captions_lengths(family, monkeypatch, size, backend, is_padded):
    """The image's positions move by 32 where a caption grows from 32 tokens to 33."""
    monkeypatch.setattr(attention, "varlen_attn", separate_sequences)
    texts = random_texts(8, 32, 33, 96)
    noisy = torch.randn(len(texts), *MODEL.spec.latent.shape(size))
    levels = torch.tensor([0.1, 0.4, 0.7, 1.0])
    conditioning = Conditioning(family.stack_text(texts), [])
    if is_padded:
        conditioning = family.pad_text(conditioning, MODEL.spec.latent.tokens(size), 0)

    velocity = family.predict(load_transformer(family, backend), noisy, levels, conditioning, 1)

    expected = stock_velocity(load_transformer(family), noisy, levels, texts)
    torch.testing.assert_close(velocity, expected, atol=1e-4, rtol=0)


def test_a_picture_may_be_longer_than_the_stock_position_tables(family):
    texts = random_texts(8)
    noisy = torch.randn(1, *MODEL.spec.latent.shape((16 * 520, 16)))
    levels = torch.tensor([0.5])

    conditioning = Conditioning(family.stack_text(texts), [])
    velocity = family.predict(load_transformer(family, "math"), noisy, levels, conditioning, 1)

    expected = stock_velocity(load_transformer(family, axes_lens=[64, 1, 520]), noisy, levels, texts)
    torch.testing.assert_close(velocity, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "longest"), [((608, 416), 20), ((512, 512), 97), ((736, 928), 128)])
def test_the_blocks_get_as_many_tokens_as_were_planned_for_any_caption(family, size, longest):
    bucket = Bucket(latent=MODEL.spec.latent, size=size, text_tokens=longest)
    transformer = load_transformer(family).to("meta")
    replace(family, device=torch.device("meta")).install_attention(transformer, attention.Attention())
    tokens = set()
    transformer.layers[0].register_forward_pre_hook(lambda _, inputs: tokens.add(inputs[0].shape[1]))
    noisy = torch.empty(1, *MODEL.spec.latent.shape(size), device="meta")

    for length in (8, longest):
        conditioning = family.pad_text(
            Conditioning(family.stack_text(random_texts(length)), []), bucket.tokens, longest
        )
        family.predict(transformer, noisy, noisy.new_ones(1), conditioning.map(lambda text: text.to("meta")), 1)

    assert tokens == {bucket.tokens + bucket.padded().text_tokens}


def test_the_refiners_keep_nothing_for_the_backward_pass():
    stepper = small.stepper(MODEL.key)
    (transformer,) = stepper.denoiser.transformers.values()
    outputs = []
    for block in (*transformer.noise_refiner, *transformer.context_refiner):
        block.register_forward_hook(lambda _block, _inputs, output: outputs.append(output))

    assert stepper.loss(small.batch(stepper)).requires_grad
    assert [output.requires_grad for output in outputs] == [False, False]


def test_checkpointing_leaves_the_loss_and_the_gradients_unchanged():
    def outcome(**choices):
        return small.outcome(small.stepper(MODEL.key, padded_text=True, **choices), items=2)

    expected = outcome()

    assert expected[1].any()
    torch.testing.assert_close(outcome(whole=2, selective=2, keeps_mlp_output=True), expected, rtol=0, atol=0)


def test_empty_and_overlong_captions_are_encoded_as_the_stock_pipeline_does(family, tiny):
    captions = ["", " a cat\n", "z " * 600]

    encoded = family.load_text_encoder()([Prompt(caption, ()) for caption in captions])

    expected, _ = stock.load_pipeline(tiny(MODEL.key)).encode_prompt(captions, do_classifier_free_guidance=False)
    torch.testing.assert_close([text["sequence"] for text in encoded], expected)


def test_the_training_adapter_is_on_in_training_and_off_in_previews(load, tiny, tmp_path):
    """It has the keys of the stock adapter, which covers the main blocks, and those of the refiners too."""
    pipeline = stock.load_pipeline(tiny(MODEL.key))
    tensors = {}
    for name, layer in pipeline.transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.startswith(("layers", "noise_refiner", "context_refiner")):
            tensors[f"diffusion_model.{name}.lora_A.weight"] = (torch.randn(3, layer.in_features) / 5).bfloat16()
            tensors[f"diffusion_model.{name}.lora_B.weight"] = (torch.randn(layer.out_features, 3) / 5).bfloat16()
    path = tmp_path / "adapter.safetensors"
    safetensors.torch.save_file(tensors, path)

    parts = load(MODEL.key, model={"assistant_lora_path": str(path)})

    _, given = stock.first_call(parts.denoiser.transformers, lambda: parts.stepper.loss(parts.batches.at(0)))
    (transformer,) = parts.denoiser.transformers.values()
    with torch.no_grad():
        with parts.denoiser.for_inference():
            (in_previews,) = transformer(**given)[0]
        (in_training,) = transformer(**given)[0]
        torch.testing.assert_close([in_previews], pipeline.transformer(**given)[0], atol=1e-4, rtol=0)
        pipeline.load_lora_weights(path)
        torch.testing.assert_close([in_training], pipeline.transformer(**given)[0], atol=1e-4, rtol=0)
    assert (in_training - in_previews).abs().max() > 0.01


def test_the_recorded_rank_gives_the_size_of_the_stock_training_adapter():
    blocks = MODEL.spec.architecture(MODEL.stock_config).blocks
    features = sum(layer.in_features + layer.out_features for _, block in blocks for layer in block.layers)
    assert 2 * MODEL.training_adapter_rank * features == pytest.approx(ADAPTER_FILE_BYTES, rel=1e-3)
