import importlib.metadata
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lorapod.bootstrap import trainer
from lorapod.bootstrap.lock import LOCKS
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_USED_BY_OTHERS = {"hf-xet", "protobuf", "python-multipart", "torchvision"}  # pyproject.toml says by which


def test_every_dependency_is_used_and_every_import_is_declared():
    extras = [each for extra, listed in PROJECT["optional-dependencies"].items() if extra != "dev" for each in listed]
    declared = {canonicalize_name(Requirement(text).name) for text in [*PROJECT["dependencies"], *extras]}
    files = [ROOT / "rp_handler.py", *ROOT.glob("lorapod/**/*.py"), *ROOT.glob("ai-toolkit/**/*.py")]
    imports = re.findall(
        r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)",
        "".join(path.read_text() for path in files),
        re.M,
    )
    modules = {a or b for a, b in imports} - sys.stdlib_module_names - {"lorapod", "lorapod_trainer"}
    providers = importlib.metadata.packages_distributions()

    used = {canonicalize_name(name) for module in modules for name in providers[module]}
    assert used == declared - _USED_BY_OTHERS


def requirements_of(*extras):
    texts = [*PROJECT["dependencies"], *(text for extra in extras for text in PROJECT["optional-dependencies"][extra])]
    return [Requirement(text) for text in texts]


def with_their_dependencies(requirements):
    """Return the requirements, and all that they need in turn on this system."""
    found = {}
    waiting = list(requirements)
    while waiting:
        requirement = waiting.pop()
        if found.setdefault(str(requirement), requirement) is requirement:
            for needed in map(Requirement, importlib.metadata.requires(requirement.name) or []):
                extras = ("", *requirement.extras)
                if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                    waiting.append(needed)
    return list(found.values())


_IMPORT_ALL = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import lorapod, rp_handler
for module in pkgutil.walk_packages(lorapod.__path__, "lorapod."):
    if not module.name.startswith(("lorapod.console.", "lorapod.__main__")):
        importlib.import_module(module.name)
"""


def test_the_plain_dependencies_suffice_for_all_but_the_console_and_the_trainer():
    plain = {canonicalize_name(each.name) for each in with_their_dependencies(requirements_of())} | {"lorapod"}
    providers = importlib.metadata.packages_distributions()
    hidden = {module for module, names in providers.items() if not plain & set(map(canonicalize_name, names))}
    hidden -= sys.stdlib_module_names
    assert {"torch", "pyarrow", "runpod", "fastapi"} <= hidden
    subprocess.run([sys.executable, "-c", _IMPORT_ALL, *hidden], check=True)


@pytest.mark.parametrize(
    ("name", "extras"),
    [("worker", ["worker", "console"]), ("trainer", ["train", "tensorboard", "wandb"])],
)
def test_a_lock_pins_all_that_its_extras_need_with_hashes_and_no_address(name, extras):
    text = (LOCKS / f"{name}.txt").read_text()
    pins = dict(re.findall(r"^(\S+)==(\S+).*\n +--hash=sha256:", text, re.MULTILINE))
    assert len(pins) == len(re.findall(r"^[^ #]", text, re.MULTILINE))
    assert "://" not in text
    for requirement in with_their_dependencies(requirements_of(*extras)):
        assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)], prereleases=True), requirement


def test_the_tests_run_on_the_pinned_sdk():
    assert f"\nrunpod=={importlib.metadata.version('runpod')} " in (LOCKS / "worker.txt").read_text()


def test_the_bootstrap_accepts_the_versions_that_the_train_extra_does():
    declared = {}
    for requirement in map(Requirement, PROJECT["optional-dependencies"]["train"]):
        bounds = {specifier.operator: specifier.version for specifier in requirement.specifier}
        declared[requirement.name] = (bounds.get(">=", "0"), bounds.get("<"))
    assert declared == trainer.PACKAGES
