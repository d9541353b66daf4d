"""Publishing one save to a Hub repo, from this computer.

Only the save, its previews and a new model card are sent. A private repo gets no more than a public one, since it may
be made public later.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lorapod.client.download import pull_saves
from lorapod.client.job_store import MIN_BYTES_PER_SECOND, JobStore
from lorapod.client.sync import wait
from lorapod.config.schema import SampleItem
from lorapod.core.advice import CONSOLE, INTERFACE_VARIABLE, option_name
from lorapod.core.errors import JobError
from lorapod.core.files import sha256
from lorapod.core.results import Result
from lorapod.core.units import format_count
from lorapod.core.validation import format_value
from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.formats.output_folder import parse_preview_key
from lorapod.formats.records import Save, SavedLora, StoredAttempt, StoredPreview
from lorapod.hub import lookups
from lorapod.report.push_to_hub import put_with_card, repo_location
from lorapod.report.summary import LoraFile, TrainingSummary
from lorapod.run_state.job_settings import JobSettings
from lorapod.run_state.saves import OwnRecords
from lorapod.stores.base import StoreLocation
from lorapod.stores.client import StoreClient

# The labels of the console's form.
REPO_LABEL = "Repository"
PUBLIC_LABEL = "Make it public"
REPLACE_LABEL = "Replace a LoRA of the same file name"


@dataclass(frozen=True, kw_only=True)
class Destination:
    """A repo to publish to, and what the user allows there."""

    location: StoreLocation  # `private` is false if the user accepts a public repo
    may_replace: bool  # a different LoRA of the same file name
    with_previews: bool
    retry_seconds: float


def check_repo(repo: str, store: StoreLocation, *, public: bool) -> StoreLocation:
    """Return the repo's location. Raise if nothing may be published there, or this computer has no token."""
    option = REPO_LABEL if _is_in_console() else option_name("repo", "--repo")
    location = repo_location(repo, private=not public)
    if location is None:
        raise JobError("invalid_request", f'{option} must have the form "owner/name", not {format_value(repo)}.')
    if store.kind == "hf" and store.root.lower() == location.root.lower():
        raise JobError(
            "invalid_request",
            f"{location.root} is the job's store, whose reports show your training images. Choose another {option}.",
        )
    require_account()
    return replace(location, is_seen_from_client=True)


def require_account() -> lookups.HubAccount:
    """Return the account of this computer's token, or raise if there is none."""
    account = lookups.account()
    if account is None:
        problem = "the Hub does not know this computer's" if lookups.authorization() else "this computer has none"
        raise JobError(
            "invalid_request",
            f"Publishing needs a Hugging Face token with write access, and {problem}. {_token_fix()}.",
        )
    return account


def publish_save(
    store: JobStore,
    records: OwnRecords,
    settings: JobSettings,
    loras: list[SavedLora],
    destination: Destination,
    *,
    folder: Path,
    on_file: Callable[[str], None],
) -> Result:
    """Download the LoRAs to `folder`, and push them with their model card in one commit."""
    settings = settings.with_weights(_without_folders)
    step = max(lora.step for lora in loras)
    paths = {lora.key: folder / lora.file for lora in loras}
    repo = StoreClient(destination.location, "", destination.retry_seconds)
    repo.min_bytes_per_second = MIN_BYTES_PER_SECOND
    try:
        _require_visibility(repo)
        pull_saves(store, [Save(step=step, loras=loras)], paths, folder, on_file)
        files = {lora.file: paths[lora.key] for lora in loras}
        with tempfile.TemporaryDirectory() as scratch:
            warnings = _check_other_loras(repo, files, Path(scratch), may_replace=destination.may_replace)
            previews = _previews_to_show(store, records, step) if destination.with_previews else []
            preview_paths = {preview.file: Path(scratch, preview.file) for preview in previews}
            found = store.get(preview_paths)
            previews = [preview for preview in previews if preview.file in found]
            files |= {preview.file: preview_paths[preview.file] for preview in previews}

            samples = [SampleItem(prompt=preview.prompt, literal=True) for preview in previews if preview.prompt]
            sample = settings.process.sample.model_copy(update={"samples": samples})
            summary = TrainingSummary(
                name=records.name,
                model=settings.model,
                process=settings.process.model_copy(update={"sample": sample}),
                steps=step,
                loras=[LoraFile(file=lora.file, expert=lora.expert, step=lora.step) for lora in loras],
                previews=previews,
                has_pairs=settings.has_pairs,
                uses_builtin_trainer=settings.uses_builtin_trainer,
            )
            on_file(f"to {destination.location.root}")
            wait(repo.prepare())
            is_public = wait(repo.is_public())
            warnings += wait(put_with_card(repo, files, summary))
    except JobError as error:
        raise _explained(error, repo) from None
    finally:
        wait(repo.close())

    url = f"{lookups.hub_url()}/{destination.location.root}"
    if not (is_public or destination.location.private):
        warnings.append(f"The repo already existed, and is still private. To make it public, open {url}/settings.")
    return {
        "status": "success",
        "job_name": records.name,
        "step": step,
        "repo": destination.location.root,
        "url": url,
        "private": not is_public,
        "files": list(files),
        "warnings": warnings,
    }


