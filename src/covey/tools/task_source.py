"""The interface between the task tools and a source of tasks: the backlog, or a joined hub."""

from typing import Protocol

from covey.operations import table
from covey.operations.delivery import SuspendTask
from covey.operations.results import NextWork, Released, TaskChanged, Tasks
from covey.operations.usage import BudgetStatus, RecordUsage
from covey.protocol.supervision import TaskInstruction
from covey.tools.call_context import Caller, Reply


class TaskSearch(Protocol):
    """One `next_task` call's search of one source."""

    @property
    def is_enabled(self) -> bool:
        """Whether the source can provide a task for this call."""

    @property
    def has_claimed_task(self) -> bool:
        """Whether the source has already claimed a task for the caller, which `poll` will return."""

    @property
    def deadline(self) -> float:
        """The event loop time until which `poll` is worth calling again."""

    async def poll(self, *, may_block: bool) -> NextWork:
        """Return a task, or the reason that there is none. With `may_block`, no other source is enabled."""


class TaskSource(Protocol):
    """Hands out tasks and records their outcomes. `TaskRouter` selects the source for each call."""

    def has_task(self, caller: Caller, task_id: str) -> bool:
        """Return whether this node's own records place `task_id` in this source."""

    def can_resolve(self, task_id: str) -> bool:
        """Return whether this source may have `task_id` although `has_task` is false."""

    def start_search(self, caller: Caller, call: table.NextTask) -> TaskSearch: ...

    async def complete_task(self, caller: Caller, call: table.CompleteTask) -> Reply[TaskChanged]: ...

    async def fail_task(self, caller: Caller, call: table.FailTask) -> Reply[TaskChanged]: ...

    async def release_task(self, caller: Caller, call: table.ReleaseTask) -> Reply[Released]: ...

    async def report_usage(self, caller: Caller, call: RecordUsage) -> BudgetStatus | None:
        """Count an attempt's totals toward its budget, and return that. None if it cannot be read now."""

    async def suspend_task(self, caller: Caller, call: SuspendTask) -> Reply[TaskChanged]: ...

    async def get_task(self, caller: Caller, task_id: str, cursor: str | None) -> Reply:
        """Return the full view of `task_id`, or with `cursor` a page of its longest text."""

    async def list_tasks(self, caller: Caller, call: table.ListTasks) -> Tasks:
        """Return the summaries that match `call`, in at most `caller.page_bytes`."""

    def is_holder(self, caller: Caller, task_id: str) -> bool:
        """Return whether `caller` holds `task_id`. The methods below require that."""

    def list_instructions(self, caller: Caller, task_id: str) -> list[TaskInstruction]: ...

    def add_instruction(self, caller: Caller, task_id: str, instruction: TaskInstruction) -> None: ...

    async def fetch_instructions(self, caller: Caller, task_id: str) -> None:
        """Make `list_instructions` include those whose notification is still in transit."""
