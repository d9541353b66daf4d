from pathlib import Path

from tests.support.footage import shot, write_video
from tests.support.media import photo


def test_windows_of_several_lengths_train_beside_a_still(run):
    write_video(Path("data/film.mp4"), shot(0, 18) + shot(1, 6))
    write_video(Path("data/blink.mp4"), shot(2, 2))
    photo(Path("data/still.png"), (96, 64))

    done = run("wan21_1b", steps=5, dataset_path="data", num_frames=9, trigger_word="ohwx")

    assert [len(item.frames) for item in done.job.datasets[0].items] == [1, 9, 9, 5, 0]
    assert done.finished
