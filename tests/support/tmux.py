"""A `covey` command in a real terminal of 80 columns and 24 lines."""

import contextlib
import shlex
import subprocess
import tempfile

from tests.support.programs import COVEY_EXECUTABLE, require_program
from tests.support.waiting import wait_until

_EXIT_TEXT = "left with"


class CommandTerminal:
    def __init__(self, machine, socket_path):
        self._command = [require_program("tmux"), "-u", "-f", "/dev/null", "-S", socket_path]
        self._env = machine.env | {"PYTHONUTF8": "1", "COLUMNS": "80", "LINES": "24"}

    def run_tmux(self, *arguments):
        options = {"capture_output": True, "encoding": "utf-8", "timeout": 30}
        return subprocess.run([*self._command, *arguments], env=self._env, **options).stdout

    def capture_lines(self):
        return self.run_tmux("capture-pane", "-p").splitlines()

    def wait_for_text(self, *words):
        """Wait until one line has all of `words`."""
        wait_until(lambda: any(all(word in line for word in words) for line in self.capture_lines()))

    def wait_for_exit(self):
        """Return the lines that are still on the screen when the command has exited."""
        self.wait_for_text(_EXIT_TEXT)
        return "\n".join(self.capture_lines()).rpartition(_EXIT_TEXT)[0].splitlines()


@contextlib.contextmanager
def open_terminal(machine, *arguments):
    script = f"{shlex.join([str(COVEY_EXECUTABLE), *arguments])}; echo {_EXIT_TEXT} $?; cat"
    with tempfile.TemporaryDirectory() as short_path:
        terminal = CommandTerminal(machine, f"{short_path}/tmux")
        terminal.run_tmux("new-session", "-d", "-x", "80", "-y", "24", script)
        try:
            yield terminal
        finally:
            terminal.run_tmux("kill-server")
