from pathlib import Path

import pytest

from tests.support.footage import shot, write_video
from tests.support.intake import inspect


@pytest.mark.parametrize(("params", "frames", "count"), [({}, 33, 2), ({"num_frames": 17}, 17, 4)])
def test_a_raw_request_trains_a_video_with_no_further_params(params, frames, count):
    write_video(Path("film.mp4"), shot(0, 70))
    buckets = inspect("wan21_1b", dataset_path="film.mp4", **params)["dataset"]["buckets"]
    assert buckets == [{"width": 96, "height": 64, "frames": frames, "count": count}]
