from dataclasses import replace
from pathlib import Path

import pytest

from lorapod.config.job_file import parse_process
from lorapod.config.presets import load_preset
from lorapod.core.errors import JobError
from lorapod.demo import MODEL as TOY
from lorapod.formats.generation import AppliedLora
from lorapod.formats.safetensors_header import read_header
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.hardware.machine import assumed_machine, this_machine
from lorapod.hardware.nvml import GIB
from lorapod.models import MODELS
from lorapod.planning.generation import estimate_generation, leaner_plan, plan_generation
from lorapod.planning.generation_workload import generation_workload
from tests.support.generation import base_of, picture_of, random_lora


def machine(gpu, ram_gib=64):
    return replace(assumed_machine(KNOWN_GPUS[gpu], 1), ram_bytes=ram_gib * GIB)


def process_of(key, **settings):
    block = load_preset(MODELS[key])
    block["model"].update(settings)
    return parse_process(block)


def workload(key, *, side=1024, frames=1, loras=1, count=1, **settings):
    """Describe stock weights and LoRAs that have not been downloaded."""
    model = MODELS[key]
    files = {expert.component: Path("later.safetensors") for expert in model.experts}
    controls = (Path("control.png"),) * (model.needs_controls or model.starts_from_picture)
    request = {"width": side, "height": side, "frames": frames, "steps": 20, "controls": controls}
    picture = picture_of("a", *[AppliedLora(name="a", files=files)] * loras, **request)
    return generation_workload(model, process_of(key, **settings), {}, [picture] * count)


@pytest.mark.parametrize("key", MODELS)
def test_every_model_keeps_the_stock_picture_on_an_h100_and_fits_a_small_4090_host(key):
    task = workload(key, side=640, frames=33) if MODELS[key].kind == "video" else workload(key)

    large = plan_generation(task, machine("H100"))
    small = plan_generation(task, machine("RTX 4090", 32))

    placement = large.placement
    assert (placement.qtype, placement.qtype_te, placement.offloaded_blocks, large.tiled_shapes) == (None, None, 0, ())
    assert max(small.estimated_peak_bytes.values()) <= small.budget_bytes
    assert small.estimated_host_bytes <= 32 * GIB


def test_offloading_comes_before_quantising_and_reloading_comes_last():
    roomy, tight = (plan_generation(workload("flux_dev"), machine("RTX 4090", ram)).placement for ram in (64, 6))

    assert (roomy.qtype, roomy.text_encoder, roomy.offloaded_blocks > 0) == (None, "host", True)
    assert (tight.qtype, tight.text_encoder, tight.offloaded_blocks) == ("qfloat8", "disk", 0)


def test_settings_are_obeyed_and_named_if_they_leave_no_plan():
    asked = workload("flux_dev", quantize=True, qtype="nf4", quantize_te=True)
    placement = plan_generation(asked, machine("H100")).placement
    assert (placement.qtype, placement.qtype_te) == ("nf4", "qfloat8")

    with pytest.raises(
        JobError, match=r"qwen_image at 1024x1024 .* remove model.quantize and model.layer_off"
    ) as caught:
        plan_generation(workload("qwen_image", quantize=False, layer_offloading=False), machine("RTX 4090"))
    assert caught.value.code == "out_of_memory"
    with pytest.raises(JobError, match=r"with 321 frames .* lower width or height or num_frames"):
        plan_generation(workload("wan21_14b", side=2048, frames=321), machine("RTX 4090"))


def test_a_loaded_model_stays_for_other_sizes_and_loras_unless_they_do_not_fit():
    gpu = machine("RTX 4090")
    loaded = plan_generation(workload("flux_dev"), gpu).placement

    for task in (workload("flux_dev", side=768, loras=0), workload("flux_dev", loras=2, count=9)):
        assert plan_generation(task, gpu, loaded).placement == loaded
    assert plan_generation(workload("flux_dev", side=768, loras=0), gpu).placement != loaded
    assert (
        plan_generation(workload("flux_dev", loras=8), gpu, loaded).placement.offloaded_blocks > loaded.offloaded_blocks
    )
    assert plan_generation(workload("flux_dev", quantize=True), gpu, loaded).placement.qtype


def test_a_loaded_model_does_not_stay_if_it_would_change_the_picture():
    gpu = machine("RTX 4090")
    loaded = plan_generation(workload("flux_dev", side=512), gpu).placement
    large = workload("flux_dev", side=1536)

    plan = plan_generation(large, gpu, loaded)

    assert (plan.placement != loaded, plan.tiled_shapes) == (True, ())  # beside `loaded`, it would have to be tiled


def test_each_leaner_plan_has_a_lower_peak_until_there_is_none():
    task = workload("zimage")
    plan = plan_generation(task, machine("H100"))
    peaks = []
    while plan:
        peaks.append(max(plan.estimated_peak_bytes.values()))
        plan = leaner_plan(task, machine("H100"), plan)

    assert len(peaks) > 3
    assert peaks == sorted(set(peaks), reverse=True)


def test_a_warm_estimate_is_mostly_sampling_which_grows_with_the_pictures():
    gpu = machine("H100")
    plan = plan_generation(workload("flux_dev"), gpu)
    cold, warm = (estimate_generation(workload("flux_dev"), gpu, plan, is_loaded=state) for state in (False, True))
    four = estimate_generation(workload("flux_dev", count=4), gpu, plan, is_loaded=True)

    assert warm == cold | {"starting": 0, "loading": 0}
    assert cold["loading"] > 20
    assert (four["sampling"], four["swapping"]) == (4 * warm["sampling"], warm["swapping"])


@pytest.mark.parametrize("is_lokr", [False, True])
def test_a_file_that_is_there_is_counted_by_its_header(is_lokr):
    lora = random_lora("flux_dev", TOY, "lora", seed=1, is_lokr=is_lokr)
    weights = base_of("flux_dev", TOY).weights
    task = generation_workload(MODELS["flux_dev"], process_of("flux_dev"), weights, [picture_of("a", lora, lora)])

    assert task.lora_values == 2 * sum(each.size for each in read_header(lora.files["transformer"]).tensors.values())
    placement = plan_generation(task, this_machine("cpu")).placement
    assert (placement.device, placement.text_encoder, placement.qtype) == ("cpu", "device", None)
