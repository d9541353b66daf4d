"""Checking a `caption` request. It has `train`'s params, of which only those about the dataset count."""

import uuid

from lorapod.config.request import Request
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import DEFAULT_CAPTION_MODEL, Settings
from lorapod.data.items import ScannedDataset
from lorapod.hardware import nvml
from lorapod.hardware.device import cuda_index, gpu_of_device
from lorapod.models import DEFAULT_MODEL, MODELS
from lorapod.preflight.validate import CheckedJob, check_request

_TRAINING_PARAMS = ("model_path", "low_noise_model_path", "from_lora", "validation", "sample_prompts", "output_path")
_MOST_ITEMS = 10_000  # their captions stay under RunPod's limit on a result
_CONFIG_KEYS = ("datasets", "trigger_word", "device")
_PAIRS = "The captions of edit pairs are instructions, which you must write yourself. Put each beside its target image."


def check_caption_request(settings: Settings, request: Request, redactor: Redactor) -> CheckedJob:
    """Check the request as a job's. The model decides only which files are items, and its weights are not needed."""
    model = request.known_model()
    params = request.params
    if params.num_frames == 1 and (model.needs_controls or model.starts_from_picture):
        model = MODELS[DEFAULT_MODEL]  # a worker that is tied to such a model can still caption plain pictures
    if model.needs_controls or params.control_path:
        raise JobError("invalid_request", _PAIRS)
    changes = {
        **dict.fromkeys(_TRAINING_PARAMS),
        "caption": "all" if params.caption == "all" else "missing",
        "config": {key: value for key, value in (params.config or {}).items() if key in _CONFIG_KEYS},
    }
    return check_request(settings, model, params.model_copy(update=changes), f"caption-{uuid.uuid4().hex}", redactor)


def refuse_pairs(datasets: list[ScannedDataset]) -> None:
    if any(dataset.has_pairs for dataset in datasets):
        raise JobError("invalid_request", _PAIRS)


def refuse_too_many(count: int) -> None:
    if count > _MOST_ITEMS:
        raise JobError(
            "dataset", f"One request captions up to {_MOST_ITEMS:,} items, not {count:,}. Split the dataset."
        )


def caption_device(settings: Settings, job: CheckedJob) -> str:
    """Return the device for the caption model. The default one runs on a CPU only if the request asks for that."""
    requested = job.process.device
    gpu = gpu_of_device(requested or "cuda")
    if gpu:
        nvml.require_bf16(gpu.name, gpu.capability)
        return f"cuda:{cuda_index(requested or 'cuda')}"
    if requested == "cpu" or (requested is None and settings.caption_model != DEFAULT_CAPTION_MODEL):
        return "cpu"
    raise JobError("gpu", f"No GPU was found, and the caption model, {settings.caption_model}, needs one.")
