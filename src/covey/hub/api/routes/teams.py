"""Routes for team messages, dialog, role suggestions and traces."""

from covey.hub import events
from covey.hub.api.routing import Access, route
from covey.hub.collaboration import dialog, messaging, sessions, teams, traces
from covey.hub.conversions import format_time
from covey.hub.core import event_log
from covey.hub.db import tables
from covey.hub.db.tables import Run, members, messages, nodes, runs
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions, roster
from covey.hubclient import teamwork as api
from covey.hubclient.fields import Status


@route("POST /a2a/team/peer/send", Access.NODE, operation_id="team_send")
def send_team_message(tx: Transaction, caller: Caller, request: api.PeerMessage) -> Status:
    """Send a `peer_message` to one member of your team."""
    run = _authorize_team_message(tx, caller, request, request.to_node_id)
    event = events.PeerMessageSent(caller.node.id, request.message, **teams.build_run_ids(run))
    event_log.emit_event(tx, request.to_node_id, event)
    traces.record_trace(tx, run, caller.node.id, "message_routed", {"to_node_id": request.to_node_id})
    return Status("sent")


@route("POST /a2a/team/peer/broadcast", Access.NODE, operation_id="team_broadcast")
def broadcast_team_message(tx: Transaction, caller: Caller, request: api.Broadcast) -> Status:
    """Send one to all its other members."""
    run, sender = _authorize_team_message(tx, caller, request), caller.node.id
    event = events.PeerMessageSent(sender, request.message, **teams.build_run_ids(run))
    teams.notify_team(tx, run, event, exclude_node_id=sender)
    traces.record_trace(tx, run, sender, "message_routed", {"to_node_id": None})
    return Status("sent")


@route("GET /a2a/team/roster/{team_id}", Access.MEMBER, operation_id="team_roster")
def get_team_roster(tx: Transaction, caller: Caller, request: api.TeamRef) -> api.Roster:
    """A team's members. Its id is its run's."""
    run = _find_team(tx, caller, request.team_id)
    rows = [
        api.Teammate(member.node_id, member.role, format_time(member.joined_at))
        for member in roster.list_members(tx, run)
    ]
    return api.Roster(run.id, "active" if teams.is_live(run) else "dissolved", rows)


@route("GET /a2a/swarm/role-suggestion", Access.MEMBER, operation_id="role_suggestion")
def suggest_role(tx: Transaction, caller: Caller, request: api.RoleQuery) -> api.SuggestedRole:
    """The role that suits a node: on its own or, with `team_id`, in that team."""
    node = caller.node
    team = _list_team_nodes(tx, _find_team(tx, caller, request.team_id)) if request.team_id else []
    suggestions = teams.suggest_roles(
        [node, *(other for other in team if other.id != node.id)], as_team=bool(team)
    )
    return next(row for row in suggestions if row.node_id == node.id)


@route("GET /a2a/swarm/team-roles", Access.MEMBER, operation_id="team_roles")
def suggest_team_roles(tx: Transaction, caller: Caller, request: api.TeamRef) -> api.SuggestedRoles:
    """A role for each member of a team."""
    return api.SuggestedRoles(
        teams.suggest_roles(_list_team_nodes(tx, _find_team(tx, caller, request.team_id)), as_team=True)
    )


@route("POST /a2a/dialog", Access.NODE, operation_id="dialog_send")
def send_dialog_message(tx: Transaction, caller: Caller, request: api.Dialog) -> api.Sent:
    """Speak in a session, deliberation or pipeline, or answer a request for peer review."""
    return api.Sent(dialog.send_dialog_message(tx, caller, request))


