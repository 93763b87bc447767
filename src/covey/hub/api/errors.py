"""Converts exceptions to HTTP error responses."""

import logging
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from covey.hub.api import hints
from covey.hub.api.responses import build_error_response
from covey.hub.api.routing import Route
from covey.hub.db.blob_store import BlobNotFoundError
from covey.hub.db.errors import DatabaseIntegrityError, DiskFullError, StoreUnavailableError
from covey.hub.errors import ApiError

Endpoint = Callable[[Request], Awaitable[Response]]

log = logging.getLogger("covey.hub")


def with_error_handling(endpoint: Endpoint, route: Route | None = None) -> Endpoint:
    """Wrap `endpoint` so that expected errors become JSON responses, with hints about `route` if given."""

    async def handle_request(request: Request) -> Response:
        try:
            return await endpoint(request)
        except ApiError as api_error:
            api_error.route_hints = hints.build_hints(route, api_error) if route else {}
            return build_error_response(api_error)
        except (StoreUnavailableError, BlobNotFoundError) as error:
            return build_error_response(report_storage_error(error))
        except ClientDisconnect:
            return Response(status_code=400)

    return handle_request


def report_storage_error(error: StoreUnavailableError | BlobNotFoundError) -> ApiError:
    """Log `error` and return a generic ApiError. The cause is only logged: it contains hosts and paths."""
    if isinstance(error, BlobNotFoundError):
        log.error("%s", error, extra={"action": "missing_file"})
        return ApiError(
            410,
            "file_missing",
            "The file is missing from the hub's blob store.",
            "Report this to the hub's operator.",
        )
    log.error("%s", error, extra={"action": "outage", "store": error.store})
    if isinstance(error, DatabaseIntegrityError):
        return ApiError(
            500, error.code, error.message, "The hub's operator must repair it or restore a backup."
        )
    error_message = (
        "The disk of the hub's database is full."
        if isinstance(error, DiskFullError)
        else f"The hub cannot use its {error.store}."
    )
    hint = "Try again. Over HTTP, use the same Idempotency-Key."
    return ApiError(503, f"{error.store}_unavailable", error_message, hint, details={"retry_after_ms": 1000})
