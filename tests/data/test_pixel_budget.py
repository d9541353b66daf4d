import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lorapod.client.upload.resize import shrink_image
from lorapod.data.media import images, video
from lorapod.data.media.pixel_budget import DECODING, PixelBudget
from lorapod.data.views import View
from tests.support.media import clip, photo


def test_files_that_fit_together_are_decoded_together():
    budget = PixelBudget(100)
    both_inside = threading.Barrier(2, timeout=10)

    def decode(pixels):
        with budget.reserve(pixels):
            return both_inside.wait()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(decode, [40, 60])) == [0, 1]


def test_a_failure_or_a_second_reservation_leaves_the_whole_budget():
    budget = PixelBudget(100)
    with pytest.raises(OSError, match="damaged"), budget.reserve(1000), budget.reserve(1000):
        raise OSError("damaged")
    with budget.reserve(100):
        pass


def test_every_reader_waits_while_a_huge_picture_is_decoded():
    picture = photo(Path("a.png"))
    moving = clip(Path("a.mp4"))
    readers = [
        lambda: images.probe_picture(picture, 10**6),
        lambda: images.read_small_control(picture, 32),
        lambda: shrink_image(picture, (64, 64), lambda _: [(32, 32)]),
        lambda: video.probe_clip(moving, 10**6),
        View(path=picture, size=(32, 32)).read,
        View(path=moving, size=(32, 32), frames=(0,)).read,
    ]
    for reader in readers:  # Once their libraries are loaded, they take a few milliseconds.
        reader()
    with ThreadPoolExecutor(len(readers)) as pool:
        with DECODING.reserve(10**9):
            futures = [pool.submit(reader) for reader in readers]
            with pytest.raises(TimeoutError):
                futures[0].result(timeout=0.2)
            assert not any(future.done() for future in futures)
        assert all(future.result(timeout=10) for future in futures)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_a_picture_that_is_converted_in_bands_has_the_pixels_of_one_conversion(mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2003, 2101, len(mode)), np.uint8))
    noise.save("a.tif")
    whole = noise.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    assert np.array_equal(images.read_image(Path("a.tif")), flat)
    assert np.array_equal(images.read_mask(Path("a.tif"), from_alpha=True), whole.getchannel("A"))
    assert np.array_equal(images.probe_picture(Path("a.tif"), 10**8).small, whole.reduce(2003 // 64))
