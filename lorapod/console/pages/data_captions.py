"""The Data page's panel that writes the missing captions, after a quote."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form

from lorapod.client.display import CAPTION_PHASE_LABELS
from lorapod.console.caption_writer import CaptionOrder, CaptionProgress
from lorapod.console.quote import quote_html
from lorapod.console.render import Update, html
from lorapod.console.state import State, TabId
from lorapod.core.errors import JobError
from lorapod.core.units import format_usd

router = APIRouter(prefix="/data/captions")


def _order(
    state: State,
    tab: TabId,
    trigger_word: Annotated[str, Form()] = "",
    caption_for: Annotated[Literal["subject", "style"], Form()] = "subject",
    endpoint: Annotated[str, Form()] = "",
) -> CaptionOrder:
    """Read the panel's form. Its trigger word is the job's, because the captions will contain it."""
    if state.dataset.is_empty():
        raise JobError("dataset", "There are no pictures yet. Add some first.")
    with state.drafts.editing(tab) as draft:
        draft.update({"trigger_word": trigger_word})
    request = draft.request(state.dataset)
    sources, item_ids = state.dataset.snapshot(with_controls=False)
    request["params"] |= sources | {"caption_for": caption_for, "skip_bad_files": True}
    return CaptionOrder(request, item_ids, endpoint.strip() or None)


_Order = Annotated[CaptionOrder, Depends(_order)]


@router.get("/form")
def show_form(state: State, tab: TabId) -> Update:
    form = state.drafts.of(tab).form.without_secrets()
    return Update(fragments={"caption-form": html("data/caption-form", form=form)})


@router.post("/quote")
def quote(state: State, tab: TabId, order: _Order) -> Update:
    state.captions.dismiss()
    offer = state.captions.quote(order)
    if offer is None:
        return Update(fragments={"caption-quote": ""}, notice="Every picture has a caption already.")
    rows = {"Captions": f"{offer.count:,}", "Runs on": offer.hardware}
    if offer.max_cost_usd:
        rows["Cap"] = format_usd(offer.max_cost_usd)
    text = html(
        "data/caption-quote",
        offer=offer,
        quote=quote_html(offer.quote, rows, offer.warnings) if offer.quote else None,
        token=state.captions.offers.show(tab, offer, order),
    )
    return Update(fragments={"caption-quote": text})


@router.post("/write")
def write(state: State, tab: TabId, order: _Order, token: Annotated[str, Form()] = "") -> Update:
    offer = state.captions.offers.take(tab, token, order)
    if offer is None:
        return quote(state, tab, order).model_copy(update={"error": "Nothing was sent. Look at the new quote."})
    state.captions.start(order, offer)
    return Update(fragments={"caption-quote": ""} | caption_status(state.captions.progress))


@router.post("/cancel")
def cancel(state: State) -> Update:
    state.captions.cancel()
    return Update()


@router.post("/dismiss")
def dismiss(state: State) -> Update:
    state.captions.dismiss()
    return Update()


def caption_status(progress: CaptionProgress) -> dict[str, str]:
    label = CAPTION_PHASE_LABELS.get(progress.phase or "", "Working")
    return {"caption-status": html("data/caption-status", progress=progress, label=label).strip()}
