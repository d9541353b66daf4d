"""The demo's files and its request, which is the one in test_input.json."""

import json
import shutil
from pathlib import Path
from typing import Any

from lorapod.core.settings import BUNDLED
from lorapod.demo import MODEL
from lorapod.demo.drawings import REGULARISATION_SCENES, TRAINING_SCENES, write_dataset


def demo_request(folder: Path) -> dict[str, Any]:
    """Return the request that trains on the files in `folder`/demo."""
    request = json.loads((BUNDLED / "test_input.json").read_text())["input"]
    params = request["params"]
    for key in ("model_path", "dataset_path", "output_path"):
        params[key] = str(folder / params[key])
    regularisation_set = params["config"]["datasets"][1]
    regularisation_set["folder_path"] = str(folder / regularisation_set["folder_path"])
    return request


def write_demo(folder: Path) -> dict[str, Any]:
    """Write the demo's datasets and model to `folder`/demo, and return the request that trains on them."""
    request = demo_request(folder)
    params = request["params"]
    regularisation_set = params["config"]["datasets"][1]
    write_dataset(Path(params["dataset_path"]), TRAINING_SCENES)
    write_dataset(Path(regularisation_set["folder_path"]), REGULARISATION_SCENES)
    shutil.copytree(MODEL, params["model_path"], dirs_exist_ok=True, copy_function=shutil.copyfile)
    return request
