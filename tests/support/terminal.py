"""A command in a pseudo-terminal, with an emulator that shows what a user would see."""

import contextlib
import os
import pty
import subprocess
import termios
import threading

import pyte

from tests.support import eventually


class Terminal:
    def __init__(self, command, columns=80, rows=40):
        self._screen, self._lock = pyte.Screen(columns, rows), threading.Lock()
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (rows, columns))
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        env |= {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self._process = subprocess.Popen(command, env=env, preexec_fn=lambda: os.login_tty(theirs))
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def text(self):
        with self._lock:
            return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    @property
    def has_cursor(self):
        return not self._screen.cursor.hidden

    def wait_for(self, *words):
        return eventually(lambda: (text := self.text) and all(word in text for word in words) and text)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def end(self):
        code = self._process.wait(300)
        self._reader.join(30)
        os.close(self._ours)
        return code

    def _read(self):
        stream = pyte.ByteStream(self._screen)
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 4096):
                with self._lock:
                    stream.feed(data)
