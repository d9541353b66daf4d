"""Checks of what a job needs, each with its fix."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lorapod.client.container import require_image
from lorapod.client.job_records import Where
from lorapod.client.job_store import JobStore
from lorapod.client.offers.endpoint import endpoint_store, find_endpoint
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess, access_to, offered_store
from lorapod.config.checks import is_stock
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Request
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor, hf_token
from lorapod.core.settings import absolute
from lorapod.core.units import size
from lorapod.hardware import nvml
from lorapod.hub import lookups
from lorapod.models import MODELS, Model
from lorapod.stores.url import parse_store_url
from lorapod.weights.cache_dirs import download_roots
from lorapod.weights.resolve import parts_of

_OUTPUT_BYTES = {"local": 5e9, "endpoint": 1e9, "pod": 1e9}  # LoRAs, and here the checkpoints too


@dataclass(frozen=True)
class Check:
    name: str
    state: Literal["ok", "warning", "failed"]
    text: str  # what was found, and unless it is ok, the fix


class _OptionalError(JobError):
    """About something that this job can do without."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_request", message)


@dataclass(frozen=True)
class Doctor:
    """Nothing is made or spent."""

    services: Services
    request: Request
    where: Where | None = None  # None asks what this computer could do
    endpoint: str | None = None
    image: str | None = None  # or the id of a template
    volume: str | None = None
    out: Path | str = "output"

    def checks(self) -> list[Check]:
        is_remote = self.where in ("endpoint", "pod")
        wanted: dict[str, Callable[[], str] | None] = {
            "GPU": None if is_remote else self._gpu,
            "RunPod key": None if self.where == "local" else self._runpod,
            "Image": (lambda: require_image(self.image)) if self.where == "pod" else None,
            "Hugging Face token": self._token,
            "Model access": self._weights,
            "Store": self._store,
            "Disk": self._disk,
        }
        with ThreadPoolExecutor() as pool:
            checks = list(pool.map(_run, *zip(*((name, work) for name, work in wanted.items() if work), strict=True)))
        first = {check.text: check for check in reversed(checks)}  # a missing key fails all that need it
        return [check for check in checks if first[check.text] is check]

    @property
    def _model(self) -> Model | None:
        return self.request.known_model() if self.request.named_model else None

    def _gpu(self) -> str:
        if card := nvml.read_gpu():
            nvml.require_bf16(card.name, card.capability)
            nvml.require_driver(card)
            if not card.reports_memory:
                return f"{card.name}. NVML does not report its memory, so each job asks CUDA."
            return f"{card.name}, with {card.free_bytes / nvml.GIB:.0f} of {card.total_bytes / nvml.GIB:.0f} GiB free."
        text = f"There is none here, and only a toy model trains on a CPU. To rent one, {Advice.RENT_A_GPU}."
        is_needed = self.where == "local" and not self.request.params.model_path
        raise JobError("gpu", text) if is_needed else _OptionalError(text)

    def _runpod(self) -> str:
        if self.where is None and not os.environ.get("RUNPOD_API_KEY"):
            raise _OptionalError(
                f"RUNPOD_API_KEY is not set: to rent a GPU, make a key in RunPod's settings, and {Advice.SAVE_THE_KEY}."
            )
        if self.endpoint:
            find_endpoint(self.services, self.endpoint)
            return f"It reaches endpoint {self.endpoint}."
        self.services.rest.pods()
        return "RunPod accepts it."

    def _token(self) -> str:
        if not hf_token():
            model = self._model
            if model and self.where == "local" and not (model.gated and self._missing_bytes(model)):
                return "None is needed for this model."
            raise _OptionalError(
                f"HF_TOKEN is not set: FLUX and a store on the Hub need one, from {lookups.TOKENS_PAGE}."
            )
        if (user := lookups.account()) is None:
            raise JobError("weights", f"The Hub does not accept HF_TOKEN: make a new one at {lookups.TOKENS_PAGE}.")
        return f"It is {user.name}'s, and may {'read and write' if user.may_write else 'only read'}."

    def _weights(self) -> str:
        model = self._model
        if model and not self._missing_bytes(model):
            return "The weights are on this computer." if self.where in (None, "local") else "It uses other weights."
        gated = [each for each in ([model] if model else MODELS.values()) if each.gated]
        if not (closed := [each for each in gated if not lookups.may_download(each.repo)]):
            return f"{' and '.join(each.repo for each in gated)} can be downloaded." if gated else "It is not gated."
        pages = " and ".join(f"{lookups.hub_url()}/{each.repo}" for each in closed)
        text = f"FLUX is gated: accept its terms at {pages}, and set HF_TOKEN to a token of that account."
        may_be_cached = self.where == "endpoint" or self.volume
        raise JobError("weights", text) if model and not may_be_cached else _OptionalError(text)

    def _store(self) -> str:
        asked = self.request.params.store or self.services.settings.store
        if self.endpoint:
            access, is_new = endpoint_store(self.services, find_endpoint(self.services, self.endpoint), asked)
        elif self.where == "pod":
            access, is_new = access_to(self.services, asked or offered_store(), self.volume), not asked
        elif asked:
            access, is_new = StoreAccess(url=str(parse_store_url(asked, "The store"))), False
        elif self.where == "local":
            return "None is needed here: the output folder holds everything."
        else:
            raise _OptionalError("LORAPOD_STORE is not set: a rented GPU needs one, or an HF_TOKEN that may write.")
        with contextlib.closing(JobStore(access, f"doctor-{uuid.uuid4().hex[:8]}", 3)) as store:
            store.keys("")
            if store.place.kind == "hf" and not lookups.can_see(store.place.root):
                if not ((user := lookups.account()) and user.may_write):
                    raise JobError(
                        "store", f"{access.url} cannot be seen or made: set HF_TOKEN to a token that may write."
                    )
                is_new = True
        return f"{access.url} {'will be made, as a private repo' if is_new else 'can be read from here'}."

    def _disk(self) -> str:
        needs = {absolute(self.out): _OUTPUT_BYTES[self.where or "pod"]}
        if self.where == "local" and self._model and (missing := self._missing_bytes(self._model)):
            needs[max(download_roots(self.services.settings), key=_free)] = missing
        for folder, needed in needs.items():
            if not os.access(_nearest(folder), os.W_OK) or not _nearest(folder).is_dir():
                raise JobError("invalid_request", f"{folder} cannot be written: pass another --out, or set HF_HOME.")
            if _free(folder) < needed:
                text = f"{folder} has {size(_free(folder))} free, and needs about {size(needed)}"
                raise JobError("disk_full", f"{text}: free some, or use another disk.")
        return " ".join(f"{folder} has {size(_free(folder))} free." for folder in needs)

    def _missing_bytes(self, model: Model) -> float:
        """Of the stock weights."""
        base = parse_process(merge_params(load_preset(model), self.request.params)).model
        if not is_stock(model, base):
            return 0
        parts = parts_of(self.services.settings, model, base)
        is_remote = self.where in ("endpoint", "pod")
        return 1e9 * sum(model.components.get(part.name, 0) for part in parts if is_remote or not part.find())


def _run(name: str, work: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", work())
    except JobError as error:
        return Check(name, "warning" if isinstance(error, _OptionalError) else "failed", Redactor().text(str(error)))


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110 (never raises)


def _free(folder: Path) -> int:
    return shutil.disk_usage(_nearest(folder)).free
