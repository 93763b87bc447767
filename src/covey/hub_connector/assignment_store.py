"""Persistent storage of one seat's hub assignments, so that a result survives a hub or node restart."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from covey.config.kept_directories import record_kept_directory
from covey.config.state_directory import StateDirectory
from covey.config.unreported import save_unreported_result
from covey.hub_connector.files import compute_attachment_fingerprint, write_file_safely
from covey.hub_connector.task_directory import remove_task_directory
from covey.hub_connector.task_files import FileVersion, TaskInputs
from covey.hubclient.fields import Json
from covey.hubclient.files import Attachment
from covey.hubclient.tasks import AssignmentView, TaskView, is_task_id
from covey.node.storage.database import Store
from covey.protocol.canonical_json import encode_compact, parse_json_as, to_text
from covey.protocol.delivery import GitState
from covey.protocol.supervision import TaskInstruction
from covey.system.files import remove_tree

_MAX_FINISHED_RECORDS = 20

AssignmentState = Literal[
    "ready",
    "held",
    "triggering",
    "completing",
    "failing",
    "releasing",
    "asking",
    "done",
    "given_up",
    "failed",
    "lost",
]
"""A `ready` task is claimed, or was sent back, and goes to its seat's next `next_task`.

The hub offers one that was `given_up` again. One that `failed` had no failovers left.
"""
IN_PROGRESS_STATES: tuple[AssignmentState, ...] = ("ready", "held")
UNSENT_STATES: tuple[AssignmentState, ...] = ("triggering", "completing", "failing", "releasing", "asking")

log = logging.getLogger(__name__)


class PausedWork(msgspec.Struct):
    """What is needed to continue in the directory of a task that was released, or asked a question."""

    inputs: TaskInputs
    earlier_result_id: str
    """The task's latest submission at the time. A later one supersedes this work."""


class LocalAssignment(msgspec.Struct, kw_only=True):
    """A hub assignment with its local state, files and undelivered result."""

    assignment: AssignmentView
    state: AssignmentState = "ready"
    was_attached: bool = False
    """Whether a process was attached to the seat at claim time. If so, the task fails when it exits."""
    directory: str = msgspec.field(default="", name="folder")
    input_fingerprints: dict[str, str] = msgspec.field(default_factory=dict, name="given")
    """The fingerprint of each input file that was written to `directory`."""
    bundle_directory: str = ""
    """A step of a repository run has this instead of `directory`. Its commits are also in the clone."""
    git: GitState | None = None
    input_versions: dict[str, FileVersion] = {}
    conflicts: dict[str, str] = {}
    """What the agent must do about each file that could not be merged with another task's changes."""
    has_exceeded_limit: bool = False
    """Whether the last result was rejected because its files were too many or too large."""
    is_final_failure: bool = False
    paused_work: PausedWork | None = None
    is_resumed: bool = False
    """Whether `directory` has the unfinished work of an earlier assignment."""
    result: Json = None
    produced: list[Attachment] = []
    reason: str = ""
    """Why the result was rejected, or the assignment failed or was revoked."""
    question: str = ""
    """What the agent asks the goal's owner."""
    times_sent_back: int = 0
    kept_directory: str = ""
    """The former `directory` of a finished task, if it has files that exist nowhere else."""
    user_instructions: list[TaskInstruction] = []
    """What users sent to the seat with `covey say`. The hub does not receive them."""

    @property
    def task_id(self) -> str:
        return self.assignment.task_id

    @property
    def inputs(self) -> TaskInputs:
        return TaskInputs(self.input_fingerprints, self.input_versions)

    def format_kept_notice(self) -> str:
        """Return a sentence with `kept_directory` and a leading space, or "" if no directory was kept."""
        return self.kept_directory and f" Files that were not delivered are kept in {self.kept_directory}"


