"""A job for this computer."""

from pathlib import Path
from typing import Any

from lorapod.client.offer import Offer
from lorapod.client.offers.draft import Draft
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.hardware.device import choose_device
from lorapod.hardware.machine import this_machine
from lorapod.runpod_api.price import NoPriceError, find_price
from lorapod.stores.url import choose_store


def local_offer(services: Services, request: dict[str, Any], out: Path | str | None) -> Offer:
    draft = Draft(services.settings, request, out, None)
    draft.read_dataset()
    job, settings = draft.job, services.settings
    try:
        device, warnings = choose_device(job.model, job.process)
    except JobError as error:
        raise error.followed_by(f"To rent a GPU, {Advice.RENT_A_GPU}.") from None
    machine, price = this_machine(device), None
    try:
        price = find_price(settings, 1, job.params.usd_per_hour)
    except NoPriceError:
        if job.params.max_cost_usd:
            fix = "remove it, or set LORAPOD_USD_PER_HOUR"
            raise JobError(
                "invalid_request", f"max_cost_usd needs a price, and this computer has none: {fix}."
            ) from None
    draft.warnings += warnings
    quoted = draft.quote(machine, (price.usd_per_hour, price.source) if price else (None, None))
    store = StoreAccess(url=str(choose_store(settings, job.name, job.params.store, None) or draft.out))
    count = f"{machine.cards} x " if machine.cards > 1 else ""
    return draft.offer(quoted, store, where="local", hardware=f"this computer ({count}{machine.card.name})")
