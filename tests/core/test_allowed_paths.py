from pathlib import Path

import pytest

from tests.support.handler import send, train, use_peer
from tests.support.intake import error_of, inspect, write_file, zipped
from tests.support.media import photo, photos
from tests.support.weights import model_folder

GOOD = {"dataset_path": "allowed/data", "model_path": "allowed/model"}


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
    use_peer(monkeypatch, tmp_path / "checkout")


def test_paths_inside_and_the_defaults_are_allowed():
    assert train(**GOOD, trigger_word="/etc", sample_prompts=["/etc"])["finished"]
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
def test_every_path_in_a_request_is_held_to_the_roots(params):
    result = send({"params": {"model": "flux_dev"} | GOOD | params})
    assert (result["code"], "(LORAPOD_ALLOWED_ROOTS)" in result["error"]) == ("invalid_request", True)


def test_the_workers_own_scratch_folder_needs_no_root():
    picture = Path("allowed/data/0.png").read_bytes()
    archive = write_file(zipped({"target/a.png": picture, "control/a.png": picture}), "allowed/pairs.zip")
    assert inspect("qwen_image_edit", dataset_path=archive)["dataset"]["count"] == 1


@pytest.mark.parametrize("action", ["check_cache", "prefetch"])
def test_other_actions_too(action):
    assert "LORAPOD_ALLOWED_ROOTS" in send({"action": action, "params": {"model_path": "allowed-not/model"}})["error"]


def test_links_inside_a_dataset_are_held_to_them_too(tmp_path):
    photo(Path("allowed/data/secret.png"))
    for name, target in {"secret.txt": "data/0.txt", "picture.png": "data/0.png", "folder": "data"}.items():
        Path("allowed/data", name).symlink_to(tmp_path / "allowed-not" / target)
    assert "folder, picture.png, secret.txt is a link to something that is outside" in error_of(
        dataset_path="allowed/data"
    )
    found = inspect(dataset_path="allowed/data", skip_bad_files=True)["dataset"]["items"]
    assert [(item["file"], item["caption"]) for item in found][2:] == [("secret.png", "")]