class AssignmentStore:
    """One seat's assignments, cached in memory and written through to the `hub_work` table."""

    def __init__(self, database: Store, state_directory: StateDirectory, seat: str) -> None:
        self._database, self._state_directory, self._seat = database, state_directory, seat
        self.on_change: list[Callable[[], None]] = []
        rows = database.read("SELECT body FROM hub_work WHERE seat = ? ORDER BY rowid", seat)
        self.by_task_id = {
            record.task_id: record for record in (parse_json_as(body, LocalAssignment) for (body,) in rows)
        }

    def list_by_state(self, *states: AssignmentState) -> list[LocalAssignment]:
        return [record for record in self.by_task_id.values() if record.state in states]

    def resume_paused_work(self, assignment: AssignmentView, parent_directory: str) -> LocalAssignment | None:
        """Return a record for `assignment` in the directory where a seat paused its task, if it is usable."""
        query = "SELECT body FROM hub_work WHERE task_id = ? ORDER BY rowid DESC LIMIT 1"
        for (body,) in self._database.read(query, assignment.task_id):
            latest = parse_json_as(body, LocalAssignment)
            paused_work, directory = latest.paused_work, Path(latest.kept_directory)
            if (
                paused_work
                and paused_work.earlier_result_id == _get_earlier_result_id(assignment.task)
                and directory.parent.parent == Path(parent_directory).resolve()
                and directory.is_dir()
            ):
                return LocalAssignment(
                    assignment=assignment,
                    directory=latest.kept_directory,
                    input_fingerprints=paused_work.inputs.fingerprints,
                    input_versions=paused_work.inputs.versions,
                    is_resumed=True,
                )
        return None

    def save_assignment(self, record: LocalAssignment, **changes: object) -> LocalAssignment:
        record = msgspec.structs.replace(record, **changes)
        row = self._seat, record.task_id, encode_compact(record)
        self._database.write("INSERT OR REPLACE INTO hub_work VALUES (?, ?, ?)", *row)
        self.by_task_id.pop(record.task_id, None)
        self.by_task_id[record.task_id] = record
        for notify in self.on_change:
            notify()
        return record

    def finish_assignment(
        self, record: LocalAssignment, state: AssignmentState, reason: str = "", *, is_paused: bool = False
    ) -> LocalAssignment:
        """Move `record` to a final `state`, saving any undelivered result.

        Its directory is kept if it has files that exist nowhere else. With `is_paused`, the task's next
        assignment on this node continues in it.
        """
        if state != "done" and record.result is not None:
            reason += f" {self.save_undelivered_result(record.task_id, record.result, record.produced)}"
        kept_directory = self.clean_up_directory(record)
        task = record.assignment.task
        paused_work = (
            PausedWork(record.inputs, _get_earlier_result_id(task)) if is_paused and kept_directory else None
        )
        task.inputs, task.files, task.earlier_result = [], [], msgspec.UNSET
        record = self.save_assignment(
            record,
            state=state,
            reason=reason,
            result=None,
            produced=[],
            directory="",
            bundle_directory="",
            input_fingerprints={},
            input_versions={},
            kept_directory=kept_directory,
            paused_work=paused_work,
        )
        for old in self.list_by_state("done", "given_up", "failed", "lost")[:-_MAX_FINISHED_RECORDS]:
            self._database.write(
                "DELETE FROM hub_work WHERE seat = ? AND task_id = ?", self._seat, old.task_id
            )
            del self.by_task_id[old.task_id]
        return record

    def clean_up_directory(self, record: LocalAssignment) -> str:
        """Remove the directory of `record` if it has only inputs and `produced` files, or return its path."""
        if record.bundle_directory:
            remove_tree(record.bundle_directory)
        local_names = {version.filename: name for name, version in record.input_versions.items()}
        stored_files = {
            *record.input_fingerprints.items(),
            *(
                (local_names.get(file.filename, file.filename), compute_attachment_fingerprint(file))
                for file in record.produced
            ),
        }
        if not record.directory or remove_task_directory(Path(record.directory), stored_files):
            return ""
        log.warning(
            "Files of %s that were not delivered are kept in %s",
            record.task_id,
            record.directory,
            extra={"action": "keep_files"},
        )
        # On a full disk, the reply to the agent still has the path.
        with contextlib.suppress(OSError):
            record_kept_directory(self._state_directory, record.directory, record.task_id)
        return record.directory

    def save_undelivered_result(
        self, task_id: str, result: Json, attachments: Sequence[Attachment] = ()
    ) -> str:
        """Write `result` and `attachments` to disk for the user. Return a message with their paths."""
        label = task_id if is_task_id(task_id) else "hub"
        path = save_unreported_result(self._state_directory, label, to_text(result))
        files_directory = path.with_suffix(".files")
        for attachment in (attachment for attachment in attachments if not attachment.is_deleted):
            write_file_safely(
                files_directory,
                attachment.filename,
                attachment.content_base64 or b"",
                artifact_type=attachment.artifact_type,
            )
        return f"The result is kept in {path}" + f", its files in {files_directory}" * bool(attachments)


def _get_earlier_result_id(task: TaskView) -> str:
    return task.earlier_result.submission_id if task.earlier_result else ""
