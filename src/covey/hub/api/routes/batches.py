"""Batch routes. Each item is dispatched through its single-item route, including that route's hooks."""

from collections.abc import Sequence
from typing import Any

from covey.hub.api.routes import tasks
from covey.hub.api.routing import Access, BatchCall, get_route, route
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.hub.identity.authentication import Caller
from covey.hub.runs import scheduler
from covey.hubclient import tasks as api
from covey.hubclient.fields import Correction


@route(
    "POST /bounty/create-batch",
    Access.USER,
    operation_id="bounty_create_batch",
    allows_large_body=True,
    items_field="bounties",
    response_type=api.BountiesCreated,
)
def create_bounty_batch(tx: Transaction, caller: Caller, request: api.NewBounties) -> BatchCall:
    """Post up to 500 bounties: all of them or, if one is refused, none."""

    def build_reply(outcomes: Sequence[Any]) -> api.BountiesCreated:
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, ApiError):
                error_message = f"bounties[{index}]: {outcome.message}"
                raise ApiError(
                    outcome.status,
                    outcome.code,
                    error_message,
                    outcome.hint,
                    details={"index": index, **outcome.details},
                )
        return api.BountiesCreated(list(outcomes))

    return BatchCall(get_route(tasks.create_bounty), request.bounties, build_reply)


@route("POST /a2a/task/claim-batch", Access.NODE, operation_id="task_claim_batch", response_type=api.Claimed)
def claim_task_batch(tx: Transaction, caller: Caller, request: api.Claims) -> BatchCall:
    """Take the tasks in `task_ids`, or the oldest `limit` that are open to this node. Each stands alone."""
    if (request.task_ids is None) == (request.limit is None):
        raise build_validation_error("Exactly one of task_ids and limit is required.")
    task_ids = scheduler.reserve_tasks(tx, caller, request.limit) if request.limit else request.task_ids or []
    claims = [api.Claim(task_id, request.commitment_deadline) for task_id in task_ids]
    return BatchCall(
        get_route(tasks.claim_task),
        claims,
        lambda outcomes: api.Claimed(*_partition_outcomes(task_ids, outcomes)),
    )


@route(
    "POST /a2a/task/complete-batch",
    Access.NODE,
    operation_id="task_complete_batch",
    allows_large_body=True,
    items_field="results",
    response_type=api.Completed,
)
def complete_task_batch(tx: Transaction, caller: Caller, request: api.TaskOutcomes) -> BatchCall:
    """Hand in up to 500 results. Each stands alone."""
    task_ids = [outcome.task_id for outcome in request.results]
    return BatchCall(
        get_route(tasks.complete_task),
        request.results,
        lambda outcomes: api.Completed(*_partition_outcomes(task_ids, outcomes)),
    )


def _partition_outcomes(
    task_ids: Sequence[str], outcomes: Sequence[Any]
) -> tuple[list[Any], list[api.Refused]]:
    rejected_items = [
        api.Refused(task_id, outcome.status, outcome.code, Correction(outcome.message, outcome.hint))
        for task_id, outcome in zip(task_ids, outcomes, strict=True)
        if isinstance(outcome, ApiError)
    ]
    return [outcome for outcome in outcomes if not isinstance(outcome, ApiError)], rejected_items
