"""What the command driver adds to an agent's command, and reads from its output."""

import datetime
import json
import tomllib
from pathlib import Path

import pytest

from covey.worker.drivers.agent_output import extract_answer, extract_error
from covey.worker.drivers.allowed_commands import list_allowed_commands
from covey.worker.drivers.base import Turn
from covey.worker.drivers.invocation import prepare_invocation
from covey.worker.drivers.reset_time import parse_reset_time

CLAUDE_RULES = ["--allowedTools=Bash(npm test)", "--allowedTools=Bash(npm test *)"]
CLAUDE_OPTIONS = ["--output-format=stream-json", "--verbose", *CLAUDE_RULES]
NO_LOGIN_SHELL = "--config=allow_login_shell=false"


def create_turn(home, check="npm test", extra_directories=()):
    return Turn(
        prompt="# Task\n",
        directory=home / "worktree",
        checkout_directory=home / "code/app",
        extra_directories=extra_directories,
        environment={"HOME": str(home)},
        project_commands=(check,) if check else (),
        check_command=check,
        timeout_seconds=None,
        should_stop=lambda: False,
    )


def write_gemini_file(home, name, value):
    (home / ".gemini").mkdir(exist_ok=True)
    (home / ".gemini" / name).write_text(f"// A comment.\n{json.dumps(value)}")


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("node --test", ["node --test ..."]),
        ("rm -rf build && make test", ["rm -rf build && make test", "rm -rf build", "make test ..."]),
        ("pytest -k 'a or b' | tee log", ["pytest -k 'a or b' ...", "tee log"]),
        ("cd web && CI=1 npm test", []),
        ("./generate | sh", ["./generate ..."]),
        ('sh -c "a && b c"', []),
        ('python -c "print(1), Bash"', []),
        ("pytest tests/*.py", []),
    ],
)
def test_only_literal_commands_are_allowed_and_only_tests_accept_arguments(check, expected):
    allowed_commands = list_allowed_commands((check, "npm ci"), check)
    assert [each.text + " ..." * each.accepts_arguments for each in allowed_commands] == [*expected, "npm ci"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            ["npx", "@anthropic-ai/claude-code", "-p"],
            ["npx", "@anthropic-ai/claude-code", "-p", *CLAUDE_OPTIONS],
        ),
        (["claude", "-p", "--", "Go"], ["claude", "-p", *CLAUDE_OPTIONS, "--", "Go"]),
        (["claude", "-p", "--output-format=text"], ["claude", "-p", "--output-format=text", *CLAUDE_RULES]),
        (["codex", "-c", "a=1", "exec"], ["codex", NO_LOGIN_SHELL, "-c", "a=1", "exec", "--json"]),
        (["sh", "-c", "claude -p"], ["sh", "-c", "claude -p"]),
        (["aider"], ["aider"]),
    ],
)
def test_options_are_added_where_the_agent_reads_them(tmp_path, command, expected):
    with prepare_invocation(command, create_turn(tmp_path)) as invocation:
        assert invocation.command == expected


@pytest.mark.parametrize(
    ("agent", "option"),
    [("claude", "--add-dir"), ("codex", "--add-dir"), ("gemini", "--include-directories")],
)
def test_agent_may_edit_the_extra_directories(tmp_path, agent, option):
    with prepare_invocation([agent], create_turn(tmp_path, extra_directories=(tmp_path,))) as invocation:
        assert f"{option}={tmp_path}" in invocation.command


def test_gemini_keeps_the_policy_paths_of_its_settings(tmp_path):
    write_gemini_file(tmp_path, "settings.json", {"policyPaths": ["//server/policies"]})
    with prepare_invocation(["gemini"], create_turn(tmp_path)) as invocation:
        policy_path = Path(invocation.command[-2].removeprefix("--policy="))
        assert tomllib.loads(policy_path.read_text())["rule"][0]["commandPrefix"] == "npm test"
        assert invocation.command[-1] == "--policy=//server/policies"
    assert not policy_path.exists()


@pytest.mark.parametrize(
    ("rules", "check", "is_trusted"),
    [
        ({}, "", False),
        ({}, "npm test", True),
        ({"code/other": "TRUST_PARENT"}, "", True),
        ({"code": "TRUST_FOLDER", "code/app": "DO_NOT_TRUST"}, "npm test", False),
    ],
)
def test_gemini_trusts_a_worktree_as_it_does_the_checkout(tmp_path, rules, check, is_trusted):
    write_gemini_file(tmp_path, "trustedFolders.json", {str(tmp_path / path): rules[path] for path in rules})
    with prepare_invocation(["gemini"], create_turn(tmp_path, check)) as invocation:
        assert ("GEMINI_CLI_TRUST_WORKSPACE" in invocation.environment) == is_trusted


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("You've hit your 5-hour limit · resets 5pm (UTC)", "2026-12-30T17:01Z"),
        ("You've hit your 5-hour limit · resets 12:30am (Asia/Tokyo)", "2026-12-30T15:31Z"),
        ("resets 9am (UTC)", "2026-12-31T09:01Z"),
        ("You've hit your weekly limit · resets Jan 2, 9:59am (UTC)", "2027-01-02T10:00Z"),
        ("try again at Jan 2nd, 2027 12:59 AM.", "2027-01-02T01:00"),
        ("Your quota will reset after 2h5m0s.", "2026-12-30T14:05Z"),
        ("retryDelayMs: 7200000,", "2026-12-30T14:00Z"),
        ("resets 11:55am (UTC)", None),
        ("resets Feb 31, 5pm", None),
        ("resets 5 counters", None),
    ],
)
def test_reset_time_is_read_from_a_clock_time(message, expected):
    now = datetime.datetime.fromisoformat("2026-12-30T12:00Z").timestamp()
    expected_time = expected and datetime.datetime.fromisoformat(expected).timestamp()
    assert parse_reset_time(message, now) == expected_time


def test_text_answer_that_quotes_an_event_is_kept():
    answer = 'It prints:\n{"type": "result", "result": "other"}\nCOVEY_OUTCOME: done'
    assert extract_answer(answer) == answer


def test_error_of_a_json_stream_excludes_the_output_of_tools():
    events = [
        {"type": "item.completed", "item": {"type": "command_execution", "aggregated_output": "HTTP 429"}},
        {"type": "turn.failed", "error": {"message": "The context is full."}},
    ]
    assert extract_error("\n".join(map(json.dumps, events))) == "The context is full."
