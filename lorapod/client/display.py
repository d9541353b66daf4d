"""The text that the command line and the console show for an offer and a status."""

from collections.abc import Sequence

from lorapod.client.credentials import describe_keys
from lorapod.client.offer import Offer
from lorapod.client.offers.draft import describe_gpus
from lorapod.client.offers.quote_range import describe_range, format_estimate
from lorapod.client.status import Status
from lorapod.core.results import Result
from lorapod.core.units import format_bytes, format_count, format_duration, format_usd
from lorapod.models import Model
from lorapod.models.default_jobs import DEFAULT_JOBS, QUOTED_GPU

_QUOTE_BASES = {"arithmetic": "calculated, not measured", "measurement": "from earlier jobs on this GPU type"}
_PHASE_LABELS = {
    "store": "Opening the store",
    "dataset": "Checking the dataset",
    "weights": "Getting the model",
    "installing": "Installing the trainer",
    "captioning": "Writing captions",
    "restoring": "Looking for a checkpoint",
    "starting": "Starting the trainer",
    "encoding": "Encoding the dataset",
    "loading": "Loading the model",
    "previews": "Generating previews",
}
CAPTION_PHASE_LABELS = {
    "queued": "Waiting for a worker",
    "dataset": "Sending the pictures",
    "weights": "Downloading the caption model",
    "installing": "Installing the trainer",
    "captioning": "Writing captions",
}
_GENERATE_PHASE_LABELS = _PHASE_LABELS | {
    "inputs": "Fetching the LoRAs and images",
    "starting": "Starting",
    "encoding": "Encoding the prompts",
    "uploading": "Storing the pictures",
}
_GPU_ROWS = ("Runs on", "Quote", "Range", "Cap")


def describe_quote(quote: dict[str, object]) -> str:
    """Describe a quote's time, cost and basis, as in "about 12 min and $0.80 (calculated, not measured)"."""
    seconds = quote["seconds"]
    assert isinstance(seconds, int | float)
    if not seconds:
        return "no time and no cost"
    text = _describe_time(seconds)

    usd = quote["usd"]
    if isinstance(usd, float):
        text += f" and {format_usd(usd)}"
    basis = _QUOTE_BASES.get(str(quote.get("basis")))
    if basis:
        text += f" ({basis})"
    return text


def describe_default_job(model: Model, kind: str) -> str:
    """Describe the price of the default job in which a model learns this kind, and the VRAM that it needs."""
    job = DEFAULT_JOBS[model.key, kind]
    return f"about {format_usd(job.usd)} on an {QUOTED_GPU}, or your own GPU with {job.min_vram_gb} GB"


def count_pictures(count: int) -> str:
    return format_count(count, "picture")


def offer_rows(offer: Offer) -> dict[str, str]:
    """Return the labels and texts of the table that a user sees before confirming a job."""
    rows = {"Job": f"{offer.name} ({offer.model}, {offer.steps:,} steps)"}
    if offer.action == "generate":
        rows = {"Job": f"{count_pictures(offer.steps)} with {offer.model}"}
        rows["LoRA"] = ", and ".join(offer.loras) or "none"
        if offer.upload_bytes:
            rows["LoRA"] += f" ({format_bytes(offer.upload_bytes)} to send)"
    if offer.stored_result:
        return rows | {"Store": offer.store.url, "Output": str(offer.out / offer.name)}
    if offer.dataset:
        rows["Dataset"] = format_count(offer.dataset["count"], "item")
        if offer.dataset["skipped"]:
            rows["Dataset"] += f", {format_count(len(offer.dataset['skipped']), 'file')} skipped"
        if offer.upload_bytes:
            rows["Dataset"] += f", {format_bytes(offer.upload_bytes)} to send"
    rows["Runs on"] = offer.hardware
    if offer.store.url != str(offer.out) and (offer.action == "train" or offer.costs_money):
        rows["Store"] = offer.store.url
        if offer.is_new_store:
            rows["Store"] += " (no store was set, so this private Hugging Face repo is used)"
    if offer.costs_money:
        rows["Keys sent"] = describe_keys(offer.keys)
    rows["Output"] = str(offer.out / offer.name)
    rows["Quote"] = describe_quote(offer.quote)
    quote_range = describe_range(offer.quote)
    if quote_range:
        rows["Range"] = quote_range
    if offer.max_cost_usd:
        rows["Cap"] = format_usd(offer.max_cost_usd)
    if offer.has_default_cap:
        rows["Cap"] += " (chosen from the quote, because no cap was set)"
    return rows


