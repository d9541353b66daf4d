"""The order in which models are proposed to a user."""

from typing import get_args

from lorapod.models import MODELS, Model
from lorapod.models.licences import CommercialUse, terms_of

# What a user wants to teach, for each kind of model.
GOALS = {
    "image": "A person, an object or a style, for images",
    "video": "A look or a motion, for video",
    "edit": "An edit, from pairs of 'before' and 'after' images",
}
# Anyone may download these and use them commercially. docs/models.md gives the reasons for each.
RECOMMENDED = {"image": "zimage_turbo", "video": "wan22_14b", "edit": "flux2_klein_4b"}


def proposals(*kinds: str) -> list[Model]:
    """List the models that can learn these kinds, kind by kind, each kind beginning with its recommended model.

    A freer licence comes next, then needing no accepted terms, and then needing no start picture. Among equals the
    newest comes first, which is the last in the table. A model that suits several kinds is listed once.
    """

    def drawbacks(model: Model) -> tuple[int, bool, bool]:
        restriction = get_args(CommercialUse).index(terms_of(model).commercial_use)
        return restriction, model.gated, model.starts_from_picture

    newest_first = list(MODELS.values())[::-1]
    best_first = sorted(newest_first, key=drawbacks)
    keys = []
    for kind in kinds:
        keys.append(RECOMMENDED[kind])
        keys += [model.key for model in best_first if kind in model.kinds]
    return [MODELS[key] for key in dict.fromkeys(keys)]
