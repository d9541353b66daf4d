"""What a job needs from outside its worker: the Hub repos and buckets that it reads, and the services it reports to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lorapod.client.credentials import HUB_KEY, S3_KEY, Needs, store_needs
from lorapod.config.checks import is_stock
from lorapod.config.distilled import distilled_source, previewed_distilled
from lorapod.config.generate_params import GenerateParams
from lorapod.config.generate_request import GenerateRequest, parse_generate_request
from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params, parse_request
from lorapod.config.schema import ModelConfig, ProcessConfig
from lorapod.config.single_files import is_single_file
from lorapod.config.supported_models import find_model
from lorapod.core import consent
from lorapod.core.hub_files import hub_file_of
from lorapod.core.qtypes import split_qtype
from lorapod.core.settings import read_forced_params
from lorapod.core.urls import scheme_of
from lorapod.hub.access import HubRepo
from lorapod.models import RECOVERY_REPO, Model, stock_model

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_WEIGHTS_IN_REPO = re.compile(rf"{_REPO}(/.*)?", re.ASCII)
_HUB_LINK = re.compile(rf"\s*(?i:hf)://(?:datasets/)?{_REPO}", re.ASCII)


@dataclass(frozen=True)
class JobNeeds:
    """A job as a remote worker will read it. No method contacts anyone."""

    model: Model
    params: Params
    process: ProcessConfig
    worker_env: Mapping[str, str]
    generation: GenerateParams | None = None  # For `generate`, the other fields describe a job on the same weights.

    @classmethod
    def of(cls, sent: dict[str, Any], worker_env: Mapping[str, str]) -> Self:
        """Read the `input` that a worker gets, with the params that the worker's environment forces."""
        forced_params = {key: value for key, value in read_forced_params(worker_env).items() if value}
        if sent.get("action") == "generate":
            return cls._of_generation(parse_generate_request(sent, forced_params), worker_env)
        request = parse_request(sent, forced_params)
        model = request.known_model()
        process = parse_process(merge_params(load_preset(model), request.params))
        return cls(model, request.params, process, worker_env)

    @classmethod
    def _of_generation(cls, request: GenerateRequest, worker_env: Mapping[str, str]) -> Self:
        given = request.params
        model = find_model(request.named_model or "")
        config = {
            "model": given.config.model.model_dump(exclude_none=True) if given.config else {},
            "sample": {"distilled": given.distilled is not False},
            "logging": {"use_wandb": False},
        }
        params = Params(
            model_path=given.model_path,
            low_noise_model_path=given.low_noise_model_path,
            use_discord=False,
            config=config,
        )
        return cls(model, params, parse_process(merge_params(load_preset(model), params)), worker_env, given)

    def keys(self, store_url: str) -> Needs:
        """Return the keys that the job needs. A repo that the user names counts, because it may be private."""
        needs = store_needs(store_url)
        repos = [*self.weight_repos(), *self.linked_repos()]
        if self.model.gated:  # Even a job on other weights may take the stock encoders.
            repos.insert(0, HubRepo(self.model.repo))
        for name in dict.fromkeys(repo.name for repo in repos):
            needs[HUB_KEY].append(f"to download {name}")
        if self.process.save.push_to_hub:
            needs[HUB_KEY].append(f"to push the LoRA to {self.process.save.hf_repo_id}")
        if self.has_s3_links():
            needs[S3_KEY].append("to read the job's s3:// links")
        for service, requested in requested_services(self.params, self.process).items():
            if service.is_asked_for(requested):
                needs[service.key_variable].append(f"to send progress and previews to {service.label}")
        return needs

    def has_s3_links(self) -> bool:
        return any(scheme_of(source) == "s3" for source in (*self._dataset_sources(), *self._lora_sources()))

    def weight_repos(self) -> list[HubRepo]:
        """Return the repos of weights that not everyone may be able to read. A worker may have them cached."""
        base = self.process.model
        preset_sources = _weight_sources(parse_process(merge_params(load_preset(self.model), Params())).model)
        sources = [source for source in _weight_sources(base) if source not in preset_sources]
        if previewed_distilled(self.model, self.process):
            sources.append(distilled_source(self.model, base) or "")
        if self.params.caption in ("missing", "all"):
            sources.append(self.worker_env.get("LORAPOD_CAPTION_MODEL", ""))
        names = [match["repo"] for match in map(_WEIGHTS_IN_REPO.fullmatch, sources) if match]
        names += [file.repo for file in map(hub_file_of, sources) if file]
        repos = [HubRepo(name) for name in names if stock_model(name) != self.model and name != RECOVERY_REPO]
        takes_stock_encoders = is_single_file(base.name_or_path) and not base.extras_name_or_path
        if self.model.gated and (is_stock(self.model, base) or takes_stock_encoders):
            repos.insert(0, HubRepo(self.model.repo))
        return list(dict.fromkeys(repos))

    def linked_repos(self) -> list[HubRepo]:
        """Return the repos of the job's hf:// links. A worker always downloads these."""
        datasets = filter(None, map(_HUB_LINK.match, self._dataset_sources()))
        loras = filter(None, map(_HUB_LINK.match, self._lora_sources()))
        repos = [HubRepo(match["repo"], is_dataset=True) for match in datasets]
        repos += [HubRepo(match["repo"]) for match in loras]
        return list(dict.fromkeys(repos))

    def _dataset_sources(self) -> list[str]:
        sources = []
        for dataset in self.process.datasets:
            sources += [dataset.folder_path, *dataset.control_folders, dataset.mask_path]
        return [source for source in sources if source]

    def _lora_sources(self) -> list[str]:
        if self.generation:
            loras = [source for entry in self.generation.entries for source in entry.source or []]
            return [*loras, *self.generation.controls]
        return [source for source in self.process.network.pretrained_lora_path if source]


def requested_services(params: Params, process: ProcessConfig) -> dict[consent.Service, bool | None]:
    """Return what a request says about each service. None means that it says nothing."""
    return {consent.WANDB: process.logging.use_wandb, consent.DISCORD: params.use_discord}


def _weight_sources(base: ModelConfig) -> list[str]:
    _, recovery_adapter = split_qtype(base.qtype or "")
    sources = (base.name_or_path, base.extras_name_or_path, base.assistant_lora_path, recovery_adapter)
    return [source for source in (*sources, base.low_noise_name_or_path) if source]
