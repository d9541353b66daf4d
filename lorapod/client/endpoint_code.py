"""Keeping an endpoint that starts from the stock image on this client's version of the code.

Its code is in its own store, which it reads with its own keys. A job's store and `s3Config` play no part in that.
"""

import contextlib
import re
from collections.abc import Mapping

import lorapod
from lorapod.bootstrap.first_stage import SHA256_VARIABLE, STORE_VARIABLE
from lorapod.client import stock_image
from lorapod.client.credentials import is_secret_reference, require_aws_settings, s3_server_url
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.client.store_choice import resolve_store
from lorapod.core.errors import JobError
from lorapod.runpod_api.http import UnreachableError
from lorapod.runpod_api.rest import Endpoint


def uses_stock_image(endpoint: Endpoint) -> bool:
    return stock_image.FIRST_STAGE_VARIABLE in endpoint.args and STORE_VARIABLE in endpoint.env


def code_store(services: Services, env: Mapping[str, str], volume: str | None) -> StoreAccess:
    """Return how this computer reaches the store that holds an endpoint's code. `env` is the endpoint's."""
    access = resolve_store(services, env[STORE_VARIABLE], volume)
    server = s3_server_url(env)
    is_on_known_server = access.url.startswith("s3:") and not is_secret_reference(server)
    if is_on_known_server and server != s3_server_url(require_aws_settings()):
        access.s3_url = server
    return access


def version_warnings(endpoint: Endpoint) -> list[str]:
    """Say what submitting a job does about an endpoint that runs other code than this client."""
    if _has_own_code(endpoint):
        return []
    if _has_newer_code(endpoint):
        return [
            f"The endpoint runs lorapod {endpoint.env[stock_image.VERSION_VARIABLE]}, which is newer than this "
            f"computer's {lorapod.__version__}, and is left as it is. Upgrade lorapod on this computer."
        ]
    return [
        "The endpoint runs another version of lorapod. Starting this job updates it to this computer's. Jobs that "
        "are running finish on the version that they have."
    ]


def update_code(services: Services, endpoint_id: str) -> list[str]:
    """Give the endpoint this client's code, unless it has a newer release. Return a warning if that is not allowed."""
    return services.recent.get(("code", endpoint_id), lambda: _update_code(services, endpoint_id))


def _update_code(services: Services, endpoint_id: str) -> list[str]:
    endpoint = services.rest.endpoint(endpoint_id)
    if not (endpoint and uses_stock_image(endpoint)) or _has_newer_code(endpoint):
        return []
    if _has_own_code(endpoint):
        _restore(services, endpoint)
        return []
    try:
        _upload(services, endpoint)
        _point_at_own_code(services, endpoint_id, endpoint.env[STORE_VARIABLE])
    except UnreachableError:
        raise
    except JobError as error:
        return [
            "The endpoint could not be updated, so the job runs on the version that it has. Its owner can update it "
            f"with `lorapod deploy --endpoint {endpoint_id}`. {error}"
        ]
    return []


def restore_code(services: Services, endpoint_id: str) -> None:
    """Upload the endpoint's code again, if it is this client's and has been deleted."""
    with contextlib.suppress(JobError):  # The key may be allowed only to send jobs.
        endpoint = services.rest.endpoint(endpoint_id)
        if endpoint and uses_stock_image(endpoint) and _has_own_code(endpoint):
            _restore(services, endpoint)


def _restore(services: Services, endpoint: Endpoint) -> None:
    with contextlib.suppress(JobError):  # The store may be someone else's. If the code is missing, the job says so.
        _upload(services, endpoint)


def _upload(services: Services, endpoint: Endpoint) -> None:
    volume = next(iter(endpoint.network_volumes), None)
    stock_image.upload_code(services, code_store(services, endpoint.env, volume))


def _point_at_own_code(services: Services, endpoint_id: str, store_url: str) -> None:
    """Change the endpoint's start. RunPod replaces its idle workers at once, and each busy one after its job."""
    endpoint = services.rest.endpoint(endpoint_id)  # Someone may have changed it during the upload.
    if not (endpoint and uses_stock_image(endpoint)) or endpoint.env[STORE_VARIABLE] != store_url:
        return
    if _has_newer_code(endpoint):
        return
    body = {"args": stock_image.COMMAND, "env": endpoint.env | stock_image.worker_environment(store_url)}
    if endpoint.image.startswith("python:"):  # Any other was chosen by hand.
        body["image"] = stock_image.IMAGE
    services.rest.update_endpoint(endpoint_id, body)
    services.recent.clear()


def _has_own_code(endpoint: Endpoint) -> bool:
    return endpoint.env.get(SHA256_VARIABLE) == stock_image.own_code().sha256


def _has_newer_code(endpoint: Endpoint) -> bool:
    return _release(endpoint.env.get(stock_image.VERSION_VARIABLE, "")) > _release(lorapod.__version__)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
