"""Running a worker on quick_run.py, the stand-in for lorapod's trainer."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

_SUPPORT = ROOT / "tests" / "support"


def quick_trainer(folder, *, forked=True):
    """Return the environment under which a worker runs quick_run.py in place of lorapod's trainer.

    A `forked` trainer comes from quick_server.py. It starts much sooner, but is not a descendant of the worker.
    """
    (folder / "quick" / "lorapod_trainer").mkdir(parents=True)
    shutil.copy(_SUPPORT / ("quick_launcher.py" if forked else "quick_run.py"), folder / "quick" / "run.py")
    (folder / "launches").touch()
    environment = {"AI_TOOLKIT_DIR": str(folder / "quick"), "LAUNCHES": str(folder / "launches"), "EACH_STEP": ""}
    if forked:
        environment["QUICK_SERVER"] = _server_address()
    return environment


def held_at(step, gate="go"):
    """Return code for EACH_STEP that holds the trainer at `step` until the file `gate` exists, or it is stopped."""
    path = Path(gate).absolute()
    return f"while step == {step} and not stops and not Path({str(path)!r}).exists(): time.sleep(0.01)"


def forked_trainers_environment(pid):
    """Return the environment of a trainer that quick_server.py has forked, or None if `pid` is not such a trainer.

    The system shows the server's environment for it.
    """
    if _server_address.cache_info().currsize:
        with contextlib.suppress(FileNotFoundError):
            return json.loads(Path(_server_address()).with_name(f"{pid}.json").read_text())
    return None


@functools.cache
def _server_address():
    """Start quick_server.py, which lives as long as this process, and return the path of its socket."""
    address = str(Path(tempfile.mkdtemp(prefix="quick-"), "socket"))
    servers_input, _held_until_exit = os.pipe()
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        subprocess.run(
            [sys.executable, "-u", "-P", _SUPPORT / "quick_server.py", str(listener.fileno())],
            stdin=servers_input,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            cwd=ROOT,
            env={"OMP_NUM_THREADS": "1", "PYTHONPATH": os.environ["PYTHONPATH"]},
            check=True,
        )
    os.close(servers_input)
    return address
