"""A single-file base model in an offer for a remote worker."""

import pytest

from lorapod.client import JobError
from lorapod.client.container import disk_gb
from lorapod.models import MODELS
from tests.support.single_files import TOKEN, full_width_header, save_single_file


@pytest.mark.parametrize("where", ["pod", "endpoint"])
def test_a_link_that_does_not_fit_is_refused_before_anything_is_rented(world, model_site, where):
    with pytest.raises(JobError, match="fits flux_schnell, and not qwen_image") as refusal:
        world.prepare(where, model_path=model_site.share(full_width_header("flux_schnell")))
    assert TOKEN not in str(refusal.value)


def test_a_pods_disk_grows_with_a_large_file(world, model_site):
    link = model_site.share(full_width_header("qwen_image", "F32", blocks=60))
    offer = world.prepare("pod", model_path=link)

    assert offer.runpod["container_disk_gb"] >= disk_gb(MODELS["qwen_image"]) + 41
    assert offer.sent["params"]["model_path"] == link
    assert model_site.downloads == []


def test_a_file_on_this_computer_is_refused_and_one_on_the_volume_is_not(world, tiny, tmp_path):
    save_single_file(tmp_path / "m.safetensors", "qwen_image", tiny("qwen_image") / "transformer")
    with pytest.raises(JobError, match="give owner/repo/file or its download link"):
        world.prepare("pod", model_path="m.safetensors")

    offer = world.prepare("pod", model_path="/runpod-volume/m.safetensors")
    assert any("assumes the size" in warning for warning in offer.warnings)
