"""The Google Doc tools. They are offered only while a document is being synchronized."""

from typing import TYPE_CHECKING

from covey.gdocs.link import build_document_url
from covey.gdocs.sections import format_agent_lines
from covey.gdocs.steering import get_steering
from covey.node.node import Node
from covey.operations.gdocs import (
    DocPublish,
    DocReadSteering,
    DocReport,
    DocStatus,
    Published,
    SteeringReport,
)
from covey.protocol.canonical_json import encode_compact
from covey.protocol.hlc import format_iso
from covey.tools.call_context import UNTRUSTED_TEXT_NOTICE, AnyOperation, Caller, Handler, Reply
from covey.tools.pagination import truncate_text

if TYPE_CHECKING:
    from covey.gdocs.sync import DocumentSync


class DocTools:
    """The handlers of the Google Doc tools."""

    def __init__(self, sync: DocumentSync) -> None:
        self.handlers: dict[AnyOperation, Handler] = {
            DocPublish: self._publish_section,
            DocReadSteering: self._read_steering,
            DocStatus: self._get_status,
        }
        self._sync = sync
        self._last_entry_at = 0

    async def _publish_section(self, node: Node, caller: Caller, call: DocPublish) -> Reply[Published]:
        # Entry timestamps are unique, so that a retried write can recognize its own entry.
        self._last_entry_at = entry_at = max(node.now(), self._last_entry_at + 1)
        prefix = f"[{format_iso(entry_at)}] {caller.seat}: " if call.section == "agent_log" else ""
        await self._sync.editor.publish_section(call.section, format_agent_lines(call.content, prefix))
        url = build_document_url(self._sync.editor.document_id)
        return Reply(Published(section=call.section, url=url), f"Published to {call.section} in {url}")

    async def _read_steering(
        self, node: Node, caller: Caller, call: DocReadSteering
    ) -> Reply[SteeringReport]:
        if call.refresh:
            await self._sync.poll_once()
        failure, steering = self._sync.last_error, get_steering(node)
        warning = f" It may be out of date. {failure}" if failure else ""
        if steering is None or not steering.text:
            return Reply(SteeringReport(), f"There is no steering.{warning}")
        report = SteeringReport(text=steering.text, author=steering.author, value=steering.value)
        summary = f"Steering, {steering.author}.{warning}" + (
            "" if steering.is_trusted else f" {UNTRUSTED_TEXT_NOTICE}"
        )
        encoded_value = encode_compact(steering.value)
        if len(encoded_value) <= caller.page_bytes:
            return Reply(report, summary, data=encoded_value.decode())
        truncation_hint = "This is its start; pull_context(key='steering') has it all."
        return Reply(
            report,
            f"{summary} {truncation_hint}",
            data=encode_compact(truncate_text(steering.text, caller.page_bytes)).decode(),
        )

    async def _get_status(self, node: Node, caller: Caller, call: DocStatus) -> Reply[DocReport]:
        return Reply(build_doc_report(self._sync))


def build_doc_report(sync: DocumentSync) -> DocReport:
    document_id, failure, polled_at = sync.editor.document_id, sync.last_error, sync.last_poll_at
    return DocReport(
        linked=True,
        document_id=document_id,
        url=build_document_url(document_id),
        polling=True,
        last_poll_at=format_iso(polled_at) if polled_at else None,
        last_poll_ok=failure is None if polled_at else None,
        last_poll_error=str(failure) if failure else None,
        last_human_hash=sync.last_revision,
        account=sync.editor.client.account.email,
    )
