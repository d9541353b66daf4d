"""The offer for a job on this computer."""

import logging
from pathlib import Path
from typing import Any

from lorapod.bootstrap import trainer
from lorapod.client.offer import Offer
from lorapod.client.offers.draft import Quotable, TrainingDraft, describe_gpus
from lorapod.client.offers.trigger_word import require_prompt_words
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.core.advice import Advice, param_name
from lorapod.core.errors import JobError
from lorapod.hardware.device import choose_device, require_training_system
from lorapod.hardware.machine import this_machine
from lorapod.runpod_api.price import NoPriceError, find_price
from lorapod.stores.url import choose_store

log = logging.getLogger(__name__)


def local_offer(services: Services, request: dict[str, Any], out: Path | str | None, questions: Questions) -> Offer:
    """Check and quote a job for this computer. With no store, the output folder serves as one."""
    require_training_system()
    draft = TrainingDraft(services.settings, request, out, None)
    draft.check_model_files({})
    draft.read_dataset()
    job = draft.job
    try:
        device, device_warnings = choose_device(job.model, job.process)
    except JobError as error:
        raise error.followed_by(f"To rent a GPU, {Advice.RENT_A_GPU}.") from None
    draft.warnings += device_warnings
    draft.warn_about_services({})
    store_location = choose_store(services.settings, job.name, job.params.store, None)
    store = StoreAccess(url=str(store_location or draft.out))
    require_prompt_words(services, draft, store, questions)
    if services.settings.uses_builtin_trainer:
        draft.warnings += install_warnings()
    return offer_here(services, draft, device, store, job.params.usd_per_hour)


def install_warnings() -> list[str]:
    """Say that the job first installs the trainer's packages, if it does."""
    if trainer.is_installed():
        return []
    log.warning("%s", trainer.install_notice())  # a program may never look at the offer
    return [trainer.install_notice()]


def offer_here(
    services: Services, draft: Quotable, device: str, store: StoreAccess, usd_per_hour: float | None
) -> Offer:
    """Quote a checked request on one of this computer's devices. `usd_per_hour` is the request's."""
    machine = this_machine(device)
    plan_result = draft.quote(machine, _local_price(services, draft, usd_per_hour))
    hardware = f"this computer ({describe_gpus(machine.gpu.name, machine.gpu_count)})"
    return draft.offer(plan_result, store, where="local", hardware=hardware)


def _local_price(services: Services, draft: Quotable, usd_per_hour: float | None) -> tuple[float | None, str | None]:
    """Return this computer's dollars per hour and their source. Only a job with a spending cap must have a price."""
    try:
        price = find_price(services.settings, 1, usd_per_hour)
    except NoPriceError:
        if draft.max_cost_usd:
            cap = param_name("max_cost_usd")
            raise JobError(
                "invalid_request",
                f"{cap} needs an hourly price, and none is set for this computer. Remove {cap}, or set "
                "LORAPOD_USD_PER_HOUR.",
            ) from None
        return None, None
    return price.usd_per_hour, price.source
