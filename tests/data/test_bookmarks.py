"""The windows of a video with one keyframe, or none, are read in one pass."""

from pathlib import Path

import psutil
import pytest
from PIL import Image

from lorapod.data.media import video
from lorapod.data.media.bookmarks import BOOKMARKS, Frame
from tests.support.footage import shot, write_video


def test_each_frame_is_decoded_once():
    decoded = []

    def frames():
        for number in range(100):
            decoded.append(number)
            yield Frame(number, None)

    with BOOKMARKS.kept():
        for first in range(0, 90, 10):
            with BOOKMARKS.resumed(Path("a"), range(first + 1), frames()) as decoder:
                assert next(frame.number for frame in decoder if frame.number >= first) == first
                assert any(frame.number == first + 10 for frame in decoder)
    assert decoded == list(range(91))


@pytest.mark.parametrize("name", ["a.mp4", "a.webp"])
def test_the_frames_are_the_same_in_any_order_and_the_file_is_closed(tmp_path, name):
    path = tmp_path / name
    if name == "a.mp4":
        write_video(path, shot(0, 160), g=130)
    else:
        first, *rest = map(Image.fromarray, shot(0, 160, size=(32, 16)))
        first.save(path, save_all=True, append_images=rest, method=0)
    windows = [[0, 1, 2], [2, 2, 5], [140, 150], [150, 159], [3, 4], [125, 135]]
    alone = [list(video.read_frames(path, window)) for window in windows]

    with BOOKMARKS.kept():
        assert [list(video.read_frames(path, window)) for window in windows] == alone
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
