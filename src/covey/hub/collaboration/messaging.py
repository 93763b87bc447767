"""A run's messages. One posted in a blind phase is hidden from other participants until the phase ends."""

from covey.hub import events
from covey.hub.collaboration import teams
from covey.hub.conversions import encode_json, format_time, generate_id
from covey.hub.core import event_log
from covey.hub.db import counters
from covey.hub.db.tables import Message, Run, messages
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions
from covey.hubclient.fields import Json
from covey.hubclient.runs import MessageView

MAX_MESSAGE_BYTES = 32 * 1024


def check_size(content: Json) -> None:
    size = len(content.encode(errors="replace") if isinstance(content, str) else encode_json(content))
    if size > MAX_MESSAGE_BYTES:
        raise ApiError(
            413,
            "payload_too_large",
            f"The message is {size} bytes, which exceeds the limit of 32 KB.",
            "Upload it to the workspace.",
        )


def post_message(
    tx: Transaction,
    run: Run,
    node_id: str,
    message_type: str,
    content: Json,
    to_node_id: str | None = None,
    reference_id: str | None = None,
    round_number: int | None = None,
    message_id: str | None = None,
    *,
    is_free_form: bool = False,
) -> Message:
    """Store a message, and deliver it unless the run is in a blind phase. Requires the run's lock.

    A message that `is_free_form` is delivered as a session message, and any other as a dialog message.
    """
    counters.increment_counter(tx, "said", run.id)
    seq, new_message_id, is_blind = (
        counters.read_counter(tx, "said", run.id),
        message_id or generate_id("message"),
        permissions.is_blind(run),
    )
    message = Message(
        new_message_id,
        run.id,
        seq,
        node_id,
        to_node_id,
        message_type,
        content,
        reference_id,
        round_number,
        tx.now,
        is_blind,
    )
    messages.insert_rows(tx, message)
    if not is_blind:
        _deliver_message(tx, run, message, is_free_form=is_free_form)
    return message


def reveal_blind_messages(tx: Transaction, run: Run) -> None:
    for message in messages.find_rows(tx, run_id=run.id, blind=True, order="seq"):
        messages.update_row(tx, message, blind=False)
        _deliver_message(tx, run, message)


def list_messages(tx: Transaction, caller: Caller, run: Run, after: int = 0) -> list[MessageView]:
    """Return the messages that `caller` may read, with a sequence number greater than `after`."""
    can_read_private = permissions.can_read_all_results(caller, run) and caller.is_user

    def is_readable(message: Message) -> bool:
        if message.blind:
            return permissions.is_owner(caller, run) or message.node_id == caller.node_id
        return (
            can_read_private
            or message.to_node_id is None
            or caller.node_id in (message.node_id, message.to_node_id)
        )

    return [
        build_message_view(message)
        for message in messages.find_rows(tx, messages.c.seq > after, run_id=run.id, order="seq")
        if is_readable(message)
    ]


def build_message_view(message: Message) -> MessageView:
    return MessageView(
        message.id,
        message.node_id,
        message.to_node_id,
        message.type,
        message.content,
        message.reference_id,
        message.round,
        format_time(message.created_at),
    )


def _deliver_message(tx: Transaction, run: Run, message: Message, *, is_free_form: bool = False) -> None:
    fields = message.id, message.node_id, message.to_node_id, message.type, message.content
    event = (
        events.SessionMessagePosted(*fields, **teams.build_run_ids(run))
        if is_free_form
        else events.DialogMessagePosted(*fields, message.reference_id, **teams.build_run_ids(run))
    )
    if message.to_node_id:
        event_log.emit_event(tx, message.to_node_id, event)
    else:
        teams.notify_team(tx, run, event, exclude_node_id=message.node_id)
