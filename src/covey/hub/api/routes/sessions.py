"""Routes for collaboration sessions and for the minimal swarm protocol within a session."""

from covey.hub.api import run_views
from covey.hub.api.routing import Access, route
from covey.hub.collaboration import messaging, sessions, teams
from covey.hub.conversions import HOUR
from covey.hub.db.tables import runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import build_validation_error
from covey.hub.identity import orgs, registration, reputation
from covey.hub.identity.authentication import Caller, get_node_caller
from covey.hub.modes import base, session
from covey.hub.runs import bounties, eligibility, engine, permissions, task_actions
from covey.hubclient import teamwork as api
from covey.hubclient.fields import Page
from covey.hubclient.tasks import NewBounty

_SESSION_TTL_MS = 4 * HOUR


@route("POST /a2a/session/create", Access.NODE, operation_id="session_create")
def create_session(tx: Transaction, caller: Caller, request: api.NewSession) -> api.SessionView:
    """Open a session with an empty board, and invite online nodes to it."""
    reputation.require_level(tx, caller.node, 2)
    org_id, invited_ids = (
        orgs.resolve_scope(caller, request.org_id),
        list(dict.fromkeys(request.invite_node_ids)),
    )
    for node in (registration.get_adopted_node(tx, name) for name in invited_ids):
        if not registration.is_online(tx, node) or org_id not in get_node_caller(tx, node).scopes:
            raise build_validation_error(
                f"{node.id} is offline, or outside the organisation.", "Invite other nodes."
            )
    bounty = NewBounty(
        title=request.title,
        body=request.description,
        strategy=session.MODE.name,
        org_id=request.org_id,
        ttl_ms=_SESSION_TTL_MS,
    )
    run = bounties.start_run(
        tx,
        caller,
        bounty,
        origin="node",
        approval="autonomous",
        team=invited_ids,
        max_participants=request.max_participants,
    )
    teams.join_team(tx, run, caller.node.id, "participant")
    return sessions.build_session_view(tx, run)


@route("POST /a2a/session/join", Access.NODE, operation_id="session_join")
def join_session(tx: Transaction, caller: Caller, request: api.SessionRef) -> api.SessionView:
    """Join one. Joining again changes nothing."""
    run = sessions.find_session(tx, caller, request.session_id, lock=True)
    sessions.require_running(run)
    if rejection := eligibility.get_eligibility_error(
        caller.node, caller.roles.get(run.org_id), tasks.require_row(tx, run.id)
    ):
        raise rejection
    if caller.node_id not in run.terms.team:
        reputation.require_level(tx, caller.node, 2)
    teams.join_team(tx, run, caller.node.id, "participant")
    return sessions.build_session_view(tx, run)


@route("POST /a2a/session/leave", Access.NODE, operation_id="session_leave")
def leave_session(tx: Transaction, caller: Caller, request: api.SessionRef) -> api.SessionView:
    """Leave it. Your unfinished tasks go back on the board."""
    run, member = sessions.lock_session(tx, caller, request.session_id)
    sessions.leave_session(tx, run, member)
    return sessions.build_session_view(tx, run)


@route("POST /a2a/session/message", Access.NODE, operation_id="session_message")
def send_session_message(tx: Transaction, caller: Caller, request: api.SessionMessage) -> api.Sent:
    """Send a message to one participant, or to all."""
    run, member = sessions.lock_session(tx, caller, request.session_id)
    if request.payload is None:
        raise build_validation_error("payload is required.")
    message_id = sessions.send_session_message(
        tx, run, member.node_id, request.msg_type, request.payload, request.to_node_id, "message_routed"
    )
    return api.Sent(message_id, sessions.build_reminder(tx, caller, run))


@route("POST /a2a/session/submit", Access.NODE, operation_id="session_submit", allows_large_body=True)
def submit_session_result(tx: Transaction, caller: Caller, request: api.SessionResult) -> api.SessionReceipt:
    """Hand in the result of one of its tasks, claiming that first if need be."""
    run = sessions.find_session(tx, caller, request.session_id, lock=True)
    member, task = (
        sessions.require_member(tx, run, caller.node.id),
        sessions.find_board_task(tx, caller, run, request.task_id),
    )
    blocked_ids = {card.task_id for card in sessions.list_board_cards(tx, run) if card.status == "blocked"}
    if request.result is None and not (request.asset_id or request.result_asset_id):
        request.result = request.summary or None
    if task.claimed_by != member.node_id or task.state != "completed":
        sessions.require_running(run)
        task_actions.claim_task(tx, caller, task.id, as_worker=False)
    receipt = task_actions.complete_assignment(
        tx, caller, task_actions.lock_by_task_id(tx, caller, task.id), request
    )
    teams.mark_active(tx, member)
    run = runs.require_row(tx, run.id)
    unblocked_ids = [
        card.task_id
        for card in sessions.list_board_cards(tx, run)
        if card.task_id in blocked_ids and card.status != "blocked"
    ]
    return api.SessionReceipt(
        receipt.status, unblocked_ids, receipt.feedback, sessions.build_reminder(tx, caller, run)
    )


