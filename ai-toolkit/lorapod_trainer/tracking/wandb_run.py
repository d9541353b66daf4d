"""A run in Weights & Biases, which gets the job's settings, numbers and previews, and nothing about the machine."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from lorapod.core.files import make_writable_folder
from lorapod_trainer.tracking.protocol import TrackerTask


class Run:
    def __init__(self, order: TrackerTask, fail: Callable[[Exception], None]) -> None:
        scratch = tempfile.gettempdir()  # the trainer removes it
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            # An endpoint's form leaves empty values, and a pasted key a newline.
            if (value := os.environ.pop(name).strip()) and name != "WANDB_SERVICE":
                os.environ[name] = value
        os.environ.update(
            WANDB_DIR=order.folder or scratch,
            WANDB_CACHE_DIR=scratch,
            WANDB_DATA_DIR=scratch,
            WANDB_ERROR_REPORTING="false",
            WANDB_DOCKER="",  # or it would ask Kubernetes for the image's name
        )
        if order.folder:  # it would fall back to the scratch folder, with no error
            make_writable_folder(Path(order.folder))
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
            stop_fn=lambda: fail(RuntimeError("the run was stopped on the server, or its data was refused")),
        )
        self._image = wandb.Image
        self._run = wandb.init(
            id=order.run_id,
            resume="allow",
            project=order.project,
            name=order.name,
            config=dict(order.settings),
            allow_val_change=True,  # a resumed job may have more steps
            settings=settings,
        )
        # Its own counter cannot go back, and would drop what a job logs between its checkpoint and its old end.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        self.place = str(Path(self._run.dir).parent) if order.folder else self._run.url or order.run_id

    def add_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def add_preview(self, step: int, key: str, path: Path, prompt: str) -> None:
        self._run.log({"step": step, key: self._image(str(path), caption=prompt)})

    def finish(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
