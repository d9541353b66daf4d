"""An offer and a status in words, for the command line and the console alike."""

from lorapod.client.offer import Offer
from lorapod.client.status import Status
from lorapod.core.units import dollars, duration, size

_BASES = {"arithmetic": "by arithmetic, not measured", "measurement": "from earlier jobs on such a card"}
_PHASES = {
    "store": "Opening the store",
    "dataset": "Checking the dataset",
    "weights": "Fetching the weights",
    "captioning": "Writing captions",
    "restoring": "Looking for a checkpoint",
    "starting": "Starting the trainer",
    "encoding": "Encoding the dataset",
    "loading": "Loading the model",
    "previews": "Drawing previews",
}


def quote_in_words(quote: dict[str, object]) -> str:
    seconds, usd, basis = quote["seconds"], quote["usd"], _BASES.get(str(quote.get("basis")))
    assert isinstance(seconds, int | float)
    money = f" and {dollars(usd)}" if isinstance(usd, float) else ""
    time = duration(seconds if seconds < 300 else 60 * round(seconds / 60)).removesuffix(" 0 s")
    return f"about {time}{money}" + (f" ({basis})" if basis else "")


def offer_rows(offer: Offer) -> dict[str, str]:
    rows = {"Job": f"{offer.name} ({offer.model}, {offer.steps:,} steps)"}
    if report := offer.dataset:
        skipped = f", {len(report['skipped'])} file(s) skipped" if report["skipped"] else ""
        rows["Dataset"] = f"{report['count']:,} item(s){skipped}" + (
            f", {size(offer.upload_bytes)} to send" if offer.upload_bytes else ""
        )
    rows["Runs on"] = offer.hardware
    if offer.store.url != str(offer.out):
        rows["Store"] = offer.store.url + (
            " (none was set, so this private repo is used)" if offer.is_new_store else ""
        )
    rows["Output"] = str(offer.out / offer.name)
    rows["Quote"] = quote_in_words(offer.quote)
    if offer.costs_money or offer.max_cost_usd:
        rows["Cap"] = dollars(offer.max_cost_usd) if offer.max_cost_usd else "none"
    return rows


def activity(status: Status) -> str:
    """A word or a few."""
    phase = status.phase if status.state == "running" else None
    return _PHASES.get(phase or "", (phase or status.state).capitalize())


def cost_in_words(status: Status) -> str | None:
    if status.usd is None:
        return None
    return dollars(status.usd) if status.has_ended else f"{dollars(status.usd)} so far"


def figures(status: Status) -> list[str]:
    is_running = status.state == "running"
    known = [
        status.loss is not None and f"loss {status.loss:.4f}",
        is_running and status.eta_seconds is not None and f"{duration(status.eta_seconds)} left",
        cost_in_words(status),
        is_running and status.gpu_use is not None and f"GPU {status.gpu_use:.0f}%",
    ]
    return [text for text in known if text]
