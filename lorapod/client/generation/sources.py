"""What a `generate` request is made from, wherever it runs: its jobs, its LoRA files and its model."""

import functools
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.client.generate_command import example_prompt, generate_command, needs_a_picture
from lorapod.client.generation.file_model import possible_models
from lorapod.client.generation.trained_jobs import NamedJob, find_named_job
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.client.upload.request import is_remote_source
from lorapod.config.generate_params import GenerateParams
from lorapod.config.generate_request import parse_generate_request
from lorapod.config.supported_models import find_model
from lorapod.config.trigger import fill_trigger
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.hub_files import hub_file_of
from lorapod.core.redact import hf_token
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link, label, scheme_of
from lorapod.formats.lora_file import source_name
from lorapod.formats.peft_config import header_with_config
from lorapod.formats.safetensors_header import Header, HeaderError
from lorapod.models import MODELS, Model
from lorapod.models.choice import GOALS, proposals
from lorapod.preflight.generation.loras import as_invalid_request
from lorapod.sources.folder import SourceError

_MAX_LABEL_LENGTH = 40
_WEIGHTS_PARAMS = ("model_path", "low_noise_model_path")


class Sources:
    """A parsed request, with its jobs found and its files' headers read.

    Args:
        other_store: Returns the store in which to look for a job, given the request's `store`.

    Attributes:
        asked: The request as the user gave it.
        params: Its params, with a seed.
        name: A new name for the request, such as my_lora-generate-3fa9c1d2.
        jobs: The jobs, by the names that the request uses.
        headers: The header of each LoRA file that this computer can read, by its source.
    """

    def __init__(
        self, services: Services, request: dict[str, Any], other_store: Callable[[str | None], StoreAccess]
    ) -> None:
        self.asked = request
        self._services = services
        self.warnings: list[str] = []
        self.scratch = tempfile.TemporaryDirectory(prefix="lorapod-")
        given = request.get("params") or {}
        # The error for a missing prompt shows the trigger word, so the jobs are found first.
        lacks_prompts = isinstance(given, dict) and not {"prompt", "sample_prompts"} & given.keys()
        lacks_prompts = lacks_prompts and not given.get("prompts")
        to_parse = {key: value for key, value in request.items() if key != "runpod"}
        parsed = parse_generate_request(to_parse | ({"params": given | {"prompts": [""]}} if lacks_prompts else {}), {})
        self._named_model = parsed.named_model
        params = parsed.params

        store = functools.cache(lambda: other_store(params.store))
        self.jobs = {
            name: find_named_job(services, name, store, is_store_given=bool(params.store)) for name in params.job_names
        }
        files = [source for entry in params.entries for source in entry.source or []]
        self.headers = {source: header for source in files if (header := self._read_header(source))}
        self.params = params.model_copy(
            update={"seed": params.seed or [secrets.randbits(32)]} | self._job_links(params)
        )
        if lacks_prompts:
            raise self._no_prompt_error()
        self._warn_about_trigger_words()
        job_label = self.first_job.name[:_MAX_LABEL_LENGTH] + "-" if self.first_job else ""
        self.name = f"{job_label}generate-{secrets.token_hex(4)}"

    @property
    def first_job(self) -> NamedJob | None:
        """The job that gives the model and the base weights."""
        return next(iter(self.jobs.values()), None)

    def new_folder(self) -> Path:
        """Create a folder that lasts as long as `scratch`."""
        return Path(tempfile.mkdtemp(dir=self.scratch.name))

    def choose_model(self, default: Callable[[], str | None], questions: Questions) -> Model:
        """Return the request's model, or else its job's, or else the one that its files are for."""
        if self._named_model is not None:
            return find_model(self._named_model)
        if self.first_job:
            return self.first_job.trained.settings.model
        candidates = list(MODELS.values())
        for header in self.headers.values():
            possible = possible_models(header)
            candidates = [model for model in candidates if model in possible] or candidates
        if len(candidates) == 1:
            return candidates[0]
        key = default()
        is_narrowed = len(candidates) < len(MODELS)
        if key and (not is_narrowed or key in [model.key for model in candidates]):
            return find_model(key)
        if is_narrowed:
            return find_model(questions.model("The LoRA fits several models.", candidates))
        return find_model(questions.model("No model was chosen.", proposals(*GOALS)))

    def _read_header(self, source: str) -> Header | None:
        if hub_file_of(source) or scheme_of(source) in ("http", "https"):
            return self._fetch_header(source)
        if is_remote_source(source):
            self.warnings.append(f"The LoRA {label(source)} is not checked until the worker reads it.")
            return None
        with as_invalid_request():
            return header_with_config(absolute_path(source))

    def _fetch_header(self, source: str) -> Header | None:
        # The HTTP library is slow to import.
        from lorapod.sources.public_transport import PrivateAddressError
        from lorapod.sources.safetensors_header import fetch_header
        from lorapod.sources.web import UnreachableLinkError

        allow_private = self._services.settings.allow_private_urls
        try:
            return fetch_header(source, hub_token=hf_token(), allow_private=allow_private).header
        except (UnreachableLinkError, PrivateAddressError) as error:
            name = source_name(source)
            self.warnings.append(f"The LoRA {name} is not checked until the worker reads it, because it {error}.")
            return None
        except (HeaderError, SourceError) as error:
            advice = "" if is_link(source) else " No file on this computer has that path either."
            raise JobError("invalid_request", f"The LoRA {source_name(source)} {error}.{advice}") from None

    def _job_links(self, params: GenerateParams) -> dict[str, str]:
        """Return the links to the job's base weights. Its store does not keep them, but its record here does."""
        job = self.first_job
        if params.model_path or not (job and job.asked_params and job.trained.settings.withheld):
            return {}
        return {key: job.asked_params[key] for key in _WEIGHTS_PARAMS if job.asked_params.get(key)}

    def _trigger_words(self) -> list[tuple[str, ...]]:
        """Return each LoRA's trigger words. One with several concepts has several."""
        words = [job.trained.settings.process.trigger_words for job in self.jobs.values()]
        phrases = (header.metadata.get("modelspec.trigger_phrase") for header in self.headers.values())
        words += [phrase.split(", ") for phrase in phrases if phrase]
        return list(dict.fromkeys(map(tuple, filter(None, words))))

    def _warn_about_trigger_words(self) -> None:
        prompts = [prompt.prompt for prompt in self.params.prompts]
        for words in self._trigger_words():
            filled = [fill_trigger(prompt, words[0]) if self.jobs else prompt for prompt in prompts]
            if not any(word.casefold() in prompt.casefold() for word in words for prompt in filled):
                named = " or ".join(f'"{word}"' for word in words)
                self.warnings.append(f"No prompt has the trigger word {named}, so the LoRA may have little effect.")

    def _no_prompt_error(self) -> JobError:
        prompt = example_prompt(" ".join(words[0] for words in self._trigger_words()))
        job = self.first_job
        flags = ["--control", "photo.jpg"] if job and needs_a_picture(job.trained.settings.model.key) else []
        if job and self.params.store:
            flags += ["--store", self.params.store]
        names = [entry.name or "FILE" for entry in self.params.entries]
        return JobError(
            "invalid_request",
            f"There is no prompt. Set {param_name('prompts')}, as in: {generate_command(names, [prompt], flags)}",
        )