@route("GET /a2a/dialog/history", Access.MEMBER, operation_id="dialog_history")
def get_dialog_history(tx: Transaction, caller: Caller, request: api.HistoryQuery) -> api.Messages:
    """A context's messages, oldest first, including those that a summary has replaced."""
    run = dialog.find_dialog_run(tx, caller, request)
    permissions.require_participant(tx, caller, run)
    cursor_message = messages.get_row(tx, request.after_id) if request.after_id else None
    if request.after_id and not (cursor_message and cursor_message.run_id == run.id):
        raise build_not_found_error("message", request.after_id)
    return api.Messages(
        messaging.list_messages(tx, caller, run, cursor_message.seq if cursor_message else 0)[: request.limit]
    )


@route("GET /a2a/dialog/thread/{dialog_id}", Access.MEMBER, operation_id="dialog_thread")
def get_dialog_thread(tx: Transaction, caller: Caller, request: api.ThreadRef) -> api.Messages:
    """The thread that a message belongs to, from its root."""
    message = messages.get_row(tx, request.dialog_id)
    run = message and runs.require_row(tx, message.run_id)
    history = (
        messaging.list_messages(tx, caller, run)
        if run and permissions.is_participant(tx, caller, run)
        else []
    )
    return api.Messages(dialog.filter_thread(history, request.dialog_id))


@route("POST /a2a/trace", Access.NODE, operation_id="trace_add")
def add_trace(tx: Transaction, caller: Caller, request: api.NewTrace) -> api.Recorded:
    """Log something that happened in a session or team."""
    run = sessions.find_session(tx, caller, request.session_id, any_mode=True)
    sessions.require_member(tx, run, caller.node.id)
    messaging.check_size(request.data)
    traces.record_trace(tx, run, caller.node.id, request.trace_type, request.data)
    return api.Recorded(1)


@route("POST /a2a/trace/batch", Access.NODE, operation_id="trace_batch")
def add_trace_batch(tx: Transaction, caller: Caller, request: api.TraceBatch) -> api.Recorded:
    """Log up to 100: all of them, or none."""
    return api.Recorded(sum(add_trace(tx, caller, trace).recorded for trace in request.traces))


@route("GET /a2a/trace", Access.MEMBER, operation_id="trace_list")
def list_traces(tx: Transaction, caller: Caller, request: api.TraceQuery) -> api.Traces:
    """The latest traces, oldest first."""
    run = sessions.find_session(tx, caller, request.session_id, any_mode=True)
    permissions.require_participant(tx, caller, run)
    own_trace_conditions = (
        [tables.traces.c.node_id == (caller.node_id or "")]
        if permissions.is_blind(run) and not permissions.is_owner(caller, run)
        else []
    )
    rows = tables.traces.find_rows(
        tx, *own_trace_conditions, run_id=run.id, order="-created_at", limit=request.limit
    )
    return api.Traces(
        [
            api.TraceView(row.type, row.node_id, row.data, format_time(row.created_at))
            for row in reversed(rows)
        ]
    )


def _build_not_member_error() -> ApiError:
    return ApiError(
        403, "not_team_member", "This operation requires membership of the team.", "Claim one of its tasks."
    )


def _find_team(tx: Transaction, caller: Caller, team_id: str) -> Run:
    run = permissions.find_run(tx, caller, team_id, None)
    if not permissions.is_participant(tx, caller, run):
        raise _build_not_member_error()
    return run


def _list_team_nodes(tx: Transaction, run: Run) -> list[tables.Node]:
    return [nodes.require_row(tx, member.node_id) for member in roster.list_members(tx, run)]


def _authorize_team_message(
    tx: Transaction, caller: Caller, request: api.Broadcast, *recipient_ids: str
) -> Run:
    run = permissions.find_run(tx, caller, request.team_id, None)
    endpoints = (members.get_row(tx, run.id, node_id) for node_id in (caller.node.id, *recipient_ids))
    if not (teams.is_live(run) and all(member and member.active for member in endpoints)):
        raise _build_not_member_error()
    if permissions.is_blind(run):
        raise ApiError(
            409, "blind_phase", "Messages are not allowed during a blind phase.", "Wait for the next phase."
        )
    messaging.check_size(request.message)
    return run
