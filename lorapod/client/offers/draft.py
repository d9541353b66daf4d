"""The steps that every offer takes: check the request, read the dataset, quote the job and pack its files."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from lorapod.client.job_needs import requested_services
from lorapod.client.job_records import Where
from lorapod.client.offer import Offer
from lorapod.client.store_access import StoreAccess
from lorapod.client.sync import wait
from lorapod.client.upload.request import RemoteRequest, build_remote_request, is_remote_source, is_worker_path
from lorapod.config.presets import RawSection
from lorapod.config.request import parse_request
from lorapod.core import consent
from lorapod.core.advice import Advice, param_name
from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.file_names import disk_name
from lorapod.core.files import make_writable_folder
from lorapod.core.notices import NoticeKind, without_kind
from lorapod.core.redact import Redactor
from lorapod.core.settings import BUNDLED, LOCAL_JOB_ID, PARAM_PREFIX, Settings, absolute_path
from lorapod.core.urls import is_link
from lorapod.formats.model_file import ModelFile
from lorapod.hardware.machine import Machine
from lorapod.models import Model
from lorapod.planning.start import INSTALL_SECONDS
from lorapod.preflight.dataset import fetch_and_scan, sources_of
from lorapod.preflight.plan import local_weights, remote_files
from lorapod.preflight.quote import GPU_BOUND_PARTS, USUAL_DATASET, quote_job
from lorapod.preflight.starting_lora import unchecked_warning, with_starting_lora
from lorapod.preflight.validate import PreparedJob, check_request, job_name, with_datasets

# Reading a dataset uses every core, and an archive's child process. More at once would only take more memory.
_READING_PLACES = threading.BoundedSemaphore(4)


class Quotable(Protocol):
    """A checked request to train or to generate, for which GPUs can be chosen. `TrainingDraft` explains the members."""

    warnings: list[str]
    installs_on_worker: bool
    model_files: dict[str, ModelFile]

    @property
    def model(self) -> Model: ...

    @property
    def max_cost_usd(self) -> float | None: ...

    def quote(self, machine: Machine, price: tuple[float | None, str | None]) -> dict[str, Any]:
        """Return the `plan`, the `quote` and the `warnings` for a machine. Raise if the request does not fit it."""

    def gpu_seconds(self, plan_result: dict[str, Any]) -> float:
        """Return the part of a quote's time that a faster GPU shortens."""

    def uses_host_ram(self, plan_result: dict[str, Any]) -> bool:
        """Tell whether a plan keeps weights in RAM."""

    def advice_to_fit(self) -> str:
        """Say how to make the request need less memory."""

    def offer(
        self,
        plan_result: dict[str, Any],
        store: StoreAccess,
        *,
        where: Where,
        hardware: str,
        endpoint: str | None = None,
        is_new_store: bool = False,
        runpod: dict[str, Any] | None = None,
        may_inline: bool = False,
    ) -> Offer: ...


