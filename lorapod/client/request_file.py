"""A request as a file: its `input` with an optional `runpod:` block, or a job file of ostris/ai-toolkit's format."""

import re
import unicodedata
import warnings
from pathlib import Path
from typing import Any

from lorapod.config.checks import model_of
from lorapod.config.job_file import load_job, parse_document, read_text
from lorapod.config.supported_keys import check_support, known_keys
from lorapod.core.errors import JobError
from lorapod.core.notices import NoticeKind, is_of_kind
from lorapod.run_state.fingerprint import digest


class IgnoredKeyWarning(UserWarning):
    pass


def load_request(path: Path | str) -> dict[str, Any]:
    """What `Client.prepare` takes. Nothing but the file's form is checked yet."""
    path = Path(path)
    document = parse_document(path, read_text(path))
    if not isinstance(document, dict):
        raise JobError("invalid_request", f"{path} is not a request: it needs keys such as model and params.")
    if "job" in document or (isinstance(document.get("config"), dict) and "process" in document["config"]):
        request = _of_job_file(path)
    elif isinstance(document.get("input"), dict):  # a whole body, as it is posted to RunPod
        request = document["input"]
        _warn(*(f"{key} is beside input, and is ignored." for key in document if key not in ("input", "runpod")))
    else:
        request = document
    return request | ({"runpod": document["runpod"]} if "runpod" in document else {})


def _of_job_file(path: Path) -> dict[str, Any]:
    """With all of the format's defaults, so that nothing of our preset shows through."""
    job = load_job(path)
    if len(job.processes) > 1:
        raise JobError("invalid_request", f"{path} has {len(job.processes)} processes: give each a file of its own.")
    (process,) = job.processes
    found = check_support(process, strict=False)
    _warn(*(warning for warning in found if is_of_kind(warning, NoticeKind.IGNORED_KEY)))  # the others come again later
    config = known_keys(process)
    config["model"]["assistant_lora_path"] = process.model.assistant_lora_path or ""
    if (name := _plain_name(job.name)) != job.name:
        _warn(f"The job is named {name}, as a store's names take only A-Z, a-z, digits, '.', '_' and '-'.")
    params = {"name": name, "output_path": config.pop("training_folder"), "config": config}
    return {"model": model_of(process).key, "params": params}


def _plain_name(name: str) -> str:
    """The same each time, so that the job can go on, and another for a name in other letters."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    plain = re.sub(r"[^A-Za-z0-9._-]+", "_", letters).lstrip("._-")
    return plain if plain and name.isascii() else f"{plain[:100] or 'lora'}-{digest(name)[:8]}"


def _warn(*messages: str) -> None:
    for message in messages:
        warnings.warn(message, IgnoredKeyWarning, stacklevel=3)
