"""A command in a pseudo-terminal, with an emulator that shows what a user would see."""

import contextlib
import os
import pty
import subprocess
import termios
import threading

import pyte

from tests.support import eventually


class PseudoTerminal:
    def __init__(self, command, columns=80, rows=40):
        self._screen = pyte.Screen(columns, rows)
        self._screen_lock = threading.Lock()
        self._test_side, command_side = pty.openpty()
        termios.tcsetwinsize(command_side, (rows, columns))
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        env |= {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self._process = subprocess.Popen(command, env=env, preexec_fn=lambda: os.login_tty(command_side))
        os.close(command_side)
        self._reader = threading.Thread(target=self._copy_output_to_screen, daemon=True)
        self._reader.start()

    @property
    def text(self):
        with self._screen_lock:
            return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    @property
    def has_cursor(self):
        return not self._screen.cursor.hidden

    def wait_for(self, *phrases):
        """Wait until the screen shows all of the phrases, and return its text."""

        def matching_text():
            text = self.text
            return text if all(phrase in text for phrase in phrases) else None

        return eventually(matching_text)

    def type(self, keys):
        os.write(self._test_side, keys.encode())

    def wait_for_exit(self):
        exit_code = self._process.wait(300)
        self._reader.join(30)
        os.close(self._test_side)
        return exit_code

    def _copy_output_to_screen(self):
        stream = pyte.ByteStream(self._screen)
        with contextlib.suppress(OSError):  # reading fails once the command has exited
            while data := os.read(self._test_side, 4096):
                with self._screen_lock:
                    stream.feed(data)
