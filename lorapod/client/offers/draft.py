"""A request on its way to an offer: checked, and its dataset read, by the worker's own code."""

import asyncio
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.client.offer import Offer
from lorapod.client.store_access import StoreAccess
from lorapod.client.sync import wait
from lorapod.client.upload.request import Shipment, is_remote_source, is_workers_path, ship
from lorapod.config.request import parse_request
from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.files import make_writable_folder
from lorapod.core.notices import NoticeKind, without_kind
from lorapod.core.redact import Redactor
from lorapod.core.settings import BUNDLED, LOCAL_JOB_ID, Settings, absolute
from lorapod.core.urls import is_link
from lorapod.hardware.machine import Machine
from lorapod.preflight.dataset import fetch_and_scan, sources_of
from lorapod.preflight.quote import USUAL_DATASET, quote_job
from lorapod.preflight.validate import PreparedJob, check_request, job_name, with_datasets


class Draft:
    def __init__(
        self, settings: Settings, request: dict[str, Any], out: Path | str | None, forced: Mapping[str, str] | None
    ) -> None:
        """`forced` has a remote worker's LORAPOD_PARAM_* settings, and is None for a job that runs here."""
        self.is_local, self.warnings = forced is None, list[str]()
        if forced is not None:
            if "dataset_path" in forced:
                raise JobError(
                    "invalid_request", "The worker trains every job on its LORAPOD_PARAM_DATASET_PATH: unset it."
                )
            own = {key: value for key, value in forced.items() if not key.endswith(("_path", "store"))}
            settings = replace(
                settings, forced_params=own, ai_toolkit_dir=BUNDLED / "ai-toolkit", max_seconds=None, store=None
            )
            self.warnings += [f"The worker sets {key} to {value} for every job." for key, value in forced.items()]
        parsed = parse_request(request, settings.forced_params)
        if parsed.action != "train":
            raise JobError("invalid_request", f"action is {parsed.action}, but this trains: remove it.")
        model, params = parsed.known_model(), parsed.params
        config = dict(params.config or {})
        configs_folder = config.pop("training_folder", None)
        folder = params.output_path or configs_folder
        if not isinstance(folder, str | None):
            raise JobError("invalid_request", "params.config.training_folder must be the path of a folder.")
        is_workers = not self.is_local and is_workers_path(folder or "")
        self.out = absolute(out or (None if is_workers else folder) or "output")
        name = job_name(model, params, LOCAL_JOB_ID)
        output_path = str(self.out) if self.is_local else folder if is_workers else None
        params = params.model_copy(update={"name": name, "output_path": output_path, "config": config, "model": None})
        self.settings = settings
        self.job = check_request(settings, model, params, name, Redactor())
        self.read: PreparedJob | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="lorapod-")

    def read_dataset(self) -> None:
        """Unless all of it lies where only the worker is to fetch it."""
        job, sources = self.job, [source for source, _ in sources_of(self.job.block)]
        if job.params.dataset_files is None:
            if sources[0] == str(self.settings.workspace / "dataset") and not Path(sources[0]).exists():
                raise JobError("dataset", "There is no dataset: pass --dataset with a folder, an archive or a link.")
            if all(map(is_remote_source, sources)) and not (self.is_local and any(map(is_workers_path, sources))):
                self.warnings.append(f"The worker will fetch and check the dataset; the quote is for {USUAL_DATASET}.")
                return
            if missing := [source for source in sources if not (is_remote_source(source) or os.path.lexists(source))]:
                raise JobError("dataset", f"{missing[0]} does not exist: give a folder, an archive or a link.")
        if not self.is_local and (
            far := [source for source in sources if is_remote_source(source) and not is_link(source)]
        ):
            raise JobError(
                "dataset",
                f"{far[0]} is a path that only a worker can read, and the rest of the data is on this computer: put "
                "all of it in one place, or give a link.",
            )
        block, datasets = wait(fetch_and_scan(job, Path(self._scratch.name, "dataset"), self.settings, asyncio.Event()))
        self.read = with_datasets(self.settings, job, block, datasets)

    def quote(self, machine: Machine, price: tuple[float | None, str | None]) -> dict[str, Any]:
        """The `plan` action's result. Raises if the job does not fit."""
        job = self.read or self.job
        return wait(quote_job(self.settings, job, machine, price, [], runs_elsewhere=not self.is_local))

    def offer(self, quoted: dict[str, Any], store: StoreAccess, *, may_inline: bool = False, **facts: Any) -> Offer:
        job, files, size = self.job, {}, 0
        params = job.params.model_dump(exclude_none=True)
        try:
            make_writable_folder(self.out)
        except OSError as error:
            raise JobError(
                "invalid_request", f"{self.out} cannot be written ({error.strerror}): pass another --out."
            ) from None
        if not self.is_local:
            shipment = self._ship(may_inline=may_inline)
            if not is_workers_path(shipment.params["config"].get("log_dir") or "/workspace"):
                del shipment.params["config"]["log_dir"]
                self.warnings.append(
                    "log_dir is a folder of this computer, and is ignored: metrics.jsonl has the curves."
                )
            params, files, size = shipment.params | {"store": store.url}, shipment.files, shipment.size
        warnings = quoted["warnings"]
        if facts["where"] == "endpoint":  # the client sends such a job again by itself
            warnings = without_kind(warnings, NoticeKind.ABOVE_MAX_SECONDS)
        return Offer(
            name=job.name,
            model=job.model.key,
            store=store,
            out=self.out,
            steps=job.process.train.steps,
            max_cost_usd=job.params.max_cost_usd,
            quote=quoted["quote"],
            plan=quoted["plan"],
            dataset=self.read.report if self.read else None,
            warnings=[*warnings, *self.warnings],
            upload_bytes=size,
            sent={"model": job.model.key, "params": params},
            files=files,
            scratch=self._scratch,
            **facts,
        )

    def _ship(self, *, may_inline: bool) -> Shipment:
        try:
            return ship(self.job, self.read, Path(self._scratch.name, "packs"), may_inline=may_inline)
        except OSError as error:
            if is_disk_full(error):
                folder = tempfile.gettempdir()
                raise JobError("disk_full", f"{folder} has no room to pack the dataset: set TMPDIR.") from None
            raise JobError("dataset", f"The job's files cannot be packed ({error}): check them.") from None
