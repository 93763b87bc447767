"""Hub tasks through the same tools that agents use for the backlog."""

import asyncio
import json
import sys
from pathlib import Path

import psutil
import pytest

from covey.errors import CoveyError
from covey.hub_connector.membership import read_membership
from covey.hubclient.files import Attachment
from covey.hubclient.runs import NewGoal
from covey.operations.hub import TOOLS
from covey.operations.table import CompleteTask, CreateTask, ListTasks, NextTask
from tests.hub_connector.harness import get_hub_status, run_fake_agents
from tests.support.tool_client import ToolError
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio

PLAN = {"subtasks": [{"title": "Left", "body": "a"}, {"title": "Right", "body": "b"}]}


async def test_every_mode_runs_to_settlement(hub_host, owner_client):
    with run_fake_agents(hub_host, ["one", "two", "three"]):
        for mode in ("single", "pdri", "session", "pipeline", "diverge", "deliberation"):
            goal = await owner_client.submit(NewGoal(title=f"Try {mode}", strategy=mode, amount=10))
            run = await asyncio.wait_for(owner_client.outcome(goal.task_id), 60)
            assert (run.strategy, run.needs, run.answer) == (mode, "acceptance", "some text")
            assert (await owner_client.accept(goal.task_id)).status == "settled"
    assert not list(hub_host.cwd.glob(".covey-task-*"))


async def test_two_mcp_agents_take_a_goal_from_submission_to_memory(hub_host):
    async with hub_host.connect_agent("ada") as ada, hub_host.connect_agent("bob") as bob:
        hub_tools = [
            tool
            for tool in (await ada.client.list_tools()).tools
            if tool.name in [operation.get_name() for operation in TOOLS]
        ]
        assert len(hub_tools) == 4
        assert sum(len(tool.model_dump_json(exclude_none=True)) for tool in hub_tools) <= 3000
        await bob.announce_self(role="builder", capabilities=["haiku"], model="claude-sonnet-4")
        assert "The hub has none either" in await bob.next_task()
        goal = (await ada.submit_goal(goal="Name two birds", mode="pdri")).split('"')[1]

        assert (await bob.wait_for_event("hub_task", role="planner"))["taskId"] == f"{goal}-plan"
        assert [task["role"] for task in (await bob.list_tasks())["tasks"]] == ["planner"]
        plan = await bob.next_task(wait_seconds=30)
        with pytest.raises(
            ToolError, match=r"sent back.*'subtasks' is a required property.*call complete_task"
        ):
            await bob.complete_task(task_id=plan["taskId"], result={"steps": []})
        await bob.complete_task(
            task_id=plan["taskId"], result=f"Sure!\n```json\n{json.dumps(PLAN)}\n```\nEnjoy."
        )

        left, right = await ada.next_task(wait_seconds=30), await bob.next_task(wait_seconds=30)
        await ada.tell_team(task_id=left["taskId"], message="I have the quail")
        assert "I have the quail" in (await bob.wait_for_event("hub", status="peer_message"))["text"]
        await ada.release_task(task_id=left["taskId"])
        assert (await bob.next_task(wait_seconds=30))["taskId"] == left["taskId"]
        await bob.complete_task(task_id=left["taskId"], result="quail " * 3000)
        await bob.complete_task(task_id=right["taskId"], result="wren")

        review = await ada.next_task(wait_seconds=30)
        assert len(json.dumps(review)) < 8000
        assert "cursor='0'" in review["more"]
        assert "quail quail" in await ada.call_for_data("list_tasks", task_id=review["taskId"], cursor="0")
        scores = [{"task_id": part["taskId"], "score": 90, "feedback": ""} for part in review["dependencies"]]
        await ada.complete_task(task_id=review["taskId"], result={"scores": scores})
        merge = await bob.next_task(wait_seconds=30)
        await bob.fail_task(task_id=merge["taskId"], reason="Too tired")
        merge = await ada.next_task(wait_seconds=30)
        assert merge["attempts"] == 1
        answer = {"answer": "Quail and wren", "lessons": ["Short bird names are best"]}
        await ada.complete_task(task_id=merge["taskId"], result=answer)

        assert (await ada.follow_goal(goal_id=goal, wait_seconds=30))["answer"] == "Quail and wren"
        assert (await ada.follow_goal(goal_id=goal, accept=True))["status"] == "settled"
        assert "Short bird names are best" in str(await bob.search_memory(query="bird names"))


