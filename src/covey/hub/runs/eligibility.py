"""Whether a node may take a task, and whether a worker has capacity for one."""

from collections.abc import Callable, Collection
from typing import Literal

from msgspec import Struct

from covey.hub.core import ledger, matching
from covey.hub.db import counters
from covey.hub.db.tables import Node, Task
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity.orgs import can_work
from covey.hub.identity.tiers import normalize_model_name

IneligibilityReason = Literal["role", "others", "others first", "reputation", "tier", "repository"]


class NodeTotals(Struct, frozen=True):
    """A node's counters: current load, assignment history and today's spending."""

    load: int
    completed: int
    lapsed: int
    promoted: int
    spent_today: int

    @property
    def reliability(self) -> float:
        return self.completed / (self.completed + self.lapsed) if self.lapsed else 1


def read_totals_by_node(tx: Transaction, node_ids: Collection[str]) -> dict[str, NodeTotals]:
    return _build_totals(tx, node_ids, counters.read_counters)


def read_stored_totals(tx: Transaction, node_ids: Collection[str]) -> dict[str, NodeTotals]:
    """Like `read_totals_by_node`, but without this transaction's pending changes."""
    return _build_totals(tx, node_ids, counters.read_stored_counters)


def _build_totals(
    tx: Transaction, node_ids: Collection[str], read: Callable[..., counters.Totals]
) -> dict[str, NodeTotals]:
    names = ["load", "completed", "lapsed", "promoted", ledger.get_daily_spending_counter(tx.now)]
    totals = read(tx, names, node_ids)
    return {node_id: NodeTotals(*[totals.get((name, node_id), 0) for name in names]) for node_id in node_ids}


def read_node_totals(tx: Transaction, node_id: str) -> NodeTotals:
    return read_totals_by_node(tx, [node_id])[node_id]


def get_default_min_reputation(reward: int) -> int:
    """Return the reputation that a task with `reward` cents requires when gates are enforced."""
    return 65 if reward >= 1000 else 40 if reward >= 500 else 20 if reward >= 100 else 0


def get_ineligibility_reason(node: Node, org_role: str | None, task: Task) -> IneligibilityReason | None:
    """Return why `node` cannot take `task`, or None. Runs no query, so it can be called for every node."""
    if task.org_id and not can_work(org_role):
        return "role"
    if (
        task.reserved_for not in (None, node.id)
        or node.id in task.excluded
        or node.user_id == task.barred_user
        or (task.allowed_users and node.user_id not in task.allowed_users)
    ):
        return "others"
    if task.repository and task.repository.find_base_bundle(node.clone) is None:
        return "repository"
    if task.preferred not in (None, node.id) or node.id in task.avoided:
        return "others first"
    if node.reputation < task.min_reputation:
        return "reputation"
    if node.tier < task.min_model_tier and not (
        task.allowed_models and normalize_model_name(node.model) in task.allowed_models
    ):
        return "tier"
    return None


def matches_task_filter(node: Node, task: Task) -> bool:
    """Return whether `task` matches an entry in the node's `capability_filter`."""
    # Compare whole signals too, because one such as "c" is too short to be a search term.
    signals = [signal.casefold() for signal in task.signals]
    task_terms = matching.extract_terms(" ".join([task.title, *task.signals]))
    return any(
        capability.casefold() in signals or frozenset() < matching.extract_terms(capability) <= task_terms
        for capability in node.task_filter
    )


def get_eligibility_error(node: Node, org_role: str | None, task: Task) -> ApiError | None:
    """Return the error for `node` claiming `task`, or None if it is eligible."""
    default_hint = "Claim another task."
    match get_ineligibility_reason(node, org_role, task):
        case None:
            return None
        case "role":
            return ApiError(
                403,
                "insufficient_org_role",
                "Only members of the task's organisation can claim it.",
                default_hint,
            )
        case "others":
            return ApiError(
                403,
                "not_eligible",
                "The task is reserved for another node, or excludes this one.",
                default_hint,
            )
        case "others first":
            return ApiError(
                403,
                "not_eligible",
                "Other nodes have priority for this task until hub_patience_seconds has passed.",
                default_hint,
            )
        case "repository":
            message = "The task needs a worker in a clone of its repository that can obtain its base commit."
            return ApiError(403, "not_eligible", message, default_hint)
        case "reputation":
            message = (
                f"The task requires reputation {task.min_reputation:g}; this node has {node.reputation:g}."
            )
            return ApiError(403, "insufficient_reputation", message, default_hint)
        case "tier":
            message = f"The task requires model tier {task.min_model_tier}; this node has {node.tier}."
            hint = "Report the node's model in hello, or claim another task."
            return ApiError(403, "insufficient_model_tier", message, hint)


def get_worker_error(node: Node, totals: NodeTotals) -> ApiError | None:
    """Return the error for `node` taking more pool work, or None if it has capacity."""
    if not node.worker_enabled:
        hint = "With its operator's consent, call /a2a/worker/register."
        return ApiError(403, "worker_not_enabled", "This node is not in the worker pool.", hint)
    if totals.load >= node.max_load:
        return ApiError(
            409,
            "worker_at_capacity",
            f"This node has reached its max_load of {node.max_load}.",
            "Complete or release an assignment first.",
        )
    return get_daily_cap_error(node, totals.spent_today + 1)


def get_daily_cap_error(node: Node, spent_cents: int) -> ApiError | None:
    """Return an error if `spent_cents` exceeds the daily cap of `node`, otherwise None."""
    if node.daily_cap is not None and spent_cents > node.daily_cap:
        hint = "Wait for the next UTC day, or raise daily_credit_cap."
        return ApiError(
            409, "daily_cap_reached", "The request would exceed this node's daily_credit_cap.", hint
        )
    return None
