"""Passes a user's instruction or review comments to a task of the backlog."""

from msgspec.structs import replace

from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.tasks.models import Task
from covey.operations.arrivals import format_arrivals
from covey.operations.delivery import InstructTask
from covey.operations.results import TaskChanged
from covey.protocol.review import format_review
from covey.protocol.supervision import TaskInstruction
from covey.tools.call_context import Caller, Reply
from covey.tools.instruction_timing import predict_arrivals
from covey.tools.task_views import build_task_changed_reply
from covey.tools.user_check import require_user


async def instruct_task(node: Node, caller: Caller, call: InstructTask) -> Reply[TaskChanged]:
    require_user(node, caller, "instruct or review a task")
    task = node.tasks.backlog.require_task(call.task_id)
    git = task.git or task.attempt
    # The commit stays on this machine, and so must its lines.
    texts = format_instruction(call, quotes_code=not (git and git.has_secret))
    instructions = [
        TaskInstruction(f"{node.now()}.{node.id}.{node.state.replica.last_seq:08}.{index:03}", "user", text)
        for index, text in enumerate(texts)
    ]
    recipient = node.tasks.delivery.instruct_task(caller.actor, task, instructions, is_user=caller.is_user)
    opening = f'Sent to "{task.id}".'
    if recipient.id != task.id:
        opening = f'"{task.id}" continues as "{recipient.id}", from its earlier work.'
    return build_task_changed_reply(node, caller, recipient, opening + _describe_arrival(node, recipient))


def format_instruction(call: InstructTask, *, quotes_code: bool = True) -> list[str]:
    """Return the parts of the text that the agent receives."""
    if not (call.text.strip() or call.comments):
        raise CoveyError("There is nothing to send.", code="invalid_argument", hint="Write what to change.")
    if call.comments and not call.commit:
        raise CoveyError("`comments` need the `commit` that they refer to.", code="invalid_argument")
    if not call.commit:
        return [call.text.strip()]
    comments = call.comments if quotes_code else [replace(each, code="") for each in call.comments]
    return format_review(call.commit, call.text, comments)


def _describe_arrival(node: Node, task: Task) -> str:
    if lease := node.tasks.leases.get_active(task.id):
        arrivals = predict_arrivals(node, filter(None, [node.agents.registry.get_agent(lease.holder)]))
        holder = node.peers.format_actor(lease.holder)
        return format_arrivals(arrivals) or f" {holder} sees it when it next reads the task."
    if task.pending_question:
        return " The task still waits for your answer to its question."
    return " The agent that takes it gets your instruction."
