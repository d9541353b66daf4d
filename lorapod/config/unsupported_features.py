"""The keys of ostris/ai-toolkit that change what is learned there, and that lorapod's trainer does not have.

Each is accepted at the value that switches it off, and in a job on which it has no effect.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lorapod.config.checks import model_of
from lorapod.config.schema import ProcessConfig


@dataclass(frozen=True)
class Feature:
    """A key's rule. `has_effect` gets the process block and the section that holds the key."""

    fix: str
    off: tuple[Any, ...] = ()  # the values that switch it off. With none listed, any empty value does
    has_effect: Callable[[ProcessConfig, Any], object] = lambda process, section: True

    def is_on(self, value: Any, process: ProcessConfig, section: Any) -> bool:
        is_set = value not in self.off if self.off else bool(value)
        return is_set and bool(self.has_effect(process, section))


def _each(section: str, names: str, feature: Feature) -> dict[str, Feature]:
    return {f"{section}.{name}".lstrip("."): feature for name in names.split()}


def _embeds_guidance(process: ProcessConfig, section: Any) -> bool:
    return bool(model_of(process).stock_config.get("guidance_embeds"))


def _has_controls(process: ProcessConfig, dataset: Any) -> bool:
    return bool(dataset.control_folders)


def _has_masks(process: ProcessConfig, train: Any) -> bool:
    return any(dataset.mask_path or dataset.alpha_mask for dataset in process.datasets)


def _is_other_extension(process: ProcessConfig, dataset: Any) -> bool:
    return bool(str(dataset.caption_type).lstrip(".") != dataset.caption_ext.lstrip("."))


_CROP = "remove it, as pictures are scaled to their resolution and cropped at the centre"
_NOISE = "remove it, as the noise and the latents are used as they are"
_LOSS = "remove it, as the loss is always the plain flow-matching one"
_LEVELS = "remove it, and favour some noise levels with train.timestep_type or train.content_or_style"
_BLOCKS = "remove it, and choose among the blocks' linear layers with network.network_kwargs.only_if_contains"

FEATURES: Mapping[str, Feature] = {
    **_each("", "adapter embedding decorator guidance do_lorm", Feature("remove it, as only the network is trained")),
    "datasets.type": Feature("remove it, as a dataset holds pictures or clips", off=("image",)),
    "datasets.dataset_path": Feature(
        "remove it, and give the folder in folder_path",
        has_effect=lambda process, dataset: dataset.dataset_path != dataset.folder_path,
    ),
    "datasets.caption_type": Feature("rename it to caption_ext", has_effect=_is_other_extension),
    **_each(
        "datasets",
        "random_triggers replacements use_short_captions",
        Feature("remove it, and write the words that you want into the captions"),
    ),
    **_each("datasets", "random_crop random_scale square_crop", Feature(_CROP)),
    "datasets.scale": Feature(_CROP, off=(1,)),
    "datasets.buckets": Feature("remove it, as pictures always keep their shape", off=(True,)),
    **_each(
        "datasets",
        "augments augmentations standardize_images",
        Feature("remove it, and add changed copies of the pictures, or set flip_x"),
    ),
    "datasets.loss_multiplier": Feature("remove it, and weight the dataset with num_repeats or reg_weight", off=(1,)),
    "datasets.prior_reg": Feature("remove it, and use is_reg or train.diff_output_preservation"),
    **_each(
        "datasets",
        "control_from_same_folder inpaint_path unconditional_path",
        Feature("remove it, and give an edit model its control images in control_path"),
    ),
    "datasets.control_transparent_color": Feature(
        "remove it, and save the control images on that colour", off=([0, 0, 0],), has_effect=_has_controls
    ),
    "datasets.full_size_control_images": Feature(
        "remove it, as match_target_res decides a control image's size", off=(True,), has_effect=_has_controls
    ),
    "datasets.cache_text_embeddings": Feature(
        "move it to train.cache_text_embeddings, or unload_text_encoder would discard the captions",
        has_effect=lambda process, dataset: process.train.discards_captions,
    ),
    "train.min_denoising_steps": Feature(_LEVELS),
    "train.max_denoising_steps": Feature(_LEVELS, off=(999, 1000)),
    "train.num_train_timesteps": Feature(_LEVELS, off=(1000,)),
    **_each("train", "linear_timesteps2 min_snr_gamma snr_gamma learnable_snr_gos", Feature(_LEVELS)),
    **_each(
        "train",
        "noise_offset dynamic_noise_offset random_noise_multiplier random_noise_shift match_noise_norm "
        "do_signal_correction_noise do_batch_noise_correction do_signal_amplification force_consistent_noise "
        "blended_blur_noise adaptive_scaling_factor standardize_images standardize_latents",
        Feature(_NOISE),
    ),
    **_each(
        "train",
        "noise_multiplier target_noise_multiplier img_multiplier latent_multiplier noisy_latent_multiplier "
        "optimal_noise_pairing_samples",
        Feature(_NOISE, off=(1,)),
    ),
    **_each(
        "train",
        "train_turbo do_cfg do_random_cfg correct_pred_norm t0_loss_target do_fft_loss do_prior_divergence "
        "target_norm_std do_blank_stabilization max_loss latent_feature_extractor_path "
        "diffusion_feature_extractor_path adapter_assist_name_or_path",
        Feature(_LOSS),
    ),
    "train.loss_target": Feature(_LOSS, off=("noise",)),
    "train.pred_scaler": Feature(_LOSS, off=(1,)),
    "train.inverted_mask_prior": Feature("remove it, and set mask_min_value instead", has_effect=_has_masks),
    "train.prompt_dropout_prob": Feature("remove it, and set each dataset's caption_dropout_rate"),
    **_each(
        "train",
        "short_and_long_captions prompt_saturation_chance",
        Feature("remove it, as each picture is trained with its one caption"),
    ),
    **_each(
        "train",
        "merge_network_on_save do_paramiter_swapping",
        Feature("remove it, as the whole LoRA is trained, and the base weights never change"),
    ),
    "train.bypass_guidance_embedding": Feature(
        "set it to false, as it is meant for Flex models", has_effect=_embeds_guidance
    ),
    "train.ema_config.use_feedback": Feature(
        "remove it, as the average never changes the trained weights", has_effect=lambda process, ema: ema.use_ema
    ),
    "train.ema_config.param_multiplier": Feature(
        "remove it, and set weight_decay in optimizer_params", off=(1,), has_effect=lambda process, ema: ema.use_ema
    ),
    "network.transformer_only": Feature(_BLOCKS, off=(True,)),
    "network.all_layers": Feature(_BLOCKS),
    **_each(
        "network.network_kwargs",
        "full_train_in_out full_if_contains attn_only parameter_threshold target_lin_modules use_bias",
        Feature(_BLOCKS),
    ),
    **_each(
        "network.network_kwargs", "rank_dropout module_dropout", Feature("remove it, and set network.dropout instead")
    ),
    "model.lora_path": Feature("remove it, and give the LoRA in network.pretrained_lora_path or assistant_lora_path"),
    "model.vae_path": Feature("remove it, and give the folder in model.model_paths.vae"),
    "model.unet_path": Feature("remove it, and give the weights in model.name_or_path"),
    "model.accuracy_recovery_adapter": Feature("remove it, and write model.qtype as <type>|<adapter>"),
    "model.is_v_pred": Feature(_LOSS),
    "model.use_flux_cfg": Feature("remove it, as the guidance embedding is always used", has_effect=_embeds_guidance),
    "model.attn_masking": Feature("remove it, as FLUX.1 was trained with no attention mask"),
}
