"""Charges a run's owner for LLM tokens, and limits calls to what the run can afford."""

from covey.hub.conversions import to_cents
from covey.hub.core import ledger
from covey.hub.db import counters
from covey.hub.db.tables import Run, nodes, runs
from covey.hub.db.transaction import Transaction
from covey.hub.modes.registry import get_mode

_INPUT_PRICE, _OUTPUT_PRICE = 10, 40
"""Cents per 1,000 tokens."""


def compute_price(input_tokens: int, output_tokens: int) -> int:
    """Return the cost in cents, rounded up."""
    return -(-(input_tokens * _INPUT_PRICE + output_tokens * _OUTPUT_PRICE) // 1000)


def get_affordable_output_tokens(tx: Transaction, run: Run, input_tokens: int) -> int:
    """Return the output tokens allowed by the owner's balance, the policy's budget and the requesting node's
    daily cap.
    """
    limits, budget = [ledger.get_balance(tx, run.user_id)], run.terms.policy.credit_budget
    if budget is not None:
        limits.append(to_cents(round(budget, 2)) - run.bounty - run.model_cents)
    if run.node_id and (cap := nodes.require_row(tx, run.node_id).daily_cap) is not None:
        limits.append(cap - counters.read_counter(tx, ledger.get_daily_spending_counter(tx.now), run.node_id))
    if min(limits) < get_mode(run).min_llm_call_cents:
        return 0
    return (min(limits) * 1000 - input_tokens * _INPUT_PRICE) // _OUTPUT_PRICE


def charge_tokens(tx: Transaction, run: Run, input_tokens: int, output_tokens: int) -> None:
    """Charge for one call. Rounding applies once to the run's total, unless its mode sets a minimum."""
    total_input, total_output = run.input_tokens + input_tokens, run.output_tokens + output_tokens
    cents = compute_price(total_input, total_output) - compute_price(run.input_tokens, run.output_tokens)
    if min_call_cents := get_mode(run).min_llm_call_cents:
        cents = max(compute_price(input_tokens, output_tokens), min_call_cents)
    cents = min(cents, ledger.get_balance(tx, run.user_id))
    ledger.transfer_credits(tx, run.user_id, ledger.PLATFORM, cents, "model", run.id, run.node_id)
    if run.node_id:
        ledger.record_spending(tx, run.node_id, cents)
    runs.update_row(
        tx, run, input_tokens=total_input, output_tokens=total_output, model_cents=run.model_cents + cents
    )
