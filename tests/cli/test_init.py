"""`lorapod init`, against the stand-ins for RunPod and the Hub."""

import os
import stat
from pathlib import Path

import pytest
from dotenv import dotenv_values

from lorapod.models import MODELS
from lorapod.models.choice import proposals
from tests.support import eventually
from tests.support.cloud import KEY
from tests.support.cloud.api import QUEUE_ONLY_KEY
from tests.support.hub import READ_TOKEN, REPOS_TOKEN, WRITE_TOKEN
from tests.support.laptop import LORAPOD
from tests.support.terminal import PseudoTerminal, cli_json, run_cli

FLUX = MODELS["flux_dev"].repo
STORE = "hf://me/lorapod-loras"
NEXT_COMMAND = "lorapod train ./photos --trigger-word ohwx"
PROPOSED = proposals("image")[0].key
ALL_SET = {"RUNPOD_API_KEY": KEY, "HF_TOKEN": WRITE_TOKEN, "LORAPOD_STORE": STORE, "LORAPOD_MODEL": PROPOSED}
FILE = Path("state/.env")


@pytest.fixture(autouse=True)
def services(cloud, make_store, monkeypatch):
    """A computer with no keys. The fixture's value has the Hub, and the proxy in front of it."""
    store = make_store("hf")
    for name, value in cloud.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("RUNPOD_API_KEY")
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("LORAPOD_HOME", str(FILE.parent.absolute()))
    monkeypatch.setenv("LORAPOD_RETRY_SECONDS", "0")
    store.hub.repo(FLUX).mkdir(parents=True)
    (store.hub.repo(FLUX) / "model_index.json").write_text("{}")
    store.hub.gated[FLUX] = "someone-else"
    return store


def saved():
    return dotenv_values(FILE)


def save(values):
    FILE.parent.mkdir(exist_ok=True)
    FILE.write_text("".join(f"{name}={value}\n" for name, value in values.items()))


class User:
    """Someone who runs `lorapod init` in a terminal, and answers each question once it waits for them."""

    def __init__(self):
        self.screen = PseudoTerminal(columns=300, rows=150)
        self.screen.start([LORAPOD, "init"])
        self._answered_line = -1

    def answer(self, question, typed, after=""):
        """Wait for a new question on the last line, check that `after` is shown since the last one, and type."""

        def waiting_lines():
            lines = self.screen.text.splitlines()
            return (
                lines if len(lines) - 1 > self._answered_line and lines[-1].endswith(":") and is_prompt(lines) else None
            )

        def is_prompt(lines):
            return lines[-1].startswith(("Type a", "Press", "Store", "RunPod key", "Hugging Face token"))

        lines = eventually(waiting_lines)
        assert question in lines[-1], self.screen.text
        assert after in "\n".join(lines[self._answered_line + 1 :]), self.screen.text
        self._answered_line = len(lines) - 1
        self.screen.type(typed)

    def finish(self, code=0):
        assert self.screen.wait_for_exit() == code, self.screen.text
        assert not any(key in self.screen.text for key in (KEY, WRITE_TOKEN, READ_TOKEN, REPOS_TOKEN, "Traceback"))
        return self.screen.text


def test_a_newcomer_is_led_through_every_mistake(services, cloud):
    hub = services.hub
    hub.repo("me/lorapod-loras").mkdir(parents=True)  # a public one
    user = User()

    user.answer("Enter for 1", "9\n", after="Where do you want to train?")
    user.answer("Enter for 1", "\n", after="from 1 to 2")
    user.answer("RunPod key", "\n", after="https://console.runpod.io/user/settings")
    user.answer("RunPod key", "hf_abcdefgh\n", after="is empty")
    user.answer("RunPod key", "wrong\n", after="That is a Hugging Face token")
    user.answer("RunPod key", "", after="does not accept")
    assert saved() == {}
    cloud.fail("GET /v2/pods", 503)
    user.screen.type(f' RUNPOD_API_KEY="{KEY}" \n')
    user.answer("try again", "\n", after="does not mean that the key is wrong")
    user.answer("Hugging Face token", f"{READ_TOKEN}\n", after="https://huggingface.co/settings/tokens")
    user.answer("Hugging Face token", f"{REPOS_TOKEN}\n", after="read-only")
    user.answer("Store", "hf://me/mine\n", after="Anyone can read")
    user.answer("Hugging Face token", f"'{WRITE_TOKEN}'\n", after="checkpoint bucket")
    user.answer("Enter keeps hf://me/mine", "\n")
    user.answer("Enter for 1", "1\n", after="What do you want to teach?")
    user.answer("Enter for 1", "flux_dev\n", after="Non-Commercial")
    user.answer("Enter for 1", "", after=f"Accept its terms at {services.proxy.url}/{FLUX}")
    hub.gated[FLUX] = WRITE_TOKEN
    user.screen.type("\n")

    assert user.finish().endswith(NEXT_COMMAND)
    assert saved() == ALL_SET | {"LORAPOD_STORE": "hf://me/mine", "LORAPOD_MODEL": "flux_dev"}
    assert "me/mine" in hub.private
    assert list(hub.repo("me/lorapod-loras").iterdir()) == []
    assert not any(path.is_file() for path in hub.repo("buckets").rglob("*"))


