"""The set-up of `lorapod init`, taken one form at a time and in any order."""

import contextlib
import threading
from collections.abc import Iterator

from lorapod.client.pasted_keys import HUB_TOKEN, RUNPOD_KEY, KeyKind
from lorapod.client.setup import STORE, ClientSetup, is_on_hub, shell_settings
from lorapod.core.errors import JobError

KEY_KINDS = {kind.variable: kind for kind in (RUNPOD_KEY, HUB_TOKEN)}


class ConsoleSetup:
    def __init__(self) -> None:
        self._shell = shell_settings()
        self._lock = threading.Lock()

    def current(self) -> ClientSetup:
        """Return the set-up, to be read."""
        return ClientSetup(self._shell)

    @contextlib.contextmanager
    def editing(self) -> Iterator[ClientSetup]:
        """Yield the set-up for one step. Steps take turns, because a key is in the environment while it is tried."""
        with self._lock:
            yield self.current()

    def save_key(self, kind: KeyKind, pasted: str) -> str:
        """Try a key and save it, with the store that it calls for. Return a sentence that says so."""
        with self.editing() as setup:
            if kind is RUNPOD_KEY:
                setup.set_runpod_key(pasted)
                return f"RunPod accepts the key. {_store_for_runpod(setup)}".strip()

            store = setup.in_effect(STORE)
            uses_runpod = _uses_runpod(setup)
            must_write = is_on_hub(store) and bool(store or uses_runpod)
            account = setup.set_hub_token(pasted, must_write=must_write)
            if must_write and store:
                setup.set_store(store, for_runpod=uses_runpod)
            elif must_write:
                setup.set_default_store(for_runpod=True)
            return f"Hugging Face accepts the token, which belongs to {account}."

    def save_store(self, url: str) -> str:
        """Try a store and save it, and return its URL. With no URL, it is the private repo of the token's account."""
        with self.editing() as setup:
            if is_on_hub(url.strip()) and not setup.in_effect(HUB_TOKEN.variable):
                raise JobError("store", "A store on Hugging Face needs a Hugging Face token. Save one first.")
            if url.strip():
                return setup.set_store(url, for_runpod=_uses_runpod(setup))
            return setup.set_default_store(for_runpod=_uses_runpod(setup))


def _uses_runpod(setup: ClientSetup) -> bool:
    return bool(setup.in_effect(RUNPOD_KEY.variable))


def _store_for_runpod(setup: ClientSetup) -> str:
    """Set up the default store if there is a token and no store. Return why that failed, or else empty text."""
    if setup.in_effect(HUB_TOKEN.variable) and not setup.in_effect(STORE):
        try:
            setup.set_default_store(for_runpod=True)
        except JobError as error:
            return f"There is no store for your LoRAs yet. {error}"
    return ""
