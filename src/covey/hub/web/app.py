"""Serves the pages, their event streams and static files, and handles browser sign-in and sign-out."""

import contextlib
import functools
from collections.abc import Callable
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from covey.hub.api import envelope, limits
from covey.hub.api.errors import report_storage_error, with_error_handling
from covey.hub.api.metrics import Metrics
from covey.hub.api.responses import (
    build_error_response,
    build_json_response,
    build_sse_response,
)
from covey.hub.api.routing import DeferredResponse, RequestContext
from covey.hub.conversions import DAY
from covey.hub.core.hub import Hub
from covey.hub.db.blob_store import BlobNotFoundError
from covey.hub.db.errors import StoreUnavailableError
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import users
from covey.hub.identity.authentication import BROWSER_KEY_PREFIX, Credentials, authenticate_caller
from covey.hub.web import auth, sse
from covey.hub.web.pages import PAGES, sidebar
from covey.hub.web.routing import (
    DownloadResult,
    PageContext,
    PageHandler,
    RedirectResult,
    TemplateResult,
    use_template,
)
from covey.hub.web.templating import templates
from covey.web.security import PAGE_HEADERS
from covey.web.static_files import StaticFiles
from covey.web.templating import get_theme

RenderResult = sse.RenderedPage | DownloadResult | RedirectResult | DeferredResponse