def test_ctrl_c_loses_nothing_and_enter_keeps_what_is_set():
    user = User()
    user.answer("Enter for 1", "\n")
    user.answer("RunPod key", f"{KEY}\n")
    user.answer("Hugging Face token", "\x03")
    assert "run `lorapod init` again" in user.finish(130)
    assert saved() == {"RUNPOD_API_KEY": KEY}

    settings = ALL_SET | {"LORAPOD_MODEL": "wan21_1b"}
    save(settings)
    user = User()
    for question in ("Enter for 1", f"keeps ****{KEY[-4:]}", f"keeps ****{WRITE_TOKEN[-4:]}", STORE, "for 2", "Enter"):
        user.answer(question, "\n")
    user.finish()
    assert saved() == settings


def test_with_ones_own_gpu_only_a_gated_model_needs_a_token_and_no_store_is_made(services):
    user = User()
    for typed in ("2\n", "\n", "flux_dev\n"):
        user.answer("Type a number", typed)
    user.answer("Hugging Face token", f"{READ_TOKEN}\n")
    user.answer("Type a number", "3\n", after="is gated")
    user.answer("Type a number", "\n")
    user.answer("Enter for 1", "\n")

    assert "LoRAs stay on this computer" in user.finish()
    assert saved() == {"HF_TOKEN": READ_TOKEN, "LORAPOD_MODEL": PROPOSED}
    assert not services.hub.repo("me").exists()


def test_flags_and_the_environment_do_it_without_a_terminal(services, monkeypatch):
    save({"# mine\nOTHER": "1"})
    FILE.chmod(0o644)
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)

    result = cli_json("init", "--runpod-key", KEY)

    assert saved() == ALL_SET | {"OTHER": "1"}
    assert FILE.read_text().startswith("# mine\nOTHER=1\n")
    assert stat.S_IMODE(FILE.stat().st_mode) == 0o600
    assert (result["store"], result["licence"], result["warnings"]) == (STORE, "Apache-2.0", [])
    assert (result["hf_token"], result["next_command"]) == ("****oken", NEXT_COMMAND)
    assert "me/lorapod-loras" in services.hub.private


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        (f"--runpod-key {QUEUE_ONLY_KEY}", 2, "may not manage pods"),
        ("--runpod-key wrong", 2, "does not accept this key"),
        ("--hf-token wrong", 2, "does not accept this token"),
        (f"--hf-token {READ_TOKEN}", 2, "read-only"),
        (f"--no-runpod --hf-token {READ_TOKEN}", 2, "read-only"),
        (f"--hf-token {REPOS_TOKEN}", 2, "checkpoint bucket"),
        ("--store loras", 2, "erased when the worker shuts down"),
        ("--no-runpod --model flux_dev", 1, "Accept its terms"),
        ("--model sdxl", 2, "not a supported model"),
        ("--teach cats", 2, "--teach must be one of image, video, edit"),
    ],
)
def test_a_refusal_names_its_cause_and_replaces_nothing(flags, code, cause):
    save(ALL_SET)
    assert cause in cli_json("init", *flags.split(), code=code)["error"]
    assert saved() == ALL_SET


def test_a_missing_key_names_its_flag_and_the_way_round():
    error = run_cli("init", code=2).stderr
    assert "--runpod-key" in error
    assert "--no-runpod" in error


def test_swapped_keys_are_sent_nowhere(services, cloud):
    assert "not a RunPod key" in run_cli("init", "--runpod-key", "hf_abc", "--hf-token", "rpa_abc", code=2).stderr
    assert "not a Hugging Face token" in run_cli("init", "--no-runpod", "--hf-token", "rpa_abc", code=2).stderr
    assert (cloud.calls, services.proxy.seen, saved()) == ([], [], {})


@pytest.mark.parametrize("fault", [503, (200, {}, b"<html>Sign in to the hotel's network</html>")])
def test_a_key_outlasts_an_outage(services, fault):
    services.proxy.fault = lambda request: fault
    error = run_cli("init", "--runpod-key", KEY, "--hf-token", WRITE_TOKEN, code=1).stderr
    assert "does not mean that the key is wrong" in error
    assert saved() == {"RUNPOD_API_KEY": KEY, "HF_TOKEN": WRITE_TOKEN}


def test_it_says_what_overrides_a_saved_value(monkeypatch):
    save({"LORAPOD_MODEL": "wan21_1b", "LORAPOD_STORE": STORE})
    monkeypatch.setenv("LORAPOD_MODEL", "wan21_1b")  # the same as in the file, until init changes that
    Path(".env").write_text("LORAPOD_STORE=s3://other")

    result = cli_json("init", "--teach", "edit")

    store_warning, model_warning = result["warnings"]
    assert store_warning.startswith(f"LORAPOD_STORE has another value in {Path('.env').absolute()}")
    assert model_warning.startswith("LORAPOD_MODEL has another value in your shell")
    assert result["next_command"] == f"{NEXT_COMMAND} --control ./before"


def test_a_model_that_takes_no_photos_is_given_clips():
    output = run_cli("init", "--no-runpod", "--model", "wan22_14b_i2v").stdout
    assert "lorapod train ./clips" in output
    assert "photos" not in output.partition("Put your")[2]


def test_a_home_that_cannot_be_written_is_named_before_any_key_is_tried(cloud):
    FILE.parent.touch()
    assert "set LORAPOD_HOME" in run_cli("init", "--runpod-key", KEY, code=2).stderr
    assert cloud.calls == []
    assert "RUNPOD_API_KEY" not in os.environ
