"""Tests that the docs agree with the code that they describe."""

import dataclasses
import json
import re
from typing import get_args

import pytest

from lorapod.cli.app import app
from lorapod.client import Offer, Status
from lorapod.client.pod_options import RunPodOptions
from lorapod.config import supported_keys
from lorapod.config.request import Action
from lorapod.core.errors import ErrorCode
from lorapod.models import MODELS
from lorapod.models.choice import RECOMMENDED
from lorapod.models.default_jobs import DEFAULT_JOBS
from tests.support import ROOT
from tools import docs

README = ROOT / "README.md"
PATHS = [README, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md", *ROOT.glob("docs/**/*.md")]
PAGES = {path: path.read_text(encoding="utf-8") for path in PATHS}
# The variables that lorapod's processes set for each other. No user sets them, so the settings page leaves them out.
INTERNAL_VARIABLES = {
    "LORAPOD_CODE",
    "LORAPOD_DEPLOYED_FOR",
    "LORAPOD_EVENTS_FD",
    "LORAPOD_INTERFACE",
}
LONGEST_LINE = 500  # characters of a paragraph or a table row, without its links' targets


def page(name):
    return PAGES[ROOT / "docs" / name]


def section(name, heading):
    """Return the text under a heading, up to the next heading of any level."""
    return page(name).split(f"\n## {heading}\n")[1].split("\n##")[0]


def names_in_first_column(text):
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return set(re.findall(r"`([\w.]+)", " ".join(cells)))


def variables_in(text):
    """Return the LORAPOD_* names in a text. All the LORAPOD_PARAM_<KEY> variables count as one."""
    return set(re.findall(r"LORAPOD_(?:PARAM_|[A-Z]\w*)", text))


def links_in(path):
    """Return the file and the anchor of each link on a page that stays inside the repository."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[path])
    return [((path.parent / (target or path.name)).resolve(), anchor) for target, anchor in links]


def anchors_in(path):
    headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", docs.GENERATORS)
def test_a_generated_table_is_current(name):
    assert docs.regenerate(name) == page(name), "run python -m tools.docs"


def test_the_figures_that_lorapod_models_shows_are_current():
    assert docs.regenerate_default_jobs() == docs.DEFAULT_JOBS_MODULE.read_text(), "run python -m tools.docs"


def test_what_the_prose_says_of_the_models_is_true():
    assert f"[{len(MODELS)} image, video and edit models]" in PAGES[README]
    for text in (PAGES[README], section("models.md", "Choosing a model"), page("training-advice.md")):
        assert all(f"`{key}`" in text for key in RECOMMENDED.values())
    above_16_gb = {key: job.min_vram_gb for (key, _), job in DEFAULT_JOBS.items() if job.min_vram_gb > 16}
    assert above_16_gb == {"wan22_14b_i2v": 24}
    assert f"at least {DEFAULT_JOBS['zimage_turbo', 'image'].min_vram_gb} GB of VRAM" in page("quick-start-local.md")
    assert DEFAULT_JOBS["flux2_klein_4b", "edit"].usd < DEFAULT_JOBS["qwen_image_edit_2511", "edit"].usd / 2


def test_every_key_with_a_choice_of_values_is_in_the_reference():
    for key, values in supported_keys.CHOICES.items():
        path, _, name = key.rpartition(".")
        if key in supported_keys.SPECIAL:
            assert all(f"`{value}`" in supported_keys.SPECIAL[key] for value in values), key
        else:
            heading = f"`{path}`" if path else "Top level"
            assert name in names_in_first_column(section("job-file-reference.md", heading)), key


def test_every_action_has_a_row():
    assert names_in_first_column(section("requests.md", "Actions")) == set(get_args(Action))


def test_every_command_has_a_row():
    commands = {command.callback.__name__ for command in app.registered_commands}
    assert names_in_first_column(section("clients.md", "Commands")) == commands


def test_every_pod_option_has_a_row():
    assert names_in_first_column(section("pods.md", "The `runpod:` block")) == set(RunPodOptions.model_fields)


def test_every_error_code_has_a_section():
    assert set(re.findall(r"^## `(\w+)`", page("troubleshooting.md"), re.MULTILINE)) == set(get_args(ErrorCode))


@pytest.mark.parametrize("kind", [Offer, Status])
def test_every_public_field_of_the_python_client_has_a_row(kind):
    documented = names_in_first_column(section("python.md", f"`{kind.__name__}`"))
    fields = {field.name for field in dataclasses.fields(kind) if field.repr}
    properties = {name for name, member in vars(kind).items() if isinstance(member, property)}
    assert fields - documented == set()
    assert documented - fields - properties == set()


def test_the_example_result_has_only_documented_fields():
    text = section("requests.md", "The `train` result")
    example = json.loads(re.search(r"```json\n(.*?)```", text, re.DOTALL)[1])
    assert example.keys() - names_in_first_column(text) == {"status"}


def test_every_setting_is_on_the_settings_page_and_no_page_makes_one_up():
    files = [ROOT / "rp_handler.py", *ROOT.glob("lorapod/**/*.py"), *ROOT.glob("ai-toolkit/**/*.py")]
    in_source = variables_in("\n".join(path.read_text(encoding="utf-8") for path in files))
    assert in_source - INTERNAL_VARIABLES - variables_in(page("settings.md")) == set()
    assert variables_in("\n".join(PAGES.values())) - in_source == set()


def test_every_link_leads_somewhere():
    broken = []
    for path in PAGES:
        for target, anchor in links_in(path):
            if not target.exists() or anchor not in ["", *anchors_in(target)]:
                broken.append(f"{path.name}: {target.name}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links_in(README)}
    assert PAGES.keys() - linked == {README}


def test_the_manual_has_no_wall_of_text():
    too_long = []
    for path in [README, *ROOT.glob("docs/**/*.md")]:
        for line in PAGES[path].splitlines():
            if len(re.sub(r"\]\(.*?\)", "]", line)) > LONGEST_LINE:
                too_long.append(f"{path.name}: {line[:40]}")
    assert too_long == []
