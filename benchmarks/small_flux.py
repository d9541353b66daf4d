"""The model and photos of the benchmarks that run on a CPU."""

import importlib.resources
from pathlib import Path

from tests.support.tiny_flux import build_flux

# From scikit-image's package: by NASA, public domain, and by Lav Varshney, CC0.
_PHOTOS = {"astronaut": "an astronaut in an orange suit beside a flag", "camera": "a man behind a camera on a tripod"}


def write_small_flux(folder: Path, layers: int, heads: int) -> None:
    """Into `model` and `photos`. The photos are square, so that every step has one shape."""
    build_flux(folder / "model", num_layers=layers, num_single_layers=2 * layers, num_attention_heads=heads)
    (photos := folder / "photos").mkdir(exist_ok=True)
    for name, caption in _PHOTOS.items():
        (photos / f"{name}.png").write_bytes((importlib.resources.files("skimage") / f"data/{name}.png").read_bytes())
        (photos / f"{name}.txt").write_text(caption)
