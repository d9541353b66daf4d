import pytest
import safetensors.torch
import torch

from lorapod.config.schema import JobFile, NetworkConfig
from lorapod.core.errors import JobError
from lorapod.core.settings import Settings
from lorapod.formats import events
from lorapod.models import MODELS
from lorapod_trainer.job import resolve_job
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.train import loop
from tests.support import stock
from tests.support.community_loras import write_lora
from tests.support.families import reference_for
from tests.support.small import warnings_in

EXACT = {"learning_rate": 0.05, "save": {"dtype": "fp32"}, "train": {"ema_config": {"use_ema": False}}}


def losses(parts):
    with torch.no_grad():
        return [parts.stepper.loss(parts.batches.at(index)).item() for index in range(4)]


def starting(path):
    return {"network": {"pretrained_lora_path": [str(p) for p in path] if isinstance(path, list) else str(path)}}


@pytest.fixture
def trained(run, load):
    """A LoRA's files, and the losses of the model that wrote them."""

    def trained(key="flux_dev"):
        files = run(key, name="first", lora_alpha=2, **EXACT).outputs.saves()[None]
        return files, pytest.approx(losses(load(key, name="first", lora_alpha=2, **EXACT)), rel=1e-5)

    return trained


@pytest.mark.long
@pytest.mark.parametrize("key", ["flux_dev", "wan21_1b", "wan22_14b", "qwen_image"])
def test_the_model_starts_as_the_lora_left_it_at_any_larger_rank_and_alpha(trained, load, key):
    files, expected = trained(key)
    assert losses(load(key)) != expected
    assert losses(load(key, **starting(files[-1]))) == expected
    wider = load(key, lora_rank=6, lora_alpha=9, **starting(files))
    with wider.stepper.released_weights():  # FLUX's EMA starts there too
        assert losses(wider) == expected


def test_the_ranks_that_a_smaller_lora_lacks_learn_too(trained, load):
    (path,), _ = trained()
    parts = load(lora_rank=6, **starting(path))
    (lora,) = parts.denoiser.adapters.values()
    layer = lora.layers["transformer_blocks.0.attn.to_q"]
    assert not layer.up[:, 4:].any()
    parts.stepper.step([parts.batches.at(0)])
    assert layer.up[:, 4:].any(dim=0).all()


def test_other_trainers_forms(trained, load, tmp_path):
    files, expected = trained("wan22_14b")
    both = {}
    for number, path in enumerate(files, 1):
        for key, tensor in safetensors.torch.load_file(path).items():
            stem, letter = key.replace("model.", f"model.transformer_{number}.").split(".lora_")
            both[f"{stem}.lora_{'down' if letter[0] == 'A' else 'up'}.weight"] = tensor * (1 if letter[0] == "A" else 2)
            both[f"{stem}.alpha"] = torch.tensor(2.0)
    both["diffusion_model.head.lora_A.weight"] = torch.ones(1)
    safetensors.torch.save_file(both, tmp_path / "both.safetensors")
    parts = load("wan22_14b", **starting("both.safetensors"))
    assert losses(parts) == expected
    assert "1 layer of the LoRA both.safetensors, such as diffusion_model.head," in warnings_in(parts.events)[0]


@pytest.mark.long
def test_loras_that_do_not_fit(trained, load, tmp_path):
    (flux,), _ = trained()
    (tmp_path / "text.safetensors").write_text("no")
    tensors = safetensors.torch.load_file(flux)
    safetensors.torch.save_file(
        {k: v[:, :3].clone() if "lora_A" in k else v for k, v in tensors.items()}, tmp_path / "narrow.safetensors"
    )
    for key, options, says in [
        ("flux_dev", {"lora_rank": 2, **starting(flux)}, "Set lora_rank to 4"),
        ("wan21_1b", starting(flux), "layers of flux_dev or flux_schnell, but the model is wan21_1b"),
        ("flux_dev", starting("narrow.safetensors"), "is for a model of other sizes"),
        ("flux_dev", starting("text.safetensors"), "is not a safetensors file"),
        ("flux_dev", starting([flux, flux]), "flux_dev takes one"),
        ("wan22_14b", starting("a_low_noise.safetensors"), "a_high_noise.safetensors does not exist"),
    ]:
        with pytest.raises(JobError, match=says):
            load(key, **options)


@pytest.mark.long
def test_a_resumed_job_keeps_its_progress_and_another_start_is_another_job(trained, run):
    (path,), _ = trained()
    run(name="n", steps=2, **starting(path))
    resumed, unbroken = run(name="n", **starting(path)), run(name="n", output_path="unbroken", **starting(path))
    assert events.Resumed(step=2) in resumed.events
    assert resumed.outputs.saves()[None][0].read_bytes() == unbroken.outputs.saves()[None][0].read_bytes()
    with pytest.raises(JobError, match="pretrained_lora_path"):
        run(name="n")


def stock_run(parts, tiny, key):
    """Return the stock pipeline, and a function that runs a transformer on the inputs of the job's first batch."""
    reference = reference_for(MODELS[key])
    _, given = stock.first_call(parts.denoiser.transformers, lambda: parts.stepper.loss(parts.batches.at(0)))

    @torch.no_grad()
    def output(transformer):
        return transformer(**given)[0][0]

    return reference.load_pipeline(tiny(key)), output


def stock_transformer(tiny, key):
    return reference_for(MODELS[key]).load_pipeline(tiny(key)).transformer


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def in_first_block(name):
    return "blocks.0." in name and "text_fusion" not in name


