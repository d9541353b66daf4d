"""The `init` command, which asks for the keys and the model. `client/setup.py` tries and saves them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from lorapod.cli import prompts
from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client.display import describe_default_job
from lorapod.client.pasted_keys import HUB_TOKEN, RUNPOD_KEY, KeyKind, KeyRefusedError, masked
from lorapod.client.setup import MODEL, STORE, ClientSetup, ServiceDownError, is_on_hub
from lorapod.client.store_choice import store_url_for
from lorapod.config.supported_models import find_model
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.validation import format_value
from lorapod.hardware import nvml
from lorapod.hardware.device import can_train_here
from lorapod.models import MODELS, Model
from lorapod.models.choice import GOALS, proposals
from lorapod.models.licences import describe_licence

_Result = TypeVar("_Result")
_KEY_FLAGS = {RUNPOD_KEY: "--runpod-key", HUB_TOKEN: "--hf-token"}
_AFTER_GATE = {
    "retry": "I have accepted the terms: check again",
    "token": "Use another token",
    "model": "Choose another model",
}


@dataclass(frozen=True, kw_only=True)
class InitFlags:
    """The command's flags. Create it before the .env files are read, as it also notes what the shell has set."""

    runpod_key: str | None = field(repr=False)
    hf_token: str | None = field(repr=False)
    no_runpod: bool
    store: str | None
    teach: str | None
    model: str | None
    yes: bool
    shell: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)


def run_init(terminal: Terminal, flags: InitFlags) -> ExitCode:
    _check_flags(flags)
    interview = _Interview(terminal, flags)
    try:
        interview.run()
    except (KeyboardInterrupt, EOFError):
        terminal.info("\nStopped. What was accepted so far is saved. To continue, run `lorapod init` again.")
        return ExitCode.INTERRUPTED
    return ExitCode.DONE


def _check_flags(flags: InitFlags) -> None:
    if flags.model is not None:
        find_model(flags.model)
    if flags.teach not in (None, *GOALS):
        raise JobError(
            "invalid_request", f"--teach must be one of {', '.join(GOALS)}, not {format_value(flags.teach)}."
        )
    if flags.model and flags.teach:
        raise JobError("invalid_request", "--teach and --model both choose the model. Pass only one of them.")
    if flags.no_runpod and flags.runpod_key is not None:
        raise JobError("invalid_request", "Pass only one of --runpod-key and --no-runpod.")


