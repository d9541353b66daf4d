"""A `caption` request from the user's dataset to the caption files."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapod.client.captioning.draft import CaptionDraft
from lorapod.client.captioning.places import EndpointPlace, LocalPlace, OnPhase
from lorapod.client.defaults import with_defaults
from lorapod.client.offers.draft import require_writable
from lorapod.client.questions import AssumedAnswers
from lorapod.client.services import Services
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.results import Result, error_from, with_metadata
from lorapod.core.settings import absolute_path
from lorapod.core.units import format_count


@dataclass(frozen=True, kw_only=True)
class CaptionOffer:
    """What is about to be captioned. Nothing has been sent or billed yet.

    Attributes:
        count: The number of items that get a caption.
        replaced: How many of those have one already.
        folders: Where the captions are written.
        hardware: A description of the machine, to show to the user.
        quote: The estimated `seconds` and `usd`, or None on this computer.
        max_cost_usd: The spending cap, or None on this computer.
        warnings: Sentences to read first.
    """

    count: int
    replaced: int
    folders: list[Path]
    hardware: str
    quote: dict[str, Any] | None
    max_cost_usd: float | None
    warnings: list[str]


def caption_dataset(
    services: Services,
    request: dict[str, Any],
    *,
    endpoint: str | None,
    pod: str | None,
    out: Path | str | None,
    overwrite: bool,
    confirm: Callable[[CaptionOffer], None],
    on_phase: OnPhase,
) -> Result:
    """Do the work of `Client.caption`."""
    if pod:
        raise JobError(
            "invalid_request",
            f"Captions alone cannot be written on a pod. {Advice.CAPTION_ELSEWHERE} Or train on a pod with "
            "--caption missing, which returns the captions with the LoRA.",
        )
    request = {key: value for key, value in request.items() if key != "runpod"} | {"action": "caption"}
    forced_model = services.settings.forced_params.get("model")
    request = with_defaults(services, request, AssumedAnswers(), endpoint=endpoint, forced_model=forced_model)
    with tempfile.TemporaryDirectory(prefix="lorapod-", ignore_cleanup_errors=True) as folder:
        scratch = absolute_path(folder)
        draft = CaptionDraft(services.settings, request, scratch, out, overwrite=overwrite)
        result: Result = {"status": "success", "captions": {}, "finished": True, "stop_reason": "completed"}
        if draft.count:
            place = EndpointPlace(services, draft, endpoint) if endpoint else LocalPlace(services, draft, scratch)
            offer = CaptionOffer(
                count=draft.count,
                replaced=draft.replaced,
                folders=draft.folders,
                hardware=place.hardware,
                quote=place.quote,
                max_cost_usd=place.max_cost_usd,
                warnings=list(draft.warnings),
            )
            confirm(offer)
            for caption_folder in draft.folders:
                require_writable(caption_folder)
            result = place.run(on_phase)
        if result["status"] == "error":
            raise error_from(result)
        captions = draft.write(result["captions"])
    if result["finished"] and len(captions) < draft.count:
        items = format_count(draft.count - len(captions), "item")
        draft.warnings.append(f"{items} got no new caption. Run `lorapod inspect`.")
    # The worker's warnings are about the small copies, and not about the user's files.
    folders = list(map(str, draft.folders))
    result = with_metadata(result, draft.job.params.metadata)
    return result | {"captions": captions, "kept": draft.kept, "folders": folders, "warnings": draft.warnings}
