"""A secret in an agent's environment reaches no peer and no hub, whichever client reports it."""

import base64
import os
from pathlib import Path

import pytest

from covey import Agent
from covey.errors import CoveyError
from covey.hubclient.runs import NewGoal
from covey.operations.table import CompleteTask, CreateTask, FailTask, ListTasks, NextTask, PullContext
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

MARKER = "marker-5f2c9e71b0d84a36"
REDACTED = "[redacted SERVICE_API_KEY]"


def list_files_with_marker(directory):
    """Return the files under `directory` that contain the marker, as text or in base64 at any alignment."""
    encodings = [base64.b64encode(b"x" * offset + MARKER.encode())[4:-4] for offset in range(3)]
    return [
        path
        for path in directory.rglob("*")
        if path.is_file() and any(value in path.read_bytes() for value in [MARKER.encode(), *encodings])
    ]


@pytest.fixture
def paired_machines(machine):
    """Two connected nodes. Both start before the secret is set, so only a client's environment has it."""
    laptop, desktop = machine("laptop"), machine("desktop")
    laptop.pair_with(desktop)
    laptop.start_node()
    desktop.start_node().wait_for_peers()
    return laptop, desktop


def add_task(member, title):
    with member.open_client() as client:
        return client.call(CreateTask(title=title)).task.task_id


def get_task(member, task_id):
    with member.open_client() as client:
        return client.call(ListTasks(task_id=task_id)).tasks[0]


async def test_reports_are_redacted_before_replication(paired_machines, monkeypatch):
    laptop, desktop = paired_machines
    laptop.env["SERVICE_API_KEY"] = MARKER
    task_ids = [add_task(laptop, "By MCP")]
    async with laptop.connect_agent("model") as agent:
        await agent.next_task()
        await agent.update_task(task_id=task_ids[0], progress=f"Tried {MARKER}")
        await agent.fail_task(task_id=task_ids[0], reason=f"401 for {MARKER}")
        await agent.next_task()
        await agent.complete_task(task_id=task_ids[0], result={"log": [f"used {MARKER}"]})

    task_ids.append(add_task(laptop, "By command"))
    laptop.run_command("task", "edit", task_ids[1], "--progress", f"Tried {MARKER}")
    laptop.run_command("task", "cancel", task_ids[1], "--reason", f"Leaked {MARKER}")

    task_ids.append(add_task(laptop, "By Python"))
    monkeypatch.setenv("COVEY_CONFIG_DIR", str(laptop.path))
    with Agent("script") as agent:
        agent.next_task()
        # The program loads its secrets after it has connected.
        monkeypatch.setenv("SERVICE_API_KEY", MARKER)
        agent.complete(task_ids[2], result=f"used {MARKER}")

    wait_until(
        lambda: sorted(task.status for task in list_all_tasks(desktop)) == ["cancelled", "done", "done"]
    )
    by_mcp, by_command, by_python = (get_task(desktop, task_id) for task_id in task_ids)
    assert (by_mcp.result, by_python.result) == ({"log": [f"used {REDACTED}"]}, f"used {REDACTED}")
    assert by_command.last_error == f"Leaked {REDACTED}"
    assert list_files_with_marker(desktop.path) == list_files_with_marker(laptop.path) == []


async def test_tasks_and_notes_that_an_agent_writes_are_redacted(machine, monkeypatch):
    laptop = machine().start_node()
    laptop.env["SERVICE_API_KEY"] = MARKER
    async with laptop.connect_agent("model") as agent:
        await agent.announce_self(role="tester", note=f"Has {MARKER}")
        await agent.create_task(title="Bug", detail=f"401 for {MARKER}", task_id="bug")
        await agent.update_task(task_id="bug", title=f"Rotate {MARKER}")
        await agent.claim_task(task_id="bug", note=f"Trying {MARKER}")
    monkeypatch.setenv("COVEY_CONFIG_DIR", str(laptop.path))
    monkeypatch.setenv("SERVICE_API_KEY", MARKER)
    with Agent("script") as script:
        assert script.add_task(f"Revoke {MARKER}").title == f"Revoke {REDACTED}"

    task = get_task(laptop, "bug")
    assert (task.title, task.detail) == (f"Rotate {REDACTED}", f"401 for {REDACTED}")
    laptop.stop_node()
    assert list_files_with_marker(laptop.path) == []
    laptop.run_command("task", "add", "--id", "typed", f"Use {MARKER}")
    assert get_task(laptop, "typed").title == f"Use {MARKER}"


