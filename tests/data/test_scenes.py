import av
import numpy as np
import pytest

from lorapod.data.media.scenes import SceneFinder
from tests.support.footage import blend, shot

BLACK = [np.zeros_like(shot(0, 1)[0])]


def scenes(frames, fps=24):
    finder = SceneFinder()
    for pixels in frames:
        finder.add(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"))
    return [(scene.start, scene.stop) for scene in finder.scenes([index / fps for index in range(len(frames))])]


def lit(frames, *indexes):
    return [frame // 3 + 170 if index in indexes else frame for index, frame in enumerate(frames)]


@pytest.mark.parametrize(
    ("frames", "cuts"),
    [
        pytest.param(lambda: shot(0, 30) + shot(1, 20) + shot(2, 30), [30, 50], id="hard cuts"),
        pytest.param(lambda: shot(0, 30) + shot(1, 3) + shot(2, 30), [30, 33], id="a brief shot"),
        pytest.param(lambda: shot(1, 30, 0.25) + shot(1, 30, 0.25, first=14), [30], id="a jump cut"),
        pytest.param(lambda: shot(0, 30, 4) + shot(2, 30, 4), [30], id="a cut between pans"),
        pytest.param(lambda: shot(0, 20, 0) + shot(0, 40, 12) + shot(0, 20, 0, first=480), [], id="a whip pan"),
        pytest.param(lambda: [frame for frame in shot(0, 30, 6) for _ in range(3)], [], id="a cartoon on threes"),
        pytest.param(lambda: lit(shot(0, 90), 20, 50, 51, 52), [], id="flashes"),
        pytest.param(lambda: shot(3, 200, 0.5), [], id="a slow pan over a sky"),
        pytest.param(
            lambda: [(f * (1 - n / 90)).astype(np.uint8) for n, f in enumerate(shot(0, 48, 0))], [], id="dusk"
        ),
    ],
)
def test_cuts_are_found_and_nothing_else(frames, cuts):
    assert [first for first, _ in scenes(frames())] == [0, *cuts]


@pytest.mark.parametrize("length", [6, 12, 24, 48])
@pytest.mark.parametrize("speed", [0, 0.25])
@pytest.mark.parametrize("kind", ["dissolve", "fade"])
def test_no_scene_spans_a_dissolve_or_a_fade(kind, speed, length):
    before, after = shot(0, 60 + length, speed), shot(2, 60 + length, speed)
    between = blend(before[60:], after[:length])
    if kind == "fade":
        between = blend(before[60:], BLACK * length) + BLACK + blend(BLACK * length, after[:length])

    found = scenes(before[:60] + between + after[length:])

    assert 30 <= found[0][1] <= 60 + len(between) // 4
    assert 60 + len(between) * 3 // 4 <= found[-1][0] <= 90 + len(between)


def in_bars(frames):
    return [np.pad(frame, ((96, 96), (24, 24), (0, 0))) for frame in frames]


def test_bars_around_the_picture_hide_no_dissolve():
    before, after = shot(0, 72, 0.25), shot(2, 72, 0.25)
    found = scenes(in_bars(before[:60] + blend(before[60:], after[:12]) + after[12:]))
    assert found[0][1] <= 63 < 69 <= found[-1][0]


def test_bars_around_the_picture_hide_no_cut():
    frames = shot(1, 30, 0.25) + shot(1, 30, 0.25, first=14) + shot(2, 30)
    assert scenes(in_bars(frames)) == [(0, 30), (30, 60), (60, 90)]
