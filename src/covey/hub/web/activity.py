"""The activity feed: a user's posted runs and their agents' assignments, as one row type."""

import math
from collections.abc import Iterable

from msgspec import Struct

from covey.hub.api import run_views
from covey.hub.conversions import to_credits
from covey.hub.db.tables import Assignment, Run, Task, assignments, nodes, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.modes.single import PROPOSER_SHARE
from covey.hub.runs import escrow
from covey.hub.runs.lifecycle import ACTIVE_STATES
from covey.hub.web import labels, pagination
from covey.hub.web.routing import PageContext
from covey.web.states import StateLabel

FEED_KINDS = ("all", "work", "swarm", "posted")
_UNPAID_STATUSES = ("running", "awaiting_acceptance")


class ActivityRow(Struct):
    """One entry of an activity list."""

    run_id: str
    title: str
    role: str
    state: StateLabel
    node_id: str | None
    amount: float
    is_promised: bool
    """Whether `amount` is still in escrow. Otherwise it is what the ledger shows as paid."""
    created_at: int


def load_feed(context: PageContext, kind: str) -> tuple[list[ActivityRow], str | None]:
    """Return one page of the feed and the next page's cursor.

    The `kind` "work" selects assignments of whole bounties, and "swarm" assignments of subtasks.
    """
    user_id, columns = context.caller.user.id, assignments.c
    records: list[Run | Assignment] = []
    if kind in ("all", "posted"):
        records += pagination.fetch_page_rows(
            context, runs, runs.c.user_id == user_id, run_views.IS_LISTED_RUN
        )
    if kind != "posted":
        node_ids = [node.id for node in nodes.find_rows(context.tx, user_id=user_id)]
        context.watched_streams.update(node_ids)
        kind_conditions = {
            "work": [columns.task_id == columns.run_id],
            "swarm": [columns.task_id != columns.run_id],
        }.get(kind, [])
        # Query each node separately, because the index orders assignments only within a node.
        for node_id in node_ids:
            records += pagination.fetch_page_rows(
                context, assignments, columns.node_id == node_id, *kind_conditions
            )
    page_records, next_cursor = pagination.slice_page(records)
    rows = build_assignment_rows(context, [row for row in page_records if isinstance(row, Assignment)])
    rows += _build_run_rows(context, [row for row in page_records if isinstance(row, Run)])
    return sorted(rows, key=lambda row: -row.created_at), next_cursor


def build_assignment_rows(context: PageContext, assignment_rows: list[Assignment]) -> list[ActivityRow]:
    tasks_by_id = context.find_visible_tasks(row.task_id for row in assignment_rows)
    runs_by_id = runs.get_rows_by_id(context.tx, (row.run_id for row in assignment_rows))
    assignments.prefetch_rows(context.tx, "run_id", runs_by_id)
    earnings: dict[str, int] = {}
    for run_id, node_id in {(row.run_id, row.node_id) for row in assignment_rows}:
        earnings |= _allocate_earnings(context.tx, runs_by_id[run_id], node_id)

    def build_row(row: Assignment, task: Task) -> ActivityRow:
        run = runs_by_id[row.run_id]
        is_promised = run.status in _UNPAID_STATUSES and row.state in (*ACTIVE_STATES, "completed")
        cents = earnings.get(row.id, _get_advertised_cents(row, task) * is_promised)
        role = "proposer" if _is_decomposition(row) else task.role
        state = labels.ASSIGNMENT_STATES[row.state]
        return ActivityRow(
            run.id, task.title, role, state, row.node_id, to_credits(cents), is_promised, row.created_at
        )

    return [build_row(row, task) for row in assignment_rows if (task := tasks_by_id.get(row.task_id))]


def _is_decomposition(assignment: Assignment) -> bool:
    return (
        assignment.task_id == assignment.run_id
        and assignment.state == "completed"
        and not assignment.submission_id
    )


def _get_advertised_cents(assignment: Assignment, task: Task) -> int:
    return math.floor(task.reward * (PROPOSER_SHARE if _is_decomposition(assignment) else 1))


def _allocate_earnings(tx: Transaction, run: Run, node_id: str) -> dict[str, int]:
    """Divide the payouts of `run` to `node_id` among the node's completed assignments, by assignment id.

    A payout names no assignment, so they are divided in proportion to the advertised rewards.
    """
    if run.status == "running" or not run.bounty:
        return {}
    remaining_cents = sum(
        payout.cents for payout in escrow.list_total_payouts(run) if payout.node_id == node_id
    )
    weights = {
        row.id: _get_advertised_cents(row, tasks.require_row(tx, row.task_id)) or 1
        for row in assignments.find_rows(tx, run_id=run.id, order="id")
        if row.node_id == node_id and row.state == "completed"
    }
    remaining_weight, earnings = sum(weights.values()), {}
    for assignment_id, weight in weights.items():
        earnings[assignment_id] = cents = remaining_cents * weight // remaining_weight
        remaining_cents, remaining_weight = remaining_cents - cents, remaining_weight - weight
    return earnings


def _build_run_rows(context: PageContext, posted_runs: Iterable[Run]) -> list[ActivityRow]:
    rows = []
    for run, root, state in context.join_root_tasks(posted_runs):
        is_promised = run.status in _UNPAID_STATUSES
        refunds = (payout.cents for payout in escrow.list_total_payouts(run) if payout.role == "refund")
        cents = run.bounty - (0 if is_promised else sum(refunds))
        rows.append(
            ActivityRow(
                run.id,
                root.title,
                "posted",
                state,
                run.node_id,
                to_credits(cents),
                is_promised,
                run.created_at,
            )
        )
    return rows
