import pytest
import safetensors.torch
import torch
from PIL import Image

from lorapod.core.errors import JobError
from lorapod.formats import events
from lorapod.process import liveness
from lorapod_trainer.families.flux import Flux
from lorapod_trainer.runtime import devices
from lorapod_trainer.train.forward_backward import ForwardBackward
from tests.support.media import clip


def final(done):
    return safetensors.torch.load_file(done.outputs.saves()[None][0])


def equal(first, second):
    return all(torch.equal(tensor, second[name]) for name, tensor in first.items())


@pytest.mark.long
def test_the_seed_decides_the_lora_and_previews_and_saves_do_not(run):
    options = {"learning_rate": 0.01, "network": {"dropout": 0.1}}
    first = final(run(seed=1, **options))
    assert equal(first, final(run(seed=1, sample_prompts=["a cat"], sample_every=1, save_every=1, **options)))
    assert not equal(first, final(run(seed=2, **options)))


def test_a_job_reports_parameters_loss_and_peak_memory(run):
    done = run(steps=40, learning_rate=0.01)
    (ready,), (saved,) = ([e for e in done.events if isinstance(e, kind)] for kind in (events.Ready, events.Saved))
    assert ready.trainable_parameters == sum(tensor.numel() for tensor in final(done).values())
    assert saved.last_loss < saved.first_loss
    assert saved.peak_memory_bytes > 100e6


@pytest.mark.long_but("no_first")
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"sample_every": 2}, [0, 2, 4, 5]),
        ({"sample_every": 2, "sample": {"sample_start_step": 3}}, [0, 4, 5]),
        ({"train": {"skip_first_sample": True}}, [5]),
    ],
    ids=["periodic", "late_start", "no_first"],
)
def test_when_previews_are_generated(run, options, steps):
    assert [step for step, _, _ in run(steps=5, sample_prompts=["a cat"], **options).outputs.samples()] == steps


def test_a_previewed_step_has_its_lora_without_a_checkpoint_and_each_phase_reports_its_work(run, monkeypatch):
    phases = []
    working = set()

    def note_phase(event):
        if isinstance(event, events.Phase):
            phases.append(event.name)

    monkeypatch.setattr(liveness, "report_work", lambda: working.update(phases[-1:]))
    outputs = run(steps=5, sample_prompts=["a cat"], sample_every=2, save_every=9, on_event=note_phase).outputs
    assert outputs.saved_steps() == [2, 4]
    assert list(outputs.checkpoints()) == [5]
    assert working == {"encoding", "loading", "training", "evaluating", "previews"}


def test_previews_show_the_lora_at_the_strength_asked_for(run):
    prompts = [{"prompt": "a cat", "seed": 1, "network_multiplier": strength} for strength in (1, 0)]
    done = run(
        learning_rate=0.05, sample_prompts=prompts, sample={"format": "png"}, train={"ema_config": {"use_ema": False}}
    )
    before, _, after, switched_off = (path.read_bytes() for _, _, path in done.outputs.samples())
    assert before == switched_off != after


def test_a_job_on_clips_previews_clips(run, tmp_path):
    clip(tmp_path / "clips" / "a.mp4")
    done = run("wan21_1b", dataset_path="clips", num_frames=5, trigger_word="ohwx", sample_prompts=None)
    with Image.open(done.outputs.samples()[-1][2]) as preview:
        assert (preview.format, preview.n_frames) == ("WEBP", 5)


@pytest.mark.long
def test_a_failing_preview_only_warns(run, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    expected = final(run())
    monkeypatch.setattr(Flux, "decode_latents", fail)
    done = run(sample_prompts=["a cat"], sample_every=2)
    assert done.warnings == [f"Preview 1 at step {n} failed (OutOfMemoryError: CUDA out of memory)." for n in (0, 2, 4)]
    assert equal(final(done), expected)


def test_a_sharded_preview_that_runs_out_of_memory_leaves_no_process_waiting(load, monkeypatch):
    """An error while sampling ends all processes, which then restart with a smaller plan.

    Decoding involves only one process, so an error there is only a warning.
    """

    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    parts = load(sample_prompts=["a cat"])
    parts.denoiser.plan = parts.denoiser.plan.model_copy(update={"sharded": True})
    monkeypatch.setattr(Flux, "decode_latents", fail)
    parts.previewer.generate(0, lambda: False)
    assert "Preview 1 at step 0 failed" in parts.events[-1].message
    monkeypatch.setattr(Flux, "predict", fail)
    with pytest.raises(torch.OutOfMemoryError):
        parts.previewer.generate(0, lambda: False)


def test_a_damaged_preview_control_only_warns(run, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"not a picture")
    done = run("qwen_image_edit_2509", sample_prompts=[{"prompt": "a", "ctrl_img": "bad.png"}, "b"])
    assert [warning[:21] for warning in done.warnings] == ["Preview 1 is left out"]
    assert [index for _, index, _ in done.outputs.samples()] == [1, 1]


@pytest.mark.long
def test_running_out_of_memory_is_named(run, monkeypatch):
    monkeypatch.setattr(ForwardBackward, "loss", lambda *args: torch.empty(2**50))
    with pytest.raises(JobError, match="out of RAM") as raised:
        run()
    assert raised.value.code == "out_of_memory"
    assert "GPU ran out" in str(devices.memory_error(torch.OutOfMemoryError()))
    on_mig = RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1165')
    assert "GPU ran out" in str(devices.memory_error(on_mig))


def test_a_gpu_without_native_bf16_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(JobError, match="Tesla T4 has no native bf16"):
        devices.open_device("cuda:0", torch.bfloat16)
