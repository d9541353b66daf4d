"""The volume on which a pod's saves outlast a stop, in case the store does not take them."""

import math
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from lorapod.client.container import disk_gb, weights_gb
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.store_access import VOLUME_MOUNT
from lorapod.config.schema import NetworkConfig
from lorapod.core.settings import read_forced_params
from lorapod.models import MODELS, Model
from lorapod.planning.adapter_costs import equivalent_rank

USD_PER_GB_DAY = 0.20 / 30  # RunPod's price for the volume of a stopped pod
_WORKSPACE = "/workspace"
_MIN_GB = 10  # RunPod's smallest volume
# Sizes at this rank, as shares of the model's weights.
_USUAL_RANK = 32
_CHECKPOINTS_SHARE = 0.45  # two that are kept, one being written and one being uploaded
_SAVE_SHARE = 0.015
_USUAL_STEPS = 3000
_USUAL_SAVE_EVERY = 250


@dataclass(frozen=True, kw_only=True)
class PodVolume:
    """Where a pod's job writes. With neither a size nor `is_network`, the user's own folder outlasts the pod."""

    output_path: str | None = None  # None for the worker's default
    gb: int = 0  # the size of the pod's own volume
    mount_path: str = ""
    is_network: bool = False  # whether the job writes to a folder of its own on the network volume


def plan_volume(options: RunPodOptions, request: dict[str, Any]) -> PodVolume:
    """Choose the pod's volume. By default it is mounted as the output folder, so no weights or caches land on it."""
    if request.get("action") == "generate":  # Pictures cost less to generate again than a kept pod would.
        return PodVolume()
    params = request["params"] | read_forced_params(options.env)
    output_path = params.get("output_path")
    if options.network_volume:  # A pod takes only one volume.
        is_lasting = bool(output_path) and PurePosixPath(output_path).is_relative_to(VOLUME_MOUNT)
        return PodVolume(is_network=not is_lasting)

    workspace = options.env.get("LORAPOD_WORKSPACE") or _WORKSPACE
    mount_path = output_path or str(PurePosixPath(workspace, "output"))
    if options.volume_gb and PurePosixPath(mount_path).is_relative_to(_WORKSPACE):
        mount_path = _WORKSPACE
    gb = options.volume_gb or _needed_gb(MODELS[request["model"]], params, options)
    return PodVolume(output_path=output_path, gb=gb, mount_path=mount_path)


def persistent_mount(options: RunPodOptions, request: dict[str, Any]) -> dict[str, Any] | None:
    """Return `mounts.persistent` for a pod that has no network volume, or None if it needs no volume."""
    volume = plan_volume(options, request)
    return {"size": volume.gb, "path": volume.mount_path} if volume.gb else None


def _needed_gb(model: Model, params: dict[str, Any], options: RunPodOptions) -> int:
    """Estimate the size of the job's saves, up to what the container's disk would have left for them."""
    config = params["config"] if isinstance(params.get("config"), dict) else {}
    network, train, save, sample = (config.get(key) or {} for key in ("network", "train", "save", "sample"))
    rank = max(_numbers(_USUAL_RANK, params.get("lora_rank"), network.get("linear"), network.get("rank")))
    if (params.get("network_type") or network.get("type")) == "lokr":  # at full rank it is at its largest
        lokr = NetworkConfig.model_validate({"type": "lokr", "lokr_factor": network.get("lokr_factor")})
        rank = max(rank, equivalent_rank(lokr, model.spec.architecture(model.stock_config)))
    steps = _numbers(params.get("steps"), train.get("steps"), _USUAL_STEPS)[0]
    intervals = [params.get("save_every"), save.get("save_every")]
    intervals += [params.get("sample_every"), sample.get("sample_every")]  # A previewed step is saved too.
    saves = 2 * steps / min(_numbers(_USUAL_SAVE_EVERY, *intervals))

    needed_gb = weights_gb(model) * (_CHECKPOINTS_SHARE + saves * _SAVE_SHARE) * rank / _USUAL_RANK
    most_gb = max(options.container_disk_gb or 0, disk_gb(model)) - weights_gb(model)
    return max(_MIN_GB, math.ceil(min(needed_gb, most_gb)))


def _numbers(*values: Any) -> list[float]:
    """Return those of a checked request's values that are set, as numbers. A request may give them as text."""
    return [float(value) for value in values if value and float(value)]
