"""The content of $COVEY_TASK_FILE. Every field is always present, so that scripts need no defaults."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET

from covey.operations.results import Assignment, Handover
from covey.protocol.supervision import TaskInstruction

FeedbackKind = Literal[
    "check",
    "setup",
    "hook",
    "commit_message",
    "conflict",
    "undecided_conflict",
    "uncommittable",
    "stray_work",
    "no_outcome",
    "instruction",
    "unsendable",
    "secret",
]


class EarlierTask(msgspec.Struct, kw_only=True):
    """A dependency of the task, or the task that it replaces."""

    task_id: str
    title: str
    detail: str
    result: Any
    last_error: str
    completed_by: str
    branch: str
    commit: str
    dirty: bool
    """It left changes that its commit does not hold."""
    commit_missing: bool
    """The command's working directory does not include its commit."""
    changed_files: list[str] = []
    deleted_files: list[str] = []

    @classmethod
    def from_handover(cls, handover: Handover) -> EarlierTask:
        fields: dict[str, Any] = {name: getattr(handover, name) for name in cls.__struct_fields__}
        fields["result"] = None if handover.result is UNSET else handover.result
        return cls(**fields)


class Feedback(msgspec.Struct, frozen=True):
    """Why the agent is run again in the same attempt, or what failed before its first run."""

    kind: FeedbackKind
    text: str


class Answer(msgspec.Struct, frozen=True):
    question: str
    answer: str


class Change(msgspec.Struct, frozen=True):
    """A change that a step of a repository run is to review or summarise."""

    task_id: str
    base: str
    commit: str
    has_passed_check: bool
    diff: str


class UnmarkedConflict(msgspec.Struct, frozen=True):
    """A conflict without markers. `sides` has each side's git object id, or None if it lacks the file."""

    path: str
    sides: dict[str, str | None]


class TaskFile(msgspec.Struct, kw_only=True):
    """What a command is told about its task. The prompt is built from it."""

    version: int = 1
    task_id: str
    title: str
    detail: str
    role: str | None = None
    result_schema: dict[str, Any] | None = None
    folder: str | None = None
    """The directory that holds a hub task's files, and receives those that it makes."""
    attachments: list[str] = []
    base: str | None = None
    """The commit from which a repository run started."""
    is_read_only: bool = False
    """Changes to the worktree do not become part of the run."""
    changes: list[Change] = []
    priority: int
    needs: list[str]
    files: list[str]
    attempt: int
    last_error: str
    progress: str
    dependencies: list[EarlierTask]
    replaces: EarlierTask | None
    branch: str | None = None
    earlier_branches: list[str] = []
    has_earlier_work: bool = False
    steering: str = ""
    revision: int = 1
    instructions: list[TaskInstruction] = []
    messages: list[str] = []
    """The messages of other agents that are new in this turn. A script reads its own mail instead."""
    answers: list[Answer] = []
    check: str = ""
    conflicts: list[str] = []
    unmarked_conflicts: list[UnmarkedConflict] = []
    fixes: str | None = None
    newer_commits: list[str] = []
    """For a fix task, the subjects of the commits that the fixed task did not have."""
    round: int = 0
    previous_answer: str = ""
    feedback: Feedback | None = None

    @classmethod
    def from_assignment(cls, task: Assignment) -> TaskFile:
        return cls(
            task_id=task.task_id,
            title=task.title,
            detail=task.detail,
            role=task.role or None,
            result_schema=task.result_schema,
            folder=task.folder or None,
            attachments=task.attachments,
            has_earlier_work=bool(task.folder) and task.dirty,
            priority=task.priority,
            needs=task.needs,
            files=task.files,
            attempt=task.attempts + 1,
            last_error=task.last_error,
            progress=task.progress,
            dependencies=[EarlierTask.from_handover(dependency) for dependency in task.dependencies],
            replaces=EarlierTask.from_handover(task.replaces) if task.replaces else None,
            revision=task.revision,
            instructions=list(task.instructions),
            answers=[Answer(each.question, each.answer) for each in task.answers],
            fixes=task.fixes or None,
        )
