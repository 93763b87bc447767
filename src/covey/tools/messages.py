"""The tools that send messages."""

from covey.errors import CoveyError
from covey.node.agents.inbox import NEXT_ATTACHED_SEAT
from covey.node.agents.router import SendResult
from covey.node.node import Node
from covey.operations import table
from covey.operations.arrivals import format_arrivals
from covey.operations.results import Arrival, MessageSent, OutboxReport
from covey.protocol.hlc import format_iso
from covey.protocol.identity import derive_node_id
from covey.protocol.ops import Actor
from covey.tools.call_context import Caller, Reply, SentQuestion, format_count
from covey.tools.instruction_timing import predict_arrivals, predict_reading
from covey.tools.user_check import is_under_worker


async def send_peer_message(node: Node, caller: Caller, call: table.SendPeerMessage) -> Reply[MessageSent]:
    recipient = await _resolve_address(node, call.node_id) if call.node_id else None
    is_user = caller.is_user and caller.seat == table.USER_SEAT and not is_under_worker(node, caller.pid)
    sent = node.agents.router.send_message(caller.seat, call.message, recipient, is_user=is_user)
    result = _build_send_result(node, caller, sent, recipient, is_user=is_user)
    text = _format_send_result(result)
    return Reply(result, text + " A script must read its mail." * ("next_task" in result.arrivals.values()))


async def ask_peer(node: Node, caller: Caller, call: table.AskPeer) -> Reply[MessageSent]:
    recipient = await _resolve_address(node, call.node_id)
    sent = node.agents.router.send_question(caller.seat, call.question, recipient)
    caller.last_question = SentQuestion(sent.corr, recipient, node.state.journal.last_seq)
    result = _build_send_result(node, caller, sent, recipient)
    delay_note = format_arrivals(result.arrivals) if result.delivered_now else " Queued until they return."
    result.note = f"{delay_note} await_peer_event brings the reply.".lstrip()
    return Reply(result)


async def reply_to_peer(node: Node, caller: Caller, call: table.ReplyToPeer) -> Reply[MessageSent]:
    recipient = await _resolve_address(node, call.to)
    sent = node.agents.router.send_reply(caller.seat, call.answer, recipient, call.corr)
    result = _build_send_result(node, caller, sent, recipient)
    text = _format_send_result(result)
    if sent.answered_before_by:
        text += f" {sent.answered_before_by} had already answered that question."
    elif not sent.question_is_known:
        text += " But no question from them has that corr, so none is closed."
        text += "" if caller.is_command else " announce_self lists the open ones."
    return Reply(result, text)


async def outbox_status(node: Node, caller: Caller, call: table.OutboxStatus) -> Reply[OutboxReport]:
    oldest, pending = node.agents.outbox.get_oldest_timestamp(), node.agents.outbox.count_pending()
    report = OutboxReport(
        pending=pending,
        oldest_pending=None if oldest is None else format_iso(oldest),
        seen_ids=node.agents.inbox.count_received_ids(node.identity.public_key),
        dropped=node.agents.outbox.count_dropped(),
        connected_peers=len(node.replication.peer_manager.sessions),
        note="Each is sent when its peer returns, for up to 7 days." if pending else "Nothing is waiting.",
    )
    return Reply(report)


async def _resolve_address(node: Node, address: str) -> Actor:
    try:
        return node.agents.addresses.resolve_address(address)
    except CoveyError:
        # The seat may be in a presence record that is still being received.
        await node.replication.peer_manager.wait_for_catch_up()
        return node.agents.addresses.resolve_address(address)


def _predict_arrivals(
    node: Node, caller: Caller, sent: SendResult, recipient: Actor | None, *, is_user: bool
) -> dict[str, Arrival]:
    """Cover the agent that a message names. Of those that a broadcast reaches, cover only the workers' AI
    agents and the clients that wait for their user.
    """
    registry, is_direct = node.agents.registry, bool(recipient and recipient.seat)
    if recipient and is_direct:
        agents = list(filter(None, [registry.get_agent(recipient)]))
    else:
        node_ids = {*map(derive_node_id, sent.peer_keys), *([node.id] if sent.seats else [])}
        agents = [
            each
            for each in registry.list_agents()
            if each.actor.node in node_ids and each.actor != caller.actor
        ]
    arrivals = {
        address: arrival
        for address, arrival in predict_reading(node, agents).items()
        if is_direct or arrival in ("next_prompt", "after_user_input")
    }
    worker_arrivals = predict_arrivals(
        node, (each for each in agents if is_direct or each.profile.instruction_timing)
    )
    # Another agent's message is no instruction, so a busy worker may complete its task without it.
    return arrivals | {
        address: arrival for address, arrival in worker_arrivals.items() if is_user or arrival == "next_task"
    }


def _build_send_result(
    node: Node, caller: Caller, sent: SendResult, recipient: Actor | None, *, is_user: bool = False
) -> MessageSent:
    local_count = sum(
        seat != NEXT_ATTACHED_SEAT and node.agents.seats.is_present(seat) for seat in sent.seats
    )
    addressee = node.agents.registry.get_agent(recipient) if recipient and recipient.seat else None
    is_away = addressee is not None and not addressee.live
    remote_count = (
        0 if is_away else sum(key in node.replication.peer_manager.sessions for key in sent.peer_keys)
    )
    queued_count = len(sent.seats) + len(sent.peer_keys) - local_count - remote_count
    result = MessageSent(corr=sent.corr, delivered_now=local_count + remote_count, queued=queued_count)
    result.arrivals = _predict_arrivals(node, caller, sent, recipient, is_user=is_user)
    return result


def _format_send_result(result: MessageSent) -> str:
    sent = f"Sent to {format_count(result.delivered_now, 'recipient')}." if result.delivered_now else ""
    queued = f"Queued for {format_count(result.queued, 'recipient')} now away." if result.queued else ""
    return f"{sent} {queued}".strip() + format_arrivals(result.arrivals)
