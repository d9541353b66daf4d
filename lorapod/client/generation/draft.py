"""A `generate` request on its way to an offer for one place. It is checked by the same code that the worker runs."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapod.client.credentials import is_secret_reference
from lorapod.client.generation.sources import Sources
from lorapod.client.generation.trained_jobs import NamedJob
from lorapod.client.job_records import Where
from lorapod.client.offer import Offer
from lorapod.client.offers.draft import require_writable
from lorapod.client.services import Services
from lorapod.client.store_access import VOLUME_MOUNT, StoreAccess
from lorapod.client.upload.request import clean_copy, is_remote_source, is_worker_path, refuse_local_weights, safe_name
from lorapod.config.checks import has_stock_weights
from lorapod.config.generate_params import CONTROL_KEYS, LoraEntry, is_data_uri
from lorapod.config.generate_request import parse_generate_request
from lorapod.config.single_files import file_sources
from lorapod.core.advice import Advice, param_name
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor, hf_token
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.formats.lora_check import check_lora
from lorapod.formats.lora_file import source_name
from lorapod.formats.model_file import ModelFile
from lorapod.formats.peft_config import self_contained
from lorapod.formats.records import INPUT_PREFIX
from lorapod.hardware.machine import Machine
from lorapod.models import Model
from lorapod.planning.start import INSTALL_SECONDS
from lorapod.preflight.generation.check import check_generation
from lorapod.preflight.generation.loras import ChosenLora, as_invalid_request
from lorapod.preflight.generation.quote import quote_generation
from lorapod.run_state.job_settings import settings_to_store
from lorapod.weights.single_file import read_remote_files

_GPU_BOUND_PARTS = ("encoding", "sampling")
_WORKERS_OWN_PARAMS = ("model", "store", "output_path")


class GenerationDraft:
    """The `Quotable` of a request to generate. Construction checks the request.

    Args:
        forced_params: The params that the worker's LORAPOD_PARAM_* variables force.
        is_local: Whether the worker is this computer.
    """

    def __init__(
        self,
        services: Services,
        sources: Sources,
        model: Model,
        out: Path,
        forced_params: Mapping[str, str],
        *,
        is_local: bool,
    ) -> None:
        forced_model = forced_params.get("model")
        if forced_model and forced_model != model.key:
            raise JobError(
                "invalid_request",
                f"The worker's LORAPOD_PARAM_MODEL allows only {forced_model}, but the request is for {model.key}. "
                f"Choose another endpoint, or {Advice.RENT_A_POD}.",
            )
        self.model = model
        self.installs_on_worker = False
        self.model_files: dict[str, ModelFile] = {}
        self._services = services
        self._sources = sources
        self._out = out
        self._is_local = is_local
        self._forced = {
            key: value
            for key, value in forced_params.items()
            if value and key not in _WORKERS_OWN_PARAMS and not is_secret_reference(value)
        }
        params = sources.params.model_dump(exclude_none=True, exclude=set(_WORKERS_OWN_PARAMS))
        request = parse_generate_request({"action": "generate", "model": model.key, "params": params}, self._forced)
        jobs = {name: job.trained for name, job in sources.jobs.items()}
        self.checked = check_generation(services.settings, request, jobs, Redactor(), sources.name)
        self.warnings = [*sources.warnings, *self._check_linked_loras()]
        if self._forced.get("model_path") and not is_local:
            self.warnings.append("The worker sets model_path for every request, so its own base weights are used.")
        self._files: dict[str, Path] = {}
        self._sent_params: dict[str, Any] | None = None

    @property
    def max_cost_usd(self) -> float | None:
        return self.checked.params.max_cost_usd

    @property
    def has_remote_jobs_weights(self) -> bool:
        """Whether the base weights are those that a remote worker trained the job on."""
        job = self._sources.first_job
        return bool(job and job.was_trained_remotely and not self.checked.params.model_path)

    def check_for_remote_worker(self, *, has_volume: bool, has_own_image: bool) -> None:
        """Raise for weights or files that the worker cannot reach, and read the headers of the base model's links."""
        checked = self.checked
        may_be_in_image = has_own_image and self.has_remote_jobs_weights
        if not (may_be_in_image or "model_path" in self._forced):
            refuse_local_weights(checked.process.model)
        base = checked.process.model
        weights = [base.name_or_path, base.low_noise_name_or_path, base.extras_name_or_path]
        for source in filter(None, [*weights, *checked.params.controls, *(file.source for file in checked.lora_files)]):
            if source.startswith(f"{VOLUME_MOUNT}/") and is_remote_source(source) and not has_volume:
                raise JobError(
                    "invalid_request",
                    f"{source} is on a network volume, and this worker has none. Use an endpoint that has that volume, "
                    "or give a link.",
                )
        allow_private = self._services.settings.allow_private_urls
        self.model_files, warnings = read_remote_files(
            self.model, file_sources(self.model, base), hub_token=hf_token(), allow_private=allow_private
        )
        self.warnings += warnings

    def quote(self, machine: Machine, price: tuple[float | None, str | None]) -> dict[str, Any]:
        return quote_generation(
            self._services.settings,
            self.checked,
            machine,
            price,
            runs_elsewhere=not self._is_local,
            install_seconds=INSTALL_SECONDS if self.installs_on_worker else None,
        )

    def gpu_seconds(self, plan_result: dict[str, Any]) -> float:
        return sum(plan_result["quote"]["parts"][part] for part in _GPU_BOUND_PARTS)

    def uses_host_ram(self, plan_result: dict[str, Any]) -> bool:
        plan = plan_result["plan"]
        places = (plan["idle_expert"], plan["text_encoder"])
        return bool(plan["offloaded_blocks"] or plan["qtype_te"] or "host" in places)

    def advice_to_fit(self) -> str:
        return f"Lower {param_name('width')}, {param_name('height')} or {param_name('num_frames')}"

    def offer(
        self,
        plan_result: dict[str, Any],
        store: StoreAccess,
        *,
        where: Where,
        hardware: str,
        endpoint: str | None = None,
        is_new_store: bool = False,
        runpod: dict[str, Any] | None = None,
        may_inline: bool = False,
    ) -> Offer:
        """Build the offer from the result of `quote`. The files are gathered for the first offer."""
        require_writable(self._out)
        self._sent_params = self._sent_params or self._params_for_worker(store)
        return Offer(
            action="generate",
            name=self._sources.name,
            model=self.model.key,
            where=where,
            endpoint=endpoint,
            hardware=hardware,
            store=store,
            is_new_store=is_new_store,
            out=self._out,
            steps=plan_result["pictures"],
            loras=list(map(self._describe, range(len(self.checked.stacks[0])))),
            max_cost_usd=self.max_cost_usd,
            quote=plan_result["quote"],
            plan=plan_result["plan"],
            dataset=None,
            warnings=list(dict.fromkeys([*self.warnings, *plan_result["warnings"]])),
            upload_bytes=0 if self._is_local else sum(path.stat().st_size for path in self._files.values()),
            digest=self._sources.name,
            asked=self._sources.asked,
            sent={"action": "generate", "model": self.model.key, "params": dict(self._sent_params)},
            runpod=runpod or {},
            files=self._files,
            scratch=self._sources.scratch,
        )

    def _check_linked_loras(self) -> list[str]:
        """Raise if the header of a link or a Hub file shows another model. The quote checks the local files."""
        experts = {expert.component: expert for expert in self.model.experts}
        config = self.model.stock_config if has_stock_weights(self.model, self.checked.process.model) else None
        warnings = []
        for entry, lora in zip(self.checked.params.entries, self.checked.stacks[0], strict=True):
            headers = [self._sources.headers.get(source) for source in entry.source or []]
            for (component, file), header in zip(lora.files.items(), headers, strict=False):
                if header and is_link(file.source):
                    with as_invalid_request():
                        name = source_name(file.source)
                        warnings += check_lora(name, header, self.model, experts[component], config).warnings
        return warnings

    def _describe(self, index: int) -> str:
        """Describe one of the LoRAs, as in "my_lora (step 1000, 1500)"."""
        versions = [stack[index] for stack in self.checked.stacks]
        steps = ", ".join(dict.fromkeys(str(lora.step) for lora in versions if lora.step))
        text = f"{versions[0].name} (step {steps})" if steps else versions[0].name
        return text if versions[0].strength == 1 else f"{text} at strength {versions[0].strength:g}"

    def _params_for_worker(self, store: StoreAccess) -> dict[str, Any]:
        """Return the params, with an address that the worker can read in place of each of this computer's files."""
        checked = self.checked
        params = checked.params.model_dump(exclude_none=True, exclude={"name", "loras"})
        params["store"] = store.url
        entries = [self._entry_for_worker(index, store) for index in range(len(checked.params.entries))]
        if entries and entries == [{"name": entries[0].get("name"), "strength": 1}]:
            params["name"] = entries[0]["name"]
        elif entries:
            params["loras"] = entries

        addresses = {source: self._control_for_worker(source) for source in checked.params.controls}
        for prompt in params["prompts"]:
            prompt |= {key: addresses.get(prompt[key]) for key in CONTROL_KEYS if key in prompt}

        base = checked.process.model
        if not (has_stock_weights(self.model, base) or base.model_paths):  # A pod's keys are chosen by these.
            params["model_path"] = base.name_or_path
            params |= {"low_noise_model_path": base.low_noise_name_or_path} if base.low_noise_name_or_path else {}
            others = base.model_dump(include={"extras_name_or_path", "distilled_name_or_path"}, exclude_none=True)
            config = params.get("config", {})
            params["config"] = config | {"model": config.get("model", {}) | others}
        return params

    def _entry_for_worker(self, index: int, store: StoreAccess) -> dict[str, Any]:
        entry = self.checked.params.entries[index]
        versions = [stack[index] for stack in self.checked.stacks]
        if entry.name:
            return self._job_for_worker(entry, self._sources.jobs[entry.name], versions, store)
        sources = [file.source for file in versions[0].files.values()]
        addresses = {source: self._lora_for_worker(source) for source in dict.fromkeys(sources)}
        return {"source": [addresses[source] for source in sources], "strength": entry.strength}

    def _job_for_worker(
        self, entry: LoraEntry, job: NamedJob, versions: list[ChosenLora], store: StoreAccess
    ) -> dict[str, Any]:
        """Name a job that the worker finds in its store. Send any other along, with its settings and its saves."""
        named = entry.model_dump(exclude_none=True) | {"name": job.name}
        saved = {file.saved.key: file.saved for lora in versions for file in lora.files.values() if file.saved}
        if job.is_found_in(self._services, store, list(saved.values())):
            return named

        paths = job.provide(self._services, list(saved.values()), self._sources.new_folder())
        addresses = dict(zip(saved, map(self._add_file, paths), strict=True))
        settings = job.trained.settings
        stored_settings = settings_to_store(
            settings.model,
            settings.process,
            has_pairs=settings.has_pairs,
            has_own_prompts=settings.has_own_prompts,
            uses_builtin_trainer=settings.uses_builtin_trainer,
        )
        saves = {
            str(lora.step): {
                component: addresses[file.saved.key] for component, file in lora.files.items() if file.saved
            }
            for lora in versions
        }
        return named | {"job": {"settings": stored_settings.model_dump(), "saves": saves}}

    def _lora_for_worker(self, source: str) -> str:
        if self._is_local or is_remote_source(source):
            return source
        with as_invalid_request():
            return self._add_file(self_contained(Path(source), self._sources.new_folder()))

    def _control_for_worker(self, source: str) -> str:
        if is_data_uri(source) or is_link(source) or (is_worker_path(source) and is_remote_source(source)):
            return source
        if self._is_local:
            return str(absolute_path(source))
        return self._add_file(clean_copy(param_name("ctrl_img"), source, self._sources.new_folder()))

    def _add_file(self, path: Path) -> str:
        """Add a file to the upload under a key that no other request has, and return its address."""
        if self._is_local and not path.is_relative_to(self._sources.scratch.name):
            return str(path)
        key = f"{INPUT_PREFIX}{secrets.token_hex(8)}-{safe_name(path)}"
        self._files[key] = path
        return f"store://{key}"
