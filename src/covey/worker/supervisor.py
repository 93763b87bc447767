"""Passes a user's instructions and decisions to the agent of one attempt."""

import contextlib
import time
from pathlib import Path

from covey.errors import CoveyError
from covey.operations.supervision import SyncInstructions, TaskUpdate, compute_update_id
from covey.project.project import Log
from covey.protocol.supervision import InstructionTiming
from covey.worker.drivers.supervision import Instruction, PermissionRequest
from covey.worker.lease import LeaseMonitor
from covey.worker.outcome import parse_declared_outcome
from covey.worker.permission_gate import PermissionGate
from covey.worker.permission_policy import Scope
from covey.worker.pool import WorkerPool
from covey.worker.prompt import build_update_prompt
from covey.worker.task_file import Feedback, TaskFile
from covey.worker.workspace import Workspace

_MIN_POLL_INTERVAL_SECONDS = 0.2
_MAX_EDIT_TURNS = 10
"""Agents can edit tasks too, so two of them could otherwise keep each other running."""
_UPDATE_NAMES = {
    "steering": "the new steering",
    "edit": "the edited task",
    "instruction": "a new instruction",
    "message": "a message",
}


class AttemptSupervisor:
    """Implements `Supervisor`. It keeps `task` equal to what the agent has received."""

    def __init__(
        self,
        pool: WorkerPool,
        lease: LeaseMonitor,
        task: TaskFile,
        workspace: Workspace,
        log: Log,
        *,
        is_ai_agent: bool,
    ) -> None:
        self._lease = lease
        self._task = task
        self._workspace = workspace
        self._log = log
        self._pool = pool
        self._gate = PermissionGate(pool, lease, log)
        self._timing: InstructionTiming | None = "next_turn" if is_ai_agent else None
        self._reads_mail = is_ai_agent
        self._is_advertised = False
        self._pending: dict[str, TaskUpdate] = {}
        self._message_ids: list[str] = []
        self._next_poll_at = 0.0
        self._turn_count = self._edit_turn_count = 0

    @property
    def unanswered_question(self) -> str:
        """The permission request that nobody decided, for which the task must wait."""
        return self._gate.unanswered_question

    def start(self) -> None:
        """Advertise that the agent will receive instructions, before a set-up that may be long."""
        if self._timing:
            self._sync_with_node()

    def begin_turn(self) -> None:
        """Add every pending update to the task, from which the turn's prompt is then built."""
        self._task.messages, self._turn_count = [], self._turn_count + 1
        if self._timing or self._turn_count > 1:
            self._sync_with_node()
        if updates := list(self._pending.values()):
            for update in updates:
                self._apply_update(update)
            self._sync_with_node()

    def request_further_turn(self, answer: str, *, is_final: bool = False) -> bool:
        """Return whether the agent must run again after `answer`. If so, the task's feedback says why.

        With `is_final`, a result of False also stops the node from promising that instructions arrive.
        """
        # A script that declares no outcome may have side effects that must not be repeated.
        declared = parse_declared_outcome(answer)
        if not (self._timing or declared):
            return False
        self._reads_mail = True
        self._sync_with_node(is_final=is_final)
        kinds = dict.fromkeys(update.kind for update in self._pending.values() if update.needs_turn)
        self._edit_turn_count += list(kinds) == ["edit"]
        if not kinds or (list(kinds) == ["edit"] and self._edit_turn_count > _MAX_EDIT_TURNS):
            return False
        names = " and ".join(_UPDATE_NAMES[kind] for kind in kinds)
        self._log(f"runs again, for {names}")
        task = self._task
        task.feedback, task.has_earlier_work = Feedback("instruction", names), bool(task.branch)
        task.previous_answer = declared.text if declared else answer
        return True

    def close(self) -> None:
        """Stop advertising. A user's message that is still unread is stored for the task's next attempt."""
        if self._is_advertised:
            self._timing = None
            self._sync_with_node()

    def poll_instructions(self) -> list[Instruction]:
        if time.monotonic() >= self._next_poll_at:
            self._timing = "during_turn"
            self._sync_with_node()
            self._next_poll_at = time.monotonic() + _MIN_POLL_INTERVAL_SECONDS
        return self._list_pending_instructions()

    def fetch_instructions(self) -> list[Instruction]:
        self._sync_with_node()
        return self._list_pending_instructions()

    def mark_delivered(self, instruction: Instruction) -> None:
        if update := self._pending.get(instruction.instruction_id):
            self._apply_update(update)
            self._log(f"received {_UPDATE_NAMES[update.kind]} during its turn")
            self._sync_with_node()

    def request_permission(self, request: PermissionRequest) -> bool | None:
        workspace, config = self._workspace, self._pool.config
        scope = Scope(
            directory=workspace.directory,
            roots=(workspace.root, *([Path(self._task.folder)] if self._task.folder else [])),
            project_commands=tuple(filter(None, [config.check, config.setup])),
            state_directory=Path(self._pool.state_directory.path),
        )
        return self._gate.request_permission(request, scope)

    def _list_pending_instructions(self) -> list[Instruction]:
        return [
            Instruction(update.update_id, build_update_prompt(update))
            for update in self._pending.values()
            if update.needs_turn or update.kind == "message"
        ]

    def _apply_update(self, update: TaskUpdate) -> None:
        task = self._task
        del self._pending[update.update_id]
        if update.instruction:
            task.instructions = [*task.instructions, update.instruction]
        elif update.kind == "steering":
            task.steering = update.text
        elif update.kind == "edit":
            task.title, task.detail, task.revision = update.title, update.text, update.revision
        else:
            task.messages = [*task.messages, update.text]
            self._message_ids.append(update.update_id)

    def _sync_with_node(self, *, is_final: bool = False) -> None:
        task = self._task
        operation = SyncInstructions(
            task_id=task.task_id,
            known_ids=[
                compute_update_id("steering", task.steering),
                compute_update_id("edit", task.title, task.detail),
                *(compute_update_id("instruction", each.instruction_id) for each in task.instructions),
                *self._message_ids,
            ],
            revision=task.revision,
            timing=self._timing,
            reads_mail=self._reads_mail,
            is_final=is_final,
        )
        self._is_advertised |= self._timing is not None
        # Work goes on while the node is down. Only the last call before a completion must succeed.
        with contextlib.suppress(*(() if is_final else (CoveyError, OSError))):
            call = self._lease.call_node if is_final else self._lease.session.call
            self._pending = {update.update_id: update for update in call(operation).updates}
            self._message_ids.clear()
