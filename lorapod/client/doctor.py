"""The checks of `lorapod doctor`: whether a job has what it needs, and how to fix what is missing."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lorapod.client.job_records import Where
from lorapod.client.job_store import JobStore
from lorapod.client.offers.endpoint import choose_endpoint_store, find_endpoint
from lorapod.client.services import Services
from lorapod.client.stock_image import own_image
from lorapod.client.store_access import StoreAccess
from lorapod.client.store_choice import default_store_url, resolve_store
from lorapod.config.checks import is_stock
from lorapod.config.distilled import PREVIEWS_WITHOUT_DISTILLED, previewed_distilled
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params, Request
from lorapod.core.advice import Advice, param_name
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor, hf_token
from lorapod.core.settings import absolute_path
from lorapod.core.units import format_bytes
from lorapod.hardware import nvml
from lorapod.hardware.device import require_training_system
from lorapod.hub import lookups
from lorapod.models import MODELS, Model
from lorapod.models.licences import describe_licence
from lorapod.models.spec import Distilled
from lorapod.stores.url import parse_store_url
from lorapod.weights.cache_dirs import download_roots
from lorapod.weights.resolve import distilled_part, parts_of

_LOCAL_OUTPUT_BYTES = 5e9  # LoRAs and checkpoints
_REMOTE_OUTPUT_BYTES = 1e9  # only LoRAs
_STORE_RETRY_SECONDS = 3


@dataclass(frozen=True)
class Check:
    """The outcome of one check.

    Attributes:
        name: What was checked, such as "GPU" or "Store".
        state: "ok", "warning" if the job may work all the same, or "failed".
        text: What was found. Unless the state is "ok", it also gives the fix.
    """

    name: str
    state: Literal["ok", "warning", "failed"]
    text: str


class _WarningError(JobError):
    """A problem that is reported as a warning, because the job may work all the same."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_request", message)


