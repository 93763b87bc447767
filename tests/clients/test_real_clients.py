"""Claude Code, Codex and Gemini CLI, set up by `covey connect` and driven by a scripted model."""

import contextlib
import os
import re

import pytest
from filelock import FileLock

from covey.config.endpoint import LOCK_FILE
from covey.operations.table import (
    OPERATIONS,
    AwaitPeerEvent,
    CreateTask,
    ListTasks,
    ReserveFiles,
    SendPeerMessage,
)
from covey.operations.work import ListTeam
from tests.clients.real_clients import ClaudeCode, Codex, CodexCodeMode, Gemini
from tests.clients.scripted_model import ScriptedModel, ToolCall
from tests.clients.terminal import Terminal
from tests.support.repositories import create_repository
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(240)

each_client = pytest.mark.parametrize("kind", [ClaudeCode, Codex, CodexCodeMode, Gemini])


class ClientHarness:
    """A real client, a node, and a lead agent on that node that acts between the model's steps."""

    def __init__(self, kind, machine, tmp_path):
        self.machine = machine()
        self.client = kind(tmp_path / "home", create_repository(tmp_path / "app"), self.machine)
        self.seat = f"{kind.name}-app".replace("gemini", "gemini-cli")
        self.machine.start_node()

    def call_as_lead(self, operation):
        with self.machine.open_client("lead", working_directory=str(self.client.working_directory)) as lead:
            return lead.call(operation)

    def send_message(self, text, seat=None):
        self.call_as_lead(SendPeerMessage(message=text, node_id=seat or self.seat))

    @contextlib.contextmanager
    def serve_model(self, script, *connect_options):
        with ScriptedModel(script) as model:
            self.client.configure_model(model)
            self.client.connect(*connect_options)
            yield model

    def run_script(self, script, *connect_options):
        with self.serve_model(script, *connect_options) as model:
            output = self.client.run(self.client.headless)
        assert model.finished, output
        return model

    def read_unread_mail(self):
        with self.machine.open_client(self.seat) as reader:
            return [
                mail.text for mail in reader.call(AwaitPeerEvent(timeout_seconds=0, mail_only=True)).events
            ]


@pytest.fixture
def harness(kind, machine, tmp_path):
    harness = ClientHarness(kind, machine, tmp_path)
    yield harness
    harness.client.stop_background_programs()


@each_client
@pytest.mark.parametrize("scope", [(), ("--project",)], ids=["user", "project"])
def test_client_completes_task_receives_mail_and_respects_reservations(harness, scope):
    client = harness.client
    harness.call_as_lead(CreateTask(title="Write the parser", task_id="parser", files=["parser.py"]))
    harness.call_as_lead(ReserveFiles(paths=["lexer.py"]))

    def script():
        assert "Write the parser" in (yield ToolCall("next_task"))
        harness.send_message("Mind the tabs")
        assert "Mind the tabs" in (yield client.build_write_call("parser.py"))
        assert "is reserved by" in (yield client.build_write_call("lexer.py"))
        yield ToolCall("complete_task", {"task_id": "parser", "result": "Written"})
        harness.send_message("One more thing")
        assert "One more thing" in (yield "Done.")

    model = harness.run_script(script(), *scope)

    assert client.get_offered_tools(model.requests[1]) >= set(OPERATIONS)
    assert harness.call_as_lead(ListTasks(task_id="parser")).tasks[0].result == "Written"
    assert [path.name for path in client.working_directory.glob("*.py")] == ["parser.py"]
    assert harness.read_unread_mail() == []


@each_client
def test_client_runs_every_requested_extra_turn(harness):
    def script():
        yield ToolCall("list_agents")
        for number in range(5):
            harness.send_message(f"Thanks {number}")
            assert f"Thanks {number}" in (yield "You are welcome.")
        harness.send_message("Thanks again")

    harness.run_script(script())

    assert harness.read_unread_mail() == ["Thanks again"]


@each_client
def test_worker_child_acts_as_worker_seat(harness):
    harness.client.env |= {"COVEY_AGENT": "lead", "COVEY_WORKER": "1"}
    harness.call_as_lead(ReserveFiles(paths=["lexer.py"]))

    def script():
        assert "/lead" in (yield ToolCall("sync_health"))
        assert harness.machine.get_status().seats == []
        yield harness.client.build_write_call("lexer.py")

    harness.run_script(script())

    assert (harness.client.working_directory / "lexer.py").exists()


@each_client
def test_mail_survives_failed_tool_call(harness):
    def script():
        yield ToolCall("list_agents")
        harness.send_message("Mind the tabs")
        request = yield harness.client.build_failing_call()
        assert "Mind the tabs" in request or "Mind the tabs" in (yield "Done.")

    harness.run_script(script())


@pytest.mark.parametrize("kind", [ClaudeCode, Gemini])
def test_mail_is_not_delivered_to_subagent(harness):
    def script():
        yield harness.client.build_subagent_call()
        harness.send_message("Mind the tabs")
        subagent_request = yield harness.client.build_write_call("helper.py")
        assert "Mind the tabs" not in subagent_request
        assert "Work." not in subagent_request
        finish = ToolCall("complete_task", {"result": {"response": "Helped."}})
        assert "Mind the tabs" in (yield finish if isinstance(harness.client, Gemini) else "Helped.")

    harness.run_script(script())


