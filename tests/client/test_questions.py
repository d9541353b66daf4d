"""What `train` asks in a real pseudo-terminal, and what it does where nobody can be asked. Time is simulated."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from lorapod.cli import main
from lorapod.client import JobError
from lorapod.client.offers import draft
from lorapod.client.upload import request as upload
from lorapod.hardware import device
from lorapod.models.choice import proposals
from tests.client.fakes import A100, H100
from tests.support import eventually, nvml
from tests.support.media import clip, photos
from tests.support.terminal import PseudoTerminal, cli_json, run_cli

TRAIN = ["train", "My Photos", "--steps", "6", "--resolution", "512"]
RENT = "[1/2/N]"


@pytest.fixture(autouse=True)
def _after_init(monkeypatch):
    monkeypatch.setenv("LORAPOD_MODEL", "qwen_image")
    monkeypatch.setenv("LORAPOD_STORE", "hf://me/loras")
    photos(Path("My Photos"), captions=False)


def converse(arguments, answers, code):
    """Run a command in a terminal, type each answer once its question is shown, and return the screen."""
    terminal = PseudoTerminal(columns=100, rows=80)

    has_exited = threading.Event()

    def answer():
        try:
            for question, reply in answers.items():
                eventually(lambda question=question: question in terminal.text or has_exited.is_set())
                terminal.type(f"{reply}\n")
        finally:
            terminal.type("\x04")  # A question that was not expected gets no answer.

    with ThreadPoolExecutor() as pool, os.fdopen(os.dup(terminal.file.fileno())) as keyboard:
        answering = pool.submit(answer)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exited:
            patch.setenv("TERM", "xterm-256color")
            patch.setenv("COLUMNS", "100")
            patch.setattr(sys, "argv", ["lorapod", *arguments])
            patch.setattr(sys, "stdin", keyboard)
            patch.setattr(sys, "stdout", terminal.file)
            patch.setattr(sys, "stderr", terminal.file)
            main()
        has_exited.set()
        answering.result()
    terminal.close()
    assert all(question in terminal.text for question in answers), terminal.text
    assert exited.value.code == code, terminal.text
    return terminal.text


def count_calls(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.mark.parametrize(("reply", "gpu"), [("1", A100), ("2", H100)])
def test_a_laptop_gets_the_cheapest_and_the_fastest_pod_side_by_side(world, monkeypatch, reply, gpu):
    reads = count_calls(monkeypatch, draft, "fetch_and_scan")
    packs = count_calls(monkeypatch, upload, "pack_sources")
    world.rest.prices[A100] = 1
    world.clock.call_later(10, lambda: world.pod_finishes("pod1"))

    screen = converse(TRAIN, {"Trigger word:": "ohwx", RENT: "y", "Type a number": reply}, code=0)

    rows = {line.split()[0]: line for line in screen.splitlines() if line.strip()}
    assert rows["GPU"].index(A100) == rows["1."].index("1. Cheapest")
    assert rows["GPU"].index(H100) == rows["1."].index("2. Fastest")
    assert [rows[label].count(text) for label, text in (("Time", "about"), ("Cost", "$"), ("Cap", "$"))] == [2, 2, 2]
    assert "no trigger_word" not in screen
    assert [body["gpu"]["id"] for body in world.rest.bodies] == [gpu]
    assert (reads, packs) == ([1], [1])
    job = world.client().job()
    assert job.name.startswith("My-Photos-")
    assert (job.request["model"], job.request["params"]["trigger_word"]) == ("qwen_image", "ohwx")

    again = converse([*TRAIN, "--trigger-word", "ohwx"], {RENT: ""}, code=2)
    assert f"already been trained as {job.name}" in again
    assert len(world.rest.bodies) == 1


def test_only_a_typed_answer_rents_a_pod_that_the_command_did_not_ask_for(world):
    command = [*TRAIN, "--trigger-word", "ohwx"]

    assert "No pod was rented" in converse([*command, "--yes"], {}, code=1)
    failure = cli_json(*command, typed="y\n1\n", code=1)

    assert failure["code"] == "gpu"
    assert f'--pod "{A100}' in failure["error"]
    assert (world.rest.bodies, world.store.files) == ([], {})


def test_a_gpu_that_is_too_small_leads_to_a_pod_and_no_question_is_repeated(world, gpu):
    gpu.total = 2 * nvml.GIB
    gpu.free = lambda: gpu.total
    del world.rest.prices[A100]

    screen = converse(TRAIN, {"Trigger word:": "ohwx", "Rent this pod? [y/N]": "n"}, code=2)

    assert screen.count("Trigger word:") == 1
    assert world.rest.bodies == []


def test_with_no_gpu_and_no_key_the_user_is_sent_to_init():
    failure = cli_json(*TRAIN, code=1)

    assert failure["code"] == "gpu"
    assert "`lorapod init`" in failure["error"]
    assert "--pod auto" in cli_json("plan", "My Photos", code=1)["error"]


def test_before_init_no_model_is_asked_for_that_could_not_be_trained(monkeypatch):
    monkeypatch.delenv("LORAPOD_MODEL")

    screen = converse(TRAIN, {}, code=1)

    assert "`lorapod init`" in screen
    assert "Which model?" not in screen
    assert "No model was chosen" in cli_json(*TRAIN, "--model-path", "tiny", code=2)["error"]


def test_a_broken_driver_leads_to_a_pod(world, gpu, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: nvml.refuse(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    world.rest.prices[A100] = 1

    assert "driver does not answer" in converse([*TRAIN, "--trigger-word", "ohwx"], {RENT: ""}, code=2)
    assert "driver does not answer" in converse(["init"], {"Where do you want to train?": "\x04"}, code=130)


def test_with_no_model_the_user_is_asked_or_given_the_list(world, monkeypatch):
    monkeypatch.delenv("LORAPOD_MODEL")
    command = [*TRAIN, "--trigger-word", "ohwx", "--pod", "H100"]

    screen = converse(command, {"Which model?": "1", "Start?": "n"}, code=2)

    assert f"({proposals('image')[0].key}, 6 steps)" in screen  # the one that `init` proposes for images
    assert "flux_dev image no gated" in " ".join(screen.split())  # under "Commercial use"
    assert ", ".join(model.key for model in proposals("image")) in cli_json(*command, "--yes", code=2)["error"]
    assert "This assumes wan22_14b" in run_cli("inspect", "My Photos").stderr
    assert world.rest.bodies == []


def test_a_video_is_given_to_a_model_that_takes_clips(world):
    command = ["train", str(clip(Path("spin.mp4"))), "--trigger-word", "ohwx", "--pod", "H100"]

    screen = converse(command, {"Which model? [1-4]": "wan21_1b", "Start?": "n"}, code=2)

    assert "qwen_image trains only on still images" in screen
    assert "(wan21_1b, " in screen
    assert "one of wan22_14b, " in cli_json(*command, "--model", "flux_dev", code=2)["error"]


def test_with_no_captions_and_no_trigger_word_nothing_is_paid(world):
    command = [*TRAIN, "--pod", "H100"]

    assert "Nothing was started" in converse(command, {"Trigger word:": ""}, code=2)
    assert "no prompt could call up" in cli_json(*command, "--yes", code=2)["error"]
    with pytest.raises(JobError, match="no prompt could call up"):
        world.prepare("endpoint", dataset_path="My Photos")
    assert (world.rest.bodies, world.store.files) == ([], {})

    assert cli_json("plan", *command[1:])["quote"]["usd"] > 0
    for words in ({"default_caption": "a cat"}, {"caption": "missing"}):
        assert world.prepare("endpoint", dataset_path="My Photos", **words).costs_money


def test_a_job_that_was_begun_with_no_trigger_word_can_be_sent_again(world):
    world.store.save("a-released-worker", 2)

    assert "trigger_word" not in world.prepare("endpoint", dataset_path="My Photos").sent["params"]


def test_a_windows_laptop_with_a_gpu_is_offered_pods(world, gpu, monkeypatch):
    monkeypatch.setattr(device, "sys", SimpleNamespace(platform="win32"))

    screen = converse([*TRAIN, "--trigger-word", "ohwx"], {RENT: ""}, code=2)

    assert "WSL" in screen
    assert "Cheapest" in screen
