"""The reader of request files, and of job files in ostris/ai-toolkit's format."""

import re
import unicodedata
import warnings
from pathlib import Path
from typing import Any

from lorapod.config.checks import model_of
from lorapod.config.job_file import load_job, parse_document, read_text
from lorapod.config.key_places import KEYS_BESIDE_INPUT
from lorapod.config.request import Request, advice_for_misplaced
from lorapod.config.supported_keys import advice_for_job_key, check_support, known_keys
from lorapod.core.errors import JobError
from lorapod.core.notices import NoticeKind, is_of_kind
from lorapod.run_state.fingerprint import digest
from lorapod.weights.verify import fits_local_files


class IgnoredKeyWarning(UserWarning):
    """A warning that a key in a request file has no effect, or was changed."""


def load_request(path: Path | str) -> dict[str, Any]:
    """Read a YAML or JSON file, and return the request in it, for `Client.prepare`.

    The file may hold a request's `input`, a whole body as it is posted to RunPod (`{"input": ...}`), or a job file in
    ostris/ai-toolkit's format. Each may have a `runpod` block at its top level. Only the file's form is checked here;
    `Client.prepare` checks the values. Keys that have no effect are reported through Python's `warnings`.

    Raises:
        JobError: The file cannot be read or parsed, or holds no request.
    """
    path = Path(path)
    document = parse_document(path, read_text(path))
    if not isinstance(document, dict):
        raise JobError("invalid_request", f"{path} is not a request. A request file has keys such as model and params.")

    if _is_job_file(document):
        request = _request_from_job_file(path)
        _warn_about_keys_outside_process(document)
    elif isinstance(document.get("input"), dict):
        request = document["input"]
        for key in document:
            if key not in ("input", "runpod"):
                advice = "" if key in KEYS_BESIDE_INPUT else advice_for_misplaced(str(key))
                advice = "Move it into input." if key in Request.model_fields else advice
                _warn(f"{key} is ignored, because it is outside the input block. {advice}".strip())
    else:
        request = document

    if "runpod" in document:
        return request | {"runpod": document["runpod"]}
    return request


def _is_job_file(document: dict[str, Any]) -> bool:
    config = document.get("config")
    return "job" in document or (isinstance(config, dict) and "process" in config)


def _warn_about_keys_outside_process(document: dict[str, Any]) -> None:
    outer_keys = {str(key): str(key) for key in document if key not in ("job", "config", "meta", "runpod")}
    outer_keys |= {f"config.{key}": str(key) for key in document["config"] if key not in ("name", "process")}
    for label, key in outer_keys.items():
        advice = advice_for_job_key(key, "config.process[0].")
        if advice:  # Any other key may hold a YAML anchor.
            _warn(f"{label} is ignored, because it is outside the process block. {advice}")


def _request_from_job_file(path: Path) -> dict[str, Any]:
    """Convert a job file to a request. All of the format's defaults are spelled out, so that no preset's apply."""
    job = load_job(path)
    if len(job.processes) > 1:
        raise JobError(
            "invalid_request",
            f"{path} has {len(job.processes)} processes, but a job can have only one. Put each process in its own "
            "file.",
        )
    (process,) = job.processes
    for warning in check_support(process, strict=False):
        if is_of_kind(warning, NoticeKind.IGNORED_KEY):  # The other kinds are reported when the request is checked.
            _warn(warning)

    config = known_keys(process)
    config["model"]["assistant_lora_path"] = process.model.assistant_lora_path or ""
    if any(process.network.pretrained_lora_path):  # The starting LoRA decides the keys that the file leaves out.
        for key in {"type", "linear"} - process.network.model_fields_set:
            del config["network"][key]
    name = _store_safe_name(job.name)
    if name != job.name:
        _warn(f"The job was renamed to {name}, because a name may contain only A-Z, a-z, digits, '.', '_' and '-'.")
    output_path = config.pop("training_folder")
    return {
        "model": model_of(process, fits_local_files).key,
        "params": {"name": name, "output_path": output_path, "config": config},
    }


def _store_safe_name(name: str) -> str:
    """Convert a name to the characters that a store accepts.

    The result is the same each time, so that the job can be resumed. A name beyond ASCII gets a digest appended,
    so that two such names stay different.
    """
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    safe_name = re.sub(r"[^A-Za-z0-9._-]+", "_", ascii_name).lstrip("._-")
    if safe_name and name.isascii():
        return safe_name
    return f"{safe_name[:100] or 'lora'}-{digest(name)[:8]}"


def _warn(message: str) -> None:
    warnings.warn(message, IgnoredKeyWarning, stacklevel=3)
