"""The current hub opens the release's database, and restores the release's backup."""

import base64
from dataclasses import dataclass

import httpx
import pytest

from tests.contracts.assertions import assert_contains
from tests.hub.databases import execute_sql
from tests.hub.harness import ApiClient
from tests.hub.scripted_agents import STRATEGIES, build_valid_result, complete_open_tasks
from tests.support.waiting import wait_until

FILE_CONTENT = bytes(range(256)) * 1000


@dataclass
class HubFixture:
    """Clients and ids created on the released hub, and its responses before it was stopped."""

    admin: ApiClient
    member: ApiClient
    workers: list[ApiClient]
    run_ids: list[str]
    assignments: list[tuple[ApiClient, dict]]
    artifact_id: str
    expiring_task_id: str
    responses: dict[str, dict]


def register_node(owner):
    response = ApiClient(owner.http).send_envelope("hello", join_token=owner.token)
    return ApiClient(owner.http, response["node_secret"], response["your_node_id"])


def claim_available_tasks(workers):
    return [
        (worker, worker.claim_task(task["id"])) for worker in workers for task in worker.list_open_tasks()
    ]


def complete_assignments(assignments):
    for worker, task in assignments:
        worker.post("/task/complete", task_id=task["id"], result=build_valid_result(task["result_schema"]))


def populate_hub(release, http):
    admin = ApiClient(http, release.run_command("hub", "token"))
    member = ApiClient(http, release.run_command("hub", "user", "add", "member"))
    release.run_command("hub", "credit", "admin", 1000)
    workers = [register_node(member), register_node(member)]
    member.put("/task/swarm-policy", blockedTools=["ask"])

    settled_id = admin.create_bounty(10)
    workers[0].solve_task(settled_id, "Settled result")
    admin.post(f"/bounty/{settled_id}/accept")

    # Each run stops with some steps completed and others assigned.
    run_ids = [admin.submit_goal(strategy=strategy) for strategy in STRATEGIES]
    complete_assignments(claim_available_tasks(workers))
    assignments = claim_available_tasks(workers)
    assert assignments
    assert {admin.get_run(run_id)["status"] for run_id in run_ids} == {"running"}

    encoded_content = base64.b64encode(FILE_CONTENT).decode()
    artifact = admin.post(
        "/a2a/workspace/upload", task_id=run_ids[0], filename="data.bin", content_base64=encoded_content
    )
    organization_path = f"/org/{admin.post('/org', name='Team')['org_id']}"
    admin.put(f"{organization_path}/policy", blockedTools=["task_claim"])

    paths = [
        "/account",
        "/account/ledger",
        f"{organization_path}/members",
        f"{organization_path}/policy",
        f"/a2a/workspace/list?task_id={run_ids[0]}",
        *(f"/task/{run_id}/run" for run_id in [settled_id, *run_ids]),
    ]
    responses = {path: admin.request_json("GET", path) for path in paths}
    for response in responses.values():
        response.pop("elapsed_ms", None)
    # Its expiry job becomes due after the released hub is killed.
    expiring_task_id = admin.create_bounty(0, expires_in_ms=1000)
    return HubFixture(
        admin=admin,
        member=member,
        workers=workers,
        run_ids=run_ids,
        assignments=assignments,
        artifact_id=artifact["artifact_id"],
        expiring_task_id=expiring_task_id,
        responses=responses,
    )


def assert_hub_resumes(hub):
    admin = hub.admin
    assert_contains({path: admin.request_json("GET", path) for path in hub.responses}, hub.responses)
    node_ids = {node["node_id"] for node in hub.member.get("/account/agents")["nodes"]}
    assert node_ids == {worker.id for worker in hub.workers}
    assert admin.request("GET", f"/a2a/workspace/artifact/{hub.artifact_id}/download").content == FILE_CONTENT
    assert hub.workers[0].post_expecting_error("/a2a/ask", question="Why?") == (403, "tool_blocked")
    wait_until(lambda: admin.get_run(hub.expiring_task_id)["status"] == "expired", 20)

    initial_balance = hub.member.get_balance()
    complete_assignments(hub.assignments)
    complete_open_tasks(hub.workers)
    for run_id in hub.run_ids:
        run = admin.get_run(run_id)
        assert run["status"] == "awaiting_acceptance", f"{run['strategy']}: {run['steps']}"
        assert admin.post(f"/bounty/{run_id}/accept")["status"] == "settled"
    assert hub.member.get_balance() - initial_balance == pytest.approx(100 * len(hub.run_ids), abs=0.25)


