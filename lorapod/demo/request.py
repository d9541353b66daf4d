"""The demo's files, and its request: that of test_input.json."""

import json
import shutil
from pathlib import Path
from typing import Any

from lorapod.core.settings import BUNDLED
from lorapod.demo import MODEL
from lorapod.demo.drawings import REMINDERS, TAUGHT, write_dataset


def write_demo(folder: Path) -> dict[str, Any]:
    """Into `folder`/demo. Returns the request's `input`."""
    request = json.loads((BUNDLED / "test_input.json").read_text())["input"]
    params, reminders = request["params"], request["params"]["config"]["datasets"][1]
    params |= {key: str(folder / params[key]) for key in ("model_path", "dataset_path", "output_path")}
    reminders["folder_path"] = str(folder / reminders["folder_path"])
    write_dataset(Path(params["dataset_path"]), TAUGHT)
    write_dataset(Path(reminders["folder_path"]), REMINDERS)
    shutil.copytree(MODEL, params["model_path"], dirs_exist_ok=True, copy_function=shutil.copyfile)
    return request
