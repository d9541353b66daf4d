"""Running a worker on quick_run.py, the stand-in for our trainer."""

import shutil
from pathlib import Path

from tests.support import ROOT


def quick_trainer(folder):
    """Return the environment under which a worker runs quick_run.py in place of our trainer."""
    (folder / "quick" / "lorapod_trainer").mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "support" / "quick_run.py", folder / "quick" / "run.py")
    (folder / "launches").touch()
    return {"AI_TOOLKIT_DIR": str(folder / "quick"), "LAUNCHES": str(folder / "launches"), "EACH_STEP": ""}


def held_at(step, gate="go"):
    """Return code for EACH_STEP that holds the trainer at `step` until the file `gate` exists, or it is stopped."""
    path = Path(gate).absolute()
    return f"while step == {step} and not stops and not Path({str(path)!r}).exists(): time.sleep(0.01)"
