"""What a whole diffusers component is made of."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_VOCABULARIES = ({"tokenizer.json"}, {"spiece.model"}, {"vocab.json", "merges.txt"})
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


def needed_files(component: str, names: Iterable[str]) -> list[str]:
    """Which of a folder's files the component loads from; none if they do not make one."""
    present = set(names)
    if not _has_weights(component):
        return sorted(present) if _makes_small_component(component, present) else []
    weights = {name for name in present if _WEIGHTS.fullmatch(name)}  # not fp16 or .bin twins
    if any(name.endswith(".index.json") for name in weights):
        weights = {name for name in weights if not name.endswith("model.safetensors")}
    if component == "captioner":  # its processor is in the same folder
        if not _makes_small_component("processor", present):
            return []
        small = {name for name in present if name.endswith((".json", ".txt", ".jinja", ".model"))}
        return sorted(weights | small) if weights and "config.json" in present else []
    return sorted({"config.json", *weights}) if weights and "config.json" in present else []


def is_whole(component: str, folder: Path) -> bool:
    """Whether every file is there at its full length. Reads only headers."""
    try:
        files = needed_files(component, (path.name for path in folder.iterdir() if path.is_file()))
        if not files or not _has_weights(component):
            return bool(files)
        read_config(folder)
        if indexes := [name for name in files if name.endswith(".index.json")]:
            shards = set(json.loads((folder / indexes[0]).read_bytes())["weight_map"].values())
        else:
            shards = {name for name in files if name.endswith("model.safetensors")}
        return bool(shards) and all(is_whole_safetensors(folder / shard) for shard in shards)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def is_whole_safetensors(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length)) if length < _LARGEST_HEADER else {}
        end = max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
        return path.stat().st_size == 8 + length + end
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def read_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))


def _has_weights(component: str) -> bool:
    return component.startswith(("transformer", "text_encoder", "vae", "captioner"))


def _makes_small_component(component: str, present: set[str]) -> bool:
    if component == "scheduler":
        return "scheduler_config.json" in present
    if component == "processor" and not present & {"preprocessor_config.json", "processor_config.json"}:
        return False
    return "tokenizer_config.json" in present and any(files <= present for files in _VOCABULARIES)
