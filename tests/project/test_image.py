"""The Dockerfile's own commands, run without a container engine, and the files that RunPod's Hub reads."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from benchmarks.judge import CONCEPT, KNOWN, PASS_MARK, Judge
from lorapod.bootstrap.lock import pinned_version
from lorapod.client.container import disk_gb
from lorapod.config.request import parse_request
from lorapod.models import MODELS
from tests.support import OWN_ENVIRONMENT, ROOT
from tests.support.handler import send

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
INSTRUCTIONS = re.findall(r"^([A-Z]+) (.*)$", DOCKERFILE, re.MULTILINE)


def test_hadolint_finds_nothing():
    subprocess.run(
        [Path(sys.executable).with_name("hadolint"), "--failure-threshold", "style", ROOT / "Dockerfile"], check=True
    )


@pytest.fixture
def image(tmp_path):
    """A Python with what the Dockerfile installs. It borrows the pinned packages from this one."""
    context, app, python = tmp_path / "context", tmp_path / "app", tmp_path / "python"
    for pattern in re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        for path in ROOT.glob(pattern):
            (context / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, context / path.relative_to(ROOT))
    app.mkdir()
    venv.create(python, with_pip=True)
    (pinned := tmp_path / "pinned").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("lorapod", "_lorapod")):
            (pinned / path.name).symlink_to(path)
    site_packages = next(python.glob("lib/*/site-packages"))
    (site_packages / "pinned.pth").write_text(str(pinned))
    path = f"{python / 'bin'}{os.pathsep}{os.environ['PATH']}"
    for instruction, text in INSTRUCTIONS:
        if instruction == "COPY":
            *sources, target = text.split()
            for source in sources:
                (shutil.copytree if (context / source).is_dir() else shutil.copy)(context / source, app / target)
        elif instruction == "RUN" and not text.startswith("apt-get"):
            subprocess.run(text, shell=True, check=True, cwd=app, env=OWN_ENVIRONMENT | {"PATH": path})
    return app, os.environ | {"PATH": path}


@pytest.mark.long
def test_the_image_installs_and_starts_and_its_package_runs_the_demo_anywhere(image, tmp_path):
    app, env = image
    command = [*json.loads(dict(INSTRUCTIONS)["CMD"]), "--test_input", '{"input": {"action": "status"}}']
    assert str(app / "ai-toolkit") in subprocess.check_output(command, cwd=app, env=env, text=True)

    check = "import lorapod.console.server, lorapod.bootstrap.trainer as trainer; assert trainer.is_in_this_python()"
    subprocess.run(["python", "-c", check], env=env, check=True)
    subprocess.run(["lorapod", "--version"], env=env, check=True)

    shutil.rmtree(app)
    assert "site-packages/lorapod/bundled/ai-toolkit" in subprocess.check_output(command, env=env, text=True)
    printed = subprocess.check_output(["python", "-m", "lorapod.demo"], env=env, text=True)
    files = {
        label: Path(path)
        for label, path in re.findall(r"^(Before and after|LoRA|Report): +(.*)$", printed, re.MULTILINE)
    }
    assert [path.is_file() and path.is_relative_to(tmp_path / "demo") for path in files.values()] == [True] * 3
    judge = Judge(files["LoRA"])
    assert min(judge.score(CONCEPT), judge.score(KNOWN)) > PASS_MARK


def test_the_hub_listing_suits_the_image_and_the_largest_model():
    config = json.loads((ROOT / ".runpod" / "hub.json").read_text())["config"]
    needed = pinned_version("trainer", "nvidia-cuda-runtime").split(".")[:2]
    versions = [version.split(".") for version in config["allowedCudaVersions"]]
    assert versions[0] == needed
    assert versions[1] == [needed[0], str(int(needed[1]) + 1)]  # RunPod matches each one exactly.
    assert config["containerDiskInGb"] >= max(map(disk_gb, MODELS.values()))
    for test in json.loads((ROOT / ".runpod" / "tests.json").read_text())["tests"]:
        assert send(test["input"])["status"] == "success"
    request = '{"input": {"action": "status"}}'
    subprocess.run([sys.executable, ROOT / ".runpod" / "handler.py", "--test_input", request], check=True)


def test_no_documented_job_meets_runpods_timeout():
    env = json.loads((ROOT / ".runpod" / "hub.json").read_text())["config"]["env"]
    assert {entry["key"]: entry["input"]["default"] for entry in env}["LORAPOD_MAX_SECONDS"] == 12 * 3600 - 60
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    bodies = [json.loads(body) for body in re.findall(r"^curl .*? -d '(.*?)'", pages, re.MULTILINE | re.DOTALL)]
    assert len(bodies) == pages.count("curl ") > 0
    for body in bodies:
        params = parse_request(body["input"], {}).params
        assert params.name
        assert params.max_seconds * 1000 < body["policy"]["executionTimeout"]
