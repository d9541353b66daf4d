"""Z-Image-Turbo and Z-Image."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import AutoencoderKL, ZImageTransformer2DModel
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn
from transformers import Qwen2Tokenizer, Qwen3Model

from lorapod.data.views import Prompt
from lorapod.models.zimage import BASE_SHIFT, TURBO_SHIFT
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.chat import USER_CLOSING, USER_OPENING, plain_text
from lorapod_trainer.families.flux_vae import FluxVae
from lorapod_trainer.families.ragged_text import RaggedText
from lorapod_trainer.families.zimage_forward import Forward, ZImageProcessor, filled_length
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Layout


class ZImage(FluxVae, RaggedText, Family):
    transformer_class = ZImageTransformer2DModel
    vae_class = AutoencoderKL
    depth_keys = ("n_layers",)
    layout = Layout(
        blocks=("layers",),
        shared_inputs=ZImageProcessor.SHARED_INPUTS,
        modulations=("adaLN_modulation.0",),
        time_embedder="t_embedder",
        modulations_use_silu=False,
    )
    precise = ("t_embedder",)  # it takes the dtype of its input from its weight
    draws_fp32_noise = True

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        tokenizer = Qwen2Tokenizer.from_pretrained(self.paths["tokenizer"], padding_side="right")
        max_length = self.model.spec.text.max_tokens
        encoder = self.load(Qwen3Model, "text_encoder", qtype)
        # The transformer reads the output of the last layer but one, without a norm.
        del encoder.layers[-1]
        encoder.norm = nn.Identity()

        def encode(prompts: Sequence[Prompt]) -> list[Tensors]:
            texts = [USER_OPENING + plain_text(prompt.text) + USER_CLOSING for prompt in prompts]
            # The stock pipeline pads to the full length, and rounding in bf16 depends on that length.
            inputs = tokenizer(texts, max_length=max_length, padding="max_length", truncation=True, return_tensors="pt")
            inputs = inputs.to(self.device)
            hidden = encoder(**inputs, use_cache=False).last_hidden_state
            return [{"sequence": rows[keep.bool()]} for rows, keep in zip(hidden, inputs.attention_mask, strict=True)]

        return encode

    def pad_text(self, conditioning: Conditioning, image_tokens: int, longest: int) -> Conditioning:
        """Pad the text, and leave room for the learned tokens that fill up the image and the caption."""
        longest = max(longest, conditioning.text["sequence"].shape[1])
        return super().pad_text(conditioning, filled_length(image_tokens), filled_length(longest))

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        for block in transformer.layers:
            block.attention.set_processor(ZImageProcessor(attention))
        # The job's backend was chosen for the main blocks' shapes, and may not work without padding.
        for block in (*transformer.noise_refiner, *transformer.context_refiner):
            block.attention.set_processor(ZImageProcessor(Attention()))
        _use_fused_norms(transformer)
        transformer.forward = Forward(transformer, self.device)

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        """Predict the velocity. The model's own time runs from 0 at pure noise to 1, so its output is negated."""
        mask = conditioning.text.get("mask")
        masking = {} if mask is None else {"text_mask": mask}
        outputs = transformer(
            list(noisy),
            (1000 - 1000 * levels) / 1000,  # in fp32, and rounded as in the stock pipeline
            list(conditioning.text["sequence"]),
            return_dict=False,
            **masking,
        )[0]
        return -torch.stack(outputs)

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        """Return Turbo's shift. ostris/ai-toolkit trains both models with it."""
        return Shift(TURBO_SHIFT)

    def sampling_shift(self, latent_shape: Sequence[int], steps: int) -> Shift:
        return Shift(TURBO_SHIFT if self.model.needs_training_adapter else BASE_SHIFT)

    def lora_stem(self, module: str) -> str:
        return f"diffusion_model.{module}"


def _use_fused_norms(transformer: nn.Module) -> None:
    """Replace diffusers' RMS norms with torch's, which are one kernel on a GPU. A block has six of them."""
    for name, norm in list(transformer.named_modules()):
        if isinstance(norm, RMSNorm):
            fused = nn.RMSNorm(list(norm.dim), norm.eps, device="meta")
            fused.weight = norm.weight
            transformer.set_submodule(name, fused)
