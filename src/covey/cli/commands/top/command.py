"""A live view of the team."""

import os
import shutil
import sys

import click
import msgspec

from covey.cli.commands.top.screen import Screen
from covey.cli.commands.top.text import Line, Span
from covey.client.connection import NodeNotRunning
from covey.client.rpc import NodeGone, RpcClient
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.overview import GetOverview

_TIMEOUT_SECONDS = 10
_DEFAULT_TERMINAL_SIZE = (100, 60)
_MAX_ROWS = 500
_QUIT_KEYS = ("q", "Q", "\x1b", "\x03", "\x04")
_RESIZE_CHECK_SECONDS = 0.2


@click.command("top")
@click.option("--once", is_flag=True, help="Print one frame and exit, as when stdout is not a terminal.")
@click.option("--json", "as_json", is_flag=True, help="Print one frame's data as JSON.")
@click.option("--interval", type=click.FloatRange(0.2, 3600), default=1.0, help="Seconds between frames.")
def show_top(once: bool, as_json: bool, interval: float) -> None:
    """Monitor what needs you, the agents and the open work. Press q to quit."""
    state_directory = StateDirectory.from_environment()
    with RpcClient(state_directory, start_node=False) as client:
        try:
            if as_json:
                click.echo(msgspec.json.encode(client.call(GetOverview(), _TIMEOUT_SECONDS)))
                return
            if once or not sys.stdout.isatty():
                for line in FrameRenderer().render_frame(
                    client, *shutil.get_terminal_size(_DEFAULT_TERMINAL_SIZE)
                ):
                    click.echo("".join(span.text for span in line).rstrip())
                return
        except TimeoutError:
            raise CoveyError("The node is not answering. Run `covey doctor` to find the cause.") from None
    _run_live_view(state_directory, interval)


class FrameRenderer:
    """Fetches and renders frames, and remembers how many task rows fit."""

    def __init__(self) -> None:
        self._task_rows = 0

    def render_frame(self, client: RpcClient, width: int, height: int) -> list[Line]:
        rows = min(max(height, 1), _MAX_ROWS)
        # The number of tasks that fit depends on the other panels, so a second fetch may be needed.
        for _ in range(2):
            requested_rows = self._task_rows or rows
            view = client.call(GetOverview(rows=rows, task_rows=requested_rows), _TIMEOUT_SECONDS)
            screen = Screen(view, width, rows)
            self._task_rows = screen.task_rows
            if len(view.tasks) == screen.task_rows or len(view.tasks) < min(requested_rows, screen.task_rows):
                break
        return screen.render_lines()


def _run_live_view(state_directory: StateDirectory, interval: float) -> None:
    from rich.console import Console
    from rich.text import Text

    from covey.system.keyboard import open_key_reader

    # If the shell exports these, they are stale after a resize.
    for variable in ("COLUMNS", "LINES"):
        os.environ.pop(variable, None)
    console, renderer = Console(), FrameRenderer()
    with open_key_reader() as wait_for_key, console.screen() as display:
        while True:
            size = console.size
            try:
                with RpcClient(state_directory, start_node=False) as client:
                    lines = renderer.render_frame(client, *size)
            except NodeNotRunning, NodeGone, TimeoutError:
                lines = [
                    [Span("Waiting for the node, which has stopped or is not answering. q leaves.", "dim")]
                ]
            display.update(Text("\n", no_wrap=True).join(Text.assemble(*line) for line in lines))
            for _ in range(round(interval / _RESIZE_CHECK_SECONDS)):
                if wait_for_key(_RESIZE_CHECK_SECONDS) in _QUIT_KEYS:
                    return
                if console.size != size:
                    break
