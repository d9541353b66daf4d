"""The refusal of a store that anyone can read."""

from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.stores.client import StoreClient

_IN_REPORT = "a job's report shows its training images"


async def require_private(store: StoreClient, *, allow_public: bool | None, risk: str = _IN_REPORT) -> None:
    """Raise if anyone can read the store, unless the request's `allow_public_store` accepts that."""
    if allow_public or store.location.kind == "folder":
        return
    if await store.is_public():
        raise JobError(
            "invalid_request",
            f"Anyone can read the store {store.location}, and {risk}. Make the store "
            f"private, or choose another. To publish the images, {Advice.ALLOW_A_PUBLIC_STORE}.",
        )
