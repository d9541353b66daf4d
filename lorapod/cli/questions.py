"""The questions that `train` and `generate` ask in a terminal."""

from collections.abc import Sequence

from lorapod.cli.terminal import Terminal
from lorapod.client import Offer
from lorapod.client.display import choice_rows, offer_rows, shared_rows
from lorapod.client.proposal import Proposal
from lorapod.client.questions import NO_PROMPT_WORDS, Questions, UnansweredError
from lorapod.core.errors import JobError
from lorapod.models import Model
from lorapod.models.choice import RECOMMENDED
from lorapod.models.licences import terms_of

_NOTHING_STARTED = "Nothing was started."
_DECLINED = ("", "n", "no")


class TerminalQuestions(Questions):
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._trigger_word = ""

    def model(self, reason: str, models: Sequence[Model]) -> str:
        with self._terminal.pausing_spinner():
            self._terminal.info(reason)
            rows = [[number, *_model_row(model)] for number, model in enumerate(models, 1)]
            self._terminal.info_table(["", "Model", "Learns", "Commercial use", "Notes"], rows)
            self._terminal.info("`lorapod models` says what each is good for, and what it costs.")
            keys = [model.key for model in models]
            return keys[_choose(self._terminal, f"Which model? [1-{len(keys)}]", keys)]

    def trigger_word(self) -> str:
        if not self._trigger_word:  # A job that does not fit this computer's GPU is prepared again, for a pod.
            with self._terminal.pausing_spinner():
                self._terminal.info(NO_PROMPT_WORDS)
                self._terminal.info("Choose a rare word, such as ohwx, to put in your prompts.")
                self._trigger_word = self._terminal.ask("Trigger word:")
        if not self._trigger_word:
            raise UnansweredError(_NOTHING_STARTED)
        return self._trigger_word


def choose_pod(terminal: Terminal, proposal: Proposal, *, may_ask: bool) -> Offer:
    """Show the pods that the user did not ask for, and return the one that they accept.

    Only an answer that is typed in a terminal accepts one. A script's --yes, or a "y" in a pipe, was meant for a job
    on this computer, which is free.
    """
    offers = proposal.offers
    labels = ["Cheapest", "Fastest"] if len(offers) > 1 else ["Pod"]
    terminal.info(f"{proposal.why_not_here}\nYou can rent a GPU from RunPod for this job.")
    terminal.info_rows(shared_rows(offers[0]))
    headings = [f"{number}. {label}" for number, label in enumerate(labels, 1)] if len(offers) > 1 else labels
    terminal.info_table(["", *headings], choice_rows(offers))
    terminal.warn(*dict.fromkeys(warning for offer in offers for warning in offer.warnings))

    if not may_ask:
        flags = " or ".join(f'--pod "{",".join(offer.runpod["gpu"])}"' for offer in offers)
        raise JobError(
            "gpu",
            f"{proposal.why_not_here} No pod was rented, because the command did not ask for one. To rent one, pass "
            f"--pod auto or {flags}. To choose here, run the command in a terminal, without --yes.",
        )
    if len(offers) == 1:
        terminal.confirm("Rent this pod?")
        return offers[0]
    return offers[_choose(terminal, "Rent a pod? Type 1 for the cheapest, or 2 for the fastest. [1/2/N]", labels)]


def accept_endpoint(terminal: Terminal, proposal: Proposal, *, may_ask: bool) -> Offer:
    """Show the offer of an endpoint that the user did not ask for. As with a pod, only a typed answer accepts it."""
    (offer,) = proposal.offers
    terminal.info(f"{proposal.why_not_here}\nYou can use the endpoint that trained the job.")
    terminal.info_rows(offer_rows(offer))
    terminal.warn(*offer.warnings)
    if not may_ask:
        raise JobError(
            "gpu",
            f"{proposal.why_not_here} Nothing was started, because the command did not ask for a rented GPU. Pass "
            f"--endpoint {offer.endpoint} or --pod auto.",
        )
    terminal.confirm("Use this endpoint?")
    return offer


def _model_row(model: Model) -> list[str]:
    notes = [f"recommended for {kind}" for kind in model.kinds if RECOMMENDED[kind] == model.key]
    if model.starts_from_picture:
        notes.append("image-to-video")
    if model.gated:
        notes.append("gated")
    return [model.key, ", ".join(model.kinds), terms_of(model).commercial_use, ", ".join(notes)]


def _choose(terminal: Terminal, question: str, names: Sequence[str]) -> int:
    """Ask until the reply is one of the names or its number, and return its index. Raise if the user declines."""
    while True:
        reply = terminal.ask(question).lower()
        if reply in _DECLINED:
            raise UnansweredError(_NOTHING_STARTED)
        for index, name in enumerate(names):
            if reply in (str(index + 1), name.lower()):
                return index
        terminal.info(f"Type a number from 1 to {len(names)}, or press Enter to start nothing.")
