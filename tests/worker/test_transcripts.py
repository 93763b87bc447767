"""Transcripts: the files, their bounds, and `covey task log`."""

import json
import subprocess

import pytest

from covey.config.redaction import Redactor
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.worker.drivers.events import DiagnosticOutput, FileEdit, MessageChunk, ToolCall
from covey.worker.transcript.entries import Note
from covey.worker.transcript.reader import TranscriptReader
from covey.worker.transcript.store import TranscriptQuota, TranscriptStore
from covey.worker.transcript.writer import TranscriptWriter
from tests.support.waiting import wait_until
from tests.support.workers import wait_for_log

# It ends with its own first character, so a complete match also looks like the start of another.
SECRET = "sk-0123456789abcdefs"


@pytest.fixture
def quota(tmp_path):
    return TranscriptQuota(TranscriptStore(StateDirectory(tmp_path)), max_megabytes=1)


def open_transcript(quota, task_id="task"):
    path = quota.store.get_path(task_id, "0" * 16)
    return TranscriptWriter(path, quota, Redactor({"API_KEY": SECRET})), TranscriptReader(path), path


def list_texts(page):
    return [entry.event.text for entry in page.entries]


def read_transcript_bytes(machine):
    return b"".join(path.read_bytes() for path in machine.path.glob("transcripts/*"))


def test_secret_is_redacted_wherever_a_stream_splits_it(quota):
    writer, reader, path = open_transcript(quota)
    text = f"key {SECRET} and sk-0"
    for index in range(len(text)):
        writer.write_event(MessageChunk(text[:index]))
        writer.write_event(DiagnosticOutput("noise\n"))
        writer.write_event(MessageChunk(text[index:]))
        writer.end_turn()

    events = [entry.event for entry in reader.read_page().entries]
    messages = "".join(event.text for event in events if isinstance(event, MessageChunk))
    assert messages == "key [redacted API_KEY] and sk-0" * len(text)
    assert path.stat().st_mode & 0o077 == 0


def test_tool_call_is_redacted_before_it_is_truncated(quota):
    writer, reader, path = open_transcript(quota)
    unchanged_lines = "".join(f"line {index}\n" for index in range(50_000))
    edit = FileEdit(
        SECRET, f"{unchanged_lines}old\n{unchanged_lines}", f"{unchanged_lines}{SECRET}\n{unchanged_lines}"
    )
    output = f"{SECRET} " * 100_000
    writer.write_event(
        ToolCall(call_id="1", title=f"\ud800{SECRET}", status="failed", output=output, edits=(edit,))
    )

    (call,) = (entry.event for entry in reader.read_page().entries)
    assert (b"sk-0" in path.read_bytes(), b"cdefs" in path.read_bytes()) == (False, False)
    assert "characters omitted" in call.output
    assert call.edits[0].new_text.split("\n")[2:5] == ["line 49999", "[redacted API_KEY]", "line 0"]
    assert path.stat().st_size < 40_000


def test_full_transcript_keeps_its_end_and_its_offsets(quota):
    writer, reader, path = open_transcript(quota)
    followed, offset = [], 0
    expected = [f"{index:0200}" for index in range(2000)]
    for index, text in enumerate(expected):
        writer.write_event(Note(text))
        assert path.stat().st_size < quota.max_file_bytes + 100
        if index % 100 == 99:
            page = reader.read_page(offset)
            followed, offset = followed + list_texts(page), page.end_offset
    assert followed == expected

    kept = reader.read_page()
    assert kept.start_offset == kept.first_offset > 0
    assert list_texts(kept) == expected[-len(kept.entries) :]
    page = reader.read_tail(1000)
    read_backward = list_texts(page)
    assert len(read_backward) < 10
    while page.start_offset > page.first_offset:
        page = reader.read_tail(1000, before_offset=page.start_offset)
        read_backward[:0] = list_texts(page)
    assert read_backward == list_texts(kept)


def test_reader_skips_a_damaged_line_and_waits_for_an_unfinished_one(quota):
    writer, reader, path = open_transcript(quota)
    writer.write_event(Note("first"))
    with path.open("ab", buffering=0) as file:
        file.write(b'\xff\x00 not JSON\n{"at":1,"event":{"type":"from a later version"}}\n{"at":1,"event":')
        page = reader.read_tail()
        file.write(b'{"type":"note","text":"second"}}\n')
    assert list_texts(page) + list_texts(reader.read_page(page.end_offset)) == ["first", "second"]


