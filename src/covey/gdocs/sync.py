"""Polls the linked document and applies its directives as the team's steering."""

import asyncio
import logging

from covey.errors import CoveyError
from covey.gdocs.client import GoogleUnavailableError
from covey.gdocs.editor import DocumentEditor
from covey.gdocs.sections import hash_directives
from covey.gdocs.steering import get_steering, set_steering
from covey.node.node import Node

_LAST_APPLIED_COUNTER = "doc_directives"

log = logging.getLogger(__name__)


class DocumentSync:
    """Polls one document and records the time, error and directives revision of the last poll."""

    def __init__(self, node: Node, editor: DocumentEditor) -> None:
        self.editor = editor
        self.last_poll_at: int | None = None
        self.last_error: CoveyError | None = None
        self.last_revision: str | None = None
        self._node = node
        self._poll_lock = asyncio.Lock()
        self._last_read_directives: str | None = None

    async def run_poll_loop(self) -> None:
        interval, failure_count = self._node.settings.doc_poll_ms / 1000, 0
        while True:
            await self.poll_once(defer_changes=True)
            error = self.last_error
            failure_count = failure_count + 1 if isinstance(error, GoogleUnavailableError) else 0
            await asyncio.sleep(
                error.compute_retry_delay(failure_count + 1, interval)
                if isinstance(error, GoogleUnavailableError)
                else interval
            )

    async def poll_once(self, *, defer_changes: bool = False) -> None:
        """Read the document and apply its directives. Errors are stored in `last_error`, not raised.

        With `defer_changes`, directives that differ from the previous read may be half typed, so they wait.
        """
        async with self._poll_lock:
            try:
                document = await self.editor.read_document()
                if not document.get_section("human"):
                    raise CoveyError(
                        'The document has lost its "## HUMAN directives" heading, so the agents keep '
                        "the last directives. Type it on a line of its own."
                    )
                directives = document.get_outline().directives.replace("\v", "\n")
                previous_directives, self._last_read_directives = self._last_read_directives, directives
                if not defer_changes or previous_directives in (None, directives):
                    self._apply_directives(directives)
                await self._node.store.wait_for_commit()
                self.last_error = None
            except CoveyError as error:
                self.last_error = error
            except Exception as exception:
                log.exception("Reading the document failed", extra={"action": "doc_poll"})
                self.last_error = CoveyError(f"Reading the document failed: {exception!r}.")
            self.last_poll_at = self._node.now()

    def _apply_directives(self, directives: str) -> None:
        """Apply `directives` only if they changed, so `covey steer` stays in effect until then, even across
        restarts.
        """
        node = self._node
        self.last_revision = revision = hash_directives(directives)
        applied_hash = int(hash_directives(self.editor.document_id + revision)[:15], 16)
        if applied_hash == node.store.get_counter(_LAST_APPLIED_COUNTER):
            return
        current = get_steering(node)
        from_document = current.text if current and current.origin == "document" else ""
        if directives != from_document:
            set_steering(node, directives, "document", revision)
        node.store.set_counter(_LAST_APPLIED_COUNTER, applied_hash)
