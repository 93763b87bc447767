"""The server-sent events that `static/live.js` reads to keep an open page current."""

import msgspec

MOVED_EVENT = b"event: moved\ndata:\n\n"
"""Makes the browser reload, because the URL no longer yields a live page."""


def encode_page_event(html: str, previous_html: str) -> bytes:
    """Return an event with the whole page `html`, or a keep-alive if it equals `previous_html`."""
    return b"event: same\ndata:\n\n" if html == previous_html else b"data: %s\n\n" % msgspec.json.encode(html)
