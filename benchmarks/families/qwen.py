"""Qwen-Image and its edit models."""

from typing import Any

import torch
import transformers

from lorapod.models import Model
from lorapod.planning.workload import Bucket

TINY_CONFIG = {
    "num_layers": 5,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "axes_dims_rope": (8, 12, 12),
    "joint_attention_dim": 64,
}
SHALLOW_CONFIG = {"num_layers": 5}
VAE_CONFIG: dict[str, Any] = {}
_TEXT = {
    "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
    "num_attention_heads": 28, "num_key_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}  # fmt: skip
_VISION = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}


def text_encoders(model: Model) -> list[Any]:
    config = transformers.Qwen2_5_VLConfig(text_config=_TEXT, vision_config=_VISION)
    return [transformers.Qwen2_5_VLForConditionalGeneration(config)]


def encode(model: Model, encoder: Any, bucket: Bucket, prompts: int) -> None:
    kept = []  # tensors that stay in memory while the language model runs
    pictures = prompts * len(bucket.controls)
    if pictures:
        side = round((bucket.seen_pixels / len(bucket.controls)) ** 0.5 / 28) * 2  # patches
        patches = torch.empty(pictures * side**2, 1176, device="meta")
        grid = torch.tensor([[1, side, side]] * pictures)
        encoder.model.visual.rotary_emb.register_forward_pre_hook(lambda _, given: tuple(t.to("meta") for t in given))
        kept += [patches, encoder.model.visual(patches.bfloat16(), grid_thw=grid)]
    ids = torch.zeros(prompts, bucket.text_tokens + model.spec.text.template_tokens, dtype=torch.long, device="meta")
    encoder.model.language_model(ids, attention_mask=torch.ones_like(ids), use_cache=False)
