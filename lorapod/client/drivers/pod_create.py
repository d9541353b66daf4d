"""The creation of one pod, on the first of the wanted GPUs that is available and within the price limit."""

import math
import os
from typing import Any

from lorapod.client import stock_image
from lorapod.client.container import CUDA_VERSION, disk_gb
from lorapod.client.credentials import WorkerKeys, keys_for_worker
from lorapod.client.drivers.base import TryLaterError
from lorapod.client.drivers.pod_volume import persistent_mount
from lorapod.client.job_needs import JobNeeds
from lorapod.client.job_records import JobRun
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.services import Services
from lorapod.client.store_access import VOLUME_MOUNT
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.urls import scheme_of
from lorapod.formats.pod_order import COMMAND, VARIABLE, PodOrder
from lorapod.models import MODELS
from lorapod.runpod_api.catalog import price_per_hour
from lorapod.runpod_api.http import RefusedError, UnreachableError

_PRICE_TOLERANCE = 1.05  # A pod's hourly cost may include its disks.
_POD_KEY = "LORAPOD_POD_API_KEY"
_GPU_REFUSAL_STATUSES = (400, 403)  # A refusal with one of these may concern only the GPU that was asked for.


def create_pod(services: Services, options: RunPodOptions, request: dict[str, Any], run: JobRun) -> None:
    """Create the run's pod, and record its id, GPU and price. If RunPod's reply is lost, the run gets no id.

    `options.gpu` must hold RunPod's own ids, as the offer resolved them.

    Raises:
        TryLaterError: None of the GPUs is available within the price limit.
    """
    order = run.order
    assert order is not None
    rest = services.rest
    max_gpu_price = options.max_price_per_gpu_hour or math.inf
    catalog = {gpu.id: gpu for gpu in rest.gpu_types()}
    data_center = rest.data_center_of(options.network_volume) if options.network_volume else None

    refusals = []
    for gpu_id in options.gpu:
        price = price_per_hour(catalog[gpu_id], options.cloud) if gpu_id in catalog else None
        if price is None:
            refusals.append(f"{gpu_id}: no longer offered")
            continue
        if price > max_gpu_price:
            refusals.append(f"{gpu_id}: the price has risen to ${price:.2f} an hour")
            continue

        run.gpu = gpu_id
        run.sent = services.clock.now()
        run.usd_per_hour = price * options.gpu_count
        order.usd_per_hour = run.usd_per_hour
        try:
            pod = rest.create_pod(_pod_body(services, options, request, order, gpu_id, data_center))
        except UnreachableError as error:
            if error.may_have_acted:
                return  # Trying the next GPU could create a second pod.
            raise
        except RefusedError as error:
            if error.status not in _GPU_REFUSAL_STATUSES:
                raise
            refusals.append(f"{gpu_id}: {error.detail}")
            continue

        run.id = pod.id
        run.usd_per_hour = pod.cost or run.usd_per_hour
        if pod.cost <= max_gpu_price * options.gpu_count * _PRICE_TOLERANCE:
            return
        try:
            rest.delete_pod(pod.id)
        except JobError:
            return  # The pod is too expensive, but it still exists, so the run must keep watching it.
        run.id = None
        refusals.append(f"{gpu_id}: the pod cost ${pod.cost:.2f} an hour, which is above your price limit")

    raise TryLaterError(
        "runpod",
        f"RunPod has no pod available for this job ({'; '.join(refusals)}). Try again later, "
        f"{Advice.NAME_MORE_GPUS}, or {Advice.CHOOSE_ANY_GPU}.",
    )


def pod_keys(job: JobNeeds, store_url: str) -> WorkerKeys:
    """Return what a pod gets of this computer's keys and settings. The offer lists these keys."""
    keys = keys_for_worker(job.keys(store_url), job.worker_env, must_last=scheme_of(store_url) == "s3")
    if os.environ.get(_POD_KEY) and _POD_KEY not in job.worker_env:
        keys.env[_POD_KEY] = os.environ[_POD_KEY]
        keys.reasons[_POD_KEY] = "to remove the pod when the job ends"
    return keys


def _pod_body(
    services: Services,
    options: RunPodOptions,
    request: dict[str, Any],
    order: PodOrder,
    gpu_id: str,
    data_center: str | None,
) -> dict[str, Any]:
    """Build the request for RunPod's API. Fields without a value are left out."""
    env = _pod_environment(services, options, request, order)
    mounts: dict[str, Any] = {}
    if options.network_volume:
        mounts["network"] = [{"volumeId": options.network_volume, "path": VOLUME_MOUNT}]
    else:
        mounts["persistent"] = persistent_mount(options, request)
    gpu = {
        "id": gpu_id,
        "count": options.gpu_count,
        "minCudaVersion": CUDA_VERSION,
        "minRamPerGpu": options.min_ram_per_gpu_gb,
        "minVcpuCountPerGpu": options.min_vcpus_per_gpu,
    }
    body = {
        "name": order.pod_name,
        "image": options.image,
        "templateId": options.template,
        "registry": options.registry,
        "args": COMMAND,
        "gpu": {key: value for key, value in gpu.items() if value},
        "cloud": options.cloud.upper(),
        "dataCenterIds": [data_center] if data_center else options.data_centers,
        "disk": options.container_disk_gb or disk_gb(MODELS[request["model"]]),
        "mounts": {key: value for key, value in mounts.items() if value},
        "startSsh": True,
        "env": env,
    }
    if order.code_sha256:
        body["image"] = stock_image.IMAGE
        body["args"] = stock_image.COMMAND
        body["disk"] = options.container_disk_gb or disk_gb(MODELS[request["model"]]) + stock_image.DISK_GB
        body["env"] = env | stock_image.worker_environment(order.store)
    return {key: value for key, value in body.items() if value}


def _pod_environment(
    services: Services, options: RunPodOptions, request: dict[str, Any], order: PodOrder
) -> dict[str, str]:
    env = pod_keys(JobNeeds.of(request, options.env), order.store).env
    if os.environ.get("LORAPOD_RUNPOD_API_URL"):  # The pod calls it to remove itself.
        env["LORAPOD_RUNPOD_API_URL"] = os.environ["LORAPOD_RUNPOD_API_URL"]
    if services.settings.store == order.store:
        env["LORAPOD_STORE"] = order.store
    return env | options.env | {VARIABLE: order.model_dump_json()}
