"""A task's attempts, with the outcome that each one's transcript records."""

import contextlib
from collections.abc import Sequence

from msgspec import Struct

from covey.daemon.ui.task_details import TaskDetails
from covey.errors import CoveyError
from covey.operations.results import AttemptView
from covey.web.states import StateLabel
from covey.worker.transcript.entries import AttemptEnded
from covey.worker.transcript.reader import TranscriptReader
from covey.worker.transcript.store import TranscriptStore

_RUNNING = StateLabel("working", "Running")
_ENDED = StateLabel("stopped", "Ended")
_OUTCOMES = {
    "done": StateLabel("done", "Done"),
    "check_failed": StateLabel("failed", "Check failed"),
    "failed": StateLabel("failed", "Failed"),
    "environment_error": StateLabel("failed", "Environment error"),
    "needs_input": StateLabel("review", "Asked you"),
    "rate_limited": StateLabel("waiting", "Usage limit"),
}


class AttemptSummary(Struct):
    """`ended_at` is 0 while it runs, or if its transcript is not on this machine."""

    view: AttemptView
    state: StateLabel
    ended_at: int = 0

    @property
    def is_running(self) -> bool:
        return self.state is _RUNNING


def get_outcome_label(outcome: str) -> StateLabel:
    return _OUTCOMES.get(outcome) or StateLabel("stopped", outcome.replace("_", " ").capitalize())


def summarize_attempts(
    store: TranscriptStore, attempts: Sequence[AttemptView], details: TaskDetails
) -> list[AttemptSummary]:
    """If no transcript here records the outcome of the last attempt, the task's own state gives it."""
    last_state = _ENDED
    if details.task.status == "open" and details.item.holder:
        last_state = _RUNNING
    elif attempts and details.task.completed_by == attempts[-1].address:
        last_state = _OUTCOMES["done"]
    return [
        _summarize_attempt(store, each, last_state if each is attempts[-1] else _ENDED) for each in attempts
    ]


def _summarize_attempt(
    store: TranscriptStore, attempt: AttemptView, default_state: StateLabel
) -> AttemptSummary:
    reader = TranscriptReader(store.get_path(attempt.task_id, attempt.attempt_id))
    with contextlib.suppress(CoveyError, OSError):
        for entry in reader.read_tail(1).entries if attempt.is_local else ():
            if isinstance(entry.event, AttemptEnded):
                return AttemptSummary(attempt, get_outcome_label(entry.event.outcome), entry.at)
            if not reader.is_writer_running():
                return AttemptSummary(attempt, StateLabel("stopped", "Worker killed"), entry.at)
    return AttemptSummary(attempt, default_state)
