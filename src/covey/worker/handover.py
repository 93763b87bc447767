"""The note with which another agent, here or on another machine, continues a rate-limited attempt."""

import collections
import contextlib

from covey.client.session import truncate_start
from covey.config.redaction import Redactor
from covey.errors import CoveyError
from covey.operations import table
from covey.protocol.canonical_json import replace_surrogates
from covey.worker.drivers.events import AgentEvent, MessageChunk, ToolCall
from covey.worker.lease import LeaseMonitor

_MAX_NOTE_LENGTH = 2_000
_MAX_CALL_COUNT = 8
_MAX_TITLE_LENGTH = 80
_MAX_MESSAGE_LENGTH = 600
_MAX_BUFFERED_LENGTH = 16_000
"""Much more than the note holds, so that a secret is redacted whole before the text is truncated."""


class HandoverRecorder:
    """Keeps the end of what an agent said and did in one attempt."""

    def __init__(self) -> None:
        self._calls: collections.deque[tuple[str, str]] = collections.deque(maxlen=_MAX_CALL_COUNT)
        self._messages = ""

    def record_event(self, event: AgentEvent) -> None:
        match event:
            case MessageChunk():
                self._messages = (self._messages + event.text)[-_MAX_BUFFERED_LENGTH:]
            case ToolCall(status="completed" | "failed"):
                self._calls.append((event.title[:_MAX_BUFFERED_LENGTH], event.status))
                self._messages += "\n" * (not self._messages.endswith("\n"))

    def publish_note(self, lease: LeaseMonitor, agent_name: str, redactor: Redactor) -> None:
        """Append to the task's progress note, unless the agent had used no tool. A hub's task has no note."""
        # The lease may have been lost meanwhile.
        with contextlib.suppress(CoveyError):
            if self._calls and not lease.assignment.role and lease.is_held(task := lease.read_task()):
                note = self._build_note(agent_name, task.progress, redactor)
                lease.call_node(table.UpdateTask(task_id=task.task_id, progress=note))

    def _build_note(self, agent_name: str, earlier_note: str, redactor: Redactor) -> str:
        lines = [earlier_note, f"{agent_name} reached its usage limit during this task. Its last tool calls:"]
        for title, status in self._calls:
            lines.append(f"- {' '.join(redactor.redact_text(title).split())[:_MAX_TITLE_LENGTH]} ({status})")
        if messages := redactor.redact_text(self._messages).strip():
            lines += ["Its last messages:", truncate_start(messages, _MAX_MESSAGE_LENGTH)]
        return truncate_start(replace_surrogates("\n".join(lines).strip()), _MAX_NOTE_LENGTH)
