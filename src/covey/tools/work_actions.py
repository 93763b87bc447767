"""Routes a user's action on a task to the backlog or to the joined hub."""

import contextlib

from covey.errors import CoveyError
from covey.node.agents.registry import AgentInfo
from covey.node.node import Node
from covey.operations import table
from covey.operations.arrivals import format_arrivals
from covey.operations.deletion import DeleteTasks
from covey.operations.delivery import AnswerTask, InstructTask, RetryTask
from covey.operations.results import Result, TaskChanged, Tasks
from covey.operations.supervision import DecidePermission
from covey.operations.usage import ListAttempts
from covey.operations.work import DecideRun, DismissFailure, GetWorkDetails
from covey.protocol.run_names import shorten_task_id
from covey.protocol.supervision import get_dismissal_key
from covey.tools import deletion, delivery, permissions, planning, review, usage
from covey.tools.call_context import AnyOperation, Caller, Handler, Reply
from covey.tools.instruction_timing import predict_arrivals, predict_reading
from covey.tools.task_router import TaskRouter
from covey.tools.user_check import require_user


class WorkActions:
    """A hub's task is changed with the user's credential, so only a user can change one."""

    def __init__(self, router: TaskRouter) -> None:
        self._router = router
        self.program_handlers: dict[AnyOperation, Handler] = {
            AnswerTask: self.answer_task,
            RetryTask: self.retry_task,
            InstructTask: self.instruct_task,
            DecidePermission: self.decide_permission,
            DeleteTasks: self.delete_tasks,
            DecideRun: self.decide_run,
            DismissFailure: self.dismiss_failure,
            GetWorkDetails: self.get_details,
            ListAttempts: self.list_attempts,
        }

    async def get_details(self, node: Node, caller: Caller, call: GetWorkDetails) -> Reply:
        task_id, runs = await self._resolve_hub_id(node, call.task_id), self._router.runs
        if task_id and runs and caller.is_user and not self._is_assignee(caller, task_id):
            if view := await runs.get_task(task_id):
                if (proxy := node.tasks.permissions.find_open_proxy(task_id)) and proxy.pending_permission:
                    view.question, view.permission = (
                        proxy.pending_question,
                        proxy.pending_permission.description,
                    )
                return Reply(Tasks(tasks=[view]))
            # Of another owner's run, only the seat that works on a step may be able to read it.
            seats = (seat for seat, each in runs.iter_assignments() if each.task_id == task_id)
            caller = caller.as_seat(next(seats, caller.seat))
        return await self._router.list_tasks(node, caller, table.ListTasks(task_id=task_id or call.task_id))

    async def list_attempts(self, node: Node, caller: Caller, call: ListAttempts) -> Reply:
        call.task_id = await self._resolve_hub_id(node, call.task_id) or call.task_id
        return await usage.list_attempts(node, caller, call)

    async def delete_tasks(self, node: Node, caller: Caller, call: DeleteTasks) -> Reply:
        return await deletion.delete_tasks(node, caller, call, self._router.runs)

    async def answer_task(self, node: Node, caller: Caller, call: AnswerTask) -> Reply:
        task_id = await self._resolve_own_id(node, caller, call.task_id, "answer a question")
        if proxy := task_id and node.tasks.permissions.find_open_proxy(task_id):
            call.task_id = proxy.id
        elif task_id and self._router.runs:
            return await self._router.runs.answer_task(task_id, call.answer)
        return await delivery.answer_task(node, caller, call)

    async def retry_task(self, node: Node, caller: Caller, call: RetryTask) -> Reply:
        if (task_id := await self._resolve_own_id(node, caller, call.task_id, "retry a task")) and (
            runs := self._router.runs
        ):
            return await runs.retry_task(task_id, call.feedback)
        return await delivery.retry_task(node, caller, call)

    async def instruct_task(self, node: Node, caller: Caller, call: InstructTask) -> Reply:
        task_id = await self._resolve_own_id(node, caller, call.task_id, "instruct or review a task")
        if task_id and self._router.runs:
            reply = await self._router.runs.instruct_task(
                task_id, "\n\n".join(review.format_instruction(call))
            )
            return _add_arrivals(node, reply, self._router.runs.list_holder_names(task_id))
        return await review.instruct_task(node, caller, call)

    async def decide_permission(self, node: Node, caller: Caller, call: DecidePermission) -> Reply:
        task_id = await self._resolve_hub_id(node, call.task_id)
        if proxy := task_id and node.tasks.permissions.find_open_proxy(task_id):
            call.task_id = proxy.id
        return await permissions.decide_permission(node, caller, call)

    async def update_task(self, node: Node, caller: Caller, call: table.UpdateTask) -> Reply[TaskChanged]:
        task_id = caller.is_user and await self._resolve_own_id(node, caller, call.task_id, "change a run")
        if task_id and self._router.runs:
            reply = await self._router.runs.update_task(task_id, call)
            return _add_arrivals(
                node, reply, self._router.runs.list_holder_names(task_id) if call.detail else []
            )
        return await planning.update_task(node, caller, call)

    async def fail_task(self, node: Node, caller: Caller, call: table.FailTask) -> Reply[TaskChanged]:
        if caller.is_user and call.outcome == "cancelled" and not self._is_assignee(caller, call.task_id):
            task_id = await self._resolve_own_id(node, caller, call.task_id, "cancel a run")
            if task_id and self._router.runs:
                return await self._router.runs.cancel_task(task_id)
        return await self._router.fail_task(node, caller, call)

    async def decide_run(self, node: Node, caller: Caller, call: DecideRun) -> Reply:
        task_id = await self._resolve_own_id(node, caller, call.task_id, "decide on a run")
        if task_id and self._router.runs:
            return await self._router.runs.decide_run(task_id, call)
        raise CoveyError(f'"{call.task_id[:128]}" is not a run of yours on a joined hub.', code="not_a_run")

    async def dismiss_failure(self, node: Node, caller: Caller, call: DismissFailure) -> Reply:
        require_user(node, caller, "dismiss a failure")
        task_id, runs = await self._resolve_hub_id(node, call.task_id), self._router.runs
        if task_id and runs:
            name, run = shorten_task_id(task_id), runs.outlines.get(task_id)
            key = run and run.status in ("failed", "expired") and f"failure:{task_id}:{run.revision}"
        else:
            name, task = call.task_id, node.tasks.backlog.require_task(call.task_id)
            key = task.status == "failed" and f"failure:{task.id}"
        if not key:
            raise CoveyError(f'"{name}" has not failed.', code="not_failed")
        node.state.replica.put_record(get_dismissal_key(key), True, caller.seat)
        return Reply(Result(), f'"{name}" stays failed, and no longer needs you.')

    def _is_assignee(self, caller: Caller, task_id: str) -> bool:
        return self._router.hub is not None and self._router.hub.has_task(caller, task_id)

    async def _resolve_hub_id(self, node: Node, name: str) -> str:
        """Return the id of the hub's task `name`, or "" if there is none or the backlog has that name."""
        runs = self._router.runs
        return await runs.resolve_id(name) if runs and not node.tasks.backlog.get_task(name) else ""

    async def _resolve_own_id(self, node: Node, caller: Caller, name: str, action: str) -> str:
        """As `_resolve_hub_id`, but raise CoveyError, naming `action`, unless `caller` is a user."""
        if task_id := await self._resolve_hub_id(node, name):
            require_user(node, caller, action)
            if not caller.is_user:
                raise CoveyError(f"Only a user can {action} on the hub.", code="user_required")
        return task_id


def _add_arrivals(node: Node, reply: Reply[TaskChanged], holder_names: list[str]) -> Reply[TaskChanged]:
    """Return `reply` with when each of `holder_names` receives the instruction that was just sent."""
    agents = _find_agents(node, holder_names)
    reply.result.task.arrivals = predict_arrivals(node, agents) | predict_reading(node, agents)
    return Reply(reply.result, reply.text + format_arrivals(reply.result.task.arrivals))


def _find_agents(node: Node, hub_names: list[str]) -> list[AgentInfo]:
    """Return the agents of this node and its peers that have `hub_names`, which are `machine/seat`."""
    agents = []
    for name in hub_names:
        with contextlib.suppress(CoveyError):
            agents.append(node.agents.registry.get_agent(node.agents.addresses.resolve_address(name)))
    return list(filter(None, agents))
