"""The probe, validation, the best checkpoint and the early stop."""

import shutil
import signal

import pytest
import safetensors.torch
import torch

from lorapod.config.checks import check_fit
from lorapod.core.errors import JobError
from lorapod.formats import events
from lorapod.formats.checkpoint import read_checkpoint
from lorapod.formats.lora_file import step_of
from lorapod.formats.metrics import read_metrics
from lorapod.formats.scores import recommended_step, scores_in
from lorapod_trainer.run import build
from lorapod_trainer.train import loss_meter
from lorapod_trainer.train.evaluate import Evaluator
from tests.support.media import photos
from tests.support.scores import script_likeness

BUSY = {"learning_rate": 0.01, "network": {"dropout": 0.1}, "save": {"max_step_saves_to_keep": 1}, "save_every": 1}
PREVIEWED = {"sample_prompts": ["a cat"], "sample_every": 1}
EMA = {"ema_config": {"use_ema": True, "ema_decay": 0.5}, "switch_boundary_every": 1}


@pytest.fixture
def set_validation_losses(monkeypatch):
    """Return a function that replaces the measured validation losses. It takes each component's loss at each step."""
    monkeypatch.setattr(loss_meter, "READ_SECONDS", 0)
    monkeypatch.setattr("lorapod.formats.metrics.VALIDATION_PASSES", 1)
    losses_by_component = {}

    class ScriptedEvaluator(Evaluator):
        def __init__(self, process, examples, batches, stepper, *args, **kwargs):
            super().__init__(process, examples, batches, stepper, *args, **kwargs)
            self.stepper = stepper

        def mean_loss(self, cases, expert, should_stop):
            loss = super().mean_loss(cases, expert, should_stop)
            if loss is None or not cases[0].held_out:
                return loss
            return losses_by_component[expert.component][self.stepper.steps_done]

    monkeypatch.setattr(build, "Evaluator", ScriptedEvaluator)
    return losses_by_component.update


def saved(done):
    return [event for event in done.events if isinstance(event, events.Saved)][-1]


def metrics(done):
    return read_metrics(done.outputs.metrics.read_bytes())


def notices(done):
    return " ".join(event.message for event in done.events if isinstance(event, events.Warned))


def files(done):
    return {path.name: path.read_bytes() for paths in done.outputs.saves().values() for path in paths}


def test_the_probe_leaves_training_alone_and_gives_the_first_and_last_loss(run, monkeypatch):
    options = {"name": "n", "steps": 5, "train": EMA, **BUSY}
    rare = run(output_path="rare", **options)
    monkeypatch.setattr("lorapod.formats.metrics.PROBE_EVERY", 2)
    often = run(output_path="often", **options)
    assert files(often) == files(rare)
    probes = dict(metrics(often)["probe_loss"])
    assert list(probes) == [0, 2, 4, 5] and len(set(probes.values())) == 4
    assert dict(metrics(rare)["probe_loss"]) == {0: probes[0], 5: probes[5]}
    assert (saved(often).first_loss, saved(often).last_loss) == (probes[0], probes[5])
    assert [step for step, _ in metrics(often)["loss"]] == [1, 2, 3, 4, 5]


def test_the_first_probe_waits_for_the_first_step_and_is_still_the_untrained_models(run, monkeypatch):
    options = {"name": "n", "steps": 1, "train": EMA, **BUSY}
    late = run(output_path="late", **options)
    monkeypatch.setattr(Evaluator, "can_wait", lambda self: False)
    early = run(output_path="early", **options)
    firsts = [next(e for e in done.events if isinstance(e, events.Step | events.Evaluated)) for done in (late, early)]
    assert [type(event) for event in firsts] == [events.Step, events.Evaluated]
    assert metrics(late) == metrics(early)
    assert saved(late).first_loss != saved(late).last_loss


def test_the_probe_is_fixed_so_that_it_moves_only_when_the_lora_does(run, monkeypatch):
    monkeypatch.setattr("lorapod.formats.metrics.PROBE_EVERY", 1)
    still = [metrics(run(learning_rate=1e-12, seed=seed, network={"dropout": 0.5})) for seed in (1, 2)]
    probes = [loss for curves in still for _, loss in curves["probe_loss"]]
    assert probes == pytest.approx([probes[0]] * 10, rel=1e-6)
    assert len({round(loss, 4) for _, loss in still[0]["loss"]}) == 4


