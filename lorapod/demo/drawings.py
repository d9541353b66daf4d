"""The pictures that the toy model is trained on: one subject on a plain background.

The model was pretrained on the coloured shapes. It has never seen the toadstool, which the demo teaches it, or the
sailboat, which benchmarks use as a second concept.
"""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 40, 40),
    "yellow": (250, 220, 40),
    "blue": (40, 80, 230),
    "purple": (160, 60, 200),
    "white": (250, 250, 250),
}
BACKGROUNDS = {"grass": (60, 140, 70), "sand": (200, 165, 115), "slate": (45, 50, 60), "ice": (130, 195, 225)}
SHAPES = [f"{colour} {shape}" for colour in COLOURS for shape in ("circle", "square", "triangle", "cross")]
TOADSTOOL = "toadstool"
SAILBOAT = "sailboat"
CONCEPTS = (TOADSTOOL, SAILBOAT)

# In pixels.
SIDE = 64
RADII = (17, 23)  # the smallest and the largest
_MAX_OFFSET = 7

_SUPERSAMPLING = 4  # a picture is drawn this many times larger and then reduced, for smooth edges


@dataclass(frozen=True)
class Scene:
    """The description of one picture."""

    subject: str  # one of CONCEPTS or SHAPES
    ground: str  # a key of BACKGROUNDS
    radius: float
    offset: tuple[float, float] = (0, 0)  # of the subject from the picture's centre

    @classmethod
    def placed(cls, subject: str, ground: str, rng: random.Random) -> "Scene":
        """Make a scene whose subject has a random position and size."""
        x = rng.uniform(-_MAX_OFFSET, _MAX_OFFSET)
        y = rng.uniform(-_MAX_OFFSET, _MAX_OFFSET)
        return cls(subject, ground, rng.uniform(*RADII), (x, y))

    @property
    def caption(self) -> str:
        if self.subject in CONCEPTS:
            return f"[trigger] on {self.ground}"
        return f"a {self.subject} on {self.ground}"

    def draw(self) -> Image.Image:
        side = SIDE * _SUPERSAMPLING
        picture = Image.new("RGB", (side, side), BACKGROUNDS[self.ground])
        pen = ImageDraw.Draw(picture)
        match self.subject.split():
            case [colour, "circle"]:
                pen.ellipse(self._to_pixels(-0.9, -0.9, 0.9, 0.9), COLOURS[colour])
            case [colour, "square"]:
                pen.rectangle(self._to_pixels(-0.8, -0.8, 0.8, 0.8), COLOURS[colour])
            case [colour, "triangle"]:
                pen.polygon(self._to_pixels(0, -0.95, 1, 0.85, -1, 0.85), COLOURS[colour])
            case [colour, "cross"]:
                pen.rectangle(self._to_pixels(-1, -0.3, 1, 0.3), COLOURS[colour])
                pen.rectangle(self._to_pixels(-0.3, -1, 0.3, 1), COLOURS[colour])
            case ["sailboat"]:
                pen.polygon(self._to_pixels(-1.05, 0.4, 1.05, 0.4, 0.6, 1, -0.6, 1), COLOURS["purple"])
                pen.polygon(self._to_pixels(0, -1, 0, 0.4, 0.95, 0.4), COLOURS["white"])
                pen.polygon(self._to_pixels(0, -0.7, 0, 0.4, -0.85, 0.4), COLOURS["yellow"])
            case _:
                self._draw_toadstool(pen)
        return picture.reduce(_SUPERSAMPLING)

    def _draw_toadstool(self, pen: ImageDraw.ImageDraw) -> None:
        stem = self._to_pixels(-0.32, -0.2, 0.32, 1)
        pen.rounded_rectangle(stem, 3 * _SUPERSAMPLING, COLOURS["white"])
        cap = self._to_pixels(-1.05, -1, 1.05, 1.2)
        pen.pieslice(cap, 180, 360, COLOURS["red"])
        for x in (-0.42, 0.42):
            spot = self._to_pixels(x - 0.19, -0.57, x + 0.19, -0.19)
            pen.ellipse(spot, COLOURS["white"])

    def _to_pixels(self, *coordinates: float) -> list[float]:
        """Convert x, y, x, y, ... from radii around the subject's centre to pixels of the enlarged picture."""
        return [
            (SIDE / 2 + offset + coordinate * self.radius) * _SUPERSAMPLING
            for coordinate, offset in zip(coordinates, itertools.cycle(self.offset))
        ]


def scenes(subjects: list[str], count: int, seed: int = 0) -> list[Scene]:
    """Make `count` scenes that go through the subjects in turn. In each round a subject gets the next background."""
    rng = random.Random(seed)
    grounds = list(BACKGROUNDS)
    placed_scenes = []
    for number in range(count):
        round_number, subject_index = divmod(number, len(subjects))
        ground = grounds[(round_number + subject_index) % len(grounds)]
        placed_scenes.append(Scene.placed(subjects[subject_index], ground, rng))
    return placed_scenes


def write_dataset(folder: Path, items: list[Scene]) -> Path:
    """Write a picture and a caption file for each scene, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, scene in enumerate(items):
        scene.draw().save(folder / f"{number:02d}.png")
        (folder / f"{number:02d}.txt").write_text(scene.caption)
    return folder


# The demo's datasets. The second keeps the model from forgetting the shapes.
TRAINING_SCENES = scenes([TOADSTOOL], 12)
REGULARISATION_SCENES = scenes(SHAPES, 40)
