"""Moves a run's bounty into escrow and back, and keeps the spending of the node that posted it in step."""

from msgspec.structs import replace

from covey.hub.conversions import DAY
from covey.hub.core import ledger
from covey.hub.db import counters
from covey.hub.db.tables import Payout, Run, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.runs import eligibility


def deposit_credits(tx: Transaction, run: Run, cents: int) -> None:
    """Move `cents` from the owner of `run` to its escrow. Raise if that exceeds its node's daily cap."""
    if run.node_id and cents:
        node = nodes.require_row(tx, run.node_id, lock=True)
        spent_cents = counters.read_counter(tx, ledger.get_daily_spending_counter(tx.now), node.id)
        if error := eligibility.get_daily_cap_error(node, spent_cents + cents):
            raise error
        ledger.record_spending(tx, node.id, cents)
    ledger.transfer_credits(tx, run.user_id, run.id, cents, "escrow", run.id, run.node_id)


def refund_credits(tx: Transaction, run: Run, cents: int) -> None:
    """Return `cents` to the owner of `run`. They count towards today's cap only if they were spent today."""
    ledger.transfer_credits(tx, run.id, run.user_id, cents, "refund", run.id)
    if run.node_id and (run.retried_at or run.created_at) // DAY == tx.now // DAY:
        ledger.record_spending(tx, run.node_id, -cents)
    elif run.node_id:
        counters.increment_counter(tx, "spent", run.node_id, -cents)


def list_total_payouts(run: Run) -> list[Payout]:
    """Return what the ledger has for `run` once its `payouts` are made: its advances, and the remainder."""
    if not run.advances:
        return run.payouts
    return [payout for payout in (*run.advances, *list_due_payouts(run)) if payout.cents]


def list_due_payouts(run: Run) -> list[Payout]:
    """Return the payouts of `run` less its advances, so that their sum is what its escrow holds.

    An advance is deducted from its own node's payouts first, and then from the others, the last first.
    """
    payouts = [replace(payout) for payout in run.payouts]
    unmatched_cents = 0
    for advance in run.advances:
        own_payouts = [payout for payout in payouts if payout.node_id == advance.node_id]
        unmatched_cents += _deduct_cents(own_payouts, advance.cents)
    _deduct_cents(payouts[::-1], unmatched_cents)
    return payouts


def _deduct_cents(payouts: list[Payout], cents: int) -> int:
    """Reduce `payouts` in place and in order by up to `cents`, and return the remainder."""
    for payout in payouts:
        deduction = min(cents, payout.cents)
        payout.cents -= deduction
        cents -= deduction
    return cents
