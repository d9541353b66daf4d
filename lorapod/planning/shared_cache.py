"""Files that make later jobs faster or their quotes better: compiled graphs and timings.

They are kept on the volume if it can be written, and else in the workspace. The operator's LORAPOD_STORE carries
them between workers that share no volume. A caller's store never does: a compile cache is code.
"""

import asyncio
import contextlib
import logging
import os
import platform
import re
from collections.abc import AsyncIterator
from pathlib import Path

import lorapod
from lorapod.bootstrap.trainer import package_version
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.formats.plan import Plan
from lorapod.formats.records import RESUME_FOLDER
from lorapod.planning.workload import Workload
from lorapod.run_state.fingerprint import digest
from lorapod.stores.client import StoreClient
from lorapod.stores.url import parse_store_url

log = logging.getLogger(__name__)
FOLDER = "_shared"  # no job can have this name
_TRANSFER_SECONDS = 20  # a transfer that takes longer costs more than it saves


def shared_folder(settings: Settings) -> Path:
    is_writable = settings.volume.is_dir() and os.access(settings.volume, os.W_OK)
    return (settings.volume / "lorapod" if is_writable else settings.state_dir) / FOLDER


def compile_cache(settings: Settings, workload: Workload, plan: Plan) -> Path:
    """Return the path of the cache file that all jobs with the same compiled graphs share."""
    versions = {dist: package_version(dist) for dist in ("torch", "triton", "diffusers", "peft")}
    software = [versions, lorapod.__version__, platform.python_version(), platform.machine()]
    has_one_item_each = workload.process.train.batch_size <= plan.processes
    graphs = [
        plan.dtype,
        plan.precision,
        plan.quantized_matmul,
        workload.process.network.lora_rank,
        workload.process.network.model_dump(include={"type", "dropout", "lokr_factor", "lokr_full_rank"}),
        has_one_item_each,
        plan.fuses_layers,
        plan.keeps_mlp_output,
        any(bucket.selective_blocks for bucket in plan.buckets),
    ]
    return _file(settings, "compiled", workload, plan, [software, graphs], "cache")


def timings_file(settings: Settings, workload: Workload, plan: Plan) -> Path:
    kind = ["lokr"] if workload.process.network.is_lokr else []
    return _file(settings, "timings", workload, plan, [plan.dtype, plan.processes, *kind], "json")


async def fetch(settings: Settings, path: Path) -> None:
    """Download a shared file from the operator's store, if there is such a store and it has the file."""
    async with _operators_store(settings) as store:
        if store:
            path.parent.mkdir(parents=True, exist_ok=True)
            await store.get({_key(store, path): path})


async def send(settings: Settings, path: Path) -> None:
    """Upload a shared file to the operator's store, if there is one."""
    async with _operators_store(settings) as store:
        if store:
            await store.prepare()
            await store.put({_key(store, path): path})


def _key(store: StoreClient, path: Path) -> str:
    """Return a shared file's key. A compile cache is often rewritten, so it stays out of a Hub repo's history."""
    if store.location.kind == "hf" and path.suffix == ".cache":
        return f"{RESUME_FOLDER}/{path.name}"
    return path.name


@contextlib.asynccontextmanager
async def _operators_store(settings: Settings) -> AsyncIterator[StoreClient | None]:
    """Open LORAPOD_STORE for one short transfer. A failure is logged, and never fails the job."""
    store = None
    if settings.store:
        with contextlib.suppress(JobError):
            store = StoreClient(parse_store_url(settings.store, "LORAPOD_STORE"), FOLDER, 0, Redactor())
    try:
        async with asyncio.timeout(_TRANSFER_SECONDS):
            yield store
    except (JobError, OSError) as error:  # a TimeoutError is one
        log.info(
            "The shared cache in LORAPOD_STORE is unavailable (%s). The job is not affected.", type(error).__name__
        )
    finally:
        if store:
            await store.close()


def _file(settings: Settings, kind: str, workload: Workload, plan: Plan, key_values: object, suffix: str) -> Path:
    gpu = re.sub(r"[^a-z0-9]+", "-", (plan.gpu or "cpu").lower())
    key = digest([repr(workload.architecture), key_values])[:16]
    return shared_folder(settings) / f"{kind}-{gpu}-{workload.model.key}-{key}.{suffix}"
