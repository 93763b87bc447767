"""Lists the attempts of tasks, with their usage."""

from covey.node.node import Node
from covey.node.tasks.usage import StoredAttempt
from covey.operations.results import AttemptView
from covey.operations.usage import Attempts, ListAttempts
from covey.protocol.hlc import format_iso
from covey.tools.call_context import Caller, Reply

_PAGE_ATTEMPT_COUNT = 1000


async def list_attempts(node: Node, caller: Caller, call: ListAttempts) -> Reply[Attempts]:
    ledger, result = node.tasks.usage, Attempts(attempts=[])
    tasks = (
        [(call.task_id, ledger.list_attempts(call.task_id))]
        if call.task_id
        else ledger.iter_tasks(call.cursor)
    )
    machine_names: dict[str, str] = {node.id: node.peers.own_label}
    for task_id, attempts in tasks:
        if len(result.attempts) >= _PAGE_ATTEMPT_COUNT:
            result.cursor = task_id
            break
        for number, attempt in enumerate(attempts, 1):
            if (node_id := attempt.actor.node) not in machine_names:
                machine_names[node_id] = _get_machine_name(node, node_id)
            result.attempts.append(
                _build_view(task_id, number, attempt, machine_names[node_id], node_id == node.id)
            )
    return Reply(result)


def _get_machine_name(node: Node, node_id: str) -> str:
    peer = node.peers.paired.get(node.peers.find_key(node_id) or "")
    return peer.label if peer and peer.label else node.peers.describe_node(node_id)


def _build_view(
    task_id: str, number: int, attempt: StoredAttempt, machine: str, is_local: bool
) -> AttemptView:
    record = attempt.record
    return AttemptView(
        task_id=task_id,
        number=number,
        attempt_id=attempt.attempt_id,
        started_at=format_iso(record.started_at),
        updated_at=format_iso(attempt.updated_at),
        agent=record.agent,
        address=str(attempt.actor),
        machine=machine,
        is_local=is_local,
        run_id=record.run_id,
        usage=record.usage,
        days=record.days,
    )
