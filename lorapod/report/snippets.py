"""Code that loads a LoRA, in diffusers and in ComfyUI."""

import json
import re
from pathlib import Path

from lorapod.config.samples import previews_of
from lorapod.config.schema import SampleItem
from lorapod.report.summary import TrainingSummary

_SAVE_CLIP = 'frames[0].save("output.webp", save_all=True, append_images=frames[1:], duration={duration})'


def diffusers_snippet(trained: TrainingSummary, repo: str | None = None) -> str:
    """Draws the first preview's prompt with its settings. The LoRA is in `repo`, or else in the working folder."""
    model = trained.model
    lines = ["import diffusers", "import torch", "", *_pipeline(trained)]
    for lora in trained.loras:
        source = f"{_literal(repo)}, weight_name={_literal(lora.file)}" if repo else _literal(lora.file)
        is_second = any(lora.expert == expert.name for expert in model.experts[1:])
        lines.append(f"pipe.load_lora_weights({source}{', load_into_transformer_2=True' * is_second})")
    return "\n".join([*lines, *_drawing(trained)])


def comfy_snippet(trained: TrainingSummary) -> str:
    """Nodes in the API's format, each after the loader of its model."""
    nodes = {}
    for lora in trained.loras:
        prefix = f"{lora.expert}_" if lora.expert else ""
        inputs = {"model": [f"{prefix}model_loader", 0], "lora_name": lora.file, "strength_model": 1.0}
        nodes[f"{prefix}lora"] = {"class_type": "LoraLoaderModelOnly", "inputs": inputs}
    return re.sub(r"\[\n\s+(.+)\n\s+0\n\s+\]", r"[\1 0]", json.dumps(nodes, indent=2))  # a link on one line


def _pipeline(trained: TrainingSummary) -> list[str]:
    """A model_path is sure to hold only its transformers."""
    model, own = trained.model, trained.own_weights
    whole = own if own and Path(own, "model_index.json").is_file() else None
    dtype = '{"default": torch.bfloat16, "vae": torch.float32}' if model.spec.snippet.vae_in_fp32 else "torch.bfloat16"
    lines, arguments = [], [_literal(whole or model.makers_repo), f"dtype={dtype}"]
    for name in [expert.component for expert in model.experts] if own and not whole else []:
        parts = [_literal(own), f'subfolder="{name}"', "dtype=torch.bfloat16"]
        lines += _call(f"{name} = diffusers.{model.transformer_class}.from_pretrained", parts)
        arguments.append(f"{name}={name}")
    return [*lines, *_call(f"pipe = diffusers.{model.pipeline_class}.from_pretrained", arguments, '.to("cuda")')]


def _drawing(trained: TrainingSummary) -> list[str]:
    model, process = trained.model, trained.process
    # A replayed job that could not read its dataset knows its prompts only from its previews.
    prompt = next((preview.prompt for preview in trained.gallery), process.trigger_word or "a photo")
    stand_in = {
        "sample": process.sample.model_copy(update={"samples": [SampleItem(prompt=prompt, literal=True)]}),
        "train": process.train.model_copy(update={"disable_sampling": False}),
    }
    preview = (previews_of(model, process) or previews_of(model, process.model_copy(update=stand_in)))[0]
    arguments = [f"prompt={_literal(trained.text(preview.prompt))}"]
    if model.uses_cfg:
        arguments.append(f"negative_prompt={_literal(trained.text(preview.negative))}")
    if model.max_controls:
        files = [f'diffusers.utils.load_image("input_{n + 1}.png")' for n in range(len(preview.controls) or 1)]
        listed = "".join(f"        {file},\n" for file in files)
        arguments.append(f"image=[\n{listed}    ]" if files[1:] else f"image={files[0]}")
    arguments += [f"width={preview.width}", f"height={preview.height}", f"num_inference_steps={preview.steps}"]
    arguments.append(f"{model.spec.snippet.guidance_argument}={preview.guidance:g}")
    if model.kind != "video":
        return [*_call("image = pipe", arguments, ".images[0]"), 'image.save("output.png")']
    arguments += [f"num_frames={preview.frames}", 'output_type="pil"']
    return [*_call("frames = pipe", arguments, ".frames[0]"), _SAVE_CLIP.format(duration=round(1000 / preview.fps))]


def _call(function: str, arguments: list[str], then: str = "") -> list[str]:
    return [f"{function}(", *(f"    {argument}," for argument in arguments), f"){then}"]


def _literal(text: str | None) -> str:
    """JSON's strings are Python's too."""
    return json.dumps(text, ensure_ascii=False)
