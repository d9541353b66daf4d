"""Where a `generate` request finds its jobs, and where its pictures go."""

from dataclasses import dataclass
from pathlib import Path

from lorapod.config.generate_params import GenerateParams
from lorapod.core import allowed_paths
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.formats.generated_folder import SHARED_NAME
from lorapod.stores.base import StoreLocation
from lorapod.stores.url import choose_store
from lorapod.worker.context import Context
from lorapod.worker.storage.folder_guard import store_id
from lorapod.worker.train.placement import LASTING_STORES, is_on_network_volume


@dataclass(frozen=True, kw_only=True)
class Place:
    location: StoreLocation  # the store, or else the output folder
    has_store: bool
    local_root: Path | None  # the folder that keeps the files on this worker, laid out like the store

    @property
    def is_in_place(self) -> bool:
        """Whether the pictures are written straight into the store."""
        return self.location.kind == "folder"


def choose_place(params: GenerateParams, context: Context) -> Place:
    """Choose the store. Raise if the operator does not allow a folder that the request would read or write."""
    settings = context.settings
    if is_link(params.output_path or ""):
        raise JobError(
            "invalid_request",
            "params.output_path is a link, but must be a folder on the worker. Put the link in "
            f"{param_name('params.store')}.",
        )
    output = absolute_path(params.output_path or settings.workspace / "output")
    store = None
    for name in {SHARED_NAME, *params.job_names}:
        store = choose_store(settings, name, params.store, context.s3_config)
        allowed_paths.require_allowed_paths(settings, {"output_path": str(output / name)})
    if store and store.kind != "folder":
        return Place(location=store, has_store=True, local_root=None if context.deployed else output)
    location = store or _output_as_store(params, output)
    return Place(location=location, has_store=store is not None, local_root=Path(location.root))


def require_lasting(place: Place, params: GenerateParams, context: Context) -> None:
    """Raise if the pictures would be lost with the worker."""
    if not (context.deployed and place.is_in_place) or context.settings.disk_is_persistent:
        return
    if not (place.has_store or params.output_path):
        raise JobError(
            "invalid_request",
            "This request has no store, so its pictures would be lost when the worker stops. Pass params.store "
            f"({LASTING_STORES}) or s3Config, or set the endpoint's LORAPOD_STORE.",
        )
    if not is_on_network_volume(Path(place.location.root, params.name or SHARED_NAME)):
        raise JobError(
            "invalid_request",
            f"{place.location} is on the worker's own disk, so the pictures would be lost when the worker stops. Set "
            f"params.store or the endpoint's LORAPOD_STORE to {LASTING_STORES}. If that folder does outlive the "
            "worker, set the worker's LORAPOD_DISK_IS_PERSISTENT=1.",
        )


def _output_as_store(params: GenerateParams, output: Path) -> StoreLocation:
    """Return the output folder, or the one that `train` took because another store's job had the name there."""
    usual = StoreLocation(kind="folder", root=str(output))
    own = output / f"_{store_id(usual)}"
    if params.name and not params.output_path and (own / params.name).exists():
        return StoreLocation(kind="folder", root=str(own))
    return usual