def test_each_expert_is_evaluated_across_its_own_noise_levels(load):
    parts = load("wan22_14b")
    example = parts.batches.sampler.at(0)[0]
    for expert in parts.job.model.experts:
        levels = [parts.batches.fixed(example, expert, number, 4).levels.item() for number in range(4)]
        low, high = expert.noise_range
        assert low < levels[0] < levels[1] < levels[2] < levels[3] <= high
        assert levels[3] - levels[0] > (high - low) / 2


def test_held_out_items_are_measured_and_never_trained_on(load, tmp_path):
    parts = load(dataset_path=str(photos(tmp_path / "four", 4)), validation=True, dataset={"flip_x": True})
    (held,) = (item.path for item in parts.job.datasets[0].items if item.held_out)
    trained = {example.target.path for index in range(12) for example in parts.batches.sampler.at(index)}
    assert len(trained) == 3 and held not in trained
    measured, fixed = [], parts.batches.fixed
    parts.batches.fixed = lambda example, *rest: measured.append((example, fixed(example, *rest))) or measured[-1][1]
    parts.evaluator.evaluate(lambda: False)
    assert {example.target.path for example, _ in measured[:12]} == {held}
    assert {example.target.path for example, _ in measured[12:]} == trained
    mean = torch.stack([parts.stepper.loss(batch) for _, batch in measured[:12]]).mean().item()
    assert parts.history.evaluations_of("validation")[0].loss == pytest.approx(mean, rel=1e-5)


def test_without_scores_a_job_stops_only_once_it_memorises_and_returns_its_last_save(run, set_validation_losses):
    set_validation_losses(transformer=[10, 2, 3, 7, 11, 1, 1])
    options = {"name": "n", "steps": 6, "train": EMA, **BUSY}
    done = run(validation={"every": 1, "patience": 2}, **options)
    last = saved(done)
    assert (done.finished, last.final, last.step, last.best_steps, last.best_validation) == (True, True, 4, {"": 4}, 2)
    assert [step for step, _ in metrics(done)["probe_loss"]] == [0, 4]

    again = run(validation={"every": 1, "patience": 2}, **options | {"steps": 20})
    assert saved(again).step == 4
    assert not [event for event in again.events if isinstance(event, events.Ready)]
    further = run(validation={"every": 1, "patience": 0}, **options)
    assert (saved(further).step, saved(further).best_steps) == (6, {"": 6})


def test_the_scores_delay_the_stop_and_their_choice_outlives_pruning(run, set_validation_losses, monkeypatch):
    set_validation_losses(transformer=[0.1, *range(5, 15)])
    script_likeness(monkeypatch, [0.3, 0.5, 0.7, 0.69, 0.68, 0.69])
    options = {"name": "n", "steps": 10, "train": EMA, **PREVIEWED, **BUSY}
    done = run(validation={"every": 1, "patience": 1}, **options)
    assert (saved(done).final, saved(done).step, saved(done).best_steps) == (True, 5, {"": 2})
    assert set(done.outputs.saves()) == {2, 4, None}
    assert notices(done).count("never fell below") == 1
    assert recommended_step(scores_in(metrics(done)), 5) == 2
    short = run(**options | {"steps": 2, "validation": True, "output_path": "short"})
    assert files(done)["n_000000002.safetensors"] == files(short)["n.safetensors"]

    again = run(validation={"every": 1, "patience": 1}, **options)
    assert saved(again).best_steps == {"": 2}
    assert not [event for event in again.events if isinstance(event, events.Ready)]


