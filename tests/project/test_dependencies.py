import importlib.metadata
import re
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

_USED_BY_OTHERS = {"hf-xet", "protobuf", "torchvision"}  # pyproject.toml says by which


def test_every_dependency_is_used_and_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra, listed in project["optional-dependencies"].items() if extra != "dev" for each in listed]
    declared = {canonicalize_name(Requirement(text).name) for text in [*project["dependencies"], *extras]}
    files = [ROOT / "rp_handler.py", *ROOT.glob("lorapod/**/*.py"), *ROOT.glob("ai-toolkit/**/*.py")]
    imports = re.findall(
        r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)",
        "".join(path.read_text() for path in files),
        re.M,
    )
    modules = {a or b for a, b in imports} - sys.stdlib_module_names - {"lorapod", "lorapod_trainer"}
    providers = importlib.metadata.packages_distributions()

    assert {canonicalize_name(providers[module][0]) for module in modules} == declared - _USED_BY_OTHERS
