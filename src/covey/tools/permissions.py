"""Handlers of permission requests, and of users' decisions on them."""

from covey.node.node import Node
from covey.node.tasks.models import DECISION_PREFIX, PERMISSION_PREFIX, Task
from covey.node.tasks.outcomes import NotLeaseHolderError
from covey.operations.supervision import DecidePermission, PermissionState, RequestPermission
from covey.tools.call_context import Caller, Reply
from covey.tools.task_router import TaskRouter
from covey.tools.user_check import require_user


async def request_permission(
    router: TaskRouter, node: Node, caller: Caller, call: RequestPermission
) -> Reply[PermissionState]:
    recorder, hub = node.tasks.permissions, router.hub
    if hub and hub.has_task(caller, call.task_id):
        task_id, task = recorder.find_proxy_task(call.task_id, call.digest)
        if call.close and task is None:
            return Reply(PermissionState())
        task = task or recorder.create_proxy_task(caller.actor, task_id, call.task_id)
    elif call.close or node.tasks.lease_manager.is_granted(call.task_id, caller.seat):
        task = node.tasks.backlog.require_task(call.task_id)
    else:
        raise NotLeaseHolderError(f'"{call.task_id}" is no longer leased to {caller.actor}.')
    # A decision counts only for the description that the user read.
    request = next(
        (
            each
            for each in task.permissions
            if (each.digest, each.description, each.is_closed) == (call.digest, call.description, False)
            and _is_trusted(node, task, PERMISSION_PREFIX + each.request_id)
        ),
        None,
    )
    if call.close:
        if request:
            recorder.close_request(caller.actor, task, request)
        return Reply(PermissionState())
    request = request or recorder.open_request(caller.actor, task, call.digest, call.description)
    choice = task.get_permission_choice(request)
    if choice and not _is_trusted(node, task, DECISION_PREFIX + request.request_id):
        # Ask again, since the task no longer shows this request as waiting.
        recorder.close_request(caller.actor, task, request)
        request, choice = recorder.open_request(caller.actor, task, call.digest, call.description), None
    if task.status == "cancelled":
        choice = "deny"
    return Reply(PermissionState(task_id=task.id, question=request.question, choice=choice))


async def decide_permission(node: Node, caller: Caller, call: DecidePermission) -> Reply[PermissionState]:
    require_user(node, caller, "approve or deny")
    task = node.tasks.backlog.get_task(call.task_id)
    if task is None or (request := task.pending_permission) is None:
        return Reply(PermissionState())
    node.tasks.permissions.decide_request(caller.actor, task, request, call.choice)
    lease = node.tasks.leases.get_active(task.id)
    if lease:
        effect = f"{node.peers.format_actor(lease.holder)} continues."
    elif node.tasks.backlog.require_task(task.id).status == "open":
        effect = "The next free worker continues the task from its earlier work."
    else:
        effect = "The step continues if it still waits, and otherwise gets the decision when it runs again."
    verb = {"allow": "Allowed once", "always": "Allowed from now on", "deny": "Denied"}[call.choice]
    state = PermissionState(task_id=task.id, description=request.description, choice=call.choice)
    return Reply(state, f"{verb}: {request.description}\n{effect}")


def _is_trusted(node: Node, task: Task, record_name: str) -> bool:
    """Any node can write a record, but only those of this node and its paired nodes count."""
    return node.peers.is_trusted(node.tasks.backlog.get_record_signer(task, record_name))
