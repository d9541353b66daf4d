import diffusers
import transformers
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor

from tests.support.families.base import BaseReference, prepare_latents_of
from tests.support.tiny_parts import HEADS, flux2_vae, qwen3_config, qwen3_tokenizer, with_random_vectors

SCHEDULE = {"use_dynamic_shifting": True, "shift": 3.0}
_ENCODER_WIDTH = 16


class Reference(BaseReference):
    stem = r"transformer\.(single_)?transformer_blocks\.\d+\.[\w.]+"
    counts = {"flux2_klein_4b": (3_875_544_576, 100, 48_168_960), "flux2_klein_9b": (9_078_581_248, 144, 87_031_808)}

    def components(self, blocks):
        tokenizer = qwen3_tokenizer()
        config = qwen3_config(tokenizer, layers=28, width=_ENCODER_WIDTH)  # the pipeline reads layer 27 of 36
        config.tie_word_embeddings = self.model.key == "flux2_klein_4b"
        transformer = diffusers.Flux2Transformer2DModel(
            num_layers=blocks,
            num_single_layers=blocks,
            joint_attention_dim=3 * _ENCODER_WIDTH,
            axes_dims_rope=(8, 8, 8, 8),
            guidance_embeds=False,
            **HEADS,
        )
        return {
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULE),
            "tokenizer": tokenizer,
            "text_encoder": with_random_vectors(transformers.Qwen3ForCausalLM(config)),
            "vae": flux2_vae(),
            "transformer": with_random_vectors(transformer),
        }

    def shrink_controls(self, monkeypatch, shrunk):
        """The pipeline's area is a literal, so a control is capped by the pipeline's own code before it gets there."""
        self._control_area = shrunk(1024 * 1024)

    def call_options(self, size, frames=1, controls=(), guidance=1.0):
        capped = [Flux2ImageProcessor._resize_if_exceeds_area(control, self._control_area) for control in controls]
        return super().call_options(size, frames, capped, guidance)

    def noised_latents(self, pipeline, frames, noise, level):
        sibling = diffusers.Flux2KleinInpaintPipeline
        tokens = prepare_latents_of(sibling, pipeline, frames, noise, level, num_latents_channels=32)[0]
        return tokens.transpose(1, 2).unflatten(2, noise.shape[-2:])

    def as_pipeline_latents(self, pipeline, latents):
        return latents.squeeze(2)

    def as_output_latents(self, pipeline, latents):
        statistics = pipeline.vae.bn
        std = (statistics.running_var + statistics.eps).sqrt().view(-1, 1, 1)
        return pipeline._unpatchify_latents(latents.squeeze(2) * std + statistics.running_mean.view(-1, 1, 1))

    def round_trip(self, vae, pixels):
        return super().round_trip(vae, pixels.squeeze(2)).unsqueeze(2)

    def decoded(self, pipeline, latents, options):
        def use_latents(pipeline, step, timestep, values):
            return {"latents": pipeline._pack_latents(latents.squeeze(2))}

        options |= {"num_inference_steps": 1, "callback_on_step_end": use_latents, "output_type": "pt"}
        return self.generate(pipeline, prompt="", **options).unsqueeze(2)
