"""The last step of a transaction. It acquires the heavily shared locks, always in the same order."""

from covey.hub.core import event_log, ledger
from covey.hub.db import changes, counters
from covey.hub.db.transaction import Transaction


def prepare_commit(tx: Transaction) -> None:
    totals = counters.flush_with_counters(tx)
    ledger.reject_overdrafts(totals)
    event_log.flush_events(tx, totals)
    tx.unit_of_work.flush_writes(changes.build_version_statement(tx))
