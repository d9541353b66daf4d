"""Wan."""

from typing import Any

import torch
import transformers

from benchmarks.families.flux import T5_XXL
from lorapod.models import Model
from lorapod.planning.workload import Bucket

TINY_CONFIG = {"num_layers": 5, "text_dim": 64, "ffn_dim": 128, "num_attention_heads": 2, "attention_head_dim": 32}
SHALLOW_CONFIG = {"num_layers": 5}
VAE_CONFIG: dict[str, Any] = {}


def text_encoders(model: Model) -> list[Any]:
    return [transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=256384, **T5_XXL))]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    ids = torch.zeros(prompts, bucket.text_tokens, dtype=torch.long, device="meta")
    encoder(ids, attention_mask=torch.ones_like(ids))
