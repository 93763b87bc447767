"""An activity log of each run, for analysis."""

from covey.hub.conversions import generate_id
from covey.hub.db.tables import Run, Trace, traces
from covey.hub.db.transaction import Transaction
from covey.hubclient.fields import Json


def record_trace(tx: Transaction, run: Run, node_id: str | None, trace_type: str, data: Json) -> None:
    traces.insert_rows(tx, Trace(generate_id("trace"), run.id, node_id, trace_type, data, tx.now))
