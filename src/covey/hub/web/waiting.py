"""Finds the runs that wait for their owner, however old they are. Every query uses an index."""

import sqlalchemy as sa

from covey.hub.db.statements import PreparedQuery
from covey.hub.db.tables import IS_CONFIRMING, Run, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.modes.registry import MODES

_MODE_NAMES = [name for name, mode in MODES.items() if mode.is_listed]
_QUESTION_QUERY = PreparedQuery(sa.select(tasks.c.run_id).where(sa.text("state = 'needs_input'")))
# The conditions are literal, because a partial index is used only by a query that repeats its condition.
_BLOCKED_RUN_QUERIES = (
    _QUESTION_QUERY,
    PreparedQuery(sa.select(runs.c.id).where(sa.text(IS_CONFIRMING))),
    PreparedQuery(sa.select(tasks.c.run_id).where(sa.text("is_over_budget"))),
)


def list_question_run_ids(tx: Transaction) -> set[str]:
    return {run_id for (run_id,) in tx.fetch_rows(_QUESTION_QUERY)}


def list_waiting_runs(tx: Transaction, user_id: str, limit: int) -> list[Run]:
    """Return up to `limit` runs of `user_id` that have an answer, a plan, a question or no budget left."""
    blocked_ids = sorted({run_id for query in _BLOCKED_RUN_QUERIES for (run_id,) in tx.fetch_rows(query)})
    waiting_runs = [
        run
        for run in runs.get_rows_by_id(tx, blocked_ids).values()
        if (run.user_id, run.status) == (user_id, "running")
    ]
    # Listing the modes lets the query use the index on user_id, mode and status.
    waiting_runs += runs.find_rows(
        tx, user_id=user_id, mode=_MODE_NAMES, status="awaiting_acceptance", limit=limit
    )
    return sorted(waiting_runs[:limit], key=lambda run: -run.created_at)
