"""Finding the job that a name means, before it is deleted. Nothing is guessed, since a deletion cannot be undone."""

from pydantic import TypeAdapter, ValidationError

from lorapod.client.deletion import DeletionTarget, same_name_and_store
from lorapod.client.job_folders import JobHistory
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.client.takeover import find_site
from lorapod.config.request import valid_values
from lorapod.config.request_fields import JobName
from lorapod.core.errors import JobError
from lorapod.core.validation import format_value
from lorapod.stores.url import parse_store_url


def find_target(services: Services, name: str, endpoint: str | None, store: str | None) -> DeletionTarget:
    """Return the job of that name in the store of the arguments, or without them the one in this computer's records."""
    if any(value is not None and not value.strip() for value in (endpoint, store)):
        raise JobError("invalid_request", "--endpoint or --store is empty. Give it a value, or leave it out.")
    histories = [JobHistory(services.home, action) for action in ("train", "generate")]
    named = [entry for history in histories for entry in history.named(name)]
    if endpoint is None and store is None:
        named = named or [entry for history in histories for entry in history.entries() if entry[0].path.name == name]
        if len({(record.store.url, record.store.volume) for _, record in named}) > 1:
            ids = ", ".join(f"{folder.path.name} in {record.store.url}" for folder, record in named)
            raise JobError("invalid_request", f"Several jobs are named {name}: {ids}. Give the id of one of them.")
        if named:
            record = named[-1][1]
            return DeletionTarget(name=record.name, store=record.store, folders=[folder for folder, _ in named])
    _require_job_name(name)
    if endpoint:
        access = find_site(services, endpoint, store).store
    elif store:
        url = str(parse_store_url(store, "The store"))
        recorded = [record.store for _, record in named if record.store.url in (url, store)]
        access = recorded[-1] if recorded else StoreAccess(url=url)
    else:
        return DeletionTarget(name=name, store=None, folders=[])
    return DeletionTarget(name=name, store=access, folders=same_name_and_store(services, name, access), is_by_name=True)


def _require_job_name(name: str) -> None:
    try:
        TypeAdapter(JobName).validate_python(name)
    except ValidationError:
        raise JobError(
            "invalid_request", f"The job's name must be {valid_values('name')}, not {format_value(name)}."
        ) from None
