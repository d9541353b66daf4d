from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from lorapod.formats.metrics import Evaluation, TrainingHistory
from lorapod.formats.records import Save, SavedLora
from lorapod.report.summary import LoraFile
from tests.support.console import launch_chromium
from tests.support.media import photo, photos
from tests.support.pages import MARKUP

pytestmark = pytest.mark.browser
# Elements that reach out of the window or their panel. Code scrolls within its own box.
_STRAYS = """() => [...document.querySelectorAll("body *:not(pre code)")].filter(element => {
    const box = element.getBoundingClientRect()
    const room = (element.closest(".panel") ?? document.body).getBoundingClientRect()
    return box.left < room.left - 1 || box.right > room.right + 1
}).map(element => element.outerHTML.slice(0, 80))"""


@pytest.fixture
def report(trained_job):
    photo(photos(Path("data"), 4) / f"{'long' * 40}.png", (200, 64), caption=f"{MARKUP} {'w' * 300}")
    job = trained_job(dataset_path="data", sample_prompts=[MARKUP, "w" * 300], steps=2000)
    job.write_previews(steps=range(0, 2001, 250))
    job.loras = job.last_loras = [LoraFile(file=f"{'n' * 100}.safetensors", step=2000)]
    for step in range(250, 2001, 250):
        job.saves.append(Save(step=step, loras=[SavedLora(file=f"n_{step:09d}.safetensors", step=step)]))
    evaluations = [Evaluation(kind="probe", step=step, losses={"": 1 / (step + 900)}) for step in range(0, 2001, 100)]
    job.outputs.metrics.write_bytes(TrainingHistory(losses=[0.5] * 2000, evaluations=evaluations).dump_metrics())
    (path := Path("report.html")).write_bytes(job.report())
    return path.absolute().as_uri()


@pytest.mark.parametrize(("width", "lines"), [(1440, 1), (360, 3)])
def test_the_report_fits_fetches_nothing_and_runs_nothing(report, width, lines):
    with sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(report)
        assert (requests, complaints, page.title()) == ([report], [], "n · lorapod")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 23
        assert page.evaluate(_STRAYS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator(".caption").last.inner_text().startswith(MARKUP)
        assert page.locator("polyline").first.bounding_box()["width"] > width / 3

        cells = page.locator(".row").first.locator("img").all()
        boxes = [cell.bounding_box() for cell in cells]
        assert (len({box["y"] for box in boxes}), min(box["width"] for box in boxes) > 95) == (lines, True)
        cells[0].click()
        assert cells[0].bounding_box()["width"] == width
        page.mouse.click(width / 2, 400)
        assert [cell.bounding_box()["width"] for cell in cells] == [box["width"] for box in boxes]


def test_a_columns_link_downloads_the_lora_beside_the_report(report):
    content = bytes(range(256))
    Path("n_000000500.safetensors").write_bytes(content)
    with sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page()
        page.goto(report)
        with page.expect_download() as download:
            page.get_by_text("LoRA of step 500").click()
        assert download.value.path().read_bytes() == content
