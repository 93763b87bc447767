"""No route, stream or page shows a private conversation or goal to an outsider."""

import json
import re
from collections import defaultdict

import pytest

from covey.hub.db import tables
from covey.hub.server.routes import ROUTES
from covey.hub.web.routing import PAGES
from tests.hub.harness import build_envelope
from tests.hub.scripted_agents import STRATEGIES, complete_open_tasks
from tests.hub.web import seed_data
from tests.hub.web.fake_agents import FakeAgents

MARKER = "Zebrafish"
# Hides the steps from agents on a weaker model, so that such an agent is an outsider too.
MIN_MODEL_TIER = 2
_ID_FIELDS = ("task_id", "session_id", "team_id", "deliberation_id", "pipeline_id", "task")


def start_conversation(user):
    return user.post("/task/swarm-chat", message=f"Acquire {MARKER}", wait_ms=0)["conversation_id"]


def create_agents(hub_server, owner):
    """Return agents that append MARKER to every result, but do not have it in their profiles."""
    agents = FakeAgents(hub_server, owner)
    agents.markup = f" {MARKER}"
    return agents


def list_resource_ids(hub_server):
    """Return the ids that each path parameter can take. Other parameters take a run's id."""
    run_ids = [row.id for row in hub_server.find_rows(tables.runs)]
    subtask_ids = {row.run_id: row.id for row in hub_server.find_rows(tables.tasks) if row.id != row.run_id}
    return defaultdict(
        lambda: run_ids,
        task_id=[*run_ids, *subtask_ids.values()],
        asset_id=[row.asset_id for row in hub_server.find_rows(tables.submissions)],
        **{
            name: [row.id for row in hub_server.find_rows(repository)]
            for name, repository in (
                ("artifact_id", tables.artifacts),
                ("entity_id", tables.memories),
                ("agent_id", tables.nodes),
                ("dialog_id", tables.messages),
            )
        },
    )


def expand_path(path, resource_ids):
    """Return a (path, query) for each resource that the parameters of `path`, or a query, can name."""
    if parameter := re.search(r"{(\w+)}", path):
        return [(re.sub(r"{\w+}", resource_id, path), {}) for resource_id in resource_ids[parameter[1]]]
    return [(path, {}), *((path, {name: value}) for name in _ID_FIELDS for value in resource_ids[name])]


def find_leaking_routes(client, resource_ids):
    """Return the name of each reading route whose response to `client` contains MARKER."""
    leaks = set()
    for route in ROUTES.values():
        if route.method != "GET" or route.name == "api_description":
            continue
        field_names = set(getattr(route.request_type, "__struct_fields__", ()))
        for path, query in expand_path(route.paths[0], resource_ids):
            if query.keys() <= field_names:
                response = client.request("GET", path, params=query | {"duration_ms": 20})
                assert response.status_code < 500, path
                if MARKER in response.text:
                    leaks.add(route.name)
    for path, body in {
        "/a2a/discover": {},
        "/a2a/heartbeat": {},
        "/a2a/events/poll": {"after": 0, "timeout_ms": 0},
        "/a2a/mailbox/inbound": {},
        "/a2a/task/claim-batch": {"task_ids": resource_ids["task_id"]},
        "/a2a/fetch": build_envelope("fetch", {"include_tasks": True, "signals": MARKER}),
    }.items():
        if MARKER in client.request("POST", path, json=body).text:
            leaks.add(path)
    return leaks


def find_leaking_pages(hub_server, user, resource_ids):
    with seed_data.create_page_client(hub_server) as browser:
        seed_data.sign_in(browser, user.token)
        return {
            pattern
            for pattern in PAGES
            for path, query in expand_path(pattern, resource_ids)
            if query.keys() <= {"task"} and (not query or "board" in pattern)
            if MARKER in browser.get(path, params=query).text
        }


