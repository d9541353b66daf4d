import json
from pathlib import Path

import pytest

from lorapod.config.schema import ModelConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.formats import diffusers_folder
from lorapod.models import MODELS
from lorapod.weights.resolve import find_all, parts_of
from lorapod.weights.verify import check_weights
from tests.support.weights import component, model_folder, snapshot, tensor_file


def find(key, **base):
    base = ModelConfig(**{"name_or_path": MODELS[key].repo} | base)
    return find_all(parts_of(Settings.from_env(), MODELS[key], base))


def on_volume(repo, **options):
    return snapshot(Settings.from_env().volume_cache, repo, **options)


def test_the_order_of_places(tmp_path):
    repo = MODELS["flux_dev"].repo
    places = [
        snapshot(Settings.from_env().hub_cache, repo),
        on_volume(repo),
        on_volume("Aloukik21/trainer") / "flux-dev",
    ]
    for folder in places:
        model_folder(folder, "flux_dev")
        assert {path.parent for path in find("flux_dev").values()} == {folder}
    own = model_folder(tmp_path / "own", "flux_dev", only=["transformer", "vae"])
    found = find("flux_dev", name_or_path="own")
    assert [found[name].parent for name in ("transformer", "vae", "text_encoder")] == [own, own, places[-1]]
    extras = model_folder(tmp_path / "extras", "flux_dev")
    found = find("flux_dev", name_or_path="own", extras_name_or_path="extras")
    assert [found[name].parent for name in ("transformer", "vae")] == [own, extras]


def test_refs_main_is_followed_and_case_does_not_matter(monkeypatch):
    monkeypatch.setenv("LORAPOD_CACHE_REPO", "Me/Bundle")
    stale = on_volume("me/bundle", commit="f" * 40)
    main = model_folder(on_volume("me/bundle", commit="a" * 40) / "Qwen-Image", "qwen_image")
    model_folder(stale / "qwen-image", "qwen_image")
    assert find("qwen_image")["transformer"].parent == main


def test_wan22_may_hold_only_its_transformers():
    own = model_folder(on_volume("Aloukik21/trainer") / "wan22-14b", "wan22_14b", only=["transformer", "transformer_2"])
    umt5 = model_folder(on_volume("ai-toolkit/umt5_xxl_encoder"), "wan22_14b", only=["text_encoder", "tokenizer"])
    vae = component(on_volume("ai-toolkit/wan2.1-vae"), "vae")
    assert list(find("wan22_14b").values()) == [
        own / "transformer",
        own / "transformer_2",
        vae,
        umt5 / "text_encoder",
        umt5 / "tokenizer",
    ]


@pytest.mark.parametrize("key", MODELS)
def test_a_model_never_gets_anothers_weights(key):
    for other in MODELS.values():
        if other.key != key:
            model_folder(on_volume("Aloukik21/trainer") / other.subfolder, other.key)
            model_folder(on_volume(other.repo), other.key)
    assert set(find(key).values()) == {None}


def _truncate(folder):
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])


def _dangle(folder):
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    shard.symlink_to("missing-blob")


def _lose(pattern):
    return lambda folder: next(folder.glob(pattern)).unlink()


@pytest.mark.parametrize("damage", [_truncate, _dangle, _lose("config.json"), _lose("*.index.json"), _lose("*2-of*")])
def test_a_component_is_taken_whole_or_not_at_all(damage):
    first = model_folder(on_volume("Aloukik21/trainer") / "qwen-image", "qwen_image")
    second = model_folder(on_volume("Qwen/Qwen-Image"), "qwen_image")
    damage(first / "transformer")
    assert [find("qwen_image")[name].parent for name in ("transformer", "vae")] == [second, first]


