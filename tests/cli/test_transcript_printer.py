"""How `covey task log` prints the events that Claude Code's adapter sends."""

from acp import schema

from covey.cli.commands.task.transcript_printer import TextPrinter
from covey.worker.drivers.acp.tool_calls import ToolCallTracker
from covey.worker.drivers.events import UsageReported
from covey.worker.transcript.entries import AttemptEnded, Entry


def test_edit_and_usage_are_printed_once_and_output_has_no_code_fence(capsys):
    events = [UsageReported(input_tokens=3000, output_tokens=1)]
    tracker = ToolCallTracker(events.append)

    def apply_update(status, path, context, *content):
        edit = {"type": "diff", "path": path, "oldText": f"{context}old", "newText": f"{context}new"}
        fields = {"toolCallId": "1", "title": "Edit a.py", "status": status, "content": [edit, *content]}
        tracker.apply_update(schema.ToolCallUpdate.model_validate(fields))

    apply_update("in_progress", "/home/ada/.covey/worktrees/shop-1/job-2/src/a.py", "")
    events.append(UsageReported(input_tokens=0, output_tokens=89))
    output = {"type": "content", "content": {"type": "text", "text": "```console\nSaved\n```"}}
    apply_update("completed", "src/a.py", "context\n", output)
    events += [UsageReported(cost_usd=0.25), AttemptEnded("done")]
    TextPrinter().print_entries([Entry(0, event) for event in events])

    assert [line[10:] for line in capsys.readouterr().out.splitlines()] == [
        "tool    Edit a.py",
        "        edited src/a.py",
        "        -old",
        "        +new",
        "        | Saved",
        "usage   3,000 input tokens, 90 output tokens, $0.25",
        "end     done",
    ]
