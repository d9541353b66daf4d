"""The choice of a folder that the console can write to, even where the home and app folders are read-only."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lorapod.core.errors import JobError
from lorapod.core.files import is_writable
from lorapod.core.settings import Settings, home_folder

# Where a Hugging Face Space and a RunPod pod mount storage that outlasts a restart.
_MOUNT_POINTS = (Path("/data"), Path("/workspace"), Path("/runpod-volume"))


def set_up_home(mount_points: Sequence[Path] = _MOUNT_POINTS) -> tuple[Path, str]:
    """Choose the home folder, and point this process and its jobs at it.

    Return the folder, and a sentence that tells the user about it.
    """
    home, note = _choose_home(mount_points)
    _export_home(home)
    return home, note


def _choose_home(mount_points: Sequence[Path]) -> tuple[Path, str]:
    default_home = home_folder()
    volume_homes = [mount_point / "lorapod" for mount_point in mount_points if os.path.ismount(mount_point)]
    is_container = "RUNPOD_POD_ID" in os.environ or "SPACE_ID" in os.environ
    prefers_volume = is_container and not os.environ.get("LORAPOD_HOME")
    candidates = [*volume_homes, default_home] if prefers_volume else [default_home, *volume_homes]

    user_id = 0 if sys.platform == "win32" else os.getuid()  # On Windows, each user has a temporary folder.
    temporary_home = Path(tempfile.gettempdir(), f"lorapod-{user_id}")
    home = next((candidate for candidate in candidates if is_writable(candidate)), None)
    if home is None:
        # Another user could have made a folder of this name first.
        if not (is_writable(temporary_home) and temporary_home.lstat().st_uid == user_id):
            raise JobError(
                "invalid_request", f"The console cannot write to {default_home}. Set LORAPOD_HOME to a writable folder."
            )
        home = temporary_home
        home.chmod(0o700)

    note = f"Jobs and their files are kept in {home}"
    if home == temporary_home or (prefers_volume and home == default_home):
        return home, f"{note}. Restarting this machine may empty that folder, so download what you want to keep."
    if home != candidates[0]:
        return home, f"{note}, because {candidates[0]} is not writable."
    return home, f"{note}."


def _export_home(home: Path) -> None:
    """Set the environment so that everything which the console and its jobs write goes to a writable folder."""
    os.environ["LORAPOD_HOME"] = str(home)
    settings = Settings.from_env()
    if not is_writable(settings.workspace):
        os.environ["LORAPOD_WORKSPACE"] = str(home / "workspace")
    if not is_writable(settings.hf_home):
        os.environ.setdefault("HF_XET_CACHE", str(home / "xet"))
    allowed_roots = os.environ.get("LORAPOD_ALLOWED_ROOTS")
    if allowed_roots:
        os.environ["LORAPOD_ALLOWED_ROOTS"] = os.pathsep.join([allowed_roots, str(home / "console")])
