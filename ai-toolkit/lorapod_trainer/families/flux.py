"""FLUX.1 [dev] and [schnell]."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FluxTransformer2DModel
from torch import Tensor
from transformers import CLIPTextModel, CLIPTokenizer, T5EncoderModel, T5Tokenizer

from lorapod.data.views import Prompt
from lorapod.formats.model_file import transformer_config
from lorapod.models.flux import T5_XXL_WIDTH
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families import patches
from lorapod_trainer.families.base import Family, TextEncoder
from lorapod_trainer.families.flux_vae import FluxVae
from lorapod_trainer.families.processors import JointProcessor
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Layout


class Flux(FluxVae, Family):
    transformer_class = FluxTransformer2DModel
    vae_class = AutoencoderKL
    layout = Layout(
        blocks=("transformer_blocks", "single_transformer_blocks"),
        shared_inputs=JointProcessor.SHARED_INPUTS,
        modulations=("norm1.linear", "norm1_context.linear", "norm.linear"),
        time_embedder="time_text_embed",
    )
    depth_keys = ("num_layers", "num_single_layers")

    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        clip_tokenizer = CLIPTokenizer.from_pretrained(self.paths["tokenizer"])
        t5_tokenizer = T5Tokenizer.from_pretrained(self.paths["tokenizer_2"])
        clip = self.load(CLIPTextModel, "text_encoder")
        t5 = self.load(T5EncoderModel, "text_encoder_2", qtype)
        # The stock pipeline gives T5-XXL 512 tokens, whatever its tokenizer says. Another T5 may set a lower limit.
        t5_tokens = self.model.spec.text.max_tokens
        if t5.config.d_model != T5_XXL_WIDTH:
            t5_tokens = min(t5_tokens, t5_tokenizer.model_max_length)

        def token_ids(tokenizer: Any, texts: list[str], length: int) -> Tensor:
            tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
            return tokens.input_ids.to(self.device)

        def encode(prompts: Sequence[Prompt]) -> list[Tensors]:
            texts = [prompt.text for prompt in prompts]
            vectors = clip(token_ids(clip_tokenizer, texts, clip.config.max_position_embeddings)).pooler_output
            # No mask, and the padding's outputs are kept: the transformer was trained on them.
            sequences = t5(token_ids(t5_tokenizer, texts, t5_tokens)).last_hidden_state
            return [
                {"sequence": sequence, "pooled": pooled} for sequence, pooled in zip(sequences, vectors, strict=True)
            ]

        return encode

    def random_conditioning(
        self, config: Mapping[str, Any], items: int, text_tokens: int, controls: list[Tensor]
    ) -> Conditioning:
        text = super().random_conditioning(config, items, text_tokens, controls).text
        pooled = torch.randn(items, config["pooled_projection_dim"], device=self.device)
        return Conditioning({**text, "pooled": pooled.to(self.dtype)}, controls)

    def install_attention(self, transformer: Any, attention: Attention) -> None:
        transformer.set_attn_processor(JointProcessor(attention, text_first=True))

    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        sequence = conditioning.text["sequence"]
        rows, columns = (torch.arange(count, device=noisy.device) for count in patches.grid(noisy.shape))
        positions = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1).flatten(0, 1)
        tokens = transformer(
            hidden_states=patches.pack(noisy),
            timestep=patches.unit_timestep(levels, noisy),
            guidance=torch.full_like(levels, guidance) if transformer.config.guidance_embeds else None,
            pooled_projections=conditioning.text["pooled"],
            encoder_hidden_states=sequence,
            txt_ids=noisy.new_zeros(sequence.shape[1], 3),
            img_ids=F.pad(positions.to(noisy.dtype), (1, 0)),  # (0, row, column)
            return_dict=False,
        )[0]
        return patches.unpack(tokens, noisy.shape)

    def shift(self, latent_shape: Sequence[int]) -> Shift:
        return Shift.by_tokens(self.model.spec.latent.tokens_in(latent_shape), (256, 0.5), (4096, 1.15))

    def sampling_shift(self, latent_shape: Sequence[int], steps: int) -> Shift:
        is_dev = transformer_config(self.model, self.paths["transformer"]).get("guidance_embeds")
        return self.shift(latent_shape) if is_dev else Shift(1.0)

    def lora_stem(self, module: str) -> str:
        return f"transformer.{module}"
