"""From a webhook's delivery to the job that it is about."""

import contextlib

from lorapod.client.drivers.endpoint import EndpointDriver
from lorapod.client.generation_history import forget_old
from lorapod.client.generation_lifecycle import GenerationLifecycle
from lorapod.client.job_folders import JobFolder, JobHistory
from lorapod.client.job_records import JobRequests
from lorapod.client.services import Services
from lorapod.client.takeover import JobSearch, Site, adopted_run, ended_status, new_record
from lorapod.client.webhooks import WebhookDelivery, text_at
from lorapod.core.errors import JobError


def job_of_delivery(services: Services, site: Site, delivery: WebhookDelivery, name: str | None) -> JobFolder:
    """Find the job that a delivery is about. Bring it up to date, and send it again if it is paused."""
    generations = JobHistory(services.home, "generate")
    job_folder = generations.find(delivery.runpod_id)
    if job_folder is None and delivery.is_generate:
        job_folder = _generation_from_runpod(services, site, delivery.runpod_id, generations)
    # A forged delivery may have had a training job's run recorded as one that generates. It then has no request.
    if job_folder and (delivery.is_generate or job_folder.read_requests().sent):
        _poll_generation(services, job_folder)
        return job_folder

    name = name or delivery.job_name or _name_of_run(services, site, delivery.runpod_id)
    with contextlib.closing(JobSearch(services, site, name)) as search:
        job_folder = search.latest(ended_id=delivery.runpod_id)
        search.catch_up(job_folder, after_delivery=True)
        search.require_not_deleted(job_folder)
    record = job_folder.read()
    if record.state == "paused":  # The handler then fails, and RunPod calls it again.
        raise JobError("runpod", f"{name} is paused, and could not be sent again. {record.detail}")
    return job_folder


def _name_of_run(services: Services, site: Site, runpod_id: str) -> str:
    job_folder = JobHistory(services.home).find(runpod_id)
    if job_folder:
        return job_folder.read().name
    name = text_at(services.queue(site.endpoint).status(runpod_id), "output", "job_name")
    if name is None:
        raise JobError(
            "invalid_request",
            f"Neither the delivery nor RunPod names the job of run {runpod_id}. Put the job's name in the webhook's "
            "address, and pass it as `name`.",
        )
    return name


def _generation_from_runpod(services: Services, site: Site, runpod_id: str, history: JobHistory) -> JobFolder:
    """Record a `generate` request that another client has sent. Only RunPod knows it, so its id is its name."""
    reply = ended_status(services, site, runpod_id)
    output = reply.get("output")
    if not reply or (reply.get("status") == "COMPLETED" and not (isinstance(output, dict) and "images" in output)):
        raise JobError("invalid_request", f"RunPod knows of no generate request {runpod_id} that has ended.")
    record = new_record(services, site, runpod_id, text_at(output, "model") or "", action="generate")
    record.runs = [adopted_run(runpod_id, record.created)]
    with history.locked_for_adding():
        forget_old(history, record.created)
        return history.find(runpod_id) or history.add(record, JobRequests())


def _poll_generation(services: Services, job_folder: JobFolder) -> None:
    with job_folder.editing(services.clock) as edit:
        record = edit.record
        if record.where == "endpoint" and not record.has_ended:
            driver = EndpointDriver(services, job_folder, edit, lambda: services.open_store(record.store, record.name))
            driver.waits_for_last_save = False
            GenerationLifecycle(driver).poll()
