"""A job for a rented pod."""

import contextlib
import math
from pathlib import Path
from typing import Any

from lorapod.client.container import require_image, weights_gb
from lorapod.client.offer import Offer
from lorapod.client.offers.draft import Draft
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.services import Services
from lorapod.client.store_access import access_to, offered_store, workers_settings
from lorapod.config.checks import is_stock
from lorapod.core.advice import Advice
from lorapod.core.errors import JobError
from lorapod.core.settings import PARAM_PREFIX, Settings
from lorapod.core.units import duration
from lorapod.hardware.machine import named_machine
from lorapod.hub import lookups
from lorapod.runpod_api.catalog import card_of, find_gpu, hourly
from lorapod.runpod_api.rest import GpuType

AUTO = "auto"
_MOST_AUTO = 3  # cards, so that one that is sold out does not end the job
_Choice = tuple[GpuType, dict[str, Any]]  # with the `plan` action's result for it


def pod_offer(services: Services, request: dict[str, Any], out: Path | str | None, options: RunPodOptions) -> Offer:
    forced = {k.removeprefix(PARAM_PREFIX).lower(): v for k, v in options.env.items() if k.startswith(PARAM_PREFIX)}
    draft = Draft(services.settings, request, out, forced)
    draft.read_dataset()
    image = options.image if options.template else require_image(options.image)
    choices = _choose(draft, services.rest.gpu_types(), options)
    chosen = forced.get("store") or draft.job.params.store or services.settings.store
    store = access_to(services, chosen or offered_store(), options.network_volume)
    workers_settings(store.url, options.env)  # raises for keys that would not last
    Settings.from_env({k: v for k, v in options.env.items() if "{{" not in v})  # and for a bad setting
    _check_weights(draft, options)
    quoted, count = choices[0][1], f"{options.gpu_count} x " if options.gpu_count > 1 else ""
    if (limit := options.limit_seconds) and quoted["quote"]["seconds"] > limit:
        draft.warnings.append(f"The pod ends after {duration(limit)}, before the job: raise runpod.terminate_after.")
    cards = ", else ".join(f"{count}{gpu.id} at ${each['quote']['usd_per_hour']:.2f} an hour" for gpu, each in choices)
    resolved = options.model_copy(update={"gpu": [gpu.id for gpu, _ in choices], "image": image})
    return draft.offer(
        quoted, store, where="pod", hardware=f"a pod: {cards}", is_new_store=not chosen, runpod=resolved.model_dump()
    )


def _choose(draft: Draft, catalog: list[GpuType], options: RunPodOptions) -> list[_Choice]:
    if [name.lower() for name in options.gpu] in ([], [AUTO]):
        if cheapest := _cheapest(draft, catalog, options):
            return cheapest
        fix = "raise max_price_per_gpu_hour" if options.max_price_per_gpu_hour else "lower resolution or num_frames"
        raise JobError("invalid_request", f"RunPod has no card that fits this job at that price: {fix}.")
    choices, problems = [], []
    for gpu in {found.id: found for found in (find_gpu(catalog, name) for name in options.gpu)}.values():
        try:
            choices.append((gpu, _quote(draft, gpu, options)))
        except JobError as error:
            problems.append(str(error))
    if choices:
        draft.warnings += problems
        return choices
    fitting = next((gpu for gpu, _ in _cheapest(draft, catalog, options)), None)
    other = f" The cheapest that fits is the {fitting.id}: {Advice.CHOOSE_ANY_GPU}." if fitting else ""
    raise JobError("invalid_request", " ".join(problems) + other)


def _cheapest(draft: Draft, catalog: list[GpuType], options: RunPodOptions) -> list[_Choice]:
    choices: list[_Choice] = []
    for gpu in sorted(filter(card_of, catalog), key=lambda gpu: hourly(gpu, options.cloud) or math.inf):
        with contextlib.suppress(JobError):
            choices.append((gpu, _quote(draft, gpu, options)))
        if len(choices) == _MOST_AUTO:
            break
    return choices


def _quote(draft: Draft, gpu: GpuType, options: RunPodOptions) -> dict[str, Any]:
    """Raises if the card is not to be had, too dear or too small."""
    price, card, ceiling = hourly(gpu, options.cloud), card_of(gpu), options.max_price_per_gpu_hour
    if price is None or card is None:
        raise JobError("invalid_request", f"The {gpu.id} is not offered in RunPod's {options.cloud} cloud.")
    if ceiling and price > ceiling:
        raise JobError(
            "invalid_request", f"The {gpu.id} costs ${price:.2f} an hour, above the ceiling of ${ceiling:.2f}."
        )
    return draft.quote(named_machine(card, options.gpu_count), (price * options.gpu_count, "runpod_catalog"))


def _check_weights(draft: Draft, options: RunPodOptions) -> None:
    """A pod has no cached model, so without a volume it is sure to download them."""
    model = draft.job.model
    if not is_stock(model, draft.job.process.model) or f"{PARAM_PREFIX}MODEL_PATH" in options.env:
        return
    when = "only the first job on the volume needs it" if options.network_volume else "every pod needs it"
    draft.warnings.append(
        f"The quote includes a download of {weights_gb(model):.0f} GB of weights ({when}), but not the pod's start."
    )
    if model.gated and not (options.network_volume or options.template or "HF_TOKEN" in options.env):
        with contextlib.suppress(JobError):  # if the Hub is not to be reached from here, the pod will tell
            if not lookups.may_download(model.repo):
                draft.warnings.append(
                    f"{model.repo} is gated, and HF_TOKEN does not open it, so the job will fail unless the bundle "
                    f"repo has it: accept its terms at {lookups.hub_url()}/{model.repo}, and set a token of that "
                    "account."
                )
