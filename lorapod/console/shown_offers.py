"""The offers that browser tabs show, so that a button spends only what the user has seen beside it."""

import secrets
import threading
import time
from dataclasses import dataclass
from typing import Generic, TypeVar

_Offer = TypeVar("_Offer")
MAX_AGE_SECONDS = 15 * 60  # Prices, and the GPUs in stock, change.


@dataclass(frozen=True)
class _Shown(Generic[_Offer]):
    offer: _Offer
    inputs: object
    token: str
    time: float


class ShownOffers(Generic[_Offer]):
    """The latest offer of one kind that each tab was shown."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_tab: dict[str, _Shown[_Offer]] = {}

    def show(self, tab: str, offer: _Offer, inputs: object) -> str:
        """Keep an offer with what it was made from, and return a token for the form that accepts it."""
        shown = _Shown(offer, inputs, secrets.token_urlsafe(), time.time())
        with self._lock:
            # An offer keeps a packed dataset on disk, so those of closed tabs must not stay.
            self._by_tab = {other_tab: other for other_tab, other in self._by_tab.items() if _is_fresh(other.time)}
            self._by_tab[tab] = shown
        return shown.token

    def take(self, tab: str, token: str, inputs: object) -> _Offer | None:
        """Return the offer with that token, only once.

        Return None if it is unknown, old, or was made from other inputs. The page then shows a new quote.
        """
        with self._lock:
            shown = self._by_tab.get(tab)
            if shown is None or shown.token != token:
                return None
            del self._by_tab[tab]
        return shown.offer if shown.inputs == inputs and _is_fresh(shown.time) else None


def _is_fresh(shown_at: float) -> bool:
    return time.time() - shown_at < MAX_AGE_SECONDS
