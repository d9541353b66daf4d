import pytest
from pydantic import BaseModel

from lorapod.config.schema import DatasetConfig, NetworkConfig, ProcessConfig, TrainConfig
from lorapod.models import MODELS
from lorapod.run_state import fingerprint
from lorapod.weights.digest import weights_digest
from tests.support.weights import component, tensor_file

# Each is in the fingerprint in another form, or cannot change what is learned.
ELSEWHERE = {"linear", "rank", "linear_alpha", "alpha", "pretrained_lora_path", "unload_text_encoder"}
IN_THE_DATA = {"folder_path", "mask_path", "manifest", "skip_bad_files", "caption_ext", "default_caption"}
FREE = {"steps", "dtype", "gradient_checkpointing", "cache_text_embeddings", "disable_sampling"}
FREE |= {"skip_first_sample", "force_first_sample"}
SECTIONS = [TrainConfig(gradient_checkpointing=True), NetworkConfig(), DatasetConfig(folder_path="a")]


def settings(**sections):
    process = ProcessConfig(**{"datasets": [{"folder_path": "a"}], "model": {"name_or_path": "m"}} | sections)
    return fingerprint.of_settings(MODELS["flux_dev"], process)


def another(value):
    if isinstance(value, BaseModel):
        key = next(iter(type(value).model_fields))
        return {key: another(getattr(value, key))}
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 0.5 if value == 0 else value * 2
    if isinstance(value, list):
        return value * 2 or ["x"]
    return {"x": 1} if isinstance(value, dict) else f"{value}x"


@pytest.mark.parametrize("section", SECTIONS, ids=lambda s: type(s).__name__)
def test_a_new_key_counts_unless_it_is_listed_here(section):
    for key, value in section:
        if key in ELSEWHERE:
            continue
        change = {key: another(value)}
        if isinstance(section, DatasetConfig):
            changed = settings(datasets=[{"folder_path": "a"} | change])
        else:
            changed = settings(**{type(section).__name__.removesuffix("Config").lower(): change})
        is_free = key in FREE | IN_THE_DATA or key.startswith("control_path")
        assert bool(fingerprint.differences(settings(), changed)) != is_free, key


def test_spellings_of_one_value_are_one_job():
    plain = settings(network={"linear": 8}, train={"optimizer_params": {"weight_decay": 0.0001}})
    assert plain == settings(network={"rank": "8", "alpha": 8}, train={"optimizer_params": {"weight_decay": "1e-4"}})


def test_the_digest_of_weights_is_part_of_the_stored_format(tmp_path):
    assert (
        weights_digest([component(tmp_path / "a", "transformer")])
        == "90eb1d4df57515898aaae5025d57bdb2490f9c4e93b08a87d2f30e88ba73ffd1"
    )
    assert weights_digest([tensor_file(tmp_path / "b", 4)]) != weights_digest([tensor_file(tmp_path / "c", 5)])
