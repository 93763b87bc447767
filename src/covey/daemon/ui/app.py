"""The ASGI application: checks each request's origin and session, and runs its handler."""

import asyncio
import functools
import hashlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covey.concurrency.notifier import compute_deadline
from covey.daemon.ui import pages
from covey.daemon.ui.page_context import PageContext, SharedState
from covey.daemon.ui.routing import (
    ACTIONS,
    PAGES,
    RESOURCES,
    ActionHandler,
    Page,
    PageHandler,
    ResourceHandler,
    use_template,
)
from covey.daemon.ui.sessions import SessionStore
from covey.daemon.ui.templating import templates
from covey.errors import CoveyError
from covey.protocol.canonical_json import encode_compact
from covey.protocol.identity import Identity
from covey.system.browser import is_other_users_connection
from covey.web import security, sse
from covey.web.security import PAGE_HEADERS
from covey.web.static_files import StaticFiles
from covey.web.templating import get_theme

POLL_INTERVAL_SECONDS = 2
"""Detects changes that commit nothing, such as an agent going offline."""
_MIN_RENDER_INTERVAL_SECONDS = 0.03
_LOOPBACK_HOST = re.compile(r"(?P<name>([\w-]+\.)?localhost|127\.0\.0\.1|\[::1\])(?P<port>:\d+)?", re.ASCII)
_STATUS_BY_CODE = {"signed_out": 401, "origin_not_allowed": 403, "sign_in_invalid": 403, "not_found": 404}


class _SignInForm(msgspec.Struct):
    secret: str


