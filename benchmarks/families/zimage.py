"""Z-Image and Z-Image-Turbo."""

from typing import Any

import torch
import transformers

from benchmarks.families import flux
from benchmarks.families.qwen3 import qwen3_config
from lorapod.models import Model
from lorapod.planning.workload import Bucket

# The MLP is 8/3 as wide as the model. At this width, every layer suits all ways of quantising.
TINY_CONFIG = {
    "n_layers": 5,
    "n_refiner_layers": 1,
    "dim": 192,
    "n_heads": 6,
    "n_kv_heads": 6,
    "axes_dims": (8, 12, 12),
    "cap_feat_dim": 64,
}
SHALLOW_CONFIG = {"n_layers": 5}
VAE_CONFIG = flux.VAE_CONFIG


def text_encoders(model: Model) -> list[Any]:
    return [transformers.Qwen3Model(qwen3_config("4B"))]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    ids = torch.zeros(prompts, model.spec.text.max_tokens, dtype=torch.long, device="meta")
    encoder(ids, attention_mask=torch.ones_like(ids), use_cache=False)
