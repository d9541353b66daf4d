"""The scale of a LoRA that diffusers or PEFT wrote. Neither stores an alpha tensor.

diffusers puts PEFT's config into the file's metadata. PEFT writes it into a file beside the LoRA.
"""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from re import Pattern

from pydantic import BaseModel, ConfigDict, PositiveInt

from lorapod.formats.lora_file import header_of, starting_error
from lorapod.formats.safetensors_header import Header, encode_header

PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
METADATA_KEY = "lora_adapter_metadata"
_MAX_CONFIG_BYTES = 2**22
_OWN_PREFIX = re.compile(r"^transformer\.")  # a text encoder's keys have another one


class PeftConfig(BaseModel):
    """The keys that decide a layer's scale. The defaults are PEFT's."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    alpha: float = 8  # a LoKr's
    use_rslora: bool = False
    rank_pattern: dict[Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[Pattern[str], float] | None = None


def peft_config_of(name: str, metadata: Mapping[str, str]) -> PeftConfig | None:
    """Return the transformer's config in a file's metadata, if it has one."""
    try:
        values = json.loads(metadata.get(METADATA_KEY, "{}"))
        values = {_OWN_PREFIX.sub("", key): value for key, value in values.items()}
        return PeftConfig.model_validate(values) if values.keys() & PeftConfig.model_fields.keys() else None
    except (ValueError, AttributeError, RecursionError):
        raise starting_error(
            name, f"has a PEFT config that is not valid, in its metadata or in {PEFT_CONFIG}. Save the LoRA again"
        ) from None


def header_with_config(path: Path) -> Header:
    """Read a LoRA's header. A config that PEFT wrote beside the file counts as part of its metadata."""
    header = header_of(path)
    config = _config_beside(path)
    return replace(header, metadata={METADATA_KEY: config, **header.metadata}) if config is not None else header


def self_contained(path: Path, folder: Path) -> Path:
    """Return the file, or a copy in `folder` that also holds the config that PEFT wrote beside it."""
    if _config_beside(path) is None:
        return path
    metadata = header_with_config(path).metadata
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("rb") as original, (folder / path.name).open("wb") as copy:
        entries = json.loads(original.read(int.from_bytes(original.read(8), "little")))
        copy.write(encode_header(entries | {"__metadata__": metadata}))
        shutil.copyfileobj(original, copy)
    return folder / path.name


def _config_beside(path: Path) -> str | None:
    config = path.with_name(PEFT_CONFIG)
    if path.name != PEFT_WEIGHTS or not config.is_file():
        return None
    with config.open("rb") as file:
        data = file.read(_MAX_CONFIG_BYTES)
    return data.decode(json.detect_encoding(data), errors="replace")
