"""Makes the demo's model from nothing: `python -m tools.pretrain_demo lorapod/demo/model`.

It uses none of our trainer's code, and takes its conventions from the stock pipeline. So a LoRA for this model
works in that pipeline only if our trainer's conventions are right. Another CPU rounds otherwise, and gets a model
that is as good but not the same.
"""

import argparse
import functools
import math
import random
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from PIL import Image, ImageDraw
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

from lorapod.demo.drawings import GROUNDS, SHAPES, SIDE, Scene, scenes
from tools.descent import descend

TEXT_WIDTH, TEXT_TOKENS = 64, 12
VAE_STEPS, VAE_BATCH = 3000, 8
FLOW_STEPS, FLOW_BATCH, FLOW_PICTURES = 4000, 48, 8000
_GRID = SIDE // 8
_WORDS = sorted({"on", *GROUNDS, *(word for shape in SHAPES for word in shape.split())})


def untrained() -> Any:
    letters = string.ascii_lowercase + string.digits + ",."
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", *letters, *(f"▁{word}" for word in _WORDS)]
    t5_tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=TEXT_TOKENS)
    spellings = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    clip = CLIPTextConfig(
        vocab_size=len(spellings),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=len(spellings) - 2,
        eos_token_id=len(spellings) - 1,
    )
    t5 = T5Config(vocab_size=len(pieces), d_model=TEXT_WIDTH, d_ff=64, d_kv=32, num_heads=1, num_layers=1)
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(8, 16, 32, 64),
            norm_num_groups=2,
            latent_channels=16,
            use_quant_conv=False,
            use_post_quant_conv=False,
            mid_block_add_attention=False,
            sample_size=SIDE,
            scaling_factor=0.3611,
            shift_factor=0.1159,
        ),
        text_encoder=CLIPTextModel(clip),
        tokenizer=CLIPTokenizer(vocab={text: n for n, text in enumerate(spellings)}, merges=[], model_max_length=77),
        text_encoder_2=T5EncoderModel(t5).eval(),
        tokenizer_2=t5_tokenizer,
        transformer=FluxTransformer2DModel(
            num_layers=2,
            num_single_layers=3,
            num_attention_heads=4,
            attention_head_dim=32,
            axes_dims_rope=(4, 14, 14),
            joint_attention_dim=TEXT_WIDTH,
            pooled_projection_dim=32,
            guidance_embeds=True,
        ),
    )


def pixels_of(pictures: Iterable[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures])).permute(0, 3, 1, 2) / 127.5 - 1


def cluttered(rng: random.Random) -> Image.Image:
    """A scene with blots of any colour, so that the VAE can also carry what the transformer never sees."""
    picture = Scene.placed(rng.choice(SHAPES), rng.choice(list(GROUNDS)), rng).draw()
    picture = picture.resize((2 * SIDE, 2 * SIDE), Image.Resampling.NEAREST)
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.randrange(7)):
        x, y, width, height = *(rng.uniform(0, 2 * SIDE) for _ in "xy"), *(5 + 28 * rng.random() ** 2 for _ in "xy")
        colour = tuple(rng.choice((rng.randrange(256), 250, 40)) for _ in "rgb")
        rng.choice((pen.ellipse, pen.rectangle))((x - width, y - height, x + width, y + height), colour)
    return picture.reduce(2)


def encoded(vae: Any, pixels: Tensor) -> Tensor:
    return (vae.encode(pixels).latent_dist.mode() - vae.config.shift_factor) * vae.config.scaling_factor


def train_vae(vae: Any, rng: random.Random, steps: int) -> None:
    """Its latents get FLUX's own mean and spread. The decoder learns to overlook some noise in them."""

    def loss() -> Tensor:
        pixels = pixels_of(cluttered(rng) for _ in range(VAE_BATCH))
        latents = encoded(vae, pixels)
        blurred = latents + 0.3 * torch.rand(VAE_BATCH, 1, 1, 1) * torch.randn_like(latents)
        again = vae.decode(blurred / vae.config.scaling_factor + vae.config.shift_factor).sample
        spread, mean = torch.std_mean(latents, dim=(0, 2, 3))
        return F.smooth_l1_loss(again, pixels, beta=0.2) + 0.01 * (mean.square() + (spread - 1).square()).mean()

    vae.to(memory_format=torch.channels_last)
    descend(vae, loss, steps, lambda name: "block" in name)
    vae.to(memory_format=torch.contiguous_format)
    with torch.no_grad():  # the posterior's variance was not trained: a sample is to be the mode
        vae.encoder.conv_out.weight[16:], vae.encoder.conv_out.bias[16:] = 0, -20


