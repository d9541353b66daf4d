"""The offer for a job on a rented pod."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorapod.client import stock_image
from lorapod.client.container import disk_gb, weights_gb
from lorapod.client.credentials import WorkerKeys, is_secret_reference
from lorapod.client.drivers.pod_create import pod_keys
from lorapod.client.job_needs import JobNeeds
from lorapod.client.offer import Offer
from lorapod.client.offers.default_cap import set_default_cap
from lorapod.client.offers.draft import Quotable, TrainingDraft, request_settings
from lorapod.client.offers.hub_access import check_hub_access
from lorapod.client.offers.pod_gpus import QuotedGpu, cheapest_and_fastest, choose_gpus
from lorapod.client.offers.quote_range import with_range
from lorapod.client.offers.trigger_word import require_prompt_words
from lorapod.client.pod_options import RunPodOptions
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.client.stock_image import own_image
from lorapod.client.store_access import StoreAccess
from lorapod.client.store_choice import default_store_url, resolve_store
from lorapod.config.checks import is_stock
from lorapod.core.settings import Settings, read_forced_params
from lorapod.core.units import format_duration
from lorapod.preflight.plan import with_file_sizes


def pod_offer(
    services: Services, request: dict[str, Any], out: Path | str | None, options: RunPodOptions, questions: Questions
) -> Offer:
    """Check and quote a job for a pod. The quote is for the first GPU to be tried, and has the range over all."""
    (offer,) = _offers(
        services, request, out, options, questions, lambda draft: [choose_gpus(services, draft, options)]
    )
    return offer


def pod_choices(
    services: Services, request: dict[str, Any], out: Path | str | None, options: RunPodOptions, questions: Questions
) -> list[Offer]:
    """Return the offers of the cheapest pod and of the fastest, or one offer if they are the same."""
    return _offers(
        services, request, out, options, questions, lambda draft: cheapest_and_fastest(services, draft, options)
    )


def _offers(
    services: Services,
    request: dict[str, Any],
    out: Path | str | None,
    options: RunPodOptions,
    questions: Questions,
    gpu_lists: Callable[[TrainingDraft], list[list[QuotedGpu]]],
) -> list[Offer]:
    """Return an offer for each list of GPUs to try. The dataset is read and packed once for all of them."""
    forced_params = read_forced_params(options.env)
    draft = TrainingDraft(services.settings, request, out, forced_params)
    draft.check_model_files(options.env)
    draft.read_dataset()
    store, is_new_store = choose_pod_store(services, options, draft.job.params.store)
    require_prompt_words(services, draft, store, questions)
    draft.warn_about_services(options.env)
    return offers_on_pods(services, draft, options, store, lambda: gpu_lists(draft), is_new_store=is_new_store)


def choose_pod_store(services: Services, options: RunPodOptions, requested_url: str | None) -> tuple[StoreAccess, bool]:
    """Return the store for a job on a pod, and whether it is the default Hub repo because none was set."""
    url = read_forced_params(options.env).get("store") or requested_url or services.settings.store
    return resolve_store(services, url or default_store_url(), options.network_volume), not url


def offers_on_pods(
    services: Services,
    draft: Quotable,
    options: RunPodOptions,
    store: StoreAccess,
    gpu_lists: Callable[[], list[list[QuotedGpu]]],
    *,
    is_new_store: bool,
) -> list[Offer]:
    """Return an offer for each list of GPUs to try, with its keys and its cap."""
    image = options.image if options.template else own_image(options.image, services.settings.image)
    draft.installs_on_worker = not (image or options.template)
    # A setting that the pod would refuse is refused here, where it costs nothing.
    Settings.from_env({name: value for name, value in options.env.items() if not is_secret_reference(value)})
    return [_offer(services, draft, gpus, options, image, store, is_new_store=is_new_store) for gpus in gpu_lists()]


def _offer(
    services: Services,
    draft: Quotable,
    gpus: list[QuotedGpu],
    options: RunPodOptions,
    image: str | None,
    store: StoreAccess,
    *,
    is_new_store: bool,
) -> Offer:
    needed_ram_gb = max(gpu.ram_gb_per_gpu(options.gpu_count) for gpu in gpus)
    resolved: dict[str, object] = {
        "gpu": [gpu.id for gpu in gpus],
        "image": image,
        "min_ram_per_gpu_gb": max(needed_ram_gb, options.min_ram_per_gpu_gb or 0) or None,
    }
    model = with_file_sizes(draft.model, draft.model_files)
    if disk_gb(model) > disk_gb(draft.model) and not options.container_disk_gb:
        resolved["container_disk_gb"] = disk_gb(model) + (stock_image.DISK_GB if draft.installs_on_worker else 0)
    offer = draft.offer(
        with_range([gpu.plan_result for gpu in gpus]),
        store,
        where="pod",
        hardware="a pod: " + ", else ".join(gpu.describe(options.gpu_count) for gpu in gpus),
        is_new_store=is_new_store,
        runpod=options.model_copy(update=resolved).model_dump(),
    )

    limit_seconds = options.limit_seconds
    if limit_seconds and gpus[0].seconds > limit_seconds:
        offer.warnings.append(
            f"The pod's time limit of {format_duration(limit_seconds)} is shorter than the job is expected to take. "
            "Raise runpod.terminate_after."
        )
    if not options.template:  # Its variables are not known here.
        offer.worker_settings = request_settings(options.env)

    job = JobNeeds.of(offer.sent, options.env)
    keys = pod_keys(job, store.url)
    offer.keys = keys.reasons
    offer.warnings += _download_warnings(job, options, installs=draft.installs_on_worker) + _check_hub_access(
        services, job, keys, options
    )
    set_default_cap(offer, [(gpu.seconds, gpu.usd_per_hour) for gpu in gpus])
    return offer


def _download_warnings(job: JobNeeds, options: RunPodOptions, *, installs: bool) -> list[str]:
    """Warn about the download of the stock weights. A pod has no cached model, so without a volume it needs one."""
    if not is_stock(job.model, job.process.model):
        return []
    when = "only for the first job on the volume" if options.network_volume else "for every new pod"
    work = f"downloading {weights_gb(job.model):.0f} GB of weights"
    if installs:
        work += " and installing the trainer"
    return [f"The quote includes {work}, which is needed {when}. The time that the pod takes to start is not included."]


def _check_hub_access(services: Services, job: JobNeeds, keys: WorkerKeys, options: RunPodOptions) -> list[str]:
    if options.template:  # It may bring a token of its own.
        return []
    cache = None
    if options.network_volume:
        cache = "the network volume"
    elif options.start_command:
        cache = "the pod, after its start_command,"
    return check_hub_access(services, job, keys.env | options.env, cache=cache, token_fix="Set HF_TOKEN to")
