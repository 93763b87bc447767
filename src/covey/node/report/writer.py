"""Keeps shared_context.md and its archive up to date, off the write path."""

import asyncio
import logging
import os
import time

from covey.config.config_file import replace_file
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.report.archive import erase_task_text
from covey.node.report.render import (
    ARCHIVED_SEQ_COUNTER,
    MAX_ROWS,
    MAX_SECTION_BYTES,
    render_audit_entries,
    render_report,
)
from covey.protocol.deletion import DELETION_PREFIX

REPORT_FILE = "shared_context.md"
ARCHIVE_FILE = "shared_context.archive.md"

_ERASED_SEQ_COUNTER = "archive_erased_upto"
_DELAY_SECONDS = 0.25
# Small, so that one batch does not delay agents' calls.
_ARCHIVE_BATCH_SIZE = 50

log = logging.getLogger(__name__)


class ReportWriter:
    """Rewrites the report after commits, and moves old audit entries to the archive."""

    def __init__(self, node: Node, state_directory: StateDirectory) -> None:
        self._node = node
        self._state_directory = state_directory
        self._stale = asyncio.Event()
        self._stale.set()
        self._written_version: tuple[int, int, int] | None = None
        node.state.quota.extra_files.append(state_directory.get_path(ARCHIVE_FILE))
        node.store.after_commit.append(self._on_commit)

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            await asyncio.sleep(_DELAY_SECONDS)
            render_seconds = await self.write_report()
            # Under sustained writes, this limits rendering to 2% of the time.
            await asyncio.sleep(min(50 * render_seconds, 5))

    async def write_report(self) -> float:
        """Update both files, and return the CPU seconds spent rendering."""
        try:
            await self._archive_entries()
            await self._erase_deleted_tasks()
            await self._node.store.wait_for_commit()
            self._stale.clear()
            self._written_version, started_at = self._get_version(), time.process_time()
            report = render_report(self._node).encode()
            render_seconds = time.process_time() - started_at
            await asyncio.to_thread(
                replace_file, self._state_directory.get_path(REPORT_FILE), report, durable=False
            )
        except (OSError, CoveyError) as error:
            self._stale.clear()
            log.warning("%s was not written: %s", REPORT_FILE, error, extra={"action": "render"})
            return 0
        return render_seconds

    async def _archive_entries(self) -> None:
        node = self._node
        target_seq = self._find_last_seq_to_archive()
        while (archived_seq := node.store.get_counter(ARCHIVED_SEQ_COUNTER)) < target_seq:
            await node.store.wait_for_commit()
            entries = render_audit_entries(
                node, archived_seq, min(_ARCHIVE_BATCH_SIZE, target_seq - archived_seq)
            )
            with open(self._state_directory.get_path(ARCHIVE_FILE), "ab") as archive:  # noqa: ASYNC230 - a small append
                archive.write("".join(entries.values()).encode())
            node.store.set_counter(ARCHIVED_SEQ_COUNTER, max(entries, default=target_seq))
            node.state.journal.trim_entries(max(entries, default=target_seq))
            await asyncio.sleep(0)

    async def _erase_deleted_tasks(self) -> None:
        store, replica = self._node.store, self._node.state.replica
        archive_path = self._state_directory.get_path(ARCHIVE_FILE)
        # A task may be deleted while the archive is being rewritten.
        while keys := replica.list_keys(DELETION_PREFIX, after_seq=store.get_counter(_ERASED_SEQ_COUNTER)):
            last_seq, task_ids = replica.last_seq, [key.removeprefix(DELETION_PREFIX) for key in keys]
            await store.wait_for_commit()
            if await asyncio.to_thread(os.path.exists, archive_path):
                await asyncio.to_thread(erase_task_text, archive_path, task_ids)
            store.set_counter(_ERASED_SEQ_COUNTER, last_seq)

    def _find_last_seq_to_archive(self) -> int:
        sizes = self._node.store.read(
            "SELECT seq, length(body) FROM journal ORDER BY seq DESC LIMIT ?", MAX_ROWS + 1
        )
        remaining_bytes = MAX_SECTION_BYTES
        for index, (seq, size) in enumerate(sizes.fetchall()):
            if (remaining_bytes := remaining_bytes - size) < 0 or index == MAX_ROWS:
                return int(seq)
        return 0

    def _get_version(self) -> tuple[int, int, int]:
        replica = self._node.state.replica
        return self._node.state.journal.last_seq, replica.last_seq, replica.erased_op_count

    def _on_commit(self) -> None:
        if self._get_version() != self._written_version:
            self._stale.set()
