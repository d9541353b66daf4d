"""The Data page in a browser. What is asserted is what the page shows, and what a job would be trained on."""

import errno
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lorapod.console.dataset import console_dataset
from lorapod.console.dataset.sources import SourceReader
from lorapod.console.pages import data
from tests.support import eventually
from tests.support.console import add_files, caption_field, check_layout, choose_files, open_data, press, tile
from tests.support.footage import shot, write_video
from tests.support.media import clip, photo, photos
from tests.support.pages import MARKUP
from tests.support.uploads import captions, picture, upload, zipped

pytestmark = pytest.mark.browser


@pytest.fixture
def dataset(states, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return states[-1].dataset


@pytest.fixture
def three(dataset):
    upload(dataset, {f"{name}.png": picture(number) for number, name in enumerate("abc")} | {"c.txt": "C"})


def test_typing_during_a_removal_or_an_upload_edits_only_that_caption(dataset, three, url, page, monkeypatch):
    open_data(page, url)
    late_answers = []
    page.route("**/data/tiles?*", lambda route: late_answers.append((route, route.fetch())))
    page.get_by_label("Remove a.png").click()
    caption_field(page, "b.png").press_sequentially("typed at once")
    eventually(lambda: page.wait_for_timeout(20) or (late_answers and captions(dataset)[0][1] == "typed at once"))
    for route, response in late_answers:  # They were made before the caption was saved.
        route.fulfill(response=response)
    page.unroute("**/data/tiles?*")
    expect(tile(page, "a.png")).to_have_count(0)
    page.keyboard.type(", and on")

    go_on = threading.Event()
    read_files = SourceReader.read_files
    monkeypatch.setattr(SourceReader, "read_files", lambda *args: go_on.wait() and read_files(*args))
    choose_files(page.locator("#picture-files"), photo(Path("0.jpg")))
    expect(page.locator("#uploads")).to_contain_text("Checking the files")
    page.keyboard.type(" and on")
    go_on.set()
    expect(tile(page, "0.jpg")).to_be_visible()
    page.keyboard.type(f". {MARKUP}")
    press(page, "Next: settings")

    expect(page).to_have_url(f"{url}/settings")
    assert captions(dataset) == [("b.png", f"typed at once, and on and on. {MARKUP}"), ("c.png", "C"), ("0.jpg", "")]


def test_a_caption_that_is_not_saved_is_marked_kept_and_saved_later(dataset, three, url, page, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    open_data(page, url)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(console_dataset, "atomic_write", fail)
        caption_field(page, "a.png").fill("precious")
        expect(tile(page, "a.png")).to_contain_text("Not saved yet. The change could not be saved (No space")
        check_layout(page, "data-unsaved")
        page.reload()
        expect(caption_field(page, "a.png")).to_have_value("precious")
        expect(caption_field(page, "a.png")).to_have_attribute("aria-invalid", "true")
    expect(caption_field(page, "a.png")).to_have_attribute("aria-invalid", "false")

    page.context.set_offline(True)
    caption_field(page, "c.png").fill("")
    expect(tile(page, "c.png")).to_contain_text("Not saved yet")
    page.context.set_offline(False)
    expect(tile(page, "c.png")).not_to_contain_text("Not saved yet")
    assert captions(dataset) == [("a.png", "precious"), ("b.png", ""), ("c.png", "")]


def test_removals_are_undone_in_turn_and_later_edits_stay(dataset, three, url, page):
    open_data(page, url)
    for name in ("c.png", "a.png"):
        page.get_by_label(f"Remove {name}").click()
        expect(page.locator("#undo")).to_contain_text(f"Removed {name}.")
    caption_field(page, "b.png").fill("B")
    press(page, "Remove all")
    expect(page.locator("#summary")).to_contain_text("10 to 30")
    for count in (1, 2, 3):
        press(page, "Undo")
        expect(page.locator(".tile")).to_have_count(count)

    expect(page.locator(".tile .name b")).to_have_text(["a.png", "b.png", "c.png"])
    expect(page.locator("#undo")).to_be_hidden()
    assert captions(dataset) == [("a.png", ""), ("b.png", "B"), ("c.png", "C")]


def test_each_upload_keeps_every_caption_with_its_own_picture(dataset, url, page):
    open_data(page, url)
    add_files(page, {"IMG_1.png": picture(1), "IMG_1.txt": "a cat"})
    add_files(page, {"IMG_1.jpg": picture(2, "JPEG")})
    expect(caption_field(page, "IMG_1.jpg")).to_have_value("")
    add_files(page, {"a.png": picture(3), "b.png": picture(4), "metadata.csv": "file_name,text\na.png,A\nb.png,B"})
    caption_field(page, "a.png").fill("")
    add_files(page, {"c.png": picture(5), "metadata.csv": "file_name,text\nc.png,C"})
    caption_field(page, "c.png").fill("edited")
    add_files(page, {"c.txt": "from a new file"})
    expect(caption_field(page, "c.png")).to_have_value("from a new file")
    expect(page.locator("#report")).to_contain_text("The caption of c.png was: edited")

    add_files(page, {"d.png": picture(6)[:60], "d.txt": "D"})
    expect(tile(page, "d.png")).to_contain_text("Not trained")
    add_files(page, {"d.png": picture(6)})
    expect(tile(page, "d.png")).not_to_contain_text("Not trained")
    expected = {"IMG_1.png": "a cat", "IMG_1.jpg": "", "a.png": "", "b.png": "B", "c.png": "from a new file"}
    assert dict(captions(dataset)) == expected | {"d.png": "D"}


def test_a_folder_is_added_once_and_each_file_that_is_left_out_is_named(dataset, url, page, tmp_path):
    open_data(page, url)
    check_layout(page, "data-empty")
    long_name = "a very long name from a camera that nobody has shortened 20261231_235959_HDR_edited.jpg"
    for number, size in enumerate([(640, 480), (480, 640), (900, 400)]):
        photo(Path(f"trip/{number}.jpg"), size, number, f"photo number {number}")
    photo(Path("trip/day 2", long_name), (512, 512), 3)
    choose_files(page.locator("#picture-folder"), "trip")
    expect(page.locator("#report")).to_contain_text("Added: 4")
    choose_files(page.locator("#picture-folder"), "trip")
    expect(page.locator("#report")).to_contain_text("Already there: 4")
    assert tile(page, "0.jpg").locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 480

    docx = zipped({"word/document.xml": "<a/>", "docProps/thumbnail.jpeg": picture(1, "JPEG")})
    others = {"empty.zip": zipped({}), "notes.md": "# Hi", "data.json": "{}", "a.pdf": b"%PDF-1.7", "letter.docx": docx}
    add_files(page, others | {"cut.zip": zipped({"x.png": picture(1)})[:90], "broken.jpg": "no picture"})
    for name in [*others, "cut.zip", "broken.jpg"]:
        expect(page.locator("#report li").filter(has_text=name).first).to_be_visible()
    assert str(tmp_path) not in page.locator("main").inner_text()
    expect(page.locator("#summary")).to_contain_text("5 files, of which 1 cannot be trained")
    expect(tile(page, long_name)).to_contain_text(long_name)
    check_layout(page, "data-photos")

    page.get_by_text("Add from a link").click()
    page.get_by_label("Link", exact=True).fill("/etc")
    press(page, "Add link")
    expect(page.locator("#link-form")).to_contain_text("That is not a link")
    check_layout(page, "data-link")


def test_a_dropped_folder_is_read_with_its_layout(dataset, url, page):
    photos(Path("mine/img/10_ohwx woman"), 2, captions=False)
    photos(Path("mine/reg/1_woman"), 1, first=2, captions=False)
    open_data(page, url)
    box = page.locator("#drops").bounding_box()
    dragged = {"items": [], "files": [str(Path("mine").absolute())], "dragOperationsMask": 1}
    browser = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": dragged})

    expect(page.locator("#concepts a")).to_have_text(["Main (2)", "Regularisation (1)"])
    expect(page.locator(".tile").first).to_contain_text("10 repeats")
    expect(page.locator(".tile textarea").first).to_have_attribute("placeholder", "From its folder: ohwx woman")
    assert [bool(entry.get("is_reg")) for entry in dataset.source_params(with_controls=False)["datasets"]] == [
        False,
        True,
    ]


def test_loose_pairs_leave_a_zips_pairs_alone(dataset, url, page):
    open_data(page, url)
    page.get_by_label("An edit").check()
    files = {f"{part}/{name}.png": picture(ord(name) + len(part)) for part in ("before", "after") for name in "ab"}
    add_files(page, {"pairs.zip": zipped(files)})
    of_the_zip = dataset.record.items
    add_files(page, {"a.png": picture(1)})
    expect(page.locator(".tile").last).to_contain_text("it has no 'before' image")
    add_files(page, {"a.png": picture(2), "other.png": picture(3)}, "before")

    expect(page.locator(".tile img")).to_have_count(6)
    assert dataset.record.items[:2] == of_the_zip
    assert len({item.controls[0].key for item in dataset.record.items}) == 3
    add_files(page, {"new.png": picture(4)})
    page.get_by_text("1 file still waits").click()
    check_layout(page, "data-pairs")
    page.get_by_label("The picture of other.png").select_option(label="new.png")
    press(page, "Use it")
    expect(tile(page, "new.png").locator("img")).to_have_count(2)


def test_a_clip_plays_its_trained_frames_in_any_container(dataset, url, page):
    write_video(Path("walk.mp4"), shot(0, 110))
    open_data(page, url)
    add_files(page, {"walk.mp4": Path("walk.mp4").read_bytes(), "old.avi": clip(Path("old.avi"), 40).read_bytes()})
    expect(tile(page, "walk.mp4")).to_contain_text("To teach with clips, choose Video")
    page.get_by_role("radio", name="Video").check()

    expect(tile(page, "old.avi")).to_contain_text("of 0:02.5 · 33 frames")
    play = "video => video.play().then(() => video.duration)"
    assert tile(page, "old.avi").locator("video").evaluate(play) == pytest.approx(33 / 16, abs=0.07)
    parts = tile(page, "walk.mp4").locator(".window")
    expect(parts).to_have_count(3)
    starts = parts.locator(".timeline span").evaluate_all("bars => bars.map(bar => parseFloat(bar.style.marginLeft))")
    assert starts == pytest.approx([0, 33, 66], abs=8)
    page.get_by_label("Caption of part 2 of walk.mp4").fill("the middle")
    check_layout(page, "data-clips")
    press(page, "Next: settings")
    press(page, "Data")
    expect(page.get_by_label("Caption of part 2 of walk.mp4")).to_have_value("the middle")


def test_a_second_concept_has_its_own_pictures_and_trigger_word(dataset, three, url, page):
    open_data(page, url)
    press(page, "Add another concept")
    page.get_by_label("Repeats").fill("many")
    expect(page.locator("#concept")).to_contain_text('"Repeats" must be a whole number')
    page.get_by_label("Its own trigger word").fill("zwx")
    press(page, "Concept 2")
    expect(page.get_by_label("Repeats")).to_have_value("")
    dataset.save_concept(dataset.record.concepts[1].changed(repeats=3))  # as another tab would
    page.get_by_label("Name", exact=True).fill("My <dog>")
    add_files(page, {"dog.png": picture(9)})
    press(page, "Main (3)")
    page.get_by_label("Concept of c.png").select_option(label="My <dog>")
    press(page, "My <dog> (2)")
    expect(page.locator(".tile .name b")).to_have_text(["c.png", "dog.png"])
    check_layout(page, "data-concepts")
    _, second = dataset.source_params(with_controls=False)["datasets"]
    assert (second["trigger_word"], second["repeats"]) == ("zwx", 3)

    press(page, "Remove this concept")
    expect(page.locator("#concepts")).to_be_hidden()
    press(page, "Next: settings")
    press(page, "Data")
    press(page, "Undo")
    expect(page.locator("#concepts a")).to_have_text(["Main (2)", "My <dog> (2)"])


def test_a_bad_setting_hides_no_picture_and_a_large_dataset_has_pages(three, url, page, monkeypatch):
    monkeypatch.setattr(data, "PAGE_SIZE", 2)
    page.goto(f"{url}/settings")
    page.get_by_text("More settings").click()
    page.get_by_label("Resolution").fill("huge")
    press(page, "Data")
    expect(page.locator(".tile img")).to_have_count(2)
    page.get_by_role("link", name="2", exact=True).click()
    expect(caption_field(page, "c.png")).to_have_value("C")