class WebApp:
    """The web UI's Starlette routes and their handlers."""

    def __init__(
        self, hub: Hub, create_context: Callable[[Request, Credentials], RequestContext], metrics: Metrics
    ) -> None:
        self._hub, self._create_context, self._metrics = hub, create_context, metrics
        self._static_files = StaticFiles("covey.hub.web")

    def build_routes(self) -> list[Route]:
        actions = {
            "/sign-in": self._handle_sign_in,
            "/web/sign-out": self._handle_sign_out,
            "/web/invite": self._handle_invite,
            "/web/link": self._handle_link,
        }
        pages = {
            path: functools.partial(self._serve_page, PAGES[path])
            for path in sorted(PAGES, key=lambda p: "{" in p)
        }
        return [
            *(
                Route(path, self._metrics.instrument_endpoint(path, with_error_handling(page)))
                for path, page in pages.items()
            ),
            *(Route(path, with_error_handling(action), methods=["POST"]) for path, action in actions.items()),
            *self._static_files.build_routes(),
        ]

    async def serve_not_found(self, request: Request) -> Response:
        def raise_not_found(page_context: PageContext) -> TemplateResult:
            raise ApiError(404, "page_not_found", "There is no such page.", "Check the URL.")

        return await self._serve_page(raise_not_found, request)

    async def _serve_page(self, handler: PageHandler, request: Request) -> Response:
        try:
            request_context = self._create_context(request, Credentials(_get_session_key(request)))
        except ApiError as api_error:
            return build_error_response(api_error)

        async def render_page() -> RenderResult:
            try:
                return await self._hub.run_transaction_async(
                    lambda tx: self._run_page_handler(tx, request_context, handler, request), write=False
                )
            except (StoreUnavailableError, BlobNotFoundError) as error:
                api_error = report_storage_error(error)
                return sse.RenderedPage(
                    self._render_template(request, _build_error_page(api_error)), api_error.status, {""}
                )

        async def render_update() -> sse.RenderedPage | None:
            return (
                result
                if isinstance(result := await render_page(), sse.RenderedPage) and result.status != 401
                else None
            )

        if request.headers.get("accept") == "text/event-stream":
            return build_sse_response(
                request, sse.stream_page_updates(self._hub.notifier, render_update), PAGE_HEADERS
            )
        match await render_page():
            case RedirectResult(path):
                return RedirectResponse(path, 303, PAGE_HEADERS)
            case DownloadResult(filename, content):
                attachment_headers = {
                    "content-disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}"
                }
                return Response(content, 200, PAGE_HEADERS | attachment_headers, "application/octet-stream")
            case DeferredResponse(respond):
                return await respond(request_context, request)
            case sse.RenderedPage(html, status):
                # Serve the sign-in form with 200, because browsers log a 401 as an error.
                return Response(html, 200 if status == 401 else status, PAGE_HEADERS, "text/html")

    def _run_page_handler(
        self, tx: Transaction, request_context: RequestContext, handler: PageHandler, request: Request
    ) -> RenderResult:
        page_context, status = (
            PageContext(tx, request_context, None, {**request.query_params, **request.path_params}),
            200,
        )
        with contextlib.suppress(ApiError):
            page_context.optional_caller = authenticate_caller(tx, request_context.credentials)
        try:
            result = handler(page_context)
        except ApiError as api_error:
            status = api_error.status
            result = use_template("sign_in") if status == 401 else _build_error_page(api_error)
        if not isinstance(result, TemplateResult):
            return result
        page_context.watched_streams.add(
            page_context.optional_caller.user.id if page_context.optional_caller else ""
        )
        html = self._render_template(
            request,
            result,
            page_context=page_context,
            sidebar=page_context.optional_caller and sidebar.load_sidebar(page_context),
        )
        return sse.RenderedPage(html, status, page_context.watched_streams)

    def _render_template(self, request: Request, result: TemplateResult, **common_values: object) -> str:
        html = templates.get_template(result.template).render(
            {"sidebar": None, **common_values, **result.values},
            path=request.scope["path"],
            static=self._static_files.prefix,
            theme=get_theme(request.cookies),
        )
        # A result can contain a lone surrogate.
        return html.encode(errors="replace").decode()

    async def _handle_sign_in(self, request: Request) -> Response:
        self._create_context(request, Credentials(None))
        fields = envelope.parse_request(
            await limits.read_body(request, limits.MAX_BODY_BYTES), {}, None
        ).fields
        key = await self._hub.run_transaction_async(
            lambda tx: auth.create_session(
                tx, str(fields.get("secret", "")), request.headers.get("origin", "")
            )
        )
        return build_json_response({"key": key})

    async def _handle_sign_out(self, request: Request) -> Response:
        session_key = _get_session_key(request)
        self._create_context(request, Credentials(session_key))
        await self._hub.run_transaction_async(lambda tx: auth.delete_session(tx, session_key or ""))
        return build_json_response({})

    async def _handle_link(self, request: Request) -> Response:
        """Exchange a user's token for a one-time link, so that a node can sign its user's browser in."""
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        self._create_context(request, Credentials(token))

        def create_link(tx: Transaction) -> str:
            if (user := users.find_user_by_token(tx, token)) is None:
                raise ApiError(
                    403, "user_token_required", "A link needs a user's token.", "Run `covey hub link`."
                )
            return auth.create_sign_in_link(tx, user.name)

        link = await self._hub.run_transaction_async(create_link)
        return build_json_response({"secret": link.rpartition("#")[2]})

    async def _handle_invite(self, request: Request) -> Response:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        request_context = self._create_context(request, Credentials(bearer))

        def issue_join_token(tx: Transaction) -> str:
            caller = authenticate_caller(tx, request_context.credentials)
            if not caller.is_user:
                raise ApiError(403, "user_token_required", "A node cannot invite another.", "Ask its owner.")
            return users.issue_token(tx, caller.user, "join", tx.now + 7 * DAY)

        return build_json_response({"token": await self._hub.run_transaction_async(issue_join_token)})


def _build_error_page(api_error: ApiError) -> TemplateResult:
    return use_template("error", error=api_error)


def _get_session_key(request: Request) -> str | None:
    """Return the session key in the Authorization header, which `static/page.js` sends.

    No cookie is a credential, because a browser sends its cookies to every port of a host.
    """
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    return bearer if bearer.startswith(BROWSER_KEY_PREFIX) else None
