"""FLUX.2 [klein] base, which both generates and edits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLFlux2, Flux2Transformer2DModel
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor
from transformers import Qwen2Tokenizer, Qwen3Model

from lorapod.data.views import Prompt
from lorapod.models.flux2 import ENCODER_LAYERS
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families import patches
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.chat import USER_CLOSING, USER_OPENING, plain_text
from lorapod_trainer.families.flux2_vae import Flux2Vae
from lorapod_trainer.families.processors import JointProcessor, Rotation, rotate
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Layout

# Qwen3's chat template adds an empty thought when thinking is turned off. The transformer gets these tokens too.
_CLOSING = f"{USER_CLOSING}<think>\n\n</think>\n\n"
_PICTURE_DISTANCE = 10  # on the first axis of positions, from the target to the first control, and between controls


class Flux2(Flux2Vae, Family):
    transformer_class = Flux2Transformer2DModel
    vae_class = AutoencoderKLFlux2
    layout = Layout(
        blocks=("transformer_blocks", "single_transformer_blocks"), shared_inputs=JointProcessor.SHARED_INPUTS
    )
    depth_keys = ("num_layers", "num_single_layers")

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        tokenizer = Qwen2Tokenizer.from_pretrained(self.paths["tokenizer"])
        depth = max(ENCODER_LAYERS)
        encoder = self.load(
            Qwen3Model, "text_encoder", qtype, num_hidden_layers=depth, layer_types=["full_attention"] * depth
        )
        max_tokens = self.model.spec.text.max_tokens

        def encode(prompts: Sequence[Prompt]) -> list[Tensors]:
            texts = [USER_OPENING + plain_text(prompt.text) + _CLOSING for prompt in prompts]
            inputs = tokenizer(texts, padding="max_length", max_length=max_tokens, truncation=True, return_tensors="pt")
            # The last layer that is loaded is not the model's last, so its output must not pass the final norm.
            layers = encoder(
                **inputs.to(self.device), output_hidden_states=True, tie_last_hidden_states=False, use_cache=False
            ).hidden_states
            # The padding's outputs are kept: the transformer has no mask, and was trained on them.
            sequences = torch.cat([layers[index] for index in ENCODER_LAYERS], dim=-1)
            return [{"sequence": sequence} for sequence in sequences]

        return encode

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        for block in transformer.transformer_blocks:
            block.attn.set_processor(JointProcessor(attention, text_first=True))
        for block in transformer.single_transformer_blocks:
            block.attn.set_processor(_ParallelProcessor(attention))

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        sequence = conditioning.text["sequence"]
        pictures = [noisy, *(control.to(noisy.dtype) for control in conditioning.controls)]  # controls stay clean
        image_positions = [
            _positions(noisy.device, number * _PICTURE_DISTANCE, latents.shape[-2], latents.shape[-1], 1)
            for number, latents in enumerate(pictures)
        ]
        tokens = transformer(
            hidden_states=torch.cat([latents.flatten(2).transpose(1, 2) for latents in pictures], dim=1),
            timestep=patches.unit_timestep(levels, noisy),
            encoder_hidden_states=sequence,
            txt_ids=_positions(noisy.device, 0, 1, 1, sequence.shape[1]).expand(len(noisy), -1, -1),
            img_ids=torch.cat(image_positions).expand(len(noisy), -1, -1),
            return_dict=False,
        )[0]  # (batch, tokens of all pictures, channels)
        target_tokens = self.model.spec.latent.tokens_in(noisy.shape)
        return tokens[:, :target_tokens].transpose(1, 2).reshape(noisy.shape)

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        """Return FLUX.1's shift, with which ostris/ai-toolkit and musubi-tuner train these models too."""
        return Shift.by_tokens(self.model.spec.latent.tokens_in(latent_shape), (256, 0.5), (4096, 1.15))

    def sampling_shift(self, latent_shape: Sequence[int], steps: int) -> Shift:
        return Shift(math.exp(compute_empirical_mu(self.model.spec.latent.tokens_in(latent_shape), steps)))

    def lora_stem(self, module: str) -> str:
        return f"transformer.{module}"


class _ParallelProcessor:
    """The processor for the single blocks, in which attention and the MLP share their first and last layers."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def __call__(self, attn: Any, hidden_states: Tensor, attention_mask: None, image_rotary_emb: Rotation) -> Tensor:
        # One split, because the backward pass of each slice would fill a gradient as wide as all five parts.
        widths = [attn.inner_dim] * 3 + [attn.mlp_hidden_dim] * 2
        *projections, gate, inner = attn.to_qkv_mlp_proj(hidden_states).split(widths, dim=-1)
        query, key, value = (projection.unflatten(-1, (attn.heads, -1)) for projection in projections)
        query = rotate(attn.norm_q(query), image_rotary_emb)
        key = rotate(attn.norm_k(key), image_rotary_emb)
        attended = self._attention(query, key, value).flatten(2)
        return attn.to_out(torch.cat([attended, F.silu(gate) * inner], dim=-1))


def _positions(device: torch.device, picture: int, rows: int, columns: int, text_tokens: int) -> Tensor:
    """Return (picture, row, column, index in the text) for each token of one picture, or of the text."""
    counted_axes = (torch.arange(count, device=device) for count in (rows, columns, text_tokens))
    return F.pad(torch.cartesian_prod(*counted_axes), (1, 0), value=picture)
