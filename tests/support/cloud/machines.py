"""A container, as a process with a disk of its own and none of the test's environment."""

import contextlib
import os
import shlex
import subprocess
import sys
import threading
from datetime import UTC, datetime

import psutil

from tests.support import ROOT
from tests.support.quick import forked_trainers_environment

IMAGE = "registry.example/lorapod:1"  # any other cannot be pulled, except the stock image


def kill_all_with(name, value):
    """Kill every other process that has this variable and value in its environment, whatever its session.

    All of them are suspended first. As in a power cut, none can then react to the end of another.
    """

    def is_marked(process):
        with contextlib.suppress(psutil.Error):
            environment = forked_trainers_environment(process.pid) or process.environ()
            return process.pid != os.getpid() and environment.get(name) == value

    while found := list(filter(is_marked, psutil.process_iter())):
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in found:
                with contextlib.suppress(psutil.Error):
                    action(process)


class Machine:
    def __init__(self, disk, command, env, python=sys.executable):
        self.disk, self.lines = disk, []  # (time, text)
        (disk / "workspace").mkdir(parents=True, exist_ok=True)
        self._command = [str(python) if word == "python" else word for word in shlex.split(command)]
        self._env = env | {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": env.get("PYTHONPATH") or str(ROOT / "tests" / "support" / "loopback"),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "HOME": str(disk / "home"),
            "LORAPOD_WORKSPACE": str(disk / "workspace"),
            "LORAPOD_VOLUME": str(disk / "volume"),
            "LORAPOD_SCORE_MODEL": "off",
            "MACHINE": str(disk),
        }
        self.start()

    def start(self):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(self._command, env=self._env, cwd=self.disk, start_new_session=True, **pipes)
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def is_alive(self):
        return self._process.poll() is None

    def kill(self):
        kill_all_with("MACHINE", str(self.disk))
        self._process.kill()  # if it has only just started, its environment cannot be read yet
        self._process.wait()

    def wipe_container_disk(self, volume_path):
        """Delete every file that is on neither the network volume nor the pod's own, as a stop does."""
        kept = [self.disk / "volume", *([self.disk / volume_path.lstrip("/")] if volume_path else [])]
        for path in list(self.disk.rglob("*")):
            if (path.is_symlink() or not path.is_dir()) and not any(path.is_relative_to(folder) for folder in kept):
                path.unlink()

    def _read(self, output):
        with output:
            for line in output:  # to the second, so that several lines share a time
                self.lines.append((f"{datetime.now(UTC):%FT%TZ}", line.decode(errors="replace").rstrip("\n")))