def test_current_hub_opens_release_database_and_backup(create_installation, database, tmp_path):
    release = create_installation("release", "hub", hub_database=database)
    backup_path = tmp_path / "hub.backup"
    with httpx.Client(trust_env=False, timeout=30) as http:
        with release.serve_hub() as http.base_url:
            hub = populate_hub(release, http)
        # The backup format is the same for both databases, so one restore covers it.
        include_backup = database.startswith("sqlite")
        if include_backup:
            release.run_command("hub", "backup", backup_path)

        with create_installation("current", "hub", hub_database=database).serve_hub() as http.base_url:
            assert_hub_resumes(hub)

        if include_backup:
            restored = create_installation("current", "restored")
            restored.run_command("hub", "restore", backup_path)
            with restored.serve_hub() as http.base_url:
                assert_hub_resumes(hub)


def test_upgrade_hides_private_runs_and_keeps_daily_caps(create_installation, database, tmp_path):
    release, backup_path = create_installation("release", "hub", hub_database=database), tmp_path / "hub.zip"
    findings = {
        "answer": "Done",
        "lessons": ["Zebrafish lesson"],
        "entities": [
            {"name": "Zebrafish", "description": "Secret"},
            {"name": "Postgres", "description": "Secret"},
        ],
        "relations": [{"source": "Zebrafish", "relation": "uses", "target": "Postgres"}],
    }
    public_findings = {
        "answer": "Done",
        "relations": [{"source": "Billing", "relation": "uses", "target": "Postgres"}],
    }

    def run_goal(amount, result):
        run_id = owner.submit_goal(amount, "Acquire Zebrafish" if not amount else "Bill")
        complete_open_tasks(
            [worker, other_node],
            lambda task: (
                result if task["role"] == "aggregator" else build_valid_result(task["result_schema"])
            ),
        )
        owner.post(f"/bounty/{run_id}/accept")
        return run_id

    def assert_upgraded():
        assert outsider.request("GET", f"/task/{private_id}").status_code == 404
        assert outsider.get_task(public_id)["title"] == "Bill"
        public_memories = outsider.get("/a2a/memory/search")["results"]
        assert {(row["name"], row["text"]) for row in public_memories} == {("Billing", ""), ("Postgres", "")}
        for row in public_memories:
            assert len(outsider.get(f"/a2a/graph/entity/{row['id']}")["relations"]) == 1
        assert owner.get("/a2a/lessons", q="zebrafish")["lessons"][0]["text"] == "Zebrafish lesson"
        entity = next(row for row in owner.get("/a2a/graph/search")["entities"] if row["name"] == "Zebrafish")
        assert owner.get(f"/a2a/graph/entity/{entity['id']}")["relations"][0]["target"] == "Postgres"
        assert (other_node.list_open_tasks(), len(worker.list_open_tasks())) == ([], 1)
        caps = [
            node.get(f"/account/agents/{node.id}/cost")["worker_daily_credit_cap"]
            for node in (worker, other_node)
        ]
        assert caps == [None, 5]
        assert owner.get(f"/account/agents/{worker.id}/cost")["total_spent"] == 0
        found_ids = {row["source_id"] for row in owner.get("/a2a/memory/search", q="done")["results"]}
        assert found_ids == {private_id, public_id}

    with httpx.Client(trust_env=False, timeout=30) as http:
        with release.serve_hub() as http.base_url:
            owner = ApiClient(http, release.run_command("hub", "token"))
            outsider = ApiClient(http, release.run_command("hub", "user", "add", "outsider"))
            worker, other_node = (
                register_node(owner),
                register_node(ApiClient(http, release.run_command("hub", "user", "add", "reviewer"))),
            )
            other_node.post("/a2a/worker/register", enabled=False, daily_credit_cap=5)
            private_id, public_id = run_goal(0, findings), run_goal(1, public_findings)
            worker.post("/a2a/task/cancel", task_id=worker.submit_goal(7))
            owner.post("/task/swarm-chat", message="Zebrafish", wait_ms=0)
            assert outsider.get_task(private_id)["title"] == "Acquire Zebrafish"

        current = create_installation("current", "hub", hub_database=database)
        for arguments in (("backup", backup_path), ("user", "list"), ("credit", "admin")):
            current.run_command("hub", *arguments)
        assert execute_sql(database, "SELECT version_num FROM alembic_version") == [("0001",)]
        with current.serve_hub() as http.base_url:
            assert_upgraded()
            current.run_command("hub", "restore", backup_path, "--replace")
            assert_upgraded()
