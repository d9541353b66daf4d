"""The engine, in this process: what it keeps between tasks, and what it does not."""

import gc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from lorapod.core.errors import JobError
from lorapod.formats import events
from lorapod.formats.generation import AppliedLora
from lorapod.formats.generation_events import Generated, Timed
from lorapod.models import MODELS, RECOVERY
from lorapod.weights.resolve import ADAPTER
from lorapod_trainer.inference import engine, task_loras
from lorapod_trainer.inference.engine import Engine
from lorapod_trainer.runtime.reporter import Reporter
from tests.support.generation import base_of, picture_of, pixels_of, random_lora, task_of
from tests.support.media import photo
from tests.support.single_files import save_single_file
from tests.support.small import FAMILIES
from tests.support.tiny import copy_with_short_prompts

KEY = "flux_dev"


class Loaded:
    """An engine and its events."""

    def __init__(self, base):
        self.base = base
        self.events = []
        self.engine = Engine(base, Reporter(self.events.append))

    def run(self, *pictures):
        self.events.clear()
        self.engine.run(task_of(self.base, *pictures))
        return [pixels_of(picture) for picture in pictures]

    @property
    def timed_parts(self):
        return {event.part for event in self.events if isinstance(event, Timed)}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short") / KEY
    copy_with_short_prompts(KEY, tiny(KEY), folder)
    return folder


def fresh(base, picture):
    return Loaded(base).run(picture)[0]


def live_tensor_bytes():
    """Return the size of the tensors that this test has made and that still exist."""
    gc.collect()
    return sum(each.untyped_storage().nbytes() for each in gc.get_objects() if isinstance(each, torch.Tensor))


def quick_only(key):
    return key if key == "wan22_14b" or not isinstance(key, str) else pytest.param(key, marks=pytest.mark.long)


@pytest.mark.parametrize("key", [quick_only(key) for key in FAMILIES])
def test_a_warm_offloaded_engine_gives_the_bits_of_a_fresh_resident_one(tiny, key):
    model = MODELS[key]
    one = random_lora(key, tiny(key), "one", seed=1, rank=3)
    other = random_lora(key, tiny(key), "other", seed=2, is_lokr=True)
    control = (photo(Path("control.png"), (96, 64)),)
    wanted = picture_of("wanted", other, steps=3, controls=control if model.needs_controls else ())
    earlier = picture_of("earlier", one, other, prompt="a dog", controls=control if model.controls else ())
    resident = base_of(key, tiny(key), qtype="int8")
    placement = {"offloaded_blocks": resident.plan.placement.blocks, "text_encoder": "host"}
    warm = Loaded(base_of(key, tiny(key), qtype="int8", idle_expert="host", **placement))

    (before,) = warm.run(earlier)
    (after,) = warm.run(wanted)

    assert "loading" not in warm.timed_parts
    assert np.array_equal(after, fresh(resident, wanted))
    assert not np.array_equal(after, before)


def test_nothing_is_left_of_a_task_even_if_it_fails_half_way(folder):
    lora = random_lora(KEY, folder, "good", seed=1)
    damaged = random_lora(KEY, folder, "damaged", seed=2)
    tensors = safetensors.torch.load_file(damaged.files["transformer"])
    tensors[max(tensors)] = torch.full_like(tensors[max(tensors)], torch.nan)
    safetensors.torch.save_file(tensors, damaged.files["transformer"])
    del tensors
    warm = Loaded(base_of(KEY, folder))
    (plain,) = warm.run(picture_of("plain"))
    held = live_tensor_bytes()

    with pytest.raises(JobError, match=r"damaged_transformer\.safetensors has NaN") as caught:
        warm.run(picture_of("first", lora, prompt="a dog"), picture_of("second", lora, damaged))
    assert caught.value.code == "invalid_request"
    assert [path.name for path in sorted(Path("out").iterdir())] == ["first.png", "plain.png"]
    with pytest.raises(JobError, match=r"huge\.png came out as NaN") as caught:
        warm.run(picture_of("huge", lora, strength=1e30))
    del caught

    assert live_tensor_bytes() == held
    assert np.array_equal(warm.run(picture_of("again"))[0], plain)
    assert np.array_equal(warm.run(picture_of("off", lora, strength=0))[0], plain)