class UiApp:
    def __init__(self, shared: SharedState, sessions: SessionStore) -> None:
        self._shared, self._sessions = shared, sessions
        self._static_files = StaticFiles("covey.daemon.ui")
        self._identity = Identity(hashlib.sha256(b"covey-ui-v1" + shared.service.node.identity.seed).digest())
        self._router = Router(self._build_routes(), redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sign the request's nonce, so that a page ignores another program that has taken the port."""
        request, hostname = Request(scope), self._sessions.hostname
        extra_headers = {}
        if nonce := request.headers.get("covey-nonce"):
            signature = self._identity.sign_message(f"{nonce} {hostname}".encode())
            extra_headers = {"covey-hostname": hostname, "covey-signature": signature}
            if session_id := self._find_session(request):
                extra_headers["covey-secret"] = self._sessions.derive_secret(session_id)

        async def send_signed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(extra_headers)
            await send(message)

        await self._choose_application(request)(scope, receive, send_signed)

    def _choose_application(self, request: Request) -> ASGIApp:
        headers = request.headers
        host = _LOOPBACK_HOST.fullmatch(headers.get("host", "").lower())
        if not host or security.is_cross_origin(headers) or security.is_cross_site_embedding(headers):
            return _build_error_response(
                CoveyError("Another site may not make requests.", code="origin_not_allowed")
            )
        if host["name"] == self._sessions.hostname:
            return self._router
        if "covey-nonce" in headers:
            # The page was opened before a restart. `restart.js` moves it to the signed host name.
            return Response(None, 204, PAGE_HEADERS)
        target = request.scope["raw_path"].decode("latin-1")
        query = request.scope["query_string"].decode("latin-1")
        origin = f"http://{self._sessions.hostname}{host['port'] or ''}"
        return RedirectResponse(
            f"{origin}/{target.removeprefix('/')}{'?' * bool(query)}{query}", 307, PAGE_HEADERS
        )

    def _find_session(self, request: Request) -> str | None:
        """No cookie is a credential, because a browser sends its cookies to every port of a host."""
        return self._sessions.find_session(request.headers.get("authorization", "").removeprefix("Bearer "))

    def _build_routes(self) -> list[Route]:
        def create_route(
            path: str, method: str, serve: Callable[..., Awaitable[Response]], *arguments: object
        ) -> Route:
            return Route(path, functools.partial(serve, *arguments), methods=[method], name=path)

        actions = ACTIONS | {"/web/sign-out": self._sign_out}
        return [
            *self._static_files.build_routes(),
            create_route("/sign-in", "POST", self._sign_in),
            create_route("/sign-in", "GET", self._serve_sign_in_page),
            *(create_route(path, "POST", self._serve_action, each) for path, each in actions.items()),
            *(create_route(path, "GET", self._serve_resource, each) for path, each in RESOURCES.items()),
            *(create_route(path, "GET", self._serve_page, each) for path, each in PAGES.items()),
            create_route("/{unknown_path:path}", "GET", self._serve_page, _raise_not_found),
        ]

    async def _serve_sign_in_page(self, request: Request) -> Response:
        # The status is 200, because browsers log a 401 as an error.
        return Response(
            self._render_template(request, use_template("sign_in")), 200, PAGE_HEADERS, "text/html"
        )

    async def _serve_page(self, handler: PageHandler, request: Request) -> Response:
        if request.method == "GET" and request.headers.get("accept") == "text/event-stream":
            events = self._stream_page(handler, request)
            return StreamingResponse(events, 200, PAGE_HEADERS, "text/event-stream")
        if not self._find_session(request):
            return await self._serve_sign_in_page(request)
        return Response(*await self._render_page(handler, request), PAGE_HEADERS, "text/html")

    async def _stream_page(self, handler: PageHandler, request: Request) -> AsyncIterator[bytes]:
        previous_html = ""
        while self._find_session(request):
            # Wait from before the render, so that a change during it is not missed.
            change = asyncio.Task(
                self._shared.changes.wait(compute_deadline(POLL_INTERVAL_SECONDS)),
                loop=asyncio.get_running_loop(),
                eager_start=True,
            )
            try:
                started_at = time.thread_time()
                html, _ = await self._render_page(handler, request)
                render_seconds = time.thread_time() - started_at
                yield sse.encode_page_event(html, previous_html)
                previous_html = html
                # Throttle, so that a page takes at most a quarter of a busy node's time.
                await asyncio.sleep(max(_MIN_RENDER_INTERVAL_SECONDS, 3 * render_seconds))
                await change
            finally:
                change.cancel()
        yield sse.MOVED_EVENT

    async def _render_page(self, handler: PageHandler, request: Request) -> tuple[str, int]:
        context, status = PageContext(self._shared, request), 200
        try:
            page = await handler(context)
        except CoveyError as error:
            page, status = use_template("error", error=error), _get_status(error)
        page.values["sidebar"] = await pages.sidebar.load_sidebar(context)
        return self._render_template(request, page), status

    def _render_template(self, request: Request, page: Page) -> str:
        html = templates.get_template(f"{page.template}.html").render(
            page.values,
            path=request.scope["path"],
            static=self._static_files.prefix,
            theme=get_theme(request.cookies),
            server_key=self._identity.public_key,
        )
        # An agent's text can contain a lone surrogate.
        return html.encode(errors="replace").decode()

    async def _serve_resource(self, handler: ResourceHandler, request: Request) -> Response:
        try:
            if not self._find_session(request):
                raise CoveyError("This browser is not signed in.", code="signed_out", hint="Run `covey ui`.")
            response = await handler(PageContext(self._shared, request))
        except CoveyError as error:
            return _build_error_response(error)
        response.headers.update(PAGE_HEADERS)
        return response

    async def _serve_action(self, handler: ActionHandler, request: Request) -> Response:
        async def run_action(context: PageContext) -> Response:
            result = await handler(context)
            return _build_json_response({} if result is None else result)

        return await self._serve_resource(run_action, request)

    async def _sign_in(self, request: Request) -> Response:
        try:
            form = await PageContext(self._shared, request).parse_body(_SignInForm)
            if request.client and is_other_users_connection(request.client.port, self._sessions.port):
                raise CoveyError("The browser runs as another user than the node.", code="sign_in_invalid")
            return _build_json_response({"key": self._sessions.create_session(form.secret)})
        except CoveyError as error:
            return _build_error_response(error)

    async def _sign_out(self, context: PageContext) -> None:
        self._sessions.delete_session(self._find_session(context.request) or "")


async def _raise_not_found(_: PageContext) -> Page:
    raise CoveyError("There is no such page.", code="not_found", hint="Check the URL.")


def _get_status(error: CoveyError) -> int:
    return _STATUS_BY_CODE.get(error.code, 404 if error.code.endswith("not_found") else 400)


def _build_json_response(value: object, status: int = 200) -> Response:
    return Response(encode_compact(value), status, PAGE_HEADERS, "application/json")


def _build_error_response(error: CoveyError) -> Response:
    """The body has the shape of the hub's errors, which the shared scripts read."""
    body = {"error": error.code, "correction": {"problem": error.message, "fix": error.hint}}
    return _build_json_response(body, _get_status(error))
