"""FLUX.2 [klein]."""

from typing import Any

import torch
import transformers

from benchmarks.families.qwen3 import Size, qwen3_config
from lorapod.models import Model
from lorapod.models.flux2 import ENCODER_LAYERS
from lorapod.planning.workload import Bucket

TINY_CONFIG = {
    "num_layers": 2,
    "num_single_layers": 3,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "axes_dims_rope": (8, 8, 8, 8),
    "joint_attention_dim": 64,
}
SHALLOW_CONFIG = {"num_layers": 2, "num_single_layers": 4}
VAE_CONFIG: dict[str, Any] = {}
_ENCODER_SIZES: dict[str, Size] = {"flux2_klein_4b": "4B", "flux2_klein_9b": "8B"}


def text_encoders(model: Model) -> list[Any]:
    config = qwen3_config(_ENCODER_SIZES[model.key])
    config.num_hidden_layers = max(ENCODER_LAYERS)
    return [transformers.Qwen3Model(config)]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    ids = torch.zeros(prompts, bucket.text_tokens, dtype=torch.long, device="meta")
    layers = encoder(ids, torch.ones_like(ids), output_hidden_states=True, use_cache=False).hidden_states
    torch.cat([layers[index] for index in ENCODER_LAYERS], dim=-1)