@pytest.mark.long_but("qwen_image-kohya", "flux_dev-rslora")
@pytest.mark.parametrize(
    ("key", "form", "options"),
    [
        pytest.param("qwen_image", "kohya", {"dtype": torch.bfloat16}, id="qwen_image-kohya"),
        pytest.param("flux_dev", "diffusers", {"rslora": True}, id="flux_dev-rslora"),
        ("flux_dev", "kohya", {"wanted": lambda name: name.startswith("transformer_blocks"), "dtype": torch.float16}),
        ("flux_dev", "onetrainer_flat", {"wanted": lambda name: ".attn." in name}),
        ("flux2_klein_4b", "kohya", {"wanted": in_first_block}),
        ("flux2_klein_4b", "ai_toolkit", {"wanted": lambda name: name != "norm_out.linear"}),
        ("flux3_klein", "ai_toolkit", {"wanted": lambda name: "blocks" in name}),
        ("krea2", "ai_toolkit", {}),
        ("qwen_image_21", "diffusers", {}),
        ("wan21_1b", "kohya", {"wanted": in_first_block}),
        ("wan21_1b", "ai_toolkit", {}),
        ("zimage", "diffusers", {}),
    ],
)
def test_the_first_output_is_that_of_stock_diffusers_with_the_file(load, tiny, tmp_path, key, form, options):
    path = tmp_path / "theirs.safetensors"
    write_lora(path, MODELS[key], stock_transformer(tiny, key), form, **options)
    parts = load(key, lora_alpha=3, **starting(path))
    pipeline, output = stock_run(parts, tiny, key)
    before = output(pipeline.transformer)

    pipeline.load_lora_weights(path)

    (transformer,) = parts.denoiser.transformers.values()
    assert_close(output(transformer), output(pipeline.transformer))
    assert (output(transformer) - before).abs().max() > 0.01
    assert warnings_in(parts.events) == []


@pytest.mark.long_but("flux_dev", "zimage")
@pytest.mark.parametrize(
    "key",
    [
        "flux_dev",
        "flux2_klein_4b",
        "flux3_klein",
        "krea2",
        "qwen_image_edit_2511",
        "qwen_image_21",
        "wan21_1b",
        "zimage",
    ],
)
def test_layers_that_are_not_trained_act_at_the_loras_strength_and_are_saved(load, tiny, tmp_path, key):
    merged = stock_transformer(tiny, key)
    path = tmp_path / "theirs.safetensors"
    changes = write_lora(path, MODELS[key], merged, "kohya")
    for name, (up, down) in changes.items():
        merged.get_submodule(name).weight.data += up @ down
    network = starting(path)["network"] | {"network_kwargs": {"ignore_if_contains": ["to_k"]}}
    parts = load(key, network=network, steps=2, **EXACT)
    pipeline, output = stock_run(parts, tiny, key)
    (adapter,) = parts.denoiser.adapters.values()
    (transformer,) = parts.denoiser.transformers.values()

    adapter.strength = 0
    assert_close(output(transformer), output(pipeline.transformer))
    adapter.strength = 1
    assert_close(output(transformer), output(merged))

    assert loop.train(parts.job, parts, Reporter(lambda event: None))
    pipeline.load_lora_weights(parts.job.outputs.saves()[None][0])
    assert_close(output(transformer), output(pipeline.transformer))
    assert (output(transformer) - output(merged)).abs().max() > 0.01
    loaded = {name for name, layer in pipeline.transformer.named_modules() if hasattr(layer, "lora_A")}
    assert loaded == changes.keys()
    saved = adapter.file_tensors()
    theirs = safetensors.torch.load_file(path)
    copies = [key.removesuffix(".lora_B.weight") for key in saved if key.startswith("lora_unet_") and "lora_B" in key]
    assert len(copies) == {"flux2_klein_4b": 5, "flux3_klein": 13}.get(key, 0)  # for ComfyUI, by their original names
    for stem in copies:
        up = theirs[f"{stem}.lora_up.weight"]
        assert_close(saved[f"{stem}.lora_B.weight"], up * theirs[f"{stem}.alpha"] / up.shape[1])


@pytest.mark.parametrize("model", [{}, pytest.param({"quantize": True, "qtype": "int8"}, marks=pytest.mark.long)])
def test_a_job_that_keeps_layers_resumes_exactly(run, tiny, tmp_path, model):
    path = tmp_path / "theirs.safetensors"
    write_lora(path, MODELS["flux_dev"], stock_transformer(tiny, "flux_dev"), "kohya")
    network = starting(path)["network"] | {"network_kwargs": {"ignore_if_contains": ["to_k"]}}
    options = {"name": "n", "network": network, "model": model}
    run(steps=1, **options)
    resumed = run(steps=2, **options)
    unbroken = run(steps=2, output_path="unbroken", **options)
    assert events.Resumed(step=1) in resumed.events
    assert resumed.outputs.saves()[None][0].read_bytes() == unbroken.outputs.saves()[None][0].read_bytes()


def test_a_job_file_without_a_rank_takes_a_higher_one_from_the_file(make_job, tmp_path):
    job = make_job()
    stem = "lora_unet_double_blocks_0_img_attn_proj"
    tensors = {f"{stem}.lora_down.weight": torch.ones(6, 64), f"{stem}.lora_up.weight": torch.ones(64, 6)}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors")
    network = NetworkConfig(pretrained_lora_path="a.safetensors")
    process = job.process.model_copy(update={"network": network})

    resolved = resolve_job(Settings.from_env(), JobFile(name="n", processes=[process]), process).process.network

    assert (resolved.lora_rank, resolved.lora_alpha) == (6, 6)
