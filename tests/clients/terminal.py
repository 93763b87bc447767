"""A client's interactive session in a real terminal."""

import subprocess
import time

from tests.support.programs import require_program
from tests.support.waiting import wait_until


class Terminal:
    """Runs a client interactively in a private tmux server."""

    def __init__(self, client, name="terminal"):
        self._tmux = [require_program("tmux"), "-S", str(client.home.parent / name)]
        self._env = client.env | {"LANG": "C.UTF-8"}
        self._paste_delay_seconds = client.paste_delay_seconds
        size = "-x", "150", "-y", "60"
        self._run_tmux(
            "new-session", "-d", *size, "-c", client.working_directory, client.command, *client.interactive
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # pytest shows this output after a failure.
        print(self.capture_screen())
        self._run_tmux("kill-server")

    def capture_screen(self):
        return self._run_tmux("capture-pane", "-p")

    def wait_for_text(self, text):
        wait_until(lambda: text in self.capture_screen(), 60)

    def submit_text(self, text):
        # Codex treats an Enter that follows fast keystrokes as part of a paste.
        self._run_tmux("set-buffer", text, ";", "paste-buffer", "-p")
        self.wait_for_text(text)
        time.sleep(self._paste_delay_seconds)
        self.press_keys("Enter")

    def confirm_dialog(self, text):
        """Press Enter until the dialog with `text` closes. Claude Code ignores the earliest keys."""
        self.wait_for_text(text)
        wait_until(lambda: text not in self.capture_screen() or self.press_keys("Enter"))

    def select_option(self, number, label):
        """Choose an option of Codex's dialog. Codex discards keys that arrive just after it draws one."""
        self.wait_for_text(label)

        def is_selected():
            screen = self.capture_screen()
            return label not in screen or f"› {number}. {label}" in screen

        wait_until(lambda: is_selected() or self.press_keys(str(number)))
        wait_until(lambda: label not in self.capture_screen() or self.press_keys("Enter"))

    def press_keys(self, *keys):
        self._run_tmux("send-keys", *keys)

    def _run_tmux(self, *arguments):
        return subprocess.check_output([*self._tmux, *arguments], env=self._env, text=True, timeout=30)