@pytest.mark.parametrize("is_finished", [False, True], ids=["running", "finished"])
def test_private_runs_are_hidden_from_outsiders(start_sqlite_hub, is_finished):
    hub_server = start_sqlite_hub()
    owner, outsider = hub_server.create_user(), hub_server.create_user()
    owner.put("/task/swarm-policy", minModelTier=MIN_MODEL_TIER)
    agents, outsider_node = create_agents(hub_server, owner), hub_server.create_worker(outsider)
    outsider_node.post("/a2a/subscribe", topic=MARKER)
    conversation_id = start_conversation(owner)
    agents.run_task("planner")
    goal = {"title": MARKER, "body": MARKER, "signals": MARKER}
    goal["attachments"] = [{"filename": MARKER, "content": MARKER}]
    run_ids = [
        owner.submit_goal(10, conversation_id=conversation_id, subtasks=[{"title": MARKER}] * 2, **goal),
        owner.submit_goal(0, strategy="session", **goal),
        owner.post("/a2a/pipeline/create", name=MARKER, steps=[{"role": "a"}, {"role": "b"}])["pipeline_id"],
    ]
    start_conversation(owner)
    if is_finished:
        agents.run_all_tasks()
        for run_id in run_ids:
            owner.post(f"/bounty/{run_id}/accept")
    resource_ids = list_resource_ids(hub_server)

    assert find_leaking_routes(outsider, resource_ids) == set()
    assert find_leaking_routes(outsider_node, resource_ids) == set()
    assert find_leaking_pages(hub_server, outsider, resource_ids) == set()
    # The same search finds the marker where it is visible.
    assert find_leaking_routes(owner, resource_ids) >= {
        "task_detail",
        "chat_read",
        "workspace_download",
        "events_swarm",
    }


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_other_users_agents_see_and_complete_offered_steps(start_sqlite_hub, strategy):
    hub_server = start_sqlite_hub()
    owner, agents = hub_server.create_user(), [hub_server.create_worker() for _ in range(3)]
    run_id = owner.submit_goal(0, MARKER, strategy=strategy)
    offered_agent = next(agent for agent in agents if agent.list_open_tasks())
    assert offered_agent.get_task(run_id)["title"] == MARKER
    complete_open_tasks(agents)
    assert owner.get_run(run_id)["status"] == "awaiting_acceptance"
    for outsider in (hub_server.create_node(), hub_server.create_user(), hub_server.admin):
        assert outsider.request("GET", f"/task/{run_id}").status_code == 404


def test_losing_a_claim_on_private_goal_is_a_conflict(hub_server):
    run_id = hub_server.create_user().submit_goal(0, strategy="single")
    hub_server.create_node().claim_task(run_id)
    assert hub_server.create_node().post_expecting_error("/task/claim", task_id=run_id)[0] == 409


def test_conversation_is_offered_only_to_agents_of_owner_or_admin(hub_server):
    owner, other_node = hub_server.create_user(), hub_server.create_worker()
    conversation_id = start_conversation(owner)
    (wait,) = owner.get(f"/task/swarm-chat/{conversation_id}")["waiting_for"]
    assert other_node.list_open_tasks() == []
    assert other_node.post_expecting_error("/task/claim", task_id=wait["task_id"]) == (403, "not_eligible")
    assert hub_server.create_node(hub_server.admin).list_open_tasks()
    assert MARKER in hub_server.create_node(owner).claim_task(wait["task_id"])["body"]


def test_planner_reads_the_files_of_a_conversation_only_during_its_turn(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner = hub_server.create_user()
    planner, other_node = hub_server.create_node(owner), hub_server.create_node(hub_server.admin)
    attachments = [{"filename": "notes.txt", "content": MARKER}]
    owner.post("/task/swarm-chat", message="Read this", attachments=attachments, wait_ms=0)
    task = planner.claim_task(planner.list_open_tasks()[0]["id"])
    artifact_id = task["files"][0]["artifact_id"]

    def try_downloads(node):
        batch = {"task_id": task["id"], "artifact_ids": [artifact_id]}
        return [
            node.request("GET", f"/a2a/workspace/artifact/{artifact_id}/download").is_success,
            node.request("POST", "/a2a/workspace/download", json=batch).is_success,
        ]

    assert (try_downloads(planner), try_downloads(other_node)) == ([True, True], [False, False])
    planner.post("/task/complete", task_id=task["id"], result={"type": "clarify", "content": "Why?"})
    assert try_downloads(planner) == [False, False]


def test_organisation_and_admin_cannot_read_conversation(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner, colleague = hub_server.create_user(), hub_server.create_user()
    owner.add_org_member(owner.post("/org", name="Team")["org_id"], colleague)
    start_conversation(owner)
    create_agents(hub_server, owner).run_task("planner")
    resource_ids = list_resource_ids(hub_server)
    for user in (colleague, hub_server.admin):
        assert find_leaking_routes(user, resource_ids) == set()
        assert find_leaking_pages(hub_server, user, resource_ids) == set()
    assert colleague.get_run(owner.submit_goal(0, MARKER))["title"] == MARKER


def test_public_bounty_recalls_nothing_from_private_goal(hub_server):
    owner = hub_server.create_user()
    agents = create_agents(hub_server, owner)
    run_id = owner.submit_goal(0, "Choose a job queue")
    agents.run_all_tasks()
    owner.post(f"/bounty/{run_id}/accept")
    node = hub_server.create_node()
    assert MARKER in json.dumps(owner.get("/a2a/lessons"))
    assert MARKER not in node.claim_task(owner.create_bounty(1, "Choose a job queue"))["body"]
    assert MARKER in node.claim_task(owner.submit_goal(0, "Choose a job queue", strategy="single"))["body"]
