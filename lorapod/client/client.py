"""The Python client."""

import contextlib
import copy
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lorapod.client import deploy
from lorapod.client.deploy import Deployment
from lorapod.client.doctor import Check, Doctor
from lorapod.client.drivers.pod import order_of
from lorapod.client.job import Job
from lorapod.client.job_records import ENDED, JobHistory, JobRecord, JobRequests, JobRun, Where
from lorapod.client.job_store import JobStore
from lorapod.client.offer import Offer
from lorapod.client.offers.endpoint import endpoint_offer
from lorapod.client.offers.local import local_offer
from lorapod.client.offers.pod import AUTO, pod_offer
from lorapod.client.pod_options import parse_options
from lorapod.client.services import Services
from lorapod.client.status import Status
from lorapod.client.store_access import access_to
from lorapod.config.request import parse_request
from lorapod.core.errors import JobError
from lorapod.core.redact import map_leaves
from lorapod.core.settings import absolute
from lorapod.core.validation import is_oversized, nearest, shown
from lorapod.formats.records import RESUME
from lorapod.run_state.fingerprint import digest
from lorapod.runpod_api.rest import Pod


class Client:
    """Keys and settings come from the environment. Whatever goes wrong is a JobError."""

    def __init__(self, home: Path | str | None = None) -> None:
        self.services = Services(absolute(home) if home else None)
        self._history = JobHistory(self.services.home)
        self.trouble: str | None = None  # why the last `statuses` could not ask for pods

    def prepare(
        self,
        request: dict[str, Any],
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
    ) -> Offer:
        """Checks the request and its dataset, and quotes it. `request` is a worker's `input`, with an optional
        `runpod` block. `pod` is one or more cards, or "auto" for the block's, or else the cheapest that fits."""
        if not isinstance(request, dict) or is_oversized(request):
            raise JobError(
                "invalid_request", 'The request must be a small object, such as {"model": ..., "params": {...}}.'
            )
        if endpoint is not None and pod is not None:
            raise JobError("invalid_request", "--endpoint and --pod are both given: keep one.")
        if any(value is not None and not value.strip() for value in (endpoint, pod)):
            raise JobError("invalid_request", "--endpoint or --pod is empty: give it a value, or leave it out.")
        asked = map_leaves(request, lambda leaf: os.fspath(leaf) if isinstance(leaf, os.PathLike) else leaf)
        request = copy.deepcopy(asked)
        block = request.pop("runpod", None)
        options = parse_options(block)
        if pod:
            cards = {} if pod.lower() == AUTO else {"gpu": pod}
            offer = pod_offer(self.services, request, out, parse_options((block or {}) | cards))
        elif endpoint:
            offer = endpoint_offer(self.services, request, out, endpoint.strip())
        else:
            offer = local_offer(self.services, request, out)
        if options.model_fields_set and not pod:
            offer.warnings.append("The runpod block is for --pod, and was not used.")
        if offer.costs_money:
            with contextlib.closing(JobStore(offer.store, offer.name, self.services.patience)) as store:
                if store.keys(""):
                    offer.warnings.append(
                        f"The store has a job named {offer.name}. If this is that job, it goes on; if its data or "
                        "settings differ, the worker will refuse it."
                    )
        offer.asked, offer.digest = asked, _digest(offer, asked)
        return offer

    def submit(self, offer: Offer) -> Job:
        """Spends. If this very job is under way already, that one is returned and nothing is sent."""
        if job := self.twin_of(offer):
            return job
        with contextlib.closing(JobStore(offer.store, offer.name, self.services.patience)) as store:
            if offer.costs_money:
                offer.warnings += store.prove()
                there = store.keys(RESUME) if offer.files else []
                if files := {key: path for key, path in offer.files.items() if key not in there}:
                    store.put(files)
        now = time.time()
        facts = ("name", "model", "where", "endpoint", "store", "digest", "quote", "max_cost_usd")
        record = JobRecord(
            **{key: getattr(offer, key) for key in facts},
            out=str(offer.out),
            cwd=str(Path.cwd()),
            steps_total=offer.steps,
            created=now,
            began=now,
            state="paused",
        )
        with self._history.adding():
            if job := self.twin_of(offer):
                return job
            entry = self._history.add(record, JobRequests(asked=offer.asked, sent=offer.sent, runpod=offer.runpod))
        (job := Job(self.services, entry)).start()
        return job

    def twin_of(self, offer: Offer) -> Job | None:
        """The same job, unless it has stopped, failed or been fetched. Raises if another one is using its name."""
        for entry, record in self._history.entries():
            is_open = record.state not in ENDED or (record.state == "finished" and not record.is_fetched)
            if is_open and record.digest == offer.digest:
                return Job(self.services, entry)
            is_namesake = (record.name, record.store.url) == (offer.name, offer.store.url)
            if is_namesake and not Job(self.services, entry).refresh().has_ended:
                raise JobError(
                    "conflict", f"Another job named {offer.name} is under way: cancel it, or choose another name."
                )
        return None

    def job(self, name: str | None = None) -> Job:
        """The latest of that name, or with none the latest of all. A pod's id or a queue's job id serves too."""
        for has_asked_runpod in (False, True):
            if has_asked_runpod:
                self._take_up_pods()
            entries = self._history.entries()
            for entry, record in reversed(entries):
                if name is None or name in (record.name, entry.folder.name, *(run.id for run in record.runs)):
                    return Job(self.services, entry)
        if not entries:
            raise JobError("invalid_request", "There are no jobs yet: start one with `lorapod train`.")
        meant = nearest(name or "", [record.name for _, record in entries])
        raise JobError("invalid_request", f"There is no job {shown(name)}: did you mean {meant}?")

    def jobs(self) -> list[Job]:
        """Oldest first, as they were last seen."""
        return [Job(self.services, entry) for entry, _ in self._history.entries()]

    def statuses(self) -> list[Status]:
        """Of all jobs as they are now, with each pod of ours, whoever started it."""
        self._take_up_pods()
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(Job.refresh, self.jobs()))

    def check(
        self,
        request: dict[str, Any],
        *,
        endpoint: str | None = None,
        pod: str | None = None,
        out: Path | str | None = None,
    ) -> list[Check]:
        """Keys, model access, store, GPU and disk. With no model and no place, what this computer could do."""
        options = parse_options(request.get("runpod"))
        parsed = parse_request({key: value for key, value in request.items() if key != "runpod"}, {})
        where: Where | None = "pod" if pod else "endpoint" if endpoint else "local" if parsed.named_model else None
        image, folder = options.image or options.template, out or parsed.params.output_path or "output"
        return Doctor(self.services, parsed, where, endpoint, image, options.network_volume, folder).checks()

    def plan_deployment(self, **options: Any) -> Deployment:
        """The options are those of `DeployOptions`. Nothing is changed yet."""
        return deploy.plan_deployment(self.services, **options)

    def deploy(self, deployment: Deployment) -> dict[str, Any]:
        return deploy.deploy(self.services, deployment)

    def _take_up_pods(self) -> None:
        self.trouble = None
        if not os.environ.get("RUNPOD_API_KEY"):
            return
        try:
            pods = [pod for pod in self.services.rest.pods() if order_of(pod)]
            with self._history.adding() if pods else contextlib.nullcontext():
                known = {run.token for _, record in self._history.entries() for run in record.runs}
                for pod in pods:
                    self._remember(pod, known)
            for job in self.jobs() if pods else ():
                job.remove_strays(pods)
        except JobError as error:
            self.trouble = str(error)

    def _remember(self, pod: Pod, known: set[str]) -> None:
        order = order_of(pod)
        if order and order.run not in known:
            volume = next((mount["volumeId"] for mount in pod.mounts.get("network") or []), None)
            rate = pod.cost or order.usd_per_hour
            run = JobRun(token=order.run, sent=order.created, id=pod.id, order=order, gpu=pod.gpu.id, usd_per_hour=rate)
            run.heard = time.time()  # its start is for its own client to time
            record = JobRecord(
                name=order.name,
                model=order.model,
                where="pod",
                store=access_to(self.services, order.store, volume),
                out=str(absolute("output")),
                created=order.created,
                began=order.created,
                state="running",
                runs=[run],
            )
            self._history.add(record, JobRequests())


def _digest(offer: Offer, asked: dict[str, Any]) -> str:
    """Without what is made up or looked up anew for each offer."""
    given = {key for key, value in (asked.get("params") or {}).items() if value is not None}
    made_up = {"name", "usd_per_hour", "max_seconds"} - given
    params = {key: value for key, value in offer.sent["params"].items() if key not in made_up}
    here = [str(Path.cwd()), offer.dataset] if offer.where == "local" else None
    return digest([offer.model, params, offer.where, offer.endpoint, asked.get("runpod"), here])