async def test_rejected_result_has_a_code_and_a_separate_hint(hub_host, owner_client):
    goal = await owner_client.submit(NewGoal(title="Plan this", strategy="pdri"))
    with hub_host.open_client("planner", attach=True) as client:
        task = client.call(NextTask(wait_seconds=30)).task
        with pytest.raises(CoveyError) as raised:
            client.call(CompleteTask(task_id=task.task_id, result={"steps": []}))
        await owner_client.cancel(goal.task_id)
    assert (task.lease.generation, bool(task.lease.expires_at)) == (None, True)
    assert (raised.value.code, raised.value.details) == ("result_rejected", {"task_id": task.task_id})
    assert "complete_task" in raised.value.hint
    assert "complete_task" not in raised.value.message


async def test_worker_receives_rejection_reason_and_no_secrets(hub_host, owner_client, tmp_path):
    script = f"""if True:
        import json, os, sys
        task = json.load(open(os.environ["COVEY_TASK_FILE"]))
        open({str(tmp_path / "seen")!r}, "a").write(sys.stdin.read() + json.dumps([task, dict(os.environ)]))
        if task["role"] != "planner":
            sys.exit(1)
        print(json.dumps({PLAN!r}) if "sent back" in task["last_error"] else "I would rather not")
    """
    goal = await owner_client.submit(NewGoal(title="Plan this", strategy="pdri", confirm_plan=True))
    log = hub_host.run_command("work", "--until-empty", "--", sys.executable, "-c", script).stderr
    run = await owner_client.run(goal.task_id)
    await owner_client.cancel(goal.task_id)

    assert (run.needs, run.steps[0].failovers, len(run.plan)) == ("plan_confirmation", 0, 2)
    membership = read_membership(hub_host.state_directory)
    secrets = [
        membership.token,
        membership.seat_token,
        *(credential.secret for credential in membership.seats.values()),
    ]
    texts = [
        log,
        *(
            path.read_text()
            for path in [tmp_path / "seen", *hub_host.path.glob("*.log"), *hub_host.path.glob("*.md")]
        ),
    ]
    assert '"result_schema": {"type": "object"' in texts[1]
    assert not [secret for secret in secrets if secret in "".join(texts)]


async def test_result_is_delivered_once_after_hub_hang_and_node_crash(hub_host, owner_client):
    attachments = [
        Attachment(filename="kept", content="same"),
        Attachment(filename="../edited", content="old"),
    ]
    goal = await owner_client.submit(NewGoal(title="Edit it", strategy="single", attachments=attachments))
    hub = psutil.Process(get_hub_status(hub_host).pid)
    with hub_host.open_client("cy", attach=True) as cy:
        task = cy.call(NextTask(wait_seconds=30)).task
        assert task.attachments == ["kept", "edited"]
        task_directory = Path(task.folder)
        (task_directory / "edited").write_text("new")
        (task_directory / "link").symlink_to(hub_host.path / "hub.json")
        hub.suspend()
        try:
            answer = cy.send_request(CompleteTask(task_id=task.task_id, result="Edited"), timeout=30)
            assert "The result is saved" in answer.text
            cy.call(CreateTask(title="Local", task_id="local", anywhere=True), timeout=30)
            assert cy.call(NextTask(), timeout=30).task.task_id == "local"
            cy.call(CompleteTask(task_id="local"))
            assert get_hub_status(hub_host).undelivered == 1
            hub_host.kill_node()
        finally:
            hub.kill()
    assert "The hub is starting" not in hub_host.run_command("up").stderr
    await wait_until_async(lambda: not get_hub_status(hub_host).undelivered)

    run = await owner_client.run(goal.task_id)
    assert (run.answer, run.steps[0].failovers) == ("Edited", 0)
    assert [(file.filename, file.size) for file in run.files if file.node_id] == [("../edited", 3)]
    assert (
        len((await owner_client.call(f"GET /a2a/task/{goal.task_id}/submissions", None, dict))["submissions"])
        == 1
    )


async def test_assignee_is_notified_of_cancellation(hub_host, owner_client):
    goal = await owner_client.submit(NewGoal(title="Never mind", strategy="single"))
    with hub_host.open_client("dee", attach=True) as dee:
        task = dee.call(NextTask(wait_seconds=30)).task
        await owner_client.cancel(goal.task_id)
        await wait_until_async(lambda: not dee.call(ListTasks(mine=True)).tasks)
        with pytest.raises(CoveyError, match="cancelled"):
            dee.call(CompleteTask(task_id=task.task_id, result="Late"))
    assert not Path(task.folder).exists()  # noqa: ASYNC240