def test_a_file_that_is_replaced_under_its_path_is_read_again(folder):
    warm = Loaded(base_of(KEY, folder))
    picture = picture_of("a", random_lora(KEY, folder, "lora", seed=1))
    (before,) = warm.run(picture)
    random_lora(KEY, folder, "lora", seed=2)

    (after,) = warm.run(picture)

    assert np.array_equal(after, fresh(warm.base, picture))
    assert not np.array_equal(after, before)


def test_a_lokr_acts_as_the_lora_of_its_kronecker_product(folder):
    lokr = random_lora(KEY, folder, "lokr", seed=1, is_lokr=True, strength=0.7)
    tensors = safetensors.torch.load_file(lokr.files["transformer"])
    whole = {}
    for stem in {key.rpartition(".")[0] for key in tensors}:
        change = 0.7 * torch.kron(tensors[f"{stem}.lokr_w1"], tensors[f"{stem}.lokr_w2"])
        whole |= {f"{stem}.lora_B.weight": change, f"{stem}.lora_A.weight": torch.eye(change.shape[1])}
    safetensors.torch.save_file(whole, "whole.safetensors")
    lora = AppliedLora(name="whole", files={"transformer": Path("whole.safetensors")})

    of_lokr, of_lora, plain = Loaded(base_of(KEY, folder)).run(
        picture_of("a", lokr), picture_of("b", lora), picture_of("c")
    )

    assert np.abs(of_lokr - of_lora).max() <= 1 < np.abs(of_lokr - plain).max()


def test_each_prompt_control_and_file_is_read_once_for_a_grid(tiny):
    key = "flux2_klein_4b"
    loras = [random_lora(key, tiny(key), f"step{seed}", seed=seed) for seed in (1, 2)]
    settings = {"controls": (photo(Path("control.png"), (96, 64)),), "steps": 1, "guidance": 1}
    grid = [(prompt, strength, lora) for prompt in "ab" for strength in (0.5, 1) for lora in loras]
    pictures = [picture_of(str(n), lora, prompt=p, strength=s, **settings) for n, (p, s, lora) in enumerate(grid)]
    warm = Loaded(base_of(key, tiny(key)))
    warm.run(pictures[0])
    with (
        mock.patch.object(task_loras, "read_adapter_file", wraps=task_loras.read_adapter_file) as read,
        mock.patch.object(engine, "to_latents", wraps=engine.to_latents) as encode_control,
        mock.patch.object(warm.engine, "_text_encoder", wraps=warm.engine._text_encoder) as encode_prompt,
    ):
        results = warm.run(*pictures)

    assert (read.call_count, encode_control.call_count, encode_prompt.call_count) == (2, 1, 2)
    assert [event.index for event in warm.events if isinstance(event, Generated)] == [0, 4, 2, 6, 1, 5, 3, 7]
    assert len({result.tobytes() for result in results}) == len(grid)
    assert np.array_equal(results[-1], warm.run(pictures[-1])[0])


def test_a_bad_input_is_refused_before_anything_is_loaded(folder, tiny):
    Path("text.safetensors").write_text("not a LoRA")
    Path("text.png").write_text("not a picture")
    large = photo(Path("large.png"), (1200, 1000))
    text, missing = (
        AppliedLora(name=name, files={"transformer": Path(f"{name}.safetensors")}) for name in ("text", "gone")
    )
    foreign = random_lora("wan22_14b", tiny("wan22_14b"), "wan", seed=1)
    foreign = AppliedLora(name="wan", files={"transformer": foreign.files["transformer"]})
    edits = base_of("flux2_klein_4b", tiny("flux2_klein_4b"))
    cases = [
        (base_of(KEY, folder), picture_of("a", text), r"The LoRA .*text\.safetensors"),
        (base_of(KEY, folder), picture_of("a", missing), r"gone\.safetensors does not exist"),
        (base_of(KEY, folder), picture_of("a", foreign), r"wan_transformer\.safetensors is for another model"),
        (base_of(KEY, folder), picture_of("a", controls=(large,)), "flux_dev takes no ctrl_img"),
        (edits, picture_of("a", controls=(Path("text.png"),)), r"ctrl_img text\.png cannot be decoded"),
        (edits, picture_of("a", controls=(large,)), r"ctrl_img large\.png has 1 megapixels"),
    ]
    for base, picture, message in cases:
        loaded = Loaded(base)
        with pytest.raises(JobError, match=message) as caught:
            loaded.run(picture_of("good"), picture)
        assert caught.value.code == "invalid_request"
        assert "loading" not in loaded.timed_parts


