"""The output and files of a worker and of `covey swarm` when a goal's steps fail or are slow."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from covey.errors import CoveyError
from covey.hub_connector.membership import read_membership
from covey.hubclient.files import MAX_FILE_BYTES, Attachment
from covey.hubclient.runs import NewGoal, PlanPart
from covey.operations.table import CompleteTask, NextTask
from covey.worker.drivers.agent_clis import find_model_option
from tests.hub_connector.harness import (
    get_hub_credentials,
    get_hub_status,
    make_valid_result,
    run_fake_agents,
)
from tests.support.acp import FAKE_AGENT_COMMAND
from tests.support.projects import write_executable
from tests.support.waiting import wait_until
from tests.support.workers import read_log_until, wait_for_log

pytestmark = pytest.mark.anyio


@pytest.fixture
async def no_failovers(owner_client):
    await owner_client.call("PUT /task/swarm-policy", {"maxFailoverRetries": 0}, dict)
    yield
    await owner_client.call("PUT /task/swarm-policy", {"maxFailoverRetries": None}, dict)


def list_unreported_files(hub_host):
    return {path for path in hub_host.path.glob("unreported/**/*") if path.is_file()}


@pytest.mark.usefixtures("no_failovers")
async def test_invalid_result_is_saved_once_and_counted_as_failed(hub_host, owner_client, tmp_path):
    before, attachments = list_unreported_files(hub_host), [Attachment(filename="input", content="x")]
    goal = await owner_client.submit(NewGoal(title="Plan this", strategy="pdri", attachments=attachments))
    script = "cd .covey-task-*/files; echo draft > made; echo No plan"
    process = hub_host.run_command(
        "work", "--until-empty", "--", "sh", "-c", script, cwd=tmp_path, check=False
    )

    assert (process.returncode, "0 done, 1 failed." in process.stderr) == (1, True), process.stderr
    assert (await owner_client.run(goal.task_id)).status == "failed"
    assert sorted(path.read_text() for path in list_unreported_files(hub_host) - before) == [
        "No plan",
        "draft\n",
    ]
    assert not os.listdir(tmp_path)


async def test_oversized_files_are_kept_and_error_is_reported_to_owner(hub_host, owner_client, tmp_path):
    before, goal = (
        list_unreported_files(hub_host),
        await owner_client.submit(NewGoal(title="Render it", strategy="single")),
    )
    with hub_host.open_client("big", attach=True, working_directory=str(tmp_path)) as agent:
        large = Path(agent.call(NextTask(wait_seconds=30)).task.folder, "film")
        large.write_bytes(bytes(MAX_FILE_BYTES + 1))  # noqa: ASYNC240
        for _ in range(2):
            with pytest.raises(CoveyError, match="film goes past"):
                agent.call(CompleteTask(task_id=goal.task_id, result="Rendered"))
    assert (await owner_client.run(goal.task_id)).status == "failed"

    assert large.stat().st_size == MAX_FILE_BYTES + 1  # noqa: ASYNC240
    assert [path.read_text() for path in list_unreported_files(hub_host) - before] == ["Rendered"]
    stderr = hub_host.run_command("swarm", "--resume", goal.task_id, check=False).stderr
    assert "The last attempt ended with: " in stderr
    assert "film goes past" in stderr


def test_executable_bit_is_preserved_and_goal_resumes_by_directory_name(hub_host, tmp_path):
    for name, mode in (("given.sh", 0o755), ("marked.sh", 0o644)):
        (tmp_path / name).touch(mode)

    def answer_task(task):
        Path(task.folder, "made.sh").touch(0o755)
        Path(task.folder, "notes").touch()
        Path(task.folder, "marked.sh").chmod(0o755)
        return str(os.access(Path(task.folder, "given.sh"), os.X_OK))

    with run_fake_agents(hub_host, ["scripter"], answer_task):
        pending_result = hub_host.run_command(
            "swarm", "Script it", "--mode", "single", "--file", ".", cwd=tmp_path, check=False
        )
    (output_directory,) = tmp_path.glob("swarm-*")
    assert (pending_result.returncode, pending_result.stdout) == (3, "True\n")
    assert {path.name: os.access(path, os.X_OK) for path in output_directory.iterdir()} == {
        "made.sh": True,
        "marked.sh": True,
        "notes": False,
    }
    resumed = hub_host.run_command(
        "swarm", "--resume", f"{output_directory.name}/", "--yes", "--json", cwd=tmp_path
    )
    assert json.loads(resumed.stdout)["run"]["status"] == "settled"


async def test_until_empty_waits_for_later_steps_and_reports_model(hub_host, owner_client):
    plan = [PlanPart("First"), PlanPart("Second", depends_on=[1])]
    goal = await owner_client.submit(NewGoal(title="In turn", strategy="pipeline", subtasks=plan))
    command = [sys.executable, "-c", "print('Last')", "--model", "claude-opus-4"]
    with hub_host.open_client("slow", attach=True) as slow:
        first = slow.call(NextTask(wait_seconds=30)).task
        with hub_host.spawn_command(
            "work", "--as", "patient", "--until-empty", "--", *command, stderr=subprocess.PIPE, text=True
        ) as worker:
            read_log_until(worker, "waiting.")
            slow.call(CompleteTask(task_id=first.task_id, result=make_valid_result(None)))
            assert "1 done, 0 failed." in wait_for_log(worker)
    assert (await asyncio.wait_for(owner_client.outcome(goal.task_id), 30)).answer == "Last"
    await owner_client.accept(goal.task_id)
    node = await owner_client.call(
        f"GET /a2a/nodes/{read_membership(hub_host.state_directory).seats['patient'].node_id}", None, dict
    )
    assert (node["model"], node["model_tier"]) == ("claude-opus-4", 4)


@pytest.mark.parametrize(
    ("command", "model"),
    [
        ("claude -p --model=opus", "opus"),
        ("/bin/codex exec -m gpt-5", "gpt-5"),
        ("python -m agent", ""),
        ("claude --model", ""),
    ],
)
def test_model_is_parsed_from_agent_command(command, model):
    assert find_model_option(command.split()) == model


@pytest.mark.usefixtures("no_failovers")
async def test_usage_limit_does_not_fail_a_goal(hub_host, owner_client, tmp_path):
    goal = await owner_client.submit(NewGoal(title="Answer this", strategy="single"))
    script = (
        "echo >> runs; if [ $(wc -l < runs) -lt 3 ]; then echo usage limit reached; exit 1; fi; echo Answered"
    )
    options = ("--until-empty", "--retry-delay", 0)
    process = hub_host.run_command("work", *options, "--", "sh", "-c", script, cwd=tmp_path)
    assert "1 done, 0 failed." in process.stderr
    assert (await owner_client.run(goal.task_id)).status != "failed"
    await owner_client.cancel(goal.task_id)


async def test_acp_agent_continues_its_conversation_when_an_answer_is_sent_back(
    hub_host, owner_client, tmp_path, monkeypatch
):
    monkeypatch.setitem(hub_host.env, "SCRATCH", str(tmp_path))
    (tmp_path / "default.py").write_text("send_outcome(f\"{len(history)} earlier, {'Shorter' in prompt}\")")
    goal = await owner_client.submit(NewGoal(title="Answer this", strategy="single"))
    arguments = ("work", "--as", "acp", "--until-empty", "--acp", "--", *FAKE_AGENT_COMMAND)

    hub_host.run_command(*arguments, cwd=tmp_path)
    assert (await asyncio.wait_for(owner_client.outcome(goal.task_id), 30)).answer == "0 earlier, False"
    await owner_client.send_back(goal.task_id, "Shorter")
    hub_host.run_command(*arguments, cwd=tmp_path)

    assert (await asyncio.wait_for(owner_client.outcome(goal.task_id), 30)).answer == "1 earlier, True"
    await owner_client.accept(goal.task_id)


async def test_owner_is_told_why_a_worker_gave_a_step_back(hub_host, owner_client, tmp_path):
    goal = await owner_client.submit(NewGoal(title="Needs a login", strategy="single"))
    script = "echo 'Invalid API key: it has expired' >&2; exit 1"
    write_executable(tmp_path / "claude", f"#!/bin/sh\n{script}\n")
    hub_host.run_command("work", "--until-empty", "--", tmp_path / "claude", "-p", cwd=tmp_path, check=False)
    (step,) = (await owner_client.run(goal.task_id)).steps
    await owner_client.cancel(goal.task_id)
    assert (step.state, step.failovers) == ("open", 0)
    assert "Invalid API key: it has expired" in step.failure


async def test_removed_agent_stays_out_until_it_attaches_again(hub_host, owner_client):
    def get_node_id():
        return read_membership(hub_host.state_directory).seats["retired"].node_id

    with hub_host.open_client("retired", attach=True, is_worker=True) as agent:
        agent.call(NextTask(wait_seconds=1))
        removed_id = get_node_id()
        await owner_client.call(f"DELETE /account/agents/{removed_id}", None, dict)
        goal = await owner_client.submit(NewGoal(title="After the removal", strategy="single"))
        wait_until(lambda: "retired: This node's owner removed it" in get_hub_status(hub_host).error_message)
        assert (agent.call(NextTask()).task, get_node_id()) == (None, removed_id)
    wait_until(lambda: "retired" not in hub_host.get_status().seats)
    with hub_host.open_client("retired", attach=True, is_worker=True) as agent:
        assert agent.call(NextTask(wait_seconds=20)).task.task_id == goal.task_id
        await owner_client.cancel(goal.task_id)
    assert get_node_id() != removed_id


def test_only_an_attached_worker_is_online(hub_host):
    url, token = get_hub_credentials(hub_host)

    def list_online_seats():
        options = {"headers": {"authorization": f"Bearer {token}"}, "trust_env": False}
        nodes = httpx2.get(f"{url}/account/agents", **options).json()["nodes"]
        return [node["name"].rpartition("/")[2] for node in nodes if node["online"]]

    with hub_host.open_client("brief", attach=True, is_worker=True) as agent:
        agent.call(NextTask(wait_seconds=1))
        wait_until(lambda: list_online_seats() == ["brief"])
    wait_until(lambda: not list_online_seats())
