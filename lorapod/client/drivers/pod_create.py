"""Asking RunPod for one pod: the first of the wanted cards that is free and under the ceiling."""

import json
import math
import os
import time
from typing import Any

from lorapod.client.container import CUDA_VERSION, disk_gb, require_image
from lorapod.client.drivers.base import TryLaterError
from lorapod.client.job_records import JobRun
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.services import Services
from lorapod.client.store_access import VOLUME, workers_settings
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.formats.pod_order import COMMAND, VARIABLE, PodOrder
from lorapod.models import MODELS
from lorapod.runpod_api.catalog import hourly
from lorapod.runpod_api.http import RefusedError, UnreachableError

_PRICE_SLACK = 1.05  # a pod's cost may include its disks


def rent(services: Services, options: RunPodOptions, request: dict[str, Any], run: JobRun) -> None:
    """Sets the run's id, unless RunPod's answer is lost. `options.gpu` holds RunPod's own ids by now."""
    assert run.order is not None
    rest, ceiling, refusals = services.rest, options.max_price_per_gpu_hour or math.inf, []
    catalog = {gpu.id: gpu for gpu in rest.gpu_types()}
    center = options.network_volume and rest.data_center_of(options.network_volume)
    for name in options.gpu:
        price = hourly(catalog[name], options.cloud) if name in catalog else None
        if price is None or price > ceiling:
            refusals.append(f"{name}: {f'now ${price:.2f} an hour' if price else 'no longer offered'}")
            continue
        run.gpu, run.sent = name, time.time()
        run.usd_per_hour = run.order.usd_per_hour = price * options.gpu_count
        try:
            pod = rest.create_pod(_body(services, options, request, run.order, name, center))
        except UnreachableError as error:
            if error.may_have_acted:
                return
            raise
        except RefusedError as error:
            if error.status not in (400, 403):  # either may be about this card alone
                raise
            refusals.append(f"{name}: {error.detail}")
            continue
        run.id, run.usd_per_hour = pod.id, pod.cost or run.usd_per_hour
        if pod.cost <= ceiling * options.gpu_count * _PRICE_SLACK:
            return
        try:
            rest.delete_pod(pod.id)
        except JobError:  # it is there, so it must be watched
            return
        run.id = None
        refusals.append(f"{name}: the pod came at ${pod.cost:.2f} an hour")
    raise TryLaterError(
        "runpod",
        f"RunPod has no pod for this job now ({'; '.join(refusals)}): try again later, {Advice.NAME_MORE_GPUS}, "
        f"or {Advice.CHOOSE_ANY_GPU}.",
    )


def _body(
    services: Services, options: RunPodOptions, request: dict[str, Any], order: PodOrder, gpu: str, center: str | None
) -> dict[str, Any]:
    env = workers_settings(order.store, options.env, reads_s3="s3://" in json.dumps(request).lower())
    env |= {
        name: os.environ[name] for name in ("LORAPOD_POD_API_KEY", "LORAPOD_RUNPOD_API_URL") if os.environ.get(name)
    }
    env |= {"LORAPOD_STORE": order.store} if services.settings.store == order.store else {}
    mounts: dict[str, Any] = {}
    if options.network_volume:
        mounts["network"] = [{"volumeId": options.network_volume, "path": VOLUME}]
    elif options.volume_gb:
        mounts["persistent"] = {"size": options.volume_gb, "path": "/workspace"}
    body = {
        "name": order.pod_name,
        "image": options.image if options.template else require_image(options.image),
        "templateId": options.template,
        "registry": options.registry,
        "args": COMMAND,
        "gpu": {"id": gpu, "count": options.gpu_count, "minCudaVersion": CUDA_VERSION},
        "cloud": options.cloud.upper(),
        "dataCenterIds": [center] if center else options.data_centers,
        "disk": options.container_disk_gb or disk_gb(MODELS[request["model"]]),
        "mounts": mounts,
        "startSsh": True,
        "env": env | options.env | {VARIABLE: order.model_dump_json()},
    }
    return {key: value for key, value in body.items() if value}