@pytest.mark.parametrize("kind", [Codex])
def test_mail_is_not_delivered_to_concurrent_subagent(harness):
    def script():
        yield ToolCall("list_agents")
        request = yield ToolCall("spawn_agent", {"message": "Help."})
        subagent_requests = []
        while len(subagent_requests) < 2:
            if "Work." in request:
                subagent = re.search(r"agent_id\W+([\w-]+)", request)[1]
                request = yield ToolCall("wait_agent", {"targets": [subagent], "timeout_ms": 60_000})
            elif subagent_requests:
                subagent_requests.append(request)
                request = yield "Helped."
            else:
                subagent_requests.append(request)
                harness.send_message("Mind the tabs")
                request = yield harness.client.build_write_call("helper.py")
        assert "Mind the tabs" not in subagent_requests[1]
        assert "Mind the tabs" in request or "Mind the tabs" in (yield "Done.")

    harness.run_script(script())

    assert (harness.client.working_directory / "helper.py").exists()


@each_client
def test_queued_mail_is_delivered_with_first_prompt(harness):
    with harness.machine.open_client(harness.seat, attach=True) as earlier_session:
        earlier_session.call(ListTasks())
    harness.send_message("Mind the tabs")

    model = harness.run_script(step for step in ())

    assert "Mind the tabs" in str(model.requests[0])
    assert harness.read_unread_mail() == []


@pytest.mark.parametrize("kind", [ClaudeCode])
def test_mail_wakes_idle_session_before_and_after_clear(harness):
    def script():
        assert "First mail" in (yield "Resting.")
        assert "Second mail" in (yield "Got the first.")
        yield "Got the second."

    with harness.serve_model(script()), Terminal(harness.client) as terminal:
        wait_until(lambda: harness.machine.get_status().seats)
        terminal.submit_text("Say hello")
        terminal.wait_for_text("Resting.")
        terminal.wait_for_text("done")
        harness.send_message("First mail")
        terminal.wait_for_text("Got the first.")
        terminal.submit_text("/clear")
        wait_until(lambda: "Resting." not in terminal.capture_screen())
        harness.send_message("Second mail")
        terminal.wait_for_text("Got the second.")


@pytest.mark.parametrize("kind", [Codex])
def test_codex_sessions_in_one_daemon_get_separate_seats(harness):
    def script():
        for name in "One", "Two":
            yield ToolCall("list_agents")
            request = yield f"{name} is here."
        assert ("For two" in request, "For one" in request) == (True, False)
        request = yield "Two has mail."
        assert ("For two" in request, "For one" in request) == (False, True)
        yield "One has mail."

    with harness.serve_model(script()), Terminal(harness.client, "one") as one:
        one.select_option(2, "Trust all")
        one.wait_for_text("Ask Codex")
        one.submit_text("Join in")
        one.wait_for_text("One is here.")
        with Terminal(harness.client, "two") as two:
            two.wait_for_text("Ask Codex")
            two.submit_text("Join in")
            two.wait_for_text("Two is here.")
            two.wait_for_text("Worked for")
            harness.send_message("For one", "codex-app")
            harness.send_message("For two", "codex-app-2")
            two.submit_text("Any news")
            two.wait_for_text("Two has mail.")
            one.submit_text("Any news")
            one.wait_for_text("One has mail.")


@pytest.mark.parametrize("kind", [Codex])
def test_codex_has_tools_in_first_request_while_node_cannot_start_yet(harness):
    client = harness.client
    harness.machine.stop_node()

    def script():
        lock.release()
        assert "codex-app" in (yield ToolCall("sync_health"))

    # While the lock is held, no node can start.
    lock = FileLock(harness.machine.path / LOCK_FILE, thread_local=False)
    with lock, harness.serve_model(script()) as model:
        settings = client.home / ".codex/config.toml"
        settings.write_text(settings.read_text().replace("required = true\n", ""))
        output = client.run(client.headless)
    assert model.finished, output
    assert client.get_offered_tools(model.requests[0]) >= set(OPERATIONS)


@pytest.mark.parametrize("kind", [ClaudeCode])
def test_client_outside_repository_answers_request_for_roots(harness, tmp_path):
    harness.call_as_lead(CreateTask(title="Write the parser"))
    repository, harness.client.working_directory = harness.client.working_directory, tmp_path / "elsewhere"
    harness.client.working_directory.mkdir()

    def script():
        assert "You are in no repository" in (yield ToolCall("next_task"))
        yield ToolCall("announce_self", {"role": "coder", "directory": str(repository)})
        assert "Write the parser" in (yield ToolCall("next_task"))

    harness.run_script(script())


@pytest.mark.parametrize("kind", [ClaudeCode, Codex, Gemini])
def test_session_at_a_permission_prompt_is_shown_as_waiting(harness, kind):
    client, fifo = harness.client, harness.client.working_directory / "fifo"
    os.mkfifo(fifo)

    def script():
        yield ToolCall("list_agents")
        yield client.build_guarded_call("dd if=fifo of=copy")
        yield "Shall I go on?"

    def wait_for_state(state, text):
        def get_matching_agents():
            agents = harness.call_as_lead(ListTeam()).agents
            return [each for each in agents if each.state == state and text in each.waiting_for]

        wait_until(get_matching_agents, 60)

    client.interactive = client.asking
    with harness.serve_model(script()), Terminal(client) as terminal:
        if kind is Codex:
            terminal.select_option(2, "Trust all")
        terminal.wait_for_text(client.ready_text)
        wait_until(lambda: harness.machine.get_status().seats)
        terminal.submit_text("Copy it")
        wait_for_state("waiting", "dd if=fifo of=copy")
        terminal.confirm_dialog(client.approval_text)
        # The command blocks on the pipe, so no hook has reported the approval.
        wait_for_state("working", "")
        fifo.write_text("data")
        wait_for_state("waiting", "an answer from its user")
        sent = harness.call_as_lead(SendPeerMessage(message="Yes", node_id=harness.seat))
        assert kind is ClaudeCode or list(sent.arrivals.values()) == ["next_prompt"]
