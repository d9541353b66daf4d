"""FLUX.3 [klein] base."""

from typing import Any

import torch
import transformers

from benchmarks.families.qwen3 import qwen3_vl_config
from lorapod.models import Model
from lorapod.planning.workload import Bucket

TINY_CONFIG = {
    "num_layers": 1,
    "num_single_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "axes_dims_rope": (8, 8, 8, 8),
    "joint_attention_dim": 64,
}
SHALLOW_CONFIG = {"num_layers": 1, "num_single_layers": 3}
VAE_CONFIG: dict[str, Any] = {}


def text_encoders(model: Model) -> list[Any]:
    return [transformers.Qwen3VLModel(qwen3_vl_config("4B"))]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    ids = torch.zeros(prompts, bucket.text_tokens, dtype=torch.long, device="meta")
    output = encoder.language_model(
        ids, attention_mask=torch.ones_like(ids), position_ids=ids, output_hidden_states=True, use_cache=False
    )
    torch.cat(output.hidden_states[4:33:4], dim=-1)