class _Interview:
    """The questions in their order. A flag answers its question. Without a terminal, a refusal ends the command."""

    def __init__(self, terminal: Terminal, flags: InitFlags) -> None:
        self._terminal = terminal
        self._flags = flags
        self._setup = ClientSetup(flags.shell)
        self._asks = terminal.is_interactive and not (flags.yes or terminal.as_json)
        self._key_flags = {RUNPOD_KEY: flags.runpod_key, HUB_TOKEN: flags.hf_token}  # each is tried once
        self._accepted: dict[KeyKind, str] = {}
        self._uses_runpod = False
        self._kind = flags.teach  # what the user wants to teach, once that is known
        self._default_store = ""  # known once a token is accepted

    def run(self) -> None:
        self._uses_runpod = self._choose_runpod()
        if self._uses_runpod:
            self._enter_key(RUNPOD_KEY, self._setup.set_runpod_key)
            self._terminal.info("RunPod accepts the key.", "green")
        # A job on this computer needs no store, and should send no images to the Hub unless that was asked for.
        if self._uses_runpod or self._flags.store:
            self._set_up_store()
        if HUB_TOKEN not in self._accepted and self._has_token_to_try():
            self._enter_token(must_write=self._setup.has_hub_store())
        self._print_summary(self._set_up_model())

    def _current(self, variable: str) -> str | None:
        """Return the value to keep. Without questions, the environment is a way to give a new one, so it wins."""
        saved = self._setup.saved().get(variable) if self._asks else None
        return saved or self._setup.in_effect(variable)

    def _has_token_to_try(self) -> bool:
        if self._flags.hf_token is not None or HUB_TOKEN.variable in self._setup.saved():
            return True
        return not self._asks and bool(os.environ.get(HUB_TOKEN.variable))

    def _choose_runpod(self) -> bool:
        if self._flags.no_runpod or self._flags.runpod_key is not None:
            return not self._flags.no_runpod
        has_key = bool(self._current(RUNPOD_KEY.variable))
        was_skipped = MODEL in self._setup.saved() and not has_key
        if not self._asks:
            return not was_skipped
        if not can_train_here():
            return True
        try:
            gpu = nvml.read_gpu()
        except JobError as error:  # A broken driver is no obstacle to renting a GPU.
            self._terminal.warn(str(error))
            gpu = None
        options = {
            "runpod": "On a GPU that I rent from RunPod, only while it trains",
            "local": f"On this computer ({gpu.name if gpu else 'no NVIDIA GPU was found'})",
        }
        default = "local" if was_skipped or (gpu and not has_key) else "runpod"
        return prompts.choose(self._terminal, "Where do you want to train?", options, default) == "runpod"

    def _enter_key(self, kind: KeyKind, try_key: Callable[[str], _Result]) -> _Result:
        """Get a key from its flag or from the user until `try_key` accepts it."""
        pasted = self._key_flags.pop(kind, None)
        current = self._accepted.get(kind) or self._current(kind.variable)
        if pasted is None and self._asks:
            self._terminal.info(f"\n{kind.purpose}\n{kind.how_to_create}:", "bold")
            self._terminal.info(f"  {kind.page}")
            self._terminal.info("Paste it here, and press Enter. It stays hidden, so you will see nothing appear.")
        while True:
            key = self._ask_for_key(kind, current) if pasted is None else pasted
            try:
                result = self._patiently(f"Trying the {kind.label}", try_key, key)
            except KeyRefusedError as error:
                self._show_or_raise(error)
                pasted = None
                continue
            self._accepted[kind] = os.environ[kind.variable]
            self._terminal.redactor = Redactor()
            return result

    def _ask_for_key(self, kind: KeyKind, current: str | None) -> str:
        if self._asks:
            hint = f" (Enter keeps {masked(current)})" if current else ""
            return prompts.ask_hidden(kind.label + hint) or current or ""
        if current:
            return current
        raise JobError(
            "invalid_request",
            f"There is no {kind.label}. Create one at {kind.page}, and pass {_KEY_FLAGS[kind]} or set {kind.variable}. "
            "To be asked for it, run `lorapod init` in a terminal. To train only on this computer, pass --no-runpod.",
        )

    def _enter_token(self, *, must_write: bool) -> None:
        name = self._enter_key(HUB_TOKEN, lambda key: self._setup.set_hub_token(key, must_write=must_write))
        self._default_store = store_url_for(name)
        self._terminal.info(f"Hugging Face accepts the token, which belongs to {name}.", "green")

    def _set_up_store(self) -> None:
        url = self._flags.store or self._current(STORE)
        must_confirm = self._asks and bool(url) and self._flags.store is None and self._flags.hf_token is None
        needs_token = True
        while True:
            if needs_token and is_on_hub(url):
                self._enter_token(must_write=True)
                needs_token = False
            chosen_url = url or self._default_store
            if must_confirm:
                must_confirm = False
                url = prompts.ask_text(self._terminal, f"Store for your LoRAs (Enter keeps {chosen_url})") or url
                continue  # the new store may be the first that needs a token
            try:
                saved_url = self._patiently("Setting up your store", self._set_store, chosen_url)
            except JobError as error:
                self._show_or_raise(error)
                needs_token = needs_token or isinstance(error, KeyRefusedError)
                must_confirm = bool(url) or not isinstance(error, KeyRefusedError)
                continue
            self._terminal.info(f"Every job will save its LoRA in your private store, {saved_url}.", "green")
            return

    def _set_store(self, url: str) -> str:
        return self._setup.set_store(url, for_runpod=self._uses_runpod)

    def _set_up_model(self) -> Model:
        if self._flags.model:
            model = find_model(self._flags.model)
        elif self._flags.teach:
            model = proposals(self._flags.teach)[0]
        else:
            model = self._choose_model()
        needs_token = False
        while True:
            if self._asks and model.gated and (needs_token or HUB_TOKEN not in self._accepted):
                self._enter_token(must_write=self._setup.has_hub_store())
                if needs_token and self._setup.has_hub_store():
                    self._check_store_again()
            try:
                self._patiently("Checking the model", self._setup.set_model, model)
                return model
            except JobError as error:
                self._show_or_raise(error)
            step = prompts.choose(self._terminal, "What next?", _AFTER_GATE, "retry")
            needs_token = step == "token"
            if step == "model":
                model = self._choose_model(refused=model)

    def _check_store_again(self) -> None:
        """Make sure that a token which was entered for a model's sake can also write to the store."""
        try:
            self._patiently("Checking your store", self._set_store, self._setup.saved()[STORE])
        except JobError as error:
            self._show_or_raise(error)
            self._set_up_store()

    def _choose_model(self, refused: Model | None = None) -> Model:
        current_key = self._current(MODEL)
        if not self._asks:
            return find_model(current_key) if current_key else proposals("image")[0]
        current = MODELS.get(current_key or "")
        default_kind = self._kind or (current.kind if current else "image")
        self._kind = prompts.choose(self._terminal, "What do you want to teach?", GOALS, default_kind)
        models = proposals(self._kind)
        default = current if current in models and current != refused else models[0]
        options = {model.key: _describe(model, self._kind) for model in models}
        question = "Which model? A LoRA works only with the model that it was trained for."
        return MODELS[prompts.choose(self._terminal, question, options, (default or models[0]).key)]

    def _patiently(self, label: str, step: Callable[..., _Result], value: object) -> _Result:
        """Run a step under a spinner. While its service is down, offer another try with the same value."""
        while True:
            try:
                with self._terminal.spinner(label):
                    return step(value)
            except ServiceDownError as error:
                self._show_or_raise(error)
                prompts.ask_text(self._terminal, "Press Enter to try again, or Ctrl-C to stop")

    def _show_or_raise(self, error: JobError) -> None:
        if not self._asks:
            raise error
        self._terminal.info(str(error), "yellow")

    def _print_summary(self, model: Model) -> None:
        terminal = self._terminal
        saved = self._setup.saved()
        keys = {kind: masked(saved[kind.variable]) if kind.variable in saved else None for kind in _KEY_FLAGS}
        warnings = self._setup.overrides()
        files, folder = ("clips", "clips") if model.starts_from_picture else ("images", "photos")
        command = f"lorapod train ./{folder} --trigger-word ohwx"
        if model.needs_controls or self._kind == "edit":
            command += " --control ./before"

        terminal.info("")
        rows = {kind.label: key or "none" for kind, key in keys.items()}
        rows["Store"] = saved.get(STORE, "none: LoRAs stay on this computer")
        rows["Model"] = f"{model.title} ({model.key})"
        rows["Licence"] = describe_licence(model)
        rows["Saved in"] = str(self._setup.file)
        terminal.answer_rows(rows)
        terminal.warn(*warnings)
        terminal.answer(f"\nPut your {files} in a folder named {folder}. Then train your first LoRA with:")
        terminal.answer(f"  {command}", "bold")
        terminal.answer_json(
            {
                "status": "success",
                "file": str(self._setup.file),
                "runpod_key": keys[RUNPOD_KEY],
                "hf_token": keys[HUB_TOKEN],
                "store": saved.get(STORE),
                "model": model.key,
                "licence": model.licence,
                "warnings": warnings,
                "next_command": command,
            }
        )


def _describe(model: Model, kind: str) -> str:
    lines = [f"{model.title}: {describe_default_job(model, kind)}", model.purpose, describe_licence(model)]
    if model.gated:
        lines.append("You must accept its terms on Hugging Face.")
    return "\n     ".join(lines)
