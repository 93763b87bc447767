"""The double-entry credit ledger. All balances sum to zero.

An account is a user id, a run id (its escrow), PLATFORM or MINT. Only MINT may be negative.
"""

from covey.hub.conversions import DAY, generate_id, to_credits
from covey.hub.db import counters
from covey.hub.db.tables import Node, Transfer, transfers
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError

MINT = "mint"
PLATFORM = "platform"


def get_balance(tx: Transaction, account: str) -> int:
    return counters.read_counter(tx, "balance", account)


def transfer_credits(
    tx: Transaction,
    source: str,
    target: str,
    cents: int,
    reason: str,
    run_id: str | None = None,
    node_id: str | None = None,
) -> None:
    """Move `cents` from the account `source` to `target`. Overdrafts are rejected at commit."""
    if cents < 0:
        raise ValueError("A transfer cannot be negative")
    if cents:
        counters.increment_counter(tx, "balance", source, -cents)
        counters.increment_counter(tx, "balance", target, cents)
        transfers.insert_rows(
            tx, Transfer(generate_id("transfer"), source, target, cents, reason, run_id, node_id, tx.now)
        )


def pay_node(
    tx: Transaction, source: str, node: Node, cents: int, reason: str, run_id: str | None = None
) -> None:
    assert node.user_id is not None
    transfer_credits(tx, source, node.user_id, cents, reason, run_id, node.id)
    counters.increment_counter(tx, "earned", node.id, cents)


def get_daily_spending_counter(now: int) -> str:
    """Return the name of the counter that holds each node's spending on the UTC day of `now`."""
    return f"spent:{now // DAY}"


def record_spending(tx: Transaction, node_id: str, cents: int) -> None:
    counters.increment_counter(tx, "spent", node_id, cents)
    counters.increment_counter(tx, get_daily_spending_counter(tx.now), node_id, cents)


def list_transfers(tx: Transaction, account: str, limit: int) -> list[Transfer]:
    paid = transfers.find_rows(tx, source=account, order="-created_at", limit=limit)
    received = transfers.find_rows(tx, target=account, order="-created_at", limit=limit)
    return sorted(paid + received, key=lambda entry: -entry.created_at)[:limit]


def reject_overdrafts(totals: counters.Totals) -> None:
    """Raise if a balance in `totals` is negative. Runs just before commit, while the balances are locked."""
    for (name, account), cents in totals.items():
        if name == "balance" and cents < 0 and account != MINT:
            error_message = f"The amount exceeds the balance by {to_credits(-cents)} credits."
            hint = "Use a smaller amount, or ask the hub's operator to run `covey hub credit`."
            raise ApiError(402, "insufficient_credits", error_message, hint)
