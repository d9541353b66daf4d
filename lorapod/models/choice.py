"""The order in which models are proposed to a new user. It follows from the models' records."""

from lorapod.models import MODELS, Model

# What a user wants to teach, for each kind of model.
GOALS = {
    "image": "A person, an object or a style, for images",
    "video": "A look or a motion, for video",
    "edit": "An edit, from pairs of 'before' and 'after' images",
}


def proposals(*kinds: str) -> list[Model]:
    """List the models that can learn these kinds, kind by kind, with the best first choice first.

    That is one which anyone may download and use commercially, and which needs nothing but a dataset. Among equals
    the newest comes first, which is the last in the table. A model that suits several kinds is listed once.
    """

    def drawbacks(model: Model) -> tuple[bool, ...]:
        is_apache = model.hub_licence["license"] == "apache-2.0"
        needs_input = model.needs_controls or model.starts_from_picture
        return not is_apache, model.gated, needs_input, model.needs_training_adapter

    newest_first = list(MODELS.values())[::-1]
    best_first = sorted(newest_first, key=drawbacks)
    by_key = {model.key: model for kind in kinds for model in best_first if kind in model.kinds}
    return list(by_key.values())
