"""Qwen-Image-2.1."""

from typing import Any

import torch
import transformers

from benchmarks.families.qwen3 import qwen3_vl_config
from lorapod.models import Model
from lorapod.planning.workload import Bucket

TINY_CONFIG = {
    "num_layers": 5,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "axes_dims_rope": (8, 12, 12),
    "context_in_dim": 64,
}
SHALLOW_CONFIG = {"num_layers": 5}
VAE_CONFIG: dict[str, Any] = {}


def text_encoders(model: Model) -> list[Any]:
    return [transformers.Qwen3VLModel(qwen3_vl_config("8B"))]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    kept = []  # tensors that stay in memory while the language model runs
    if bucket.controls:
        grid = torch.tensor([[1, height // 16, width // 16] for width, height in bucket.controls] * prompts)
        patches = torch.empty(int(grid.prod(1).sum()), 1536, device="meta")
        interpolation = {  # of the learned positions, which would be computed beside the grid on the CPU
            "interp_indices": torch.empty(len(patches), 4, dtype=torch.long, device="meta"),
            "interp_weights": torch.empty(len(patches), 4, device="meta"),
        }
        encoder.visual.rotary_emb.register_forward_pre_hook(lambda _, given: tuple(t.to("meta") for t in given))
        seen = encoder.visual(patches.bfloat16(), grid_thw=grid, **interpolation)
        kept += [patches, seen, [features.clone() for features in (seen.pooler_output, *seen.deepstack_features)]]
    tokens = model.spec.text.template_tokens + bucket.text_tokens + bucket.slot_tokens
    ids = torch.zeros(prompts, tokens, dtype=torch.long, device="meta")
    encoder.language_model(ids, attention_mask=torch.ones_like(ids), use_cache=False)
