"""The offers for a `generate` request: on this computer, on an endpoint or on a pod."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.client.defaults import default_model
from lorapod.client.endpoint_code import uses_stock_image
from lorapod.client.generation.draft import GenerationDraft
from lorapod.client.generation.sources import Sources
from lorapod.client.offer import Offer
from lorapod.client.offers.endpoint import choose_endpoint_store, find_endpoint, offer_on_endpoint
from lorapod.client.offers.local import install_warnings, offer_here
from lorapod.client.offers.pod import choose_pod_store, offers_on_pods
from lorapod.client.offers.pod_gpus import QuotedGpu, cheapest_and_fastest, choose_gpus
from lorapod.client.picture_download import LOCAL_STORE
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.proposal import Proposal, gpu_problem
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.client.stock_image import own_image
from lorapod.client.store_access import StoreAccess
from lorapod.client.upload.request import is_remote_source, is_worker_path
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path, read_forced_params
from lorapod.hardware.device import require_training_system
from lorapod.preflight.generation.quote import generation_device
from lorapod.stores.url import parse_store_url

_Choice = tuple[StoreAccess, bool]  # a store, and whether it is the default Hub repo
_RUN_INIT = "To generate on a rented GPU, run `lorapod init`, and then this command again."


def propose_generation(
    services: Services,
    request: dict[str, Any],
    options: RunPodOptions,
    questions: Questions,
    *,
    endpoint: str | None,
    is_on_pod: bool,
    out: Path | str | None,
    may_choose_place: bool,
) -> Proposal:
    """Check and quote a request. With `may_choose_place`, a GPU is offered if this computer cannot run it."""
    places = _Places(services, request, options, questions, endpoint=endpoint, is_on_pod=is_on_pod, out=out)
    if is_on_pod:
        return Proposal(places.on_pods(offers_choice=False))
    if endpoint:
        return Proposal([places.on_endpoint(endpoint)])
    if may_choose_place:
        return places.best_place()
    return Proposal([places.here()])


class _Places:
    """The places in which one request could run. Its jobs and its model are found once for all of them."""

    def __init__(
        self,
        services: Services,
        request: dict[str, Any],
        options: RunPodOptions,
        questions: Questions,
        *,
        endpoint: str | None,
        is_on_pod: bool,
        out: Path | str | None,
    ) -> None:
        self._services = services
        self._options = options

        def other_store(requested_url: str | None) -> StoreAccess:
            url = requested_url or services.settings.store
            if url and not is_remote_source(url):
                return StoreAccess(url=str(parse_store_url(url, "The store")))
            if endpoint:
                return choose_endpoint_store(services, find_endpoint(services, endpoint), url)[0]
            if url or is_on_pod:
                return choose_pod_store(services, options, url)[0]
            return StoreAccess(url=str(absolute_path(out or "output")))

        def usual_model() -> str | None:
            forced_params = read_forced_params(options.env) if is_on_pod else services.settings.forced_params
            return (None if endpoint else forced_params.get("model")) or default_model(services, endpoint)

        self._sources = Sources(services, request, other_store)
        self._model = self._sources.choose_model(usual_model, questions)
        output_path = self._sources.params.output_path
        self._out = absolute_path(out or (None if is_worker_path(output_path or "") else output_path) or "output")

    def here(self) -> Offer:
        """Offer this computer. Its worker gets a store of its own, so nothing is written to the job's."""
        require_training_system()
        draft = self._local_draft()
        try:
            device, warnings = generation_device(draft.checked)
        except JobError as error:
            raise error.followed_by(f"To rent a GPU, {Advice.RENT_A_GPU}.") from None
        draft.warnings += warnings + install_warnings()
        url = self._services.settings.forced_params.get("store") or str(self._out / self._sources.name / LOCAL_STORE)
        store = StoreAccess(url=str(parse_store_url(url, "The store")))
        return offer_here(self._services, draft, device, store, draft.checked.params.usd_per_hour)

    def on_endpoint(self, id_or_name: str) -> Offer:
        services = self._services
        endpoint = find_endpoint(services, id_or_name)
        endpoint_id = endpoint.id if endpoint else id_or_name
        draft = self._remote_draft(endpoint.env if endpoint else {})
        draft.check_for_remote_worker(
            has_volume=endpoint is None or bool(endpoint.network_volumes),
            has_own_image=endpoint is None or not uses_stock_image(endpoint),
        )
        store, is_new_store = self._choose_store(lambda url: choose_endpoint_store(services, endpoint, url))
        record = self._sources.first_job and self._sources.first_job.record
        is_training_there = record and record.endpoint == endpoint_id and not record.has_ended
        if is_training_there and endpoint and endpoint.workers.get("max") == 1:
            draft.warnings.append(
                "The endpoint's only worker is training this job, so the request waits for it. To generate sooner, "
                f"{Advice.USE_A_POD}."
            )
        return offer_on_endpoint(services, draft, endpoint_id, endpoint, store, is_new_store=is_new_store)

    def on_pods(self, *, offers_choice: bool) -> list[Offer]:
        """Offer the pod that the options describe, or a choice of the cheapest and the fastest."""
        services = self._services
        options = self._options
        draft = self._remote_draft(options.env)
        has_own_image = bool(options.template or own_image(options.image, services.settings.image))
        draft.check_for_remote_worker(has_volume=bool(options.network_volume), has_own_image=has_own_image)
        store, is_new_store = self._choose_store(lambda url: choose_pod_store(services, options, url))

        def gpu_lists() -> list[list[QuotedGpu]]:
            if offers_choice:
                return cheapest_and_fastest(services, draft, options)
            return [choose_gpus(services, draft, options)]

        return offers_on_pods(services, draft, options, store, gpu_lists, is_new_store=is_new_store)

    def best_place(self) -> Proposal:
        """Offer this computer if it can run the request, and else the job's own endpoint, and else pods."""
        problem = self._problem_here()
        if problem is None:
            try:
                return Proposal([self.here()])
            except JobError as error:
                if error.code != "out_of_memory":
                    raise
                problem = error
        if not os.environ.get("RUNPOD_API_KEY"):
            raise problem.followed_by(_RUN_INIT)

        record = self._sources.first_job and self._sources.first_job.record
        if record and record.endpoint:
            with contextlib.suppress(JobError):  # It may have been deleted since.
                return Proposal([self.on_endpoint(record.endpoint)], str(problem))
        try:
            return Proposal(self.on_pods(offers_choice=True), str(problem))
        except JobError as error:
            raise JobError(error.code, f"{problem} A pod cannot be offered either. {error}") from None

    def _problem_here(self) -> JobError | None:
        draft = self._local_draft()
        process = draft.checked.process
        if process.device == "cpu":  # A pod would use its CPU too.
            return None
        weights = process.model.name_or_path
        is_workers_path = is_worker_path(weights) or (draft.has_remote_jobs_weights and weights.startswith("/"))
        if is_workers_path and not os.path.lexists(weights):
            return JobError("weights", f"The base weights {weights} are not on this computer.")
        return gpu_problem(self._model, process, needs_own_torch=True, verb="run")

    def _local_draft(self) -> GenerationDraft:
        forced_params = self._services.settings.forced_params
        return GenerationDraft(self._services, self._sources, self._model, self._out, forced_params, is_local=True)

    def _remote_draft(self, worker_env: dict[str, str]) -> GenerationDraft:
        forced_params = read_forced_params(worker_env)
        return GenerationDraft(self._services, self._sources, self._model, self._out, forced_params, is_local=False)

    def _choose_store(self, choose: Callable[[str | None], _Choice]) -> _Choice:
        """Choose a remote worker's store. The job's own saves the upload of its LoRAs, if the worker can use it."""
        requested_url = self._sources.params.store
        if requested_url and is_remote_source(requested_url):
            return choose(requested_url)
        job = self._sources.first_job
        if job and is_remote_source(job.store.url):
            with contextlib.suppress(JobError):
                store, is_new_store = choose(job.store.url)
                if (store.volume, store.s3_url) == (job.store.volume, job.store.s3_url):
                    return store, is_new_store
        return choose(None)
