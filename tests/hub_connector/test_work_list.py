"""A hub's runs and steps in the list of work, and a user's actions on them."""

import asyncio
import contextlib

import psutil
import pytest

from covey.errors import CoveyError
from covey.hubclient.client import HubClient
from covey.hubclient.runs import NewGoal
from covey.operations import table
from covey.operations.delivery import AnswerTask, SuspendTask
from covey.operations.supervision import DecidePermission, RequestPermission
from covey.operations.work import DecideRun, ListAttention, ListTeam, ListWork
from tests.hub_connector.harness import (
    HUB_SETTINGS,
    get_hub_credentials,
    get_hub_status,
    make_valid_result,
    run_fake_agents,
)
from tests.support.listings import wait_for_attention, wait_for_listing


def plan_goal(host):
    """Submit a goal, and return its id once an agent has made a plan of two parts for it."""

    async def submit_goal():
        async with HubClient(*get_hub_credentials(host)) as hub:
            return await hub.submit(NewGoal(title="Trip", strategy="pdri", confirm_plan=True))

    run_id = asyncio.run(submit_goal()).task_id
    with host.open_client("ada", attach=True, is_worker=True) as planner:
        task = planner.call(table.NextTask(wait_seconds=30)).task
        plan = make_valid_result(task.result_schema)
        plan["subtasks"] = [
            plan["subtasks"][0] | {"title": title, "body": "Go by train"} for title in ("Lisbon", "Porto")
        ]
        planner.call(table.CompleteTask(task_id=task.task_id, result=plan))
    return run_id


@pytest.fixture
def host(machine):
    started_machine = machine("host", **HUB_SETTINGS)
    started_machine.run_command("up", "--hub", "--work")
    return started_machine


def test_run_is_supervised_from_plan_to_acceptance(host):
    run_id = plan_goal(host)
    with contextlib.ExitStack() as stack:
        user = stack.enter_context(host.open_client("human", is_user=True))
        ada = stack.enter_context(host.open_client("ada", attach=True, is_worker=True))
        user.call(table.CreateTask(task_id="local", title="Local", paused=True))
        plan = wait_for_attention(user, "plan")
        assert (plan.task_id, plan.name, plan.text) == (run_id, f"swarm-{run_id[-8:]}", "1. Lisbon\n2. Porto")
        for client, key, code in ((ada, "", "user_required"), (user, plan.key + "0", "attention_changed")):
            with pytest.raises(CoveyError) as refusal:
                client.call(DecideRun(task_id=plan.name, key=key))
            assert refusal.value.code == code
        user.call(DecideRun(task_id=plan.name, key=plan.key))
        assert user.call(ListAttention()).items == []

        step = ada.call(table.NextTask(wait_seconds=30)).task
        listing = wait_for_listing(user, ListWork(), lambda each: each.counts["running"] == 2)
        run, held, other, *_ = listing.items
        assert (run.kind, held.task_id, held.holder, held.run_id) == ("run", step.task_id, "ada", run_id)
        assert (other.state, listing.counts["paused"]) == ("ready", 1)
        agent = user.call(ListTeam()).agents[0]
        assert (agent.name, agent.state, agent.holds) == ("ada", "working", [held.name])

        ada.call(RequestPermission(task_id=step.task_id, digest="0" * 16, description="run `curl`"))
        request = wait_for_attention(user, "permission")
        assert (request.title, request.agent) == (step.title, "ada")
        assert [item.name for item in user.call(ListWork(states=["needs_input"])).items] == [held.name]
        assert user.call(DecidePermission(task_id=held.name, choice="allow")).choice == "allow"

        ada.call(SuspendTask(task_id=step.task_id, question="By train?"))
        question = wait_for_attention(user, "question")
        assert (question.name, question.text) == (held.name, "By train?")
        assert listing.now <= question.since <= user.call(ListAttention()).now
        user.call(AnswerTask(task_id=question.name, answer="Yes"))
        assert user.call(ListAttention()).items == []

        stack.enter_context(run_fake_agents(host, ["bob", "cy"]))
        for _ in range(2):
            if task := ada.call(table.NextTask()).task:
                ada.call(
                    table.CompleteTask(task_id=task.task_id, result=make_valid_result(task.result_schema))
                )
        ada.close()
        first_answer = wait_for_attention(user, "acceptance")
        user.call(DecideRun(task_id=run_id, feedback="Shorter"))
        second_answer = wait_for_attention(user, "acceptance")
        assert second_answer.key != first_answer.key
        user.call(DecideRun(task_id=run_id, key=second_answer.key))
        assert {item.name: item.state for item in user.call(ListWork()).items} == {
            "local": "paused",
            plan.name: "done",
        }


@pytest.mark.posix
def test_listings_do_not_wait_for_a_suspended_hub(host):
    run_id = plan_goal(host)
    with host.open_client("human", is_user=True) as user:
        wait_for_attention(user, "plan")
        hub_process = psutil.Process(get_hub_status(host).pid)
        hub_process.suspend()
        try:
            assert user.call(ListWork(kinds=["run"]), 2).items[0].task_id == run_id
            listing = host.run_command("task", "list")
            assert "Trip" in listing.stdout
            assert "hub" in listing.stderr
            stale = wait_for_listing(user, ListAttention(), lambda each: each.hub.status == "unreachable")
            assert [item.kind for item in stale.items] == ["plan"]
        finally:
            hub_process.resume()
        wait_for_listing(user, ListTeam(), lambda each: each.hub.status == "connected")
