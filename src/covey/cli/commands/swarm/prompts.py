"""Reads the owner's decision from stdin, for as long as the run needs it."""

import sys
from collections.abc import Callable

import click
from msgspec.structs import replace

from covey.hubclient.runs import PlanPart, RunView
from covey.system.keyboard import discard_terminal_input, wait_for_terminal_input

_POLL_INTERVAL_SECONDS = 1


class DecisionDeferredError(Exception):
    """The pending decision is left for a later `covey swarm --resume`."""


class DecisionObsoleteError(Exception):
    """The run stopped waiting for the decision, as when its owner made it in a browser."""


class DecisionPrompt:
    """Prompts for the decision that `run` needs. On a terminal, it polls `fetch_run` while it waits."""

    def __init__(self, run: RunView, fetch_run: Callable[[], RunView]) -> None:
        self._run, self._fetch_run = run, fetch_run

    def read_choice(self, question: str, letters: str) -> str:
        while (choice := self.read_text(f"{question}, [l]ater:").lower()[0]) not in f"{letters}l":
            pass
        if choice == "l":
            raise DecisionDeferredError
        return choice

    def read_text(self, question: str) -> str:
        while not (answer := self.read_line(question)):
            pass
        return answer

    def read_line(self, question: str) -> str:
        is_terminal = sys.stdin.isatty()
        click.echo(f"{question} ", nl=not is_terminal, err=True)
        while is_terminal and not wait_for_terminal_input(_POLL_INTERVAL_SECONDS):
            if not self._is_pending():
                # A partly typed line would otherwise answer the next prompt.
                discard_terminal_input()
                raise DecisionObsoleteError
        return input().strip()

    def read_plan_edit(self, plan: list[PlanPart]) -> list[PlanPart]:
        """Return `plan` with the title and description of one part as the user enters them."""
        parts = {str(part.number): part for part in plan}
        while (number := self.read_text(f"Which part? {', '.join(parts)}:")) not in parts:
            pass
        title = self.read_line("Its title, or nothing to keep it:") or parts[number].title
        body = self.read_line("Its description, or nothing to keep it:") or parts[number].body
        return list((parts | {number: replace(parts[number], title=title, body=body)}).values())

    def _is_pending(self) -> bool:
        run, latest = self._run, self._fetch_run()
        if run.questions:
            return run.questions[0] in latest.questions
        return (latest.needs, latest.plan, latest.answer) == (run.needs, run.plan, run.answer)