class TrainingDraft:
    """A request on its way to an offer. It is checked by the same code that the worker runs.

    Construction checks the request. Then call `check_model_files`, `read_dataset`, `quote` and `offer`, in that order.

    Args:
        forced_params: The params that a remote worker's LORAPOD_PARAM_* variables force, which may be none. It is
            None for a job that runs on this computer.

    Attributes:
        job: The checked request.
        dataset: The job with its scanned dataset, if `read_dataset` has read one.
        model_files: The base model's remote files that `check_model_files` has read, by component.
        has_chosen_name: Whether the request names the job, which may then be in the store already.
        installs_on_worker: Whether a remote worker starts from the stock image. Set it before `quote`.
        out: The output folder on this computer.
        warnings: Warnings for the offer, to which callers may add.
    """

    def __init__(
        self,
        settings: Settings,
        request: dict[str, Any],
        out: Path | str | None,
        forced_params: Mapping[str, str] | None,
    ) -> None:
        self.is_local = forced_params is None
        self.installs_on_worker = False
        self.warnings: list[str] = []
        if forced_params is not None:
            settings = _remote_worker_settings(settings, forced_params)
            self.warnings += [
                f"The worker sets {key} to {value} for every job." for key, value in forced_params.items()
            ]
        self.settings = settings

        parsed = parse_request(request, settings.forced_params)
        if parsed.action != "train":
            raise JobError(
                "invalid_request",
                f"The request's action is {parsed.action}, but only train and generate can be started as a job. "
                "Remove action from the request.",
            )
        model = parsed.known_model()
        config = dict(parsed.params.config or {})
        training_folder = config.pop("training_folder", None)
        self.out, output_path = self._output_folders(out, parsed.params.output_path or training_folder)
        self.has_chosen_name = bool(parsed.params.name)
        name = job_name(model, parsed.params, LOCAL_JOB_ID)
        if disk_name(name) != name:
            raise JobError("invalid_request", f"Windows allows no folder named {name}. Give the job another name.")
        changes = {"name": name, "output_path": output_path, "config": config, "model": None}
        self.job = check_request(settings, model, parsed.params.model_copy(update=changes), name, Redactor())
        self.dataset: PreparedJob | None = None
        self.model_files: dict[str, ModelFile] = {}
        self._local_block: RawSection = {}  # the job's block, with the folders that its sources were fetched to
        self._packed: RemoteRequest | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="lorapod-")

    def check_model_files(self, worker_env: Mapping[str, str]) -> None:
        """Read the headers of the base model's links and Hub files, and raise if one does not fit the model."""
        if self.is_local and "transformer" in local_weights(self.settings, self.job):
            return  # It was downloaded for an earlier job, and its link may have expired since.
        settings = self.settings
        if worker_env.get("LORAPOD_ALLOW_PRIVATE_URLS") == "1":
            settings = replace(settings, allow_private_urls=True)
        self.model_files, warnings = remote_files(settings, self.job)
        self.warnings += warnings

    def read_dataset(self) -> None:
        """Fetch and scan the dataset, unless all of it is remote and left for the worker to fetch.

        The starting LoRA is checked first.
        """
        self._read_starting_lora()
        sources = [source for source, _ in sources_of(self.job.block)]
        if self.job.params.dataset_files is None:
            default_source = self.settings.workspace / "dataset"
            if sources[0] == str(default_source) and not default_source.exists():
                raise JobError("dataset", "There is no dataset. Give a folder, an archive, a video or a link.")
            if self._is_left_for_worker(sources):
                self.warnings.append(
                    f"The dataset is not checked until the worker reads it. The quote assumes {USUAL_DATASET}."
                )
                return
            _require_existing(sources)
        if not self.is_local:
            _require_readable_here(sources)

        folder = Path(self._scratch.name, "dataset")
        with _READING_PLACES:
            block, datasets = wait(fetch_and_scan(self.job, folder, self.settings, asyncio.Event()))
        self._local_block = block
        self.dataset = with_datasets(self.settings, self.job, block, datasets)

    def set_trigger_word(self, trigger_word: str) -> None:
        """Give the job a trigger word after `read_dataset`, without reading the dataset again."""
        assert self.dataset is not None
        parse_request({"params": {"trigger_word": trigger_word}}, {})
        params = self.job.params.model_copy(update={"trigger_word": trigger_word})
        self.job = check_request(self.settings, self.job.model, params, self.job.name, Redactor())
        block = self._local_block | {"trigger_word": trigger_word}
        self.dataset = with_datasets(self.settings, self.job, block, self.dataset.datasets)

    def quote(self, machine: Machine, price: tuple[float | None, str | None]) -> dict[str, Any]:
        """Return the `plan` action's result for a machine. Raise if the job does not fit it.

        `price` holds the machine's dollars per hour and the source of that figure.
        """
        job = self.dataset or self.job
        install_seconds = INSTALL_SECONDS if self.installs_on_worker else None
        quoting = quote_job(
            self.settings,
            job,
            machine,
            price,
            [],
            runs_elsewhere=not self.is_local,
            install_seconds=install_seconds,
            files=self.model_files,
        )
        return wait(quoting)

    @property
    def model(self) -> Model:
        return self.job.model

    @property
    def max_cost_usd(self) -> float | None:
        return self.job.params.max_cost_usd

    def gpu_seconds(self, plan_result: dict[str, Any]) -> float:
        return sum(plan_result["quote"]["parts"][part] for part in GPU_BOUND_PARTS)

    def uses_host_ram(self, plan_result: dict[str, Any]) -> bool:
        plan = plan_result["plan"]
        return bool(plan["offloaded_blocks"] or plan["idle_expert"] == "host" or plan["qtype_te"])

    def advice_to_fit(self) -> str:
        return f"Lower {param_name('resolution')} or {param_name('num_frames')}"

    def warn_about_services(self, worker_env: Mapping[str, str]) -> None:
        """Say why a job that would take this computer's key does not report to W&B or Discord."""
        for service, requested in requested_services(self.job.params, self.job.process).items():
            if service.key_variable in worker_env:
                continue
            if service.key() and requested is None and not service.is_asked_for(None):
                self.warnings.append(
                    f"{service.key_variable} is set, but nothing is sent to {service.label}, because the job does not "
                    f"ask for it. To use it, set {service.param} to true (--{service.name}), or add {service.name} to "
                    f"{consent.VARIABLE}."
                )
            elif requested and not service.key() and service is consent.DISCORD:  # The trainer warns about W&B.
                self.warnings.append(f"Nothing is sent to {service.label}, because {service.key_variable} is not set.")

    def offer(
        self,
        plan_result: dict[str, Any],
        store: StoreAccess,
        *,
        where: Where,
        hardware: str,
        endpoint: str | None = None,
        is_new_store: bool = False,
        runpod: dict[str, Any] | None = None,
        may_inline: bool = False,
    ) -> Offer:
        """Build the offer from the result of `quote`. A remote job's files are packed for its first offer.

        With `may_inline`, a small dataset travels in the request itself. The other arguments are fields of `Offer`.
        """
        require_writable(self.out)
        job = self.job
        params = job.params.model_dump(exclude_none=True)
        files: dict[str, Path] = {}
        upload_bytes = 0
        if not self.is_local:
            remote_request = self._packed or self._remote_request(may_inline=may_inline)
            self._packed = remote_request
            params = remote_request.params | {"store": store.url}
            files = remote_request.files
            upload_bytes = remote_request.upload_bytes

        plan_warnings = plan_result["warnings"]
        if where == "endpoint":  # A job that outlasts max_seconds is no problem there: the client submits it again.
            plan_warnings = without_kind(plan_warnings, NoticeKind.ABOVE_MAX_SECONDS)
        return Offer(
            name=job.name,
            model=job.model.key,
            where=where,
            endpoint=endpoint,
            hardware=hardware,
            store=store,
            is_new_store=is_new_store,
            out=self.out,
            steps=job.process.train.steps,
            max_cost_usd=job.params.max_cost_usd,
            quote=plan_result["quote"],
            plan=plan_result["plan"],
            dataset=self.dataset.report if self.dataset else None,
            warnings=[*plan_warnings, *self.warnings],
            upload_bytes=upload_bytes,
            sent={"model": job.model.key, "params": params},
            runpod=runpod or {},
            files=files,
            scratch=self._scratch,
        )

    def _read_starting_lora(self) -> None:
        for source in self.job.process.network.pretrained_lora_path:
            if source and not self.is_local and is_remote_source(source) and not is_link(source):
                self.warnings.append(unchecked_warning(self.job, f"Only a worker can read {source}"))
                return
        folder = Path(self._scratch.name, "starting")
        # No stored job has started from a file that `from_lora` refuses.
        may_resume = self.has_chosen_name and not self.job.params.from_lora
        reading = with_starting_lora(
            self.settings, self.job, folder, asyncio.Event(), runs_elsewhere=not self.is_local, may_resume=may_resume
        )
        self.job, warnings = wait(reading)
        self.warnings += warnings

    def _output_folders(self, out: Path | str | None, requested: object) -> tuple[Path, str | None]:
        """Return the output folder on this computer, and the `output_path` that the worker is sent."""
        if not isinstance(requested, str | None):
            raise JobError("invalid_request", "params.config.training_folder must be the path of a folder.")
        if not self.is_local and is_worker_path(requested or ""):
            return absolute_path(out or "output"), requested
        local_folder = absolute_path(out or requested or "output")
        if self.is_local:
            return local_folder, str(local_folder)
        return local_folder, None

    def _is_left_for_worker(self, sources: list[str]) -> bool:
        if self.is_local and any(is_worker_path(source) for source in sources):
            return False  # This computer is the worker, so a missing path can be reported now.
        return all(is_remote_source(source) for source in sources)

    def _remote_request(self, *, may_inline: bool) -> RemoteRequest:
        folder = Path(self._scratch.name, "packs")
        try:
            with _READING_PLACES:
                remote_request = build_remote_request(self.job, self.dataset, folder, may_inline=may_inline)
        except OSError as error:
            if is_disk_full(error):
                message = (
                    f"{tempfile.gettempdir()} has too little space to pack the dataset. Set TMPDIR to a folder on "
                    "another disk."
                )
                raise JobError("disk_full", message) from None
            raise JobError(
                "dataset", f"The job's files cannot be packed for upload ({error}). Check that they can be read."
            ) from None

        if remote_request.files and "config" in self.settings.forced_params:  # The config has the files' addresses.
            raise JobError(
                "invalid_request",
                "LORAPOD_PARAM_CONFIG is set on the worker, so your uploaded files would be ignored. Remove that "
                "variable from the worker's environment, or give the files as links.",
            )
        config = remote_request.params["config"]
        if config.get("log_dir") and not is_worker_path(config["log_dir"]):
            del config["log_dir"]
            self.warnings.append(
                "log_dir is ignored, because the worker cannot write to this computer. The training curves are in "
                "metrics.jsonl."
            )
        return remote_request


