"""The replicated records that describe a task's commit, its check, its merge and its questions."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_LOG_LENGTH = 4_000
MAX_QUESTION_LENGTH = 4_000
MAX_FIX_DEPTH = 3
"""The number of successive fix tasks that the merge queue creates for one task."""

MergeState = Literal[
    "unmerged", "merged", "conflict", "check_failed", "needs_approval", "rejected", "removed"
]


class _Record(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    pass


class CheckReport(_Record, frozen=True):
    """The result of one run of a project's check."""

    passed: bool
    command: str
    tree: str = ""
    """The git tree that the check ran on. Empty outside a worktree."""
    seconds: float = 0
    log: str = ""
    """The end of the output of a failed check."""


class GitState(_Record, frozen=True):
    """The commit at which an attempt ended. Only a worker with a worktree sets the fields after `dirty`."""

    commit: str
    branch: str = ""
    dirty: bool = False
    base: str = ""
    """The target with the task's dependencies merged in. The task's own work is `base..commit`."""
    no_change: bool = False
    check: CheckReport | None = None
    preserved: str = ""
    """The directory that holds the files that the agent left outside the commit."""
    has_secret: bool = False
    """The commit holds one of the worker's secrets, so it is not sent to another machine."""


class MergeRecord(_Record, frozen=True):
    """The merge queue's decision on one commit of a task."""

    state: MergeState
    commit: str
    target: str = ""
    merged_as: str = ""
    """The head of `target` that first contained the commit. A failure has it too, if the commit had
    been merged on another machine.
    """
    detail: Annotated[str, Meta(max_length=MAX_LOG_LENGTH)] = ""
    check: CheckReport | None = None
    fix_task_id: str = ""
    pull_request: str = ""
    head: str = ""
    """For a conflict or a failed check, the head of `target`. A fix task starts from it on any machine."""
    removed_in: str = ""
    """For the state `removed`, the id of the clone whose `target` lost the commit."""

    @property
    def is_failure(self) -> bool:
        return self.state in ("conflict", "check_failed")


class AwaitedCommit(_Record, frozen=True):
    """A commit of the task `task_id` that is not in a clone. `reason` is a clause that says why not."""

    task_id: str
    commit: str
    reason: str
    is_arriving: bool = False

    def describe(self) -> str:
        return f"commit {self.commit[:12]} of {self.task_id}: {self.reason}"


class Question(_Record, frozen=True):
    """A question that an agent asked the user. The task is not offered until `answer` is set."""

    question: Annotated[str, Meta(min_length=1, max_length=MAX_QUESTION_LENGTH)]
    answer: Annotated[str, Meta(max_length=MAX_QUESTION_LENGTH)] = ""
    is_over_budget: bool = False
    """The worker asks for a higher limit. Raising it answers the question."""
