"""The commands that start, stop and configure the node."""

import json
import os
import sqlite3
import stat

import pytest

from covey.operations.table import PullContext, PushContext
from tests.support.cli_runner import CoveyCliRunner
from tests.support.waiting import wait_until


def test_node_lifecycle(machine):
    # This exceeds the length limit of a socket path.
    laptop = machine("x" * 90)
    assert "stopped" in laptop.run_command("status").stdout
    assert not laptop.path.exists(), "looking changes nothing"
    assert "covey connect" in laptop.run_command("up").stdout
    first_pid = laptop.get_status().pid
    laptop.run_command("up")
    assert laptop.get_status().pid == first_pid
    with laptop.open_client() as client:
        client.call(PushContext(key="k", value="kept"))
    wait_until(
        lambda: (
            (report_path := laptop.path / "shared_context.md").exists()
            and '"k": "kept"' in report_path.read_text("utf-8")
        )
    )

    restarted = laptop.run_command("start", "--topic", " short ")
    assert "can be guessed" in restarted.stderr
    assert laptop.get_status().pid != first_pid
    assert laptop.run_command("config", "get", "topic").stdout == "short\n"
    with laptop.open_client() as client:
        assert client.call(PullContext()).values == {"k": "kept"}
    if os.name == "posix":
        for path in (
            laptop.path,
            *laptop.path.glob("*.json"),
            *laptop.path.glob("*.db*"),
            laptop.path / "node.endpoint",
        ):
            assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path

    assert "Stopped" in laptop.run_command("stop").stdout
    assert "not running" in laptop.run_command("stop").stdout


def test_log_follows_complete_entries_across_archiving(machine):
    laptop = machine().start_node()
    with laptop.spawn_command("log", text=True) as log, laptop.open_client() as client:
        next(line for line in log.stdout if line.startswith("## Audit Trail"))
        for number in range(450):
            client.call(PushContext(key=f"k{number}", value=1))
        keys = (line.split("`")[1] for line in log.stdout if line.startswith("- **Keys"))
        logged_keys = [next(keys) for _ in range(450)]
        log.kill()
    assert logged_keys == [f"k{number}" for number in range(450)]


def test_spaces_are_separate_nodes(machine):
    laptop = machine()
    assert laptop.create_invite() != laptop.run_command("--space", "Work", "pair").stdout.split()[-1]
    assert (laptop.path / "spaces" / "work" / "identity.json").exists()
    assert "cannot name a space" in laptop.run_expecting_error("--space", "../out", "status")


def test_unknown_commands_and_flags_are_errors(machine):
    laptop = machine()
    assert "stat" in laptop.run_expecting_error("stat")
    assert "--topci" in laptop.run_expecting_error("start", "--topci", "x")


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("config.json", '{"topic": "t",\n "peers": [],}', "line 2"),
        ("config.json", '{"auth": "strcit"}', "Use one of: open, strict"),
        ("config.json", '{"peers": [{"pubkey": "abc"}]}', "64 hex digits"),
        ("config.json", '{"version": 9}', "Upgrade Covey"),
        ("config.json", "", "not valid JSON"),
        ("identity.json", '{"seed": "01",}', "not valid JSON"),
        ("identity.json", '{"seed": "01"}', "64 hex digits"),
    ],
)
def test_invalid_file_is_reported_and_unchanged(machine, name, content, expected_error):
    laptop = machine()
    laptop.path.mkdir()
    (laptop.path / name).write_text(content)
    for command in ("up", "pair"):
        error_text = laptop.run_expecting_error(command)
        assert expected_error in error_text
        assert name in error_text
    assert (laptop.path / name).read_text() == content


@pytest.mark.parametrize("corruption", ["not a database", "from a newer Covey"])
def test_unreadable_database_is_reported_to_mcp_client_and_unchanged(machine, corruption):
    laptop = machine()
    laptop.path.mkdir()
    path = laptop.path / "covey.db"
    if corruption == "not a database":
        path.write_text("notes" * 100)
    else:
        (database := sqlite3.connect(path)).execute("PRAGMA user_version=99")
        database.close()
    before = path.read_bytes()
    assert "covey.db" in laptop.run_expecting_error("mcp")
    assert path.read_bytes() == before


def test_p2pa_directory_is_never_written(machine):
    laptop = machine()
    laptop.path.mkdir()
    (laptop.path / "shared_context.md").write_text("# P2PA Shared Context\n")
    for command in (["up"], ["mcp"], ["config", "set", "auth", "open"]):
        assert "covey import" in laptop.run_expecting_error(*command)
    assert [path.name for path in laptop.path.iterdir()] == ["shared_context.md"]


def test_config_commands_preserve_other_keys(machine):
    laptop = machine()
    laptop.path.mkdir()
    (path := laptop.path / "config.json").write_text('{"requireSignatures": false, "netwrok": "lan"}')
    laptop.run_command("auth", "require-signatures")
    laptop.run_command("config", "set", "Lease-Seconds", "60")
    assert "Use one of" in laptop.run_expecting_error("config", "set", "transports", "pigeon")
    assert "Did you mean lease_seconds" in laptop.run_expecting_error("config", "set", "lease_secs", "1")
    assert json.loads(path.read_text()) == {
        "version": 1,
        "netwrok": "lan",
        "require_signatures": True,
        "lease_seconds": 60,
    }
    assert "Did you mean network" in laptop.run_command("status").stderr
    laptop.run_command("config", "unset", "lease_seconds")
    assert laptop.run_command("config", "get", "lease_seconds").stdout == "300\n"


def test_help_command_and_suggestions(machine):
    laptop = machine()
    assert "'task'" in laptop.run_expecting_error("tasks")
    assert laptop.run_command("help", "task", "add").stdout.startswith("Usage: covey task add")
    command_list = laptop.run_command("help").stdout.partition("Tasks and workers:")[2]
    assert "  work " in command_list.partition("\n\n")[0]
    assert "  invite " in command_list.partition("Other machines:")[2].partition("\n\n")[0]
    assert "..." not in command_list, "no summary is truncated"


def test_path_settings_are_saved_as_absolute(machine, monkeypatch):
    cli_runner = CoveyCliRunner(machine())
    monkeypatch.chdir(working_directory := cli_runner.machine.cwd)
    for name, raw_value, expected in [
        ("hub_files", "files", str(working_directory / "files")),
        ("hub_files", "s3://bucket/hub", "s3://bucket/hub"),
        ("hub_database", "sqlite:///hub.db", f"sqlite:///{working_directory / 'hub.db'}"),
        ("hub_database", "postgresql:///covey", "postgresql:///covey"),
        ("hub_database", "", ""),
    ]:
        assert cli_runner("config", "set", name, raw_value) == f"Saved {name}.\n"
        assert cli_runner("config", "get", name) == f"{expected}\n"
