"""Notifications from a real node, to a local HTTP server and over a private D-Bus session."""

import asyncio
import contextlib
import json
import queue
import sys

import psutil
import pytest

from covey.errors import CoveyError
from covey.hubclient.client import HubClient
from covey.hubclient.runs import NewGoal
from covey.notifications.apprise_client import send_message
from covey.notifications.targets import parse_url_targets
from covey.operations import table
from covey.operations.delivery import AnswerTask, SuspendTask
from covey.operations.work import DecideRun, ListAttention
from covey.system.desktop_notifications import show_notification
from tests.hub_connector.harness import HUB_SETTINGS, get_hub_credentials, run_fake_agents
from tests.support.hook_sessions import ClientProcess, HookSession
from tests.support.machines import Machine
from tests.support.notifications import DesktopReceiver, start_http_receiver, start_session_bus
from tests.support.projects import ProjectHarness, write_executable
from tests.support.waiting import wait_until
from tests.support.workers import wait_for_log
from tests.worker.test_usage import print_result

SECRET = "sk-0123456789abcdef"


@pytest.fixture
def receiver():
    with start_http_receiver() as http_receiver:
        yield http_receiver


def ask_question(machine, task_id, title=None):
    with machine.open_client("agent", attach=True, is_worker=True) as agent:
        if title:
            agent.call(table.CreateTask(task_id=task_id, title=title))
        assert agent.call(table.NextTask()).task.task_id == task_id
        agent.call(SuspendTask(task_id=task_id, question="Is the password hunter2?"))


def test_events_are_batched_and_sent_once_across_restarts(machine, receiver):
    laptop = machine(notify_url=f"{receiver.url}?rto=20", notify_batch_seconds=3600)
    laptop.env["DEPLOY_TOKEN"] = SECRET
    laptop.start_node()
    ask_question(laptop, "deploy", f"Deploy with {SECRET}")
    for number in range(6):
        ask_question(laptop, f"task-{number}", f"Task\x1b {number}")
    laptop.kill_node()

    receiver.may_respond.clear()
    laptop.env["COVEY_NOTIFY_BATCH_SECONDS"] = "1"
    laptop.start_node()
    title, body = receiver.receive_message()
    assert title == "Covey: 7 updates"
    assert body.splitlines()[:2] == ["Question: Deploy with [redacted DEPLOY_TOKEN]", "Question: Task 0"]
    assert ("And 2 more." in body, "hunter2" in body) == (True, False)

    # The node restarts while the target has not answered, so its new sender must wait for the first.
    laptop.run_command("start")
    wait_until(psutil.Process(laptop.get_status().pid).children)
    with pytest.raises(queue.Empty):
        receiver.messages.get(timeout=2)
    receiver.may_respond.set()
    with laptop.open_client("human", is_user=True) as user:
        user.call(AnswerTask(task_id="task-3", answer="No"))
    ask_question(laptop, "task-3")
    assert receiver.receive_message() == ("Covey: Question", "Task 3\ncovey task answer task-3 TEXT")


def test_failing_target_is_named_and_retried_without_revealing_its_url(machine, receiver, tmp_path):
    laptop = machine(notify_batch_seconds=1)
    assert "Notifications are off" in laptop.run_expecting_error("notify", "test")
    outputs = [laptop.run_expecting_error("config", "set", "notify_url", "nothing://T0ps3cretPath")]
    assert "does not accept notify_url (nothing)" in outputs[0]
    with start_http_receiver() as other_receiver:
        laptop.run_command("config", "set", "notify_url", f"{other_receiver.url}, {receiver.url}")
        receiver.status = 403
        ask_question(laptop, "task", "Task")
        assert other_receiver.receive_message() == receiver.receive_message()
        wait_until(lambda: "Cannot notify notify_url 2 (json)" in (laptop.path / "node.log").read_text())
        findings = json.loads(laptop.run_command("doctor", "--json", check=False).stdout)
        (problem,) = [finding["what"] for finding in findings if finding["level"] == "problem"]
        assert ("notify_url 2 (json) failed" in problem, "403" in problem) == (True, True)
        test_result = laptop.run_command("notify", "test", check=False)
        assert test_result.returncode == 1
        assert test_result.stdout.startswith("notify_url 1 (json): sent\nnotify_url 2 (json): failed.")

        receiver.status = 200
        wait_until(lambda: laptop.run_command("doctor", check=False).returncode == 0)
        assert other_receiver.receive_message()[0] == "Covey: Test"
        assert other_receiver.messages.empty()

    outputs += [str(findings), test_result.stdout, (laptop.path / "node.log").read_text()]
    outputs += [laptop.run_command(*command).stdout for command in (["config"], ["export"], ["status"])]
    outputs += [path.read_text() for path in laptop.path.glob("notifications/*.json")]
    laptop.stop_node()
    (laptop.path / "config.json").write_text(json.dumps({"notify_url": [receiver.url]}))
    outputs.append(laptop.run_expecting_error("config"))
    assert not [output for output in outputs if "T0ps3cret" in output]


