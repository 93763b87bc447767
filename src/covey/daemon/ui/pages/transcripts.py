"""Streams an attempt's transcript as lines of JSON. Each has only the entries that the browser lacks."""

import asyncio
import time
from collections.abc import AsyncIterator

import msgspec
from starlette.responses import Response, StreamingResponse

from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.routing import register_action, register_resource
from covey.daemon.ui.transcript_rows import Batch, build_batch
from covey.errors import CoveyError
from covey.protocol.usage import AttemptId
from covey.web import markdown
from covey.worker.transcript.reader import TranscriptReader
from covey.worker.transcript.store import TranscriptStore

_PAGE_BYTES = 128 * 1024
_POLL_SECONDS = 0.02
_WRITER_POLL_SECONDS = 1
_STREAM_SECONDS = 60
"""The browser then asks again, which has its session checked."""
_ERROR_MESSAGES = {
    "transcript_not_found": "This transcript was removed. To keep more, raise `max_transcripts_mb`."
}


class _Query(msgspec.Struct):
    """With neither offset, the stream starts near the end. With `before`, it has one page."""

    task: str
    attempt: AttemptId
    after: int | None = None
    before: int | None = None


@register_resource("/transcript")
async def stream_transcript(context: PageContext) -> Response:
    try:
        query = msgspec.convert(context.params, _Query, strict=False)
    except msgspec.ValidationError as error:
        raise CoveyError(f"The query is invalid: {error}.", code="invalid_argument") from None
    lines = (msgspec.json.encode(batch) + b"\n" async for batch in _iter_batches(context, query))
    return StreamingResponse(lines, media_type="application/x-ndjson")


@register_action("/transcript/markdown")
async def render_messages(context: PageContext) -> list[str | None]:
    """Return the HTML of each message, or None if it is too long. Only the page has its joined chunks."""
    texts = await context.parse_body(list[str])
    return await asyncio.to_thread(
        lambda: [None if markdown.is_truncated(text) else str(markdown.render_result(text)) for text in texts]
    )


async def _iter_batches(context: PageContext, query: _Query) -> AsyncIterator[Batch]:
    reader = TranscriptReader(TranscriptStore(context.state_directory).get_path(query.task, query.attempt))
    try:
        if query.after is None:
            page = reader.read_tail(_PAGE_BYTES, before_offset=query.before)
            yield (batch := await asyncio.to_thread(build_batch, page))
            if batch.is_last or query.before is not None:
                return
            query.after = batch.end
        async for batch in _follow_transcript(reader, query.after):
            yield batch
            if batch.is_last:
                # The page shows the attempt's outcome, which no commit announces.
                context.changes.notify_all()
    except (CoveyError, OSError, OverflowError) as error:
        message = _ERROR_MESSAGES.get(getattr(error, "code", ""), str(error))
        yield Batch([], 0, 0, 0, is_last=True, error_message=message)


async def _follow_transcript(reader: TranscriptReader, offset: int) -> AsyncIterator[Batch]:
    started_at, checked_at, is_live = time.monotonic(), 0.0, True
    while time.monotonic() - started_at < _STREAM_SECONDS:
        # One more page is read after the writer has exited.
        if is_live and time.monotonic() - checked_at > _WRITER_POLL_SECONDS:
            checked_at, is_live = time.monotonic(), reader.is_writer_running()
        page = reader.read_page(offset, _PAGE_BYTES)
        if page.end_offset > offset or not is_live:
            batch = await asyncio.to_thread(build_batch, page)
            batch.is_last |= page.end_offset == offset
            yield batch
            if batch.is_last:
                return
            offset = page.end_offset
        await asyncio.sleep(_POLL_SECONDS)