def test_a_callers_transformer_is_never_swapped_for_the_stock_one(tmp_path):
    model_folder(on_volume("Aloukik21/trainer") / "wan22-14b", "wan22_14b")
    model_folder(tmp_path / "own", "wan22_14b", only=["transformer"])
    with pytest.raises(JobError, match="transformer_2 is missing or incomplete"):
        find("wan22_14b", name_or_path="own")
    with pytest.raises(JobError, match="neither a folder on this machine nor a Hub repo"):
        find("wan22_14b", name_or_path="/no/such/folder")
    assert find("wan22_14b", name_or_path="someone/finetune")["transformer"] is None


@pytest.mark.parametrize(
    ("folder_of", "key", "says"),
    [("flux_dev", "qwen_image", "has _class_name Flux"), ("wan22_14b", "wan21_14b", "two experts")],
)
def test_another_architecture_is_refused(tmp_path, folder_of, key, says):
    model_folder(tmp_path / "own", folder_of)
    with pytest.raises(JobError, match=says):
        check_weights(MODELS[key], ModelConfig(name_or_path="own"), find(key, name_or_path="own"))


def _check(key, folder_of, config, pipeline=None):
    folder = model_folder(Path("own"), folder_of)
    (folder / MODELS[key].experts[-1].component / "config.json").write_text(json.dumps(config))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    return check_weights(MODELS[key], ModelConfig(name_or_path="own"), find(key, name_or_path="own"))


def test_an_image_to_video_transformer_is_refused():
    with pytest.raises(JobError, match="transformer_2 has in_channels 36, but wan22_14b needs 16"):
        _check("wan22_14b", "wan22_14b", {"in_channels": 36})


@pytest.mark.parametrize(
    ("key", "config", "pipeline", "says"),
    [
        ("flux_dev", {"guidance_embeds": False}, "FluxPipeline", "looks like flux_schnell"),
        ("flux_schnell", {"guidance_embeds": False}, "FluxPipeline", None),
        ("wan21_1b", {"num_layers": 40}, "WanPipeline", "looks like wan21_14b"),
        ("qwen_image_edit", {}, "QwenImagePipeline", "looks like qwen_image,"),
        ("qwen_image", {}, "QwenImageEditPlusPipeline", "looks like qwen_image_edit_2509"),
        ("wan21_14b", {"num_layers": 40}, "WanPipeline", None),
        ("qwen_image_edit", {}, "QwenImageEditPipeline", None),
        ("qwen_image", {}, "QwenImagePipeline", None),
        ("qwen_image_2512", {}, "QwenImagePipeline", None),
        ("qwen_image_edit_2511", {"zero_cond_t": True}, "QwenImageEditPlusPipeline", None),
    ],
)
def test_a_siblings_weights_warn(key, config, pipeline, says):
    assert [says in warning for warning in _check(key, key, config, pipeline)] == [True] * bool(says)


def test_adapters_are_found_the_same_way(tmp_path):
    def adapter(value):
        return find("flux_schnell", assistant_lora_path=value)["assistant_lora"]

    repo, default = "ostris/FLUX.1-schnell-training-adapter", "pytorch_lora_weights.safetensors"
    assert adapter(repo) is None
    assert tensor_file(on_volume(repo.lower()) / default) == adapter(repo)
    bundled = tensor_file(on_volume("Aloukik21/trainer") / "accuracy_recovery_adapters" / "a.safetensors")
    assert adapter("ostris/accuracy_recovery_adapters/a.safetensors") == bundled
    assert tensor_file(tmp_path / "mine" / default) == adapter("mine") == adapter(f"mine/{default}")
    with pytest.raises(JobError, match="must be a complete safetensors file"):
        adapter("/nowhere.safetensors")


def test_twin_files_are_not_needed():
    names = ["config.json", "model.safetensors", "model.fp16.safetensors", "pytorch_model.bin", "README.md"]
    assert diffusers_folder.needed_files("text_encoder", names) == names[:2]
    assert diffusers_folder.needed_files("text_encoder", ["config.json", "pytorch_model.bin"]) == []
