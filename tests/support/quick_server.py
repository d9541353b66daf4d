"""A server that runs quick_run.py in a fork of itself, for each quick_launcher.py that connects.

The imports of quick_run.py take longer than all the rest of a test's job, so they are done here, once. The server's
argument is the descriptor of its listening socket. It exits when its standard input closes.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
from pathlib import Path

from lorapod.core.files import atomic_write

SUPPORT = Path(__file__).parent
PRELOADED = (
    "safetensors.numpy",
    "lorapod.config.job_file",
    "lorapod.formats.output_folder",
    "lorapod.process.standby",
    "lorapod.run_state.fingerprint",
)


def fork_for_each_connection(listener):
    """Return each connection in a fork of its own. In the server's process, this never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the forks leave no zombies
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    shutil.rmtree(Path(listener.getsockname()).parent)
    sys.exit(0)


def read_launch(connection):
    """Return the launcher's pipes, and its line of JSON. What follows that line stays in the socket."""
    _, pipes, _, _ = socket.recv_fds(connection, 1, 4)
    line = b""
    while not line.endswith(b"\n"):
        waiting = connection.recv(2**16, socket.MSG_PEEK)
        if not waiting:  # the launcher was killed
            os._exit(0)
        length = waiting.find(b"\n") + 1 or len(waiting)
        line += connection.recv(length)
    return pipes, json.loads(line)


def environment_file(connection, pid):
    """Return the file in which the tests look up the environment of a running trainer."""
    return Path(connection.getsockname()).with_name(f"{pid}.json")


def watch_trainer(pid, connection, lifeline):
    """Send the trainer SIGTERM for each byte from the launcher, and SIGKILL if the launcher dies. Report its end."""
    while lifeline not in select.select([connection, lifeline], [], [])[0]:
        if not connection.recv(1):
            os.kill(pid, signal.SIGKILL)
            break
        os.kill(pid, signal.SIGTERM)
    _, status = os.waitpid(pid, 0)
    environment_file(connection, pid).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        connection.sendall(f"{os.waitstatus_to_exitcode(status)}\n".encode())


def run_trainer(pipes, launch):
    """Take on the launcher's pipes, environment, folder and import path, and run quick_run.py."""
    for standard, pipe in enumerate(pipes[:3]):
        os.dup2(pipe, standard)
    os.environ.clear()
    os.environ.update(launch["environment"])
    if len(pipes) > 3:
        os.environ["LORAPOD_EVENTS_FD"] = str(pipes[3])
    os.chdir(launch["folder"])
    sys.path[:0] = [launch["import_folder"], *os.environ["PYTHONPATH"].split(os.pathsep)]
    runpy.run_path(str(SUPPORT / "loopback" / "sitecustomize.py"))  # it reads the environment
    runpy.run_path(str(SUPPORT / "quick_run.py"), run_name="__main__")


def main():
    if os.fork():  # some tests count their process's children, so the server is not one of them
        return
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()

    connection = fork_for_each_connection(socket.socket(fileno=int(sys.argv[1])))
    pipes, launch = read_launch(connection)
    lifeline, trainers_end = os.pipe()  # it closes when the trainer exits
    pid = os.fork()
    if pid == 0:
        atomic_write(environment_file(connection, os.getpid()), json.dumps(launch["environment"]).encode())
        connection.close()
        run_trainer(pipes, launch)
        return
    for descriptor in (*pipes, trainers_end):
        os.close(descriptor)
    watch_trainer(pid, connection, lifeline)
    os._exit(0)


if __name__ == "__main__":
    main()
