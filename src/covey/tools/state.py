"""The tools that read and write shared state."""

from msgspec import UNSET

from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.state.conflicts import Overwrite
from covey.node.state.document import build_missing_key_error
from covey.node.state.journal import JournalEntry
from covey.operations import table
from covey.operations.results import Conflicts, ConflictView, Context, Written
from covey.protocol.canonical_json import encode_compact, parse_json, to_text
from covey.protocol.hlc import format_iso
from covey.protocol.identity import get_fingerprint
from covey.protocol.ops import PRESENCE_PREFIX
from covey.protocol.validation import RESERVED_KEYS
from covey.tools.call_context import UNLIMITED_BYTES, UNTRUSTED_TEXT_NOTICE, Caller, Reply, format_count
from covey.tools.pagination import fill_page, paginate_text, parse_offset

_MAX_CONFLICT_VALUE_BYTES = 400
# The cost of a write must not grow with a large document; sync_health always returns the hash.
_MAX_KEYS_TO_HASH = 500


async def push_context(node: Node, caller: Caller, call: table.PushContext) -> Reply[Written]:
    node.state.document.put_values({call.key: call.value}, caller.seat)
    return _build_write_reply(node, [call.key], f'Saved "{call.key}"')


async def delete_context(node: Node, caller: Caller, call: table.DeleteContext) -> Reply[Written]:
    node.state.document.delete_key(call.key, caller.seat)
    return _build_write_reply(node, [call.key], f'Deleted "{call.key}"')


async def set_add(node: Node, caller: Caller, call: table.SetAdd) -> Reply[Written]:
    was_plain = node.state.document.has_plain_value(call.key)
    size = node.state.document.add_to_set(call.key, call.value, caller.seat)
    added = "Added, in place of its plain value" if was_plain else "Added"
    return _build_write_reply(
        node, [call.key], f'{added}. "{call.key}" has {format_count(size, "element")}', elements=size
    )


async def set_remove(node: Node, caller: Caller, call: table.SetRemove) -> Reply[Written]:
    size = node.state.document.remove_from_set(call.key, call.value, caller.seat)
    return _build_write_reply(
        node, [call.key], f'Removed. "{call.key}" has {format_count(size, "element")}', elements=size
    )


async def override_context(node: Node, caller: Caller, call: table.OverrideContext) -> Reply[Written]:
    try:
        parsed = parse_json(call.values)
    except ValueError as error:
        raise CoveyError(
            f'"values" is not JSON: {error}.',
            code="invalid_argument",
            hint='Pass an object such as {"plan": "B"}.',
        ) from None
    values = (
        {key: value for key, value in parsed.items() if key not in RESERVED_KEYS}
        if isinstance(parsed, dict)
        else {}
    )
    if not values:
        raise CoveyError(
            '"values" holds no key to write.',
            code="invalid_argument",
            hint='Pass an object such as {"plan": "B"}.',
        )
    node.state.document.put_values(values, caller.seat)
    node.state.journal.append_entry(
        JournalEntry("override", caller.actor, keys=tuple(values), text=call.reason), is_event=False
    )
    node.state.conflicts.clear_keys(values)
    digest = node.state.document.get_digest() if node.state.document.size <= _MAX_KEYS_TO_HASH else ""
    text = f"Overrode {format_count(len(values), 'key')}" + (f"; state hash {digest}" if digest else "")
    return _build_write_reply(node, list(values), text, digest=digest)


async def pull_context(node: Node, caller: Caller, call: table.PullContext) -> Reply:
    if not call.key:
        return _list_values(node, caller, call.prefix, call.cursor or "")
    stored = node.state.document.get(call.key) if call.key.isascii() else None
    if stored is None:
        raise build_missing_key_error(call.key)
    value = parse_json(stored)
    if caller.page_bytes == UNLIMITED_BYTES:
        return Reply(Context(values={call.key: value}))
    return paginate_text(
        to_text(value) if isinstance(value, str) else stored.decode(),
        parse_offset(call.cursor),
        caller.page_bytes,
    )


async def check_conflicts(node: Node, caller: Caller, call: table.CheckConflicts) -> Reply[Conflicts]:
    start = parse_offset(call.cursor)
    views, next_item = fill_page(
        map(_build_conflict_view, node.state.conflicts.items[start:]), caller.page_bytes
    )
    if not views:
        return Reply(
            Conflicts(conflicts=[]), "No conflicts: no agent has recently overwritten another's value."
        )
    more_hint = f' For more, repeat with cursor="{start + len(views)}".' if next_item else ""
    text = (
        f"{UNTRUSTED_TEXT_NOTICE} Each is settled already; override_context imposes another value.{more_hint}"
    )
    return Reply(Conflicts(conflicts=views), text, data=encode_compact(views).decode())


def _list_values(node: Node, caller: Caller, prefix: str, start: str) -> Reply:
    items = node.state.document.items(prefix, start) if (prefix + start).isascii() else iter(())
    includes_presence = prefix.startswith("@")
    members = (
        (key, b'"%b":%b' % (key.encode(), _replace_if_oversized(key, text, caller.page_bytes)))
        for key, text in items
        if includes_presence or not key.startswith(PRESENCE_PREFIX)
    )
    page, next_item = fill_page(members, caller.list_page_bytes, lambda member: len(member[1]))
    document = b"{%b}" % b",".join(member for _, member in page)
    if caller.page_bytes == UNLIMITED_BYTES:
        return Reply(Context(values=parse_json(document), cursor=next_item[0] if next_item else None))
    more_hint = (
        f' For more, repeat with cursor="{next_item[0]}", or narrow it with prefix.' if next_item else ""
    )
    return Reply(Context(values={}), UNTRUSTED_TEXT_NOTICE + more_hint, data=document.decode())


def _replace_if_oversized(key: str, text: bytes, max_bytes: int) -> bytes:
    return (
        text
        if len(text) <= max_bytes
        else encode_compact(f"({len(text):,} bytes: read it with pull_context(key='{key}'))")
    )


def _build_conflict_view(item: Overwrite) -> ConflictView:
    text = item.winning_text
    return ConflictView(
        id=item.id,
        key=item.key,
        previous_node=item.previous.node,
        previous_seat=item.previous.seat,
        peer_fingerprint=get_fingerprint(item.winner.node),
        seat=item.winner.seat,
        winning_value=UNSET
        if text is None
        else parse_json(_replace_if_oversized(item.key, text, _MAX_CONFLICT_VALUE_BYTES)),
        detected_at=format_iso(item.at),
    )


def _build_write_reply(
    node: Node, keys: list[str], summary: str, elements: int | None = None, digest: str = ""
) -> Reply[Written]:
    peer_count = len(node.replication.peer_manager.sessions)
    result = Written(keys=keys, peers=peer_count, elements=elements, state_hash=digest)
    return Reply(result, f"{summary} ({format_count(peer_count, 'peer node')} connected).")
