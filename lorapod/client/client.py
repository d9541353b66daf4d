"""The entry point of the Python API."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from lorapod.client import deletion, deploy, sent_photos, uploads
from lorapod.client.captioning.run import CaptionOffer, caption_dataset
from lorapod.client.defaults import default_model, with_defaults
from lorapod.client.deletion_target import find_target
from lorapod.client.deliveries import job_of_delivery
from lorapod.client.deploy import Deployment
from lorapod.client.doctor import Check, Doctor
from lorapod.client.drivers.pod import order_of
from lorapod.client.generation_history import forget_old
from lorapod.client.job import Job, end_job
from lorapod.client.job_folders import JobFolder, JobHistory
from lorapod.client.job_records import JobRecord, JobRequests, Where
from lorapod.client.offer import Offer
from lorapod.client.offers.new_prompts import point_to_generate
from lorapod.client.offers.stored_job import compare_with_store
from lorapod.client.picture_download import error_of
from lorapod.client.pod_discovery import record_unknown_pods
from lorapod.client.pod_options import parse_options
from lorapod.client.proposal import Proposal
from lorapod.client.proposing import check_arguments, make_proposal, path_to_text
from lorapod.client.questions import AssumedAnswers, Questions
from lorapod.client.services import Services
from lorapod.client.shared_lifecycle import renew_links
from lorapod.client.status import Status
from lorapod.client.stored_pictures import remove_uploads
from lorapod.client.takeover import JobSearch, Site, find_site
from lorapod.client.webhooks import WebhookDelivery
from lorapod.client.worker_inputs import prepare_worker
from lorapod.config.request import parse_request
from lorapod.config.supported_models import require_supported_request
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.redact import map_leaves
from lorapod.core.results import Result
from lorapod.core.settings import absolute_path
from lorapod.core.suggestions import did_you_mean
from lorapod.core.validation import format_value
from lorapod.formats.pod_order import JobAction

_REFRESH_THREADS = 8
_NOT_SHARED = (
    "The job could not be recorded in its store, so no other computer can send it again. Check that this computer's "
    "keys may write to the store."
)


class Client:
    """A client that quotes, starts and finds the jobs that train a LoRA or generate with one.

    Keys and settings come from the environment; `.env` files are not read. Every failure is a `JobError`.

    Args:
        home: The folder in which jobs are recorded. The default is `LORAPOD_HOME`.

    Attributes:
        trouble: Why the last search of RunPod for pods failed, or None. `statuses` does not raise for that.
    """

    def __init__(self, home: Path | str | None = None) -> None:
        self.services = Services(absolute_path(home) if home else None)
        self.trouble: str | None = None
        self._history = JobHistory(self.services.home)
        self._histories = {"train": self._history, "generate": JobHistory(self.services.home, "generate")}
        self._sites: dict[tuple[str, str | None], Site] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to RunPod. The jobs keep running, and the client can still be used."""
        self.services.close()

    @sent_photos.forgetting_on_error()
    def prepare(
        self,
        request: dict[str, Any],
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
        webhook: str | None = None,
    ) -> Offer:
        """Check a request and its dataset, and quote its time and cost. Nothing is started or billed.

        With neither `endpoint` nor `pod`, the job is for this computer.

        Args:
            request: A worker's `input`, such as `{"model": ..., "params": {...}}`, with an optional `runpod` block.
                If it names no model, the endpoint's is used, or else `LORAPOD_MODEL`. Its action is
                `train` or `generate`.
            endpoint: The id or name of a serverless endpoint to run on.
            pod: The GPU of a pod to rent, or several with commas between them, in order of preference. "auto" takes
                the GPUs of the `runpod` block, or else those in stock on which the job costs and takes least.
            out: The folder under which the job's files are put. The default is the request's `output_path`, or else
                `./output`.
            webhook: An address that RunPod calls when a run on the endpoint ends. Give its body to `handle_webhook`.

        Raises:
            JobError: The request, the dataset or the store cannot be used, or the job does not fit the GPU. Or
                it has no model, or neither captions nor a trigger word, or its name is another job's in the store.
        """
        proposal = make_proposal(self.services, request, endpoint, pod, out, Questions(), webhook=webhook)
        return self._compared_with_earlier_jobs(proposal).offers[0]

    def propose(
        self,
        request: dict[str, Any],
        questions: Questions,
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
        name: str | None = None,
        webhook: str | None = None,
    ) -> Proposal:
        """Do what `prepare` does, for a user who can be asked. If this computer cannot train the job, offer pods.

        `name` is for a request that has none. Unlike the request's own, it does not make the job a different one.
        """
        proposal = make_proposal(
            self.services, request, endpoint, pod, out, questions, name=name, may_choose_place=True, webhook=webhook
        )
        return self._compared_with_earlier_jobs(proposal)

    def generate(
        self,
        request: dict[str, Any],
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
    ) -> Result:
        """Generate pictures, download them, and return the `generate` result with their local paths.

        The arguments are those of `prepare`, and the request needs no `action`. A remote request is billed with no
        question. One that is cancelled or reaches its cap returns the pictures that are done.

        Raises:
            JobError: The request was refused, or has failed.
        """
        offer = self.prepare(as_generation(request, endpoint, pod), endpoint=endpoint, pod=pod, out=out)
        try:
            with contextlib.closing(self.submit(offer)) as job:
                job.wait()
                result = job.fetch()
        except KeyboardInterrupt:
            started = self.find_duplicate(offer)
            if started:
                started.cancel()
            raise
        return generated_result(offer, result)

    def caption(
        self,
        request: dict[str, Any],
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
        overwrite: bool = False,
        confirm: Callable[[CaptionOffer], None] = lambda offer: None,
        on_phase: Callable[[str], None] = lambda phase: None,
    ) -> Result:
        """Write a caption beside each picture that has none, and return the captions by the paths of their files.

        Args:
            request: A training request, of which the dataset, the trigger word and the limits count.
            endpoint: The id or name of a serverless endpoint to run on. The default is this computer.
            pod: It is refused, with advice.
            out: A folder for the captions. An archive, a link or a read-only folder gets one in `./output/captions`.
            overwrite: Whether existing captions are replaced too.
            confirm: It is given the quote before anything is sent, and may raise. By default nothing is asked.
            on_phase: It is told, again and again, what the worker is doing.

        Raises:
            JobError: The request was refused, or has failed.
        """
        check_arguments(request, endpoint, pod)
        return caption_dataset(
            self.services,
            map_leaves(request, path_to_text),
            endpoint=endpoint and endpoint.strip(),
            pod=pod,
            out=out,
            overwrite=overwrite,
            confirm=confirm,
            on_phase=on_phase,
        )

    def quote(self, request: dict[str, Any], *, endpoint: str | None = None, pod: str | None = None) -> Offer:
        """Quote a request as if it were a new job, and assume what it leaves open. The offer is only for showing."""
        answers = AssumedAnswers()
        (offer,) = make_proposal(self.services, request, endpoint, pod, None, answers).offers
        offer.warnings += answers.warnings
        return offer

    def complete(self, request: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Fill in a client's defaults for `inspect` or `plan`. Return the request, and a warning for each guess."""
        answers = AssumedAnswers()
        forced_model = self.services.settings.forced_params.get("model")
        request = with_defaults(self.services, request, answers, endpoint=None, forced_model=forced_model)
        return request, answers.warnings

    @sent_photos.forgetting_on_error()
    def submit(self, offer: Offer) -> Job:
        """Start the job. Remote jobs are billed from here on.

        If an identical job is in progress, or has finished and has not been fetched, that job is returned and
        nothing is sent. Nor is anything sent for an offer with a `stored_result`, whose job has finished already.

        Raises:
            JobError: The store cannot be read, another job in progress has the same name, or the job cannot start.
        """
        is_new_here = offer.action == "train" and not self._related_jobs(offer)  # A long history is slow to search.
        submission_key = self._learn_of_other_clients(offer, is_new_here=is_new_here)
        duplicate = None if is_new_here and not submission_key else self.find_duplicate(offer)
        if duplicate:
            known_folder = self._histories[offer.action].find(duplicate.id)
            if known_folder:
                renew_links(self.services, known_folder, offer.sent["params"])
            return duplicate
        if offer.action == "generate":
            return self._submit_generation(offer)
        prepare_worker(self.services, offer)

        record = _new_record(offer, self.services.clock.now())
        record.submission_key = submission_key
        requests = JobRequests(asked=offer.asked, sent=offer.sent, runpod=offer.runpod)
        with self._history.locked_for_adding():
            # Another process may have submitted it during the upload. Every submit waits for this lock, so nothing
            # is polled under it.
            duplicate = self._find_duplicate(offer, lambda job: job.status)
            if duplicate:
                return duplicate
            job_folder = self._history.add(record, requests)
        job = Job(self.services, job_folder)
        try:
            if not offer.stored_result:
                job.start()
                if any(run.share_at for run in job_folder.read().runs):
                    offer.warnings.append(_NOT_SHARED)
            uploads.keep_copies(job_folder, offer.files)
        finally:
            sent_photos.forget_if_not_needed(job_folder, job.store)
        return job

    def find_duplicate(self, offer: Offer) -> Job | None:
        """Return the job that is identical to the offer, unless that job has stopped, failed or been fetched.

        Raises:
            JobError: A different job with the same name and store is in progress.
        """
        return self._find_duplicate(offer, Job.refresh)

    def _find_duplicate(self, offer: Offer, status_of: Callable[[Job], Status]) -> Job | None:
        if offer.action == "generate":  # Its name is new, so only this same offer can have started such a job.
            entries = self._histories["generate"].named(offer.name)
            return Job(self.services, entries[-1][0]) if entries else None
        for job_folder, record in self._related_jobs(offer):
            awaits_fetch = record.state == "finished" and not (record.is_fetched or record.is_deleted)
            if record.digest == offer.digest and (awaits_fetch or not record.has_ended):
                return Job(self.services, job_folder)
            has_same_name = record.name == offer.name and record.store.url == offer.store.url
            if has_same_name and not status_of(Job(self.services, job_folder)).has_ended:
                raise JobError(
                    "conflict",
                    f"Another job named {offer.name} is in progress. Cancel that job, or choose another name.",
                )
        return None

    def job(self, name: str | None = None, *, endpoint: str | None = None, store: str | None = None) -> Job:
        """Return the latest job with that name, or the latest training job if no name is given.

        A `Job.id`, a pod's id or the id of a job in an endpoint's queue also works as the name. If this computer
        has no such job, RunPod's pods are searched for one that another computer started.

        With an `endpoint`, the training job is found through its store, whichever computer sent it, and its status is
        current. The default `store` is the one that `prepare` would choose.

        Raises:
            JobError: There is no such job.
        """
        if endpoint is not None or store is not None:
            return self._job_in_store(name, endpoint, store)
        job_folder = self._find_latest(name)
        if job_folder is None:
            self._discover_pods()
            job_folder = self._find_latest(name)
        if job_folder:
            return Job(self.services, job_folder)

        names = self._history.names()
        if not names:
            raise JobError("invalid_request", f"There are no jobs yet. {Advice.START_A_JOB}.")
        advice = did_you_mean(name or "", names) or f"{Advice.LIST_THE_JOBS}."
        raise JobError("invalid_request", f"There is no job named {format_value(name)}. {advice}")

    def handle_webhook(
        self,
        delivery: bytes | str | dict[str, Any],
        *,
        endpoint: str,
        store: str | None = None,
        name: str | None = None,
    ) -> Status:
        """Return the status of the job that a webhook's delivery is about. A paused job is sent again, and billed.

        The delivery only names the job. The status comes from RunPod and the store, so a forged, repeated or late
        delivery does no harm.

        Args:
            delivery: The body that RunPod has posted.
            endpoint: The id or name of the endpoint.
            store: The job's store. The default is the one that `prepare` would choose.
            name: The job's name. The default is the one in the delivery.

        Raises:
            JobError: With the code "invalid_request", the delivery names no job. With another, answer with an error
                status, so that RunPod tries again.
        """
        parsed = WebhookDelivery.parse(delivery)
        job_folder = job_of_delivery(self.services, self._site(endpoint, store), parsed, name)
        return Job(self.services, job_folder).status

    def jobs(self, action: JobAction = "train") -> list[Job]:
        """Return the jobs of an action that this computer has recorded, oldest first. RunPod is not contacted."""
        return [Job(self.services, job_folder) for job_folder, _ in self._histories[action].entries()]

    def delete(self, name: str, *, endpoint: str | None = None, store: str | None = None) -> Result:
        """Stop a job, and delete all of it from its store and from this computer. Nothing is billed.

        That includes its LoRAs, the uploaded dataset, the pictures that were generated with it, and what `fetch` has
        downloaded. Your own dataset stays. Deleting a job again is no error.

        Args:
            name: The job's name, or its `Job.id`.
            endpoint: The endpoint whose store has the job. It is needed only for a job that was started elsewhere.
            store: That store, if it is not the endpoint's.

        Returns:
            The `deleted_files`, the `freed_bytes`, and `warnings` that name whatever was kept.

        Raises:
            JobError: The job cannot be stopped, or the store cannot be used. Deleting it again goes on from there.
        """
        self._discover_pods()
        target = find_target(self.services, name, endpoint, store)
        if endpoint:  # This records a job that another computer has sent, so that it is cancelled too.
            with contextlib.closing(JobSearch(self.services, self._site(endpoint, store), name)) as search:
                search.find()
            target = find_target(self.services, name, endpoint, store)
        return deletion.delete(self.services, target, lambda folder: end_job(self.services, folder))

    def statuses(self) -> list[Status]:
        """Refresh every job, and return their statuses, oldest first.

        The list includes the pods that lorapod started from other computers on the same RunPod account. As in
        `Job.refresh`, a pod that should have ended is removed, and nothing is started. A job that generates is listed
        only until it ends.
        """
        self._discover_pods()
        generating = [folder for folder, record in self._histories["generate"].entries() if not record.has_ended]
        jobs = self.jobs() + [Job(self.services, job_folder) for job_folder in generating]
        with ThreadPoolExecutor(_REFRESH_THREADS) as pool:
            statuses = sorted(pool.map(Job.refresh, jobs), key=lambda status: status.created)
        return [status for status in statuses if status.action == "train" or not status.has_ended]

    def check(
        self,
        request: dict[str, Any],
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
    ) -> list[Check]:
        """Check the keys, model access, store, GPU and disk that a request needs. Nothing is created or billed.

        The arguments are those of `prepare`. With no model, endpoint or pod, the checks show what this computer
        could do. A check that fails is returned with its fix, and is not raised.
        """
        require_supported_request(request)
        options = parse_options(request.get("runpod"))
        worker_input = {key: value for key, value in request.items() if key != "runpod"}
        parsed = parse_request(worker_input, {})
        where: Where | None = None
        if pod:
            where = "pod"
        elif endpoint:
            where = "endpoint"
        elif parsed.named_model:
            where = "local"
            parsed = parse_request(worker_input, self.services.settings.forced_params)
        if parsed.named_model is None:
            with contextlib.suppress(JobError):  # The checks report an endpoint that cannot be found.
                parsed = parsed.model_copy(update={"model": default_model(self.services, endpoint)})
        doctor = Doctor(
            services=self.services,
            request=parsed,
            where=where,
            endpoint=endpoint,
            image=options.image or options.template,
            volume=options.network_volume,
            out=out or parsed.params.output_path or "output",
        )
        return doctor.run_checks()

    def plan_deployment(self, /, **options: Any) -> Deployment:
        """Work out the settings of a new or updated serverless endpoint. Nothing is changed until `deploy`.

        Args:
            **options: `model`, `endpoint`, `name`, `image`, `registry`, `gpu`, `gpu_count`, `disk_gb`, `volume`,
                `store`, `timeout_hours`, `max_workers`, `env` and `keys`. They match the flags of `lorapod deploy`.
                An option that is left out keeps an existing endpoint's value.
        """
        return deploy.plan_deployment(self.services, **options)

    def deploy(self, deployment: Deployment) -> dict[str, Any]:
        """Create or update the endpoint that `plan_deployment` planned. Nothing is billed until a job is sent.

        Returns:
            The deployment's summary, with `endpoint` (its id), `created`, `console_url` and `todo` (the steps that
            are left to do by hand).
        """
        return deploy.apply_deployment(self.services, deployment)

    def _compared_with_earlier_jobs(self, proposal: Proposal) -> Proposal:
        """Find out whether a remote job would train anything new, or be refused, before it is paid for."""
        offer = proposal.offers[0]
        if offer.action == "generate":
            return proposal
        if offer.costs_money:
            compare_with_store(self.services, proposal.offers)
        point_to_generate(self.services, proposal.offers)
        if offer.where == "local":
            return proposal
        if offer.stored_result:
            return Proposal([offer])
        if _has_chosen_name(offer):  # No job of another name has its digest.
            return proposal
        for _, record in self._related_jobs(offer):
            if record.digest == offer.digest and record.state == "finished" and record.name != offer.name:
                for each in proposal.offers:
                    each.warnings.append(
                        f"The same request has already been trained as {record.name}. To download that LoRA at no "
                        f"cost, {str(Advice.PULL_THE_JOB).format(name=record.name)}."
                    )
                break
        return proposal

    def _related_jobs(self, offer: Offer) -> list[tuple[JobFolder, JobRecord]]:
        """Return the jobs with the offer's name or digest."""
        if _has_chosen_name(offer):
            return self._history.named(offer.name)
        return self._history.named_or_equal(offer.name, offer.digest)

    def _submit_generation(self, offer: Offer) -> Job:
        """Start a job that generates. Once it has a record, its end removes the uploads."""
        history = self._histories["generate"]
        now = self.services.clock.now()
        try:
            prepare_worker(self.services, offer)
            with history.locked_for_adding():
                forget_old(history, now)
                job_folder = next((folder for folder, _ in history.named(offer.name)), None) or history.add(
                    _new_record(offer, now), JobRequests(asked=offer.asked, sent=offer.sent, runpod=offer.runpod)
                )
        except BaseException:
            remove_uploads(self.services, offer.store, list(offer.files))
            raise
        job = Job(self.services, job_folder)
        job.start()
        return job

    def _site(self, endpoint: str, store: str | None) -> Site:
        if (endpoint, store) not in self._sites:  # RunPod allows few look-ups in a minute.
            self._sites[endpoint, store] = find_site(self.services, endpoint, store)
        return self._sites[endpoint, store]

    def _job_in_store(self, name: str | None, endpoint: str | None, store: str | None) -> Job:
        if endpoint is None or not name:
            raise JobError("invalid_request", "To find a job in a store, give both its name and --endpoint.")
        with contextlib.closing(JobSearch(self.services, self._site(endpoint, store), name)) as search:
            job_folder = search.latest()
            search.catch_up(job_folder)
            search.require_not_deleted(job_folder)
        return Job(self.services, job_folder)

    def _learn_of_other_clients(self, offer: Offer, *, is_new_here: bool) -> str:
        """Record the offer's job if another client has sent it. Return the key of its latest submission, if any."""
        if not (offer.endpoint and offer.action == "train" and _has_chosen_name(offer)):
            return ""
        try:
            with contextlib.closing(JobSearch(self.services, Site(offer.endpoint, offer.store), offer.name)) as search:
                return search.before_submit(offer, is_new_here=is_new_here)
        except JobError:
            if self.find_duplicate(offer):  # It is returned even while the store is down.
                return ""
            raise

    def _find_latest(self, name: str | None) -> JobFolder | None:
        job_folder = self._history.find(name)
        if job_folder is None and name is not None:
            return self._histories["generate"].find(name)
        return job_folder

    def _discover_pods(self) -> None:
        """Record lorapod's pods that this computer does not know yet, and remove the pods whose runs have ended."""
        self.trouble = None
        if not os.environ.get("RUNPOD_API_KEY"):
            return
        try:
            pods = [pod for pod in self.services.rest.pods() if order_of(pod)]
            if not pods:
                return
            record_unknown_pods(self.services, self._histories, pods)
            for job in self.jobs() + self.jobs("generate"):
                job.remove_stray_pods(pods)
        except JobError as error:
            self.trouble = str(error)


def as_generation(request: dict[str, Any], endpoint: str | None, pod: str | None) -> dict[str, Any]:
    """Return the request of a call of `generate`, as `prepare` takes it."""
    check_arguments(request, endpoint, pod)
    return request | {"action": "generate"}


def generated_result(offer: Offer, result: Result) -> Result:
    """Return what `generate` returns for a fetched result, or raise its failure."""
    if result["status"] == "error":
        raise error_of(result)
    return result | {"warnings": list(dict.fromkeys([*offer.warnings, *result["warnings"]]))}


def _has_chosen_name(offer: Offer) -> bool:
    """Tell whether the request names its job. The offer's digest then includes the name."""
    return bool((offer.asked.get("params") or {}).get("name"))


def _new_record(offer: Offer, now: float) -> JobRecord:
    record = JobRecord(
        action=offer.action,
        name=offer.name,
        model=offer.model,
        where=offer.where,
        endpoint=offer.endpoint,
        store=offer.store,
        out=str(offer.out),
        cwd=str(Path.cwd()),
        digest=offer.digest,
        webhook=offer.webhook,
        quote=offer.quote,
        metadata=offer.sent["params"].get("metadata"),
        steps_total=offer.steps,
        max_cost_usd=offer.max_cost_usd,
        default_cap_usd=offer.max_cost_usd if offer.has_default_cap else None,
        uploads=list(offer.files) if offer.action == "generate" else [],
        created=now,
        began=now,
        state="paused",  # A paused job is one that needs a run.
    )
    if offer.stored_result:
        record.state = "finished"
        record.result = offer.stored_result
        record.quote = offer.quote | {"seconds": sum(offer.quote["parts"].values())}  # for `Job.quote_resume`
    return record
