"""FLUX.1."""

from typing import Any

import torch
import transformers

from lorapod.models import Model
from lorapod.planning.workload import Bucket

TINY_CONFIG = {
    "num_layers": 2,
    "num_single_layers": 3,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "axes_dims_rope": (8, 12, 12),
    "joint_attention_dim": 64,
    "pooled_projection_dim": 64,
}
SHALLOW_CONFIG = {"num_layers": 2, "num_single_layers": 4}
VAE_CONFIG = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
}
T5_XXL: dict[str, Any] = {
    "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "d_kv": 64, "feed_forward_proj": "gated-gelu",
}  # fmt: skip


def text_encoders(model: Model) -> list[Any]:
    clip = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    t5 = transformers.T5Config(vocab_size=32128, **T5_XXL)
    return [transformers.CLIPTextModel(clip), transformers.T5EncoderModel(t5)]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    encoder(torch.zeros(prompts, bucket.text_tokens, dtype=torch.long, device="meta"))
