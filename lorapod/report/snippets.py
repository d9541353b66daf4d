"""Code that loads a LoRA, in diffusers and in ComfyUI."""

import json
import math
import os
import re
from pathlib import Path

from lorapod.config.distilled import distilled_source, with_previews_on
from lorapod.config.samples import PreviewRequest, previews_of
from lorapod.config.schema import SampleItem
from lorapod.config.single_files import is_single_file, transformer_sources
from lorapod.core import urls
from lorapod.core.hub_files import hub_file_of
from lorapod.models import stock_model
from lorapod.models.spec import ModularSnippetSpec, Size
from lorapod.report.adapter_facts import pipeline_loads, transformer_prefix
from lorapod.report.single_file_snippet import IMPORTS, loading_arguments, reader_lines
from lorapod.report.summary import TrainingSummary

_SAVE_CLIP = 'frames[0].save("output.webp", save_all=True, append_images=frames[1:], duration={duration})'


def diffusers_snippet(trained: TrainingSummary, repo: str | None = None) -> str | None:
    """Write code that generates the first preview. It loads the LoRA from `repo`, or else from the working folder.

    Return None if diffusers cannot load the job's LoKr.
    """
    prefix = transformer_prefix(trained)
    if not (pipeline_loads(trained) or prefix):
        return None
    lines = [*_opening_lines(trained), *_pipeline_lines(trained)]
    second_experts = [expert.name for expert in trained.model.experts[1:]]
    for lora in trained.loras:
        arguments = [_literal(repo), f"weight_name={_literal(lora.file)}"] if repo else [_literal(lora.file)]
        if not pipeline_loads(trained):
            transformer = "transformer_2" if lora.expert in second_experts else "transformer"
            lines.append(f"pipe.{transformer}.load_lora_adapter({', '.join(arguments)}, prefix={_literal(prefix)})")
            continue
        if lora.expert in second_experts:
            arguments.append("load_into_transformer_2=True")
        lines.append(f"pipe.load_lora_weights({', '.join(arguments)})")
    return "\n".join([*lines, *_generating_lines(trained)])


def comfy_snippet(trained: TrainingSummary) -> str:
    """Write LoRA nodes in the format of ComfyUI's API, each after the loader of its model."""
    nodes = {}
    for lora in trained.loras:
        prefix = f"{lora.expert}_" if lora.expert else ""
        inputs = {"model": [f"{prefix}model_loader", 0], "lora_name": lora.file, "strength_model": 1.0}
        nodes[f"{prefix}lora"] = {"class_type": "LoraLoaderModelOnly", "inputs": inputs}
    return re.sub(r"\[\n\s+(.+)\n\s+0\n\s+\]", r"[\1 0]", json.dumps(nodes, indent=2))  # a link on one line


def _own_transformers(trained: TrainingSummary) -> dict[str, str]:
    """Return the source of each transformer on which the LoRA is used, by component, unless it is the stock one."""
    model = trained.model
    distilled = distilled_source(model, trained.process.model)
    if model.distilled and distilled:
        return {} if distilled == model.distilled.repo else {"transformer": distilled}
    sources = transformer_sources(model, trained.process.model)
    return {name: source for name, source in sources.items() if stock_model(source) != model}


def _opening_lines(trained: TrainingSummary) -> list[str]:
    imports = ["import diffusers", "import torch"]
    if _scales_controls(trained):
        imports.append("from PIL import ImageOps")
    if any(map(is_single_file, _own_transformers(trained).values())):
        return [imports[0], *IMPORTS, *imports[1:], "", *reader_lines(trained.model)]
    return [*imports, ""]


def _takes_pictures(trained: TrainingSummary) -> bool:
    model = trained.model
    is_edit = model.needs_controls or trained.has_pairs or bool(model.controls and _example_preview(trained).controls)
    return is_edit or model.starts_from_picture


def _scales_controls(trained: TrainingSummary) -> bool:
    """Tell whether the LoRA learned from controls of their target's size, which no pipeline makes by itself."""
    return _takes_pictures(trained) and trained.process.model.model_kwargs.match_target_res


def _transformer_lines(trained: TrainingSummary, component: str, source: str) -> list[str]:
    loader = f"{component} = diffusers.{trained.model.transformer_class}"
    if not is_single_file(source):
        subfolder = [] if source in trained.process.model.model_paths.values() else [f'subfolder="{component}"']
        arguments = [_literal(trained.text(source)), *subfolder, "dtype=torch.bfloat16"]
        return _call(f"{loader}.from_pretrained", arguments)
    lines = _call(f"{loader}.from_single_file", loading_arguments(trained, component, source))
    if urls.is_link(source) and not hub_file_of(source):
        lines.insert(0, f"# First download {component}.safetensors from {trained.source_name(source)}.")
    return lines


