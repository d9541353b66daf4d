"""LoRA files that the user uploads to start from. They stay, because a job reads them again when it resumes."""

import shutil
import tempfile
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from lorapod.config.from_lora import noise_level_of
from lorapod.core.errors import JobError
from lorapod.core.file_names import disk_name
from lorapod.core.files import sha256
from lorapod.formats.safetensors_header import HeaderError, read_header
from lorapod.models import Model

_MAX_STEM_BYTES = 200


def keep_loras(folder: Path, uploads: list[tuple[str, BinaryIO]], model: Model) -> list[str]:
    """Keep uploads, given with their names, and return their paths. Keep none if one cannot be used."""
    names = [PureWindowsPath(name).name for name, _ in uploads]
    _check_count(names, model)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        copies = [Path(scratch, str(number)) for number in range(len(uploads))]
        for name, (_, content), copy in zip(names, uploads, copies, strict=True):
            with copy.open("wb") as file:
                shutil.copyfileobj(content, file)
            try:
                read_header(copy)
            except HeaderError as error:
                raise JobError("invalid_request", f"{name} {error}.") from None
        return [str(_move(copy, folder, name)) for name, copy in zip(names, copies, strict=True)]


def _check_count(names: list[str], model: Model) -> None:
    has_experts = len(model.experts) > 1
    if len(names) > len(model.experts):
        most = "one file, or from a pair" if has_experts else "one file"
        raise JobError("invalid_request", f"{model.title} starts from {most}, and you chose {len(names)}.")
    if has_experts and len(names) == 1 and noise_level_of(names[0]):
        raise JobError("invalid_request", f"{names[0]} is one of a pair. Choose both files together.")


def _move(copy: Path, folder: Path, name: str) -> Path:
    """Move a file to a folder that is named after its content, so that a second upload of it takes no more space."""
    stem = "".join(filter(str.isprintable, PureWindowsPath(name).stem))
    short_stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore") or "lora"
    path = folder / sha256(copy)[:12] / disk_name(f"{short_stem}.safetensors")
    path.parent.mkdir(exist_ok=True)
    return copy.replace(path)
