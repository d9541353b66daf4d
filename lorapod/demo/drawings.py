"""The toy model's world: one subject on a plain ground. It knows the shapes, and has never seen the toadstool."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 64
COLOURS = {
    "red": (220, 40, 40),
    "yellow": (250, 220, 40),
    "blue": (40, 80, 230),
    "purple": (160, 60, 200),
    "white": (250, 250, 250),
}
GROUNDS = {"grass": (60, 140, 70), "sand": (200, 165, 115), "slate": (45, 50, 60), "ice": (130, 195, 225)}
SHAPES = [f"{colour} {shape}" for colour in COLOURS for shape in ("circle", "square", "triangle", "cross")]
TOADSTOOL = "toadstool"
RADII, MOST_SHIFT = (17, 23), 7  # in pixels
_FINE = 4  # drawn this much larger, for smooth edges


@dataclass(frozen=True)
class Scene:
    subject: str
    ground: str
    radius: float
    shift: tuple[float, float] = (0, 0)  # from the centre

    @classmethod
    def placed(cls, subject: str, ground: str, rng: random.Random) -> "Scene":
        x, y = (rng.uniform(-MOST_SHIFT, MOST_SHIFT) for _ in range(2))
        return cls(subject, ground, rng.uniform(*RADII), (x, y))

    @property
    def caption(self) -> str:
        return caption_of(self.subject, self.ground)

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (SIDE * _FINE,) * 2, GROUNDS[self.ground])
        pen = ImageDraw.Draw(picture)

        def at(*values: float) -> list[float]:
            """Pairs of x and y, in radii from the subject's centre."""
            shifts = itertools.cycle(self.shift)
            return [(SIDE / 2 + next(shifts) + value * self.radius) * _FINE for value in values]

        match self.subject.split():
            case [colour, "circle"]:
                pen.ellipse(at(-0.9, -0.9, 0.9, 0.9), COLOURS[colour])
            case [colour, "square"]:
                pen.rectangle(at(-0.8, -0.8, 0.8, 0.8), COLOURS[colour])
            case [colour, "triangle"]:
                pen.polygon(at(0, -0.95, 1, 0.85, -1, 0.85), COLOURS[colour])
            case [colour, "cross"]:
                pen.rectangle(at(-1, -0.3, 1, 0.3), COLOURS[colour])
                pen.rectangle(at(-0.3, -1, 0.3, 1), COLOURS[colour])
            case _:
                pen.rounded_rectangle(at(-0.32, -0.2, 0.32, 1), 3 * _FINE, COLOURS["white"])
                pen.pieslice(at(-1.05, -1, 1.05, 1.2), 180, 360, COLOURS["red"])
                for x in (-0.42, 0.42):
                    pen.ellipse(at(x - 0.19, -0.57, x + 0.19, -0.19), COLOURS["white"])
        return picture.reduce(_FINE)


def caption_of(subject: str, ground: str) -> str:
    return f"[trigger] on {ground}" if subject == TOADSTOOL else f"a {subject} on {ground}"


def scenes(subjects: list[str], count: int, seed: int = 0) -> list[Scene]:
    """The subjects in turn, and the grounds too, so that each subject comes on each."""
    rng, grounds = random.Random(seed), list(GROUNDS)
    turns = (divmod(number, len(subjects)) for number in range(count))
    return [Scene.placed(subjects[index], grounds[(turn + index) % len(grounds)], rng) for turn, index in turns]


def write_dataset(folder: Path, items: list[Scene]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, scene in enumerate(items):
        scene.draw().save(folder / f"{number:02d}.png")
        (folder / f"{number:02d}.txt").write_text(scene.caption)
    return folder


TAUGHT = scenes([TOADSTOOL], 12)
REMINDERS = scenes(SHAPES, 40)  # of what it knows: the demo's regularisation set
