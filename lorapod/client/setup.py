"""The steps of `lorapod init` and the console's first visit. Each tries a setting, and saves it in the .env file."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from lorapod.client import doctor, home
from lorapod.client.pasted_keys import HUB_TOKEN, RUNPOD_KEY, KeyRefusedError, read_key
from lorapod.client.services import Services
from lorapod.client.store_access import VOLUME_MOUNT
from lorapod.client.store_choice import resolve_store, store_url_for
from lorapod.client.sync import wait
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.formats.records import RESUME_FOLDER
from lorapod.hub import lookups
from lorapod.models import Model
from lorapod.runpod_api.http import RefusedError
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient
from lorapod.stores.url import parse_store_url

STORE = "LORAPOD_STORE"
MODEL = "LORAPOD_MODEL"
_VARIABLES = (RUNPOD_KEY.variable, HUB_TOKEN.variable, STORE, MODEL)
_RETRY_SECONDS = 3  # someone is waiting, and can ask for another try
_PROBE_KEY = f"{RESUME_FOLDER}/probe"  # where checkpoints go, which on the Hub is a bucket


class ServiceDownError(JobError):
    """A setting could not be tried, because a service did not answer. The setting may well be right."""


def is_set_up() -> bool:
    """Tell whether the user has settled how to train, through these steps or in the environment."""
    return any(os.environ.get(variable) for variable in (RUNPOD_KEY.variable, MODEL))


def is_on_hub(store_url: str | None) -> bool:
    """Tell whether a store needs the Hugging Face token. With no URL, the store is the default one, which does."""
    return not store_url or store_url.strip().lower().startswith("hf:")


def shell_settings() -> dict[str, str]:
    """Return the settings that the shell must have set, for a process that has already read the .env files."""
    files = [home.parse_env_file(path) for path in (Path(".env"), home.own_env_file())]
    values = {name: os.environ.get(name, "") for name in _VARIABLES}
    return {name: value for name, value in values.items() if all(value != file.get(name) for file in files)}


class ClientSetup:
    """One run of the set-up. A setting is saved as soon as it has passed, and also applies to this process.

    A setting that could not be confirmed is saved too, so that it need not be entered again. It never replaces one
    that was saved before this run.

    Args:
        shell: The environment as it was before the .env files were read.
    """

    def __init__(self, shell: Mapping[str, str]) -> None:
        self.file = home.own_env_file()
        self._shell = shell
        self._saved_before = self.saved()
        home.prepare_own_env_file()

    def saved(self) -> dict[str, str]:
        """Return the settings that are in the file now, by their variables."""
        values = home.parse_env_file(self.file)
        return {name: (values[name] or "").strip() for name in _VARIABLES if values.get(name)}

    def in_effect(self, variable: str) -> str | None:
        """Return the value that a command would use now, wherever it is set."""
        value = hf_token() if variable == HUB_TOKEN.variable else os.environ.get(variable)
        return (value or "").strip() or None

    def has_hub_store(self) -> bool:
        """Tell whether the saved store is on the Hub, so that the token must be able to write."""
        url = self.saved().get(STORE)
        return url is not None and is_on_hub(url)

    def set_runpod_key(self, pasted: str) -> None:
        """Try a RunPod key, and save it."""
        with self._trying_key(RUNPOD_KEY.variable, read_key(RUNPOD_KEY, pasted)):
            services = Services()
            services.retry_seconds = min(services.retry_seconds, _RETRY_SECONDS)
            try:
                services.rest.pods()
            except RefusedError as error:
                if error.status == 401:
                    raise KeyRefusedError(
                        f"RunPod does not accept this key. Copy all of it, or create a new one at {RUNPOD_KEY.page}."
                    ) from None
                if error.status == 403:
                    raise KeyRefusedError(
                        f"This RunPod key may not manage pods. Give it the permission All at {RUNPOD_KEY.page}."
                    ) from None
                raise

    def set_hub_token(self, pasted: str, *, must_write: bool) -> str:
        """Try a Hugging Face token, save it, and return the name of its account."""
        with self._trying_key(HUB_TOKEN.variable, read_key(HUB_TOKEN, pasted)):
            account = lookups.account()
            if account is None:
                raise KeyRefusedError(
                    f"Hugging Face does not accept this token. Copy all of it, or create a new one at {HUB_TOKEN.page}."
                )
            if must_write and not account.may_write:
                raise KeyRefusedError(
                    "This Hugging Face token is read-only, so it cannot save your LoRAs. Create a token of the type "
                    f"Write at {HUB_TOKEN.page}."
                )
        return account.name

    def set_store(self, url: str, *, for_runpod: bool) -> str:
        """Create a store if it is new, check that it is private and can be written, save it, and return its URL.

        Raises:
            KeyRefusedError: The Hugging Face token may not write there.
            ServiceDownError: The store did not answer.
            JobError: Anyone can read the store, or it cannot be used for another reason.
        """
        url = url.strip()
        if not PurePosixPath(url).is_relative_to(VOLUME_MOUNT):  # only a job that names its volume can reach that
            if for_runpod:
                resolve_store(Services(), url, None)
            location = parse_store_url(url, "The store")
            url = str(location)
            try:
                wait(_try_store(location))
            except KeyRefusedError:
                if HUB_TOKEN.variable in self._saved_before:
                    self._save(HUB_TOKEN.variable, self._saved_before[HUB_TOKEN.variable])
                raise
        self._save(STORE, url)
        return url

    def set_default_store(self, *, for_runpod: bool) -> str:
        """Do what `set_store` does, with the private repo of the token's account."""
        token = self.in_effect(HUB_TOKEN.variable) or ""
        return self.set_store(store_url_for(self.set_hub_token(token, must_write=True)), for_runpod=for_runpod)

    def set_model(self, model: Model) -> None:
        """Check that the token can download a model, and save it as the default.

        Raises:
            ServiceDownError: The Hub did not answer.
            JobError: The model's terms have not been accepted.
        """
        if MODEL not in self._saved_before:
            self._save(MODEL, model.key)
        try:
            problem = doctor.gate_problem([model])
        except JobError as error:
            raise ServiceDownError(error.code, str(error)) from None
        if problem:
            raise JobError("weights", problem)
        self._save(MODEL, model.key)

    def overrides(self) -> list[str]:
        """Return a warning for each saved setting that the shell or ./.env gives another value."""
        folder_file = Path(".env").absolute()
        places = {"your shell's environment": self._shell, str(folder_file): home.parse_env_file(folder_file)}
        warnings = []
        for name, saved_value in self.saved().items():
            for place, values in places.items():
                value = (values.get(name) or "").strip()
                if value and value != saved_value:
                    warnings.append(
                        f"{name} has another value in {place}, which overrides the saved one. Remove it there."
                    )
        return warnings

    def _save(self, variable: str, value: str) -> None:
        home.save_setting(variable, value)
        os.environ[variable] = value

    @contextlib.contextmanager
    def _trying_key(self, variable: str, key: str) -> Iterator[None]:
        """Put a key into the environment for the block that tries it, and keep it unless it is refused."""
        earlier_key = os.environ.get(variable, "")
        earlier_saved = self.saved().get(variable)
        if variable not in self._saved_before:
            home.save_setting(variable, key)
        os.environ[variable] = key
        try:
            yield
        except KeyRefusedError:
            os.environ[variable] = earlier_key
            if variable not in self._saved_before:
                home.save_setting(variable, None if earlier_saved == key else earlier_saved)
            raise
        except JobError as error:
            os.environ[variable] = earlier_key
            raise ServiceDownError(error.code, f"{error} This does not mean that the key is wrong.") from None
        self._save(variable, key)


