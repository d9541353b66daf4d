"""Whole jobs that start from a LoRA, on the quick stand-in for the trainer."""

import hashlib
from pathlib import Path

import pytest

from tests.support.lora_headers import lokr, lora, save


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [(lora(rank=40), "('lora', 40, 40)"), (lokr(rank=6), "('lokr', 6, 6)")],
    ids=["lora", "lokr"],
)
def test_a_job_trains_and_resumes_at_the_files_rank(jobs, folder, shapes, expected):
    path = save("a.safetensors", shapes)
    jobs.unfinished(folder, from_lora=path)

    does = f"assert (process.network.type, process.network.lora_rank, process.network.lora_alpha) == {expected}"
    result = jobs(folder, from_lora=path, does=does)

    assert result["finished"]
    assert result["resumed_from_step"] > 0
    assert "and is now 48" in jobs(folder, from_lora=path, lora_rank=48)["error"]
    Path(path).unlink()
    assert jobs(folder, from_lora=path)["replayed"]


def test_a_file_for_another_model_is_refused_before_the_trainer_starts(jobs, folder):
    result = jobs(folder, from_lora=save("a.safetensors", lora("lora_unet_blocks_0_self_attn_q", 8, 1536, 1536)))
    assert "it has the layers of wan21_1b" in result["error"]
    assert jobs.launches == 0


def test_pretrained_lora_path_has_the_fingerprint_of_the_first_release(jobs, folder):
    """That release took the rank from the preset, and hashed the file as it was."""
    path = save("a.safetensors", lora("transformer.transformer_blocks.0.attn.to_q", 8))
    jobs.unfinished(folder, config={"device": "cpu", "network": {"pretrained_lora_path": path}})

    fingerprint = jobs.attempts(folder)[-1]["fingerprint"]

    assert (fingerprint["lora_rank"], fingerprint["lora_alpha"]) == (16, 16)
    assert fingerprint["pretrained_lora"] == [hashlib.sha256(Path(path).read_bytes()).hexdigest()]


def test_a_dora_stops_only_a_job_that_has_no_checkpoint(jobs, folder):
    """The first release started from such a file, and its checkpoints must still resume."""
    layer = "transformer.transformer_blocks.0.attn.to_q"
    dora = lora(layer, 8) | {f"{layer}.dora_scale": (3072, 1)}
    config = {"device": "cpu", "network": {"pretrained_lora_path": save("a.safetensors", dora)}}
    assert "is a DoRA" in jobs(folder, config=config)["error"]

    save("a.safetensors", lora(layer, 8))
    jobs.unfinished(folder, config=config)
    save("a.safetensors", dora)

    assert jobs(folder, config=config)["code"] == "conflict"  # It gets as far as comparing the file's hash.
