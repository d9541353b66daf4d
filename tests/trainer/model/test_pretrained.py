import pytest
import safetensors.torch
import torch

from lorapod.core.errors import JobError
from lorapod.formats import events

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
    assert "1 of the 21 layers in both.safetensors, such as head" in parts.events[-2].message


@pytest.mark.long
def test_loras_that_do_not_fit(trained, load, tmp_path):
    (flux,), _ = trained()
    (tmp_path / "text.safetensors").write_text("no")
    tensors = safetensors.torch.load_file(flux)
    safetensors.torch.save_file({k: v[:, :3].clone() for k, v in tensors.items()}, tmp_path / "narrow.safetensors")
    for key, options, says in [
        ("flux_dev", {"lora_rank": 2, **starting(flux)}, "Set lora_rank to 4"),
        ("wan21_1b", starting(flux), "Give a LoRA for wan21_1b"),
        ("flux_dev", starting("narrow.safetensors"), "does not fit this transformer"),
        ("flux_dev", starting("text.safetensors"), "is not a complete safetensors file"),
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
