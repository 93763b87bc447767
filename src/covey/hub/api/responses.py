"""HTTP responses."""

from collections.abc import AsyncIterator, Mapping

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from covey.hub.conversions import encode_json
from covey.hub.errors import ApiError
from covey.web.security import DEFAULT_HEADERS


def build_json_response(value: object, status: int = 200) -> Response:
    return Response(encode_json(value), status, DEFAULT_HEADERS, "application/json")


def build_sse_response(
    request: Request, frames: AsyncIterator[bytes], headers: Mapping[str, str] = DEFAULT_HEADERS
) -> Response:
    """Stream `frames`. A HEAD request gets no body, since the stream would consume events and never end."""
    content = () if request.method == "HEAD" else frames
    return StreamingResponse(content, 200, {**headers, "x-accel-buffering": "no"}, "text/event-stream")


def build_error_response(api_error: ApiError) -> Response:
    response = build_json_response(api_error.build_body(), api_error.status)
    if isinstance(retry_after_ms := api_error.details.get("retry_after_ms"), int):
        response.headers["retry-after"] = str(-(-retry_after_ms // 1000))
    if api_error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response
