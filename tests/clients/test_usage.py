"""Transcripts, usage and limits with each real client, against the scripted model's own count of tokens."""

import contextlib
import json

import pytest

from tests.clients.adapters import get_adapters_directory
from tests.clients.real_clients import ClaudeCode, Codex, Gemini
from tests.clients.test_delivery import DONE, DeliveryHarness

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(params=[ClaudeCode, Codex, Gemini])
def harness(request, tmp_path):
    with contextlib.closing(DeliveryHarness(request.param, tmp_path)) as harness:
        yield harness


def read_total(harness):
    return json.loads(harness.project.run_covey("usage", "--json"))["total"]


def test_command_has_a_transcript_and_a_resumed_session_is_counted_once(harness):
    client, project = harness.client, harness.project
    resume_options = {
        ClaudeCode: ["--continue"],
        Codex: ["resume", "--last", "-"],
        Gemini: ["--resume", "latest"],
    }

    def make_change():
        yield from harness.iter_edit_calls("new")
        yield client.build_shell_call("./lint")
        yield f"FIRST-ANSWER{DONE}"

    def change_nothing():
        yield f"Nothing to do{DONE}"

    harness.add_task("first")
    _, first_model = harness.run_worker(make_change())
    harness.add_task("second")
    _, second_model = harness.run_worker(change_nothing(), client_options=resume_options[type(client)])

    assert "FIRST-ANSWER" in json.dumps(second_model.requests[0])
    expected_counts, total = first_model.token_counts + second_model.token_counts, read_total(harness)
    assert (total["inputTokens"], total["outputTokens"]) == (
        expected_counts["input"],
        expected_counts["output"],
    )
    assert "hasUnreportedTokens" not in total
    assert ("costUsd" in total) == isinstance(client, ClaudeCode)
    transcript = project.run_covey("task", "log", "first")
    assert ("echo new > value" if isinstance(client, Codex) else "+new") in transcript
    assert "| linted 42 files" in transcript
    assert "agent   FIRST-ANSWER" in transcript
    assert '"type"' not in transcript


@pytest.mark.parametrize("preset", [None, "claude"])
@pytest.mark.parametrize("harness", [ClaudeCode], indirect=True)
def test_claude_code_stops_within_its_turn_at_a_limit_on_cost(harness, preset):
    project = harness.project
    harness.add_task("task")
    (project.machine.path / "adapters").symlink_to(get_adapters_directory())
    harness.client.write_home_file(".claude/settings.json", '{"permissions": {"defaultMode": "acceptEdits"}}')
    project.run_covey("task", "edit", "task", "--max-cost", "0.02")

    def script():
        yield from harness.iter_edit_calls("partial")
        for _ in range(30):
            yield harness.client.build_shell_call("ls")

    log, model = harness.run_worker(script(), preset=preset)

    task, total = project.get_task("task"), read_total(harness)
    assert task.question.endswith("covey task edit task --max-cost USD"), log
    assert task.attempts == 0
    assert 0.02 <= total["costUsd"] < 0.03
    assert total["inputTokens"] == model.token_counts["input"]
    assert project.run_git("show", "covey/task:value").strip() == "partial"
