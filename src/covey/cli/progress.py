"""Progress output and interruption for the commands that run agents and checks."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import click

from covey.cli.output import sanitize_text


def log_progress(text: str) -> None:
    # A closed terminal must not prevent a task from being released.
    with contextlib.suppress(OSError):
        click.echo(f"{time.strftime('%H:%M:%S')}  {sanitize_text(text)}".replace("\n", "\n    "), err=True)


class Interruption:
    """Handles Ctrl-C, SIGTERM and a closing terminal from its creation on. A second Ctrl-C exits at once."""

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        from covey.system.child_processes import add_interrupt_handler

        self._signals: list[int] = []
        self._on_signal = on_signal
        add_interrupt_handler(self._handle_signal)

    @property
    def exit_status(self) -> int:
        return 128 + self._signals[0] if self._signals else 0

    def has_occurred(self) -> bool:
        return bool(self._signals)

    def _handle_signal(self, signal_number: int) -> None:
        if signal_number == signal.SIGINT and signal_number in self._signals:
            # The guard process still ends the commands, and the node releases their tasks.
            os._exit(128 + signal_number)
        self._signals.append(signal_number)
        self._on_signal()
