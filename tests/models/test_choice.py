import pytest

from lorapod.models import MODELS
from lorapod.models.choice import GOALS, proposals


@pytest.mark.parametrize("kind", GOALS)
def test_the_first_proposal_is_open_to_everyone(kind):
    first = proposals(kind)[0]
    assert kind in first.kinds
    assert (first.licence, first.gated) == ("Apache-2.0", False)


def test_no_two_models_are_described_alike():
    assert len({model.purpose for model in MODELS.values()}) == len(MODELS)


def test_every_model_is_proposed_once_for_all_goals_together():
    assert sorted(model.key for model in proposals(*GOALS)) == sorted(MODELS)


@pytest.mark.parametrize(
    ("key", "goals"),
    [("flux2_klein_4b", ["image", "edit"]), ("flux_dev", ["image"]), ("qwen_image_edit", ["edit"])],
)
def test_a_model_is_proposed_for_all_that_it_can_learn(key, goals):
    assert [kind for kind in GOALS if MODELS[key] in proposals(kind)] == goals
