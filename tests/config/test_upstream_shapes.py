"""Job files with the keys and values of ostris/ai-toolkit 0.12.26's examples, and of those that its web UI writes."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.request_file import load_request
from lorapod.config.job_file import load_job
from lorapod.config.samples import previews_of
from lorapod.config.supported_keys import check_support
from lorapod.core.settings import Settings
from lorapod.hardware.gpu_table import find_gpu_spec
from lorapod.hardware.machine import assumed_machine
from lorapod.models import MODELS, RECOVERY_REPO
from lorapod_trainer.cli import main as run_py
from tests.support.families import reference_for
from tests.support.media import moving_clips, photos

_ADAPTERS = {
    "wan22_14b": f"uint4|{RECOVERY_REPO}/wan22_14b_t2i_torchao_uint4.safetensors",
    "qwen_image": f"uint3|{RECOVERY_REPO}/qwen_image_torchao_uint3.safetensors",
    "qwen_image_edit": "uint3|qwen_image_edit_torchao_uint3.safetensors",
    "qwen_image_edit_2509": f"uint3|{RECOVERY_REPO}/qwen_image_edit_2509_torchao_uint3.safetensors",
}
_EXAMPLES = list(MODELS)[:8]  # it has example files only for these
_UI_ARCHS = {
    "wan21_1b": "wan21:1b",
    "wan21_14b": "wan21:14b",
    "wan22_14b": "wan22_14b:t2v",
    "qwen_image_2512": "qwen_image:2512",
    "qwen_image_edit_2511": "qwen_image_edit_plus:2511",
    "zimage_turbo": "zimage:turbo",
    "zimage": "zimage",
    "krea2": "krea2",
    "wan22_14b_i2v": "wan22_14b_i2v",
    "flux2_klein_4b": "flux2_klein_4b",
    "flux2_klein_9b": "flux2_klein_9b",
    "flux3_klein": "flux3",
    "qwen_image_21": "qwen_image_2",
}
_UI_TIMESTEPS = {"qwen": "weighted", "zimage": "weighted", "flux2": "weighted", "krea2": "linear"}
_UI_TIMESTEPS |= {"flux3": "shift", "qwen21": "shift"}
_TURBO_ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"
_BOTH_EXPERTS = {"train_high_noise": True, "train_low_noise": True}
_SAMPLE = {"sampler": "flowmatch", "sample_every": 250, "sample_start_step": 0, "width": 1024, "height": 1024}
_SAMPLE |= {"neg": "", "seed": 42, "walk_seed": True}
_TRAIN = {"batch_size": 1, "train_unet": True, "train_text_encoder": False, "gradient_checkpointing": True}
_TRAIN |= {"noise_scheduler": "flowmatch", "optimizer": "adamw8bit", "dtype": "bf16"}
_DATASET = {"folder_path": "after", "caption_ext": "txt", "caption_dropout_rate": 0.05, "resolution": [512, 768, 1024]}


def example(key):
    model, rank = MODELS[key], 32 if key.startswith("wan") else 16
    dataset, top = dict(_DATASET), {"type": "sd_trainer", "training_folder": "output", "device": "cuda:0"}
    train = _TRAIN | {"steps": 2000, "lr": "1e-4", "gradient_accumulation": 1}
    base = {"name_or_path": model.repo, "arch": model.arch, "quantize": True, "quantize_te": True}
    sample = _SAMPLE | {"prompts": ["[trigger] a heron on a roof"], "guidance_scale": 3, "sample_steps": 25}
    save = {"dtype": "float16", "save_every": 250, "max_step_saves_to_keep": 4}
    if key in _ADAPTERS:
        base |= {"qtype": _ADAPTERS[key], "qtype_te": "qfloat8", "low_vram": True}
        train["cache_text_embeddings"] = True
    else:
        train["ema_config"], save["push_to_hub"] = {"use_ema": True, "ema_decay": 0.99}, False
    if key != "wan22_14b" and not model.max_controls:
        dataset |= {"shuffle_tokens": False, "cache_latents_to_disk": True}
    if model.family == "flux":
        base = {"name_or_path": model.repo, "is_flux": True, "quantize": True}
        train["gradient_accumulation_steps"] = train.pop("gradient_accumulation")
        sample |= {"guidance_scale": 4, "sample_steps": 20}
    if model.family == "wan":
        train |= {"timestep_type": "sigmoid", "optimizer_params": {"weight_decay": "1e-4"}}
    if model.arch == "wan21":
        dataset["resolution"] = [632]
        sample |= {"width": 832, "height": 480, "num_frames": 40, "fps": 15, "guidance_scale": 5, "sample_steps": 30}
    if model.max_controls:
        train |= {"steps": 3000, "timestep_type": "weighted"}
        del sample["prompts"]
    match key:
        case "flux_schnell":
            base["assistant_lora_path"] = "ostris/FLUX.1-schnell-training-adapter"
            sample |= {"guidance_scale": 1, "sample_steps": 4}
        case "wan21_1b":
            del base["quantize"]
        case "wan21_14b":
            top["trigger_word"], base["low_vram"], train["unload_text_encoder"] = "ohwx", True, True
        case "wan22_14b":
            base["model_kwargs"], dataset["num_frames"] = _BOTH_EXPERTS, 1
            train |= {"timestep_type": "linear", "switch_boundary_every": 10}
            sample |= {"num_frames": 1, "fps": 16, "guidance_scale": 3.5}
        case "qwen_image_edit":
            dataset["control_path"], sample["samples"] = "before1", [{"prompt": "redraw", "ctrl_img": "before1/0.png"}]
        case "qwen_image_edit_2509":
            top["type"], dataset["control_path"] = "diffusion_trainer", ["before1", "before2", "before3"]
            sample["samples"] = [{"prompt": "blend", "ctrl_img_1": "before1/0.png", "ctrl_img_2": "before2/0.png"}]
    network = {"type": "lora", "linear": rank, "linear_alpha": rank}
    return top | {
        "network": network,
        "save": save,
        "datasets": [dataset],
        "train": train,
        "model": base,
        "sample": sample,
    }


def web_ui(key):
    model = MODELS[key]
    top = {"type": "diffusion_trainer", "training_folder": "output", "sqlite_db_path": "./jobs.db", "device": "cuda"}
    top |= {"trigger_word": None, "performance_log_every": 10, "logging": {"log_every": 1, "use_ui_logger": True}}
    network = {"type": "lora", "linear": 32, "linear_alpha": 32, "conv": 16, "conv_alpha": 16, "lokr_factor": -1}
    network |= {"lokr_full_rank": True, "network_kwargs": {"ignore_if_contains": []}}
    save = {"dtype": "bf16", "save_every": 250, "max_step_saves_to_keep": 4, "save_format": "diffusers"}
    save["push_to_hub"] = False
    dataset = _DATASET | dict.fromkeys(("cache_latents_to_disk", "is_reg", "flip_x", "flip_y"), False)
    dataset |= {"mask_path": None, "mask_min_value": 0.1, "default_caption": "", "network_weight": 1, "controls": []}
    dataset |= {"shrink_video_to_frames": True, "num_frames": 1, "num_repeats": 1}
    off = "bypass_guidance_embedding unload_text_encoder cache_text_embeddings skip_first_sample force_first_sample"
    train = _TRAIN | dict.fromkeys([*off.split(), "disable_sampling", "diff_output_preservation"], False)
    train |= {"steps": 3000, "gradient_accumulation": 1, "lr": 1e-4, "optimizer_params": {"weight_decay": 1e-4}}
    train |= {"content_or_style": "balanced", "loss_type": "mse", "ema_config": {"use_ema": False, "ema_decay": 0.99}}
    train |= {"diff_output_preservation_multiplier": 1, "diff_output_preservation_class": "person"}
    train |= {"switch_boundary_every": 1, "timestep_type": _UI_TIMESTEPS.get(model.family, "sigmoid")}
    base = {"name_or_path": model.repo, "arch": _UI_ARCHS.get(key, model.arch), "model_kwargs": {}, "compile": False}
    base |= {"quantize": key != "wan21_1b", "qtype": "qfloat8", "quantize_te": True, "qtype_te": "qfloat8"}
    base["low_vram"] = key in _ADAPTERS or key not in _EXAMPLES
    item = {"prompt": "a heron on a roof", "network_multiplier": "0.8"}  # the form writes this number as text
    sample = _SAMPLE | {"samples": [item], "guidance_scale": 4, "sample_steps": 30, "num_frames": 1, "fps": 1}
    if base["low_vram"]:
        base |= {f"layer_offloading_{part}_percent": 1 for part in ("text_encoder", "transformer")}
        base["layer_offloading"] = False
    if model.family == "wan":
        dataset["fps"] = 16
        sample |= {"num_frames": 41, "fps": 16}
    match key:
        case "wan22_14b":
            base["model_kwargs"], train["timestep_type"] = _BOTH_EXPERTS, "linear"
        case "wan22_14b_i2v":
            base["model_kwargs"], train["timestep_type"] = _BOTH_EXPERTS, "linear"
            dataset |= {"folder_path": "clips", "num_frames": 5, "do_i2v": True}
            item["ctrl_img"] = "before1/0.png"
        case "zimage_turbo":
            base["assistant_lora_path"] = _TURBO_ADAPTER
            sample |= {"guidance_scale": 1, "sample_steps": 9}
        case "qwen_image_edit":
            dataset["control_path"], item["ctrl_img"] = "before1", "before1/0.png"
        case _ if model.max_controls > 1:
            dataset |= {"control_path_1": "before1", "control_path_2": None, "control_path_3": None}
            base["model_kwargs"], item["ctrl_img_1"] = {"match_target_res": False}, "before1/0.png"
    if key == "flux3_klein":
        base |= {"qtype": "convrot8", "qtype_te": "convrot8", "model_kwargs": {"match_target_res": True}}
    if key == "qwen_image_21":
        base |= {"qtype": "convrot8", "qtype_te": "convrot8", "model_kwargs": {"rgba": False}}
        base["name_or_path"] = "Comfy-Org/Qwen-Image-2.1"
    return top | {
        "network": network,
        "save": save,
        "datasets": [dataset],
        "train": train,
        "model": base,
        "sample": sample,
    }


SHAPES = [(example, key) for key in _EXAMPLES] + [(web_ui, key) for key in MODELS if key != "flux_schnell"]


def saved(process, shape):
    for number, folder in enumerate(("after", "before1", "before2", "before3")):
        photos(Path(folder), first=number)
    if process["datasets"][0]["folder_path"] == "clips":
        moving_clips(Path("clips"))
    job = {"job": "extension", "config": {"name": "mine", "process": [process]}}
    job["meta"] = {"name": "[name]", "version": "1.0"}
    path = Path("job.yaml" if shape is example else "job.json")
    path.write_text(yaml.safe_dump(job).replace("'1e-4'", "1e-4") if shape is example else json.dumps(job))
    return path


def made_small(process, key, folder):
    """Other paths and sizes, on the CPU."""
    base, sample = process["model"], process["sample"]
    process["device"], base["name_or_path"], process["datasets"][0]["resolution"] = "cpu", str(folder), [64]
    process["train"]["steps"] = 2
    sample |= {"width": 32, "height": 32, "sample_steps": 1, "num_frames": min(8, sample.get("num_frames", 1))}
    if MODELS[key].max_controls > 1:  # or each control would have a million pixels
        base["model_kwargs"] = {"match_target_res": True}
    if "|" in base.get("qtype", ""):
        base["qtype"] = f"{base['qtype'].partition('|')[0]}|{adapter_for(key)}"
    if "assistant_lora_path" in base:
        base["assistant_lora_path"] = adapter_for(key)
    return process


def adapter_for(key):
    stems = ["transformer.transformer_blocks.0.attn.to_q"]
    if key == "wan22_14b":
        stems = [f"diffusion_model.transformer_{n}.blocks.0.self_attn.q" for n in (1, 2)]
    if key == "zimage_turbo":
        stems = ["diffusion_model.layers.0.attention.to_q"]
    shapes = {"A": (2, 64), "B": (64, 2)}
    tensors = {f"{stem}.lora_{half}.weight": torch.full(shapes[half], 0.01) for stem in stems for half in shapes}
    safetensors.torch.save_file(tensors, "adapter.safetensors")
    return "./adapter.safetensors"


def require_lora(key, folder):
    pipeline, experts = reference_for(MODELS[key]).load_pipeline(folder), MODELS[key].experts
    for expert in experts:
        file = f"mine_{expert.name}.safetensors" if experts[1:] else "mine.safetensors"
        second = {"load_into_transformer_2": True} if expert.component == "transformer_2" else {}
        pipeline.load_lora_weights("output/mine", weight_name=file, **second)
        weights = getattr(pipeline, expert.component).named_parameters()
        assert any(torch.any(each) for name, each in weights if "lora_B" in name)
    assert len(list(Path("output/mine/samples").iterdir())) == 2


@pytest.mark.filterwarnings("error::lorapod.client.request_file.IgnoredKeyWarning")
@pytest.mark.parametrize(("shape", "key"), SHAPES)
def test_the_client_quotes_and_reads_it_as_the_trainer_does(shape, key):
    path = saved(shape(key), shape)
    draft, (theirs,) = TrainingDraft(Settings.from_env(), load_request(path), None, {}), load_job(path).processes
    draft.read_dataset()
    quoted, ours = draft.quote(assumed_machine(find_gpu_spec("H100"), 1), (1, None)), draft.dataset.process

    assert (draft.job.model.key, quoted["quote"]["usd"] > 0) == (key, True)
    assert previews_of(MODELS[key], ours) == previews_of(MODELS[key], theirs)
    assert (ours.train.lr, ours.train.ema_config) == (1e-4, theirs.train.ema_config)
    assert (ours.model.qtype, ours.network.lora_rank) == (theirs.model.qtype, theirs.network.lora_rank)
    assert len(draft.dataset.datasets[0].items[0].controls) == len(theirs.datasets[0].control_folders)


def test_what_the_web_uis_switches_leave_behind_is_understood():
    process = web_ui("wan22_14b")
    process["train"] |= {"optimizer": "prodigyopt", "do_guidance_loss": False, "guidance_loss_target": 4}
    process["model"] |= {"compile": True, "block_compile": True}
    process["datasets"][0] |= {"auto_frame_count": False, "batch_size": 1, "do_audio": False, "do_i2v": False}
    (read,) = load_job(saved(process, web_ui)).processes

    assert (check_support(read, strict=True), read.train.optimizer) == ([], "prodigy")


@pytest.mark.parametrize(
    ("shape", "key"),
    [pytest.param(*case, marks=[] if case == (example, "wan22_14b") else [pytest.mark.long]) for case in SHAPES],
)
def test_run_py_trains_it(shape, key, tiny):
    assert run_py([str(saved(made_small(shape(key), key, tiny(key)), shape))]) == 0
    require_lora(key, tiny(key))


@pytest.mark.long
def test_the_command_trains_it(laptop, tiny):
    key = "qwen_image_edit_2509"
    laptop.run("train", str(saved(made_small(web_ui(key), key, tiny(key)), web_ui)))
    require_lora(key, tiny(key))
