"""Route declaration and invocation, shared by HTTP and the mailbox."""

import enum
import hashlib
import inspect
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from covey.hub import hooks
from covey.hub.api.limits import RateLimiter
from covey.hub.core.hub import Hub
from covey.hub.db.tables import IdempotencyRecord, idempotency_records
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, convert_schema_error
from covey.hub.identity import orgs
from covey.hub.identity.authentication import Caller, Credentials, authenticate_caller, prefetch_credentials
from covey.protocol.canonical_json import encode_canonical

_ROUTE_ATTRIBUTE = "route"


class Access(enum.Enum):
    """Who may call a route."""

    OPEN = "Anyone. The handler gets the RequestContext, and checks what it needs."
    PROFILE = "Any member or, under open registration, anyone. The handler gets the RequestContext."
    MEMBER = "A user or an adopted node."
    NODE = "An adopted node, or its user naming it."
    USER = "A user."


class RequestContext(msgspec.Struct, frozen=True):
    """The state of a request before authentication."""

    hub: Hub
    routes: Mapping[str, Route]
    hooks: Sequence[hooks.Hook]
    hello_limiter: RateLimiter
    credentials: Credentials
    client_address: str
    base_url: str
    idempotency_key: str | None


@dataclass(frozen=True)
class DeferredResponse:
    """Returned by a handler whose response waits for events, which must happen outside the transaction."""

    respond: Callable[[RequestContext, Request], Awaitable[Response]]
    partial_result: object = None
    """The result passed to hooks and returned to an idempotent retry."""


@dataclass(frozen=True)
class BatchCall:
    """Returned by a handler to invoke `route` once for each of `requests`."""

    route: Route
    requests: Sequence[msgspec.Struct]
    build_reply: Callable[[Sequence[Any]], object]
    """Receives the result or ApiError of each request."""


PrefetchRequests = Sequence[tuple[Caller, dict[str, Any]]]
Prefetcher = Callable[[Transaction, PrefetchRequests], None]
"""Prefetches rows for one or more requests to a route. Their fields are not validated yet."""


@dataclass(frozen=True, eq=False)
class Route:
    """One API operation: its paths, access rule, handler and schemas."""

    name: str
    """The OpenAPI `operationId`, and the tool name for hooks and `blockedTools` policies."""
    method: str
    paths: list[str]
    access: Access
    handler: Callable[[Transaction, Any, Any], Any]
    request_type: Any
    response_type: Any
    envelope: str | None
    writes: bool
    allows_large_body: bool
    idempotency_field: str | None
    prefetch: Prefetcher | None
    items_field: str | None
    returns_secret: bool


def get_route(handler: Callable[..., Any]) -> Route:
    """Return the route that the `route` decorator attached to `handler`."""
    attached: Route = getattr(handler, _ROUTE_ATTRIBUTE)
    return attached


def collect_routes(*modules: ModuleType) -> dict[str, Route]:
    """Return the routes that `modules` define, by operation id. Raise ValueError if an id is repeated."""
    routes: dict[str, Route] = {}
    for module in modules:
        for handler in filter(inspect.isfunction, vars(module).values()):
            attached = getattr(handler, _ROUTE_ATTRIBUTE, None)
            if attached and routes.setdefault(attached.name, attached) is not attached:
                raise ValueError(f"Duplicate operation_id: {attached.name}")
    return routes


def route[Handler: Callable[..., Any]](
    method_and_path: str,
    access: Access,
    *,
    operation_id: str,
    aliases: Sequence[str] = (),
    envelope: str | None = None,
    writes: bool | None = None,
    allows_large_body: bool = False,
    idempotency_field: str | None = None,
    response_type: Any = None,
    prefetch: Prefetcher | None = None,
    items_field: str | None = None,
    returns_secret: bool = False,
) -> Callable[[Handler], Handler]:
    """Declare `handler(tx, caller, request) -> response` a route. Its annotations are the route's schema.

    Path and query parameters are fields of the request. `operation_id` is the route's stable public name,
    used by OpenAPI, hooks and stored blockedTools policies. `allows_large_body` raises the body limit to fit
    a result. With `idempotency_field`, the route is treated as idempotent, and no response is stored, unless
    the request has that field. With `prefetch`, concurrent requests share a transaction. `items_field` names
    a field that lists requests to another route. With `returns_secret`, the response is never stored.
    """

    def attach_route(handler: Handler) -> Handler:
        method, path = method_and_path.split()
        paths = [path, *aliases]
        paths += [path.removeprefix("/a2a") for path in paths if path.startswith("/a2a/task/")]
        _, _, request_type, return_type = typing.get_type_hints(handler).values()
        vars(handler)[_ROUTE_ATTRIBUTE] = Route(
            operation_id,
            method,
            paths,
            access,
            handler,
            request_type,
            response_type or return_type,
            envelope,
            method != "GET" if writes is None else writes,
            allows_large_body,
            idempotency_field,
            prefetch,
            items_field,
            returns_secret,
        )
        return handler

    return attach_route