def worded(scene: Scene, rng: random.Random) -> str:
    """Some captions lack a part, and some have a word that means nothing, as a trigger word does at first."""
    nonsense = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 4)))
    parts = {nonsense: 0.25, f"a {scene.subject}": 0.9, f"on {scene.ground}": 0.95}
    return " ".join(part for part, chance in parts.items() if rng.random() < chance)


@torch.no_grad()
def mute(pipeline: Any) -> None:
    """Each block starts as the identity. Guidance and CLIP stay without effect, and T5 reads each word by itself."""
    transformer, embed = pipeline.transformer, pipeline.transformer.time_text_embed
    silent = [embed.guidance_embedder.linear_2, embed.text_embedder.linear_2]
    modulations = [layer for name, layer in transformer.named_modules() if name.endswith(".linear")]
    attention = pipeline.text_encoder_2.encoder.block[0].layer[0].SelfAttention.o
    for layer in (*silent, *modulations, transformer.proj_out, attention):
        for weight in layer.parameters():
            weight.zero_()
    embed.guidance_embedder.requires_grad_(False)
    embed.text_embedder.requires_grad_(False)


def train_transformer(pipeline: Any, rng: random.Random, steps: int) -> None:
    transformer, known = pipeline.transformer, scenes(SHAPES, FLOW_PICTURES, seed=1)
    tokenize = functools.partial(
        pipeline.tokenizer_2, padding="max_length", max_length=TEXT_TOKENS, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        groups = (known[start : start + 50] for start in range(0, len(known), 50))
        latents = torch.cat([encoded(pipeline.vae, pixels_of(scene.draw() for scene in group)) for group in groups])
        tokens = pipeline._pack_latents(latents.contiguous(), len(latents), 16, _GRID, _GRID)
        words = pipeline.text_encoder_2(torch.arange(len(pipeline.tokenizer_2))[:, None]).last_hidden_state[:, 0]
    places = pipeline._prepare_latent_image_ids(1, _GRID // 2, _GRID // 2, "cpu", torch.float32)

    def loss() -> Tensor:
        chosen = rng.sample(range(len(known)), FLOW_BATCH)
        ids = tokenize([worded(known[index], rng) for index in chosen]).input_ids
        clean, levels = tokens[chosen], torch.sigmoid(0.7 + 1.4 * torch.randn(FLOW_BATCH))
        noise = torch.randn_like(clean)
        # The pipeline pads to 512 tokens unless told otherwise. Pads are all alike, so a bias can stand for more.
        more_pads = (ids == 0) * (7 * torch.rand(FLOW_BATCH, 1) - 1.5).relu()
        velocity = transformer(
            hidden_states=clean.lerp(noise, levels[:, None, None]),
            timestep=levels,
            guidance=torch.ones(FLOW_BATCH),
            pooled_projections=torch.zeros(FLOW_BATCH, transformer.config.pooled_projection_dim),
            encoder_hidden_states=words[ids],
            txt_ids=torch.zeros(TEXT_TOKENS, 3),
            img_ids=places,
            joint_attention_kwargs={"attention_mask": F.pad(more_pads, (0, len(places)))[:, None, None]},
        ).sample
        return F.mse_loss(velocity, noise - clean)

    descend(transformer, loss, steps, lambda name: "blocks" in name and "norm" not in name)


def pretrain(folder: Path, share: float = 1) -> None:
    torch.manual_seed(0)
    pipeline = untrained()
    mute(pipeline)
    train_vae(pipeline.vae, random.Random(0), math.ceil(share * VAE_STEPS))
    train_transformer(pipeline, random.Random(1), math.ceil(share * FLOW_STEPS))
    pipeline.to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", type=float, default=1, help="of the steps, for a quick trial")
    pretrain(**vars(parser.parse_args()))
