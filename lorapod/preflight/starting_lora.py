"""Checking the LoRA that a job starts from, and taking the adapter's kind and rank from it."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorapod.config.checks import is_stock
from lorapod.config.from_lora import given_network_keys
from lorapod.config.job_file import parse_process
from lorapod.core import urls
from lorapod.core.errors import JobError
from lorapod.core.redact import hf_token
from lorapod.core.settings import Settings
from lorapod.formats.lora_check import CheckedLora, check_lora
from lorapod.formats.lora_file import pretrained_files, pretrained_sources, source_name, starting_error
from lorapod.formats.peft_config import header_with_config
from lorapod.formats.safetensors_header import Header, HeaderError
from lorapod.formats.starting_network import network_values
from lorapod.models import Expert
from lorapod.planning.job_plan import transformer_config
from lorapod.preflight.dataset import with_pretrained
from lorapod.preflight.plan import local_weights, remote_files
from lorapod.preflight.validate import CheckedJob, check_request
from lorapod.sources.folder import SourceError


class _UnreadableHereError(Exception):
    """A file that a worker may still be able to read. The text follows the file's name."""


async def with_starting_lora(
    settings: Settings,
    job: CheckedJob,
    folder: Path,
    stop: asyncio.Event,
    *,
    runs_elsewhere: bool = False,
    may_resume: bool = False,
) -> tuple[CheckedJob, list[str]]:
    """Check the starting LoRA's header. Return the job with the network that follows from it, and warnings.

    That network is also written into the job's params, so that every later reader of the request knows it. Of a link,
    only the header is read, but a file in a bucket is downloaded into `folder`.
    """
    sources = pretrained_sources(job.model, job.process)
    if not (sources and settings.uses_builtin_trainer):
        return job, []
    headers: dict[str, Header] = {}
    for source in dict.fromkeys(sources.values()):
        try:
            headers[source] = await _read_header(settings, source, folder / str(len(headers)), stop, runs_elsewhere)
        except _UnreadableHereError as cause:
            return job, [unchecked_warning(job, f"{source_name(source)} {cause}")]

    config = await asyncio.to_thread(_known_config, settings, job)
    loras = {
        expert: check_lora(source_name(source), headers[source], job.model, expert, config, may_resume=may_resume)
        for expert, source in sources.items()
    }
    network = job.process.network
    if job.params.lora_rank:  # it also counts if the file turns out to be a LoKr
        network = network.model_copy(update={"lokr_full_rank": False})
    # `pretrained_lora_path` never lowers the preset's rank, which is in the fingerprints of stored jobs.
    least_rank = 1 if job.params.from_lora else network.lora_rank
    values = network_values(job.model, network, given_network_keys(job.params), loras.values(), least_rank)
    return _with_network(settings, job, values), _warnings(job, loras)


async def with_local_lora(job: CheckedJob, folder: Path, stop: asyncio.Event) -> CheckedJob:
    """Download the starting LoRA into `folder`, if it is a link. Raise unless each trained expert has a whole file."""
    block = await with_pretrained(job.block, folder, stop)
    process = parse_process(block)
    pretrained_files(job.model, process)
    return replace(job, block=block, process=process)


def unchecked_warning(job: CheckedJob, reason: str) -> str:
    return (
        f"The starting LoRA is not checked until the worker reads it, so the quote assumes rank "
        f"{job.process.network.lora_rank}. {reason.rstrip('.')}."
    )


async def _read_header(
    settings: Settings, source: str, folder: Path, stop: asyncio.Event, runs_elsewhere: bool
) -> Header:
    scheme = urls.scheme_of(source)
    if scheme == "store":
        raise _UnreadableHereError("is in the job's store")
    if scheme == "s3":
        try:
            block = await with_pretrained({"network": {"pretrained_lora_path": source}}, folder, stop)
        except JobError:
            raise _UnreadableHereError("cannot be read with this machine's keys") from None
        source = block["network"]["pretrained_lora_path"]
    if urls.is_link(source):
        return await asyncio.to_thread(_remote_header, settings, source, runs_elsewhere)
    return await asyncio.to_thread(header_with_config, Path(source))


def _remote_header(settings: Settings, link: str, runs_elsewhere: bool) -> Header:
    # The HTTP library is slow to import.
    from lorapod.sources.public_transport import PrivateAddressError
    from lorapod.sources.safetensors_header import fetch_header
    from lorapod.sources.web import UnreachableLinkError

    try:
        return fetch_header(link, hub_token=hf_token(), allow_private=settings.allow_private_urls).header
    except (HeaderError, SourceError) as error:
        if isinstance(error, UnreachableLinkError) or (runs_elsewhere and isinstance(error, PrivateAddressError)):
            raise _UnreadableHereError(str(error)) from None
        raise starting_error(source_name(link), str(error)) from None


def _known_config(settings: Settings, job: CheckedJob) -> Mapping[str, Any] | None:
    """Return the transformer's config, or None for a fine-tune whose config cannot be read yet."""
    weights: dict[str, Path] = {}
    with contextlib.suppress(JobError):  # a folder that only a worker has; its absence is reported elsewhere
        weights = local_weights(settings, job)
    if "transformer" in weights or is_stock(job.model, job.process.model):
        return transformer_config(job.model, weights)
    with contextlib.suppress(JobError):  # the base model's own check reports this
        files, _ = remote_files(settings, job)
        if "transformer" in files:
            return files["transformer"].config(job.model)
    return None


def _with_network(settings: Settings, job: CheckedJob, values: dict[str, Any]) -> CheckedJob:
    config = job.params.config or {}
    network = (config.get("network") or {}) | values
    params = job.params.model_copy(update={"config": config | {"network": network}})
    warnings = check_request(settings, job.model, params, job.name, job.redactor).warnings  # some depend on the rank
    block = job.block | {"network": job.block["network"] | values}
    return replace(job, params=params, block=block, process=parse_process(block), warnings=warnings)


def _warnings(job: CheckedJob, loras: Mapping[Expert, CheckedLora]) -> list[str]:
    warnings = [warning for lora in loras.values() for warning in lora.warnings]
    first, *others = loras.values()
    is_one_source = len(job.process.network.pretrained_lora_path) == 1
    if others and is_one_source and first.is_shared and first.name == others[0].name:
        warnings.append(
            f"Both experts start from {first.name}. If it is one file of a pair, give both files, high noise first."
        )
    return list(dict.fromkeys(warnings))
