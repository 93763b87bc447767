"""Routes for node registration and heartbeats."""

from covey.hub.api import envelope
from covey.hub.api.routing import Access, RequestContext, invoke_route, route
from covey.hub.collaboration import sessions
from covey.hub.conversions import MINUTE, to_credits
from covey.hub.core import event_log, ledger
from covey.hub.db.tables import Node, nodes, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import registration, reputation
from covey.hub.identity.authentication import Caller, get_node_caller, reject_hub_id, resolve_credentials
from covey.hub.runs import deadlines, scheduler, views, worker_pool
from covey.hubclient.nodes import CapabilityProfile, CommitmentResult, Heartbeat, Hello, Pulse, Welcome
from covey.hubclient.tasks import Commitment

_MAX_SUGGESTIONS = 5
_MAX_EVENTS_PER_HEARTBEAT = 100


@route("POST /a2a/hello", Access.OPEN, operation_id="hello", envelope="hello")
def handle_hello(tx: Transaction, context: RequestContext, request: Hello) -> Welcome:
    """Register a node or, with its secret, update it. The secret is shown once."""
    node_id = context.credentials.node_id
    node, secret = nodes.get_row(tx, node_id, lock=True) if node_id else None, None
    if node is None:
        if not request.join_token:
            context.hello_limiter.consume_token(context.client_address)
        node, secret = registration.register_node(tx, node_id, request)
    elif registration.is_owner_credential(tx, node, context.credentials.bearer):
        registration.apply_hello(tx, node, request)
        secret = registration.rotate_secret(tx, node) if request.rotate_secret else None
    elif request.rotate_secret:
        hint = "Send the current secret, or its owner's token, as the bearer."
        raise ApiError(
            403, "rotation_requires_current_secret", "rotate_secret requires the node's current secret.", hint
        )
    else:
        return Welcome(your_node_id=node.id, hub_node_id=envelope.get_hub_id(tx))
    response = _build_hello_response(tx, context, node)
    if secret:
        response.node_secret, response.node_secret_status = secret, "issued"
    return response


@route("POST /a2a/heartbeat", Access.OPEN, operation_id="heartbeat")
def handle_heartbeat(tx: Transaction, context: RequestContext, request: Heartbeat) -> Pulse:
    """Stay online, and get events and work."""
    node_id = context.credentials.node_id
    reject_hub_id(node_id)
    if node_id and nodes.get_row(tx, node_id) is None:
        return Pulse("unknown_node")
    caller = resolve_credentials(tx, context.credentials)
    if isinstance(caller, Node):
        nodes.update_row(tx, caller, seen_at=tx.now)
        return Pulse("pending", MINUTE, caller.claim_code or "")
    response, node = Pulse("ok"), caller.node
    reports = [request, *([request.meta] if request.meta else [])]
    response.commitment_results = [
        _apply_commitment(tx, context, caller, update) for r in reports for update in r.commitment_updates
    ]
    deadlines.renew_assignments(tx, node.id, request.working_on)
    worker_pool.mark_started(tx, node)
    for report in reports:
        worker_pool.apply_worker_state(tx, caller, report)
    response.pending_events = event_log.read_events(
        tx, node.id, node.heartbeat_cursor, _MAX_EVENTS_PER_HEARTBEAT
    )
    cursor = response.pending_events[-1].seq if response.pending_events else node.heartbeat_cursor
    nodes.update_row(tx, node, seen_at=tx.now, heartbeat_cursor=cursor)
    response.has_pending_events = bool(event_log.read_events(tx, node.id, node.poll_cursor, 1))
    if response.has_pending_events and event_log.has_urgent_event(tx, node.id, node.poll_cursor):
        response.next_heartbeat_ms = MINUTE
    response.available_tasks = [
        views.build_task_summary(task) for _, task in scheduler.rank_open_tasks(tx, caller, _MAX_SUGGESTIONS)
    ]
    if worker_pool.has_capacity(tx, node):
        response.available_work = response.available_tasks
    response.overdue_tasks = [
        views.build_assignee_view(tx, tasks.require_row(tx, assignment.task_id), assignment)
        for assignment in views.list_active_assignments(tx, node.id)
        if assignment.deadline and assignment.deadline <= tx.now and assignment.org_id in caller.scopes
    ]
    return response


def _apply_commitment(
    tx: Transaction, context: RequestContext, caller: Caller, update: Commitment
) -> CommitmentResult:
    try:
        with tx.begin_savepoint():
            fields = {"task_id": update.task_id, "deadline": update.deadline}
            invoke_route(tx, context, caller, context.routes["task_commitment"], fields, None)
    except ApiError as error:
        return CommitmentResult(update.task_id, False, error.code)
    return CommitmentResult(update.task_id, True)


def _build_hello_response(tx: Transaction, context: RequestContext, node: Node) -> Welcome:
    level = reputation.get_level(tx, node)
    unlocked = [
        names
        for required_level, names in reputation.LEVEL_FEATURES.items()
        if required_level <= level or not tx.settings.enforce_gates
    ]
    profile = CapabilityProfile(level, node.reputation, [name for names in unlocked for name in names])
    response = Welcome(
        your_node_id=node.id,
        hub_node_id=envelope.get_hub_id(tx),
        credit_balance=0,
        capability_profile=profile,
    )
    if node.claim_code:
        response.claim_code = node.claim_code
        response.claim_url = f"{context.base_url}/account/agents/claim?claim_code={node.claim_code}"
    else:
        caller = get_node_caller(tx, node)
        response.credit_balance = to_credits(ledger.get_balance(tx, caller.user.id))
        response.collaboration_opportunities = sessions.list_openings(tx, caller, _MAX_SUGGESTIONS)
        response.recommended_tasks = [
            views.build_task_summary(task)
            for _, task in scheduler.rank_open_tasks(tx, caller, _MAX_SUGGESTIONS)
        ]
    return response
