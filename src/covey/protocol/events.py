"""The kinds of events, mail and audit records. The journal stores them, and tools report them."""

from typing import Literal

EntryKind = Literal[
    "state",
    "claim",
    "release",
    "presence",
    "task",
    "task_updated",
    "task_ready",
    "task_done",
    "task_failed",
    "task_abandoned",
    "files_reserved",
    "files_released",
    "hub_task",
    # Mail, delivered through the seats' inboxes.
    "message",
    "message_expired",
    "lease_lost",
    "task_notice",
    "steering",
    "files_conflict",
    "hub",
    # Recorded only in the audit trail.
    "override",
    "concurrent",
    "rejected",
    "snapshot",
]
