"""The `delete` action: a job's files in its store, and those that this worker has."""

import asyncio
from pathlib import Path

from lorapod.config.request import Request
from lorapod.core.allowed_paths import require_allowed_paths
from lorapod.core.errors import JobError
from lorapod.core.results import Result
from lorapod.core.settings import absolute_path
from lorapod.formats.job_keys import job_keys
from lorapod.formats.output_folder import OutputFolder
from lorapod.run_state import scratch
from lorapod.run_state.erasure import Erased, erase_job
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient
from lorapod.stores.folder import FolderStore
from lorapod.stores.url import choose_store
from lorapod.worker.context import Context
from lorapod.worker.storage.folder_guard import read_owner, store_id


async def delete(request: Request, context: Context) -> Result:
    settings = context.settings
    params = request.params
    name = params.name
    if name is None:
        raise JobError("invalid_request", "params.name is missing. Set it to the name of the job to delete.")
    if settings.forced_params.get("name", name) != name:
        raise JobError("invalid_request", "The worker's LORAPOD_PARAM_NAME allows only the job of that name.")
    output = absolute_path(params.output_path or settings.workspace / "output")
    require_allowed_paths(settings, {"output_path": str(output / name)})
    location = choose_store(settings, name, params.store, context.s3_config)
    if location is None and context.deployed and not params.output_path:
        raise JobError(
            "invalid_request",
            "Nothing was deleted, because the request has no store. Pass the job's params.store or s3Config, or set "
            "the endpoint's LORAPOD_STORE.",
        )
    location = location or StoreLocation(kind="folder", root=str(output))
    if location.kind == "folder":
        _refuse_working_copy(Path(location.root, name), location)

    store = StoreClient(location, name, settings.retry_seconds / 4, context.redactor)
    try:
        erased = await erase_job(store, name)
    finally:
        await store.close()
    for folder in (output / name, output / f"_{store_id(location)}" / name):
        erased.add(await asyncio.to_thread(_erase_working_copy, folder, location))
    erased.bytes += await asyncio.to_thread(scratch.forget_job, settings, name)
    return erased.result(name)


def _refuse_working_copy(folder: Path, location: StoreLocation) -> None:
    owner = read_owner(OutputFolder(folder, folder.name))
    if owner and owner.store != store_id(location):
        raise JobError(
            "conflict", f"{folder} belongs to a job in another store, and was left as it is. Pass that job's store."
        )


def _erase_working_copy(folder: Path, location: StoreLocation) -> Erased:
    """Empty an output folder whose owner file names this store."""
    owner = read_owner(OutputFolder(folder, folder.name))
    if owner is None or owner.store != store_id(location):
        return Erased()
    copy = FolderStore(folder)
    sizes = copy.inventory("")
    keys = job_keys(folder.name, sizes)
    copy.erase(keys)
    return Erased(len(keys), sum(sizes[key] for key in keys))
