"""Routes that start and read deliberations. Participants send their messages through /a2a/dialog."""

import contextlib

from msgspec.structs import asdict

from covey.hub.api import run_views
from covey.hub.api.routing import Access, route
from covey.hub.collaboration import messaging
from covey.hub.db.tables import DeliberationRules, Run, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity import reputation
from covey.hub.identity.authentication import Caller
from covey.hub.modes import deliberation
from covey.hub.runs import bounties, engine, permissions, roster
from covey.hubclient import teamwork as api
from covey.hubclient.tasks import NewBounty

_CONSENSUS_THRESHOLD_REDUCTION = 0.1


class _InsufficientAgentsError(Exception):
    """Rolls back the savepoint when fewer than `min_agents` nodes are available."""


@route("POST /a2a/deliberation/start", Access.MEMBER, operation_id="deliberation_start")
def start_deliberation(
    tx: Transaction, caller: Caller, request: api.NewDeliberation
) -> api.DeliberationStatus:
    """Have `min_agents` other nodes deliberate. With too few online, the status is `insufficient_agents`."""
    if not caller.is_user:
        reputation.require_level(tx, caller.node, 3)
    config, source_task = (
        request.config,
        request.task_id and permissions.find_task(tx, caller, request.task_id)[1],
    )
    rules = DeliberationRules(
        config.min_agents,
        request.max_rounds,
        2 if request.mode == "debate" else 1,
        config.convergence_threshold - _CONSENSUS_THRESHOLD_REDUCTION * (request.mode == "consensus"),
        config.timeout_per_round_ms,
    )
    bounty = NewBounty(
        title=request.title,
        body=request.body,
        signals=source_task.signals if source_task else "",
        amount=request.amount,
        strategy=deliberation.MODE.name,
        org_id=request.org_id or (source_task.org_id if source_task else None) or None,
    )
    approval_level = "paranoid" if request.amount else "autonomous"
    with contextlib.suppress(_InsufficientAgentsError), tx.begin_savepoint():
        run = bounties.start_run(
            tx,
            caller,
            bounty,
            origin="node",
            approval=approval_level,
            deliberation=rules,
            source_id=request.task_id,
        )
        if len(run.terms.team) < rules.seats:
            raise _InsufficientAgentsError
        return _build_status(tx, run)
    return api.DeliberationStatus("insufficient_agents")


@route("GET /a2a/deliberation/{deliberation_id}/status", Access.MEMBER, operation_id="deliberation_status")
def get_deliberation_status(
    tx: Transaction, caller: Caller, request: api.DeliberationRef
) -> api.DeliberationStatus:
    """Its phase and round."""
    return _build_status(tx, _find_deliberation(tx, caller, request))


@route("GET /a2a/deliberation/{deliberation_id}", Access.MEMBER, operation_id="deliberation_detail")
def get_deliberation(tx: Transaction, caller: Caller, request: api.DeliberationRef) -> api.DeliberationView:
    """Its rounds, the messages that you may read, and its answer."""
    run = _find_deliberation(tx, caller, request)
    return api.DeliberationView(
        **asdict(_build_status(tx, run)),
        title=tasks.require_row(tx, run.id).title,
        rounds=run_views.build_rounds(tx, caller, run),
        messages=messaging.list_messages(tx, caller, run),
        answer=run_views.get_run_answer(tx, run)
        if run.terms.origin == "node" or permissions.can_read_all_results(caller, run)
        else None,
    )


def _find_deliberation(tx: Transaction, caller: Caller, request: api.DeliberationRef) -> Run:
    run = permissions.find_run(tx, caller, request.deliberation_id, deliberation.MODE)
    permissions.require_participant(tx, caller, run)
    return run


def _build_status(tx: Transaction, run: Run) -> api.DeliberationStatus:
    report, final_status = engine.get_mode_report(run), "completed" if run.answer_id else run.status
    convergence_values = [
        round_report.convergence for round_report in report.rounds if round_report.convergence is not None
    ]
    return api.DeliberationStatus(
        run.phase if run.status == "running" else final_status,
        run.id,
        report.iteration,
        run.terms.deliberation.max_rounds,
        list(dict.fromkeys([*run.terms.team, *(member.node_id for member in roster.list_members(tx, run))])),
        sum(
            bool(task.panel) and task.state in ("open", "claimed")
            for task in tasks.find_rows(tx, run_id=run.id)
        ),
        convergence_values[-1] if convergence_values else None,
    )
