"""The docs against the code that they describe."""

import re
from typing import get_args

from lorapod.cli.app import app
from lorapod.client.pod_options import RunPodOptions
from lorapod.config.request import Action
from lorapod.core.errors import Code
from tests.support import ROOT
from tools import docs

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
_BETWEEN_OUR_PROCESSES = re.compile(r"LORAPOD_(SOURCES|LORA|WEIGHTS|EVENTS?_FD|DEPLOYED_FOR|PARAM_)")


def page(name):
    return PAGES[ROOT / "docs" / name]


def test_the_table_of_params_is_current():
    assert docs.current(page("requests.md")) == page("requests.md"), "run python -m tools.docs"


def test_every_action_code_command_and_pod_option_is_described():
    commands = [command.callback.__name__ for command in app.registered_commands]
    named = {"requests.md": get_args(Action), "clients.md": commands, "pods.md": RunPodOptions.model_fields}
    assert [name for where, names in named.items() for name in names if f"`{name}" not in page(where)] == []
    assert set(re.findall(r"^## `(\w+)`", page("troubleshooting.md"), re.MULTILINE)) == set(get_args(Code))


def test_every_setting_is_described_and_none_is_made_up():
    source = "".join(path.read_text() for folder in ("lorapod", "ai-toolkit") for path in (ROOT / folder).rglob("*.py"))
    read, described = (set(re.findall(r"LORAPOD_\w+", text)) for text in (source, "".join(PAGES.values())))
    assert {name for name in read ^ described if not _BETWEEN_OUR_PROCESSES.match(name)} == set()


def test_every_link_leads_somewhere_and_the_readme_leads_to_every_page():
    reached = {ROOT / "README.md"}
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            found = (path.parent / target).resolve() if target else path
            assert found.exists(), f"{path.name}: {target}"
            reached |= {found} if path.name == "README.md" else set()
            headings = re.findall(r"^#+ (.*)", PAGES.get(found, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in ["", *anchors], f"{path.name}: {target}#{anchor}"
    assert PAGES.keys() - reached == set()
