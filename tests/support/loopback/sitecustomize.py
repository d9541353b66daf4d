"""On PYTHONPATH for every process that a test starts: none may reach beyond this machine, or a FOREIGN_FOLDER."""

import os
import sys


def _loopback_only(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in (None, "127.0.0.1", "127.0.0.2", "::1", "localhost", b"127.0.0.1", b"localhost"):
        raise OSError(f"tests may talk only to loopback, not to {host}")


sys.addaudithook(_loopback_only)


def _not_foreign(event, args):
    if event in ("open", "os.scandir", "os.listdir") and str(args[0]).startswith(_FOREIGN):
        raise PermissionError(f"{args[0]} is on another computer")


if _FOREIGN := os.environ.get("FOREIGN_FOLDER"):
    sys.addaudithook(_not_foreign)
