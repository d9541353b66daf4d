"""The spending cap of a remote job that sets none. It ends a job that has gone wrong, and leaves a slow one alone."""

import contextlib
import math
from collections.abc import Iterable

from lorapod.client.offer import Offer
from lorapod.client.services import Services

_QUOTE_MULTIPLE = 3
# A quote leaves out the worker's start and automatic captions, and a download may be many times slower than quoted.
_SPARE_SECONDS = 3600


def cap_for_more_time(seconds: float, usd_per_hour: float) -> float:
    """Return what a default cap grows by if its job is quoted this much longer."""
    return _QUOTE_MULTIPLE * seconds * usd_per_hour / 3600


def set_default_cap(offer: Offer, quotes: Iterable[tuple[float, float]]) -> None:
    """Cap an offer that has no cap. `quotes` has the seconds and the hourly price on each GPU that it may get."""
    if offer.max_cost_usd is not None:
        return
    spare_seconds = _SPARE_SECONDS
    if offer.action == "train" and offer.dataset is None:  # The time to fetch and encode it is unknown.
        spare_seconds += _SPARE_SECONDS
    highest_usd = max((_QUOTE_MULTIPLE * seconds + spare_seconds) * price / 3600 for seconds, price in quotes)
    offer.has_default_cap = True
    _set_cap(offer, highest_usd)


def add_earlier_cost(services: Services, offer: Offer) -> None:
    """Raise a default cap by what the job in the store has cost, because a worker counts that against the cap."""
    if not (offer.has_default_cap and offer.max_cost_usd):
        return
    with contextlib.closing(services.open_store(offer.store, offer.name)) as store:
        attempts = store.attempts()
    earlier_usd = sum(attempt.charged_seconds * (attempt.usd_per_hour or 0) / 3600 for attempt in attempts)
    _set_cap(offer, offer.max_cost_usd + earlier_usd)


def _set_cap(offer: Offer, usd: float) -> None:
    offer.max_cost_usd = float(math.ceil(usd))
    offer.sent["params"]["max_cost_usd"] = offer.max_cost_usd
