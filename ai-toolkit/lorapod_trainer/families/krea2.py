"""Krea 2."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLQwenImage, Krea2Transformer2DModel
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import Qwen2Tokenizer, Qwen3VLModel

from lorapod.data.views import Prompt
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families import patches
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.causal_vae import CausalVae
from lorapod_trainer.families.chat import DESCRIBING_OPENING, USER_CLOSING, plain_text
from lorapod_trainer.families.processors import Rotation, rotate
from lorapod_trainer.families.ragged_text import RaggedText
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import WITHOUT_CUDNN, Attention, Padding
from lorapod_trainer.layers.lora import Layout, project

_TEXT_LAYERS = range(2, 36, 3)  # among the encoder's hidden states, of which the first is the embeddings


class Krea2(CausalVae, RaggedText, Family):
    """A text's `sequence` has one row for each real token. A row holds twelve of the encoder's layers side by side."""

    transformer_class = Krea2Transformer2DModel
    vae_class = AutoencoderKLQwenImage
    depth_keys = ("num_layers",)
    # Keys and values are narrower than queries, and only layers of one shape can share a product.
    layout = Layout(
        blocks=("transformer_blocks",), shared_inputs=(("attn.to_q", "attn.to_gate"), ("attn.to_k", "attn.to_v"))
    )

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        tokenizer = Qwen2Tokenizer.from_pretrained(self.paths["tokenizer"], padding_side="right")
        dropped = len(tokenizer(DESCRIBING_OPENING).input_ids)
        closing = tokenizer(USER_CLOSING).input_ids
        length = dropped + self.model.spec.text.max_tokens - len(closing)
        encoder = self.load(Qwen3VLModel, "text_encoder", qtype).language_model  # the vision tower is not used

        def encode_one(prompt: Prompt) -> Tensors:
            # As in the stock pipeline, the closing follows the padding, so that no caption is too long to keep it.
            text = DESCRIBING_OPENING + plain_text(prompt.text)
            tokens = tokenizer(text, max_length=length, padding="max_length", truncation=True)
            ids = torch.tensor([tokens.input_ids + closing], device=self.device)
            is_real = torch.tensor([tokens.attention_mask + [1] * len(closing)], device=self.device).bool()
            positions = is_real.cumsum(1) - 1
            states = encoder(
                ids, attention_mask=is_real, position_ids=positions, output_hidden_states=True, use_cache=False
            ).hidden_states
            rows = torch.cat([states[layer] for layer in _TEXT_LAYERS], dim=-1)
            return {"sequence": rows[is_real][dropped:]}

        return lambda prompts: [encode_one(prompt) for prompt in prompts]

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        processor = _GatedProcessor(attention)
        for block in transformer.transformer_blocks:
            block.attn.set_processor(processor)
        transformer.forward = functools.partial(_forward_with_text_last, transformer)

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        text = conditioning.text["sequence"].unflatten(-1, (transformer.config.num_text_layers, -1))
        tokens = transformer(
            hidden_states=patches.pack(noisy),
            encoder_hidden_states=text,
            timestep=levels.to(noisy.dtype),
            position_ids=_position_ids(text.shape[1], noisy),
            encoder_attention_mask=conditioning.text.get("mask"),
            return_dict=False,
        )[0]
        return patches.unpack(tokens, noisy.shape)

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        return Shift.by_tokens(self.model.spec.latent.tokens_in(latent_shape), (256, 0.5), (6400, 1.15))

    def lora_stem(self, module: str) -> str:
        return f"transformer.{module}"


def _position_ids(text_tokens: int, latents: Tensor) -> Tensor:
    """Return (tokens, 3): zeros for the text, and then (0, row, column) for each of the image's tokens."""
    axes = [torch.arange(count, device=latents.device, dtype=torch.float32) for count in patches.grid(latents.shape)]
    return F.pad(torch.cartesian_prod(*axes), (1, 0, text_tokens, 0))


def _forward_with_text_last(
    transformer: Any,
    *,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    position_ids: Tensor,
    encoder_attention_mask: Tensor | None = None,
    return_dict: bool,
) -> tuple[Tensor]:
    """Compute what the stock `forward` does. But the text goes last, so that its padding is at the sequence's end."""
    image_tokens = hidden_states.shape[1]
    text_tokens = encoder_hidden_states.shape[1]
    text_mask = None
    padding = None
    if encoder_attention_mask is not None:
        text_mask = encoder_attention_mask.bool()[:, None, None]
        padding = Padding.of(encoder_attention_mask, image_tokens, hidden_states.dtype)
    # The fusion has no LoRA, and keeps its stock attention. cuDNN would make a plan for each length of text.
    with torch.no_grad(), sdpa_kernel(WITHOUT_CUDNN):
        text = transformer.txt_in(transformer.text_fusion(encoder_hidden_states, text_mask))

    time = transformer.time_embed(timestep, dtype=hidden_states.dtype)
    modulation = transformer.time_mod_proj(F.gelu(time, approximate="tanh"))
    rotation = transformer.rotary_emb(position_ids.roll(-text_tokens, dims=0))
    hidden = torch.cat([transformer.img_in(hidden_states), text], dim=1)
    for block in transformer.transformer_blocks:
        hidden = block(hidden, modulation, rotation, padding)
    return (transformer.final_layer(hidden[:, :image_tokens], time),)


class _GatedProcessor:
    """Attention in which several query heads share a key and a value, and whose output passes through a gate."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def __call__(self, attn: Any, hidden_states: Tensor, padding: Padding | None, rotation: Rotation) -> Tensor:
        query, gate = project((attn.to_q, attn.to_gate), hidden_states)
        key, value = project((attn.to_k, attn.to_v), hidden_states)
        query, key, value = (x.unflatten(-1, (-1, attn.head_dim)) for x in (query, key, value))
        query = rotate(attn.norm_q(query), rotation)
        key = rotate(attn.norm_k(key), rotation)
        # Not every backend takes fewer heads for keys than for queries.
        key, value = (x.repeat_interleave(attn.num_heads // attn.num_kv_heads, dim=2) for x in (key, value))
        output = self._attention(query, key, value, padding).flatten(2)
        return attn.to_out[0](output * gate.sigmoid())