def serve_request(tx: Transaction, context: RequestContext, route: Route, fields: dict[str, Any]) -> Any:
    """Authenticate as `route` requires, then run its handler on `fields`."""
    if route.access is Access.PROFILE and not tx.settings.open_registration:
        authenticate_caller(tx, context.credentials)
    if route.access in (Access.OPEN, Access.PROFILE):
        return route.handler(tx, context, _parse_fields(route, fields))
    caller = authenticate_caller(tx, context.credentials)
    if route.prefetch and tx.driver.has_round_trips:
        route.prefetch(tx, [(caller, fields)])
    return invoke_route(tx, context, caller, route, fields, context.idempotency_key)


def serve_batch(
    tx: Transaction, route: Route, requests: Sequence[tuple[RequestContext, dict[str, Any]]]
) -> list[Any]:
    """Serve `requests` in one transaction. Return the result or ApiError of each."""
    prefetch_credentials(tx, [context.credentials for context, _ in requests])
    outcomes: list[Any] = [
        _capture_api_error(authenticate_caller, tx, context.credentials) for context, _ in requests
    ]
    authenticated_indexes = [index for index, caller in enumerate(outcomes) if isinstance(caller, Caller)]
    calls = [(requests[index][0], outcomes[index], requests[index][1]) for index in authenticated_indexes]
    for index, outcome in zip(authenticated_indexes, _invoke_each(tx, route, calls), strict=True):
        outcomes[index] = outcome
    return outcomes


def _invoke_each(
    tx: Transaction, route: Route, calls: Sequence[tuple[RequestContext, Caller, dict[str, Any]]]
) -> list[Any]:
    def invoke_in_savepoint(context: RequestContext, caller: Caller, fields: dict[str, Any]) -> Any:
        with tx.begin_savepoint():
            return invoke_route(tx, context, caller, route, fields, context.idempotency_key)

    if route.prefetch:
        route.prefetch(tx, [(caller, fields) for _, caller, fields in calls])
    return [_capture_api_error(invoke_in_savepoint, *arguments) for arguments in calls]


def _capture_api_error(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except ApiError as api_error:
        return api_error


def invoke_route(
    tx: Transaction,
    context: RequestContext,
    caller: Caller,
    route: Route,
    fields: dict[str, Any],
    idempotency_key: str | None,
) -> Any:
    """Run `route` for an authenticated `caller`. A write that repeats `idempotency_key` returns its first
    result.
    """
    if route.access is Access.USER and not caller.is_user:
        hint = "Use a user's token, from `covey hub token`."
        raise ApiError(
            403, "user_token_required", "This route requires a user token, not a node secret.", hint
        )
    node = caller.node if route.access is Access.NODE else caller.acting_node

    deferred: list[DeferredResponse] = []

    def run_handler(arguments: dict[str, Any]) -> Any:
        reply = route.handler(tx, caller, _parse_fields(route, arguments))
        if isinstance(reply, BatchCall):
            item_context = msgspec.structs.replace(context, idempotency_key=None)
            calls = [(item_context, caller, msgspec.to_builtins(request)) for request in reply.requests]
            with hooks.aggregate_audit_records():
                return reply.build_reply(_invoke_each(tx, reply.route, calls))
        if route.writes and isinstance(reply, DeferredResponse):
            deferred.append(reply)
            return reply.partial_result
        return reply

    def run_with_hooks() -> Any:
        if node is None:
            return run_handler(fields)
        # Deep copy, because hooks mutate the input and the transaction may be retried.
        arguments = msgspec.to_builtins(fields)
        tool_call = hooks.ToolCall(
            route.name, node.id, caller.user.id, orgs.get_effective_policy(tx, caller), arguments
        )
        return hooks.run_with_hooks(context.hooks, tool_call, run_handler)

    if not route.writes:
        return run_handler(fields)
    is_idempotent = route.idempotency_field and not fields.get(route.idempotency_field)
    if idempotency_key is None or is_idempotent or route.returns_secret:
        reply = run_with_hooks()
        return deferred[0] if deferred else reply
    fingerprint = hashlib.sha256(encode_canonical([route.name, fields])).hexdigest()
    record = IdempotencyRecord(caller.node_id or caller.user.id, idempotency_key, fingerprint, tx.now)
    if idempotency_records.insert_if_absent(tx, record):
        idempotency_records.update_row(tx, record, body=run_with_hooks())
        return deferred[0] if deferred else record.body
    record = idempotency_records.require_row(tx, record.caller, idempotency_key)
    if record.fingerprint != fingerprint:
        error_message = "That message id or Idempotency-Key was used for a different request."
        raise ApiError(409, "idempotency_key_reused", error_message, "Use a new one for each request.")
    return record.body


def _parse_fields(route: Route, fields: dict[str, Any]) -> Any:
    if typing.get_origin(route.request_type) is dict:
        return dict(fields)
    present = _drop_nulls(fields)
    if route.items_field and isinstance(items := present.get(route.items_field), list):
        present[route.items_field] = [_drop_nulls(item) if isinstance(item, dict) else item for item in items]
    try:
        return msgspec.convert(present, route.request_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise convert_schema_error(error) from None


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
