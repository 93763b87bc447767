"""Formats journal entries for the audit trail."""

import time
from collections.abc import Callable

from covey.node.report.markdown import escape_inline, format_blockquote, format_code
from covey.node.state.journal import JournalEntry
from covey.protocol.hlc import format_iso

Fields = list[tuple[str, str]]


def format_audit_entry(entry: JournalEntry, own_id: str, describe_peer: Callable[[str], str]) -> str:
    actor = entry.actor
    source = "Local" if actor is None or actor.node == own_id else f"Peer {describe_peer(actor.node)}"
    action, fields = _FORMATTERS[entry.kind](entry)
    if actor is not None:
        fields.append(("By", format_code(actor)))
    lines = [f"### [{format_local_time(entry.at)}] - [SOURCE: {source}] - [ACTION: {action}]"]
    lines += [f"- **{name}:** {value}" for name, value in fields if value]
    if entry.kind == "message":
        lines += ["- **Content:**", format_blockquote(entry.text)]
    return "\n".join(lines) + "\n\n"


def format_local_time(timestamp_ms: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp_ms / 1000))


def _format_keys(entry: JournalEntry) -> str:
    return ", ".join(map(format_code, entry.keys)) + (
        f" and {entry.more_keys:,} more" if entry.more_keys else ""
    )


def _build_task_field(entry: JournalEntry) -> tuple[str, str]:
    return "Task", entry.task_id and format_code(entry.task_id)


def _build_detail_field(entry: JournalEntry) -> tuple[str, str]:
    return "Detail", escape_inline(entry.text[:500])


def _describe_creation(entry: JournalEntry) -> tuple[str, Fields]:
    if entry.attempts:
        return "Task Requeued", [
            _build_task_field(entry),
            ("Title", escape_inline(entry.text)),
            ("Attempts", str(entry.attempts)),
        ]
    needs = escape_inline(", ".join(entry.needs))
    fields = [
        ("Title", escape_inline(entry.text)),
        ("Priority", str(entry.priority)),
        ("Needs", needs),
        ("Waiting on", _format_keys(entry)),
    ]
    return "Task Created", [_build_task_field(entry), *fields]


def _describe_outcome(entry: JournalEntry) -> tuple[str, Fields]:
    return "Task Settled", [
        _build_task_field(entry),
        ("Outcome", entry.status),
        ("Settled by", format_code(entry.actor)),
        _build_detail_field(entry),
    ]


def _describe_notice(entry: JournalEntry) -> tuple[str, Fields]:
    return "Notice", [_build_task_field(entry), ("Paths", _format_keys(entry)), _build_detail_field(entry)]


_FORMATTERS: dict[str, Callable[[JournalEntry], tuple[str, Fields]]] = {
    "state": lambda entry: ("State Update", [("Keys", _format_keys(entry))]),
    "override": lambda entry: ("Override", [("Keys", _format_keys(entry)), _build_detail_field(entry)]),
    "rejected": lambda entry: ("Rejected Update", [("Reason", entry.text), ("Keys", _format_keys(entry))]),
    "snapshot": lambda entry: ("State Snapshot", [("Merged", entry.text)]),
    "concurrent": lambda entry: (
        "Concurrent Update",
        [
            ("Key", _format_keys(entry)),
            ("Previously written by", format_code(entry.other)),
            ("Resolution", "the later stamp won"),
        ],
    ),
    "claim": lambda entry: (
        "Claim",
        [
            _build_task_field(entry),
            ("Holder", f"{format_code(entry.actor)} (generation {entry.generation})"),
            ("Expires", format_iso(entry.expires)),
        ],
    ),
    "release": lambda entry: ("Release", [_build_task_field(entry), ("Holder", format_code(entry.actor))]),
    "presence": lambda entry: ("Presence", [("Role", escape_inline(entry.role)), ("Status", entry.status)]),
    "task": _describe_creation,
    "task_updated": lambda entry: (
        "Task Updated",
        [_build_task_field(entry), ("Changed", _format_keys(entry))],
    ),
    "task_ready": lambda entry: ("Task Ready", [_build_task_field(entry), _build_detail_field(entry)]),
    "task_done": _describe_outcome,
    "task_failed": _describe_outcome,
    "task_abandoned": lambda entry: (
        "Lease Expired",
        [_build_task_field(entry), ("Holder", format_code(entry.other))],
    ),
    "files_reserved": lambda entry: ("Files Reserved", [("Paths", _format_keys(entry))]),
    "files_released": lambda entry: ("Files Released", [("Paths", _format_keys(entry))]),
    "message": lambda entry: ("Message", []),
    "message_expired": _describe_notice,
    "lease_lost": _describe_notice,
    "task_notice": _describe_notice,
    "steering": _describe_notice,
    "files_conflict": _describe_notice,
    "hub_task": lambda entry: (
        "Hub Task Offered",
        [_build_task_field(entry), ("Role", escape_inline(entry.role)), _build_detail_field(entry)],
    ),
    "hub": lambda entry: (
        "Hub Event",
        [_build_task_field(entry), ("Type", escape_inline(entry.status)), _build_detail_field(entry)],
    ),
}
