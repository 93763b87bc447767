"""`covey work --agent` with each real client and its pinned adapter, driven by a scripted model."""

import contextlib
import datetime
import json
import re
import threading
import time

import pytest

from tests.clients.adapters import get_adapters_directory
from tests.clients.real_clients import ClaudeCode, Codex, Gemini
from tests.clients.scripted_model import ToolCall
from tests.clients.test_delivery import DONE, DeliveryHarness, build_usage_limit, repeat_response

pytestmark = pytest.mark.timeout(600)

CHECK = "grep -x blue value"


@pytest.fixture(params=[ClaudeCode, Codex, Gemini])
def harness(request, tmp_path):
    with contextlib.closing(DeliveryHarness(request.param, tmp_path)) as harness:
        assert get_adapters_directory().is_dir(), "run `python -m tests.clients.adapters` first"
        (harness.project.machine.path / "adapters").symlink_to(get_adapters_directory())
        yield harness


def build_guarded_call(client, name):
    """Return a command that needs a permission. It creates the file `~/NAME`, and waits for `~/go`."""
    client.write_home_file("guarded.sh", 'cd "$HOME"; touch "$1"; until [ -e go ]; do sleep 0.1; done')
    call = client.build_shell_call(f"sh {client.home}/guarded.sh {name}")
    if isinstance(client, Codex):
        call.arguments |= {"sandbox_permissions": "require_escalated", "justification": "It is outside."}
        call.arguments["yield_time_ms"] = 30_000
    return call


def read_log_match(worker, pattern):
    lines, timer = [], threading.Timer(120, worker.terminate)
    timer.start()
    try:
        for line in worker.stderr:
            if match := re.search(pattern, line):
                return match
            lines.append(line)
    finally:
        timer.cancel()
    pytest.fail(f"the worker ended without {pattern!r}:\n{''.join(lines)}")


def test_agent_is_approved_steered_answered_limited_and_resumed_until_its_check_passes(harness):
    client, project = harness.client, harness.project
    takes_input_during_turn = not isinstance(client, Gemini)
    reset_time = int(time.time()) + 7200
    usage_limit, environment = build_usage_limit(client, reset_time)
    start_options = {"preset": client.program, "environment": environment | {"TZ": "UTC"}}
    if isinstance(client, ClaudeCode):
        # Its auto mode would ask a model instead of the user.
        client.write_home_file(".claude/settings.json", '{"permissions": {"defaultMode": "default"}}')
    harness.add_task("task")

    def run_until_limited():
        yield from harness.iter_edit_calls("red")
        assert "/planner" in (yield ToolCall("list_agents"))
        yield build_guarded_call(client, "denied")
        request = yield build_guarded_call(client, "allowed")
        assert ("USE-TABS" in request) == takes_input_during_turn
        if not takes_input_during_turn:
            assert "USE-TABS" in (yield f"Make it red{DONE}")
        request = yield "Which colour?\nCOVEY_OUTCOME: needs_input"
        assert request.count("The user answered: blue") == 1
        assert "USE-TABS" in request
        yield client.build_shell_call("ls")
        yield from repeat_response(usage_limit)

    def run_until_done():
        request = yield f"Make it blue{DONE}"
        assert "The check fails" in request
        assert "reached its usage limit" in request
        yield from harness.iter_edit_calls("blue")
        yield f"Make it blue{DONE}"

    options = "--check", CHECK
    with harness.start_worker(run_until_limited(), *options, until_empty=False, **start_options) as started:
        worker, first_model = started
        read_log_match(worker, r"asks for permission to run `sh \S+/guarded.sh denied`")
        project.run_covey("task", "approve", "task", "--deny")
        read_log_match(worker, r"asks for permission to run `sh \S+/guarded.sh allowed`")
        # Claude Code's adapter would hold an instruction that reached it while the request is open.
        project.run_covey("say", "--to", "worker", "USE-TABS")
        project.run_covey("task", "approve", "task")
        if takes_input_during_turn:
            read_log_match(worker, "during its turn")
        (client.home / "go").touch()
        read_log_match(worker, "needs input: Which colour")
        project.run_covey("task", "answer", "task", "blue")
        pause_end = datetime.time.fromisoformat(read_log_match(worker, r"paused until (\S+)")[1])
    reset = datetime.datetime.fromtimestamp(reset_time, datetime.UTC)
    # Codex gives whole minutes, and Gemini CLI a delay that the scripted model computed at the start.
    assert (datetime.datetime.combine(reset, pause_end, datetime.UTC) - reset).seconds < 600
    log, second_model = harness.run_worker(run_until_done(), *options, **start_options)

    assert (project.repository / "value").read_text() == "blue\n", log
    task = project.get_task("task")
    assert (task.result, task.check, task.merge, task.attempts) == ("Make it blue", "passed", "merged", 0)
    assert ((client.home / "allowed").exists(), (client.home / "denied").exists()) == (True, False)
    # No prompt of Covey's quotes the denied call, so only the loaded conversation has it.
    assert "guarded.sh denied" in json.dumps(second_model.requests[0])
    expected_counts = first_model.token_counts + second_model.token_counts
    usage = json.loads(project.run_covey("usage", "--json"))["total"]
    assert usage["inputTokens"] + usage["outputTokens"] == expected_counts.total()
    # Gemini CLI gives only the sum for a turn that fails.
    assert isinstance(client, Gemini) or usage["outputTokens"] == expected_counts["output"]
    assert ("costUsd" in usage) == isinstance(client, ClaudeCode)


