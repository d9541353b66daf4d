"""The results of the actions that describe or tidy a worker or a store."""

from typing import Annotated, Any, Literal, NotRequired

from lorapod.formats.contract.parts import Closed, Success, Warnings, doc
from lorapod.models.licences import CommercialUse


class ModelEstimate(Closed):
    """The figures of a model's default job."""

    min_vram_gb: int
    gpu: str
    seconds: int
    usd: float


class ModelDetails(Closed):
    title: str
    purpose: str
    repo: str
    kind: str
    kinds: Annotated[list[str], doc("All that the model can learn: image, video or edit.")]
    licence: str
    commercial_use: CommercialUse
    licence_summary: str
    gated: bool
    defaults: Annotated[dict[str, Any], doc("The preset's values, by their params.")]
    estimates: Annotated[dict[str, ModelEstimate], doc("By what the job learns.")]


class ListModelsResult(Success):
    models: list[str]
    details: dict[str, ModelDetails]
    proposals: Annotated[dict[str, list[str]], doc("The models for image, video and edit, best choice first.")]


class NoGpu(Closed):
    available: Literal[False]


class AvailableGpu(Closed):
    """The sizes are in GiB, and are null if the driver does not report them."""

    available: Literal[True]
    name: str
    total_gb: float | None
    free_gb: float | None


class WorkerEnvironment(Closed):
    is_runpod_cache: bool
    hf_home: str
    hf_token_set: bool
    gpu: AvailableGpu | NoGpu
    ai_toolkit_dir: str
    cache_exists: bool


class WarmModel(Closed):
    """The model that is kept for generating."""

    model: str
    device: str
    dtype: str
    qtype: str | None


class StatusResult(Success):
    environment: WorkerEnvironment
    loaded: WarmModel | None


class CacheEntry(Closed):
    """Which of a model's weights the worker has. For an unknown model, it has only model, cached and reason."""

    model: str
    cached: bool
    reason: NotRequired[Annotated[str, doc("Why cached is false.")]]
    cache_repo: NotRequired[str]
    subfolder: NotRequired[str]
    path: NotRequired[str | None]
    components: NotRequired[dict[str, str | None]]
    missing_bytes: NotRequired[int]


class CheckCacheResult(Success):
    cache: Annotated[CacheEntry | dict[str, CacheEntry], doc("One entry if a model is named, or else one by each key.")]


class PrefetchResult(Success):
    cache: CacheEntry


class CleanupResult(Success):
    message: str
    gpu: AvailableGpu | NoGpu
    freed_bytes: int


class DeleteResult(Success):
    job_name: str
    deleted_files: int
    freed_bytes: int
    warnings: Warnings
