"""Whole LoKr jobs: their files, resuming them, and starting from them."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from lorapod.core.errors import JobError
from lorapod.formats.lora_file import verified_lora
from lorapod.models import MODELS
from lorapod.report.model_card import model_card
from lorapod.report.summary import TrainingSummary
from lorapod_trainer.train import loss_meter
from tests.support import small
from tests.support.families import reference_for
from tests.support.pages import read_card, texts
from tests.trainer.model.test_pretrained import EXACT, losses
from tests.trainer.run.test_resume import EMA, files, stop_at

FULL = {"network_type": "lokr", "lora_rank": None}
LOW_RANK = {"network_type": "lokr", "lora_rank": 2, "lora_alpha": 3}


def starting(path):
    return {"network": {"pretrained_lora_path": str(path), "lokr_factor": 8}}


@pytest.fixture
def trained(run, load):
    """Train a job. Return its first file, and its parts with the trained weights."""

    def trained(key="flux_dev", **options):
        options |= {"name": "first", "network": {"lokr_factor": 8}, **EXACT}
        return run(key, **options).outputs.saves()[None][0], load(key, **options)

    return trained


def test_a_job_with_ema_and_validation_resumes_exactly_and_not_as_a_lora(run, monkeypatch):
    monkeypatch.setattr(loss_meter, "READ_SECONDS", 0)
    options = {"name": "n", "learning_rate": 0.01, "validation": {"every": 3}, "train": EMA, **LOW_RANK}
    unbroken = run(output_path="unbroken", **options)
    assert not run(on_event=stop_at(3), **options).finished
    with pytest.raises(JobError, match='network_type was "lokr" and is now "lora"'):
        run(**options | {"network_type": "lora"})
    resumed = run(**options)

    assert files(resumed) == files(unbroken)
    assert verified_lora(resumed.outputs.saves()[None][0])


@pytest.mark.long_but("flux_dev-low_rank")
@pytest.mark.parametrize("options", [FULL, LOW_RANK], ids=["full", "low_rank"])
@pytest.mark.parametrize("key", small.FAMILIES)
def test_the_card_has_a_diffusers_snippet_only_if_it_gives_the_trained_model(trained, tiny, monkeypatch, key, options):
    path, parts = trained(key, **options)
    snippet = MODELS[key].spec.snippet
    data, body = read_card(model_card(TrainingSummary.in_folder(parts.job.model, parts.job.process, parts.job.outputs)))
    loading = [line for code in body.iter("code") for line in code.text.splitlines() if ".load_lora" in line]
    pipeline = reference_for(MODELS[key]).load_pipeline(tiny(key))

    assert "as a LoKr with factor 8" in texts(body, "p")[0]
    assert ("library_name" in data) == ("diffusers" in data["tags"]) == snippet.pipeline_loads_lokr
    assert bool(loading) == bool(snippet.pipeline_loads_lokr or snippet.lokr_prefix)
    if not snippet.pipeline_loads_lokr:
        with pytest.raises(ValueError, match=r"Invalid|state_dict"):
            pipeline.load_lora_weights(path)
    if loading:
        monkeypatch.chdir(path.parent)
        exec("\n".join(loading), {"pipe": pipeline})
        batch = parts.batches.at(0)
        inputs = batch.latents, batch.levels, batch.conditioning
        with torch.no_grad():
            expected = parts.denoiser.predict(batch.expert, *inputs, guidance=1, strength=1)
            base = parts.denoiser.predict(batch.expert, *inputs, guidance=1, strength=0)
            loaded = parts.family.predict(pipeline.transformer, *inputs, 1)
        assert (loaded - expected).norm() < 1e-3 * (base - expected).norm()


@pytest.mark.long_but("flux_dev")
@pytest.mark.parametrize("key", ["flux_dev", "wan22_14b"])
def test_a_job_starts_as_the_lokr_left_it_at_any_larger_rank(trained, load, key):
    path, parts = trained(key, **LOW_RANK)
    expected = pytest.approx(losses(parts), rel=1e-5)
    assert losses(load(key, **FULL)) != expected
    for options in (FULL, LOW_RANK | {"lora_rank": 3, "lora_alpha": 7}):
        assert losses(load(key, **options, **starting(path))) == expected


@pytest.mark.parametrize(
    ("tensors", "scale"),
    [
        ({"lokr_w1": (8, 8), "lokr_w2": (8, 8)}, 1),
        ({"lokr_w1": (8, 8), "lokr_w2_a": (8, 2), "lokr_w2_b": (2, 8)}, 3),
        ({"lokr_w1_a": (8, 3), "lokr_w1_b": (3, 8), "lokr_w2": (8, 8)}, 2),
    ],
    ids=["full", "w2_in_parts", "w1_in_parts"],
)
def test_a_files_alpha_counts_only_with_a_rank(load, tensors, scale):
    name = "transformer_blocks.0.attn.to_q"
    matrices = {role: torch.randn(shape) for role, shape in tensors.items()}
    matrices["alpha"] = torch.tensor(torch.inf if scale == 1 else 6.0)
    safetensors.torch.save_file({f"transformer.{name}.{role}": one for role, one in matrices.items()}, "a.safetensors")
    w1, w2 = (
        matrices[role] if role in matrices else matrices[f"{role}_a"] @ matrices[f"{role}_b"]
        for role in ("lokr_w1", "lokr_w2")
    )

    (lokr,) = load(**FULL, **starting("a.safetensors")).denoiser.adapters.values()

    torch.testing.assert_close(torch.kron(*lokr.layers[name].matrices.values()), scale * torch.kron(w1, w2))


@pytest.mark.long_but("a_lokr_for_a_lora", "another_factor")
@pytest.mark.parametrize(
    ("tensors", "options", "says"),
    [
        pytest.param({"lokr_w1": (8, 8), "lokr_w2": (8, 8)}, {}, "Set network_type to lokr", id="a_lokr_for_a_lora"),
        pytest.param({"lokr_w1": (4, 4), "lokr_w2": (16, 16)}, FULL, "lokr_factor to 4", id="another_factor"),
        ({"lora_A.weight": (4, 64), "lora_B.weight": (64, 4)}, FULL, "Set network_type to lora"),
        ({"lokr_w1": (8, 8), "lokr_w2": (8, 8)}, LOW_RANK, "lokr_full_rank to true"),
        ({"lokr_w1": (8, 8), "lokr_w2_a": (8, 3), "lokr_w2_b": (3, 8)}, LOW_RANK, "Set lora_rank to 3"),
        ({"lokr_w1": (8, 8), "lokr_w2": (8, 9)}, FULL, "a model of other sizes"),
        ({"lokr_w1": (8, 8), "lokr_w2_a": (8, 3)}, FULL, "do not belong together"),
    ],
)
def test_a_file_that_the_job_cannot_start_from_is_refused_with_the_fix(load, tensors, options, says):
    stem = "transformer.transformer_blocks.0.attn.to_q"
    path = Path("a.safetensors")
    safetensors.torch.save_file({f"{stem}.{role}": torch.ones(shape) for role, shape in tensors.items()}, path)
    with pytest.raises(JobError, match=says):
        load(**options, **starting(path))


def test_a_lokr_of_a_layer_that_is_not_trained_is_kept(load):
    base = load(**FULL)
    (transformer,) = base.denoiser.transformers.values()
    layer = transformer.x_embedder
    w1 = torch.randn(2, 4) / 4
    w2 = torch.randn(layer.out_features // 2, layer.in_features // 4) / 4
    safetensors.torch.save_file({"lycoris_x_embedder.lokr_w1": w1, "lycoris_x_embedder.lokr_w2": w2}, "a.safetensors")
    before = losses(base)
    layer.weight.data += torch.kron(w1, w2)

    parts = load(**FULL, **starting("a.safetensors"))

    assert losses(parts) == pytest.approx(losses(base), rel=1e-5)
    assert losses(parts) != pytest.approx(before, rel=1e-5)
    (lokr,) = parts.denoiser.adapters.values()
    assert torch.equal(lokr.file_tensors()["transformer.x_embedder.lokr_w2"], w2)
