"""Updates a run's team, messages and traces as the run changes."""

from typing import override

from covey.hub import events
from covey.hub.collaboration import messaging, teams, traces
from covey.hub.db.tables import Assignment, Run, Task
from covey.hub.db.transaction import Transaction
from covey.hub.modes.base import BLIND_PHASE, PostMessage
from covey.hub.modes.registry import get_mode
from covey.hub.runs.extensions import RunListener


class CollaborationListener(RunListener):
    """Forms, notifies and dissolves the team of each run."""

    @override
    def on_run_started(self, tx: Transaction, run: Run, root: Task) -> None:
        if get_mode(run).membership == "open":
            teams.invite_nodes(tx, run, root, run.terms.team)

    @override
    def on_phase_changed(self, tx: Transaction, run: Run, previous_phase: str) -> None:
        teams.notify_team(tx, run, events.TeamProgressed(run.phase, **teams.build_run_ids(run)))
        if previous_phase == BLIND_PHASE:
            messaging.reveal_blind_messages(tx, run)

    @override
    def on_task_assigned(self, tx: Transaction, run: Run, task: Task, assignment: Assignment) -> None:
        teams.add_assignee(tx, run, task, assignment)

    @override
    def on_result_submitted(self, tx: Transaction, run: Run, assignment: Assignment) -> None:
        if get_mode(run).membership == "open":
            data = {"task_id": assignment.task_id}
            traces.record_trace(tx, run, assignment.node_id, "result_submitted", data)

    @override
    def on_message_posted(self, tx: Transaction, run: Run, message: PostMessage) -> None:
        messaging.post_message(
            tx,
            run,
            message.work.node_id,
            message.type,
            message.content,
            reference_id=message.reference_id,
            round_number=message.round,
            message_id=message.work.submission_id,
        )

    @override
    def on_run_ended(self, tx: Transaction, run: Run) -> None:
        teams.dissolve_team(tx, run)