def _pipeline_lines(trained: TrainingSummary) -> list[str]:
    """Load the pipeline. A job's own weights may hold only transformers, and then the rest is the stock model's."""
    model = trained.model
    own = _own_transformers(trained)
    source = model.distilled.repo if model.distilled and trained.distilled_weights else model.makers_repo
    snippet = model.spec.snippet
    index = "modular_model_index.json" if isinstance(snippet, ModularSnippetSpec) else "model_index.json"
    if "transformer" in own and os.path.isfile(Path(own["transformer"], index)):  # noqa: PTH113 (never raises)
        source = trained.text(own["transformer"])
        own = {name: other for name, other in own.items() if other != own["transformer"]}
    dtype = '{"default": torch.bfloat16, "vae": torch.float32}' if snippet.vae_in_fp32 else "torch.bfloat16"
    own_components = [f"{name}={name}" for name in own]
    lines = [line for name, other in own.items() for line in _transformer_lines(trained, name, other)]
    if isinstance(snippet, ModularSnippetSpec):
        return [*lines, *_modular_pipeline_lines(snippet, source, dtype, own_components)]
    arguments = [_literal(source), f"dtype={dtype}", *own_components]
    return [*lines, *_call(f"pipe = diffusers.{model.pipeline_class}.from_pretrained", arguments, '.to("cuda")')]


def _modular_pipeline_lines(
    snippet: ModularSnippetSpec, source: str, dtype: str, own_components: list[str]
) -> list[str]:
    return [
        f"blocks = diffusers.{snippet.blocks_class}()",
        f"blocks.sub_blocks.pop({_literal(snippet.prompt_rewriter)})  # use the prompt as it is written",
        f"pipe = blocks.init_pipeline({_literal(source)})",
        *(f"pipe.update_components({component})" for component in own_components),
        f"pipe.load_components(dtype={dtype})",
        'pipe.to("cuda")',
    ]


def _generating_lines(trained: TrainingSummary) -> list[str]:
    model = trained.model
    preview = _example_preview(trained)
    arguments = [f"prompt={_literal(trained.text(preview.prompt))}"]
    if model.uses_cfg and model.spec.snippet.takes_negative_prompt:
        arguments.append(f"negative_prompt={_literal(trained.text(preview.negative))}")
    snippet = model.spec.snippet
    size = (preview.width, preview.height)
    if _takes_pictures(trained):
        arguments.append(_image_argument(len(preview.controls) or 1, size if _scales_controls(trained) else None))
    if _scales_controls(trained) and snippet.control_side_argument:
        arguments.append(f"{snippet.control_side_argument}={round(math.sqrt(math.prod(size)))}")
    arguments += [f"width={preview.width}", f"height={preview.height}", f"num_inference_steps={preview.steps}"]
    guidance = f"{snippet.guidance_argument}={max(0, preview.guidance + snippet.guidance_offset):g}"
    if isinstance(snippet, ModularSnippetSpec):
        guider = f"pipe.update_components(guider=diffusers.ClassifierFreeGuidance({guidance}))"
        return [guider, *_call("image = pipe", [*arguments, 'output="images"'], "[0]"), 'image.save("output.png")']
    arguments.append(guidance)
    if model.kind != "video":
        return [*_call("image = pipe", arguments, ".images[0]"), 'image.save("output.png")']
    arguments += [f"num_frames={preview.frames}", 'output_type="pil"']
    return [*_call("frames = pipe", arguments, ".frames[0]"), _SAVE_CLIP.format(duration=round(1000 / preview.fps))]


def _example_preview(trained: TrainingSummary) -> PreviewRequest:
    """Return the job's first preview, or make one up from its sampling settings."""
    process = with_previews_on(trained.process, distilled=True)  # as `_pipeline_lines` loads that model
    previews = previews_of(trained.model, process)
    if previews:
        return previews[0]
    # A replayed job that could not read its dataset knows its prompts only from its stored previews.
    prompts = (preview.prompt for preview in trained.gallery if preview.prompt)
    prompt = next(prompts, process.prompt_trigger or "a photo")
    sections = {
        "sample": process.sample.model_copy(update={"samples": [SampleItem(prompt=prompt, literal=True)]}),
        "train": process.train.model_copy(update={"disable_sampling": False}),
    }
    return previews_of(trained.model, process.model_copy(update=sections))[0]


def _image_argument(count: int, size: Size | None) -> str:
    """Load the input pictures. With `size`, the first is cropped to it, and the others are fitted within it."""
    images = [f'diffusers.utils.load_image("input_{number}.png")' for number in range(1, count + 1)]
    if size:
        first, *others = images
        images = [f"ImageOps.fit({first}, {size})", *(f"ImageOps.contain({image}, {size})" for image in others)]
    if count == 1:
        return f"image={images[0]}"
    listed = "".join(f"        {image},\n" for image in images)
    return f"image=[\n{listed}    ]"


def _call(function: str, arguments: list[str], then: str = "") -> list[str]:
    return [f"{function}(", *(f"    {argument}," for argument in arguments), f"){then}"]


def _literal(text: str | None) -> str:
    """Quote a string for Python code. A JSON string is a valid Python string."""
    return json.dumps(text, ensure_ascii=False)