def shared_rows(offer: Offer) -> dict[str, str]:
    """Return those of an offer's rows that do not depend on its GPU."""
    return {label: text for label, text in offer_rows(offer).items() if label not in _GPU_ROWS}


def choice_rows(offers: Sequence[Offer]) -> list[list[str]]:
    """Return the rows of a table that compares pods. Each has a label, and then a text for each offer."""
    columns = {
        "GPU": [describe_gpus(offer.runpod["gpu"][0], offer.runpod["gpu_count"]) for offer in offers],
        "Price": [f"{format_usd(offer.quote['usd_per_hour'])} an hour" for offer in offers],
        "Time": [_describe_time(offer.quote["seconds"]) for offer in offers],
        "Cost": [f"about {format_usd(offer.quote['usd'])}" for offer in offers],
        "Cap": [format_usd(offer.max_cost_usd or 0) for offer in offers],
        "Estimate": [_QUOTE_BASES[offer.quote["basis"]] for offer in offers],
        "If sold out": [" or ".join(offer.runpod["gpu"][1:]) for offer in offers],
    }
    return [[label, *texts] for label, texts in columns.items() if any(texts)]


def _describe_time(seconds: float) -> str:
    return f"about {format_estimate(seconds)}"


def activity(status: Status) -> str:
    """Return a short label for what the job is doing, such as "Queued" or "Loading the model"."""
    if status.state == "running" and status.phase:
        labels = _GENERATE_PHASE_LABELS if status.action == "generate" else _PHASE_LABELS
        return labels.get(status.phase, status.phase.capitalize())
    if status.has_ended and status.restarted_pods:
        return "Recovering its LoRA"
    return status.state.capitalize()


def describe_cost(status: Status) -> str | None:
    """Describe what the job has cost, or return None if that is not known."""
    if status.usd is None:
        return None
    if status.has_ended:
        return format_usd(status.usd)
    return f"{format_usd(status.usd)} so far"


def store_warning(status: Status) -> str | None:
    """Say that the store has fallen behind the job, or return None while it keeps up."""
    if not status.unstored_seconds:
        return None
    stored = f"Its newest save is of step {status.stored_step:,}." if status.stored_step else "It has no save yet."
    return f"The store is not taking the job's files. {stored} If that lasts, the job stops."


def other_recommended_step(result: Result) -> int | None:
    """Return the step of a result's recommended save, unless its `loras` are that save."""
    step: int | None = result.get("recommended_step")
    steps_of_loras = {lora.get("step") or result["steps_done"] for lora in result["loras"]}
    return None if step in steps_of_loras else step


def describe_kept_pods(status: Status) -> str | None:
    """Say that stopped pods are kept and what they cost, or return None if there are none."""
    if not status.kept_pods:
        return None
    if status.restarted_pods:
        return f"Pod {', '.join(status.restarted_pods)} is running again to upload its saves, and is billed meanwhile."
    text = f"Pod {', '.join(status.kept_pods)} is stopped and kept, because it may hold the only copy of a LoRA."
    if status.kept_usd_per_day:
        text += f" Its volume costs {format_usd(status.kept_usd_per_day)} a day."
    return text


def figures(status: Status) -> list[str]:
    """Return a short text for each of the loss, time left, cost and GPU use that is known."""
    is_running = status.state == "running"
    texts = []
    if status.loss is not None:
        texts.append(f"loss {status.loss:.4f}")
    if is_running and status.eta_seconds is not None:
        texts.append(f"{format_duration(status.eta_seconds)} left")
    if status.unstored_seconds:
        texts.append(f"nothing stored for {format_duration(status.unstored_seconds)}")
    cost = describe_cost(status)
    if cost:
        texts.append(cost)
    if is_running and status.gpu_use is not None:
        texts.append(f"GPU {status.gpu_use:.0f}%")
    return texts
