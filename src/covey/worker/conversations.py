"""Remembers each task's conversation with an agent, so that a later turn or worker can continue it."""

import contextlib
import hashlib
import time
from pathlib import Path

import msgspec

from covey.config.config_file import replace_file
from covey.operations.results import Assignment

_RETENTION_SECONDS = 30 * 86_400


class Conversation(msgspec.Struct, kw_only=True):
    """`session_id` is "" until a driver starts a session. With no `path`, nothing is stored."""

    path: str = ""
    agent: str = ""
    task_created_at_ms: int = 0
    session_id: str = ""
    directory: str = ""
    cost_usd: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    """The last running totals that the agent reported for the session."""

    def restart(self, session_id: str, directory: str) -> None:
        self.session_id, self.directory = session_id, directory
        self.cost_usd = self.input_tokens = self.output_tokens = 0

    def save(self) -> None:
        if self.path:
            Path(self.path).parent.mkdir(mode=0o700, exist_ok=True)
            replace_file(self.path, msgspec.json.encode(self), durable=False)

    def discard(self) -> None:
        if self.path:
            Path(self.path).unlink(missing_ok=True)


class ConversationStore:
    """One file for each task, which only the holder of the task's lease writes."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_agent_name(self, task: Assignment) -> str | None:
        """Return the name of the agent whose conversation `task` could continue."""
        paths = map(self._get_path, [task.task_id, *_list_earlier_ids(task)])
        return next((each.agent for each in map(_read_conversation, paths) if each), None)

    def open_conversation(self, task: Assignment, created_at_ms: int, agent_name: str) -> Conversation:
        """Return the conversation of `task`, or of a task that it fixes or replaces, or else a new one."""
        path = self._get_path(task.task_id)
        conversation = _read_conversation(path)
        # A deleted task may have had the same id.
        if conversation is None or conversation.task_created_at_ms != created_at_ms:
            conversation = Conversation()
            for earlier_id in _list_earlier_ids(task):
                # Of several tasks that replace one, only the first may continue its session.
                with contextlib.suppress(OSError):
                    self._get_path(earlier_id).replace(path)
                    conversation = _read_conversation(path) or conversation
                    break
        if conversation.agent != agent_name:
            conversation = Conversation(agent=agent_name)
        conversation.path, conversation.task_created_at_ms = str(path), created_at_ms
        return conversation

    def remove_expired(self) -> None:
        for path in self._directory.glob("*.json"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _RETENTION_SECONDS:
                    path.unlink()

    def _get_path(self, task_id: str) -> Path:
        return self._directory / f"{hashlib.sha256(task_id.encode()).hexdigest()[:32]}.json"


def _list_earlier_ids(task: Assignment) -> list[str]:
    return [task_id for task_id in (task.replaces and task.replaces.task_id, task.fixes) if task_id]


def _read_conversation(path: Path) -> Conversation | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Conversation)
    except OSError, msgspec.MsgspecError:
        return None