@dataclass(frozen=True, kw_only=True)
class Doctor:
    """The checks for one request. They create nothing and cost nothing.

    Each `_check_*` method returns the text of a check that passed, or raises a `JobError` with the fix.
    """

    services: Services
    request: Request
    where: Where | None = None  # None checks what this computer could do.
    endpoint: str | None = None
    image: str | None = None  # a container image, or the id of a template
    volume: str | None = None
    out: Path | str = "output"

    def run_checks(self) -> list[Check]:
        """Run the checks that apply, in parallel."""
        functions: dict[str, Callable[[], str]] = {}
        if not self._is_remote:
            functions["GPU"] = self._check_gpu
        if self.where != "local":
            functions["RunPod key"] = self._check_runpod_key
        if self.where == "pod":
            functions["Image"] = self._check_image
        functions["Hugging Face token"] = self._check_hub_token
        functions["Model access"] = self._check_model_access
        if self.request.named_model:
            functions["Licence"] = self._check_licence
        functions["Store"] = self._check_store
        functions["Disk"] = self._check_disk
        with ThreadPoolExecutor() as pool:
            checks = list(pool.map(_run_check, functions.keys(), functions.values()))

        # A missing key fails every check that needs it, with the same text. Only the first is reported.
        first_by_text: dict[str, Check] = {}
        for check in checks:
            first_by_text.setdefault(check.text, check)
        return list(first_by_text.values())

    @property
    def _is_remote(self) -> bool:
        return self.where in ("endpoint", "pod")

    @property
    def _model(self) -> Model | None:
        return self.request.known_model() if self.request.named_model else None

    def _check_gpu(self) -> str:
        try:
            require_training_system()
        except JobError as error:
            if self.where == "local":
                raise
            raise _WarningError(str(error)) from None
        gpu = nvml.read_gpu()
        if not gpu:
            message = (
                "This computer has no GPU, and only a toy model can train on a CPU. To rent a GPU, "
                f"{Advice.RENT_A_GPU}."
            )
            if self.where == "local" and not self.request.params.model_path:
                raise JobError("gpu", message)
            raise _WarningError(message)
        nvml.require_bf16(gpu.name, gpu.capability)
        nvml.require_driver(gpu)
        if not gpu.reports_memory:
            return (
                f"{gpu.name}. The driver (NVML) does not report the GPU's memory, so each job measures it through CUDA."
            )
        return f"{gpu.name}, with {gpu.free_bytes / nvml.GIB:.0f} of {gpu.total_bytes / nvml.GIB:.0f} GiB free."

    def _check_runpod_key(self) -> str:
        if self.where is None and not os.environ.get("RUNPOD_API_KEY"):
            raise _WarningError(
                "RUNPOD_API_KEY is not set. To rent a GPU, create a key in RunPod's settings, and "
                f"{Advice.SAVE_THE_KEY}."
            )
        if self.endpoint:
            find_endpoint(self.services, self.endpoint)
            return f"The key has access to endpoint {self.endpoint}."
        self.services.rest.pods()
        return "RunPod accepts the key."

    def _check_image(self) -> str:
        image = own_image(self.image, self.services.settings.image)
        return image or "The pod starts from a public Python image, and installs this computer's lorapod."

    def _check_hub_token(self) -> str:
        if not hf_token():
            model = self._model
            if model and self.where == "local":
                needs_gated_download = model.gated and self._download_bytes(model) > 0
                if not needs_gated_download:
                    return "This model needs no token."
            raise _WarningError(
                f"{Advice.HUB_TOKEN_IS} not set. You need a token for a gated model, or for a store on Hugging Face. "
                f"Create one at {lookups.TOKENS_PAGE}."
            )
        account = lookups.account()
        if account is None:
            raise JobError(
                "weights",
                f"Hugging Face does not accept {Advice.HUB_TOKEN}. Create a new token at {lookups.TOKENS_PAGE}.",
            )
        permission = "read and write" if account.may_write else "read-only"
        return f"The token belongs to {account.name}, and has {permission} access."

    def _check_model_access(self) -> str:
        model = self._model
        if model is None:
            return _check_every_gate(self.request.params)
        if not self._download_bytes(model):
            return "The job does not use the stock weights." if self._is_remote else "The weights are on this computer."

        gated_repos = [weights.repo for weights in _gated_weights([model], self.request.params)]
        if not gated_repos:
            return "The model is not gated, so anyone can download it."
        message = gate_problem([model], self.request.params)
        if not message:
            return f"{' and '.join(gated_repos)} can be downloaded."

        may_be_cached = self.where == "endpoint" or self.volume
        if not may_be_cached:
            raise JobError("weights", message)
        raise _WarningError(message)

    def _check_licence(self) -> str:
        return describe_licence(self.request.known_model())

    def _check_store(self) -> str:
        requested_url = self.request.params.store or self.services.settings.store
        if self.endpoint:
            endpoint = find_endpoint(self.services, self.endpoint)
            access, is_new = choose_endpoint_store(self.services, endpoint, requested_url)
        elif self.where == "pod":
            access = resolve_store(self.services, requested_url or default_store_url(), self.volume)
            is_new = not requested_url
        elif requested_url:
            access = StoreAccess(url=str(parse_store_url(requested_url, "The store")))
            is_new = False
        elif self.where == "local":
            return "A job on this computer needs no store. Everything is kept in the output folder."
        else:
            raise _WarningError(
                "LORAPOD_STORE is not set. A job on a rented GPU needs a store, or an HF_TOKEN with write access."
            )

        unused_job_name = f"doctor-{uuid.uuid4().hex[:8]}"
        with contextlib.closing(JobStore(access, unused_job_name, _STORE_RETRY_SECONDS)) as store:
            store.keys("")
            if store.is_unseen_hub_repo():
                account = lookups.account()
                if not (account and account.may_write):
                    raise JobError(
                        "store",
                        f"{access.url} cannot be accessed or created. Set {Advice.HUB_TOKEN} to a token with "
                        "write access.",
                    )
                is_new = True
            else:
                store.require_private(allow_public=self.request.params.allow_public_store)
        if is_new:
            return f"{access.url} will be created as a private repo."
        return f"This computer can read {access.url}."

    def _check_disk(self) -> str:
        output_bytes = _LOCAL_OUTPUT_BYTES if self.where == "local" else _REMOTE_OUTPUT_BYTES
        needed_by_folder = {absolute_path(self.out): output_bytes}
        if self.where == "local" and self._model:
            download_bytes = self._download_bytes(self._model)
            if download_bytes:
                weights_folder = max(download_roots(self.services.settings), key=_free_bytes)
                needed_by_folder[weights_folder] = download_bytes

        sentences = []
        for folder, needed_bytes in needed_by_folder.items():
            content = "results" if folder == absolute_path(self.out) else "models"
            disk = str(Advice.DISK).format(folder=folder, content=content)
            existing = _nearest_existing(folder)
            if not os.access(existing, os.W_OK) or not existing.is_dir():
                raise JobError("invalid_request", f"{disk} cannot be written. {Advice.MOVE_THE_FOLDER}.")
            free_bytes = _free_bytes(folder)
            if free_bytes < needed_bytes:
                raise JobError(
                    "disk_full",
                    f"{disk} has {format_bytes(free_bytes)} free, but needs about {format_bytes(needed_bytes)}. "
                    "Free some space, or use another disk.",
                )
            sentences.append(f"{disk} has {format_bytes(free_bytes)} free.")
        return " ".join(sentences)

    def _download_bytes(self, model: Model) -> float:
        """Return the size of the stock weights that the job has to download. It is 0 if the job uses other weights."""
        process = parse_process(merge_params(load_preset(model), self.request.params))
        model_config = process.model
        if not is_stock(model, model_config):
            return 0
        parts = parts_of(self.services.settings, model, model_config)
        if previewed_distilled(model, process) and not model_config.distilled_name_or_path:
            parts.append(distilled_part(self.services.settings, model, model_config))
        missing_parts = [part for part in parts if self._is_remote or not part.find()]
        return 1e9 * sum(model.gigabytes.get(part.name, 0) for part in missing_parts)