def list_all_tasks(member):
    with member.open_client() as client:
        return client.call(ListTasks(status="all")).tasks


def test_value_stored_on_purpose_is_unchanged(machine):
    laptop = machine()
    laptop.env["SERVICE_API_KEY"] = MARKER
    laptop.run_command("set", "shared_key", MARKER)
    with laptop.open_client() as client:
        assert client.call(PullContext()).values == {"shared_key": MARKER}


def test_env_file_is_read_again_when_it_changes(machine):
    laptop = machine().start_node()
    if hasattr(os, "mkfifo"):
        os.mkfifo(laptop.cwd / ".env.local")
    with laptop.open_client() as client:
        for secret in ("first-secret-value", "a-rotated-secret-value"):
            (laptop.cwd / ".env").write_text(f'\ufeffexport SERVICE_API_KEY="{secret}"\r\n', "utf-8")
            task_id = add_task(laptop, "Deploy")
            client.call(CompleteTask(task_id=client.call(NextTask()).task.task_id, result=secret), timeout=30)
            assert get_task(laptop, task_id).result == REDACTED


async def test_hub_receives_no_secret_in_result_reason_or_files(
    hub_host, owner_client, tmp_path, monkeypatch
):
    goal = await owner_client.submit(NewGoal(title="Call the service", strategy="single"))
    monkeypatch.setenv("SERVICE_API_KEY", MARKER)
    with hub_host.open_client("caller", attach=True, working_directory=str(tmp_path)) as client:
        client.call(NextTask(wait_seconds=30))
        client.call(FailTask(task_id=goal.task_id, reason=f"401 for {MARKER}"))
    with hub_host.open_client("retrier", attach=True, working_directory=str(tmp_path)) as client:
        directory = Path(client.call(NextTask(wait_seconds=30)).task.folder)
        (log_file := directory / "run.log").write_bytes(b"caf\xe9 " + MARKER.encode())
        (directory / "windows.log").write_bytes(f"\ufeff{MARKER}".encode("utf-16-le"))
        (binary_file := directory / "core").write_bytes(b"\0" + MARKER.encode())
        completion = CompleteTask(task_id=goal.task_id, result=f"used {MARKER}")
        with pytest.raises(CoveyError, match="binary file core contains"):
            client.call(completion)
        binary_file.unlink()
        assert str(directory) in client.send_request(completion).text

    run = await owner_client.outcome(goal.task_id)
    await owner_client.accept(goal.task_id)
    assert run.answer == f"used {REDACTED}"
    assert {file.filename: await owner_client.download(file.artifact_id) for file in run.files} == {
        "run.log": b"caf\xe9 " + REDACTED.encode(),
        "windows.log": f"\ufeff{REDACTED}".encode("utf-16-le"),
    }
    assert MARKER.encode() in log_file.read_bytes()
    assert list_files_with_marker(hub_host.path) == []


async def test_worker_sends_redacted_file_and_prints_path_of_original(
    hub_host, owner_client, tmp_path, monkeypatch
):
    goal = await owner_client.submit(NewGoal(title="Log the settings", strategy="single"))
    monkeypatch.setitem(hub_host.env, "SERVICE_API_KEY", MARKER)
    script = "cd .covey-task-*/files; echo $SERVICE_API_KEY | tee settings.txt"
    process = hub_host.run_command("work", "--until-empty", "--", "sh", "-c", script, cwd=tmp_path)

    run = await owner_client.outcome(goal.task_id)
    await owner_client.accept(goal.task_id)
    assert await owner_client.download(run.files[0].artifact_id) == f"{REDACTED}\n".encode()
    (original,) = list_files_with_marker(tmp_path)
    assert f"are kept in {original.parent}" in process.stderr
    assert list_files_with_marker(hub_host.path) == []
