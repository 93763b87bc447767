"""Dispatch ranks every online node by its current state in the database."""

import contextlib

from covey.hub.core import matching
from covey.hub.db import changes, tables
from covey.hub.identity import users
from covey.hub.runs import scheduler, worker_index
from covey.hub.server.assembly import create_hub


def rank_node_ids(hub_server, query="rust"):
    candidates = hub_server.hub.run_transaction(
        lambda tx: list(worker_index.rank_candidates(tx, query, worker_index.Audience.LISTENERS))
    )
    return [candidate.node.id for candidate in candidates]


def test_best_match_is_notified_among_many_more_recent_nodes(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    expert = hub_server.create_worker(domains=["rust"])

    def insert_workers(tx):
        owner = users.get_user(tx, "admin").id
        for number in range(600):
            node = tables.Node(f"node_{number}", str(number), tx.now, tx.now + 1, owner, worker_enabled=True)
            tables.nodes.insert_rows(tx, node)

    hub_server.hub.run_transaction(insert_workers)
    task = hub_server.admin.create_bounty(signals="rust")
    assert [payload["task_id"] for payload in expert.get_event_payloads("task_available")] == [task]
    assert (
        len(hub_server.find_rows(tables.events, type="task_available"))
        == scheduler.MAX_ANNOUNCEMENT_RECIPIENTS
    )


def test_ranking_tracks_load_other_processes_rollbacks_and_time(hub_server):
    first, second = hub_server.create_worker(), hub_server.create_worker()
    task = hub_server.admin.create_bounty()
    second.claim_task(task)
    assert rank_node_ids(hub_server) == [first.id, second.id]
    second.post("/a2a/task/complete", task_id=task, result="done")
    assert rank_node_ids(hub_server) == [second.id, first.id]

    def add_domain(tx):
        tables.nodes.update_row(tx, tables.nodes.require_row(tx, first.id), domains=["rust"])

    def add_domain_and_fail(tx):
        add_domain(tx)
        tx.unit_of_work.flush_writes()
        assert (
            next(worker_index.rank_candidates(tx, "rust", worker_index.Audience.LISTENERS)).node.id
            == first.id
        )
        raise KeyError

    with contextlib.suppress(KeyError):
        hub_server.hub.run_transaction(add_domain_and_fail)
    assert rank_node_ids(hub_server) == [second.id, first.id]
    with contextlib.closing(create_hub(hub_server.hub.state_directory, hub_server.hub.settings)) as other:
        other.run_transaction(add_domain)
    assert rank_node_ids(hub_server) == [first.id, second.id]

    def replace_rows(tx):
        tables.nodes.delete_rows(tx, tables.nodes.c.id == first.id)
        changes.invalidate_all_nodes(tx.connection)

    hub_server.hub.run_transaction(replace_rows)
    assert rank_node_ids(hub_server) == [second.id]
    hub_server.advance_clock(16)
    assert rank_node_ids(hub_server) == []
    second.post("/a2a/heartbeat")
    assert rank_node_ids(hub_server) == [second.id]


def test_new_listener_is_ranked_with_its_existing_load(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    idle, busy = hub_server.create_worker(), hub_server.create_node()
    assert rank_node_ids(hub_server) == [idle.id]
    busy.claim_task(hub_server.admin.create_bounty())
    busy.post("/a2a/worker/register", max_load=1)
    assert rank_node_ids(hub_server) == [idle.id, busy.id]


def test_text_index_scores_equal_direct_scores():
    index, texts = matching.TextIndex(), {"a": "rust sql", "b": "sql", "c": "go", "d": ""}
    for name, text in [("a", "go"), ("gone", "rust"), *texts.items()]:
        index.set_text(name, text)
    index.remove_text("gone")
    scores = zip(texts, matching.score_matches("Rust and SQL tuning", list(texts.values())), strict=True)
    assert index.score_matches("Rust and SQL tuning") == {name: score for name, score in scores if score}
