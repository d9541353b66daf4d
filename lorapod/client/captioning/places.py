"""Running a `caption` request on this computer or on an endpoint. It is short, so it is not recorded as a job."""

import contextlib
import json
import math
import secrets
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lorapod.client import endpoint_code
from lorapod.client.captioning.draft import CaptionDraft
from lorapod.client.drivers.endpoint import MAX_RUN_SECONDS, TIMEOUT_MARGIN_SECONDS, policy_for
from lorapod.client.offers.endpoint import choose_endpoint_store, find_endpoint
from lorapod.client.offers.local import install_warnings
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.client.stored_pictures import remove_uploads
from lorapod.client.upload.archive import as_inline_files
from lorapod.client.upload.request import INLINE_BYTES
from lorapod.core.advice import Advice, param_name
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.settings import read_forced_params
from lorapod.core.units import format_duration, format_usd
from lorapod.formats.generated_folder import SHARED_NAME
from lorapod.formats.records import INPUT_PREFIX
from lorapod.hardware.device import can_train_here
from lorapod.hardware.gpu_table import HIGHEST_LIST_USD_PER_HOUR
from lorapod.planning.start import INSTALL_SECONDS, SETUP_SECONDS
from lorapod.preflight.captions import caption_device
from lorapod.process.detached import DetachedJob
from lorapod.runpod_api.catalog import gpus_of, price_per_hour
from lorapod.runpod_api.http import UnreachableError

OnPhase = Callable[[str], None]

# These times are assumed.
_START_SECONDS = SETUP_SECONDS + INSTALL_SECONDS + 60  # the last part downloads and loads the caption model
_ITEM_SECONDS = 1.0
_QUOTE_MULTIPLE = 5  # the default time limit, which is there to end a request that has gone wrong
_MIN_RUN_SECONDS = 60
_MAX_QUEUE_SECONDS = 3600
_LOCAL_POLL_SECONDS = 0.2
_SOURCE_PARAMS = {"dataset_path", "dataset_files", "datasets", "config"}


class LocalPlace:
    """This computer. The request takes its turn with the jobs that run here."""

    quote = None
    max_cost_usd = None
    hardware = "this computer"

    def __init__(self, services: Services, draft: CaptionDraft, scratch: Path) -> None:
        if not can_train_here():
            raise JobError("gpu", f"On Windows, lorapod can caption only inside WSL. {Advice.CAPTION_ELSEWHERE}")
        try:
            self._device = caption_device(services.settings, draft.job)
        except JobError as error:
            raise error.followed_by(str(Advice.CAPTION_ELSEWHERE)) from None
        _refuse_forced_sources(services.settings.forced_params)
        self._services = services
        self._draft = draft
        self._process = DetachedJob(scratch / "job", services.home / "caption.log")
        draft.warnings += install_warnings()

    def run(self, on_phase: OnPhase) -> Result:
        params, archives = self._draft.pack()
        params["config"]["device"] = self._device
        for config, archive in zip(params["config"]["datasets"], archives, strict=True):
            config["folder_path"] = str(archive)
        process = self._process
        process.folder.mkdir()
        self._services.home.mkdir(parents=True, exist_ok=True)
        job = {"id": secrets.token_hex(6), "input": {"action": "caption", "params": params}}
        try:
            process.start(job, queue_lock=self._services.home / "turn.lock")
            while process.is_alive():
                on_phase((process.progress() or {}).get("phase", "queued"))
                self._services.clock.sleep(_LOCAL_POLL_SECONDS)
        finally:
            process.signal(signal.SIGTERM)  # the captions that are done stay in the cache
        result = process.result()
        if result is None:
            raise JobError("trainer", f"The captioner ended without a result. Its log is in {process.log_file}.")
        return result


