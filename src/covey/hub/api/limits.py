"""Checks that run before a request is handled: rate, origin, body size and JSON depth."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request

from covey.hub.errors import ApiError, build_validation_error
from covey.hubclient.fields import MAX_RESULT_BYTES
from covey.web import security

MAX_BODY_BYTES = 2**20
# JSON escaping can triple the size of non-ASCII text.
MAX_LARGE_BODY_BYTES = 3 * MAX_RESULT_BYTES + MAX_BODY_BYTES
MAX_DEPTH = 64
_MAX_BUCKETS = 50_000


class RateLimiter:
    """A per-key, per-process token bucket that allows `count` requests every `period_seconds`."""

    def __init__(self, error_code: str, count: int, period_seconds: int) -> None:
        self._error_code, self._capacity, self._refill_rate = error_code, count, count / period_seconds
        self._buckets: OrderedDict[object, tuple[float, float]] = OrderedDict()
        self._lock = threading.Lock()

    def consume_token(self, key: object) -> None:
        """Take one token from the bucket for `key`, or raise a 429 ApiError if it is empty."""
        now = time.monotonic()
        with self._lock:
            token_count, updated_at = self._buckets.pop(key, (self._capacity, now))
            token_count = min(self._capacity, token_count + (now - updated_at) * self._refill_rate)
            self._buckets[key] = (token_count - 1 if token_count >= 1 else token_count, now)
            if len(self._buckets) > _MAX_BUCKETS:
                self._buckets.popitem(last=False)
        if token_count < 1:
            retry_after_ms = math.ceil((1 - token_count) / self._refill_rate * 1000)
            raise ApiError(
                429,
                self._error_code,
                "Too many requests.",
                f"Wait {retry_after_ms} ms.",
                details={"retry_after_ms": retry_after_ms},
            )


def check_origin(headers: Headers, allowed_hosts: Collection[str]) -> None:
    """Reject cross-origin requests and DNS rebinding. Host must be an IP address or in `allowed_hosts`."""
    if not security.is_allowed_host(headers.get("host", ""), allowed_hosts):
        hint = "Use its IP address, or have the operator add the name to the hub_names setting."
        raise ApiError(
            403, "host_not_allowed", "The Host header is not one of the hub's allowed names.", hint
        )
    if security.is_cross_origin(headers) or security.is_cross_site_embedding(headers):
        raise ApiError(
            403, "origin_not_allowed", "Cross-origin requests are not allowed.", "Call the hub directly."
        )


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = int(request.headers.get("content-length", 0)) > max_bytes
    body = bytearray()
    if not too_large:
        async for chunk in request.stream():
            body += chunk
            if too_large := len(body) > max_bytes:
                break
    if too_large:
        raise ApiError(
            413,
            "payload_too_large",
            f"The body exceeds the limit of {max_bytes // 2**20} MiB.",
            "Split it into smaller requests.",
        )
    return bytes(body)


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise build_validation_error(
        f"The JSON is nested more than {MAX_DEPTH} levels deep.", "Flatten it, or send it as a string."
    )