def _without_folders(source: str) -> str:
    """Keep only the last part of a local path for the model card. The rest often has the user's name."""
    return f"/path/to/{Path(source).name}" if source.startswith(("/", "~")) else source


def _require_visibility(repo: StoreClient) -> None:
    if repo.location.private and wait(repo.is_public()):
        raise JobError(
            "invalid_request",
            f"The repo {repo.location.root} is public, so anyone could download the LoRA. To publish it there, "
            f"{_how_to_allow('public', PUBLIC_LABEL)}.",
        )


def _check_other_loras(repo: StoreClient, files: dict[str, Path], scratch: Path, *, may_replace: bool) -> list[str]:
    """Raise if a different LoRA would be replaced without the user's consent. Return any warnings."""
    in_repo = [key for key in wait(repo.keys("")) if key.endswith(".safetensors")]
    copies = {key: scratch / key for key in in_repo if key in files}
    different = [key for key in wait(repo.get(copies)) if sha256(copies[key]) != sha256(files[key])]
    if different and not may_replace:
        raise JobError(
            "conflict",
            f"{repo.location.root} already has a different {different[0]}, so nothing was published. Choose another "
            f"repo, or {_how_to_allow('replace', REPLACE_LABEL)}.",
        )
    warnings = [f"A different {key} was replaced. It is still in the repo's history." for key in different]
    others = [key for key in in_repo if key not in files]
    if others:
        count = format_count(len(others), "other LoRA file")
        warnings.append(f"The repo also has {count}, such as {others[0]}. They were kept.")
    return warnings


def _previews_to_show(store: JobStore, records: OwnRecords, step: int) -> list[StoredPreview]:
    """Return the step's previews, unless they were made from images. A prompt that may be a caption is left empty."""
    authors = [attempt for attempt in records.claims if attempt.from_step < step]
    if not (authors or records.result):
        return []
    settings = store.read_settings(replace(records, claims=authors))
    if settings.previews_have_inputs:  # Such a preview is a near copy of its input, which by default is the dataset's.
        return []

    prompts = dict(enumerate(authors[-1].prompts)) if authors and settings.has_own_prompts else {}
    disowned = {key for attempt in records.claims for key in attempt.disowned_previews}
    drift_indexes = _drift_indexes(records, authors)
    by_index = {}
    for key in sorted(set(store.keys("samples")) - disowned):
        slot = parse_preview_key(key)
        if slot and slot[0] == step and slot[1] not in drift_indexes:
            by_index[slot[1]] = StoredPreview(file=key, step=step, prompt=prompts.get(slot[1], ""))
    return list(by_index.values())


def _drift_indexes(records: OwnRecords, authors: list[StoredAttempt]) -> set[int]:
    """Return the position of the default drift preview, if there is one. It is rough, and shows another subject."""
    if authors:
        return {index for index, prompt in enumerate(authors[-1].prompts) if prompt == DRIFT_PROMPT}
    samples = records.result.samples if records.result else []
    slots = [parse_preview_key(sample.file) for sample in samples if sample.prompt == DRIFT_PROMPT]
    return {index for _, index in filter(None, slots)}


def _explained(error: JobError, repo: StoreClient) -> JobError:
    """Word a failure of the repo for someone who publishes. Any other error is returned as it is."""
    failure = repo.failure
    if failure is None:
        return error
    fix = "Check the network, and try again"
    if failure.fix and failure.cause.startswith("HTTP"):
        fix = f"Check the repo's name and its owner's storage quota. The token needs write access to it. {_token_fix()}"
    elif failure.fix:
        fix = failure.fix
    return JobError("store", f"Nothing was published to {repo.location.root} ({failure.cause}). {fix}.")


def _is_in_console() -> bool:
    return os.environ.get(INTERFACE_VARIABLE) == CONSOLE


def _how_to_allow(option: str, label: str) -> str:
    if _is_in_console():
        return f'tick "{label}"'
    return f"pass {option_name(f'{option}=True', f'--{option}')}"


def _token_fix() -> str:
    how = "enter it under Keys" if _is_in_console() else "set it as HF_TOKEN or with `lorapod init`"
    return f"Create one at {lookups.TOKENS_PAGE}, and {how}"
