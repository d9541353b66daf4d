"""The first visit, and the Keys page."""

import errno
import os

import pytest
from dotenv import dotenv_values
from playwright.sync_api import expect

from lorapod.client import Client
from lorapod.client.home import own_env_file
from lorapod.client.setup import ClientSetup, shell_settings
from lorapod.models import MODELS
from tests.support.cloud import KEY
from tests.support.console import check_layout, press
from tests.support.hub import READ_TOKEN, REPOS_TOKEN, WRITE_TOKEN

FLUX = MODELS["flux_dev"].repo
STORE = "hf://me/lorapod-loras"


@pytest.fixture
def hub(cloud, make_store, monkeypatch):
    """A computer with no keys. The fixture's value is the Hub, on which FLUX is gated."""
    hub = make_store("hf").hub
    for name, value in cloud.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("RUNPOD_API_KEY")
    monkeypatch.delenv("HF_TOKEN")
    hub.repo(FLUX).mkdir(parents=True)
    (hub.repo(FLUX) / "model_index.json").write_text("{}")
    hub.gated[FLUX] = "someone-else"
    return hub


def saved():
    return dotenv_values(own_env_file())


def first_page(tab):
    return tab.get("/").headers["location"]


@pytest.mark.browser
def test_the_first_visit_saves_what_init_saves(hub, url, page):
    def enter(variable, key):
        page.locator(f"#{variable} input[type=password]").fill(key)
        page.locator(f"#{variable} button").click()
        return page.locator(f"#{variable}")

    page.goto(url)
    expect(page).to_have_url(f"{url}/setup")
    check_layout(page, "welcome")
    expect(enter("RUNPOD_API_KEY", "rpa_wrong")).to_contain_text("RunPod does not accept this key")
    assert saved() == {}
    expect(enter("RUNPOD_API_KEY", f' RUNPOD_API_KEY="{KEY}"')).to_contain_text("Saved")
    expect(enter("HF_TOKEN", READ_TOKEN)).to_contain_text("read-only")
    expect(enter("HF_TOKEN", WRITE_TOKEN)).to_contain_text("Saved")
    expect(page.locator("#store summary")).to_contain_text(STORE)
    expect(page.locator("#HF_TOKEN input[type=password]")).to_have_value("")

    page.locator("input[name=image][value=flux_dev]").check()
    press(page, "Save and add my pictures")
    expect(page.locator("#model-problem a")).to_contain_text(FLUX)
    page.get_by_label("A look or a motion").check()
    press(page, "Save and add my pictures")
    expect(page).to_have_url(f"{url}/data")
    expected = {"RUNPOD_API_KEY": KEY, "HF_TOKEN": WRITE_TOKEN, "LORAPOD_STORE": STORE, "LORAPOD_MODEL": "wan22_14b"}
    assert saved() == expected

    page.goto(url)
    expect(page).to_have_url(f"{url}/data")
    press(page, "Keys")
    page.locator("#store summary").click()
    assert not any(key in page.content() for key in (KEY, WRITE_TOKEN))
    check_layout(page, "keys")


@pytest.mark.parametrize("kind", ["image", "edit"])
def test_the_keys_page_shows_the_kind_that_was_chosen_for_a_model_that_suits_two(hub, tab, kind):
    tab.update("/setup/model", kind=kind, **{kind: "flux2_klein_4b"})
    assert f'name="kind" value="{kind}" checked' in tab.get("/setup").text


def test_the_set_up_can_be_skipped(hub, tab):
    assert first_page(tab) == "/setup"
    tab.update("/setup/skip")
    assert first_page(tab) == "/data"


def test_someone_who_ran_init_is_no_first_visitor(hub, tab):
    ClientSetup({}).set_model(MODELS["zimage_turbo"])
    assert first_page(tab) == "/data"


def test_a_visit_returns_to_the_last_job_unless_it_is_gone(laptop, tab):
    job = laptop.submit("local")
    job.wait(60)
    for address in (f"/jobs/{job.id}", f"/jobs/{job.id}/state", "/setup"):
        tab.get(address)
    assert first_page(tab) == f"/jobs/{job.id}"
    Client().delete(job.id)
    assert first_page(tab) == "/data"


def test_a_page_opens_while_the_disk_is_full(tab, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("lorapod.console.drafts.atomic_write", fail)
    assert tab.get("/start").is_success


def test_a_token_makes_no_store_until_runpod_needs_one(hub, tab):
    tab.update("/setup/keys/HF_TOKEN", key=WRITE_TOKEN)
    assert saved() == {"HF_TOKEN": WRITE_TOKEN}
    tab.update("/setup/keys/RUNPOD_API_KEY", key=KEY)
    assert saved()["LORAPOD_STORE"] == STORE


def test_a_token_that_cannot_write_to_the_store_does_not_replace_one_that_can(hub, tab):
    tab.update("/setup/keys/RUNPOD_API_KEY", key=KEY)
    tab.update("/setup/keys/HF_TOKEN", key=WRITE_TOKEN)
    assert "cannot write" in tab.refusal("/setup/keys/HF_TOKEN", key=REPOS_TOKEN)
    assert saved()["HF_TOKEN"] == os.environ["HF_TOKEN"] == WRITE_TOKEN


def test_a_store_needs_its_token_and_must_be_private(hub, tab):
    hub.repo("me/public").mkdir(parents=True)
    assert "Save one first" in tab.refusal("/setup/store", url="hf://me/mine")
    tab.update("/setup/keys/HF_TOKEN", key=WRITE_TOKEN)
    assert "Anyone can read" in tab.refusal("/setup/store", url="hf://me/public")
    tab.update("/setup/store", url="hf://me/mine")
    assert saved()["LORAPOD_STORE"] == "hf://me/mine"


def test_only_the_shells_own_values_count_as_overrides(hub, url, monkeypatch):
    ClientSetup({}).set_runpod_key(KEY)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert {name for name, value in shell_settings().items() if value} == {"HF_TOKEN"}
