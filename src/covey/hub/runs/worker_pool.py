"""Registration and state of the nodes in the worker pool."""

from covey.hub.conversions import parse_keywords, to_cents
from covey.hub.core import jobs
from covey.hub.db.tables import Node, assignments, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.hub.identity import registration
from covey.hub.identity.authentication import Caller
from covey.hub.runs import eligibility, liveness
from covey.hub.runs.lifecycle import ASSIGNMENT_LIFECYCLE
from covey.hubclient.nodes import AgentSettings, WorkerRegistration, WorkerState


def register_worker(tx: Transaction, caller: Caller, request: WorkerRegistration) -> None:
    """Apply the worker settings in `request`. Only a node's owner can lift a bar or raise its cap."""
    node = caller.node
    if caller.is_user:
        is_fixed = node.is_max_load_fixed or request.max_load is not None
        nodes.update_row(tx, node, worker_barred=not request.enabled, is_max_load_fixed=is_fixed)
    elif request.enabled and node.worker_barred:
        message = "This node's owner or the hub disabled its worker mode."
        raise ApiError(403, "worker_not_enabled", message, "Its owner can enable it with their user token.")
    _set_daily_cap(tx, caller, node, request)
    apply_worker_state(tx, caller, WorkerState(request.enabled, request.domains, request.max_load))
    if registration.is_direct_call(caller):
        nodes.update_row(tx, node, seen_at=tx.now)
    if request.max_silence_ms:
        liveness.monitor_node(tx, node, request.max_silence_ms)


def apply_owner_settings(tx: Transaction, caller: Caller, node: Node, settings: AgentSettings) -> None:
    """Apply the fields that `settings` has. `caller` is the user who owns `node`."""
    if settings.in_pool is not None:
        nodes.update_row(tx, node, worker_enabled=settings.in_pool, worker_barred=not settings.in_pool)
    if settings.max_load is not None:
        nodes.update_row(tx, node, max_load=settings.max_load, is_max_load_fixed=True)
    _set_daily_cap(tx, caller, node, settings)
    if node.worker_enabled and node.webhook_url:
        jobs.schedule_job(tx, "fill_worker", node.id, tx.now)


def _set_daily_cap(
    tx: Transaction, caller: Caller, node: Node, request: WorkerRegistration | AgentSettings
) -> None:
    if request.daily_credit_cap is not None and request.remove_daily_credit_cap:
        raise build_validation_error("daily_credit_cap and remove_daily_credit_cap cannot be combined.")
    if request.daily_credit_cap is not None or request.remove_daily_credit_cap:
        cap = None if request.daily_credit_cap is None else to_cents(request.daily_credit_cap)
        if not caller.is_user and node.daily_cap is not None and (cap is None or cap > node.daily_cap):
            raise ApiError(
                403,
                "not_owner",
                "A node cannot raise its own daily_credit_cap.",
                "Send the request with its owner's token.",
            )
        nodes.update_row(tx, node, daily_cap=cap)


def apply_worker_state(tx: Transaction, caller: Caller, report: WorkerState) -> None:
    node = caller.node
    reported = {
        "worker_enabled": report.worker_enabled and not node.worker_barred,
        "domains": None if report.worker_domains is None else parse_keywords(report.worker_domains),
        "max_load": None if node.is_max_load_fixed and not caller.is_user else report.max_load,
        "tier": report.model_tier,
        "takes_work": report.takes_work,
    }
    changes = {name: value for name, value in reported.items() if value not in (None, getattr(node, name))}
    nodes.update_row(tx, node, **changes)
    if report.worker_enabled and node.worker_enabled and node.webhook_url:
        jobs.schedule_job(tx, "fill_worker", node.id, tx.now)


def has_capacity(tx: Transaction, node: Node) -> bool:
    return (
        node.worker_enabled
        and eligibility.get_worker_error(node, eligibility.read_node_totals(tx, node.id)) is None
    )


def mark_started(tx: Transaction, node: Node) -> None:
    """Move the accepted assignments of `node` to `in_progress`.

    Needs no run lock: it changes only rows that are still accepted, and they stay active.
    """
    sources, target = ASSIGNMENT_LIFECYCLE.transitions["start"]
    accepted = assignments.c.node_id == node.id, assignments.c.state.in_(sources)
    tx.connection.execute(assignments.table.update().where(*accepted).values(state=target))
