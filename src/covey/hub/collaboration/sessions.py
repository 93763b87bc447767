"""Session actions and views: messages, the task board and reminders."""

import re
from collections import Counter

import msgspec

from covey.hub import events
from covey.hub.collaboration import messaging, teams, traces
from covey.hub.core import event_log
from covey.hub.db import counters
from covey.hub.db.tables import Member, Message, Run, Task, members, messages, nodes, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity.authentication import Caller, get_node_caller
from covey.hub.modes import base, session, steps
from covey.hub.runs import (
    eligibility,
    engine,
    permissions,
    roster,
    scheduler,
    task_actions,
    transitions,
    views,
)
from covey.hub.runs.lifecycle import ACTIVE_STATES
from covey.hubclient import teamwork as api
from covey.hubclient.fields import Json
from covey.hubclient.prompts import format_value
from covey.hubclient.tasks import SessionOpening

_MAX_CONTEXT_BYTES = 50 * 1024
_ASSET_ID = re.compile(r"sha256:[0-9a-f]{64}")
_CARD_STATUS = {"new": "blocked", "needs_input": "blocked", "open": "pending", "claimed": "in_progress"}
_SESSION_STATUS = {"awaiting_acceptance": "completed", "settled": "completed", "expired": "failed"}
_RECENT_MESSAGE_COUNT = 5


def find_session(
    tx: Transaction, caller: Caller, session_id: str, *, lock: bool = False, any_mode: bool = False
) -> Run:
    """Return the session `session_id` or, with `any_mode`, any run with that id."""
    if not session_id:
        raise ApiError(400, "session_id_required", "session_id is required.", "Add session_id.")
    return permissions.find_run(tx, caller, session_id, None if any_mode else session.MODE, lock=lock)


def lock_session(tx: Transaction, caller: Caller, session_id: str) -> tuple[Run, Member]:
    """Lock a running session, and mark the caller, who must be a participant, as active."""
    run = find_session(tx, caller, session_id, lock=True)
    member = require_member(tx, run, caller.node.id)
    require_running(run)
    teams.mark_active(tx, member)
    return run, member


def require_member(tx: Transaction, run: Run, node_id: str) -> Member:
    member = members.get_row(tx, run.id, node_id)
    if not (member and member.active):
        raise ApiError(
            403,
            "not_participant",
            f"{node_id} is not a member of this session.",
            "The node must join the session first.",
        )
    return member


def require_orchestrator(member: Member) -> None:
    if member.role != teams.ORCHESTRATOR:
        message = "This operation requires the session's orchestrator."
        raise ApiError(403, "not_session_orchestrator", message, "Send the orchestrator a message.")


def require_running(run: Run) -> None:
    if run.status != "running":
        raise ApiError(409, "session_closed", "The session has ended.", "Create a new session.")


def get_session_state(run: Run) -> session.State:
    return msgspec.convert(run.state or {}, session.State)


def send_session_message(
    tx: Transaction,
    run: Run,
    node_id: str,
    message_type: str,
    content: Json,
    to_node_id: str | None,
    trace_type: str,
) -> str:
    messaging.check_size(content)
    if to_node_id:
        require_member(tx, run, to_node_id)
    message = messaging.post_message(tx, run, node_id, message_type, content, to_node_id, is_free_form=True)
    traces.record_trace(tx, run, node_id, trace_type, {"message_id": message.id, "to_node_id": to_node_id})
    compact_if_large(tx, run, message)
    return message.id


def compact_if_large(tx: Transaction, run: Run, new_message: Message) -> None:
    """Start summarising if `new_message` takes the shared context past its limit. Private messages are never
    summarised.
    """
    if new_message.to_node_id:
        return
    state = get_session_state(run)
    counters.increment_counter(
        tx, "context_bytes", run.id, len(_format_message(new_message).encode(errors="replace"))
    )
    if state.compacting or counters.read_counter(tx, "context_bytes", run.id) <= _MAX_CONTEXT_BYTES:
        return
    counters.increment_counter(
        tx, "context_bytes", run.id, -counters.read_counter(tx, "context_bytes", run.id)
    )
    since = messages.c.seq > state.digest.through, messages.c.to_node_id.is_(None)
    text = "\n".join(map(_format_message, messages.find_rows(tx, *since, run_id=run.id, order="seq")))
    engine.advance_run(
        tx, run, base.Command(None, session.Compact(new_message.seq, text, _ASSET_ID.findall(text)))
    )


def edit_board(tx: Transaction, run: Run, node_id: str, changes: api.BoardChanges) -> None:
    engine.advance_run(tx, run, base.Command(node_id, changes))
    event = events.BoardUpdated(node_id, **teams.build_run_ids(run))
    teams.notify_team(tx, run, event, exclude_node_id=node_id)


