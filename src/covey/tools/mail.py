"""Records whether the messages in a result have reached their agent."""

from covey.node.node import Node
from covey.tools.call_context import Caller, format_count


def acknowledge_messages(node: Node, caller: Caller, seqs: list[int]) -> None:
    """Mark the messages `seqs` as read, because the result that contained them has reached the agent."""
    delivered_seqs = caller.unacknowledged_seqs.intersection(seqs)
    caller.unacknowledged_seqs -= delivered_seqs
    node.agents.inbox.set_read(caller.seat, delivered_seqs, read=True)


def restore_unread_messages(node: Node, caller: Caller, seqs: list[int]) -> None:
    """Mark the messages `seqs` as unread, because the agent cancelled the call and its client discarded the
    result.
    """
    caller.unacknowledged_seqs.difference_update(seqs)
    node.agents.inbox.set_read(caller.seat, seqs, read=False)
    node.state.journal.notifier.notify_all()


def format_unread_notice(node: Node, caller: Caller) -> str:
    unread_count = node.agents.inbox.count_unread(caller.seat) - len(caller.unacknowledged_seqs)
    return (
        f"You have {format_count(unread_count, 'unread message')}: call await_peer_event."
        if unread_count > 0
        else ""
    )