def test_error_of_a_plugin_omits_the_parts_of_its_url(receiver):
    receiver.shutdown()
    receiver.server_close()
    (target,) = parse_url_targets(f"ntfy://127.0.0.1:{receiver.server_port}/T0ps3cretTopic?mode=private")
    with pytest.raises(CoveyError, match="onnection") as error:
        send_message(target, "Title", "Body")
    assert str(receiver.server_port) not in str(error.value)


@pytest.mark.skipif(sys.platform != "linux", reason="only D-Bus has private sessions")
def test_desktop_is_notified_by_default_once_its_server_runs(machine, tmp_path):
    laptop = machine(notify_batch_seconds=1)
    del laptop.env["COVEY_NOTIFY_DESKTOP"]
    with start_session_bus(tmp_path) as address:
        laptop.env["DBUS_SESSION_BUS_ADDRESS"] = address
        ask_question(laptop.start_node(), "task", "Fix <b> & é")
        wait_until(lambda: "Cannot notify desktop" in (laptop.path / "node.log").read_text())
        assert "No notification server" in laptop.run_command("doctor").stdout
        with contextlib.closing(DesktopReceiver(address)) as desktop:
            expected_body = "Fix &lt;b&gt; &amp; é\ncovey task answer task TEXT"
            assert desktop.receive_message() == ("Covey: Question", expected_body)
        laptop.run_command("config", "set", "notify_desktop", "off")
        assert "Notifications are off" in laptop.run_expecting_error("notify", "test")


@pytest.mark.parametrize(("platform", "program"), [("darwin", "osascript"), ("win32", "powershell")])
def test_other_desktops_get_the_text_as_data(tmp_path, monkeypatch, platform, program):
    script = f'#!/bin/sh\nprintf "%s\\n" "$@" "$NOTIFICATION_TITLE" "$NOTIFICATION_BODY" > {tmp_path}/lines'
    write_executable(tmp_path / program, script)
    monkeypatch.setenv("PATH", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        show_notification('-e "title', "$(body)")
    assert (tmp_path / "lines").read_text().strip().splitlines()[-2:] == ['-e "title', "$(body)"]


def test_pool_reports_its_backlog_its_budget_and_its_failure(tmp_path, receiver):
    laptop = Machine(tmp_path, "laptop", notify_url=receiver.url, notify_batch_seconds=1)
    with contextlib.closing(ProjectHarness(tmp_path, machine=laptop)) as project:
        project.add_task("first", "touch first")
        project.add_task("second", '[ $RUN = 2 ] && echo "$COVEY_NOTIFY_URL"', deps=["first"])
        worker = project.start_worker("--merge", "--check", "true", "-j", "2", "--retry-delay", "3")
        expected = "Covey: Pool finished", "worker in repository: 2 done, 1 merged"
        assert receiver.receive_message() == expected
        assert "T0ps3cret" not in str(project.get_task("second").result)
        worker.terminate()
        wait_for_log(worker, 143)

        project.add_task("costly", print_result(100, 1.5))
        project.run_worker("--max-cost", "1", agent="claude")
        expected = "Covey: Pool reached its budget", "worker in repository: used $1.50 of $1.00"
        assert receiver.receive_message() == expected

        project.add_task("broken", "exit 1")
        project.run_worker("--max-failures", "1", status=1)
        assert receiver.receive_message()[0] == "Covey: Pool failed"


def test_goal_reports_its_answer_and_its_end(machine, receiver):
    host = machine("host", notify_url=receiver.url, notify_batch_seconds=1, **HUB_SETTINGS)
    host.run_command("up", "--hub", "--work")

    async def submit_goal():
        async with HubClient(*get_hub_credentials(host)) as hub:
            return await hub.submit(NewGoal(title="Trip", strategy="pdri"))

    with run_fake_agents(host, ["ada", "bob"]), host.open_client("human", is_user=True) as user:
        asyncio.run(submit_goal())
        assert receiver.receive_message()[0] == "Covey: Answer to accept"
        (item,) = user.call(ListAttention()).items
        user.call(DecideRun(task_id=item.task_id))
        assert receiver.receive_message() == ("Covey: Goal finished", f"Trip\n{item.name}")


def test_client_at_a_permission_prompt_is_notified_without_its_command(machine, receiver):
    laptop = machine(notify_url=receiver.url, notify_batch_seconds=1).start_node()
    with contextlib.closing(ClientProcess(laptop.env)) as process:
        session = HookSession(process, laptop.path.parent, COVEY_AGENT="coder").attach()
        session.run_hook("wait", tool_name="Bash", tool_input={"command": "make deploy"})
        assert receiver.receive_message() == ("Covey: Permission requested", "coder")
