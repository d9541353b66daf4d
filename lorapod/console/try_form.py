"""The Try page's form as the user types it, its checks, and the request that it stands for."""

import hashlib
import re
import tempfile
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from lorapod.client import Job
from lorapod.client.upload.clean_picture import clean_picture
from lorapod.config.generate_params import MAX_PICTURES, GenerateParams
from lorapod.config.request_fields import must_be
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.typed_values import typed_number
from lorapod.core.validation import MAX_TEXT
from lorapod.data.media import images

LABELS = {
    "prompts": "Prompts",
    "pictures": "Input picture",
    "step": "Save",
    "strength": "Strengths",
    "seed": "Seed",
    "width": "Width",
    "height": "Height",
    "endpoint": "Endpoint",
    "pod": "GPU",
    "max_cost_usd": "Spending cap ($)",
}
_CONTROL_KEYS = ("ctrl_img", "ctrl_img_2", "ctrl_img_3")
_NUMBER_FIELDS = ("step", "seed", "width", "height")
# What a pod needs to reach the job's weights and store. The GPUs and the limits that suited training are left out.
_REUSED_POD_OPTIONS = ("image", "template", "registry", "network_volume", "cloud", "env")
_DECIMAL_COMMA = re.compile(r"(?<![\d.])\d+,\d+(?![\d.])")


class TryForm(BaseModel):
    prompts: str = ""
    step: str = ""
    strength: str = "1"
    seed: str = ""
    width: str = ""
    height: str = ""
    where: Literal["local", "endpoint", "pod"] = "local"
    endpoint: str = ""
    pod: str = ""
    max_cost_usd: str = ""

    @classmethod
    def for_job(cls, job: Job, prompt: str, step: int) -> Self:
        """Fill in the form to run where the job has trained."""
        status = job.status
        return cls(prompts=prompt, step=str(step), where=status.where, endpoint=status.endpoint or "")

    def problems(self) -> dict[str, str]:
        """Return a sentence for each field whose value cannot be used."""
        problems = {}
        numbers = self._numbers()
        for field, value in numbers.items():
            try:
                GenerateParams.model_validate({"prompts": [""], field: value})
            except ValidationError:
                problems[field] = f"Enter {must_be(GenerateParams, field)}."
        if "seed" in problems:
            problems["seed"] = "Enter one whole number such as 42, or leave it empty for a random seed."
        if _DECIMAL_COMMA.search(self.strength):
            problems["strength"] = "Write a fraction with a point, as in 0.8, and put a space between strengths."

        prompts = self._prompts()
        count = len(prompts) * len(set(numbers.get("strength", [1])))
        if not prompts:
            problems["prompts"] = "Write at least one prompt."
        elif max(map(len, prompts)) > MAX_TEXT:
            problems["prompts"] = f"Shorten each prompt to {MAX_TEXT:,} characters or fewer."
        elif count > MAX_PICTURES:
            problems["prompts"] = (
                f"That makes {count:,} pictures, over the limit of {MAX_PICTURES}. Remove some prompts."
            )
        if self.where == "endpoint" and not self.endpoint.strip():
            problems["endpoint"] = "Enter the endpoint's name or id."
        return problems

    def to_request(self, job: Job, pictures: list[Path]) -> dict[str, Any]:
        controls = dict(zip(_CONTROL_KEYS, map(str, pictures), strict=False))
        prompts = [{"prompt": prompt} | controls for prompt in self._prompts()]
        params = {"name": job.id, "prompts": prompts} | self._numbers()
        request = {"action": "generate", "params": params}
        device = ((job.request.get("params") or {}).get("config") or {}).get("device")
        if device and self.where == job.status.where:
            params["config"] = {"device": device}
        if self.where == "pod":
            options = job.request.get("runpod") or {}
            request["runpod"] = {key: options[key] for key in _REUSED_POD_OPTIONS if key in options}
        return request

    def target(self) -> dict[str, str]:
        """Return the keyword arguments that tell `Client.prepare` where the request runs."""
        targets = {"endpoint": {"endpoint": self.endpoint}, "pod": {"pod": self.pod.strip() or "auto"}}
        return targets.get(self.where, {})

    def _prompts(self) -> list[str]:
        return [line.strip() for line in self.prompts.splitlines() if line.strip()]

    def _numbers(self) -> dict[str, Any]:
        fields = _NUMBER_FIELDS if self.where == "local" else (*_NUMBER_FIELDS, "max_cost_usd")
        texts = {field: getattr(self, field).strip() for field in fields}
        numbers: dict[str, Any] = {field: typed_number(text) for field, text in texts.items() if text}
        strengths = re.findall(r"[^,;\s]+", self.strength)
        return numbers | ({"strength": strengths} if strengths else {})


def keep_picture(name: str, content: bytes, folder: Path) -> Path:
    """Write an uploaded picture to the folder without its metadata, and return its path."""
    suffix = Path(name).suffix.lower()
    file_name = hashlib.sha256(content).hexdigest()[:16] + (suffix if re.fullmatch(r"\.[a-z]{3,4}", suffix) else ".png")
    with tempfile.TemporaryDirectory(prefix="lorapod-") as scratch:
        upload = Path(scratch, file_name)
        upload.write_bytes(content)
        try:
            images.read_with_alpha(upload)
            cleaned = clean_picture(upload)
        except images.ERRORS:
            raise JobError(
                "invalid_request", f"{name} is not a picture that can be read. Choose another file."
            ) from None
    atomic_write(folder / file_name, cleaned)
    return folder / file_name
