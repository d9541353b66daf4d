"""Previews on a distilled model. Krea 2 Turbo is a tiny transformer with other weights."""

import itertools
import json
import os
import signal
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import safetensors.torch
import torch
from PIL import Image

from lorapod.core.errors import JobError
from lorapod.formats import events
from lorapod.models import DISTILLED, MODELS
from lorapod.report.snippets import diffusers_snippet
from lorapod.report.summary import TrainingSummary
from lorapod_trainer.inference.sample import starting_noise
from lorapod_trainer.runtime.reporter import Reporter
from lorapod_trainer.runtime.weight_files import Shards
from lorapod_trainer.train import loop
from tests.support.families import reference_for
from tests.support.families.krea2 import save_transformer

MODEL = MODELS["krea2"]


@pytest.fixture(scope="module")
def turbo(tmp_path_factory):
    folder = save_transformer(tmp_path_factory.mktemp("turbo"), seed=1)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_is_turbo": True}))  # diffusers ignores this key
    return folder.parent


@pytest.fixture
def options(turbo):
    """Params for a job that previews on Turbo before each step and after the last."""
    return {
        "steps": 2,
        "sample_every": 1,
        "sample_prompts": [{"prompt": "a cat", "sample_steps": 1}],
        "model": {"distilled_name_or_path": str(turbo)},
        "save": {"dtype": "fp32"},
    }


def assert_same_lora(job, other):
    first, second = (safetensors.torch.load_file(each.outputs.lora(MODEL.experts[0])) for each in (job, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def interrupt_reads(monkeypatch, is_interrupted, interrupt):
    """Call `interrupt` whenever the last block's first weight is read from a file that `is_interrupted`."""
    read = Shards.read

    def reading(self, name, like):
        if name == "transformer_blocks.1.attn.to_q.weight" and is_interrupted(self):
            interrupt()
        return read(self, name, like)

    monkeypatch.setattr(Shards, "read", reading)


def is_turbo(shards):
    return shards.config.get("_is_turbo", False)


def fail():
    raise OSError("Input/output error")


def test_a_preview_is_what_the_stock_turbo_pipeline_generates_with_the_lora(load, tiny, turbo, options):
    parts = load("krea2", **options | {"sample_every": 9, "sample_prompts": ["a cat"], "learning_rate": 0.05})
    with mock.patch.object(parts.family, "decode_latents", wraps=parts.family.decode_latents) as decode:
        assert loop.train(parts.job, parts, Reporter(lambda event: None))
    _, latents = decode.call_args.args

    reference = reference_for(MODEL)
    transformer = diffusers.Krea2Transformer2DModel.from_pretrained(turbo, subfolder="transformer")
    pipeline = diffusers.Krea2Pipeline.from_pretrained(
        tiny("krea2"), transformer=transformer, is_distilled=True, dtype=torch.float32
    )
    pipeline.load_lora_weights(parts.job.outputs.lora(MODEL.experts[0]))
    (preview,) = parts.job.previews
    noise = reference.as_pipeline_latents(pipeline, starting_noise(MODEL.spec.latent, preview))
    size = {"width": preview.width, "height": preview.height}
    (expected,) = pipeline(
        "a cat", num_inference_steps=8, guidance_scale=0, latents=noise, output_type="latent", return_dict=False, **size
    )
    torch.testing.assert_close(reference.as_output_latents(pipeline, latents), expected, atol=1e-3, rtol=0)


def test_training_has_the_same_bits_with_previews_and_without(run, options):
    previewed = run("krea2", **options)
    plain = run("krea2", **options | {"sample_prompts": []})

    assert (previewed.warnings, len(previewed.outputs.samples())) == ([], 3)
    assert_same_lora(previewed, plain)


def test_a_read_that_fails_halfway_costs_only_the_previews(run, options, monkeypatch):
    plain = run("krea2", **options | {"sample_prompts": []})
    interrupt_reads(monkeypatch, is_turbo, fail)

    done = run("krea2", **options)

    assert done.finished
    assert ["Input/output error" in warning for warning in done.warnings] == [True] * 3
    assert not done.outputs.samples()
    assert_same_lora(done, plain)


def test_a_stop_halfway_does_not_wait_for_the_weights_and_the_job_resumes_exactly(run, options, monkeypatch):
    plain = run("krea2", **options | {"sample_prompts": []})
    options |= {"name": "stopped", "train": {"skip_first_sample": True}}
    with monkeypatch.context() as patch:
        interrupt_reads(patch, is_turbo, lambda: os.kill(os.getpid(), signal.SIGTERM))
        stopped = run("krea2", **options)
    assert (stopped.finished, list(stopped.outputs.checkpoints())) == (False, [1])

    assert_same_lora(run("krea2", **options), plain)


def test_no_step_runs_on_weights_that_a_round_left_behind(load, run, options):
    plain = run("krea2", **options | {"sample_prompts": []})
    parts = load("krea2", **options | {"sample_every": 9, "train": {"skip_first_sample": True}})
    stops = itertools.chain([False, False], itertools.repeat(True))
    parts.previewer.generate(0, lambda: next(stops))

    assert loop.train(parts.job, parts, Reporter(lambda event: None))

    assert_same_lora(parts.job, plain)


def test_weights_that_cannot_be_read_again_end_the_job_after_a_checkpoint(load, options, monkeypatch):
    parts = load("krea2", **options | {"train": {"skip_first_sample": True}})
    interrupt_reads(monkeypatch, lambda shards: not is_turbo(shards), fail)

    with pytest.raises(JobError, match="Input/output error"):
        loop.train(parts.job, parts, Reporter(lambda event: None))

    assert (parts.stepper.steps_done, list(parts.job.outputs.checkpoints())) == (1, [1])


def test_a_turbo_of_other_sizes_is_not_used(load, options, tmp_path, caplog):
    deeper = save_transformer(tmp_path / "deeper", seed=1, blocks=3).parent
    parts = load("krea2", **options | {"model": {"distilled_name_or_path": str(deeper)}})

    parts.previewer.generate(0, lambda: False)

    assert DISTILLED not in parts.job.weights
    assert "has another architecture" in caplog.text
    assert [(preview.guidance, preview.shift) for preview in parts.job.previews] == [(5.5, None)]
    assert sum(isinstance(event, events.Sample) for event in parts.events) == 1


@pytest.mark.parametrize("has_turbo", [True, False])
def test_the_model_cards_snippet_runs_on_the_model_of_the_previews(run, tiny, options, monkeypatch, has_turbo):
    done = run("krea2", **options | {"steps": 1} | ({} if has_turbo else {"model": {}}))
    code = diffusers_snippet(TrainingSummary.in_folder(MODEL, done.job.process, done.outputs))
    assert (MODEL.distilled.repo in code) == has_turbo
    monkeypatch.chdir(done.outputs.folder)

    exec(code.replace(MODEL.distilled.repo, str(tiny("krea2"))).replace('"cuda"', '"cpu"'), names := {})

    assert names["pipe"].guidance_scale == (0 if has_turbo else 4.5)
    assert len(names["pipe"].transformer.peft_config) == 1
    assert Image.open(Path("output.png")).size == (done.job.previews[0].width, done.job.previews[0].height)
