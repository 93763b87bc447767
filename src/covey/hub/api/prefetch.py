"""Prefetches, in a few queries, the rows that claims or completions read. Results are unaffected.

All locks are acquired first, runs before nodes, because each new lock invalidates the transaction's read
cache.
"""

from covey.hub.api.routing import PrefetchRequests
from covey.hub.db.prefetch_query import Lookup, PrefetchQuery
from covey.hub.db.tables import Run, artifacts, assignments, nodes, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.modes.registry import get_mode
from covey.hub.runs import permissions

_TASK_LOOKUPS = (
    Lookup(tasks, "run_id", "run_ids"),
    Lookup(assignments, "task_id", "task_ids"),
    Lookup(nodes, "id", "node_ids"),
)
_COMPLETION_QUERY = PrefetchQuery(*_TASK_LOOKUPS)
_CLAIM_QUERY = PrefetchQuery(*_TASK_LOOKUPS, Lookup(artifacts, "run_id", "run_ids"))


def skip_prefetch(tx: Transaction, requests: PrefetchRequests) -> None:
    """Prefetch nothing, for a route that benefits only from batched writes."""


def prefetch_claims(tx: Transaction, requests: PrefetchRequests, *, as_workers: bool = False) -> None:
    task_ids, node_ids = _collect_field_values(requests, "task_id"), _collect_node_ids(requests)
    run_ids = [run.id for run in _lock_runs(tx, task_ids)]
    if as_workers:
        nodes.prefetch_rows(tx, "id", node_ids, lock=True)
    _CLAIM_QUERY.prefetch_rows(tx, run_ids=run_ids, task_ids=task_ids, node_ids=node_ids)


def prefetch_worker_claims(tx: Transaction, requests: PrefetchRequests) -> None:
    prefetch_claims(tx, requests, as_workers=True)


def prefetch_completions(tx: Transaction, requests: PrefetchRequests) -> None:
    _prefetch_for_completion(tx, requests, _collect_field_values(requests, "task_id"))


def prefetch_assignment_completions(tx: Transaction, requests: PrefetchRequests) -> None:
    assignment_rows = assignments.prefetch_rows(tx, "id", _collect_field_values(requests, "assignment_id"))
    _prefetch_for_completion(tx, requests, [assignment.task_id for assignment in assignment_rows])


def _prefetch_for_completion(tx: Transaction, requests: PrefetchRequests, task_ids: list[str]) -> None:
    locked_runs, node_ids = _lock_runs(tx, task_ids), _collect_node_ids(requests)
    # Completing an order pays immediately and updates the reputation of all its workers. Locking them one at
    # a time would deadlock.
    if order_ids := [run.id for run in locked_runs if get_mode(run).settles_on_completion]:
        worker_ids = [
            assignment.node_id for assignment in assignments.prefetch_rows(tx, "task_id", order_ids)
        ]
        nodes.prefetch_rows(tx, "id", [*node_ids, *worker_ids], lock=True)
    run_ids = [run.id for run in locked_runs]
    _COMPLETION_QUERY.prefetch_rows(tx, run_ids=run_ids, task_ids=task_ids, node_ids=node_ids)


def _lock_runs(tx: Transaction, task_ids: list[str]) -> list[Run]:
    return runs.prefetch_rows(tx, "id", map(permissions.get_run_id, task_ids), lock=True)


def _collect_field_values(requests: PrefetchRequests, field: str) -> list[str]:
    return [name for _, fields in requests if isinstance(name := fields.get(field), str)]


def _collect_node_ids(requests: PrefetchRequests) -> list[str]:
    return [caller.node_id for caller, _ in requests if caller.node_id]