@pytest.mark.parametrize("last_likeness, best_step", [(0.5, 2), (0.9, 4)])
def test_the_final_previews_decide_for_both_experts(run, set_validation_losses, monkeypatch, last_likeness, best_step):
    set_validation_losses(transformer=[9, 0, 1, 0, 3], transformer_2=[9, 0, 5, 0, 4])
    script_likeness(monkeypatch, [0.3, 0, 0.7, 0, last_likeness])
    options = {"name": "n", "train": EMA, "learning_rate": 0.01, **PREVIEWED, "sample_every": 2}
    done = run("wan22_14b", validation={"every": 2}, **options)
    last = saved(done)
    assert (last.best_steps, last.best_validation) == ({"high_noise": best_step, "low_noise": best_step}, 2.5)
    assert [step_of(done.outputs.best_lora(expert, last)) for expert in done.job.model.experts] == [best_step] * 2
    assert metrics(done)["validation_loss_low_noise"][1] == (2, 5)
    assert metrics(done)["validation_loss"][1] == (2, 3)
    assert "never fell" not in notices(done)


@pytest.mark.long_but("experts")
@pytest.mark.parametrize(
    "key, train, every",
    [("wan22_14b", {"switch_boundary_every": 3}, 6), ("flux_dev", {"gradient_accumulation_steps": 4}, 4)],
    ids=["experts", "accumulation"],
)
def test_no_validation_comes_before_all_of_the_lora_has_had_an_update(run, set_validation_losses, key, train, every):
    set_validation_losses(transformer=[1] * 13, transformer_2=[1] * 13)
    done = run(key, steps=30, validation={"every": 1, "patience": 1}, train=train, save_every=every)
    assert [step for step, _ in metrics(done)["validation_loss"]] == [0, every, 2 * every]
    assert f"raised to {every}" in " ".join(check_fit(done.job.model, done.job.process))
    for path in done.outputs.saves()[every]:
        assert any(tensor.any() for name, tensor in safetensors.torch.load_file(path).items() if "lora_B" in name)


@pytest.mark.long_but("3")
@pytest.mark.parametrize("at, best_then", [(2, 2), (3, 3), (5, 5), (8, 8)], ids=["2", "3", "5", "8"])
def test_a_job_resumed_elsewhere_has_the_same_scores_best_and_last_step(
    run, set_validation_losses, monkeypatch, at, best_then
):
    set_validation_losses(transformer=[9, 0, 1, 0, 9, 0, 10, 0, 11])
    script_likeness(monkeypatch, [0.3, 0, 0.7, 0, 0.69, 0, 0.68, 0, 0.67])
    options = {"name": "n", "steps": 30, "validation": {"every": 2, "patience": 1}, "train": EMA, "learning_rate": 0.01}
    options |= {**PREVIEWED, "sample_every": 2}
    options |= {"network": {"dropout": 0.1}, "lora_alpha": 2, "save": {"dtype": "bf16"}}

    def stop(event):
        if isinstance(event, events.Step) and event.step == at:
            signal.raise_signal(signal.SIGTERM)

    unbroken, stopped = run(output_path="unbroken", **options), run(output_path="first", on_event=stop, **options)
    assert (stopped.finished, saved(stopped).final, saved(stopped).best_steps) == (False, False, {"": best_then})
    shutil.copytree("first/n/resume", "second/n/resume")
    shutil.copytree("first/n/samples", "second/n/samples")
    resumed = run(output_path="second", **options)
    assert [(saved(done).step, saved(done).best_steps) for done in (unbroken, resumed)] == [(8, {"": 2})] * 2
    for name in ("n.safetensors", "n_000000002.safetensors"):
        assert files(resumed)[name] == files(unbroken)[name]
    assert resumed.outputs.metrics.read_bytes() == unbroken.outputs.metrics.read_bytes()
    best = safetensors.torch.load_file(resumed.outputs.saves()[2][0])
    assert {tensor.dtype for tensor in best.values()} == {torch.bfloat16}
    first, second, other = (
        read_checkpoint(max(done.outputs.checkpoints().values())).state["history"]["run_id"]
        for done in (stopped, resumed, unbroken)
    )
    assert first == second != other


def test_another_holdout_is_another_job(run):
    run(name="n", validation=True)
    with pytest.raises(JobError, match=r"validation\.holdout was"):
        run(name="n", steps=6)


def test_a_nan_loss_before_any_training_is_blamed_on_the_base_model(load):
    parts = load()
    (transformer,) = parts.denoiser.transformers.values()
    transformer.proj_out.weight.fill_(torch.nan)
    with pytest.raises(JobError, match="base model may have NaN weights"):
        parts.evaluator.evaluate(lambda: False)
