"""The lines of a diffusers snippet that load a transformer from a single file.

`from_single_file` alone ignores ComfyUI's fp8 scales, and for some families its prefix and its names.
"""

import json

from lorapod.config.single_files import local_file
from lorapod.core.hub_files import MAIN, hub_file_of
from lorapod.formats.model_file import MARKERS, SCALES
from lorapod.models import Model
from lorapod.report.summary import TrainingSummary

IMPORTS = ("import huggingface_hub", "import safetensors.torch")


def reader_lines(model: Model) -> list[str]:
    """Define `read_transformer`, which returns a file's tensors as diffusers expects them."""
    layout = model.spec.file_layout
    keys = [key for key in (layout.native_key, layout.diffusers_key) if key]
    lines = [
        "",
        "def read_transformer(file):",
        "    stored = safetensors.torch.load_file(file)",
        f"    landmarks = {json.dumps(keys)}",
        "    prefix = next(key.removesuffix(end) for key in stored for end in landmarks if key.endswith(end))",
        "    stored = {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}",
        "    tensors = {}",
        "    for key, value in stored.items():",
        '        layer, _, kind = key.rpartition(".")',
        f"        if kind in {json.dumps([*SCALES, *MARKERS])}:",
        "            continue",
        f'        scale = stored.get(f"{{layer}}.{SCALES[0]}", stored.get(f"{{layer}}.{SCALES[1]}"))',
        '        if kind == "weight" and scale is not None:',
        "            value = value.bfloat16() * scale.bfloat16().reshape(-1, *[1] * (value.ndim - 1))",
        '        if layer.endswith((".query_norm", ".key_norm")):',
        '            key = f"{layer}.scale"',
    ]
    for fused, layers in layout.fused.items():
        lines += [
            f'        if layer.endswith(".{fused}"):',
            f"            for name, rows in zip({json.dumps(layers)}, value.chunk({len(layers)})):",
            f'                tensors[key.replace("{fused}", name)] = rows',
            "            continue",
        ]
    return [*lines, "        tensors[key] = value", "    return tensors", "", ""]


def loading_arguments(trained: TrainingSummary, component: str, source: str) -> list[str]:
    """Return the arguments of `from_single_file`. The config is the stock one, with the file's sizes if they differ."""
    model = trained.model
    arguments = [
        f"read_transformer({_file_expression(trained, component, source)})",
        f"config={json.dumps(model.makers_repo)}",
        'subfolder="transformer"',
        "dtype=torch.bfloat16",
    ]
    file = trained.model_files.get(source)
    if file and model.spec.architecture(file.config(model)) != model.spec.architecture(model.stock_config):
        arguments += [f"{key}={value!r}" for key, value in file.sizes.items() if key.isidentifier()]
    return arguments


def _file_expression(trained: TrainingSummary, component: str, source: str) -> str:
    """Return code for the file's path. A link may be signed, so the reader must have downloaded its file."""
    hub_file = hub_file_of(source)
    if hub_file:
        revision = "" if hub_file.revision == MAIN else f", revision={json.dumps(hub_file.revision)}"
        path = json.dumps(hub_file.path, ensure_ascii=False)
        return f"huggingface_hub.hf_hub_download({json.dumps(hub_file.repo)}, {path}{revision})"
    name = trained.text(source) if local_file(source) else f"{component}.safetensors"
    return json.dumps(name, ensure_ascii=False)
