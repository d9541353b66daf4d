"""Where a job's files go: refusing a place that would not outlive the worker, and choosing the default folder."""

import re
from dataclasses import replace
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.formats.output_folder import OutputFolder
from lorapod.preflight.validate import CheckedJob
from lorapod.stores.base import StoreLocation
from lorapod.stores.url import choose_store
from lorapod.worker.context import Context
from lorapod.worker.storage.folder_guard import is_a_store, read_owner, store_id

MOUNT_TABLE = Path("/proc/self/mounts")
# Plain "fuse" is how MooseFS shows itself. The other FUSE types are listed, as many keep their files on the local disk.
_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs\d?|cifs|smb3|ceph|lustre|beegfs|wekafs|gpfs|fuse|fuse\.(mfs\w*|moosefs|ceph.*|glusterfs|juicefs)"
)
LASTING_STORES = "s3://bucket/prefix, hf://owner/repo or a folder on a network volume"


def place_job(job: CheckedJob, context: Context) -> CheckedJob:
    """Return the job with the output folder that it gets. Raise if its LoRA would be lost with the worker."""
    location = choose_store(context.settings, job.name, job.params.store, context.s3_config)
    if context.deployed and not context.settings.disk_is_persistent:
        _require_lasting_place(job, location)
    if job.caller_chose_folder:
        return job
    return _with_default_folder(job, location)


def is_in_place(outputs: OutputFolder, location: StoreLocation) -> bool:
    """Tell whether the output folder is the job's folder in the store."""
    return location.kind == "folder" and Path(location.root, outputs.name).resolve() == outputs.folder.resolve()


def _with_default_folder(job: CheckedJob, store_location: StoreLocation | None) -> CheckedJob:
    """Give the job a default folder of its store's own, if another store's job of this name has the usual one."""
    usual = OutputFolder.of(job.name, job.process)
    location = store_location or StoreLocation(kind="folder", root=str(usual.folder.parent))
    own_parent = usual.folder.parent / f"_{store_id(location)}"  # no job's name starts like this
    if not (_is_another_stores(usual, location) or (own_parent / job.name).exists()):
        return job
    change = {"training_folder": str(own_parent)}
    return replace(job, block=job.block | change, process=job.process.model_copy(update=change))


def _is_another_stores(outputs: OutputFolder, location: StoreLocation) -> bool:
    owner = read_owner(outputs)
    if owner:
        return owner.store != store_id(location)
    return is_a_store(outputs) and not is_in_place(outputs, location)


def _require_lasting_place(job: CheckedJob, location: StoreLocation | None) -> None:
    if location is None and not job.caller_chose_folder:
        raise JobError(
            "invalid_request",
            "This job has no store, so its LoRA would be lost when the worker stops. Pass params.store "
            f"({LASTING_STORES}) or s3Config, or set the endpoint's LORAPOD_STORE.",
        )
    if location and location.kind != "folder":
        return
    root = location.root if location else job.process.training_folder
    if not is_on_network_volume(Path(root, job.name)):
        raise JobError(
            "invalid_request",
            f"{root} is on the worker's own disk, so the LoRA would be lost when the worker stops. Set params.store "
            f"or the endpoint's LORAPOD_STORE to {LASTING_STORES}. If that folder does outlive the worker, set the "
            "worker's LORAPOD_DISK_IS_PERSISTENT=1.",
        )


def is_on_network_volume(folder: Path) -> bool:
    """Tell by the type of its file system, since /runpod-volume may be a local mount that holds only cached models."""
    try:
        table = MOUNT_TABLE.read_text(errors="replace")
    except OSError:
        return False
    file_systems = {}
    for line in table.splitlines():  # a later mount hides an earlier one at the same place
        _, mount_point, file_system, *_ = line.split()
        file_systems[Path(mount_point.replace(r"\040", " "))] = file_system
    real_folder = folder.resolve()
    for path in (real_folder, *real_folder.parents[:-1]):  # the root is the container's own, whatever its type
        if path in file_systems:
            return _NETWORK_FILE_SYSTEMS.fullmatch(file_systems[path]) is not None
    return False
