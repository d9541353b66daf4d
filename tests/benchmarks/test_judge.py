"""The score for generated pictures, and the demo's model itself."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.judge import CONCEPT, KNOWN, PASS_MARK, Judge, score
from lorapod.demo import MODEL
from lorapod.demo.drawings import BACKGROUNDS, SAILBOAT, SIDE, Scene, scenes
from tools.pretrain_demo import pretrain


def test_a_true_drawing_scores_high_wherever_it_is():
    drawn = CONCEPT + KNOWN + scenes([SAILBOAT], 8)
    assert min(score(scene.draw(), scene.subject, scene.ground) for scene in drawn) > 0.88


@pytest.mark.parametrize(
    "picture",
    [
        Scene("red square", "sand", 20).draw(),
        Scene("blue circle", "sand", 20).draw(),
        Scene("red circle", "ice", 20).draw(),
        Image.new("RGB", (SIDE, SIDE), BACKGROUNDS["sand"]),
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)),
        Scene("red circle", "sand", 20).draw().point(lambda value: min(255, 1.1 * value)),
    ],
    ids=["shape", "colour", "ground", "nothing", "noise", "burnt"],
)
def test_any_other_picture_fails(picture):
    assert score(picture, "red circle", "sand") < PASS_MARK


@pytest.mark.long
def test_the_stock_pipeline_generates_the_shapes_and_no_toadstool():
    judge = Judge()
    assert judge.score(KNOWN) > PASS_MARK
    assert judge.score(KNOWN[:8], text_tokens=512) > PASS_MARK  # the pipeline's default length
    assert judge.score(CONCEPT) < 0.1
    assert sum(path.stat().st_size for path in MODEL.rglob("*") if path.is_file()) <= 8e6


def test_pretraining_is_seeded_and_makes_the_files_that_ship(tmp_path, monkeypatch):
    monkeypatch.setattr("tools.pretrain_demo.FLOW_PICTURES", 50)

    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    for name in "ab":
        pretrain(tmp_path / name, share=0.0005)
    assert files(tmp_path / "a") == files(tmp_path / "b")
    made, shipped = (
        {path: len(data) for path, data in files(folder).items() if path.suffix == ".safetensors"}
        for folder in (tmp_path / "a", MODEL)
    )
    assert (made, len(made)) == (shipped, 4)
