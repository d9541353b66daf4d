"""The `datasets` param, alone and beside the other ways to name a dataset."""

import json
from pathlib import Path

import pytest

from lorapod.config.request import parse_request
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.preflight.validate import check_request
from tests.support.intake import error_of, inspect
from tests.support.media import photos

REG = {"path": "people", "is_reg": True}


def datasets_of(model="flux_dev", forced=None, **params):
    request = parse_request({"model": model, "params": params}, forced or {})
    return check_request(Settings.from_env(), request.known_model(), request.params, "n", Redactor()).process.datasets


def folders(**params):
    return [Path(dataset.folder_path).name for dataset in datasets_of(**params)]


def test_an_entrys_own_values_win_over_the_params():
    own = {"path": "anna", "trigger_word": "ann4", "default_caption": "a woman", "repeats": 3, "mask_path": "masks"}
    anna, bob, people = datasets_of(datasets=[own, "bob", REG], default_caption="a photo", resolution=64)
    assert (anna.trigger_word, anna.num_repeats, anna.mask_path) == ("ann4", 3, str(Path("masks").absolute()))
    assert (bob.trigger_word, bob.num_repeats, bob.mask_path) == (None, 1, None)
    assert [dataset.default_caption for dataset in (anna, bob, people)] == ["a woman", "a photo", ""]
    assert (people.is_reg, people.resolution) == (True, [64])


def test_datasets_are_added_to_those_named_in_other_ways():
    assert folders(dataset_path="anna", datasets=["bob"]) == ["anna", "bob"]
    assert folders(dataset_files={}, datasets=[REG])[1:] == ["people"]
    config = {"datasets": [{"folder_path": "anna"}, {"folder_path": "bob"}]}
    assert folders(config=config, datasets=[REG]) == ["anna", "bob", "people"]


def test_the_configs_settings_are_shared_but_not_what_describes_its_own_pictures():
    config = {"datasets": [{"flip_x": True, "num_repeats": 5, "trigger_word": "ann4"}]}

    def settings(**params):
        return [(each.flip_x, each.num_repeats, each.trigger_word) for each in datasets_of(config=config, **params)]

    assert settings(dataset_path="anna", datasets=["bob"]) == [(True, 5, "ann4"), (True, 1, None)]
    assert settings(datasets=["anna", "bob", REG]) == [(True, 5, "ann4"), (True, 5, "ann4"), (True, 5, None)]


def test_the_control_param_goes_to_the_only_subject():
    (pairs,) = datasets_of("qwen_image_edit", datasets=["after"], control_path="before")
    assert pairs.control_folders == [str(Path("before").absolute())]


def test_a_forced_dataset_replaces_all_of_the_callers():
    caller = {"dataset_path": "anna", "datasets": ["bob"]}
    assert folders(forced={"dataset_path": "ours"}, **caller) == ["ours"]
    assert folders(forced={"datasets": json.dumps(["ours", REG])}, **caller) == ["ours", "people"]
    assert folders(forced={"datasets": "2024"}, **caller) == ["2024"]


@pytest.mark.parametrize(
    ("params", "says"),
    [
        ({"datasets": []}, "params.datasets must be a list"),
        ({"datasets": [5]}, "params.datasets must be a list"),
        ({"datasets": [{"folder_path": "a"}]}, "folder_path is not a key of a dataset. Did you mean path"),
        ({"datasets": [{"path": "a", "flip_x": True}]}, r"Move it to params.config.datasets\[0\].flip_x"),
        ({"datasets": [{"path": "a", "repeats": 0}]}, r"params.datasets\[0\].repeats must be"),
        ({"datasets": ["a", REG | {"trigger_word": "x"}]}, r"datasets\[1\] has is_reg.* Remove its trigger_word"),
        ({"datasets": [REG]}, "no subject to learn"),
        ({"datasets": ["a", "b"], "mask_path": "m"}, "mask_path belongs to one dataset"),
        ({"datasets": ["a", "b"], "config": {"datasets": [{}, {}]}}, "one has no folder_path"),
        ({"datasets": ["a", "a b", REG | {"path": "a/people"}]}, "people is inside the dataset"),
        ({"datasets": [{"path": "a", "default_caption": "hf_" + "a" * 34}]}, "holds a token or key"),
    ],
)
def test_a_mistake_is_named(params, says):
    with pytest.raises(JobError, match=says):
        datasets_of(**params)


def test_a_signed_link_is_accepted_and_shown_in_no_message():
    link = f"https://files.invalid/a.zip?X-Amz-Credential=AKIA{'A' * 16}&X-Amz-Signature=s3cr3t"
    assert datasets_of(datasets=[{"path": link}])[0].folder_path == link
    assert "s3cr3t" not in error_of(code="invalid_request", datasets=[[link]])


def test_every_source_must_be_under_the_allowed_roots(monkeypatch):
    photos(Path("allowed/anna"))
    photos(Path("allowed/bob"), count=3, first=2)
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", str(Path("allowed").absolute()))
    assert inspect(datasets=["allowed/anna", "allowed/bob"])["dataset"]["count"] == 5
    for entry in ("other", {"path": "allowed/bob", "mask_path": "other"}):
        assert "LORAPOD_ALLOWED_ROOTS" in error_of(code="invalid_request", datasets=["allowed/anna", entry])
