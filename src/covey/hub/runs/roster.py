"""Reads the members of a run, and whether it has capacity for another."""

from covey.hub.db.tables import Member, Run, members
from covey.hub.db.transaction import Transaction
from covey.hub.modes.registry import get_mode


def list_members(tx: Transaction, run: Run) -> list[Member]:
    return members.find_rows(tx, run_id=run.id, active=True, order="joined_at node_id")


def is_full(run: Run, size: int) -> bool:
    return get_mode(run).membership == "open" and size >= run.terms.max_participants


def can_join(tx: Transaction, run: Run, node_id: str) -> bool:
    team = [member.node_id for member in list_members(tx, run)]
    return node_id in team or not is_full(run, len(team))
