"""Finds the steering, edits, instructions and messages that a worker's running agent has not received."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

from covey.errors import CoveyError
from covey.gdocs.steering import get_steering, is_being_typed
from covey.node.agents.inbox import NumberedEntry
from covey.node.agents.seats import Supervision
from covey.node.node import Node
from covey.node.state.journal import USER_ROLE, JournalEntry
from covey.operations import table
from covey.operations.results import TaskChanged
from covey.operations.supervision import SyncInstructions, TaskUpdate, TaskUpdates, compute_update_id
from covey.protocol.supervision import MAX_INSTRUCTION_LENGTH, TaskInstruction
from covey.tools.call_context import Caller, Reply
from covey.tools.task_router import TaskRouter

_MAX_AGENT_MESSAGES = 10
"""The number that one call returns, so that a flood of mail cannot fill a prompt."""
_MAX_SCANNED_MESSAGES = 1_000


async def sync_instructions(
    router: TaskRouter, node: Node, caller: Caller, call: SyncInstructions
) -> Reply[TaskUpdates]:
    source, seats = router.select_source(caller, call.task_id), node.agents.seats
    if call.is_final:
        # The instructions that were already received still apply if the hub does not answer.
        with contextlib.suppress(CoveyError):
            await source.fetch_instructions(caller, call.task_id)
    updates = []
    if is_held := source.is_holder(caller, call.task_id):
        node.tasks.lease_manager.record_revision(call.task_id, caller.seat, call.revision)
        if call.reads_mail:
            updates += _take_mail(router, node, caller, call)
        is_turn_over = call.is_final or call.timing != "during_turn"
        updates += _iter_updates(router, node, caller, call.task_id, call.known_ids, is_turn_over)
    is_ending = call.is_final and not any(update.needs_turn for update in updates)
    if call.timing and is_held and not is_ending:
        seats.set_supervision(caller.seat, Supervision(call.task_id, call.timing, tuple(call.known_ids)))
    else:
        seats.set_supervision(caller.seat, None)
    return Reply(TaskUpdates(updates=updates))


async def complete_task(
    router: TaskRouter, node: Node, caller: Caller, call: table.CompleteTask
) -> Reply[TaskChanged]:
    """Complete a task, unless the caller is a worker's agent that has yet to receive an instruction."""
    supervision = node.agents.seats.known[caller.seat].supervision
    if not (supervision and supervision.task_id == call.task_id and caller.is_worker):
        return await router.complete_task(node, caller, call)
    updates = _iter_updates(router, node, caller, call.task_id, supervision.known_ids, True)
    if any(update.needs_turn for update in updates) or any(
        mail.role == USER_ROLE for _, mail in _iter_mail(node, caller)
    ):
        raise CoveyError(
            f'"{call.task_id}" has new instructions that you have not received, so it stays open.',
            code="instructions_pending",
            hint="End your turn with your answer. You then get them.",
            details={"task_id": call.task_id},
        )
    reply = await router.complete_task(node, caller, call)
    node.agents.seats.set_supervision(caller.seat, None)
    return reply


def _iter_updates(
    router: TaskRouter,
    node: Node,
    caller: Caller,
    task_id: str,
    known_ids: Collection[str],
    is_turn_over: bool,
) -> Iterator[TaskUpdate]:
    steering = get_steering(node)
    if steering and steering.is_trusted and (is_turn_over or not is_being_typed(steering, node.now())):
        update_id = compute_update_id("steering", steering.text)
        if update_id not in known_ids:
            yield TaskUpdate(kind="steering", update_id=update_id, text=steering.text, needs_turn=True)
    source = router.select_source(caller, task_id)
    if source is router.backlog:
        task, lease = (
            node.tasks.backlog.require_task(task_id),
            node.tasks.lease_manager.local_leases.get(task_id),
        )
        update_id = compute_update_id("edit", task.title, task.detail)
        # As when a task is handed out, an unpaired node's text does not reach a worker's agent.
        if update_id not in known_ids and node.tasks.scheduler.is_trusted(task):
            was_read = lease is not None and lease.revision == task.revision > 1
            yield TaskUpdate(
                kind="edit",
                update_id=update_id,
                title=task.title,
                text=task.detail,
                revision=task.revision,
                needs_turn=not was_read,
            )
    for instruction in source.list_instructions(caller, task_id):
        if (update_id := compute_update_id("instruction", instruction.instruction_id)) not in known_ids:
            yield TaskUpdate(
                kind="instruction", update_id=update_id, instruction=instruction, needs_turn=True
            )


def _take_mail(router: TaskRouter, node: Node, caller: Caller, call: SyncInstructions) -> list[TaskUpdate]:
    """Store users' messages with the task, and return the messages of other agents."""
    source, updates = router.select_source(caller, call.task_id), list[TaskUpdate]()
    for seq, mail in list(_iter_mail(node, caller)):
        update_id = f"message:{seq}"
        if mail.role == USER_ROLE:
            text = caller.redactor.redact_json(mail.text)
            for index, start in enumerate(range(0, len(text), MAX_INSTRUCTION_LENGTH)):
                instruction_id = f"{mail.at}.{seq:08}.{index:02}"
                part = TaskInstruction(instruction_id, "user", text[start : start + MAX_INSTRUCTION_LENGTH])
                source.add_instruction(caller, call.task_id, part)
        elif update_id not in call.known_ids:
            # A script reads its own mail.
            if call.timing and len(updates) < _MAX_AGENT_MESSAGES:
                updates.append(TaskUpdate(kind="message", update_id=update_id, text=_format_message(mail)))
            continue
        node.agents.inbox.set_read(caller.seat, [seq], read=True)
    return updates


def _iter_mail(node: Node, caller: Caller) -> Iterator[NumberedEntry]:
    """Yield the unread messages from trusted nodes. A reply is left for the call that waits for it."""
    inbox = node.agents.inbox
    unread = inbox.iter_unread(caller.seat) if inbox.count_unread(caller.seat) else iter(())
    return (
        (seq, mail)
        for seq, mail in itertools.islice(unread, _MAX_SCANNED_MESSAGES)
        if mail.kind == "message"
        and mail.intent != "reply"
        and node.peers.is_trusted(mail.sender_key)
        and (mail.role == USER_ROLE or len(mail.text) <= MAX_INSTRUCTION_LENGTH)
    )


def _format_message(mail: JournalEntry) -> str:
    reply_hint = f", answered with reply_to_peer(corr={mail.corr!r})" * (mail.intent == "ask")
    return f"From {mail.actor}{reply_hint}:\n{mail.text}"
