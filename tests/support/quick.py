import shutil
from pathlib import Path

from tests.support import ROOT


def quick_trainer(folder):
    """The settings under which a worker runs quick_run.py in place of our trainer."""
    (folder / "quick" / "lorapod_trainer").mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "support" / "quick_run.py", folder / "quick" / "run.py")
    (folder / "launches").touch()
    return {"AI_TOOLKIT_DIR": str(folder / "quick"), "LAUNCHES": str(folder / "launches"), "EACH_STEP": ""}


def held_at(step, gate="go"):
    """For EACH_STEP: the trainer waits there until the file `gate` exists, or it is stopped."""
    path = Path(gate).absolute()
    return f"while step == {step} and not stops and not Path({str(path)!r}).exists(): time.sleep(0.01)"
