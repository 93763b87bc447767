import hashlib
import hmac
import http.server
import json
import queue
import threading

import pytest

from covey.hub.core import webhooks
from covey.hub.db import counters, tables
from tests.hub.harness import build_envelope


@pytest.fixture
def webhook_server():
    """A webhook receiver on loopback. `statuses` holds its next response codes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.put(
                (self.path, self.headers, self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.statuses, server.url = (
            queue.Queue(),
            [],
            f"http://127.0.0.1:{server.server_port}",
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_swarm_order_pays_fee_commission_and_speed_weighted_shares(hub_server):
    provider, fast, slow = hub_server.create_node(), hub_server.create_worker(), hub_server.create_worker()
    task = hub_server.admin.create_bounty(100, execution_mode="swarm", provider_node_id=provider.id)
    first, second = (node.post("/a2a/work/claim", task_id=task)["id"] for node in (fast, slow))
    fast.post("/a2a/work/complete", assignment_id=first, result="a")
    hub_server.advance_clock(16)
    assert fast.get_earnings() == 0
    slow.post("/a2a/work/complete", assignment_id=second, result="b")
    assert [row["amount"] for row in hub_server.admin.get_task(task)["payouts"]] == [
        30,
        10,
        32.72,
        27.27,
        0.01,
    ]


def test_provider_has_priority_over_other_workers(hub_server):
    provider, other = hub_server.create_worker(), hub_server.create_worker()
    exclusive_task, first = (
        hub_server.admin.create_bounty(execution_mode=m, provider_node_id=provider.id)
        for m in ("exclusive", "open")
    )
    assert other.get("/a2a/work/available")["tasks"] == []
    hub_server.advance_clock(11)
    assert [row["id"] for row in other.post("/a2a/heartbeat")["available_work"]] == [first]
    provider.solve_task(exclusive_task)
    assert provider.get_earnings() == 70


def test_daily_cap_of_zero_allows_no_spending(hub_server):
    owner = hub_server.create_user()
    node = hub_server.create_node(owner)
    owner.post("/a2a/worker/register", node_id=node.id, daily_credit_cap=0)
    assert node.post_expecting_error("/a2a/ask", question="Why?", amount=0.01) == (409, "daily_cap_reached")
    for change in ({"daily_credit_cap": 1}, {"remove_daily_credit_cap": True}):
        assert node.post_expecting_error("/a2a/worker/register", **change) == (403, "not_owner")
    owner.post("/a2a/worker/register", node_id=node.id, daily_credit_cap=None)
    assert owner.get(f"/account/agents/{node.id}/cost")["worker_daily_credit_cap"] == 0
    owner.post("/a2a/worker/register", node_id=node.id, remove_daily_credit_cap=True)
    node.post("/a2a/ask", question="Why?", amount=400)
    assert owner.get_balance() == 600


def test_claims_require_opt_in_capacity_and_daily_budget(hub_server):
    owner = hub_server.create_user()
    node, one, two = hub_server.create_node(owner), owner.create_bounty(1), owner.create_bounty(1)
    assert node.post_expecting_error("/a2a/work/claim", task_id=one) == (403, "worker_not_enabled")
    node.post("/a2a/worker/register", daily_credit_cap=5)
    assignment = node.post("/a2a/work/claim", task_id=one)["id"]
    assert node.post_expecting_error("/a2a/work/claim", task_id=two) == (409, "worker_at_capacity")
    node.post("/a2a/work/complete", assignment_id=assignment, result="x", cost=5)
    assert node.post_expecting_error("/a2a/work/claim", task_id=two) == (409, "daily_cap_reached")
    hub_server.advance_clock(24 * 60)
    assert node.post("/a2a/heartbeat")["available_work"]
    owner.post("/a2a/worker/register", node_id=node.id, enabled=False)
    assert not node.post("/a2a/heartbeat", meta={"worker_enabled": True})["available_work"]


def test_four_timeouts_fail_and_refund_task(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_worker()
    task = owner.create_bounty()
    for failovers in range(4):
        assignment = node.post("/a2a/work/claim", task_id=task)
        assert assignment["task"]["metadata"] == {"failoverRetries": failovers}
        hub_server.advance_clock(31)
        assert (
            node.post_expecting_error("/a2a/work/complete", assignment_id=assignment["id"], result="x")[1]
            == "assignment_not_active"
        )
    assert (owner.get_task(task)["phase"], owner.get_balance()) == ("failed", 1000)


def test_pushes_are_signed_retried_and_fail_over_to_a_standby(start_hub, webhook_server):
    hub_server = start_hub(webhook_networks=("127.0.0.1",))
    best, standby = (
        hub_server.create_worker(domains=[d], webhook_url=f"{webhook_server.url}/{d}") for d in ("sql", "css")
    )
    webhook_server.statuses = [503]
    task = hub_server.admin.create_bounty(signals="sql")
    (path, headers, body), retried = (
        webhook_server.received.get(timeout=10),
        webhook_server.received.get(timeout=10),
    )
    assert (path, json.loads(body)["type"], retried[2]) == ("/sql", "work_assigned", body)
    key = hashlib.sha256(best.token.encode()).hexdigest().encode()
    signed = hmac.new(key, headers["x-covey-timestamp"].encode() + b"." + body, "sha256").hexdigest()
    assert headers["x-covey-signature"] == f"sha256={signed}"
    best.post("/a2a/work/fail", assignment_id=json.loads(body)["payload"]["assignment_id"])
    (assignment,) = standby.get("/a2a/work/my")["assignments"]
    assert (assignment["task_id"], assignment["status"]) == (task, "pending")
    assert standby.post("/a2a/work/accept", assignment_id=assignment["id"])["status"] == "accepted"
    standby.post("/a2a/heartbeat")
    assert standby.get("/a2a/work/my")["assignments"][0]["status"] == "in_progress"


def test_unlisted_loopback_webhook_is_never_called(hub_server, webhook_server):
    assert (
        hub_server.anonymous.post_expecting_error(
            "/a2a/hello", **build_envelope("hello", {"webhook_url": webhook_server.url})
        )[0]
        == 400
    )
    # Simulate a name that resolves to loopback, or a network that the operator has since removed from the
    # list.
    node = hub_server.create_node()
    hub_server.hub.run_transaction(
        lambda tx: tables.nodes.update_row(
            tx, tables.nodes.require_row(tx, node.id), webhook_url=webhook_server.url
        )
    )
    node.claim_task(hub_server.admin.create_bounty())
    for _ in range(5000):
        if not hub_server.find_rows(tables.jobs, queue="webhooks"):
            break
    assert (hub_server.find_rows(tables.jobs, queue="webhooks"), webhook_server.received.qsize()) == ([], 0)


def test_webhook_address_check_rejects_private_networks():
    private = (
        "127.0.0.1 10.0.0.1 192.168.1.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 ::ffff:10.0.0.1"
    )
    assert not any(
        webhooks.is_address_permitted(address, []) for address in [*private.split(), "64:ff9b::a00:1"]
    )
    assert webhooks.is_address_permitted("93.184.216.34", [])
    assert webhooks.is_address_permitted("10.1.2.3", ["10.1.0.0/16"])


def test_next_task_is_pushed_when_worker_has_capacity(start_hub, webhook_server):
    hub_server = start_hub(webhook_networks=("127.0.0.1",))
    worker = hub_server.create_worker(webhook_url=webhook_server.url)
    first, second = hub_server.admin.create_bounty(), hub_server.admin.create_bounty()
    assert hub_server.admin.get_task(second)["status"] == "open"
    worker.post("/task/complete", task_id=first, result="x")
    hub_server.advance_clock(0)
    assert hub_server.admin.get_task(second)["claimed_by"] == worker.id


def test_unreliable_worker_is_removed_from_pool(hub_server):
    worker = hub_server.create_worker()
    hub_server.hub.run_transaction(lambda tx: counters.increment_counter(tx, "lapsed", worker.id, 30))
    task = hub_server.admin.create_bounty()
    worker.post("/a2a/work/fail", assignment_id=worker.claim_task(task)["assignment_id"])
    assert worker.post_expecting_error("/a2a/worker/register") == (403, "worker_not_enabled")


def test_assignment_expires_after_last_renewal_by_its_own_node(hub_server):
    task_id = hub_server.create_user().create_bounty()
    assignee, other_node = hub_server.create_node(), hub_server.create_node()
    assignment_id = assignee.claim_task(task_id)["assignment_id"]
    hub_server.advance_clock(20)
    assignee.post("/a2a/heartbeat", working_on=[assignment_id])
    hub_server.advance_clock(20)
    other_node.post("/a2a/heartbeat", working_on=[assignment_id])
    assert other_node.get_task(task_id)["claimed_by"] == assignee.id

    hub_server.advance_clock(11)
    assert other_node.get_task(task_id)["claimed_by"] is None
