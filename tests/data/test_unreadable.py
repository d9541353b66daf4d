import io

import pytest
from PIL import Image

from tests.support.intake import error_of, write_folder


def half_a_webp():
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "webp")
    return file.getvalue()[:1000]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jpg", b"", "is empty"),
        ("a.mp4", b"\n<!DOCTYPE html><title>403</title>", "is a web page"),
        ("a.png", b"version https://git-lfs.github.com/spec/v1\n", "is only a pointer of Git LFS"),
        ("a.jpg", b"\0\0\0\x0cJXL \r\n\x87\n", "is a JPEG XL image"),
        pytest.param("a.webp", half_a_webp(), "is cut off", id="webp"),
    ],
)
def test_a_file_is_refused_by_its_real_cause(name, content, cause):
    folder = write_folder("data", {name: content})
    assert f"{name} {cause}" in error_of("wan21_1b", dataset_path=folder, num_frames=5)