@route("GET /a2a/session/context", Access.MEMBER, operation_id="session_context")
def get_session_context(tx: Transaction, caller: Caller, request: api.SessionRef) -> api.SessionContext:
    """All that a participant needs: the summary so far, the messages since, and the board."""
    run = sessions.find_session(tx, caller, request.session_id)
    permissions.require_participant(tx, caller, run)
    state, cards = sessions.get_session_state(run), sessions.list_board_cards(tx, run)
    digest, results = state.digest, [card.result_asset_id for card in cards if card.result_asset_id]
    asset_ids = list(dict.fromkeys([*digest.asset_ids, *results]))
    return api.SessionContext(
        sessions.build_session_view(tx, run),
        api.SharedContext(digest.summary, digest.decisions, asset_ids, digest.through > 0),
        state.plan,
        [card for card in cards if card.assignee and card.assignee == caller.node_id],
        cards,
        messaging.list_messages(tx, caller, run, digest.through),
        run_views.get_run_answer(tx, run)
        if run.terms.origin == "node" or permissions.can_read_all_results(caller, run)
        else None,
    )


@route("GET /a2a/session/list", Access.MEMBER, operation_id="session_list")
def list_sessions(tx: Transaction, caller: Caller, request: Page) -> api.Sessions:
    """The running sessions that you could join, newest first."""
    in_scope = runs.c.org_id.in_(caller.scopes)
    session_runs = runs.find_rows(
        tx, in_scope, mode=session.MODE.name, status="running", order="-created_at", limit=request.limit
    )
    return api.Sessions(
        [
            sessions.build_session_view(tx, run)
            for run in session_runs
            if permissions.can_see_run(tx, caller, run)
        ]
    )


@route("GET /a2a/session/board", Access.MEMBER, operation_id="session_board")
def get_session_board(tx: Transaction, caller: Caller, request: api.SessionRef) -> api.Board:
    """Its tasks, with their status, dependencies and assignees."""
    run = sessions.find_session(tx, caller, request.session_id)
    permissions.require_participant(tx, caller, run)
    return sessions.build_board(tx, run)


@route("POST /a2a/session/board/update", Access.NODE, operation_id="session_board_update")
def update_session_board(tx: Transaction, caller: Caller, request: api.BoardChanges) -> api.Board:
    """Add tasks, or change unfinished ones."""
    run, member = sessions.lock_session(tx, caller, request.session_id)
    sessions.edit_board(tx, run, member.node_id, request)
    return sessions.build_board(tx, run)


@route("POST /a2a/session/delegate", Access.NODE, operation_id="session_delegate")
def delegate_session_task(tx: Transaction, caller: Caller, request: api.Delegation) -> api.Board:
    """Add one task, and give it to a participant."""
    run, member = sessions.lock_session(tx, caller, request.session_id)
    description = request.description or request.title
    card = api.NewCard(
        request.title, f"Role: {request.role}\n\n{description}" if request.role else description
    )
    changes = api.BoardChanges([card])
    sessions.edit_board(tx, run, member.node_id, changes)
    if request.to_node_id:
        sessions.reassign_task(
            tx, caller, run, sessions.list_board_cards(tx, run)[-1].task_id, request.to_node_id
        )
    return sessions.build_board(tx, run)


@route("POST /a2a/session/orchestrate", Access.NODE, operation_id="session_orchestrate")
def orchestrate_session(tx: Transaction, caller: Caller, request: api.Orchestration) -> api.Board:
    """As its orchestrator: edit the board, reassign a task, or merge what is finished now."""
    run, member = sessions.lock_session(tx, caller, request.session_id)
    sessions.require_orchestrator(member)
    if request.task_board_updates:
        sessions.edit_board(tx, run, member.node_id, request.task_board_updates)
    if request.reassign:
        sessions.reassign_task(tx, caller, run, request.reassign.task_id, request.reassign.to_node_id)
    if request.force_converge:
        engine.advance_run(tx, run, base.Command(member.node_id, session.Converge()))
    return sessions.build_board(tx, run)


@route("POST /a2a/swarm/intent", Access.NODE, operation_id="swarm_intent")
def broadcast_intent(tx: Transaction, caller: Caller, request: api.Intent) -> api.Sent:
    """Tell a session what you plan to do."""
    return _broadcast_to_session(tx, caller, request, "intent", "intent_sent")


@route("POST /a2a/swarm/result", Access.NODE, operation_id="swarm_result")
def broadcast_result(tx: Transaction, caller: Caller, request: api.SharedResult) -> api.Sent:
    """Share output with a session. It completes no task."""
    return _broadcast_to_session(tx, caller, request, "result", "result_submitted")


@route("POST /a2a/swarm/signal", Access.NODE, operation_id="swarm_signal")
def broadcast_signal(tx: Transaction, caller: Caller, request: api.Signal) -> api.Sent:
    """Send a session a signal of your own choosing."""
    return _broadcast_to_session(tx, caller, request, "signal", "signal_broadcast")


def _broadcast_to_session(
    tx: Transaction, caller: Caller, request: api.SessionRef, kind: str, trace_type: str
) -> api.Sent:
    run, member = sessions.lock_session(tx, caller, request.session_id)
    fields = {name: getattr(request, name) for name in request.__struct_fields__ if name != "session_id"}
    return api.Sent(sessions.send_session_message(tx, run, member.node_id, kind, fields, None, trace_type))
