from pathlib import Path

import pytest

from tests.support.handler import send, train, use_upstream
from tests.support.intake import error_of, inspect, write_file, zipped
from tests.support.media import photo, photos
from tests.support.weights import model_folder

ALLOWED_PARAMS = {"dataset_path": "allowed/data", "model_path": "allowed/model"}


@pytest.fixture(autouse=True)
def _roots(tmp_path, monkeypatch):
    for root in ("allowed", "allowed-not"):
        photos(tmp_path / root / "data")
        model_folder(tmp_path / root / "model", "flux_dev")
    Path("allowed/link").symlink_to(tmp_path / "allowed-not")
    Path("allowed/half").mkdir()
    Path("allowed/half/transformer").symlink_to(tmp_path / "allowed-not" / "model" / "transformer")
    Path("allowed/n").symlink_to(tmp_path / "allowed-not")
    monkeypatch.setenv("LORAPOD_ALLOWED_ROOTS", f"/nowhere:{tmp_path / 'allowed'}")
    use_upstream(monkeypatch, tmp_path / "checkout")


def test_paths_inside_the_roots_and_the_default_folders_are_allowed():
    assert train(**ALLOWED_PARAMS, trigger_word="/etc", sample_prompts=["/etc"])["finished"]
    assert inspect(dataset_path="allowed/data")["dataset"]["count"] == 2


@pytest.mark.parametrize(
    "params",
    [
        {"dataset_path": "allowed-not/data"},
        {"dataset_path": "allowed-not/missing"},
        {"dataset_path": "allowed/../allowed-not/data"},
        {"dataset_path": "allowed/link/data"},
        {"mask_path": "allowed-not/data"},
        {"model": "qwen_image_edit", "control_path": ["allowed-not/data"]},
        {"output_path": "allowed/link/out"},
        {"output_path": "allowed", "name": "n"},
        {"model_path": "allowed-not/model"},
        {"model_path": "allowed/half"},
        {"sample_prompts": [{"prompt": "a", "ctrl_img": "allowed-not/data/0.png"}]},
        {"config": {"sample": {"prompts": ["a --ctrl_img allowed-not/data/0.png"]}}},
        {"config": {"training_folder": "allowed-not"}},
        {"config": {"datasets": [{}, {"folder_path": "allowed-not/data"}]}},
        {"config": {"model": {"extras_name_or_path": "allowed-not/model"}}},
        {"config": {"model": {"assistant_lora_path": "/no/such/file"}}},
        {"config": {"model": {"model_paths": {"vae": "allowed-not/model/vae"}}}},
        {"config": {"sqlite_db_path": "a.db"}},
        {"config": {"datasets": [{"random_triggers": "/some/file"}]}},
    ],
    ids=str,
)
def test_a_path_outside_the_roots_is_refused_anywhere_in_a_request(params):
    result = send({"params": {"model": "flux_dev"} | ALLOWED_PARAMS | params})
    assert result["code"] == "invalid_request"
    assert "(LORAPOD_ALLOWED_ROOTS)" in result["error"]


def test_the_workers_own_scratch_folder_needs_no_root():
    picture = Path("allowed/data/0.png").read_bytes()
    archive = write_file(zipped({"target/a.png": picture, "control/a.png": picture}), "allowed/pairs.zip")
    assert inspect("qwen_image_edit", dataset_path=archive)["dataset"]["count"] == 1


@pytest.mark.parametrize("action", ["check_cache", "prefetch"])
def test_other_actions_refuse_a_path_outside_the_roots(action):
    result = send({"action": action, "params": {"model_path": "allowed-not/model"}})
    assert "LORAPOD_ALLOWED_ROOTS" in result["error"]


def test_symlinks_in_a_dataset_may_not_lead_outside_the_roots(tmp_path):
    photo(Path("allowed/data/secret.png"))
    for name, target in {"secret.txt": "data/0.txt", "picture.png": "data/0.png", "folder": "data"}.items():
        Path("allowed/data", name).symlink_to(tmp_path / "allowed-not" / target)
    error = error_of(dataset_path="allowed/data")
    assert "folder, picture.png, secret.txt is a link to something that is outside" in error
    items = inspect(dataset_path="allowed/data", skip_bad_files=True)["dataset"]["items"]
    assert [(item["file"], item["caption"]) for item in items][2:] == [("secret.png", "")]
