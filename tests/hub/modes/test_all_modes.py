"""Properties of every mode, for agents that only claim and complete tasks."""

import contextlib
import os
import subprocess

import httpx2
import pytest

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.server.assembly import create_hub
from tests.hub.harness import HubHarness
from tests.hub.scripted_agents import STRATEGIES, build_valid_result, complete_next_task, complete_open_tasks
from tests.support.programs import COVEY_EXECUTABLE


def test_mode_survives_expired_rework_and_pays_full_bounty(hub_server):
    for strategy in STRATEGIES:
        owner, fake_agents = hub_server.create_user(), [hub_server.create_node() for _ in range(3)]
        task = owner.submit_goal(strategy=strategy)
        while owner.get_run(task)["status"] == "running":
            complete_open_tasks(fake_agents) or hub_server.advance_clock(1)
        owner.post(f"/bounty/{task}/reject", feedback="Again")
        hub_server.advance_clock(8 * 24 * 60)
        owner.post(f"/bounty/{task}/reject", feedback="Again")
        while not (rework_tasks := complete_open_tasks(fake_agents)):
            hub_server.advance_clock(1)
        assert [step["feedback"] for step in rework_tasks if step["role"] != "reviewer"] == ["Again"]
        owner.post(f"/bounty/{task}/accept")
        run = owner.get_run(task)
        assert (run["strategy"], run["status"]) == (strategy, "settled")
        assert run["answer"] in ("answer", "some work")
        assert sum(node.get_earnings() for node in fake_agents) == pytest.approx(100, abs=0.05)
        hub_server.advance_clock(16)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_mode_tolerates_unresponsive_agent_and_invalid_results(start_sqlite_hub, strategy):
    hub_server = start_sqlite_hub()
    owner, reliable, unresponsive, malformed = (
        hub_server.create_user(),
        *(hub_server.create_node() for _ in range(3)),
    )
    task, expired_roles = owner.submit_goal(strategy=strategy), set()
    for _ in range(40):
        claimed = [row for row in unresponsive.list_open_tasks() if row["role"] not in expired_roles][:1]
        for row in claimed:
            expired_roles.add(unresponsive.claim_task(row["id"])["role"])
        for row in malformed.list_open_tasks():
            if (
                row["result_schema"]
                and malformed.request("POST", "/task/claim", json={"task_id": row["id"]}).is_success
            ):
                replies = [malformed.post("/task/complete", task_id=row["id"], result=[n]) for n in range(3)]
                assert [reply["rounds_left"] for reply in replies] == [2, 1, 0]
        if claimed or not complete_next_task(reliable):
            hub_server.advance_clock(31 if claimed else 6)
        for row in claimed:
            assert (
                unresponsive.post_expecting_error("/task/complete", task_id=row["id"], result="late")[0]
                == 409
            )
        for node in (reliable, unresponsive, malformed):
            node.post("/a2a/heartbeat")
        if (run := owner.get_run(task))["status"] != "running":
            break
    assert expired_roles
    # No agent responded for a whole round.
    if run["status"] == "failed":
        assert (strategy, owner.get_balance()) == ("deliberation", 1000)
    else:
        owner.post(f"/bounty/{task}/accept")
        assert (reliable.get_earnings() > 0, unresponsive.get_earnings(), malformed.get_earnings()) == (
            True,
            0,
            0,
        )


def test_run_fails_with_reason_and_refund_when_all_workers_fail(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner, fake_agents = hub_server.create_user(), [hub_server.create_node(), hub_server.create_node()]
    owner.put("/task/swarm-policy", maxFailoverRetries=1)
    for strategy in STRATEGIES:
        task = owner.submit_goal(strategy=strategy)
        while offers := [(node, row) for node in fake_agents for row in node.list_open_tasks()]:
            node, row = offers[0]
            node.post("/a2a/work/fail", assignment_id=node.claim_task(row["id"])["assignment_id"])
        run = owner.get_run(task)
        assert (run["status"], bool(run["failure"]), owner.get_balance()) == ("failed", True, 1000)


def test_every_mode_completes_when_hub_is_killed_after_each_step(tmp_path):
    """The modes run concurrently. Each hub process accepts one step's results and assigns the next step."""
    hub = create_hub(StateDirectory(tmp_path), HubSettings())
    environment = os.environ | {"COVEY_CONFIG_DIR": os.fspath(tmp_path), "COVEY_HUB_EMBEDDINGS": "off"}

    @contextlib.contextmanager
    def run_hub_process():
        command = [COVEY_EXECUTABLE, "hub", "serve", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                http.base_url = server.stdout.readline().split()[-1]
                yield
            finally:
                server.kill()

    with contextlib.closing(hub), httpx2.Client(trust_env=False, timeout=30) as http:
        hub_server = HubHarness(hub, "", http)
        owner = hub_server.create_user()
        with run_hub_process():
            fake_agents = [hub_server.create_node(), hub_server.create_node()]
            runs = [owner.submit_goal(strategy=strategy) for strategy in STRATEGIES]
        claimed, kill_count = [], 0
        while claimed or not kill_count:
            with run_hub_process():
                for node, task in claimed:
                    node.post(
                        "/task/complete", task_id=task["id"], result=build_valid_result(task["result_schema"])
                    )
                claimed = [
                    (node, node.claim_task(row["id"]))
                    for node in fake_agents
                    for row in node.list_open_tasks()
                ]
                if not claimed:
                    assert [owner.post(f"/bounty/{task}/accept")["status"] for task in runs] == [
                        "settled"
                    ] * 5
            kill_count += 1
        assert kill_count > 3
        hub_server.check_ledger()