def test_oldest_transcripts_are_removed_at_the_total_limit_and_stay_removed(quota):
    first_writer, first_reader, _ = open_transcript(quota, "..")
    for index in range(30):
        writer, reader, _ = open_transcript(quota, f"task{index}")
        for _ in range(10):
            writer.write_event(Note("x" * 10_000))
        assert sum(entry.stat().st_size for entry in quota.store.list_files()) <= 1_000_000
    first_writer.write_event(Note("late"))

    assert len(reader.read_page().entries) == 10
    with pytest.raises(CoveyError) as error:
        first_reader.read_page()
    assert error.value.code == "transcript_not_found"


def test_log_follows_a_task_live_through_its_attempts(project):
    project.machine.env["API_KEY"] = SECRET
    project.add_task(
        "task",
        r"""
        [ $RUN != 1 ] || { echo "first try" >&2; exit 1; }
        printf 'key %s \033[31mred\033]0;title\007\rend\n' "$API_KEY"
        until [ -e "$SCRATCH/seen" ]; do sleep 0.02; done
        [ $RUN = 2 ] || touch fixed
        """,
    )
    assert "No worker has started" in project.run_covey("task", "log", "task", status=1)
    with project.machine.spawn_command("task", "log", "-f", "task", stderr=subprocess.STDOUT) as follower:
        worker = project.start_worker("--until-empty", "--worktree", "--check", "ls fixed")
        # The script ends only once its output has been shown.
        output = b"".join(iter(lambda: (line := follower.stdout.readline()) * (b"key " not in line), b""))
        (project.scratch / "seen").touch()
        output = (output + follower.communicate(timeout=60)[0]).decode()
    wait_for_log(worker)

    assert follower.returncode == 0
    position = 0
    for expected in (
        "Attempt 2 of task",
        "prompt  # ",
        "failed  the check",
        "fix round 1",
        "key [redacted API_KEY] red",
    ):
        position = output.index(expected, position)
    assert "passed  the check" in output[position:]
    assert output.endswith("end     done\n")
    assert not set(output) & set("\x1b\x07\r")
    assert "stderr  first try" in project.run_covey("task", "log", "task", "--attempt", "1")
    json_output = project.run_covey("task", "log", "task", "--json")
    entries = [json.loads(line) for line in json_output.splitlines()]
    assert {entry["attempt"] for entry in entries} == {2}
    assert [entry["event"]["passed"] for entry in entries if entry["event"]["type"] == "check"] == [
        False,
        True,
    ]
    assert "\x1b" not in json_output
    assert SECRET.encode() not in read_transcript_bytes(project.machine)
    assert "It has had 2" in project.run_covey("task", "log", "task", "--attempt", "3", status=1)
    assert 'Did you mean "task"' in project.run_covey("task", "log", "tusk", status=1)


def test_deleting_a_task_erases_its_transcript_and_the_prompts_that_quote_it(project):
    project.add_task("private", "echo CONFIDENTIAL")
    project.add_task("dependent", "echo unrelated", deps=["private"])
    project.run_worker()
    assert "CONFIDENTIAL" in project.run_covey("task", "log", "dependent")

    project.run_covey("task", "delete", "private")

    wait_until(lambda: b"CONFIDENTIAL" not in read_transcript_bytes(project.machine))
    assert "was deleted" in project.run_covey("task", "log", "private", status=1)
    output = project.run_covey("task", "log", "dependent")
    assert "prompt erased" in output
    assert "agent   unrelated" in output


def test_log_follows_the_next_attempt_after_a_worker_is_killed(project):
    project.add_task("task", 'echo "run $RUN"; [ $RUN != 1 ] || sleep 60')
    worker = project.start_worker()
    with project.machine.spawn_command("task", "log", "-f", "task", text=True) as follower:
        try:
            assert any("run 1" in line for line in iter(follower.stdout.readline, ""))
            # Until it is waited for, its process id exists.
            worker.kill()
            project.run_worker()
            assert "run 2" in follower.communicate(timeout=30)[0]
        finally:
            follower.kill()
