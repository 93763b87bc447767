"""What an owner or an admin can change: agents, organisations, users and policy."""

import pytest

from covey.hub.db.tables import idempotency_records
from tests.hub.harness import ApiClient


def test_only_nodes_that_take_work_are_online(hub_server):
    owner = hub_server.admin
    machine, killed_worker = hub_server.create_node(owner, takes_work=False), hub_server.create_node(owner)
    killed_worker.post("/a2a/worker/register", max_silence_ms=120_000)

    def list_online_ids():
        results = owner.get("/a2a/directory/search", online_only=True)["results"]
        online_ids = [node["node_id"] for node in owner.get("/account/agents")["nodes"] if node["online"]]
        assert [row["nodeId"] for row in results] == online_ids
        assert owner.get("/a2a/stats")["online_nodes"] == len(online_ids)
        return online_ids

    assert list_online_ids() == [killed_worker.id]
    for minutes in (2.1, 0.3):
        hub_server.advance_clock(minutes)
    machine.post("/a2a/heartbeat")
    assert list_online_ids() == []


def test_owner_settings_outlast_a_worker_restart(hub_server):
    owner = hub_server.create_user()
    worker, other_worker = (hub_server.create_worker(owner, max_load=5) for _ in range(2))
    owner.post("/a2a/worker/register", node_id=other_worker.id, max_load=2)
    assert other_worker.post("/a2a/worker/register", max_load=5)["worker_max_load"] == 2

    settings_path = f"/account/agents/{worker.id}"
    owner.put(settings_path, max_load=1)
    worker.post("/a2a/worker/register", enabled=False, max_load=5)
    owner.put(settings_path, daily_credit_cap=7)
    worker.post("/a2a/heartbeat", meta={"max_load": 5})
    reply = worker.post("/a2a/worker/register", max_load=5)
    assert (reply["worker_enabled"], reply["worker_max_load"]) == (True, 1)

    owner.put(settings_path, in_pool=False)
    owner.put(settings_path, remove_daily_credit_cap=True)
    assert worker.post_expecting_error("/a2a/worker/register") == (403, "worker_not_enabled")


def test_removed_node_loses_its_tasks_and_is_still_paid(hub_server):
    owner, poster = hub_server.create_user(0), hub_server.create_user()
    node, finished_task, held_task = hub_server.create_worker(owner), *map(poster.create_bounty, (30, 5))
    node.solve_task(finished_task)
    node.claim_task(held_task)
    owner.request_json("DELETE", f"/account/agents/{node.id}")

    assert node.post_expecting_error("/a2a/heartbeat") == (403, "node_removed")
    assert owner.post_expecting_error("/task/claim", node_id=node.id, task_id=held_task)[1] == "node_removed"
    assert (owner.get("/account/agents")["nodes"], poster.get("/a2a/directory")["results"]) == ([], [])
    task = poster.get_task(held_task)
    assert (task["status"], task["metadata"]) == ("open", {"failoverRetries": 0})
    poster.post(f"/bounty/{finished_task}/accept")
    assert owner.get_balance() == 30


def test_inviting_a_member_again_keeps_their_role(hub_server):
    owner, admin = hub_server.create_user(), hub_server.create_user()
    org_id = owner.post("/org", name="Team")["org_id"]
    owner.add_org_member(org_id, admin, "admin")
    for path, fields in (("members", {}), ("invitations", {"role": "member"})):
        error = owner.post_expecting_error(f"/org/{org_id}/{path}", user_id=admin.id, **fields)
        assert error == (409, "already_member")
    assert admin.get(f"/org/{org_id}")["role"] == "admin"


def test_org_is_renamed_and_deleted_once_its_runs_have_ended(hub_server):
    owner, admin = hub_server.create_user(), hub_server.create_user()
    path = f"/org/{(org_id := owner.post('/org', name='Trial')['org_id'])}"
    owner.add_org_member(org_id, admin, "admin")
    assert admin.put(path, name=" Team ")["name"] == "Team"
    owner.put(f"{path}/policy", maxFailoverRetries=0)
    node, task = hub_server.create_node(admin), admin.submit_goal(10, strategy="single")
    admin.post("/task/swarm-chat", message="A draft", wait_ms=0)
    assert admin.request("DELETE", path).status_code == 403
    assert owner.request("DELETE", path).json()["error"] == "org_in_use"

    node.post("/a2a/work/fail", assignment_id=node.claim_task(task)["assignment_id"])
    owner.request_json("DELETE", path)
    assert (admin.get("/org")["orgs"], admin.get("/task/swarm-chat")["tasks"]) == ([], [])
    assert (admin.get_run(task)["can_retry"], owner.request("GET", f"/task/{task}").status_code) == (
        False,
        404,
    )
    assert admin.get_task(admin.create_bounty(1))["org_id"] is None


def test_admin_adds_a_user_and_the_token_is_not_stored(hub_server):
    fields = {"json": {"name": "Ada", "credits": 25}, "headers": {"idempotency-key": "first"}}
    assert hub_server.create_user().request("POST", "/admin/users", **fields).status_code == 403
    user = ApiClient(
        hub_server.http, hub_server.admin.request_json("POST", "/admin/users", **fields)["token"]
    )
    account = user.get("/account")
    assert (account["name"], account["is_admin"], account["credit_balance"]) == ("ada", False, 25)
    assert account in hub_server.admin.get("/admin/users")["users"]
    assert hub_server.find_rows(idempotency_records) == []


@pytest.mark.parametrize(
    ("route", "fields", "field", "fix"),
    [
        (
            "PUT /task/swarm-policy",
            {"qualityThreshold": 150},
            "qualityThreshold",
            "Enter a number of at most 100.",
        ),
        (
            "PUT /task/swarm-policy",
            {"blockedTools": ["task_clam"]},
            "blockedTools",
            "Did you mean task_claim",
        ),
        ("POST /task/swarm-chat", {"message": " "}, "message", "Give it a value."),
        ("POST /task/swarm-chat", {}, "message", "Give it a value."),
        (
            "POST /task/swarm-submit",
            {"title": "x", "subtasks": [{"title": "x" * 501}]},
            "subtasks[0].title",
            "Use at most 500 characters.",
        ),
    ],
)
def test_validation_error_names_its_field(start_sqlite_hub, route, fields, field, fix):
    body = start_sqlite_hub().admin.request(*route.split(), json=fields).json()
    assert (body["field"], body["correction"]["fix"][: len(fix)]) == (field, fix)
