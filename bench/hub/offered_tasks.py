"""Times a node's requests for work when 100,000 older tasks are offered to another node.

python -m bench.hub.offered_tasks [--postgres]
"""

import contextlib
import statistics
import sys
import time

from bench.hub.cluster import create_database, open_harness, run_cluster
from bench.hub.history import add_copies
from covey.hub.db import tables
from tests.hub.postgres import serve_postgres

TASK_COUNT = 100_000
ROUND_COUNT = 9


def measure_requests(database, column):
    """Return the median milliseconds of each request. `column` of the older tasks names the other node."""
    with run_cluster(database) as cluster, open_harness(cluster) as hub_server:
        owner = hub_server.create_user()
        node, other_node = hub_server.create_node(), hub_server.create_node()
        template_id = owner.create_bounty(1, "Offered to another node")
        cluster.hub.run_transaction(
            lambda tx: tables.tasks.update_row(
                tx, tables.tasks.require_row(tx, template_id), **{column: other_node.id}
            )
        )
        add_copies(cluster.hub, template_id, TASK_COUNT)
        requests = {
            "list": lambda: node.get("/a2a/task/list")["tasks"],
            "claim": lambda: node.post("/a2a/task/claim-batch", limit=1)["tasks"],
        }
        samples = {name: [] for name in requests}
        for _ in range(ROUND_COUNT):
            owner.create_bounty(1, "Open to all")
            for name, send_request in requests.items():
                started_at = time.perf_counter()
                assert len(send_request()) == 1
                samples[name].append((time.perf_counter() - started_at) * 1000)
        return {name: round(statistics.median(values), 1) for name, values in samples.items()}


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        server = "--postgres" in sys.argv and stack.enter_context(serve_postgres(durable=True))
        for column in ("preferred", "reserved_for"):
            print(column, measure_requests(create_database(server) if server else "", column))
