"""The ACP driver alone, with the fake agent as a real process."""

import contextlib
import os
import textwrap
import time

import msgspec
import psutil
import pytest
from acp import schema

from covey.system.process_runner import ProcessRunner
from covey.worker.conversations import Conversation
from covey.worker.drivers.acp import session, transport
from covey.worker.drivers.acp.driver import AcpDriver
from covey.worker.drivers.acp.launch import Launch
from covey.worker.drivers.acp.permissions import build_permission_request
from covey.worker.drivers.base import Turn, TurnResult
from covey.worker.drivers.events import FileEdit, MessageChunk, ThoughtChunk, ToolCall, UsageReported
from covey.worker.drivers.supervision import Instruction, PermissionRequest
from covey.worker.outcome import Outcome
from tests.support.acp import FAKE_AGENT_COMMAND
from tests.support.machines import has_exited


class ScriptedSupervisor:
    def __init__(self, instructions=(), decide=None):
        self.instructions = [Instruction(text, text) for text in instructions]
        self.requests = []
        self._decide = decide

    def poll_instructions(self):
        return list(self.instructions)

    fetch_instructions = poll_instructions

    def mark_delivered(self, instruction):
        self.instructions.remove(instruction)

    def request_permission(self, request):
        self.requests.append(request)
        return self._decide(request)


class DriverHarness:
    def __init__(self, directory, runner):
        self.directory, self.events, self._runner = directory, [], runner

    def run_turn(self, script, *, startup="", stall_timeout_seconds=0, on_event=None, **fields):
        (self.directory / "t.py").write_text(textwrap.dedent(script))
        (self.directory / "startup.py").write_text(startup)
        turn = Turn(
            prompt="Work.",
            directory=self.directory,
            checkout_directory=self.directory,
            extra_directories=(),
            environment=os.environ | {"SCRATCH": str(self.directory), "COVEY_TASK_ID": "t"},
            project_commands=(),
            check_command="",
            timeout_seconds=None,
            should_stop=lambda: False,
        )
        launch = Launch(list(FAKE_AGENT_COMMAND), dict(turn.environment))
        driver = AcpDriver(lambda _: launch, self._runner, stall_timeout_seconds)
        return driver.run_turn(msgspec.structs.replace(turn, **fields), on_event or self.events.append)


@pytest.fixture
def harness(tmp_path):
    with contextlib.closing(ProcessRunner()) as runner:
        yield DriverHarness(tmp_path, runner)


def test_events_are_whole_and_a_loaded_session_repeats_none(harness):
    script = """
        send_thought("Hmm.")
        send_text("First.")
        write_file("a", str(run))
        report_usage(100, 10, cost_usd=0.25)
        send_update("future_kind", value=1)
        send_update("agent_message_chunk", content=7)
        print("A banner", flush=True)
        send_text("La")
        send_text("st.")
    """
    conversation = Conversation()
    for old_text, new_text in (None, "1"), ("1", "2"):
        harness.events.clear()
        assert harness.run_turn(script, conversation=conversation) == TurnResult("Last.")
        # A line that is not JSON-RPC is reported at once, so it may overtake queued notifications.
        events = [event for event in harness.events if getattr(event, "text", "") != "A banner\n"]
        call = {"call_id": events[2].call_id, "title": "Write a"}
        call["edits"] = (FileEdit(str(harness.directory / "a"), old_text, new_text),)
        assert events == [
            ThoughtChunk("Hmm."),
            MessageChunk("First."),
            ToolCall(status="running", **call),
            ToolCall(status="completed", **call),
            UsageReported(input_tokens=100, output_tokens=10),
            UsageReported(cost_usd=0.25),
            MessageChunk("La"),
            MessageChunk("st."),
        ]
    assert conversation.cost_usd == 0.5


def test_instruction_is_marked_only_if_the_agent_took_it(harness):
    supervisor = ScriptedSupervisor(["one", "two"])
    script = "send_text(wait_for_instruction() + wait_for_instruction())"
    assert harness.run_turn(script, supervisor=supervisor).answer == "onetwo"
    assert supervisor.instructions == []

    supervisor = ScriptedSupervisor(["one"])
    harness.run_turn('run_command("sleep 0.6")', startup='del handshake["_meta"]', supervisor=supervisor)
    assert len(supervisor.instructions) == 1


def test_permission_is_allowed_denied_or_ends_the_turn_and_waiting_is_no_stall(harness):
    def decide(request):
        if request.command == "make":
            time.sleep(4)
        return {"make": True, "": False}.get(request.command)

    supervisor = ScriptedSupervisor(decide=decide)
    script = """
        assert (ask_permission("make"), ask_permission(path="a")) == (True, False)
        run_command("sleep 0.5")
        assert ask_permission("rm a") is None
        wait_for_cancel()
    """
    result = harness.run_turn(script, supervisor=supervisor, stall_timeout_seconds=2, timeout_seconds=4)

    assert (result.failure.outcome, result.failure.text[-4:]) == (Outcome.NEEDS_INPUT, "rm a")
    assert supervisor.requests[:2] == [
        PermissionRequest(title="make", kind="execute", command="make"),
        PermissionRequest(title="Edit a", kind="edit", paths=(str(harness.directory / "a"),)),
    ]


