"""The listeners and interfaces through which runs reach collaboration, memory and the LLM.

`server.services` supplies the implementations.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from covey.hub.db.tables import Assignment, Run, Task
from covey.hub.db.transaction import Transaction
from covey.hub.modes.base import PostMessage
from covey.hubclient.files import ArtifactView, Attachment
from covey.hubclient.memory import Learnt
from covey.hubclient.tasks import NewBounty, SubmissionView


class RunListener:
    """Observes runs. Each method is called inside the transaction that makes the change."""

    def on_run_started(self, tx: Transaction, run: Run, root: Task) -> None:
        """The mode of `run` has handled `Started`."""

    def on_phase_changed(self, tx: Transaction, run: Run, previous_phase: str) -> None:
        """`run.phase` has changed from `previous_phase`."""

    def on_task_offered(self, tx: Transaction, task: Task) -> None:
        """`task` has been opened and routed, so it may already be claimed."""

    def on_task_assigned(self, tx: Transaction, run: Run, task: Task, assignment: Assignment) -> None:
        """A node has claimed `task`, or it has been pushed to one."""

    def on_result_submitted(self, tx: Transaction, run: Run, assignment: Assignment) -> None:
        """A valid result has been stored for `assignment`, which is about to complete."""

    def on_message_posted(self, tx: Transaction, run: Run, message: PostMessage) -> None:
        """The mode of `run` has posted a result as a message."""

    def on_knowledge_extracted(self, tx: Transaction, run: Run, root: Task, learnt: Learnt) -> None:
        """`run` is closing without an answer, and has produced `learnt`."""

    def on_answer_rejected(self, tx: Transaction, run: Run) -> None:
        """The owner has sent the answer back, and `run` is about to resume."""

    def on_run_ended(self, tx: Transaction, run: Run) -> None:
        """`run` has reached a final status, and its escrow has been paid out or refunded."""


class Workspace(Protocol):
    """The files of a run."""

    def add_artifacts(
        self, tx: Transaction, run: Run, task_id: str, node_id: str | None, attachments: Sequence[Attachment]
    ) -> list[ArtifactView]: ...

    def submit_artifacts(
        self, tx: Transaction, run: Run, task: Task, assignment: Assignment, attachments: Sequence[Attachment]
    ) -> None: ...

    def adopt_candidate_files(self, tx: Transaction, run: Run, task: Task) -> None: ...

    def add_file_changes(self, tx: Transaction, run: Run, inputs: Sequence[SubmissionView]) -> None: ...

    def list_artifacts(self, tx: Transaction, run: Run, reader_id: str | None) -> list[ArtifactView]: ...


class RunExtensions(Struct, frozen=True):
    """Everything that runs need from the packages above them."""

    listeners: Sequence[RunListener]
    workspace: Workspace
    build_recall_text: Callable[[Transaction, Run, Task], str]
    """Returns the text to append to the task descriptions of a run, given its root task."""
    list_similar_runs: Callable[[Transaction, Task], list[tuple[str, float]]]
    """Returns the (strategy, quality) of the runs that resemble a root task."""
    schedule_estimate: Callable[[Transaction, Run, NewBounty], bool]
    """Returns True if it will start the run later, once its complexity is estimated."""


def get_extensions(tx: Transaction) -> RunExtensions:
    return tx.get_service(RunExtensions)


def get_listeners(tx: Transaction) -> Sequence[RunListener]:
    return tx.get_service(RunExtensions).listeners
