import json

import diffusers
import transformers

from benchmarks.families.flux import VAE_CONFIG
from tests.support.families.base import BaseReference, prepare_latents_of
from tests.support.tiny_flux import WIDTH
from tests.support.tiny_parts import qwen3_config, qwen3_tokenizer, with_random_vectors

_SHIFTS = {"zimage_turbo": 3.0, "zimage": 6.0}  # in the real repos' schedulers
_TEXT_WIDTH = 48


class Reference(BaseReference):
    stem = r"diffusion_model\.layers\.\d+\.(attention\.to_(q|k|v|out\.0)|feed_forward\.w[123]|adaLN_modulation\.0)"
    counts = dict.fromkeys(_SHIFTS, (6_154_908_736, 240, 85_032_960))
    noisy_argument = "x"

    def build(self, folder, blocks):
        """As in the real repos, the encoder's keys are a Qwen3ForCausalLM's, but the index names Qwen3Model."""
        super().build(folder, blocks)
        path = folder / "model_index.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"text_encoder": ["transformers", "Qwen3Model"]}))

    def components(self, blocks):
        tokenizer = qwen3_tokenizer()
        encoder_config = qwen3_config(tokenizer, layers=3, width=_TEXT_WIDTH)
        encoder_config.tie_word_embeddings = True
        transformer = diffusers.ZImageTransformer2DModel(
            dim=WIDTH,
            n_layers=blocks,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            axes_dims=[8, 12, 12],
            cap_feat_dim=_TEXT_WIDTH,
            **self.model.stock_config,
        )
        small_vae = {"block_out_channels": (8, 16, 32, 32), "layers_per_block": 1, "norm_num_groups": 4}
        return {
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=_SHIFTS[self.model.key]),
            "tokenizer": tokenizer,
            "text_encoder": with_random_vectors(transformers.Qwen3ForCausalLM(encoder_config)),
            "vae": diffusers.AutoencoderKL(**VAE_CONFIG | small_vae),
            "transformer": with_random_vectors(transformer),
        }

    def call_options(self, size, frames=1, controls=(), guidance=1.0):
        return super().call_options(size, frames, controls, guidance - 1)

    def noised_latents(self, pipeline, frames, noise, level):
        return prepare_latents_of(diffusers.ZImageImg2ImgPipeline, pipeline, frames, noise, level).float()

    def as_pipeline_latents(self, pipeline, latents):
        return latents.squeeze(2)

    def round_trip(self, vae, pixels):
        return super().round_trip(vae, pixels.squeeze(2)).unsqueeze(2)
