import pytest

from lorapod.models import MODELS
from lorapod.models.choice import GOALS, proposals
from tests.support.licences import LICENCES


@pytest.mark.parametrize(
    ("kind", "key"), [("image", "zimage_turbo"), ("video", "wan22_14b"), ("edit", "flux2_klein_4b")]
)
def test_the_first_proposal_is_open_to_everyone(kind, key):
    first = proposals(kind)[0]
    assert first.key == key
    assert kind in first.kinds
    assert (first.licence, first.gated) == ("Apache-2.0", False)


@pytest.mark.parametrize("kind", GOALS)
def test_a_freer_model_comes_first(kind):
    licences = [LICENCES[model.key] for model in proposals(kind)]
    limits = [(["yes", "limited", "no"].index(licence.commercial_use), licence.gated) for licence in licences]
    assert limits == sorted(limits)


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
