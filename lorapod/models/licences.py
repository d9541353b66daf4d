"""What each model's licence says about commercial use. These are summaries, and the licence's own text decides."""

from dataclasses import dataclass
from typing import Literal

from lorapod.models.spec import Model

CommercialUse = Literal["yes", "limited", "no"]


@dataclass(frozen=True)
class Terms:
    commercial_use: CommercialUse
    summary: str


_NON_COMMERCIAL = Terms("no", "Commercial use is not allowed.")
# By the licence's name on the Hub.
_TERMS = {
    "apache-2.0": Terms("yes", "Commercial use is allowed."),
    "krea-2-community-license": Terms("limited", "Commercial use is allowed below US$1M of revenue."),
    "flux-kommunity-license": Terms("limited", "Only its outputs may be used commercially, below US$5M of revenue."),
    "flux-1-dev-non-commercial-license": _NON_COMMERCIAL,
    "flux-non-commercial-license": _NON_COMMERCIAL,
    "qwen-research": _NON_COMMERCIAL,
}


def terms_of(model: Model) -> Terms:
    return _TERMS[model.hub_licence.get("license_name") or model.hub_licence["license"]]


def describe_licence(model: Model) -> str:
    """Name the model's licence, and say whether it allows commercial use."""
    return f"{model.licence}. {terms_of(model).summary}"