def gate_problem(models: list[Model], params: Params | None = None) -> str | None:
    """Say which of the models the token may not download, and how to get access. Return None if it may have all."""
    gates = []
    for weights in _gated_weights(models, params or Params()):
        if not lookups.may_download(weights.repo):
            gates.append(f"{weights.title} is gated. Accept its terms at {lookups.hub_url()}/{weights.repo}.")
            if isinstance(weights, Distilled):
                gates.append(PREVIEWS_WITHOUT_DISTILLED)
    if not gates:
        return None
    return f"{' '.join(gates)} HF_TOKEN must be a token of the same account that may read gated repos."


def _check_every_gate(params: Params) -> str:
    refused = [key for key, model in MODELS.items() if gate_problem([model], params)]
    if refused:
        raise _WarningError(
            f"These models are gated, and HF_TOKEN does not give access to them: {', '.join(refused)}. The others can "
            f"be downloaded. To see how to get access to one, set {param_name('model')} to it."
        )
    return "Every model can be downloaded."


def _gated_weights(models: list[Model], params: Params) -> list[Model | Distilled]:
    """List the models that are gated, and the gated distilled models that their previews need."""
    needed: list[Model | Distilled] = []
    for model in models:
        needed.append(model)
        if model.distilled:
            process = parse_process(merge_params(load_preset(model), params))
            if previewed_distilled(model, process) and not process.model.distilled_name_or_path:
                needed.append(model.distilled)
    return [weights for weights in needed if weights.gated]


def _run_check(name: str, function: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", function())
    except _WarningError as error:
        return Check(name, "warning", Redactor().text(str(error)))
    except JobError as error:
        return Check(name, "failed", Redactor().text(str(error)))


def _nearest_existing(folder: Path) -> Path:
    """Return the folder if it exists, or else its closest parent that does."""
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110 (never raises)


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free