def test_turn_that_a_denial_cancelled_goes_on(harness):
    script = """
        if run == 1:
            ask_permission("make")
            set_stop_reason("cancelled")
        send_text(prompt)
    """
    result = harness.run_turn(script, supervisor=ScriptedSupervisor(decide=lambda _: False))
    assert (result.failure, result.answer[:26]) == (None, "That permission was denied")


def test_denial_with_an_instruction_starts_a_prompt_that_repeats_the_injected_ones(harness):
    def deny_with_instruction(_):
        supervisor.instructions.append(Instruction("two", "two"))
        return False

    supervisor = ScriptedSupervisor(["one"], deny_with_instruction)
    script = """
        if run == 1:
            wait_for_instruction()
            ask_permission("make")
            wait_for_cancel()
        else:
            send_text(prompt)
    """
    result = harness.run_turn(script, supervisor=supervisor)
    assert (result.answer.split("\n\n")[1:], supervisor.instructions) == (["one", "two"], [])


def test_running_tool_is_no_stall_and_an_interrupted_agent_may_recover(harness):
    script = """
        if run == 1:
            run_command("sleep 2.5")
            write_file("finished", "")
            wait_for_cancel()
        else:
            send_text(prompt)
    """

    def record_event(event):
        assert "interrupted" not in getattr(event, "text", "") or (harness.directory / "finished").exists()

    result = harness.run_turn(script, stall_timeout_seconds=1.5, on_event=record_event)
    assert result.answer.startswith("Covey interrupted you, because you sent no output for 1.5 s.")


@pytest.mark.parametrize(
    ("script", "startup", "expected_reason"),
    [
        ('while True: os.write(1, b"x" * 65536)', "", "sent a message of over 32 MiB"),
        ('while True: os.write(2, b"x" * 65536)', "", "wrote over 40 MiB in one turn"),
        ('while True: send_text("x" * 65536)', "", "answer exceeded 8 MiB"),
        ('while True: os.write(1, b"[" * 99999 + b"\\n")', "", "lines that are not JSON-RPC"),
        ('set_stop_reason("bored")', "", "sent an invalid response"),
        ('set_stop_reason("refusal")', "", "the stop reason refusal"),
        ('raise_error(-32603, "Internal error")', "", "returned error -32603"),
        ("import time; time.sleep(99)", "", "and ignored an interruption"),
        ("import time; os.close(1); os.close(2); time.sleep(99)", "", "closed its output"),
        ('os.system("sleep 99 & echo $! > pid"); os._exit(0)', "", "exited with status 0 before"),
        ("", 'handshake["protocolVersion"] = 2', "uses ACP version 2"),
        ("", "import time; time.sleep(99)", "did not answer within 0.5 s"),
    ],
)
def test_faulty_agent_fails_its_turn(harness, monkeypatch, script, startup, expected_reason):
    monkeypatch.setattr(transport, "MAX_OUTPUT_BYTES", 40 << 20)
    monkeypatch.setattr(session, "_CANCEL_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("covey.system.process_runner._EXIT_SECONDS", 0.2)
    if "sleep" in startup:
        monkeypatch.setattr(session, "STARTUP_TIMEOUT_SECONDS", 0.5)
    stall_timeout_seconds = 0.5 if "interruption" in expected_reason else 0

    failure = harness.run_turn(script, startup=startup, stall_timeout_seconds=stall_timeout_seconds).failure

    assert failure.outcome == Outcome.FAILED
    assert expected_reason in failure.text
    if "pid" in script:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert has_exited(psutil.Process(int((harness.directory / "pid").read_text())))


def test_stop_request_cancels_the_prompt_and_a_callback_error_is_raised(harness):
    script = 'send_text("Working"); wait_for_cancel(); report_usage(5, 1)'
    result = harness.run_turn(script, should_stop=lambda: bool(harness.events))
    assert result.failure.outcome == Outcome.INTERRUPTED
    assert harness.events[-1] == UsageReported(input_tokens=5, output_tokens=1)

    def fail_to_record(_):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        harness.run_turn(script, on_event=fail_to_record)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("agent_name", "fields", "expected_command"),
    [
        ("codex", {"rawInput": {"command": "/bin/bash -c 'make test'", "cwd": "/project"}}, "make test"),
        ("codex", {"rawInput": {"command": ["sh", "-lc", "make; curl x"]}}, "make; curl x"),
        ("codex", {"rawInput": {"command": "./bash -c make"}}, "./bash -c make"),
        ("codex", {"rawInput": {"command": "sh -c make;curl"}}, "sh -c make;curl"),
        ("codex", {"rawInput": {"command": "make", "cwd": "/other"}}, "cd /other && make"),
        ("codex", {"rawInput": {"command": "make", "additionalPermissions": {"network": True}}}, ""),
        ("other", {"rawInput": {"server": "covey"}}, ""),
        ("gemini-cli", {}, "make"),
        (
            "gemini-cli",
            {"content": [{"type": "content", "content": {"type": "text", "text": "[in ../x] (Build)"}}]},
            "cd /x && make",
        ),
    ],
)
def test_permission_request_has_the_command_that_would_run(agent_name, fields, expected_command):
    call = schema.ToolCallUpdate.model_validate(
        {"toolCallId": "1", "kind": "execute", "title": "make"} | fields
    )
    request = build_permission_request(call, {}, agent_name, "/project")
    assert (request.command, request.mcp_server) == (expected_command, "")
