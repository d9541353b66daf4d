"""The settings as they are typed, and the request that they stand for. The request's schema checks them."""

import json
import os
import re
import shlex
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from lorapod.client import Status
from lorapod.client.drivers.endpoint import policy_for
from lorapod.config.job_file import parse_yaml
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.validation import as_list, is_oversized

_NUMBERS = ("steps", "max_cost_usd", "num_frames", "learning_rate", "lora_rank", "batch_size", "seed")
_PARAMS = ("name", "trigger_word", "store", *_NUMBERS)
_SWITCHES = ("skip_bad_files", "validation")
_SOURCES = ("dataset_path", "dataset_files", "control_path")
_CURL_SECONDS = 3 * 3600
_OWN_LINK = "https://example.com/photos.zip"


class Form(BaseModel):
    model: str = "flux_dev"
    trigger_word: str = ""
    steps: str = ""
    max_cost_usd: str = "5"
    where: Literal["local", "endpoint", "pod"] = "local"
    endpoint: str = ""
    pod: str = "auto"
    image: str = ""
    store: str = ""
    write_captions: bool = False
    skip_bad_files: bool = True  # each has been shown
    name: str = ""
    resolution: str = ""
    num_frames: str = ""
    learning_rate: str = ""
    lora_rank: str = ""
    batch_size: str = ""
    seed: str = ""
    sample_prompts: str = ""
    validation: bool = False
    more: str = ""  # YAML: any other params, and the runpod block

    def request(self, sources: dict[str, str]) -> dict[str, Any]:
        typed = {key: text for key in _PARAMS if (text := getattr(self, key).strip())}
        params: dict[str, Any] = sources | {
            key: _number(text) if key in _NUMBERS else text for key, text in typed.items()
        }
        if self.where == "local" and not (os.environ.get("LORAPOD_USD_PER_HOUR") or os.environ.get("RUNPOD_POD_ID")):
            params.pop("max_cost_usd", None)  # this computer has no price
        others = {
            "resolution": [_number(side) for side in re.findall(r"[^,\s]+", self.resolution)],
            "sample_prompts": [line.strip() for line in self.sample_prompts.splitlines() if line.strip()],
            "caption": self.write_captions and "missing",
            "skip_bad_files": self.skip_bad_files,
            "validation": self.validation,
        }
        more = self._more()
        block = (more.pop("runpod", None) or {}) | ({"image": self.image.strip()} if self.image.strip() else {})
        params = more | params | {key: value for key, value in others.items() if value}
        return {"model": self.model, "params": params} | ({"runpod": block} if block and self.where == "pod" else {})

    def place(self) -> dict[str, str]:
        """For `Client.prepare`."""
        if self.where == "endpoint" and not self.endpoint.strip():
            raise JobError(
                "invalid_request", "The endpoint has no id: enter it in Settings. `lorapod deploy` makes one."
            )
        return {"local": {}, "endpoint": {"endpoint": self.endpoint}, "pod": {"pod": self.pod.strip() or "auto"}}[
            self.where
        ]

    @classmethod
    def of(cls, request: dict[str, Any], status: Status) -> "Form":
        """For a new job like that one."""
        params = {key: value for key, value in (request.get("params") or {}).items() if value is not None}
        for key in ("name", "output_path", "model", *_SOURCES):
            params.pop(key, None)
        values: dict[str, Any] = {key: str(params.pop(key, "")) for key in _PARAMS}
        values["resolution"] = ", ".join(map(str, as_list(params.pop("resolution", []))))
        if (prompts := params.get("sample_prompts")) and all(isinstance(each, str) for each in prompts):
            values["sample_prompts"] = "\n".join(params.pop("sample_prompts"))
        for field, key, on in (("write_captions", "caption", "missing"), *((key, key, True) for key in _SWITCHES)):
            values[field] = params.get(key) == on and bool(params.pop(key))
        block = {key: value for key, value in (request.get("runpod") or {}).items() if key != "env"}
        values |= {"image": block.pop("image", None) or "", "pod": "auto" if block.get("gpu") else status.gpu or "auto"}
        more = params | ({"runpod": block} if block else {})
        values |= {"model": status.model, "where": status.where, "endpoint": status.endpoint or ""}
        return cls(**Redactor().data(values), more=_dump(more) if more else "")

    def _more(self) -> dict[str, Any]:
        try:
            more = parse_yaml(self.more) or {}
        except (yaml.YAMLError, ValueError, RecursionError):
            more = None
        if not isinstance(more, dict) or is_oversized(more) or not isinstance(more.get("runpod") or {}, dict):
            raise JobError(
                "invalid_request", '"Other params" must be YAML with a key on each line, as save_every: 100.'
            )
        if "env" in (more.get("runpod") or {}):
            raise JobError(
                "invalid_request", "runpod.env could hold secrets, so this page does not take it: remove it."
            )
        return more


def as_yaml(request: dict[str, Any], place: dict[str, str]) -> str:
    flags = "".join(f" --{key} {shlex.quote(' '.join(value.split()))}" for key, value in place.items())
    return Redactor().text(f"# lorapod train request.yaml{flags}\n") + _dump(request)


def as_curl(request: dict[str, Any], endpoint: str, link: str | None) -> str:
    """A worker cannot read this computer's folders, so the data must come from a link."""
    params = {"max_seconds": _CURL_SECONDS} | request["params"] | {"dataset_path": link or _OWN_LINK}
    params |= {"control_path": _OWN_LINK.replace("photos", "before")} if "control_path" in params else {}
    seconds = _number(str(params["max_seconds"]))
    body = {"input": {"model": request["model"], "params": params}}
    body |= {"policy": policy_for(_CURL_SECONDS if isinstance(seconds, str) else seconds)}
    target = shlex.quote(endpoint.strip()) if endpoint.strip() else "$ENDPOINT"
    lines = [
        f"curl https://api.runpod.ai/v2/{target}/run",
        '-H "Authorization: Bearer $RUNPOD_API_KEY" -H "Content-Type: application/json"',
        f"-d {shlex.quote(json.dumps(Redactor().data(body), indent=2, ensure_ascii=False, default=str))}",
    ]
    return ("" if link else "# Put a link to your own zip in dataset_path.\n") + " \\\n  ".join(lines)


def _dump(data: dict[str, Any]) -> str:
    return yaml.safe_dump(Redactor().data(data), sort_keys=False, allow_unicode=True)


def _number(text: str) -> int | float | str:
    """Other text is left for the schema to refuse."""
    if re.fullmatch(r"\d{1,15}", text, re.ASCII):
        return int(text)
    return float(text) if re.fullmatch(r"\d{0,15}\.\d{1,15}", text, re.ASCII) else text
