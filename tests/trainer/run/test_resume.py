"""A run that is stopped and resumed, compared with the same run without a stop."""

import shutil
import signal

import pytest
import safetensors.torch
import torch

from lorapod.config.supported_keys import CHOICES
from lorapod.core.errors import JobError
from lorapod.formats import checkpoint, events
from lorapod.formats.checkpoint import read_checkpoint
from lorapod.models import MODELS
from lorapod_trainer.train import loss_meter
from lorapod_trainer.transforms import compiling
from tests.support import eventually
from tests.support.media import photo, photos

BUSY = {"learning_rate": 0.01, "steps": 7, "network": {"dropout": 0.1}}
EMA = {"ema_config": {"use_ema": True, "ema_decay": 0.5}}
EMA_OFF = {"train": {"ema_config": {"use_ema": False}}, "save": {"dtype": "fp32"}}


@pytest.fixture(autouse=True)
def _every_step_is_reported(monkeypatch):
    monkeypatch.setattr(loss_meter, "READ_SECONDS", 0)


def stop_at(step):
    def on_event(event):
        if isinstance(event, events.Step) and event.step == step:
            signal.raise_signal(signal.SIGTERM)

    return on_event


def files(done):
    return [path.read_bytes() for path in done.outputs.saves()[None]]


def last(done, kind):
    return [event for event in done.events if isinstance(event, kind)][-1]


@pytest.fixture
def assert_resumes_exactly(run, own_encoder_cache):
    def assert_resumes_exactly(key="flux_dev", at=3, **options):
        unbroken = run(key, name="n", output_path="unbroken", **options)
        stopped = run(key, name="n", output_path="broken", on_event=stop_at(at), **options)
        assert (stopped.finished, list(stopped.outputs.saves())) == (False, [at])
        # Another worker's cache, which lacks every other entry.
        for entry in sorted(own_encoder_cache.iterdir())[::2]:
            entry.unlink()
        torch.manual_seed(99)
        resumed = run(key, name="n", output_path="broken", **options)
        assert last(resumed, events.Resumed).step == at
        assert next(event.step for event in resumed.events if isinstance(event, events.Step)) == at + 1
        assert files(resumed) == files(unbroken)
        assert last(resumed, events.Saved).first_loss == last(unbroken, events.Saved).first_loss

    return assert_resumes_exactly


@pytest.mark.long_but("wan21_14b", "qwen_image")
@pytest.mark.parametrize("key", MODELS)
def test_every_model_in_bf16(assert_resumes_exactly, key):
    assert_resumes_exactly(key, **BUSY, save={"dtype": "fp32"}, train={"dtype": "bf16", **EMA})


@pytest.mark.long
def test_the_pass_that_compiles_does_not_change_later_dropout(assert_resumes_exactly, monkeypatch):
    """Each attempt makes that pass anew."""
    monkeypatch.setattr(compiling, "compile_blocks", lambda *args: None)
    monkeypatch.setattr(compiling, "save_cache", lambda path: None)
    assert_resumes_exactly(**BUSY, model={"compile": True})


@pytest.mark.long_but("adamw-wan22_14b")
@pytest.mark.parametrize("key", ["flux_dev", "wan22_14b", "qwen_image"])
@pytest.mark.parametrize("optimizer", CHOICES["train.optimizer"])
def test_every_optimiser_with_every_family(assert_resumes_exactly, optimizer, key):
    """At rank 64, matrices are large enough for 8-bit states. Wan stops before its second expert's first turn."""
    train = {"optimizer": optimizer, "lr_scheduler": "cosine", **EMA}
    assert_resumes_exactly(key, at=2, **BUSY, lora_rank=64, save={"dtype": "fp32"}, train=train)


