"""What the param `from_lora` names, and which of the adapter's settings a request leaves to that file."""

import os
from pathlib import PurePath
from urllib.parse import quote

from lorapod.config.checks import trained_experts
from lorapod.config.expert_names import noise_level_named, partner_name
from lorapod.config.request import Params
from lorapod.config.schema import ProcessConfig
from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.core.hub_files import MAIN, hub_file_of
from lorapod.core.urls import is_link, label
from lorapod.models import Model


def lora_sources(params: Params, model: Model, process: ProcessConfig) -> list[str]:
    """Return `from_lora` as `pretrained_lora_path` takes it: Hub files as hf:// links, and a pair high noise first."""
    sources = [_hub_link(source) or source for source in params.from_lora or []]
    if len(model.experts) == 1:
        return sources
    levels = [noise_level_of(source) for source in sources]
    if levels == ["low", "high"]:
        return sources[::-1]
    if levels not in (["high"], ["low"]):
        return sources
    (source,) = sources
    if is_link(source):
        if [expert.name for expert in trained_experts(model, process)] == [f"{levels[0]}_noise"]:
            return sources
        raise JobError(
            "invalid_request",
            f"{param_name('from_lora')} ({label(source)}) is named as the {levels[0]}-noise file of a pair. Give both "
            "files. To start both experts from one file, give it twice.",
        )
    path = PurePath(source)
    partner = source.removesuffix(path.name) + partner_name(path.name)
    return [source, partner] if levels == ["high"] else [partner, source]


def given_network_keys(params: Params) -> set[str]:
    """Return the keys of `network` that the request sets itself, rather than through the preset."""
    keys = {key for key, value in ((params.config or {}).get("network") or {}).items() if value is not None}
    if params.network_type:
        keys.add("type")
    if params.lora_rank:
        keys |= {"linear", "lokr_full_rank"}  # a LoKr with a rank is not of full rank
    return keys


def has_open_network(params: Params, process: ProcessConfig) -> bool:
    """Tell whether a starting LoRA may still change the adapter's kind, rank or factor."""
    network = process.network
    needed = {"type", "linear", "lokr_factor", "lokr_full_rank"} if network.is_lokr else {"type", "linear"}
    return any(network.pretrained_lora_path) and not needed <= given_network_keys(params)


def _hub_link(source: str) -> str | None:
    """Return the hf:// link of a file on the Hub. A name that starts with a folder here is a mistyped path."""
    file = hub_file_of(source)
    if file is None or (not is_link(source) and os.path.lexists(source.partition("/")[0])):
        return None
    revision = "" if file.revision == MAIN else f"@{quote(file.revision, safe='')}"
    return f"hf://{file.repo}{revision}/{file.path}"


def noise_level_of(source: str) -> str | None:
    """Return "high" or "low" if the name of a LoRA's file has just one of these words."""
    return noise_level_named(PurePath(source.partition("?")[0]).name)
