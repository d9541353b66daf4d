import io
import itertools

import pytest
from PIL import Image

from lorapod.report.contact_sheet import MAX_SIDE, Cell, contact_sheet


def sheet_of(prompts, strengths=(1,), steps=(None,), size=(128, 128)):
    """Return a sheet of red tiles."""
    tile = Image.new("RGB", size, "red")
    cells = [
        Cell(tile=tile, prompt=f"{number}. {prompt}", strength=strength, step=step, seed=1)
        for (number, prompt), strength, step in itertools.product(enumerate(prompts), strengths, steps)
    ]
    return Image.open(io.BytesIO(contact_sheet(cells)))


def red_runs(pixels):
    return sum(is_red for is_red, _ in itertools.groupby(red > 200 and green < 60 for red, green, _ in pixels))


@pytest.mark.parametrize(
    ("prompts", "strengths", "steps", "shape"),
    [
        (["a"], [1], [None], (1, 1)),
        (["a", "b"], [0.5, 0.8, 1], [None], (2, 3)),
        (["a"], [0.5, 1], [100, 200, 300], (2, 3)),
        (["猫の写真" * 2000, "قطة\n\n😀", "x" * 10_000, *"abcdefg"], [1], [None], (2, 8)),
    ],
)
def test_rows_and_columns(prompts, strengths, steps, shape):
    sheet = sheet_of(prompts, strengths, steps)
    rows = red_runs(sheet.getpixel((70, y)) for y in range(sheet.height))
    columns = red_runs(sheet.getpixel((x, 90)) for x in range(sheet.width))
    assert (rows, columns) == shape


def test_each_label_is_shown():
    variants = [(["a"], [1], [1, 2]), (["b"], [1], [1, 2]), (["a"], [2], [1, 2]), (["a"], [1], [1, 3])]
    assert len({sheet_of(*variant).tobytes() for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [("café", "cafe"), ("Łódź — Straße", "Lodz - Strasse"), ("ohwx 草地上的 蘑菇, 4k", "ohwx [?], 4k")],
)
def test_text_that_the_font_lacks_is_shown_as_nearly_as_it_can_be(prompt, shown):
    assert sheet_of([prompt]).tobytes() == sheet_of([shown]).tobytes()


def test_curly_quotes_are_shown():
    assert sheet_of(["“a”"]).tobytes() != sheet_of(["[?]a[?]"]).tobytes()


def test_the_size_is_bounded():
    assert max(sheet_of(["a"] * 50, [0, 1], size=(768, 384)).size) <= MAX_SIDE
