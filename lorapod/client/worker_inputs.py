"""Giving a remote worker its input files and its code, before its job is sent."""

import contextlib

from lorapod.client import endpoint_code
from lorapod.client.offer import Offer
from lorapod.client.services import Services
from lorapod.formats.generated_folder import SHARED_NAME
from lorapod.formats.records import INPUT_PREFIX


def prepare_worker(services: Services, offer: Offer) -> None:
    """Give a remote worker its input files and its code."""
    if not (offer.costs_money or (offer.action == "generate" and offer.files)):
        return
    _upload_inputs(services, offer)
    if offer.endpoint and offer.updates_endpoint:
        offer.warnings += endpoint_code.update_code(services, offer.endpoint)


def _upload_inputs(services: Services, offer: Offer) -> None:
    """Check that this computer can read the store, and upload the input files that the store lacks."""
    folder = SHARED_NAME if offer.action == "generate" else offer.name
    with contextlib.closing(services.open_store(offer.store, folder)) as store:
        allow_public = offer.sent["params"].get("allow_public_store")

        def check_store() -> list[str]:
            warnings = store.check_access()
            store.require_private(allow_public=allow_public)
            return warnings

        if not offer.files:  # A worker checks the store again before it writes anything there.
            question = ("store", offer.store.model_dump_json(), allow_public)
            offer.warnings += services.recent.get(question, check_store)
            return
        offer.warnings += check_store()
        stored_keys = store.keys(f"{INPUT_PREFIX}*")
        new_files = {key: path for key, path in offer.files.items() if key not in stored_keys}
        if new_files:
            store.put(new_files)
