"""The ASGI application."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.structs import replace
from starlette import routing
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from covey.hub import hooks
from covey.hub.admin.pubsub import get_channels
from covey.hub.admin.relay import NotificationRelay
from covey.hub.api import envelope, limits, request_batcher
from covey.hub.api.errors import with_error_handling
from covey.hub.api.metrics import Metrics
from covey.hub.api.responses import build_error_response, build_json_response
from covey.hub.api.routes import status
from covey.hub.api.routing import DeferredResponse, RequestContext, Route, serve_request
from covey.hub.core import webhooks
from covey.hub.core.hub import Hub
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity.authentication import Credentials, authenticate_caller
from covey.hub.server import job_runner
from covey.hub.server.health import HealthEndpoints
from covey.hub.server.routes import ROUTES
from covey.hub.web.app import WebApp

_ORIGIN_HEADERS = frozenset([b"host", b"origin", b"sec-fetch-site", b"sec-fetch-dest"])


def create_app(hub: Hub) -> Starlette:
    """Build the application that serves the API, health checks and web pages of `hub`."""
    webhooks.parse_networks(hub.settings.webhook_networks)
    dispatcher, metrics, relay = (
        _RequestDispatcher(hub),
        Metrics(),
        NotificationRelay(hub.notifier, get_channels(hub)),
    )
    path_routes = [(path, route) for route in ROUTES.values() for path in route.paths]
    # Match literal paths first: /task/list before /task/{task_id}.
    path_routes.sort(key=lambda pair: "{" in pair[0])

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            relay_task, jobs_task = (
                group.create_task(relay.run_forever()),
                group.create_task(job_runner.run_jobs(hub)),
            )
            yield
            jobs_task.cancel()
            await asyncio.wait([jobs_task])
            relay_task.cancel()

    allowed_hosts = ["localhost", hub.settings.hub_host, *hub.settings.hub_names]
    api_routes = [
        routing.Route(
            path,
            metrics.instrument_endpoint(
                route.name, with_error_handling(functools.partial(dispatcher.handle_request, route), route)
            ),
            methods=[route.method],
            name=route.name,
        )
        for path, route in path_routes
    ]
    web_app = WebApp(hub, dispatcher.create_context, metrics)

    async def handle_not_found(request: Request, error: Exception) -> Response:
        accepts_html = request.method == "GET" and "text/html" in request.headers.get("accept", "")
        return (
            await web_app.serve_not_found(request) if accepts_html else _handle_unknown_route(request, error)
        )

    return Starlette(
        routes=[*api_routes, *HealthEndpoints(hub, relay, metrics).build_routes(), *web_app.build_routes()],
        middleware=[
            Middleware(_SameSiteMiddleware, [name.lower() for name in allowed_hosts]),
            Middleware(_StaticRouteMiddleware, api_routes),
        ],
        exception_handlers={404: handle_not_found, 405: _handle_unknown_route, 500: _handle_internal_error},
        lifespan=lifespan,
    )


class _StaticRouteMiddleware:
    """Dispatches literal paths by dict lookup, since Starlette would try hundreds of patterns in turn."""

    def __init__(self, app: ASGIApp, routes: Sequence[routing.Route]) -> None:
        static_routes = [route for route in reversed(routes) if not route.param_convertors]
        self._app = app
        self._endpoints = {
            (method, route.path): route.endpoint for route in static_routes for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self._endpoints.get((scope.get("method", ""), scope.get("path", "")))
        app = await endpoint(Request(scope, receive)) if endpoint else self._app
        await app(scope, receive, send)


class _SameSiteMiddleware:
    """Rejects requests with an unknown Host header and cross-site requests."""

    def __init__(self, app: ASGIApp, allowed_hosts: Sequence[str]) -> None:
        self._app, self._allowed_hosts = app, allowed_hosts
        self._check_headers_cached = functools.lru_cache(64)(self._check_headers)

    def _check_headers(self, raw_headers: Sequence[tuple[bytes, bytes]]) -> None:
        limits.check_origin(Headers(raw=list(raw_headers)), self._allowed_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._check_headers_cached(
                    tuple(pair for pair in scope["headers"] if pair[0] in _ORIGIN_HEADERS)
                )
            except ApiError as api_error:
                app = build_error_response(api_error)
        await app(scope, receive, send)


class _RequestDispatcher:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._batcher = request_batcher.RequestBatcher(hub)
        self._hooks = hooks.load_hooks()
        self._request_limiter = limits.RateLimiter("rate_limited", hub.settings.hub_requests_per_second, 1)
        self._hello_limiter = limits.RateLimiter("hello_rate_limit", hub.settings.hub_hellos_per_hour, 3600)

    def create_context(self, request: Request, credentials: Credentials) -> RequestContext:
        """Build the context for `request`, and count it against the sender's rate limit."""
        address, _ = request.scope.get("client") or ("", 0)
        self._request_limiter.consume_token(hash(credentials.bearer) if credentials.bearer else address)
        base_url = f"{request.scope['scheme']}://{request.headers['host']}"
        return RequestContext(
            self._hub, ROUTES, self._hooks, self._hello_limiter, credentials, address, base_url, None
        )

    async def handle_request(self, route: Route, request: Request) -> Response:
        # The liveness check must not depend on the database.
        if route.handler is status.get_health:
            return build_json_response(status.HEALTHY_STATUS)
        headers = dict(reversed(request.headers.items()))
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else None
        context = self.create_context(request, Credentials(bearer))
        body = await limits.read_body(request, await self._get_body_limit(route, request, bearer))
        query = dict(request.query_params) if request.scope["query_string"] else {}
        if last_event_id := headers.get("last-event-id"):
            query["after"] = last_event_id.rpartition(".")[2]
        message = envelope.parse_request(body, query, route.envelope)
        idempotency_key = (
            envelope.validate_short_text("Idempotency-Key", headers.get("idempotency-key"))
            or message.message_id
        )
        context = replace(
            context, credentials=Credentials(bearer, message.sender), idempotency_key=idempotency_key
        )

        fields = message.fields | request.path_params
        if request_batcher.can_batch(route, fields, len(body)):
            return build_json_response(await self._batcher.submit_request(context, route, fields))

        def run_route(tx: Transaction) -> Any:
            reply = serve_request(tx, context, route, fields)
            return envelope.wrap_payload(tx, route.envelope, reply) if route.envelope else reply

        reply = await self._hub.run_transaction_async(run_route, write=route.writes)
        return (
            await reply.respond(context, request)
            if isinstance(reply, DeferredResponse)
            else build_json_response(reply)
        )

    async def _get_body_limit(self, route: Route, request: Request, bearer: str | None) -> int:
        """Return the body size limit in bytes. The large limit requires an authenticated caller."""
        if (
            not route.allows_large_body
            or int(request.headers.get("content-length", 2**40)) <= limits.MAX_BODY_BYTES
        ):
            return limits.MAX_BODY_BYTES
        await self._hub.run_transaction_async(
            lambda tx: authenticate_caller(tx, Credentials(bearer)), write=False
        )
        return limits.MAX_LARGE_BODY_BYTES


def _handle_unknown_route(request: Request, error: Exception) -> Response:
    error_message = f"There is no route {request.method} {request.scope['path'][:200]}."
    status_code = getattr(error, "status_code", 404)
    return build_error_response(
        ApiError(status_code, "route_not_found", error_message, "See /openapi.json for the routes.")
    )


def _handle_internal_error(request: Request, error: Exception) -> Response:
    hint = "Nothing was changed. The hub's log has the cause."
    return build_error_response(
        ApiError(500, "internal_error", "The hub encountered an internal error.", hint)
    )
