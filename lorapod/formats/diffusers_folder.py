"""The files that make a whole diffusers component. They depend on its role: see `ComponentRole`."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lorapod.models.spec import ROLES_WITHOUT_WEIGHTS

# This leaves out the fp16 and .bin copies that some repos also hold.
_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_VOCABULARIES = ({"tokenizer.json"}, {"spiece.model"}, {"vocab.json", "merges.txt"})
_PROCESSOR_CONFIGS = {"preprocessor_config.json", "processor_config.json"}
_ROLES_WITH_PROCESSOR = ("captioner", "text_encoder_with_processor")  # in the same folder as the weights
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def needed_files(role: str, names: Iterable[str]) -> list[str]:
    """Select the files that a component loads from. Returns none if they do not make such a component."""
    present = set(names)
    if role in ROLES_WITHOUT_WEIGHTS:
        return sorted(present) if _has_config_files(role, present) else []
    weights = {name for name in present if _WEIGHTS.fullmatch(name)}
    if any(name.endswith(".index.json") for name in weights):
        weights = {name for name in weights if not name.endswith("model.safetensors")}
    if not weights or "config.json" not in present:
        return []
    if role not in _ROLES_WITH_PROCESSOR:
        return sorted({"config.json", *weights})
    if not _has_config_files("processor", present):
        return []
    return sorted(weights | {name for name in present if name.endswith((".json", ".txt", ".jinja", ".model"))})


def is_whole(role: str, folder: Path) -> bool:
    """Check that every file of a component is there at its full length. Only headers are read."""
    try:
        files = needed_files(role, (path.name for path in folder.iterdir() if path.is_file()))
        if not files or role in ROLES_WITHOUT_WEIGHTS:
            return bool(files)
        read_config(folder)
        shards = _shard_names(folder, files)
        return bool(shards) and all(is_whole_safetensors(folder / shard) for shard in shards)
    except _UNREADABLE:
        return False


def is_whole_safetensors(path: Path) -> bool:
    """Check that a file is exactly as long as its header says."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes >= _MAX_HEADER_BYTES:
                return False
            header = json.loads(file.read(header_bytes))
        data_bytes = max(entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
        return path.stat().st_size == 8 + header_bytes + data_bytes
    except _UNREADABLE:
        return False


def read_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))


def _shard_names(folder: Path, files: list[str]) -> set[str]:
    for name in files:
        if name.endswith(".index.json"):
            return set(json.loads((folder / name).read_bytes())["weight_map"].values())
    return {name for name in files if name.endswith("model.safetensors")}


def _has_config_files(role: str, present: set[str]) -> bool:
    if role == "scheduler":
        return "scheduler_config.json" in present
    if role == "processor" and not present & _PROCESSOR_CONFIGS:
        return False
    return "tokenizer_config.json" in present and any(files <= present for files in _VOCABULARIES)
