"""`covey report`, and the times that its --since takes."""

import datetime
import json
import time

import pytest

from covey.cli.since import parse_since
from covey.operations import table
from covey.operations.delivery import RecordMerges, SuspendTask
from covey.operations.usage import RecordUsage
from covey.protocol.delivery import GitState, MergeRecord
from covey.protocol.usage import AttemptRecord, Usage
from tests.support.tmux import open_terminal
from tests.support.waiting import wait_until

COMMIT = "a" * 40
SATURDAY_MORNING = datetime.datetime(2027, 1, 9, 8, 30).astimezone()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8h", "2027-01-09 00:30"),
        ("1h30m", "2027-01-09 07:00"),
        ("2 days ago", "2027-01-07 08:30"),
        ("1.5 hrs", "2027-01-09 07:00"),
        ("Yesterday", "2027-01-08 00:00"),
        ("yesterday at 6pm", "2027-01-08 18:00"),
        ("today", "2027-01-09 00:00"),
        ("last Sat", "2027-01-02 00:00"),
        ("friday 17:45", "2027-01-08 17:45"),
        ("18:00", "2027-01-08 18:00"),
        ("12am", "2027-01-09 00:00"),
        ("7 am", "2027-01-09 07:00"),
        ("2027/1/3", "2027-01-03 00:00"),
        ("2027-01-03 9:15", "2027-01-03 09:15"),
        ("2027-01-03T09:15:00", "2027-01-03 09:15"),
    ],
)
def test_since_takes_durations_days_and_times(text, expected):
    assert parse_since(text, SATURDAY_MORNING) == datetime.datetime.fromisoformat(expected).astimezone()


@pytest.mark.parametrize("text", ["", "8", "3 months", "25:00", "13pm", "soon", "2027-02-30", "1/8/2027"])
def test_since_rejects_what_is_ambiguous_or_invalid(text):
    with pytest.raises(ValueError, match=r"."):
        parse_since(text, SATURDAY_MORNING)


def run_task(client, task_id, cost_usd):
    client.call(table.CreateTask(task_id=task_id, title=f"The 長い title of {task_id} " * 4))
    client.call(table.ClaimTask(task_id=task_id))
    days = {str(datetime.date.today()): Usage(1000, 10, cost_usd)}
    record = AttemptRecord(started_at=round(time.time() * 1000), agent="claude", days=days)
    client.call(RecordUsage(task_id=task_id, attempt_id="0" * 16, record=record))


def test_report_covers_the_period_and_fits_one_screen(machine):
    laptop = machine("laptop").start_node()
    assert "nothing needs you" in laptop.run_command("report").stdout
    assert "is in the future" in laptop.run_expecting_error("report", "--since", "2999-01-01")
    with laptop.open_client("ada") as ada:

        def finish_task(task_id, state=None):
            ada.call(table.CompleteTask(task_id=task_id, git=GitState(COMMIT, base=COMMIT)))
            if state:
                ada.call(RecordMerges(records={task_id: MergeRecord(state, COMMIT, target="main")}))

        for task_id in ("old", "late", "pending"):
            run_task(ada, task_id, 100)
            finish_task(task_id, "merged" * (task_id == "old"))
        start = datetime.datetime.now().astimezone() + datetime.timedelta(milliseconds=1)
        wait_until(lambda: time.time() > start.timestamp())
        ada.call(RecordMerges(records={"late": MergeRecord("merged", COMMIT, target="main")}))
        for task_id in ("broken", "asks", *(f"new-{number}" for number in range(30))):
            run_task(ada, task_id, 0.25)
        ada.call(table.FailTask(task_id="broken", reason="No disk\x1b[2J", requeue=False))
        ada.call(SuspendTask(task_id="asks", question="Which port?"))
        for number in range(30):
            finish_task(f"new-{number}", "merged")

    report = json.loads(laptop.run_command("report", "--since", start.isoformat(), "--json").stdout)
    assert report["counts"] == {"needsYou": 1, "failed": 1, "unmerged": 1, "merged": 31, "done": 0}
    assert (report["merged"][-1]["taskId"], report["unmerged"][0]["taskId"]) == ("late", "pending")
    assert (report["usage"]["costUsd"], report["failed"][0]["note"]) == (8, "No disk\x1b[2J")

    with open_terminal(laptop, "report") as terminal:
        lines = terminal.wait_for_exit()
    assert lines[0].startswith("Since ")
    assert len(lines) <= 22
    assert [line.split()[0] for line in lines if line and line[0] != " "][1:] == [
        *["Needs", "Failed:", "Unmerged:", "Merged:", "Open", "Cost"]
    ]
    assert all(text in "\n".join(lines) for text in ("Which port?", "No disk", "Merged: 32", "$308.00"))

    listing = laptop.run_command("task", "list").stdout.splitlines()
    assert [line.split()[:2] for line in listing[1:3]] == [["asks", "needs_input"], ["broken", "failed"]]
    assert "no longer needs you" in laptop.run_command("task", "cancel", "broken").stdout
    assert "broken" not in laptop.run_command("task", "list").stdout


def test_delete_asks_at_a_terminal(machine):
    laptop = machine("laptop").start_node()
    laptop.run_command("task", "add", "Secret", "--id", "secret")
    for answer in ("", "y"):
        assert "Secret" in laptop.run_command("task", "list").stdout
        with open_terminal(laptop, "task", "delete", "secret") as terminal:
            terminal.wait_for_text("secret", "Secret")
            terminal.wait_for_text("[y/N]")
            terminal.run_tmux("send-keys", answer, "Enter")
            lines = terminal.wait_for_exit()
        assert ("Deleted secret" in lines[-1]) == (answer == "y")
    assert "Secret" not in laptop.run_command("task", "list").stdout
