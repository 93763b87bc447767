"""Batch routes and automatically batched requests behave like individual requests."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.hub.api import prefetch
from covey.hub.api.request_batcher import RequestBatcher
from covey.hub.api.routing import RequestContext
from covey.hub.db import tables
from covey.hub.hooks import Hook, load_hooks
from covey.hub.identity.authentication import Credentials, authenticate_caller
from covey.hub.server.routes import ROUTES
from covey.hubclient.client import HubClient
from covey.hubclient.tasks import NewBounty, TaskOutcome


def create_bounties(owner, *bounties):
    created = owner.post("/bounty/create-batch", bounties=[{"title": "Tune", **each} for each in bounties])
    return [each["task_id"] for each in created["bounties"]]


def get_rejections(reply):
    return [(each["task_id"], each["status"], each["error"]) for each in reply["refused"]]


def test_client_creates_claims_and_completes_batches_in_order(hub_server):
    owner, node = hub_server.create_user(100), hub_server.create_node()

    async def run_batches():
        async with (
            HubClient(hub_server.url, owner.token) as poster,
            HubClient(hub_server.url, node.token) as worker,
        ):
            bounties = [NewBounty(title=f"Part {number}\0", amount=10) for number in range(5)]
            ids = await poster.post_many(bounties, once="first")
            assert await poster.post_many(bounties, once="first") == ids
            claimed = await worker.claim_next(3, once="next")
            assert await worker.claim_next(3, once="next") == claimed
            assert [(task.id, task.title) for task in claimed.tasks] == [
                (ids[number], f"Part {number}\ufffd") for number in range(3)
            ]
            assert len((await worker.claim_many(ids)).tasks) == 5
            results = [TaskOutcome(name, result=f"\0 {name}") for name in ids]
            done = await worker.complete_many(results)
            assert await worker.complete_many(results) == done
            return ids

    ids = asyncio.run(run_batches())
    assert [owner.get_task(name)["answer"]["result"] for name in ids] == [f"\0 {name}" for name in ids]
    assert owner.get_balance() == 50
    assert [payload["task_id"] for payload in node.get_event_payloads("task_assigned")] == ids
    assert {job.kind for job in hub_server.find_rows(tables.jobs, subject=ids)} == {"remind_owner"}


def test_batch_creation_is_atomic(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner = hub_server.create_user(100)
    valid_bounty, path = {"title": "Tune", "amount": 60}, "/bounty/create-batch"
    assert owner.post_expecting_error(path, bounties=[valid_bounty, valid_bounty]) == (
        402,
        "insufficient_credits",
    )
    assert owner.post_expecting_error(path, bounties=[{"title": "Tune"}] * 501) == (400, "validation_error")
    reply = owner.request(
        "POST", path, json={"bounties": [valid_bounty, {"title": "Tune", "strategy": "guess"}]}
    )
    assert (reply.status_code, reply.json()["index"]) == (400, 1)
    assert (owner.get_balance(), hub_server.find_rows(tables.runs)) == (100, [])


def test_null_item_fields_are_dropped_but_result_nulls_are_kept(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    node, [task] = hub_server.create_node(), create_bounties(hub_server.admin, {"body": None, "amount": None})
    node.claim_task(task)
    node.post("/task/complete-batch", results=[{"task_id": task, "result": [{"a": None}], "cost": None}])
    assert hub_server.admin.get_task(task)["answer"]["result"] == [{"a": None}]


def test_idempotency_key_with_invalid_characters_replays_response(hub_server):
    for key in ("nul\0", "half\ud83d"):
        body = json.dumps({"title": "Tune", "message_id": key})
        first, again = (
            hub_server.admin.request_json("POST", "/bounty/create", content=body) for _ in range(2)
        )
        assert first == again


def test_batch_item_errors_match_single_request_errors(hub_server):
    owner, org_member, node, other = (
        hub_server.create_user(),
        hub_server.create_user(),
        hub_server.create_node(),
        hub_server.create_node(),
    )
    org_member.post("/org", name="Private")
    hidden = org_member.create_bounty()
    hard, taken, free, late = create_bounties(
        owner, {"min_reputation": 90}, {}, {}, {"expires_in_ms": 60_000}
    )
    other.claim_task(taken)
    requested_ids = [hidden, hard, taken, "nothing", free]
    claimed = node.post("/task/claim-batch", task_ids=requested_ids)
    assert get_rejections(claimed) == [
        (name, *node.post_expecting_error("/task/claim", task_id=name)) for name in requested_ids[:-1]
    ]
    assert claimed["tasks"] == [node.claim_task(free)]
    # The deadline is validated after the claim is written, so the claim must be rolled back.
    claimed = node.post("/task/claim-batch", limit=9, commitment_deadline="never")
    assert get_rejections(claimed) == [(late, 400, "invalid_deadline")]
    assert (owner.get_task(late)["status"], len(node.get_event_payloads("task_assigned"))) == ("open", 1)
    results = [{"task_id": taken, "result": "x"}, *({"task_id": free, "result": text} for text in " ab")]
    done = node.post("/task/complete-batch", results=results)
    assert get_rejections(done) == [(taken, 403, "not_claimer"), (free, 409, "assignment_not_active")]
    assert [receipt["status"] for receipt in done["receipts"]] == ["revision_needed", "completed"]
    assert owner.get_task(free)["answer"]["result"] == "a"


def test_blocked_tool_is_blocked_in_batch(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    node, task = hub_server.create_node(hub_server.admin), hub_server.admin.create_bounty()
    hub_server.hub.run_transaction(
        lambda tx: tables.users.update_row(
            tx, tables.users.find_rows(tx, name="admin")[0], policy={"blockedTools": ["task_claim"]}
        )
    )
    assert get_rejections(node.post("/task/claim-batch", limit=1)) == [(task, 403, "tool_blocked")]


def test_concurrent_batch_claims_are_disjoint(hub_server):
    ids, nodes = (
        create_bounties(hub_server.admin, *[{"amount": 1}] * 40),
        [hub_server.create_node() for _ in range(4)],
    )

    def claim_all(node):
        claimed_ids = []
        while claimed := node.post("/task/claim-batch", limit=3)["tasks"]:
            claimed_ids += [task["id"] for task in claimed]
        return claimed_ids

    with ThreadPoolExecutor(len(nodes)) as pool:
        assert sorted(name for claimed_ids in pool.map(claim_all, nodes) for name in claimed_ids) == ids


# SQLite has only one writer.
@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_batch_does_not_block_on_out_of_order_worker_locks(hub_server):
    low, high = sorted(
        (hub_server.create_worker(domains=[name]) for name in ("rust", "ruby")), key=lambda node: node.id
    )
    skill = {node.id: node.domains[0] for node in hub_server.find_rows(tables.nodes)}

    def set_webhooks(tx):
        for node in tables.nodes.find_rows(tx):
            # The hub never calls this URL.
            tables.nodes.update_row(tx, node, webhook_url="http://127.0.0.1:1/")

    def post_while_low_is_locked(tx):
        tables.nodes.require_row(tx, low.id, lock=True)
        return create_bounties(hub_server.admin, {"title": skill[high.id]}, {"title": skill[low.id]})

    hub_server.hub.run_transaction(set_webhooks)
    ids = hub_server.hub.run_transaction(post_while_low_is_locked)
    hub_server.advance_clock(0)
    assert [hub_server.admin.get_task(name)["claimed_by"] for name in ids] == [high.id, low.id]


def test_order_completion_prefetch_locks_all_workers(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    workers, [task] = (
        [hub_server.create_node(), hub_server.create_node()],
        create_bounties(hub_server.admin, {"execution_mode": "open"}),
    )
    for node in workers:
        node.claim_task(task)

    def get_locked_keys(tx):
        prefetch.prefetch_completions(
            tx, [(authenticate_caller(tx, Credentials(workers[0].token)), {"task_id": task})]
        )
        return tx.unit_of_work.tables["nodes"].locked_keys

    assert hub_server.hub.run_transaction(get_locked_keys) == {(node.id,) for node in workers}


def submit_concurrently(hub_server, route_name, requests, *hooks):
    """Submit `requests` as one batch, and return the result or error code of each."""

    async def submit_all():
        batcher, chain = RequestBatcher(hub_server.hub), [*load_hooks(), *hooks]
        contexts = [
            RequestContext(hub_server.hub, ROUTES, chain, None, Credentials(token), "", "", key)
            for token, key, _ in requests
        ]
        calls = (
            batcher.submit_request(context, ROUTES[route_name], each[2])
            for context, each in zip(contexts, requests, strict=True)
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    return [getattr(outcome, "code", outcome) for outcome in asyncio.run(submit_all())]


def test_batched_requests_succeed_or_fail_independently(hub_server):
    funded_user, underfunded_user, first, second = (
        hub_server.create_user(100),
        hub_server.create_user(1),
        hub_server.create_node(),
        hub_server.create_node(),
    )
    bounty = {"title": "Tune", "amount": 10}
    requests = [
        (funded_user.token, "key", bounty),
        (funded_user.token, "key", bounty),
        ("wrong", None, bounty),
    ]
    created, repeat, *error_codes = submit_concurrently(
        hub_server, "bounty_create", [*requests, (funded_user.token, None, {})]
    )
    assert (repeat["task_id"], error_codes) == (created.task_id, ["node_secret_invalid", "validation_error"])
    overdraft, funded = submit_concurrently(
        hub_server,
        "bounty_create",
        [(underfunded_user.token, None, bounty), (funded_user.token, None, bounty)],
    )
    assert (overdraft, funded_user.get_balance(), underfunded_user.get_balance()) == (
        "insufficient_credits",
        80,
        1,
    )
    claims = [(node.token, None, {"task_id": funded.task_id}) for node in (first, second)]
    won, lost, malformed = submit_concurrently(
        hub_server, "task_claim", [*claims, (second.token, None, {"task_id": [1]})]
    )
    assert (won.claimed_by, lost, malformed) == (first.id, "task_not_open", "validation_error")


def test_unexpected_batch_error_is_logged_before_requests_are_retried(start_sqlite_hub, caplog):
    hub_server = start_sqlite_hub()
    reject_title = """
        CREATE TRIGGER reject_title BEFORE INSERT ON tasks WHEN NEW.title = 'Rejected'
        BEGIN SELECT RAISE(ABORT, 'trigger failed'); END
    """
    hub_server.hub.run_transaction(lambda tx: tx.connection.exec_driver_sql(reject_title))
    owner = hub_server.create_user(1)

    def submit_bounties(*bounties):
        return submit_concurrently(hub_server, "bounty_create", [(owner.token, None, b) for b in bounties])

    assert submit_bounties({"title": "Costly", "amount": 5}, {"title": "Free"})[0] == "insufficient_credits"
    assert caplog.records == []
    _, created = submit_bounties({"title": "Rejected"}, {"title": "Valid"})
    assert owner.get_task(created.task_id)["title"] == "Valid"
    (record,) = caplog.records
    assert (record.action, "trigger failed" in str(record.exc_info[1])) == ("batch_failed", True)


class TaggingHook(Hook):
    """Appends a signal on each call, which reveals a repeated mutation."""

    def before_tool_call(self, call):
        call.input["signals"].append(f"tag{len(call.input['signals'])}")


def test_retried_call_is_modified_and_audited_once(start_sqlite_hub, caplog):
    hub_server = start_sqlite_hub(open_registration=True, registration_credits=10)
    funded_user, underfunded_user = (
        hub_server.anonymous.send_envelope("hello")["node_secret"] for _ in range(2)
    )
    caplog.set_level(logging.INFO, "covey.hub.audit")
    requests = [
        (token, None, {"title": "Tune", "amount": amount, "signals": []})
        for token, amount in ((funded_user, 1), (underfunded_user, 11))
    ]
    created, overdraft = submit_concurrently(hub_server, "bounty_create", requests, TaggingHook())
    assert (hub_server.admin.get_task(created.task_id)["signals"], overdraft) == (
        "tag0",
        "insufficient_credits",
    )
    assert (caplog.text.count("outcome=ok"), caplog.text.count("outcome=uncommitted")) == (1, 3)


def test_batched_claims_respect_max_load(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    worker, ids = hub_server.create_worker(max_load=2), create_bounties(hub_server.admin, {}, {}, {})
    outcomes = submit_concurrently(
        hub_server, "work_claim", [(worker.token, None, {"task_id": name}) for name in ids]
    )
    assert [getattr(each, "status", each) for each in outcomes] == [
        "accepted",
        "accepted",
        "worker_at_capacity",
    ]


def test_request_limits_total_copied_asset_bytes(hub_server, monkeypatch):
    monkeypatch.setattr("covey.hub.runs.results._MAX_COPIED_BYTES", 15_000)
    node, (first, *ids) = hub_server.create_node(), create_bounties(hub_server.admin, *[{}] * 7)
    asset = node.solve_task(first, "x" * 10_000)["asset_id"]
    node.post("/task/claim-batch", task_ids=ids)
    results_by_asset = [{"task_id": name, "asset_id": asset} for name in ids]
    done = node.post(
        "/task/complete-batch", results=[*results_by_asset[:3], {"task_id": ids[3], "result": "inline"}]
    )
    assert get_rejections(done) == [(ids[2], 413, "batch_too_large")]

    messages = [{"id": str(n), "type": "task_complete", "payload": results_by_asset[n]} for n in (2, 4, 5)]
    *_, last = node.post("/a2a/mailbox/outbound", messages=messages)["results"]
    assert (last["error"], "terminal" in last) == ("batch_too_large", False)
    assert node.post("/a2a/mailbox/outbound", messages=messages[2:])["results"][0]["status"] == "accepted"
    assert hub_server.admin.get_task(ids[5])["answer"]["result"] == "x" * 10_000


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_persistent_deadlock_fails_only_its_own_request(hub_server):
    always_deadlock = """
        CREATE FUNCTION deadlock() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE deadlock_detected; END';
        CREATE TRIGGER stuck BEFORE INSERT ON tasks FOR EACH ROW
        WHEN (NEW.title = 'Stuck') EXECUTE FUNCTION deadlock()
    """
    hub_server.hub.run_transaction(lambda tx: tx.connection.exec_driver_sql(always_deadlock))
    owner = hub_server.create_user()
    requests = [(owner.token, None, {"title": title, "amount": 1}) for title in ("Stuck", "Fine")]
    stuck, fine = submit_concurrently(hub_server, "bounty_create", requests)
    assert stuck == "store_unavailable"
    assert (owner.get_task(fine.task_id)["title"], owner.get_balance()) == ("Fine", 999)
