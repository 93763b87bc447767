"""Renders shared_context.md. Every section is bounded, so the cost does not grow with the replica."""

import heapq
import itertools
from collections.abc import Iterable

import msgspec

from covey.node.node import Node
from covey.node.report.audit import format_audit_entry, format_local_time
from covey.node.report.markdown import escape_inline, format_code, format_json_block, format_table
from covey.node.state.journal import read_entries_after
from covey.node.storage.database import get_key_range
from covey.protocol.hlc import format_iso
from covey.protocol.ops import RECORD_PREFIX

MAX_ROWS = 200
MAX_SECTION_BYTES = 256 * 1024
ARCHIVED_SEQ_COUNTER = "archived_upto"


def render_report(node: Node, *, last_lines: int | None = None) -> str:
    """Render the whole report or, with `last_lines`, at least that many lines of its end."""
    after_seq = node.state.journal.last_seq - min(MAX_ROWS, last_lines or MAX_ROWS)
    trail = "".join(
        render_audit_entries(
            node, max(after_seq, node.store.get_counter(ARCHIVED_SEQ_COUNTER)), MAX_ROWS
        ).values()
    )
    if last_lines is not None and trail.count("\n") > last_lines:
        return trail
    sections = {
        "Active State": _render_active_state(node),
        "Replica State": _render_replica_state(node),
        "Claims": _render_claims(node),
        "Backlog": _render_backlog(node),
        "Concurrent Updates": _render_concurrent_updates(node),
    }
    body = "".join(f"## {heading}\n\n{text}\n\n" for heading, text in sections.items() if text)
    return f"# Covey Shared Context\n\n{body}## Audit Trail\n\n{trail}"


def render_audit_entries(node: Node, after_seq: int, limit: int) -> dict[int, str]:
    entries = read_entries_after(node.store, after_seq, limit)
    return {seq: format_audit_entry(entry, node.id, node.peers.describe_node) for seq, entry in entries}


def _render_active_state(node: Node) -> str:
    members, is_complete = _take_within_limits(
        b'"%b":%b' % (key.encode(), text) for key, text in node.state.document.items()
    )
    try:
        document = msgspec.json.format(b"{%b}" % b",".join(members)).decode()
    # msgspec rejects a lone surrogate.
    except msgspec.DecodeError:
        document = "{\n  " + ",\n  ".join(member.decode() for member in members) + "\n}"
    return format_json_block(document) + (
        "" if is_complete else _format_truncation_note(len(members), "keys")
    )


def _render_replica_state(node: Node) -> str:
    low, high = get_key_range(RECORD_PREFIX)
    rows = itertools.chain(
        node.store.read("SELECT body FROM ops WHERE key < ? ORDER BY key", low),
        node.store.read("SELECT body FROM ops WHERE key >= ? ORDER BY key", high),
    )
    ops, is_complete = _take_within_limits(body for (body,) in rows)
    comment = (
        "<!-- The signed ops behind this page. It is only a view of covey.db: edits here are overwritten. -->"
    )
    return f"{comment}\n{format_json_block('[' + b','.join(ops).decode() + ']')}" + (
        "" if is_complete else _format_truncation_note(len(ops), "ops")
    )


def _render_claims(node: Node) -> str:
    active_leases = node.tasks.leases.list_active()
    rows = [
        [
            format_code(lease.task_id),
            format_code(lease.holder),
            format_iso(lease.expires_at),
            escape_inline(lease.claim.note or ""),
        ]
        for lease in heapq.nsmallest(MAX_ROWS, active_leases, key=lambda lease: lease.task_id)
    ]
    more = f"\n\nshowing {len(rows)} of {len(active_leases)} claims" if len(active_leases) > len(rows) else ""
    return format_table(["Task", "Holder", "Expires", "Note"], rows) + more if rows else ""


def _render_backlog(node: Node) -> str:
    backlog, rows = node.tasks.backlog, []
    for _, task_id in itertools.islice(itertools.chain(*backlog.by_status.values()), MAX_ROWS):
        task, lease = backlog.recent[task_id], node.tasks.leases.get_active(task_id)
        status = "paused" if task.paused and task.status == "open" else task.status
        needs, blockers = (
            escape_inline(", ".join(task.needs)),
            ", ".join(map(format_code, backlog.get_blockers(task))),
        )
        holder = format_code(lease.holder) if lease else ""
        rows.append(
            [
                format_code(task.id),
                status,
                str(task.priority),
                needs,
                blockers,
                holder,
                escape_inline(task.title),
            ]
        )
    headers = ["Task", "Status", "Pri", "Needs", "Waiting on", "Holder", "Title"]
    return (
        f"{format_table(headers, rows)}\n\nshowing {len(rows)} of {len(backlog.recent)} tasks" if rows else ""
    )


def _render_concurrent_updates(node: Node) -> str:
    return "\n\n".join(
        f"### [{format_local_time(item.at)}] - [ACTION: Concurrent Update]\n"
        f"{format_code(item.winner)} overwrote what {format_code(item.previous)} "
        f"had written to {format_code(item.key)}.\n"
        f"- **Entry ID:** {format_code(item.id)}"
        for item in node.state.conflicts.items
    )


def _take_within_limits(texts: Iterable[bytes]) -> tuple[list[bytes], bool]:
    selected: list[bytes] = []
    remaining_bytes = MAX_SECTION_BYTES
    for text in texts:
        if (remaining_bytes := remaining_bytes - len(text)) < 0 or len(selected) == MAX_ROWS:
            return selected, False
        selected.append(text)
    return selected, True


def _format_truncation_note(count: int, noun: str) -> str:
    return f"\n\nshowing the first {count} {noun}; `covey export` writes them all"
