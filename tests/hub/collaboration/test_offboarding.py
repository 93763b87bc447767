"""Unresponsive machines, removed members and expired tokens."""

from covey.hub.db import tables
from covey.hub.identity import users
from tests.hub.harness import ApiClient, build_bundle, build_envelope
from tests.hub.scripted_agents import complete_next_task


def test_unresponsive_node_loses_work_except_during_hub_outage(hub_server):
    unresponsive, other, task = (
        hub_server.create_node(),
        hub_server.create_worker(),
        hub_server.admin.create_bounty(),
    )
    unresponsive.post("/a2a/worker/register", max_silence_ms=120_000)
    unresponsive.claim_task(task)
    # The last interval simulates a hub outage.
    for minutes in (1.5, 1.5, 10):
        hub_server.advance_clock(minutes)
        unresponsive.post("/a2a/heartbeat")
    hub_server.advance_clock(0.3)
    hub_server.advance_clock(2)
    assert hub_server.admin.get_task(task)["claimed_by"] == unresponsive.id

    other.post("/a2a/heartbeat")
    hub_server.advance_clock(0.3)
    assert other.claim_task(task)["metadata"] == {"failoverRetries": 1}
    assert [payload["reason"] for payload in unresponsive.get_event_payloads("subtask_failover")] == [
        "Its machine stopped answering."
    ]
    assert unresponsive.get_event_payloads("presumed_gone") == [{}]
    assert hub_server.admin.get_run(hub_server.admin.submit_goal(strategy="diverge"))["strategy"] == "single"


def test_removed_member_receives_no_past_or_future_org_events(hub_server):
    owner, removed_user = hub_server.create_user(), hub_server.create_user()
    org = owner.post("/org", name="Org")["org_id"]
    owner.add_org_member(org, removed_user)
    member_node, removed_node = hub_server.create_node(owner), hub_server.create_worker(removed_user)
    removed_node.post("/a2a/subscribe", topic="Topsecret")
    session = member_node.post("/a2a/session/create", title="Topsecret", invite_node_ids=[removed_node.id])[
        "session_id"
    ]
    removed_node.post("/a2a/session/join", session_id=session)
    member_node.post("/a2a/session/message", session_id=session, payload="Topsecret")
    member_node.send_envelope("publish", assets=build_bundle("Topsecret"))
    owner.create_bounty(title="Topsecret")
    owner.create_bounty(title="For all", org_id="public")
    hub_server.advance_clock(0)
    assert removed_node.get_event_payloads("knowledge_update")

    owner.request_json("DELETE", f"/org/{org}/members/{removed_user.id}")
    member_node.post("/a2a/session/message", session_id=session, payload="Topsecret")
    private_message = {
        "dialog_type": "agree",
        "content": {"reasoning": "Topsecret"},
        "to_node_id": removed_node.id,
    }
    assert member_node.post_expecting_error("/a2a/dialog", session_id=session, **private_message) == (
        404,
        "node_not_found",
    )
    for replay in (
        str(removed_node.post("/a2a/events/poll", timeout_ms=0, after=0)),
        str(removed_node.post("/a2a/mailbox/inbound", cursor=0)),
        str(removed_node.post("/a2a/heartbeat")),
        removed_node.request("GET", f"/events/agent/{removed_node.id}?after=0&duration_ms=0").text,
    ):
        assert ("For all" in replay, "Topsecret" in replay, session in replay) == (True, False, False)
    assert member_node.get("/a2a/session/list")["sessions"][0]["participants"] == [member_node.id]
    assert member_node.get_event_payloads("team_member_joined")


def test_seat_token_outlives_join_token_until_revoked(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner = hub_server.create_user()
    user = hub_server.find_rows(tables.users, id=owner.id)[0]
    token = hub_server.hub.run_transaction(
        lambda tx: users.issue_token(tx, user, "join", tx.now + 60_000, uses=1)
    )
    seat_token = hub_server.anonymous.post("/a2a/machine/join", join_token=token)["seat_token"]
    for used in (token, seat_token):
        assert hub_server.anonymous.post_expecting_error("/a2a/machine/join", join_token=used) == (
            403,
            "join_token_invalid",
        )
    hub_server.advance_clock(2)
    joined = {
        hub_server.anonymous.send_envelope("hello", join_token=seat_token)["your_node_id"] for _ in range(2)
    }
    assert {node["node_id"] for node in owner.get("/account/agents")["nodes"]} == joined
    assert ApiClient(hub_server.http, seat_token).request("GET", "/account").status_code == 403

    hub_server.hub.run_transaction(lambda tx: users.revoke_tokens(tx, user, "join"))
    late = build_envelope("hello", {"join_token": seat_token})
    assert hub_server.anonymous.post_expecting_error("/a2a/hello", **late) == (403, "join_token_invalid")


def test_owner_pays_for_completed_steps_when_own_agent_fails_run(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    for is_own, final_status, paid in ((True, "failed", 80), (True, "expired", 80), (False, "failed", 0)):
        owner, builder = hub_server.create_user(), hub_server.create_node()
        owner.put("/task/swarm-policy", maxFailoverRetries=0 if final_status == "failed" else 1)
        merger = hub_server.create_node(owner if is_own else None)
        task = owner.submit_goal(subtasks=[{"title": "All"}])
        complete_next_task(builder)
        complete_next_task(merger)
        merger.post("/a2a/work/fail", assignment_id=merger.claim_task(f"{task}-merge")["assignment_id"])
        hub_server.advance_clock(8 * 24 * 60)
        assert (owner.get_run(task)["status"], builder.get_earnings()) == (final_status, paid)


def test_work_is_expected_only_while_a_run_can_progress(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    builder, idle = hub_server.create_worker(), hub_server.create_worker()

    def is_work_expected():
        return idle.get("/a2a/work/outlook")["is_work_coming"]

    builder.solve_task(hub_server.admin.create_bounty())
    assert not is_work_expected()
    task = hub_server.admin.submit_goal(confirm_plan=True)
    builder.claim_task(f"{task}-plan")
    assert is_work_expected()
    builder.solve_task(f"{task}-plan", {"subtasks": [{"title": "A", "body": ""}, {"title": "B", "body": ""}]})
    assert not is_work_expected()
    hub_server.admin.post(f"/task/{task}/plan")
    assert is_work_expected()
    hub_server.admin.post("/a2a/task/cancel", task_id=task)
    hub_server.admin.put("/task/swarm-policy", minModelTier=5)
    hub_server.admin.submit_goal()
    assert not is_work_expected()