@pytest.mark.long_but("restarts")
@pytest.mark.parametrize(
    "train",
    [
        {"gradient_accumulation": 2},
        {"gradient_accumulation_steps": 2, "lr_scheduler": "linear"},  # stops with gradients waiting
        {"lr_scheduler": "constant_with_warmup", "lr_scheduler_params": {"num_warmup_steps": 5}},
        {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_params": {"T_0": 2}},
        {"lr_scheduler": "step", "lr_scheduler_params": {"step_size": 2}},
    ],
    ids=["accumulated_passes", "accumulated_steps", "warmup", "restarts", "step_decay"],
)
def test_accumulation_and_schedules(assert_resumes_exactly, tmp_path, train):
    options = {"dataset_path": str(photos(tmp_path / "five", 5)), "batch_size": 2, "lora_alpha": 3}
    assert_resumes_exactly(**BUSY, **options, save={"dtype": "fp32"}, train=train)


def test_a_finished_job_trains_nothing_and_more_steps_resume_it(run):
    first = run(name="n", steps=3)
    short, again = files(first), run(name="n", steps=3)
    assert [type(event) for event in again.events] == [events.Resumed, events.Planned, events.Saved]
    assert last(again, events.Saved).last_loss == last(first, events.Saved).last_loss
    longer = run(name="n", steps=6)
    assert files(longer) == files(run(name="n", steps=6, output_path="unbroken"))
    assert [longer.outputs.saves()[3][0].read_bytes()] == short


def test_more_steps_follow_the_longer_schedule(run, load):
    options = {"name": "n", "learning_rate": 1.0, "train": {"lr_scheduler": "linear", "optimizer": "prodigy"}}
    run(steps=4, **options)
    assert load(steps=16, **options).stepper.optimizer.param_groups[0]["lr"] == pytest.approx(0.75)


def test_fewer_steps_than_were_done_end_the_job_there(run):
    run(name="n", steps=9, on_event=stop_at(5))
    done = run(name="n", steps=3)
    assert (done.finished, last(done, events.Saved).step, last(done, events.Saved).final) == (True, 5, True)
    assert "had reached step 5" in done.warnings[0]


@pytest.mark.long_but("empty")
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b'\\"step\\": 4', b'\\"step\\": 5'),
        lambda data: data.replace(b"lorapod_checkpoint", b"something_else_too"),
    ],
    ids=["truncated", "empty", "flipped_bit", "changed_step", "other_format"],
)
def test_a_damaged_checkpoint_is_skipped(run, damage):
    unbroken = run(name="n", output_path="unbroken", save_every=2, **BUSY)
    newest = run(name="n", save_every=2, on_event=stop_at(4), **BUSY).outputs.checkpoint(4)
    newest.write_bytes(damage(newest.read_bytes()))
    resumed = run(name="n", save_every=2, **BUSY)
    assert (last(resumed, events.Resumed).step, files(resumed)) == (2, files(unbroken))
    assert resumed.warnings == ["The checkpoint 000000004.checkpoint is damaged, so it was skipped and deleted."]
    assert list(resumed.outputs.checkpoints()) == [6, 7]


def test_a_later_releases_checkpoint_is_not_taken_for_a_damaged_one(run):
    path = run(name="n").outputs.checkpoint(4)
    path.write_bytes(data := path.read_bytes().replace(b'"lorapod_checkpoint":"2"', b'"lorapod_checkpoint":"3"'))
    with pytest.raises(JobError, match="newer lorapod"):
        run(name="n", steps=5)
    assert path.read_bytes() == data


def test_loras_with_no_checkpoint_are_never_overwritten(run):
    stopped = run(name="n", on_event=stop_at(2))
    saved = stopped.outputs.saves()[2][0].read_bytes()
    shutil.rmtree(stopped.outputs.folder / "resume")
    again = run(name="n")
    assert "earlier-1" in again.warnings[0]
    assert (again.outputs.folder / "earlier-1" / "n_000000002.safetensors").read_bytes() == saved
    shutil.rmtree(stopped.outputs.folder / "resume")
    with pytest.raises(JobError, match="would be overwritten"):
        run(name="n", steps=9)


@pytest.mark.long
def test_a_run_that_died_between_its_checkpoint_and_its_lora(run):
    done = run(name="n", sample_prompts=["a", "b"])
    expected, previews = files(done), done.outputs.samples()
    done.outputs.saves()[None][0].unlink()
    previews[-1][2].unlink()
    again = run(name="n", sample_prompts=["a", "b"])
    assert (files(again), [entry[:2] for entry in again.outputs.samples()]) == (expected, [p[:2] for p in previews])


def test_another_job_of_that_name_changes_nothing(run, tmp_path):
    folder = run(name="n", on_event=stop_at(2)).outputs.folder
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    photo(photos(tmp_path / "other") / "1.png", which=3)
    with pytest.raises(JobError, match=r"lora_rank was 4 and is now 8\..* The pictures") as raised:
        run(name="n", lora_rank=8, dataset_path="other")
    assert raised.value.code == "conflict"
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


@pytest.mark.long
def test_a_checkpoint_is_taken_by_the_clock_too(run):
    def steps_saved(**save):
        return [e.step for e in run("wan22_14b", save=save, steps=6).events if isinstance(e, events.Saved)]

    assert steps_saved() == [6]
    assert steps_saved(save_every_seconds=1e-9) == [1, 2, 3, 4, 5, 6]
    assert steps_saved(save_early=True) == [4, 6]  # the second expert's first step


def test_training_continues_while_a_save_is_written_and_does_not_change_it(run, monkeypatch):
    seen = []
    make_metadata = checkpoint.checkpoint_metadata

    def after_step_three(step, *args):
        """Hold up the save of step 2 before any of its files is written."""
        eventually(lambda: step != 2 or 3 in seen)
        return make_metadata(step, *args)

    expected = run(name="n", steps=2, output_path="short", **EMA_OFF).outputs
    monkeypatch.setattr(checkpoint, "checkpoint_metadata", after_step_three)
    done = run(name="n", save_every=2, on_event=lambda e: seen.append(getattr(e, "step", None)), **EMA_OFF).outputs
    assert done.saves()[2][0].read_bytes() == expected.saves()[None][0].read_bytes()
    early, late = (safetensors.torch.load_file(outputs.checkpoint(2)) for outputs in (expected, done))
    assert all(torch.equal(tensor, late[name]) for name, tensor in early.items())
    assert read_checkpoint(done.checkpoint(2)).state["step"] == 2
