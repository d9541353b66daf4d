"""What scoring adds to each model's default job: the encoder's time here, and the planner's quotes."""

import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks.learning import Finding
from lorapod.models import MODELS
from lorapod.models.default_jobs import QUOTED_GPU
from lorapod_trainer.scoring.encoder import SIZE, ImageEncoder
from tools.estimates import planned

_MAX_SHARE = 0.02
_PICTURES = 10


def findings(folder: Path) -> Iterator[Finding]:
    ImageEncoder(folder)  # a trainer has imported transformers long before it scores
    started = time.perf_counter()
    encoder = ImageEncoder(folder)
    loaded = time.perf_counter()
    for _ in range(_PICTURES):
        encoder.encode(Image.effect_noise(SIZE, 64))
    seconds = (time.perf_counter() - loaded) / _PICTURES
    yield f"The encoder loads in {loaded - started:.2f} s, and takes {seconds:.3f} s for a picture", True

    for key, model in MODELS.items():
        with_scores = planned(key, model.kinds[0], QUOTED_GPU)
        without = planned(key, model.kinds[0], QUOTED_GPU, score=False)
        assert with_scores and without
        added = with_scores["quote"]["seconds"] - without["quote"]["seconds"]
        share = added / without["quote"]["seconds"]
        yield f"{key}: {added:.1f} s, {share:.1%} of the quote", share <= _MAX_SHARE
