"""A request as text that the user can copy: a request file, or a curl command. Neither holds a secret."""

import json
import shlex
import subprocess
import sys
from typing import Any

from lorapod.client.drivers.endpoint import policy_for
from lorapod.console.form import redacted_yaml
from lorapod.core.hub_files import hub_file_of
from lorapod.core.redact import Redactor
from lorapod.core.typed_values import typed_number
from lorapod.core.urls import is_link
from lorapod.core.validation import as_list

_DEFAULT_MAX_SECONDS = 3 * 3600
_EXAMPLE_LINKS = {
    "dataset_path": "https://example.com/photos.zip",
    "path": "https://example.com/concept.zip",
    "control_path": "https://example.com/before.zip",
    "mask_path": "https://example.com/masks.zip",
    "from_lora": "https://example.com/lora.safetensors",
}


def as_yaml(request: dict[str, Any], target: dict[str, str]) -> str:
    """Return a request file whose first line is a comment with the command that runs it."""
    command = "lorapod train request.yaml"
    for flag, value in target.items():
        one_line_value = " ".join(value.split())
        command += f" --{flag} {_quoted(one_line_value)}"
    return Redactor().text(f"# {command}\n") + redacted_yaml(request)


def as_curl(request: dict[str, Any], endpoint: str, dataset_link: str | None) -> str:
    """Return a command that sends the request to an endpoint.

    A worker cannot read this computer's folders, so links take their place.
    """
    params = {"max_seconds": _DEFAULT_MAX_SECONDS} | request["params"]
    params = _with_example_links(params)
    if dataset_link:
        params["dataset_path"] = dataset_link
    max_seconds = typed_number(str(params["max_seconds"]))
    if isinstance(max_seconds, str):
        max_seconds = _DEFAULT_MAX_SECONDS
    body = {"input": {"model": request["model"], "params": params}, "policy": policy_for(max_seconds)}
    body_text = json.dumps(Redactor().settings(body), indent=2, ensure_ascii=False, default=str)

    endpoint_id = shlex.quote(Redactor().text(endpoint.strip())) if endpoint.strip() else "$ENDPOINT"
    lines = [
        f"curl https://api.runpod.ai/v2/{endpoint_id}/run",
        '-H "Authorization: Bearer $RUNPOD_API_KEY" -H "Content-Type: application/json"',
        f"-d {shlex.quote(body_text)}",
    ]
    command = " \\\n  ".join(lines)
    if sys.platform == "win32":
        command = f"# Run this in Git Bash or WSL.\n{command}"
    if not any(link in body_text for link in _EXAMPLE_LINKS.values()):
        return command
    return f"# Replace each link to example.com with a link to your own files, such as a zip.\n{command}"


def _with_example_links(params: dict[str, Any]) -> dict[str, Any]:
    """Put a link in place of each path, in a request's params or in an entry of its `datasets`."""
    linked = dict(params)
    for key in params.keys() & _EXAMPLE_LINKS.keys():
        links = [source if _is_remote(source) else _EXAMPLE_LINKS[key] for source in as_list(params[key])]
        linked[key] = links if isinstance(params[key], list) else links[0]
    if isinstance(params.get("datasets"), list):
        entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in params["datasets"]]
        linked["datasets"] = [_with_example_links(entry) for entry in entries]
    return linked


def _is_remote(source: Any) -> bool:
    return isinstance(source, str) and (is_link(source) or hub_file_of(source) is not None)


def _quoted(argument: str) -> str:
    """Quote an argument for this computer's shell. cmd.exe knows no single quotes."""
    if sys.platform == "win32":
        return subprocess.list2cmdline([argument])
    return shlex.quote(argument)
