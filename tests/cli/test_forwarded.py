"""Short commands that the running node executes for `covey`."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.waiting import wait_until


@pytest.fixture
def laptop(machine):
    return machine().start_node()


def run_with_import_log(laptop, *arguments, **options):
    """Return the command's status, stdout and stderr, and whether the node ran it."""
    laptop.env["PYTHONPROFILEIMPORTTIME"] = "1"
    result = laptop.run_command(*arguments, check=False, **options)
    del laptop.env["PYTHONPROFILEIMPORTTIME"]
    errors = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    return (result.returncode, result.stdout, errors), " click\n" not in result.stderr


def test_output_is_that_of_the_commands_own_process(laptop):
    laptop.run_command("set", "large", "-", stdin="é\x1b[0m" * 900)
    for number in range(8):
        laptop.run_command("set", f"copy{number}", "x" * 30_000)
    laptop.run_command("task", "add", "--id", "first", "Ünï\x1b[2J")
    commands = [
        ("get", "large"),
        ("get", "--json"),
        ("get", "missing"),
        ("task", "show", "first"),
        ("inbox",),
    ]
    commands += [("task", "list"), ("task", "list", "--json"), ("task", "add", "--id", "first", "Again")]

    forwarded_results = [run_with_import_log(laptop, *command) for command in commands]
    # The node would print its own local times.
    laptop.env["TZ"] = "XYZ-13"
    local_results = [run_with_import_log(laptop, *command) for command in commands]

    assert forwarded_results == [(output, True) for output, _ in local_results]
    assert not any(was_forwarded for _, was_forwarded in local_results)


def test_files_stdin_waits_and_usage_errors_stay_in_the_commands_process(laptop):
    (laptop.cwd / "plan.md").write_text("- [ ] From a file\n")
    for arguments, expected_text in (
        (("task", "add", "--file", laptop.cwd / "plan.md"), "Added 1."),
        (("task", "add", "From stdin", "-d", "-"), "Created task"),
        (("inbox", "--wait", 1), "No unread mail."),
        (("get", "--help"), "Usage: covey get"),
        (("set", "key"), "Give either a value or --delete."),
    ):
        output, was_forwarded = run_with_import_log(laptop, *arguments, stdin="Detail")
        assert (expected_text in str(output), was_forwarded) == (True, False)
    assert len(json.loads(laptop.run_command("task", "list", "--json").stdout)) == 2


def test_command_acts_with_its_own_seat(laptop):
    laptop.env["COVEY_AGENT"] = "ada"
    _, was_forwarded = run_with_import_log(laptop, "task", "add", "--id", "deploy", "Deploy")
    assert was_forwarded
    assert "/ada\n" in laptop.run_command("task", "show", "deploy").stdout


def test_mail_stays_unread_if_it_cannot_be_printed(laptop):
    laptop.run_command("inbox", "--as", "ada")
    laptop.run_command("say", "--to", "ada", "Hello")
    read_end, write_end = os.pipe()
    os.close(read_end)
    with laptop.spawn_command("inbox", "--as", "ada", stdout=write_end, stderr=subprocess.PIPE) as inbox:
        os.close(write_end)
        assert (inbox.stderr.read(), inbox.wait()) == (b"", 1)

    assert "Hello" in laptop.run_command("inbox", "--as", "ada").stdout
    assert "Hello" not in laptop.run_command("inbox", "--as", "ada").stdout


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("task", "add", "Once"), "Created task"),
        (("set", "key", 1), "Saved"),
        (("say", "Hi"), "may or may not"),
    ],
)
def test_only_a_safe_command_is_repeated_after_the_node_dies(laptop, arguments, expected_text):
    node = psutil.Process(laptop.get_status().pid)
    node.send_signal(signal.SIGSTOP)
    with laptop.spawn_command(*arguments, stderr=subprocess.STDOUT, text=True) as command:
        process = psutil.Process(command.pid)
        wait_until(lambda: process.net_connections("unix") and process.status() == psutil.STATUS_SLEEPING)
        node.kill()
        assert expected_text in command.stdout.read()