class EndpointPlace:
    """An endpoint. RunPod's timeout keeps the request under its cap, even if this computer goes away."""

    def __init__(self, services: Services, draft: CaptionDraft, id_or_name: str) -> None:
        self._services = services
        self._draft = draft
        self._endpoint = endpoint = find_endpoint(services, id_or_name)
        self._id = endpoint.id if endpoint else id_or_name
        self.hardware = f"endpoint {self._id}"
        params = draft.job.params
        prices = []
        if endpoint:
            _refuse_forced_sources({key for key, value in read_forced_params(endpoint.env).items() if value})
            gpus = gpus_of(services.rest.gpu_types(), endpoint)
            prices = [endpoint.gpu.count * (price_per_hour(gpu, "serverless") or 0) for gpu in gpus]
            if endpoint_code.uses_stock_image(endpoint):
                draft.warnings += endpoint_code.version_warnings(endpoint)
        self._price = price = max(prices, default=0) or params.usd_per_hour or HIGHEST_LIST_USD_PER_HOUR

        seconds = _START_SECONDS + _ITEM_SECONDS * draft.count
        self.quote = {"seconds": seconds, "usd": seconds * price / 3600, "basis": "arithmetic"}
        wanted_seconds = min(params.max_seconds or _QUOTE_MULTIPLE * seconds, MAX_RUN_SECONDS)
        self.max_cost_usd = params.max_cost_usd or self._cost_of(wanted_seconds)
        affordable_seconds = math.floor(3600 * self.max_cost_usd / price) - TIMEOUT_MARGIN_SECONDS
        if params.max_cost_usd and affordable_seconds < _MIN_RUN_SECONDS:
            raise JobError(
                "invalid_request",
                f"A cap of {format_usd(self.max_cost_usd)} is too low for a worker that costs up to "
                f"{format_usd(price)} an hour. Set {param_name('max_cost_usd')} to "
                f"{self._cost_of(_MIN_RUN_SECONDS):.2f} or more.",
            )
        self._max_seconds = min(wanted_seconds, affordable_seconds)

    def run(self, on_phase: OnPhase) -> Result:
        params, archives = self._draft.pack()
        params |= {"max_seconds": self._max_seconds, "max_cost_usd": self.max_cost_usd, "usd_per_hour": self._price}
        body = {"input": {"action": "caption", "params": params}, "policy": policy_for(self._max_seconds)}
        queue = self._services.queue(self._id)
        with self._sending(archives, body):
            if self._endpoint and endpoint_code.uses_stock_image(self._endpoint):
                self._draft.warnings += endpoint_code.update_code(self._services, self._id)
            try:
                job_id = queue.run(body)
            except UnreachableError as error:
                if not error.may_have_acted:
                    raise
                raise error.followed_by(
                    "RunPod may have queued the request, whose cap still holds. Cancel it under the endpoint's "
                    "requests in RunPod's console, and try again."
                ) from None
            try:
                return self._wait_for(job_id, on_phase)
            except BaseException:
                with contextlib.suppress(JobError):
                    queue.cancel(job_id)
                raise

    def _cost_of(self, run_seconds: float) -> float:
        return math.ceil(100 * self._price * (run_seconds + TIMEOUT_MARGIN_SECONDS) / 3600) / 100

    @contextlib.contextmanager
    def _sending(self, archives: list[Path], body: dict[str, Any]) -> Iterator[None]:
        """Put the pictures into the request if they fit. Otherwise keep them in the store while the block runs."""
        params = body["input"]["params"]
        if len(archives) == 1 and archives[0].stat().st_size < INLINE_BYTES:
            files = as_inline_files(archives[0])
            if len(json.dumps(files)) + len(json.dumps(body)) < INLINE_BYTES:
                params["dataset_files"] = files
                yield
                return
        access, _ = choose_endpoint_store(self._services, self._endpoint, self._draft.job.params.store)
        uploads = {f"{INPUT_PREFIX}{secrets.token_hex(8)}-pictures.zip": archive for archive in archives}
        params["store"] = access.url
        for config, key in zip(params["config"]["datasets"], uploads, strict=True):
            config["folder_path"] = f"store://{key}"
        if access.sends_keys:
            body["s3Config"] = access.s3_config()
        try:
            self._upload(access, uploads)
            yield
        finally:
            if not remove_uploads(self._services, access, list(uploads)):
                self._warn_of_uploads(access, list(uploads))

    def _warn_of_uploads(self, access: StoreAccess, keys: list[str]) -> None:
        warning = f"The pictures' copies could not be deleted. Delete {', '.join(keys)} in {access.url}/{SHARED_NAME}."
        if sys.exception():  # There will be no result to carry the warning.
            warnings.warn(warning, stacklevel=1)
        else:
            self._draft.warnings.append(warning)

    def _upload(self, access: StoreAccess, uploads: dict[str, Path]) -> None:
        with contextlib.closing(self._services.open_store(access, SHARED_NAME)) as store:
            self._draft.warnings += store.check_access()
            store.require_private(allow_public=self._draft.job.params.allow_public_store)
            store.put(uploads)

    def _wait_for(self, job_id: str, on_phase: OnPhase) -> Result:
        clock = self._services.clock
        sent = clock.now()
        while clock.now() - sent < _MAX_QUEUE_SECONDS + self._max_seconds + TIMEOUT_MARGIN_SECONDS:
            with contextlib.suppress(UnreachableError):  # the worker goes on meanwhile
                reply = self._services.queue(self._id).status(job_id) or {}
                state = reply.get("status")
                output = reply["output"] if isinstance(reply.get("output"), dict) else {}
                if state == "COMPLETED" and "captions" in output:
                    return output
                if state == "FAILED" and "code" in output:
                    return output | {"status": "error", "error": str(reply.get("error"))}
                if state not in ("IN_QUEUE", "IN_PROGRESS", "RUNNING"):
                    cause = f"{state or 'nothing'} ({str(reply.get('error') or 'no reason given')[:300]})"
                    raise JobError("runpod", f"No captions came back, and RunPod reports {cause}. Try again.")
                if state == "IN_QUEUE" and clock.now() - sent > _MAX_QUEUE_SECONDS:
                    break
                on_phase("queued" if state == "IN_QUEUE" else output.get("phase", "dataset"))
            clock.sleep(self._services.poll_seconds)
        raise JobError(
            "runpod",
            f"Endpoint {self._id} has not answered in {format_duration(clock.now() - sent)}, so the request was "
            "cancelled. Check its workers in RunPod's console, and try again.",
        )


def _refuse_forced_sources(forced_params: Iterable[str]) -> None:
    forced = sorted(_SOURCE_PARAMS.intersection(forced_params))
    if forced:
        raise JobError(
            "invalid_request",
            f"LORAPOD_PARAM_{forced[0].upper()} is set on the worker, so your pictures would be ignored. Remove that "
            "variable from the worker's environment.",
        )