def reassign_task(tx: Transaction, caller: Caller, run: Run, task_id: str, node_id: str) -> None:
    task = find_board_task(tx, caller, run, task_id)
    require_member(tx, run, node_id)
    node = nodes.require_row(tx, node_id)
    if error := eligibility.get_eligibility_error(
        node, get_node_caller(tx, node).roles.get(run.org_id), task
    ):
        raise error
    for assignment in transitions.list_current_assignments(tx, task):
        if assignment.state in ACTIVE_STATES:
            transitions.end_assignment(tx, assignment, "cancel")
            event_log.emit_event(
                tx,
                assignment.node_id,
                events.AssignmentCancelled(**views.build_event_fields(task)),
                urgent=True,
            )
    transitions.transition_task(tx, task, "reopen", claimed_by=None)
    transitions.assign_task(tx, run, task, node, pushed=False)


def find_board_task(tx: Transaction, caller: Caller, run: Run, task_id: str) -> Task:
    _, task = permissions.find_task(tx, caller, task_id)
    if task.run_id != run.id:
        raise ApiError(
            404, "task_not_found", f"{task_id} does not belong to this session.", "Read the session's board."
        )
    if task.state == "new":
        raise ApiError(
            409, "task_blocked", f"{task_id} has incomplete dependencies.", "Complete its dependencies first."
        )
    return task


def leave_session(tx: Transaction, run: Run, member: Member) -> None:
    teams.leave_team(tx, run, member)
    for assignment in views.list_active_assignments(tx, member.node_id):
        if assignment.run_id == run.id:
            task_actions.abandon_assignment(
                tx, run, tasks.require_row(tx, assignment.task_id), assignment, "cancel"
            )


def build_session_view(tx: Transaction, run: Run) -> api.SessionView:
    team = roster.list_members(tx, run)
    orchestrator_id = next((member.node_id for member in team if member.role == teams.ORCHESTRATOR), None)
    status = _SESSION_STATUS.get(run.status, run.status)
    if status == "running":
        status = (
            "converging" if get_session_state(run).converging else "active" if len(team) > 1 else "forming"
        )
    return api.SessionView(
        run.id,
        tasks.require_row(tx, run.id).title,
        status,
        [member.node_id for member in team],
        orchestrator_id,
    )


def list_board_cards(tx: Transaction, run: Run) -> list[api.Card]:
    tasks_by_key = {task.key: task for task in tasks.find_rows(tx, run_id=run.id)}
    return [
        api.Card(
            task.id,
            task.title,
            part.body,
            _CARD_STATUS.get(task.state, task.state),
            part.weight,
            [base.make_task_id(run.id, key) for key in task.depends_on],
            task.claimed_by,
            task.result_asset_id,
        )
        for part in get_session_state(run).plan
        if (task := tasks_by_key.get(steps.make_part_key(part.number)))
    ]


def build_board(tx: Transaction, run: Run) -> api.Board:
    return api.Board(run.id, build_session_view(tx, run).status, list_board_cards(tx, run))


def build_reminder(tx: Transaction, caller: Caller, run: Run) -> api.Reminder:
    session_view, cards, node_id = build_session_view(tx, run), list_board_cards(tx, run), caller.node.id
    own_cards, counts = (
        [card for card in cards if card.assignee == node_id],
        Counter(card.status for card in cards),
    )
    actions = [f"Submit a result for {card.task_id}." for card in own_cards if card.status == "in_progress"]
    actions += [f"Take {card.task_id}." for card in cards if card.status == "pending"]
    if not cards:
        actions.append("Add tasks to the board.")
    latest = messaging.list_messages(
        tx, caller, run, counters.read_counter(tx, "said", run.id) - _RECENT_MESSAGE_COUNT
    )
    return api.Reminder(
        session_view.title,
        session_view.status,
        require_member(tx, run, node_id).role,
        own_cards,
        {status: counts[status] for status in ("completed", "in_progress", "pending", "blocked")},
        [f"{message.from_node_id} sent {message.type} ({message.message_id})." for message in latest],
        actions,
    )


def list_openings(tx: Transaction, caller: Caller, limit: int, query: str = "") -> list[SessionOpening]:
    """Return the open session tasks that best match `query` or the caller's skills."""
    ranked_tasks = scheduler.rank_open_tasks(tx, caller, limit, tasks.c.role == "contributor", query=query)
    rows = []
    for score, task in ranked_tasks:
        root = tasks.require_row(tx, task.run_id)
        fields = root.id, root.title, root.complexity, task.id, task.title, ",".join(task.signals)
        rows.append(SessionOpening(*fields, round(score, 4), f"/a2a/task/{task.id}"))
    return rows


def _format_message(message: Message) -> str:
    return f"{message.node_id} ({message.type}): {format_value(message.content)}"
