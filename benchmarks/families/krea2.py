"""Krea 2."""

from typing import Any

import torch
import transformers

from benchmarks.families.qwen3 import qwen3_vl_config
from lorapod.models import Model
from lorapod.planning.workload import Bucket

TINY_CONFIG = {
    "num_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "attention_head_dim": 32,
    "axes_dims_rope": (8, 12, 12),
    "intermediate_size": 384,
    "text_hidden_dim": 32,
    "text_num_attention_heads": 1,
    "text_num_key_value_heads": 1,
    "text_intermediate_size": 64,
}
SHALLOW_CONFIG = {"num_layers": 5}
VAE_CONFIG: dict[str, Any] = {}


def text_encoders(model: Model) -> list[Any]:
    return [transformers.Qwen3VLModel(qwen3_vl_config("4B"))]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    """Run the last prompt of a batch, while the rows of the others are held. Each is encoded alone, at full length."""
    text = model.spec.text
    width = model.spec.architecture(model.stock_config).text_width
    kept = [torch.empty(prompts, text.template_tokens + bucket.text_tokens, width, dtype=torch.bfloat16, device="meta")]
    ids = torch.zeros(1, text.template_tokens + text.max_tokens, dtype=torch.long, device="meta")
    output = encoder.language_model(
        ids, attention_mask=torch.ones_like(ids), output_hidden_states=True, use_cache=False
    )
    kept.append(torch.cat(output.hidden_states[2::3], dim=-1))
