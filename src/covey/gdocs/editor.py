"""Edits one document concurrently with its human editors."""

import asyncio
from collections.abc import Callable

from covey.errors import CoveyError
from covey.gdocs import requests
from covey.gdocs.client import GoogleApiError, GoogleClient, retry_with_backoff
from covey.gdocs.document import ParsedDocument
from covey.gdocs.sections import Section

RequestBuilder = Callable[[ParsedDocument], list[requests.Request]]

_MAX_EXACT_REVISION_ATTEMPTS = 3
_MAX_ATTEMPTS = 6


class DocumentEditor:
    """Serializes writes to one document, and rebuilds a write's requests after a revision conflict."""

    def __init__(self, client: GoogleClient, document_id: str) -> None:
        self.client = client
        self.document_id = document_id
        self._write_lock = asyncio.Lock()

    async def read_document(self) -> ParsedDocument:
        try:
            return await self.client.get_document(self.document_id)
        except GoogleApiError as error:
            if error.status not in (403, 404):
                raise
            raise CoveyError(f"{error} {self._format_sharing_hint()}") from None

    async def ensure_layout(self) -> None:
        await self._apply_with_retry(requests.build_layout_requests)

    async def publish_section(self, section: Section, lines: list[str]) -> None:
        """Append `lines` to the agent log, or replace the agents' lines in any other `section`."""
        build_requests = (
            requests.build_append_requests if section == "agent_log" else requests.build_replace_requests
        )
        try:
            await self._apply_with_retry(lambda document: build_requests(document, section, lines))
        except requests.MissingHeadingError:
            await self.ensure_layout()
            await self._apply_with_retry(lambda document: build_requests(document, section, lines))

    async def _apply_with_retry(self, build_requests: RequestBuilder) -> None:
        async def attempt_write() -> None:
            async with self._write_lock:
                await self._apply_requests(build_requests)

        await retry_with_backoff(attempt_write)

    async def _apply_requests(self, build_requests: RequestBuilder) -> None:
        document, attempt_count = await self.read_document(), 0
        if not document.revision:
            raise CoveyError(f"The document can be read but not edited. {self._format_sharing_hint()}")
        while batch := build_requests(document):
            # Continuous typing would make every exact-revision write fail. `targetRevisionId` makes Google
            # merge the write with the edits made since the revision that we read, as it does for any
            # collaborator.
            attempt_count += 1
            control = (
                "requiredRevisionId" if attempt_count <= _MAX_EXACT_REVISION_ATTEMPTS else "targetRevisionId"
            )
            try:
                return await self.client.batch_update(self.document_id, batch, {control: document.revision})
            except GoogleApiError as error:
                base_revision, document = document.revision, await self.read_document()
                if (
                    error.status not in (400, 409)
                    or document.revision == base_revision
                    or attempt_count == _MAX_ATTEMPTS
                ):
                    raise
        return None

    def _format_sharing_hint(self) -> str:
        return f"Check that the document exists and is shared with {self.client.account.email} as an editor."
