"""Every sibling of every model is refused, as early as it can be recognised."""

import json
from pathlib import Path

import pytest

from lorapod.config.request import Params
from lorapod.config.schema import ModelConfig
from lorapod.config.siblings import folder_reader, sibling_by_config
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.settings import Settings
from lorapod.models import MODELS
from lorapod.preflight.validate import check_request
from lorapod.weights.download_task import WeightsTask, download_weights
from lorapod.weights.verify import check_hub_configs, check_weights
from tests.support.hub import WRITE_TOKEN
from tests.support.weights import model_folder

SIBLINGS = [
    pytest.param(model, sibling, id=f"{key}-{number}")
    for key, model in MODELS.items()
    for number, sibling in enumerate(model.siblings)
]


def check(model, weights):
    return check_request(Settings.from_env(), model, Params(model_path=weights), "n", Redactor())


def write_config(folder, file, values):
    path = Path(folder, file)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def assert_refused(code, fixes, function, *arguments):
    with pytest.raises(JobError) as raised:
        function(*arguments)
    assert raised.value.code == code
    assert any(fix in str(raised.value) for fix in fixes), raised.value


@pytest.mark.parametrize(("model", "sibling"), SIBLINGS)
def test_a_sibling_is_refused_by_its_repo_and_by_its_config(hub, model, sibling):
    assert sibling.repos or sibling.values
    assert not set(sibling.repos) & set(model.repos)
    for repo in sibling.repos:
        assert_refused("invalid_request", [sibling.fix], check, model, repo.upper())
    if not sibling.values:
        return

    # A config with only these values may also fit an earlier sibling, which is known by a missing key.
    fixes = [other.fix for other in model.siblings if other is sibling or None in other.values.values()]
    write_config("own", sibling.config_file, sibling.values)
    assert_refused("weights", fixes, check, model, "own")

    write_config(hub.repo("me/tuned"), sibling.config_file, sibling.values)
    task = WeightsTask(model=model.key, base=ModelConfig(name_or_path="me/tuned"))
    assert_refused("weights", fixes, download_weights, task)
    assert all(name.endswith(".json") for name in hub.downloads)

    cached = model_folder(Path("cached").absolute(), model.key)
    write_config(cached, "transformer/config.json", {"in_channels": model.in_channels, **model.stock_config})
    write_config(cached, sibling.config_file, sibling.values)
    paths = {name: cached / name for name in model.components}
    assert_refused("weights", fixes, check_weights, model, task.base, paths)


@pytest.mark.parametrize("key", MODELS)
def test_a_models_own_weights_are_taken_for_no_other_model(tiny, key):
    model = MODELS[key]
    folder = tiny(key)
    assert sibling_by_config(model, folder_reader(folder, {})) is None
    assert sibling_by_config(model, {"transformer/config.json": model.stock_config}.get) is None
    base = ModelConfig(name_or_path=str(folder), assistant_lora_path="adapter")
    assert check_weights(model, base, {name: folder / name for name in model.components}) == []


@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_a_config_that_cannot_be_read_proves_nothing(hub, content):
    """Such weights are refused later, as incomplete."""
    model = MODELS["qwen_image_edit_2511"]  # it has a sibling that is known by a missing key
    for folder in (Path("own"), hub.repo("me/tuned")):
        (folder / "transformer").mkdir(parents=True)
        if content:
            (folder / "transformer/config.json").write_text(content)
    assert check(model, "own").warnings == []
    check_hub_configs(model, ModelConfig(name_or_path="me/tuned"), None)
    assert len(hub.requests) == 1


def test_a_gated_repos_config_is_read_with_the_token_and_a_stock_repo_is_not_asked(hub):
    model = MODELS["qwen_image_edit_2509"]
    check_hub_configs(model, ModelConfig(name_or_path=model.repo), WRITE_TOKEN)
    assert hub.requests == []
    write_config(hub.repo("me/tuned"), "transformer/config.json", {"zero_cond_t": True})
    hub.gated["me/tuned"] = WRITE_TOKEN
    with pytest.raises(JobError, match="Choose the model qwen_image_edit_2511"):
        check_hub_configs(model, ModelConfig(name_or_path="me/tuned"), WRITE_TOKEN)


def test_another_architecture_is_refused_by_its_config_before_any_download(hub):
    model = MODELS["qwen_image_21"]
    config = {"_class_name": "QwenImageTransformer2DModel"}
    for folder in ("own", hub.repo("me/tuned")):
        write_config(folder, "transformer/config.json", config)
    cause = ["has _class_name QwenImageTransformer2DModel"]
    assert_refused("weights", cause, check, model, "own")
    assert_refused("weights", cause, check_hub_configs, model, ModelConfig(name_or_path="me/tuned"), None)


@pytest.mark.parametrize(
    ("key", "weights", "is_suspect"),
    [
        ("zimage", "Comfy-Org/z_image_turbo/z_image_turbo_bf16.safetensors", True),
        ("zimage", "me/Z-Image-De-Turbo", False),
        ("zimage", "https://example.com/mine.safetensors?signature=turbo", False),
        ("krea2", "me/krea2-TURBO-mix", True),
        ("qwen_image_21", "me/qwen-turbo", True),
        ("flux2_klein_4b", "me/fp8/flux-2-klein-4b-fp8.safetensors", True),
        ("flux2_klein_4b", "me/fp8/flux-2-klein-base-4b-fp8.safetensors", False),
    ],
)
def test_weights_that_are_named_like_a_distilled_model_give_a_warning_with_the_quote(key, weights, is_suspect):
    assert any("is named like" in warning for warning in check(MODELS[key], weights).warnings) == is_suspect


@pytest.mark.parametrize("key", ["flux_schnell", "zimage_turbo"])
def test_a_missing_training_adapter_gives_a_warning_with_the_quote(key):
    params = Params(config={"model": {"assistant_lora_path": ""}})
    (warning,) = check_request(Settings.from_env(), MODELS[key], params, "n", Redactor()).warnings
    assert "no assistant_lora_path" in warning