def test_a_single_file_and_a_reloaded_encoder_change_nothing_and_the_training_adapter_is_ignored(folder):
    picture = picture_of("a", random_lora(KEY, folder, "lora", seed=1))
    save_single_file(Path("model.safetensors"), KEY, folder / "transformer")
    assistant = random_lora(KEY, folder, "assistant", seed=2).files["transformer"]
    weights = {"transformer": Path("model.safetensors"), ADAPTER: assistant}
    loaded = Loaded(base_of(KEY, folder, weights=weights, text_encoder="disk"))
    loaded.run(picture_of("earlier"))

    assert np.array_equal(loaded.run(picture)[0], fresh(base_of(KEY, folder), picture))
    assert "loading" in loaded.timed_parts


def test_a_recovery_adapter_stays_on_when_loras_come_and_go(folder):
    recovery = {RECOVERY: random_lora(KEY, folder, "recovery", seed=1).files["transformer"]}
    warm = Loaded(base_of(KEY, folder, weights=recovery, qtype="uint4", recovery_adapter="an adapter"))
    (before,) = warm.run(picture_of("a"))
    warm.run(picture_of("b", random_lora(KEY, folder, "lora", seed=2)))

    assert np.array_equal(warm.run(picture_of("a"))[0], before)
    assert not np.array_equal(fresh(base_of(KEY, folder, weights=recovery, qtype="uint4"), picture_of("a")), before)


def test_only_the_planned_shapes_are_tiled(folder):
    wide = {"width": 320, "height": 32, "steps": 1}
    whole = Loaded(base_of(KEY, folder))
    (expected,) = whole.run(picture_of("a", **wide))
    tiled = task_of(base_of(KEY, folder, tiled_shapes=((320, 32, 1),)), picture_of("tiled", **wide))

    whole.engine.run(tiled)

    assert not np.array_equal(pixels_of(tiled.pictures[0]), expected)
    assert np.array_equal(whole.run(picture_of("a", **wide))[0], expected)


def test_layers_that_are_left_out_are_warned_of_once(folder):
    lora = random_lora(KEY, folder, "lora", seed=1)
    tensors = safetensors.torch.load_file(lora.files["transformer"]) | {"lora_te1_x.lora_up.weight": torch.ones(2, 2)}
    safetensors.torch.save_file(tensors, "both.safetensors")
    both = AppliedLora(name="both", files={"transformer": Path("both.safetensors")})
    loaded = Loaded(base_of(KEY, folder))

    loaded.run(picture_of("a", both), picture_of("b", both, strength=0.5))

    (warning,) = (event.message for event in loaded.events if isinstance(event, events.Warned))
    assert "both.safetensors also changes a text encoder" in warning


def test_a_saved_lora_generates_the_last_preview_of_its_job(run):
    done = run(
        learning_rate=0.05,
        sample_prompts=["a cat"],
        sample={"format": "png", "width": 96, "height": 64},
        train={"skip_first_sample": True, "ema_config": {"use_ema": False}},
        save={"dtype": "fp32"},
    )
    (request,) = done.job.previews
    ((_, _, preview_file),) = done.outputs.samples()
    lora = AppliedLora(name="job", files={"transformer": done.outputs.saves()[None][0]})
    loaded = Loaded(base_of(KEY, Path(done.job.process.model.name_or_path)))

    with_lora, plain = loaded.run(picture_of("a", lora, **vars(request)), picture_of("b", **vars(request)))

    assert np.abs(with_lora - np.asarray(Image.open(preview_file))).max() <= 1 < np.abs(with_lora - plain).max()
