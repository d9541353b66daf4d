import copy

import pytest

from lorapod.config.checks import check_fit, expert_turns, model_of
from lorapod.config.job_file import parse_process, parse_yaml
from lorapod.config.supported_keys import check_support
from lorapod.core.errors import JobError
from lorapod.models import MODELS

# Every key of the format, at a value that this trainer takes, with the web UI's nulls and empty paths.
EVERY_KEY = parse_yaml("""
type: diffusion_trainer
training_folder: output
device: cuda
trigger_word: null
performance_log_every: 10
sqlite_db_path: ./a.db
logging: {log_every: 1, use_ui_logger: true}
network:
  {type: lora, linear: 8, rank: 16, linear_alpha: 16, conv: 4, conv_alpha: 4, lokr_full_rank: true, lokr_factor: -1,
   dropout: null, pretrained_lora_path: "", network_kwargs: {only_if_contains: null, ignore_if_contains: []}}
save:
  {dtype: float16, save_every: 9, max_step_saves_to_keep: 2, save_format: diffusers, push_to_hub: false,
   hf_repo_id: a/b, hf_private: true}
datasets:
  - {folder_path: d, caption_ext: .txt, default_caption: "", caption_dropout_rate: 0.1, shuffle_tokens: false,
     token_dropout_rate: 0, resolution: 512, num_repeats: 1, flip_x: false, flip_y: false, cache_latents_to_disk: false,
     control_path: "", control_path_1: null, control_path_2: "", control_path_3: null, num_frames: 1, fps: 24,
     shrink_video_to_frames: true, is_reg: false, network_weight: 1, mask_path: null, mask_min_value: 0.1,
     controls: [], do_i2v: false}
train:
  {steps: 10, batch_size: 1, lr: 1e-4, dtype: bf16, max_grad_norm: 1, gradient_checkpointing: true, train_unet: true,
   train_text_encoder: false, optimizer: AdamW8bit, optimizer_params: {}, lr_scheduler: constant,
   lr_scheduler_params: {}, gradient_accumulation: 2, gradient_accumulation_steps: 1, noise_scheduler: flowmatch,
   timestep_type: shift, linear_timesteps: false, content_or_style: balanced, loss_type: mse, cfg_scale: 1,
   switch_boundary_every: 1, ema_config: {use_ema: false, ema_decay: 0.99}, cache_text_embeddings: false,
   unload_text_encoder: false, skip_first_sample: false, force_first_sample: false, disable_sampling: false,
   bypass_guidance_embedding: false, diff_output_preservation: false, diff_output_preservation_multiplier: 1,
   diff_output_preservation_class: person, blank_prompt_preservation: false, do_differential_guidance: false,
   start_step: null}
model:
  {name_or_path: m, arch: wan22_14b, is_flux: false, quantize: false, quantize_te: false, qtype: qfloat8,
   qtype_te: qfloat8, low_vram: false, assistant_lora_path: null, extras_name_or_path: "", model_kwargs: {},
   layer_offloading: false, compile: false}
sample:
  {sampler: flowmatch, sample_every: 5, sample_start_step: 0, width: 512, height: 512, neg: false, seed: 0,
   walk_seed: true, guidance_scale: 4, sample_steps: 20, num_frames: 1, fps: 1, network_multiplier: 1, format: jpg,
   prompts: [], samples: [{prompt: a, ctrl_img: null, ctrl_img_1: "", width: 256}]}
""")


def process(changes=()):
    block = copy.deepcopy(EVERY_KEY)
    for key, value in dict(changes).items():
        *sections, name = key.replace("[", ".").replace("]", "").split(".")
        target = block
        for section in sections:
            target = target[int(section) if section.isdigit() else section]
        target[name] = value
    return parse_process(block)


def test_every_key_of_the_format_is_known():
    assert check_support(process(), strict=True) == check_fit(MODELS["wan22_14b"], process()) == []
    assert process().network.lora_rank == 16


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("type", "concept_slider"),
        ("network.type", "dora"),
        ("datasets[0].controls", ["depth"]),
        ("datasets[0].auto_frame_count", True),
        ("datasets[0].batch_size", 2),
        ("train.do_guidance_loss", True),
        ("train.dtype", "float16"),
        ("train.train_unet", False),
        ("train.train_text_encoder", True),
        ("train.optimizer", "automagic"),
        ("train.lr_scheduler", "polynomial"),
        ("train.noise_scheduler", "ddpm"),
        ("train.timestep_type", "lognorm_blend"),
        ("train.loss_type", "wavelet"),
        ("train.start_step", 5),
        ("train.noise_offset", 0.1),
        ("train.blank_prompt_preservation", True),
        ("train.do_differential_guidance", True),
        ("sample.sampler", "ddim"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(key, value):
    with pytest.raises(JobError) as raised:
        check_support(process({key: value}), strict=False)
    assert str(raised.value).startswith(key + " ")


@pytest.mark.parametrize("key", ["train.unload_text_encoder", "train.weight_jitter", "train.validation_config"])
def test_what_is_ignored_or_surprising_warns(key):
    (warning,) = check_support(process({key: True}), strict=False)
    assert warning.startswith(key + " ")


@pytest.mark.parametrize(
    ("changes", "warnings"),
    [
        ({}, []),
        ({"network.dropout": 0.1}, ["network.dropout is ignored"]),
        ({"network.linear_alpha": 4}, ["linear_alpha is ignored"]),
        ({"network.linear_alpha": 4, "network.lokr_full_rank": False}, ["linear_alpha 4 differs from the rank 16"]),
    ],
)
def test_a_lokr_is_accepted_and_says_what_it_ignores(changes, warnings):
    given = check_support(process({"network.type": "lokr", **changes}), strict=True)
    assert [warning.partition(",")[0] for warning in given] == warnings


@pytest.mark.parametrize("factor", [0, -2, 1025, "auto"])
def test_a_factor_that_means_nothing_is_refused(factor):
    with pytest.raises(JobError, match="lokr_factor"):
        process({"network.lokr_factor": factor})


@pytest.mark.parametrize(
    ("key", "switch"), [("model.qtype", "model.quantize"), ("model.qtype_te", "model.quantize_te")]
)
def test_an_unknown_qtype_is_refused_only_where_it_must_be_used(key, switch):
    with pytest.raises(JobError, match=f'{key} "uint9" is not supported: use qfloat8'):
        check_support(process({key: "uint9", switch: True}), strict=False)
    (warning,) = check_support(process({key: "uint9", switch: None}), strict=False)
    assert warning.startswith(key + " ")
    assert check_support(process({key: "uint9", switch: False}), strict=False) == []


def test_contradictions():
    with pytest.raises(JobError, match="network is missing"):
        check_support(process({"network": None}), strict=False)
    with pytest.raises(JobError, match="train sets both gradient_accumulation and"):
        process({"train.gradient_accumulation_steps": 2})
    neither = process({"model.model_kwargs": {"train_high_noise": False, "train_low_noise": False}})
    with pytest.raises(JobError, match="both false"):
        check_fit(MODELS["wan22_14b"], neither)
    with pytest.raises(JobError, match=r"model\.arch must be one of"):
        model_of(process({"model.arch": "unheard_of"}))


def test_a_short_job_still_reaches_both_experts():
    short = process({"train.steps": 3, "train.switch_boundary_every": 10})
    assert [expert_turns(MODELS["wan22_14b"], short).at(n).name[0] for n in range(6)] == list("hhhlll")
    assert "lowered to 3" in check_fit(MODELS["wan22_14b"], short)[0]
