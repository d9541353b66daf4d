"""The model and photos of the benchmarks that run on a CPU."""

from pathlib import Path

from lorapod.demo import write_photos
from lorapod_trainer.tiny_flux import build_flux


def write_small_flux(folder: Path, layers: int, heads: int) -> None:
    """Into `model` and `photos`. The photos are square, so that every step has one shape."""
    build_flux(folder / "model", num_layers=layers, num_single_layers=2 * layers, num_attention_heads=heads)
    write_photos(folder / "photos")
    for photo in (folder / "photos").iterdir():
        if photo.stem not in ("astronaut", "camera"):
            photo.unlink()
