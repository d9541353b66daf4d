"""A folder that the console can write to, also where the home and app folders are read-only."""

import os
import tempfile
from pathlib import Path

from lorapod.client.home import home_folder
from lorapod.core.errors import JobError
from lorapod.core.files import is_writable
from lorapod.core.settings import Settings

_VOLUMES = (Path("/data"), Path("/workspace"), Path("/runpod-volume"))  # a Space's storage, and a pod's


def settle() -> tuple[Path, str]:
    """Points this process and its jobs at the folder. Returns it, with a sentence about it."""
    usual, temporary = home_folder(), Path(tempfile.gettempdir(), f"lorapod-{os.getuid()}")
    volumes = [volume / "lorapod" for volume in _VOLUMES if os.path.ismount(volume)]
    is_container = not os.environ.get("LORAPOD_HOME") and ("RUNPOD_POD_ID" in os.environ or "SPACE_ID" in os.environ)
    candidates = [*volumes, usual] if is_container else [usual, *volumes]
    if (home := next(filter(is_writable, candidates), None)) is None:
        if not (is_writable(temporary) and temporary.lstat().st_uid == os.getuid()):
            raise JobError("invalid_request", f"{usual} cannot be written: set LORAPOD_HOME to a folder that can.")
        (home := temporary).chmod(0o700)
    os.environ |= {"LORAPOD_HOME": str(home), "GRADIO_TEMP_DIR": str(home / "console" / "uploads")}
    if not is_writable(Settings.from_env().workspace):
        os.environ["LORAPOD_WORKSPACE"] = str(home / "workspace")
    if not is_writable(Settings.from_env().hf_home):
        os.environ.setdefault("HF_XET_CACHE", str(home / "xet"))
    if roots := os.environ.get("LORAPOD_ALLOWED_ROOTS"):
        os.environ["LORAPOD_ALLOWED_ROOTS"] = os.pathsep.join([roots, str(home / "console")])
    said = f"Jobs and their files are kept in {home}"
    if home == temporary or (is_container and home == usual):
        return home, f"{said}, which a restart of this machine may empty: download what you want to keep."
    return home, f"{said}." if home == candidates[0] else f"{said}, as {candidates[0]} cannot be written."
