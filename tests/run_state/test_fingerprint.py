import json

import pytest
from pydantic import BaseModel

from lorapod.config.schema import DatasetConfig, NetworkConfig, ProcessConfig, TrainConfig
from lorapod.config.supported_keys import known_keys
from lorapod.models import MODELS
from lorapod.run_state import fingerprint
from lorapod.weights.digest import weights_digest
from tests.support import FORMAT_1
from tests.support.weights import component, tensor_file

# Each is in the fingerprint in another form, or cannot change what is learned.
ELSEWHERE = {"linear", "rank", "linear_alpha", "alpha", "pretrained_lora_path", "unload_text_encoder"}
ELSEWHERE |= {"type", "lokr_factor", "lokr_full_rank"}
IN_THE_DATA = {"folder_path", "mask_path", "manifest", "subset", "skip_bad_files", "caption_ext", "default_caption"}
IN_THE_DATA |= {"cut_videos", "max_clips_per_video"}
FREE = {"steps", "dtype", "gradient_checkpointing", "cache_text_embeddings", "disable_sampling"}
FREE |= {"skip_first_sample", "force_first_sample"}
SECTIONS = [TrainConfig(gradient_checkpointing=True), NetworkConfig(), DatasetConfig(folder_path="a")]


def settings(uses_builtin_trainer=True, **sections):
    process = ProcessConfig(**{"datasets": [{"folder_path": "a"}], "model": {"name_or_path": "m"}} | sections)
    return fingerprint.of_settings(MODELS["flux_dev"], process, uses_builtin_trainer=uses_builtin_trainer)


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
        change = {key: 1 if key in ("keep_tokens", "subset") else another(value)}
        if isinstance(section, DatasetConfig):
            changed = settings(datasets=[{"folder_path": "a"} | change])
        else:
            changed = settings(**{type(section).__name__.removesuffix("Config").lower(): change})
        is_free = key in FREE | IN_THE_DATA or key.startswith("control_path")
        assert bool(fingerprint.differences(settings(), changed)) != is_free, key


def test_a_lora_has_the_network_keys_that_the_release_stored_and_a_lokr_is_another_job():
    released = json.loads((FORMAT_1 / "worker/store/half/result.json").read_text())["fingerprint"]
    lora = settings(network={"type": "lora", "lokr_factor": 8, "lokr_full_rank": False})
    lokr = settings(network={"type": "lokr"})

    assert lora == settings()
    assert lora.keys() - released.keys() == {"datasets[0].trigger_word", "datasets[0].keep_tokens"}
    assert fingerprint.differences(lora, lokr) == ['network_type was "lora" and is now "lokr".']
    assert fingerprint.differences(lokr, lora) == ['network_type was "lokr" and is now "lora".']
    assert fingerprint.differences(lokr, {"pixels": "a part without settings"}) == []
    for change in ({"lokr_factor": 8}, {"lokr_full_rank": False}):
        assert len(fingerprint.differences(lokr, settings(network={"type": "lokr", **change}))) == 1


@pytest.mark.parametrize("given", [{"type": "lora"}, {"type": "lokr", "lokr_factor": 8, "conv": 4}])
def test_the_digest_of_upstreams_keys_covers_exactly_those_that_were_given(given):
    sent_by_client = known_keys(NetworkConfig(**given), "network.")
    values = settings(uses_builtin_trainer=False, network=sent_by_client)
    released = {key: value for key, value in values.items() if "lokr" not in key and key != "network_type"}

    assert values["other_keys"] == fingerprint.digest([{}, given, {}])
    assert fingerprint.differences(released, values) == []


def test_spellings_of_one_value_are_one_job():
    plain = settings(network={"linear": 8}, train={"optimizer_params": {"weight_decay": 0.0001}})
    assert plain == settings(network={"rank": "8", "alpha": 8}, train={"optimizer_params": {"weight_decay": "1e-4"}})


def test_the_digest_of_weights_is_part_of_the_stored_format(tmp_path):
    assert (
        weights_digest([component(tmp_path / "a", "transformer")])
        == "90eb1d4df57515898aaae5025d57bdb2490f9c4e93b08a87d2f30e88ba73ffd1"
    )
    assert weights_digest([tensor_file(tmp_path / "b", 4)]) != weights_digest([tensor_file(tmp_path / "c", 5)])