def test_answer_to_a_permission_request_is_in_the_next_model_request(harness):
    client = harness.client
    if isinstance(client, ClaudeCode):
        client.write_home_file(".claude/settings.json", '{"permissions": {"defaultMode": "default"}}')
    harness.add_task("task")

    def script():
        assert "USE-TABS" in (yield build_guarded_call(client, "denied"))
        yield f"Use tabs{DONE}"

    with harness.start_worker(script(), preset=client.program) as (worker, model):
        read_log_match(worker, "asks for permission")
        harness.project.run_covey("task", "answer", "task", "USE-TABS")
        read_log_match(worker, "done in")

    assert (harness.project.get_task("task").result, len(model.requests)) == ("Use tabs", 2)
    assert not (client.home / "denied").exists()
    assert json.dumps(model.requests[-1]).count("USE-TABS") == 1
    transcript = harness.project.run_covey("task", "log", "task", "--json")
    assert transcript.count('"cost_usd"') == (2 if isinstance(client, ClaudeCode) else 0)


@pytest.mark.parametrize("harness", [ClaudeCode], indirect=True)
def test_claude_in_its_default_mode_has_the_tools_and_the_check_without_its_classifier(harness):
    harness.add_task("task")

    def script():
        assert "/planner" in (yield ToolCall("list_agents"))
        assert "tested old with 0 arguments" in (yield harness.client.build_shell_call("./lint && run-tests"))
        yield f"Nothing to do{DONE}"

    harness.run_worker(script(), preset="claude")

    assert harness.project.get_task("task").result == "Nothing to do"


def test_connected_client_runs_the_given_model_with_all_permissions(harness, monkeypatch):
    client, configure_model = harness.client, harness.client.configure_model
    model_name = {"claude": "claude-opus-4-6", "codex": "other", "gemini": "gemini-3-pro"}[client.program]
    client.working_directory.mkdir()
    monkeypatch.setattr(client, "configure_model", lambda model: (configure_model(model), client.connect()))
    (client.home / "go").touch()
    harness.add_task("task")

    def script():
        assert "/worker" in (yield ToolCall("list_agents"))
        yield build_guarded_call(client, "allowed")
        yield f"Run it{DONE}"

    log, model = harness.run_worker(script(), "--permissions", "all", preset=f"{client.program}:{model_name}")

    assert (harness.project.get_task("task").result, (client.home / "allowed").exists()) == (
        "Run it",
        True,
    ), log
    assert model_name in model.requests[0].get("model", model.last_path)


def test_missing_login_is_named_before_any_task_is_taken(harness):
    harness.add_task("task")
    (home := harness.client.home / "empty").mkdir()
    environment = dict.fromkeys(["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "GEMINI_API_KEY"])
    environment |= {"GOOGLE_GEMINI_BASE_URL": None, "HOME": str(home)}

    log, _ = harness.run_worker(None, preset=harness.client.program, environment=environment, status=1)

    assert re.search(rf"{harness.client.program} cannot take tasks\. .*[Ll]og in", log)
    assert "started" not in log
