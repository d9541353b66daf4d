import diffusers
import torch
import transformers

from tests.support.families.base import BaseReference, prepare_latents_of
from tests.support.tiny_flux import T5_SIZE, WIDTH, character_tokenizer
from tests.support.tiny_parts import CAUSAL_VAE, HEADS

# As diffusers' conversion script writes it into Wan's repos.
SCHEDULE = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
_14B = (14_288_491_584, 400, 153_354_240)


class Reference(BaseReference):
    stem = r"diffusion_model\.blocks\.\d+\.((self|cross)_attn\.[qkvo]|ffn\.[02])"  # Wan's original names
    counts = {
        "wan21_1b": (1_418_996_800, 300, 43_745_280),
        "wan21_14b": _14B,
        "wan22_14b": _14B,
        "wan22_14b_i2v": (14_288_901_184, *_14B[1:]),
    }

    def components(self, blocks):
        experts = self.model.experts
        sizes = {
            "text_dim": WIDTH,
            "ffn_dim": 128,
            "num_layers": blocks,
            "in_channels": self.model.in_channels,
            **HEADS,
        }
        tokenizer = character_tokenizer()
        text_config = transformers.UMT5Config(vocab_size=len(tokenizer), **T5_SIZE)
        return {
            "tokenizer": tokenizer,
            "text_encoder": transformers.UMT5EncoderModel(text_config),
            "vae": diffusers.AutoencoderKLWan(**CAUSAL_VAE),
            "boundary_ratio": {"wan22_14b": 0.875, "wan22_14b_i2v": 0.9}.get(self.model.key),
            **{expert.component: diffusers.WanTransformer3DModel(**sizes) for expert in experts},
        }

    def call_options(self, size, frames=1, controls=(), guidance=1.0):
        return super().call_options(size, frames, controls, guidance) | {"num_frames": frames}

    def use_preview_schedule(self, pipeline):
        pipeline.scheduler = diffusers.UniPCMultistepScheduler(**SCHEDULE)

    def noised_latents(self, pipeline, frames, noise, level):
        return prepare_latents_of(
            diffusers.WanVideoToVideoPipeline, pipeline, frames, noise, level, dtype=torch.float32
        )

    def as_pipeline_latents(self, pipeline, latents):
        return latents
