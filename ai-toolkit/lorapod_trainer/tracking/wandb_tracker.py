"""A run in Weights & Biases, which gets the job's settings, numbers and previews, and nothing about the machine."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from lorapod.core.files import make_writable_folder
from lorapod_trainer.tracking.protocol import TrackerTask


class WandbTracker:
    def __init__(self, task: TrackerTask, on_error: Callable[[Exception], None]) -> None:
        """Start or resume the run. `on_error` is called from another thread if the server ends it."""
        _prepare_environment(task.folder)
        if task.folder:  # W&B would silently use the scratch folder if it could not write this one
            make_writable_folder(Path(task.folder))
        import wandb

        settings = wandb.Settings(
            console="off",
            silent=True,
            host="",
            program="lorapod",
            save_code=False,
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            symlink=False,
            stop_on_fatal_error=True,
            stop_fn=lambda: on_error(RuntimeError("the run was stopped on the server, or its data was refused")),
        )
        self._image = wandb.Image
        self._run = wandb.init(
            id=task.run_id,
            resume="allow",
            project=task.project,
            name=task.name,
            config=dict(task.settings),
            allow_val_change=True,  # a resumed job may have more steps
            settings=settings,
        )
        # W&B's own step counter cannot go back, so it would drop the steps that a resumed job trains again.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        if task.folder:
            self.location = str(Path(self._run.dir).parent)
        else:
            self.location = self._run.url or task.run_id

    def add_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def add_text(self, step: int, key: str, text: str) -> None:
        self._run.log({"step": step, key: text})  # the run's summary shows the latest

    def add_preview(self, step: int, key: str, path: Path, prompt: str) -> None:
        self._run.log({"step": step, key: self._image(str(path), caption=prompt)})

    def finish(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _prepare_environment(folder: str | None) -> None:
    """Clean the user's W&B variables, and send the library's files to `folder` or to the scratch folder."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        # RunPod's form can leave empty values, and a pasted key can end in a newline.
        value = os.environ.pop(name).strip()
        if value and name != "WANDB_SERVICE":
            os.environ[name] = value
    scratch = tempfile.gettempdir()  # the trainer removes it
    os.environ.update(
        WANDB_DIR=folder or scratch,
        WANDB_CACHE_DIR=scratch,
        WANDB_DATA_DIR=scratch,
        WANDB_ERROR_REPORTING="false",
        WANDB_DOCKER="",  # or W&B would ask Kubernetes for the image's name
    )
