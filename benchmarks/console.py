"""Measure how soon the console shows that a picture is removed: `python -m benchmarks.console`.

It needs Chromium. The time runs from the click until the browser has drawn the page without that picture.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks.intake import write_photos
from lorapod.console.server import serve

TARGET_SECONDS = 0.3
_PHOTOS = 200
_REMOVALS = 20
_TIMED_CLICK = """async ([button, count]) => {
  const nextFrame = () => new Promise(requestAnimationFrame)
  const start = performance.now()
  button.click()
  while (document.querySelectorAll(".tile").length !== count) await nextFrame()
  await nextFrame()
  return (performance.now() - start) / 1000
}"""


def time_click(page: Page, selector: str, count_afterwards: int) -> float:
    return page.evaluate(_TIMED_CLICK, [page.query_selector(selector), count_afterwards])


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        photos = Path(scratch, "photos")
        write_photos(photos, _PHOTOS, (4032, 3024), distinct=_PHOTOS)
        home = Path(scratch, "home")
        os.environ["LORAPOD_HOME"] = str(home)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        with serve(home, "", "127.0.0.1", 0) as url:
            page = browser.new_page()
            page.goto(f"{url}/data", wait_until="networkidle")
            start = time.perf_counter()
            page.set_input_files("#picture-folder", photos)
            page.locator(".tile").nth(_PHOTOS - 1).wait_for(timeout=600_000)
            print(f"Adding {_PHOTOS} photos: {time.perf_counter() - start:.1f} s")

            # The first removals compete with the thumbnails, which are still being made.
            counts = range(_PHOTOS - 1, _PHOTOS - 1 - _REMOVALS, -1)
            removals = [time_click(page, ".tile .name button", count) for count in counts]
            undos = [time_click(page, "#undo-last", count + 1) for count in reversed(counts)]
    for label, seconds in {"Removing": removals, "Undoing": undos}.items():
        print(f"{label}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
    return int(max(removals) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
