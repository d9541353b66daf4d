"""On PYTHONPATH for every process that a test starts: none may reach beyond this machine."""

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
