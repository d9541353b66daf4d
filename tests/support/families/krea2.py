import diffusers
import torch
import transformers

from tests.support.families.base import BaseReference, prepare_latents_of
from tests.support.tiny_flux import WIDTH
from tests.support.tiny_parts import CAUSAL_VAE, qwen3_tokenizer, qwen3_vl_config, with_random_vectors

SCHEDULE = {"use_dynamic_shifting": True, "base_shift": 0.5, "max_shift": 1.15, "max_image_seq_len": 6400}
_TEXT_WIDTH = 32


class Reference(BaseReference):
    stem = r"transformer\.transformer_blocks\.\d+\.(attn\.to_(q|k|v|gate|out\.0)|ff\.(gate|up|down))"
    counts = {"krea2": (12_820_073_036, 224, 107_347_968)}

    def components(self, blocks):
        tokenizer = qwen3_tokenizer()
        encoder = transformers.Qwen3VLModel(qwen3_vl_config(tokenizer, layers=36, width=_TEXT_WIDTH))
        return {
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULE),
            "tokenizer": tokenizer,
            "text_encoder": with_random_vectors(encoder),
            "vae": diffusers.AutoencoderKLQwenImage(**CAUSAL_VAE),
            "transformer": tiny_transformer(blocks),
        }

    def without_masked_text(self, call):
        (is_real,) = call["encoder_attention_mask"]
        positions = call["position_ids"]
        return {name: value for name, value in call.items() if name != "encoder_attention_mask"} | {
            "encoder_hidden_states": call["encoder_hidden_states"][:, is_real],
            "position_ids": torch.cat([positions[: len(is_real)][is_real], positions[len(is_real) :]]),
        }

    def call_options(self, size, frames=1, controls=(), guidance=1.0):
        return super().call_options(size, frames, controls, guidance - 1)

    def noised_latents(self, pipeline, frames, noise, level):
        """Krea 2 has no image-to-image pipeline, but its VAE and its latents are Qwen-Image's."""
        return prepare_latents_of(diffusers.QwenImageImg2ImgPipeline, pipeline, frames, noise, level)

    def as_pipeline_latents(self, pipeline, latents):
        return pipeline._pack_latents(latents, 1, 16, *latents.shape[-2:])


def tiny_transformer(blocks=2):
    """It has two key heads, each for two query heads, so that a wrong pairing shows."""
    transformer = diffusers.Krea2Transformer2DModel(
        num_layers=blocks,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_head_dim=WIDTH // 4,
        axes_dims_rope=(4, 6, 6),
        intermediate_size=2 * WIDTH,
        timestep_embed_dim=32,
        text_hidden_dim=_TEXT_WIDTH,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=_TEXT_WIDTH,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
    )
    return with_random_vectors(transformer)


def save_transformer(folder, seed, blocks=2):
    """Save other weights for the tiny model's transformer in a diffusers folder, and return their own folder."""
    torch.manual_seed(seed)
    tiny_transformer(blocks).save_pretrained(folder / "transformer")
    return folder / "transformer"
