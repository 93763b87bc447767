"""Approval levels: whether a user's goals are paid out without that user's review."""

from typing import get_args

from covey.hub.conversions import DAY
from covey.hub.db import counters
from covey.hub.db.tables import User, users
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import registration
from covey.hub.identity.authentication import Caller
from covey.hubclient.runs import Approval, ApprovalLevel

_LEVELS = get_args(ApprovalLevel)
_TRUST_THRESHOLDS = (("autonomous", 50, 85, 30), ("supervised", 10, 70, 7))
"""For each level: the minimum reviewed runs, mean score and account age in days."""


def get_approval(tx: Transaction, user: User) -> Approval:
    """Return the effective, chosen and earned approval levels of `user`."""
    totals = counters.read_counters(tx, ["reviewed_runs", "run_points"], [user.id])
    run_count, points = totals["reviewed_runs", user.id], totals["run_points", user.id]
    earned = (
        name
        for name, min_runs, min_score, min_days in _TRUST_THRESHOLDS
        if run_count >= min_runs
        and points >= min_score * run_count
        and tx.now - user.created_at >= min_days * DAY
    )
    trust = next(earned, "paranoid")
    return Approval(user.approval or trust, user.approval, trust)


def set_approval_level(tx: Transaction, caller: Caller, level: str) -> Approval:
    """Set the caller's approval `level`, which can rise only one step at a time."""
    user = users.require_row(tx, caller.user.id, lock=True)
    if (
        not caller.is_user
        and caller.node_id != registration.list_owned_nodes(tx, user.id, "created_at id", 1)[0].id
    ):
        message = "Only a user's first node can set their approval level."
        raise ApiError(403, "not_primary_node", message, "Use that node, or the user's token.")
    if _LEVELS.index(level) > _LEVELS.index(get_approval(tx, user).strategy) + 1:
        raise ApiError(
            400,
            "escalation_too_steep",
            "The approval level can rise only one level per request.",
            "Set strategy to supervised first.",
        )
    users.update_row(tx, user, approval=level)
    return get_approval(tx, user)
