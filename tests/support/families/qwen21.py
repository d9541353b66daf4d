import math

import diffusers
import numpy as np
import torch
import transformers

from tests.support.families.base import BaseReference
from tests.support.families.qwen import SCHEDULE
from tests.support.tiny_flux import WIDTH
from tests.support.tiny_parts import HEADS, qwen3_tokenizer, qwen3_vl_config, with_random_vectors


class Reference(BaseReference):
    stem = r"transformer\.transformer_blocks\.\d+\.(attn\.to_(q|k|v|out\.0)|img_mlp\.(proj|gate_layer|out))"
    counts = {"qwen_image_21": (7_115_124_736, 224, 83_886_080)}
    matches_target = True

    def components(self, blocks):
        # With these pieces, the template has as many tokens around a control as with the real vocabulary.
        words = ["system", "user", "assistant", "image", " <", "Comprehend and analyze the provided prompt"]
        tokenizer = qwen3_tokenizer()
        template = tokenizer.chat_template
        tokenizer = tokenizer.train_new_from_iterator(words, 2000)
        images = transformers.Qwen2VLImageProcessor(
            patch_size=16, min_pixels=32**2, max_pixels=4096**2, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )
        videos = transformers.Qwen3VLVideoProcessor()
        encoder = transformers.Qwen3VLForConditionalGeneration(qwen3_vl_config(tokenizer, layers=2))
        vae = diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=4, num_res_blocks=1)
        transformer = diffusers.QwenImage21Transformer2DModel(
            context_in_dim=WIDTH, axes_dims_rope=(8, 12, 12), num_layers=blocks, **HEADS
        )
        with torch.no_grad():  # A new model's gates are almost shut, which would hide mistakes in its blocks.
            transformer.modulation[1].weight.mul_(10)
        return {
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULE),
            "processor": transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template),
            "text_encoder": with_random_vectors(encoder),
            "vae": with_random_vectors(vae),
            "transformer": with_random_vectors(transformer),
        }

    def load_pipeline(self, folder, dtype=torch.float32):
        pipeline = super().load_pipeline(folder, dtype)
        pipeline.transformer.register_forward_pre_hook(_empty_slots, with_kwargs=True)
        return pipeline

    def call_options(self, size, frames=1, controls=(), guidance=1.0):
        options = super().call_options(size, frames, controls)
        del options["guidance_scale"]
        return options | {
            "true_cfg_scale": guidance,
            "negative_prompt": "" if guidance > 1 else None,
            "output_resolution": math.sqrt(math.prod(size)),  # controls get the target's area
            "use_kv_cache": False,
        }

    def noised_latents(self, pipeline, frames, noise, level):
        pixels = pipeline.image_processor.preprocess(frames[0].convert("RGBA")).unsqueeze(2)
        with torch.no_grad():
            latents = pipeline._encode_vae_image(pixels.to(pipeline.vae.dtype), None)
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        scheduler.set_timesteps(sigmas=np.array([level]))
        return self.as_pipeline_latents(pipeline, scheduler.scale_noise(latents, scheduler.timesteps, noise))

    def as_pipeline_latents(self, pipeline, latents):
        return pipeline._pack_latents(latents.contiguous(), 1, 64, *latents.shape[-2:])

    def round_trip(self, vae, pixels):
        rgba = super().round_trip(vae, torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1))
        return 2 * _on_white(rgba / 2 + 0.5) - 1

    def decoded(self, pipeline, latents, options):
        return _on_white(super().decoded(pipeline, latents, options))


def _on_white(rgba):
    colours, alpha = rgba.split([3, 1], dim=1)
    return colours * alpha + 1 - alpha


def _empty_slots(transformer, args, kwargs):
    """Zero the text's rows that the transformer overwrites with the controls' latents. The trainer stores none."""
    text = kwargs["encoder_hidden_states"]
    is_slot = kwargs["img_mask"][:, : text.shape[1], None]
    return args, kwargs | {"encoder_hidden_states": text.masked_fill(is_slot, 0)}
