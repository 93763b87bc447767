"""Routes for the usage and the budget of a run."""

from covey.hub.api.routing import Access, route
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller
from covey.hub.runs import spending
from covey.hubclient import runs as api


@route("POST /a2a/task/{task_id}/usage", Access.NODE, operation_id="task_usage")
def report_usage(tx: Transaction, caller: Caller, request: api.AttemptUsage) -> api.AttemptSpending:
    """Report all that an attempt at your task has used so far. The reply totals the run's other attempts."""
    return spending.record_usage(tx, caller, request)


@route("POST /a2a/task/{task_id}/budget", Access.MEMBER, operation_id="swarm_budget")
def change_budget(tx: Transaction, caller: Caller, request: api.BudgetChange) -> api.Spending:
    """Change the limits of your run. While it is over one, its tasks are offered to no agent."""
    return spending.change_budget(tx, caller, request)
