"""The node's replicated backlog as a task source."""

from msgspec.structs import replace

from covey.node.node import Node
from covey.node.tasks.models import INSTRUCTION_PREFIX
from covey.operations import table
from covey.operations.delivery import SuspendTask
from covey.operations.results import NextWork, Released, TaskChanged, Tasks
from covey.operations.usage import BudgetStatus, RecordUsage
from covey.protocol.supervision import TaskInstruction
from covey.tools import delivery, leases, task_list, tasks
from covey.tools.call_context import Caller, Reply


class BacklogTaskSource:
    """Implements `TaskSource` for the backlog's tasks, and for leases on other names."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def has_task(self, caller: Caller, task_id: str) -> bool:
        services = self._node.tasks
        return bool(services.backlog.get_task(task_id) or services.leases.get_active(task_id))

    def can_resolve(self, task_id: str) -> bool:
        return False

    def start_search(self, caller: Caller, call: table.NextTask) -> _BacklogSearch:
        return _BacklogSearch(self._node, caller, call)

    async def complete_task(self, caller: Caller, call: table.CompleteTask) -> Reply[TaskChanged]:
        return await tasks.complete_task(self._node, caller, call)

    async def fail_task(self, caller: Caller, call: table.FailTask) -> Reply[TaskChanged]:
        return await tasks.fail_task(self._node, caller, call)

    async def release_task(self, caller: Caller, call: table.ReleaseTask) -> Reply[Released]:
        return await leases.release_task(self._node, caller, call)

    async def suspend_task(self, caller: Caller, call: SuspendTask) -> Reply[TaskChanged]:
        return await delivery.suspend_task(self._node, caller, call)

    async def get_task(self, caller: Caller, task_id: str, cursor: str | None) -> Reply:
        return await task_list.get_task(self._node, caller, task_id, cursor)

    async def report_usage(self, caller: Caller, call: RecordUsage) -> BudgetStatus | None:
        if (task := self._node.tasks.backlog.get_task(call.task_id)) is None:
            return None
        other_usage = self._node.tasks.usage.sum_attempts(task.id, call.attempt_id)
        return BudgetStatus(budget=task.budget, other_usage=other_usage)

    async def list_tasks(self, caller: Caller, call: table.ListTasks) -> Tasks:
        return await task_list.list_tasks(self._node, caller, call)

    def is_holder(self, caller: Caller, task_id: str) -> bool:
        return self._node.tasks.lease_manager.is_granted(task_id, caller.seat)

    def list_instructions(self, caller: Caller, task_id: str) -> list[TaskInstruction]:
        backlog, peers = self._node.tasks.backlog, self._node.peers
        task = backlog.require_task(task_id)
        return [
            each
            for each in task.instructions
            if peers.is_trusted(backlog.get_record_signer(task, INSTRUCTION_PREFIX + each.instruction_id))
        ]

    def add_instruction(self, caller: Caller, task_id: str, instruction: TaskInstruction) -> None:
        services = self._node.tasks
        services.delivery.add_instruction(caller.actor, services.backlog.require_task(task_id), instruction)

    async def fetch_instructions(self, caller: Caller, task_id: str) -> None:
        await self._node.replication.peer_manager.wait_for_catch_up()


class _BacklogSearch:
    is_enabled = True
    has_claimed_task = False
    deadline = 0.0
    """With `may_block` the scheduler waits. Otherwise another source's deadline applies."""

    def __init__(self, node: Node, caller: Caller, call: table.NextTask) -> None:
        self._node = node
        self._caller = caller
        self._call = call

    async def poll(self, *, may_block: bool) -> NextWork:
        call = self._call if may_block else replace(self._call, wait_seconds=0)
        return await tasks.next_task(self._node, self._caller, call)
