import pytest

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset, merge_params
from lorapod.config.request import Params
from lorapod.config.single_files import transformer_sources
from lorapod.models import MODELS
from lorapod.run_state.job_settings import parse_settings, settings_to_store


def stored(key, **params):
    model = MODELS[key]
    process = parse_process(merge_params(load_preset(model), Params(**params)))
    return process, settings_to_store(model, process, has_pairs=False, has_own_prompts=False, uses_builtin_trainer=True)


@pytest.mark.parametrize("key", MODELS)
def test_settings_keep_what_generating_needs_and_no_prompt_or_dataset(key):
    process, record = stored(key, trigger_word="ohwx", dataset_path="/private", sample_prompts=["private"])
    found = parse_settings(record)
    assert (found.model.key, found.process.trigger_word, found.withheld) == (key, "ohwx", [])
    assert found.process.model.name_or_path == MODELS[key].repo
    assert found.process.model.model_kwargs.match_target_res == process.model.model_kwargs.match_target_res
    assert found.process.sample.model_dump(include={"width", "height", "seed"}).items() <= dict(process.sample).items()
    assert "private" not in record.model_dump_json()


def test_a_web_link_to_the_weights_is_withheld_and_a_hub_file_is_kept():
    _, record = stored("wan22_14b", model_path="https://example.com/secret/high.safetensors")
    found = parse_settings(record)
    assert "secret" not in record.model_dump_json()
    assert found.withheld == ["name_or_path", "low_noise_name_or_path"]
    assert set(transformer_sources(found.model, found.process.model).values()) == {"https://example.com/"}

    _, record = stored("flux_dev", model_path="https://huggingface.co/me/tuned/blob/main/a.safetensors")
    assert (record.process["model"]["name_or_path"], record.withheld) == ("me/tuned/a.safetensors", [])