def require_writable(out: Path) -> None:
    """Create the output folder, or raise."""
    try:
        make_writable_folder(out)
    except OSError as error:
        raise JobError(
            "invalid_request", f"{out} cannot be written ({error.strerror}). {Advice.CHOOSE_ANOTHER_FOLDER}."
        ) from None


def describe_gpus(name: str, count: int) -> str:
    """Return a text such as "H100" or "2 x H100"."""
    return f"{count} x {name}" if count > 1 else name


def request_settings(worker_env: Mapping[str, str]) -> dict[str, str]:
    """Return those of a worker's variables that change what a request trains."""
    return {
        name: value for name, value in worker_env.items() if value and (name.startswith(PARAM_PREFIX) or name == "SEED")
    }


def _remote_worker_settings(settings: Settings, forced_params: Mapping[str, str]) -> Settings:
    """Return the settings under which a remote worker would check the request, as far as they are known here."""
    for param in forced_params.keys() & {"dataset_path", "datasets"}:
        raise JobError(
            "invalid_request",
            f"{PARAM_PREFIX}{param.upper()} is set on the worker, so your dataset would be ignored. Remove that "
            "variable from the worker's environment.",
        )
    # The worker's paths and store mean nothing on this computer.
    applicable = {
        key: value for key, value in forced_params.items() if not key.endswith(("_path", "store", "from_lora"))
    }
    return replace(
        settings, forced_params=applicable, ai_toolkit_dir=BUNDLED / "ai-toolkit", max_seconds=None, store=None
    )


def _require_existing(sources: list[str]) -> None:
    for source in sources:
        if not is_remote_source(source) and not os.path.lexists(source):
            raise JobError("dataset", f"{source} does not exist. Give the path of a folder or an archive, or a link.")


def _require_readable_here(sources: list[str]) -> None:
    for source in sources:
        if is_remote_source(source) and not is_link(source):
            raise JobError(
                "dataset",
                f"{source} is a path that only a worker can read, but the rest of the data is on this computer. Put "
                "all of the data in one place, or give a link.",
            )
