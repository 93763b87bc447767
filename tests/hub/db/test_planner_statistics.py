import pytest

from covey.hub.db.tables import IS_CONFIRMING, tasks
from covey.hub.identity.authentication import Credentials, authenticate_caller
from covey.hub.runs import scheduler


@pytest.mark.parametrize(
    ("query", "index"),
    [
        ("tasks WHERE run_id = 'r' AND state = 'completed' ORDER BY created_at, id", "tasks_by_run_id_key"),
        ("tasks WHERE run_id = 'r' AND state = 'open'", "tasks_by_run_id_key"),
        (
            "tasks WHERE state = 'open' ORDER BY created_at, id LIMIT 100",
            "tasks_by_state_created_at_id_reserved_for_preferred",
        ),
        (
            "runs WHERE mode = 'session' AND status = 'running' ORDER BY created_at DESC",
            "runs_by_mode_status",
        ),
    ],
)
def test_sqlite_uses_most_selective_index(start_sqlite_hub, query, index):
    explain = f"EXPLAIN QUERY PLAN SELECT * FROM {query}"
    plan = start_sqlite_hub().hub.run_transaction(lambda tx: tx.connection.exec_driver_sql(explain).all())
    assert f"USING INDEX {index} " in plan[0].detail


def test_sqlite_finds_waiting_runs_without_reading_the_others(start_sqlite_hub):
    hub = start_sqlite_hub().hub
    for query, index in (
        (f"SELECT id FROM runs WHERE {IS_CONFIRMING}", "runs_by_id"),
        ("SELECT run_id FROM tasks WHERE is_over_budget", "tasks_by_run_id"),
    ):
        explain = f"EXPLAIN QUERY PLAN {query}"
        plan = hub.run_transaction(lambda tx, sql=explain: tx.connection.exec_driver_sql(sql).all())
        assert plan[0].detail.endswith(f"INDEX {index}")


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
@pytest.mark.parametrize("offer_column", [None, "preferred", "reserved_for"])
def test_postgres_finds_oldest_open_tasks_without_reading_the_others(hub_server, offer_column):
    node, owner = hub_server.create_node(), hub_server.create_user()
    owner.post("/bounty/create-batch", bounties=[{"title": "Tune"}] * 500)
    if offer_column:
        offer_all = tasks.table.update().values({offer_column: "node_other"})
        hub_server.hub.run_transaction(lambda tx: tx.connection.execute(offer_all))
    owner.post("/bounty/create-batch", bounties=[{"title": "Tune"}] * 10)

    def count_rows_read(tx):
        tx.connection.exec_driver_sql("ANALYZE tasks, runs")
        query = (
            "SELECT idx_tup_fetch + seq_tup_read FROM pg_stat_xact_user_tables "
            "WHERE relid = 'tasks'::regclass"
        )
        ((initial_count,),) = tx.driver.fetch_all(query)
        assert len(scheduler.reserve_tasks(tx, authenticate_caller(tx, Credentials(node.token)), 10)) == 10
        return tx.driver.fetch_all(query)[0][0] - initial_count

    assert hub_server.hub.run_transaction(count_rows_read) < 50