async def _try_store(location: StoreLocation) -> None:
    """Do in a store what a job does, and leave no file behind."""
    unused_job_name = f"init-{uuid.uuid4().hex[:8]}"
    store = StoreClient(replace(location, is_seen_from_client=True), unused_job_name, _RETRY_SECONDS)
    part = "repo"
    try:
        is_public = location.kind != "folder" and await store.is_public()
        if not is_public:
            await store.prepare()
            part = "checkpoint bucket"
            await store.put({_PROBE_KEY: b"lorapod"})
            await store.put({}, [_PROBE_KEY])
    except JobError:
        failure = store.failure
        if failure and not failure.fix:
            raise ServiceDownError(
                "store", f"The store {location} did not answer ({failure.cause}). Check the network, and try again."
            ) from None
        if failure and location.kind == "hf":
            raise KeyRefusedError(
                f"The Hugging Face token cannot write to the {part} of {location} ({failure.cause.strip()}). Create a "
                f"token of the type Write at {HUB_TOKEN.page}. If it is one, check that the store is your account's, "
                "and that its storage is not full."
            ) from None
        raise
    finally:
        await store.close()
    if is_public:
        raise JobError(
            "invalid_request",
            f"Anyone can read the store {location}, and a job's report shows your training images. Make it private "
            f"in its settings, or choose another store, such as {location.kind}://{location.root}-private.",
        )
