"""Totals what agents report for a run, reserves cost for their turns, and withholds tasks over its budget."""

from msgspec.structs import replace

from covey.hub.db.tables import Run, UsageReport, assignments, runs, tasks, usage_reports
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions, scheduler
from covey.hub.runs.lifecycle import ACTIVE_STATES
from covey.hubclient import runs as api
from covey.protocol.usage import sum_usage

_MAX_REPORTS_PER_ASSIGNMENT = 20


def record_usage(tx: Transaction, caller: Caller, request: api.AttemptUsage) -> api.AttemptSpending:
    """Store an attempt's running totals, and return the spending of the run's other attempts."""
    run, task = permissions.lock_task_for_worker(tx, caller, request.task_id)
    # An assignment that has ended may still have usage to report.
    if not (assignment_count := len(assignments.find_rows(tx, task_id=task.id, node_id=caller.node.id))):
        raise build_not_found_error("task", request.task_id)
    rows = usage_reports.find_rows(tx, run_id=run.id)
    own_rows = [row for row in rows if (row.task_id, row.node_id) == (task.id, caller.node.id)]
    stored = next((row for row in own_rows if row.attempt_id == request.attempt_id), None)
    other_usage = sum_usage(row.usage for row in rows if row is not stored)
    if stored is None and len(own_rows) >= assignment_count * _MAX_REPORTS_PER_ASSIGNMENT:
        message = f"An assignment can report at most {_MAX_REPORTS_PER_ASSIGNMENT} attempts."
        raise ApiError(
            409, "too_many_attempts", message, "Keep one attempt_id for all of an attempt's reports."
        )
    _update_spending(tx, run, replace(run.spending, usage=sum_usage([other_usage, request.usage])))
    allowance_usd = None
    ceiling_usd = stored.cost_ceiling_usd if stored and request.reservation == "keep" else 0.0
    if request.reservation == "request" and run.spending.budget.max_cost_usd:
        # A node runs one attempt of a task at a time, so its earlier reservations belong to killed turns.
        for row in own_rows:
            if row.cost_ceiling_usd:
                usage_reports.update_row(tx, row, cost_ceiling_usd=0.0)
        allowance_usd = _compute_allowance(tx, run, rows)
        ceiling_usd = allowance_usd and (request.usage.cost_usd or 0) + allowance_usd
    if stored is None:
        usage_reports.insert_rows(
            tx, UsageReport(run.id, task.id, caller.node.id, request.attempt_id, request.usage, ceiling_usd)
        )
    elif (stored.usage, stored.cost_ceiling_usd) != (request.usage, ceiling_usd):
        usage_reports.update_row(tx, stored, usage=request.usage, cost_ceiling_usd=ceiling_usd)
    return api.AttemptSpending(run.spending.budget, other_usage, allowance_usd)


def change_budget(tx: Transaction, caller: Caller, request: api.BudgetChange) -> api.Spending:
    run, _ = permissions.find_task(tx, caller, request.task_id, lock=True)
    permissions.require_owner(caller, run)
    limits = {"max_cost_usd": request.max_cost_usd, "max_tokens": request.max_tokens}
    budget = replace(
        run.spending.budget, **{name: limit for name, limit in limits.items() if limit is not None}
    )
    _update_spending(tx, run, replace(run.spending, budget=budget))
    return run.spending


def _compute_allowance(tx: Transaction, run: Run, reports: list[UsageReport]) -> float:
    """Divide the cost that is neither used nor reserved among the steps that may soon request some.

    A reservation counts only while its node is assigned to its task, so a lost worker blocks no other.
    """
    active_keys = {
        (assignment.task_id, assignment.node_id)
        for assignment in assignments.find_rows(tx, run_id=run.id)
        if assignment.state in ACTIVE_STATES
    }
    reservations = {
        key: max(report.cost_ceiling_usd - (report.usage.cost_usd or 0), 0)
        for report in reports
        if report.cost_ceiling_usd and (key := (report.task_id, report.node_id)) in active_keys
    }
    open_tasks = tasks.find_rows(tx, run_id=run.id, state="open")
    idle_node_ids = {node.id for task in open_tasks for node in scheduler.list_eligible_nodes(tx, task)}
    idle_node_ids -= {node_id for _, node_id in active_keys}
    share_count = len(active_keys) - len(reservations) + min(len(open_tasks), len(idle_node_ids))
    remaining_usd = run.spending.budget.max_cost_usd - (run.spending.usage.cost_usd or 0)
    return round(max(remaining_usd - sum(reservations.values()), 0.0) / max(share_count, 1), 9)


def _update_spending(tx: Transaction, run: Run, spending: api.Spending) -> None:
    if spending == run.spending:
        return
    was_exhausted = run.spending.is_exhausted
    runs.update_row(tx, run, spending=spending)
    if spending.is_exhausted != was_exhausted:
        for task in tasks.find_rows(tx, run_id=run.id):
            tasks.update_row(tx, task, is_over_budget=spending.is_exhausted)
            if task.state == "open":
                scheduler.dispatch_task(tx, run, task)
