"""Listings that are larger than a page."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from covey.client import mailbox, session
from covey.client.session import Session
from covey.operations.table import ListTasks, OverrideContext
from tests.support import cli_runner as support
from tests.support.workers import create_agent, start_machine

cli_runner, cli_machine = support.cli_runner, support.cli_machine

VALUE = "x" * 60_000
KEY_COUNT = 800
DOCUMENT_BYTES = KEY_COUNT * len(VALUE)
# ru_maxrss would include the peak of the process that forked this one.
RUN_AND_REPORT_STATUS = """
import atexit, runpy, sys
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read()))
runpy.run_module("covey", run_name="__main__")
"""


def parse_peak_memory(status_text):
    return 1024 * int(status_text.partition("VmHWM:")[2].split()[0])


def run_and_measure(machine, *arguments):
    """Return the stdout of `covey` with `arguments`, and its peak resident memory in bytes."""
    command = [sys.executable, "-c", RUN_AND_REPORT_STATUS, *arguments]
    result = subprocess.run(command, env=machine.env, capture_output=True, text=True, check=True, timeout=120)
    return result.stdout, parse_peak_memory(result.stderr)


@pytest.fixture
def small_pages(monkeypatch):
    for module in (session, mailbox):
        monkeypatch.setattr(module, "LIST_PAGE_BYTES", 300)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_listing_a_large_document_takes_less_memory_than_half_its_size(tmp_path):
    with start_machine(tmp_path) as machine:
        with machine.open_client() as client:
            for start in range(0, KEY_COUNT, 10):
                values = {f"key/{index:03}": VALUE for index in range(start, start + 10)}
                client.call(OverrideContext(values=json.dumps(values)))
        node_status_path = Path(f"/proc/{machine.get_status().pid}/status")
        node_baseline = parse_peak_memory(node_status_path.read_text("ascii"))
        _, command_baseline = run_and_measure(machine, "get", "key/000")

        table, table_peak = run_and_measure(machine, "get")
        document, json_peak = run_and_measure(machine, "get", "--json")
        with create_agent(machine, "reader") as agent:
            assert agent.state() == json.loads(document) == {f"key/{i:03}": VALUE for i in range(KEY_COUNT)}
        node_peak = parse_peak_memory(node_status_path.read_text("ascii"))

    assert len(table.splitlines()) == KEY_COUNT
    assert node_peak - node_baseline < DOCUMENT_BYTES / 2
    assert max(table_peak, json_peak) - command_baseline < DOCUMENT_BYTES / 2


@pytest.mark.usefixtures("small_pages")
def test_task_listing_is_complete_across_pages(cli_runner):
    with cli_runner.create_agent("planner") as agent:
        assert cli_runner.run_json("task", "list") == []
        task_ids = [agent.add_task(f"Task {index}", task_id=f"t{index:02}").task_id for index in range(20)]
        listing = agent.call(ListTasks())
    assert [task.task_id for task in listing.tasks] == task_ids
    assert (listing.cursor, listing.counts["shown"]) == (None, 20)
    assert [task["taskId"] for task in cli_runner.run_json("task", "list")] == task_ids
    assert [line.split()[0] for line in cli_runner("task", "list").splitlines()[1:]] == task_ids


@pytest.mark.usefixtures("small_pages")
def test_task_that_closes_between_pages_is_listed_once(cli_runner):
    reader = Session(cli_runner.machine.state_directory, "reader")
    with cli_runner.create_agent("planner") as agent:
        for index in range(20):
            agent.add_task(f"Task {index}", task_id=f"u{index:02}")
        replies = reader.iter_pages(ListTasks(status="all"))
        tasks = next(replies).result.tasks
        assert len(tasks) < 20
        agent.complete("u00")
        tasks += [task for reply in replies for task in reply.result.tasks]
    reader.close()
    assert [task.task_id for task in tasks].count("u00") == 1


@pytest.mark.usefixtures("small_pages")
def test_inbox_returns_every_page_of_unread_messages(cli_runner):
    with cli_runner.create_agent("sender") as sender, cli_runner.create_agent("receiver") as receiver:
        texts = [f"Message {index}" for index in range(20)]
        for text in texts:
            sender.say(text, "receiver")
        assert [event.text for event in receiver.inbox()] == texts
        assert receiver.inbox() == []
