"""Polls the linked Google Doc, and handles `covey doc` and `covey steer`."""

import asyncio
import contextlib
import functools
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from covey.config.config_file import edit_config
from covey.config.extras import make_missing_extra_error
from covey.config.node_settings import NodeSettings
from covey.config.settings import load_settings, save_setting
from covey.daemon.context import ServiceContext
from covey.daemon.rpc.connection import current_connection
from covey.errors import CoveyError
from covey.gdocs.link import build_document_url, parse_document_id, read_link, save_link
from covey.gdocs.steering import SteeringNotifier, get_steering, set_steering
from covey.operations import gdocs
from covey.operations.arrivals import format_arrivals
from covey.operations.gdocs import DocReport, SteeringReport
from covey.tools.gdocs import DocTools, build_doc_report
from covey.tools.instruction_timing import predict_arrivals
from covey.tools.user_check import require_user_process

if TYPE_CHECKING:
    from covey.gdocs.client import GoogleClient
    from covey.gdocs.sync import DocumentSync

_NOT_LINKED = "No Google Doc is linked. The user can link one with `covey doc link`."


def start_gdocs_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return GoogleDocsService(context).run()


class GoogleDocsService:
    """Owns the link to a Google Doc. The Google client is imported only when a document is used."""

    def __init__(self, context: ServiceContext) -> None:
        self._node, self._state_directory = context.node, context.state_directory
        self._operations = context.operations
        self._document_id: str | None = None
        self._sync: DocumentSync | None = None
        self._polling_task: asyncio.Task[None] | None = None
        self._startup_error = ""
        self._steering_notifier = SteeringNotifier(self._node)
        self._link_lock = asyncio.Lock()
        context.operations.register_handler(gdocs.SetSteering, self._handle_steer)
        context.operations.register_handler(gdocs.CreateDoc, self._create_document)
        context.operations.register_handler(gdocs.LinkDoc, self._link_document)
        context.operations.register_handler(gdocs.UnlinkDoc, self._unlink_document)
        context.operations.register_handler(gdocs.ShowDoc, self._show_document)
        context.admin.problem_sources.append(self._get_problems)
        self._operations.unregister_tools(gdocs.TOOLS, _NOT_LINKED)
        try:
            self._document_id = read_link(self._state_directory)
            if self._document_id:
                self._start_sync(self._create_client(), self._document_id)
        except CoveyError as error:
            self._startup_error = str(error)
            self._operations.unregister_tools(gdocs.TOOLS, f"The Google Doc is not in use. {error}")

    async def run(self) -> None:
        try:
            await self._steering_notifier.run()
        finally:
            await self._stop_sync()

    async def _handle_steer(self, call: gdocs.SetSteering) -> SteeringReport:
        if call.text is not None:
            require_user_process(self._node, current_connection.get().pid, "steer the team")
            set_steering(self._node, call.text, "command")
        current = get_steering(self._node)
        if current is None:
            return SteeringReport()
        report = SteeringReport(text=current.text, author=current.author, value=current.value)
        if call.text is not None:
            report.arrivals = predict_arrivals(self._node, self._node.agents.registry.list_agents())
            report.note = format_arrivals(report.arrivals).strip()
        return report

    async def _create_document(self, call: gdocs.CreateDoc) -> DocReport:
        async with self._link_lock, contextlib.AsyncExitStack() as on_failure:
            client = self._create_client(call.key_path)
            on_failure.push_async_callback(client.close)
            from covey.gdocs.client import GoogleApiError, retry_with_backoff

            try:
                document_id = await retry_with_backoff(lambda: client.create_document(call.title))
            except GoogleApiError as api_error:
                raise CoveyError(
                    f"{api_error} Google lets many service accounts edit documents but own none. Make a "
                    f"blank one yourself, share it with {client.account.email} as an editor, "
                    "and run `covey doc link`."
                ) from None
            for email in [*call.share, *([None] if call.with_anyone else [])]:
                try:
                    await retry_with_backoff(functools.partial(client.share_document, document_id, email))
                except CoveyError as error:
                    raise CoveyError(
                        f"{build_document_url(document_id)} was made, but not shared with "
                        f"{email or 'anyone'} or linked. {error}"
                    ) from None
            report = await self._switch_document(client, document_id)
            on_failure.pop_all()
            return report

    async def _link_document(self, call: gdocs.LinkDoc) -> DocReport:
        document_id = parse_document_id(call.document)
        async with self._link_lock, contextlib.AsyncExitStack() as on_failure:
            client = self._create_client(call.key_path)
            on_failure.push_async_callback(client.close)
            report = await self._switch_document(client, document_id)
            on_failure.pop_all()
            return report

    async def _unlink_document(self, call: gdocs.UnlinkDoc) -> DocReport:
        """Remove the link and return the report of the document that was linked."""
        async with self._link_lock:
            final_report = self._build_report()
            save_link(self._state_directory, None)
            self._operations.unregister_tools(gdocs.TOOLS, _NOT_LINKED)
            await self._stop_sync()
            return final_report

    async def _show_document(self, call: gdocs.ShowDoc) -> DocReport:
        if self._sync and self._sync.last_poll_at is None:
            await self._sync.poll_once()
        return self._build_report()

    def _build_report(self) -> DocReport:
        if self._sync:
            return build_doc_report(self._sync)
        document_id = self._document_id
        url, error = document_id and build_document_url(document_id), self._startup_error or None
        return DocReport(
            linked=bool(document_id), document_id=document_id, url=url, polling=False, last_poll_error=error
        )

    def _get_problems(self) -> list[str]:
        poll_error = self._build_report().last_poll_error
        return [f"The Google Doc is not being read. {poll_error}"] if poll_error else []

    def _create_client(self, key_path: str = "") -> GoogleClient:
        try:
            from covey.gdocs.client import GoogleClient, ServiceAccount
        except ImportError:
            raise make_missing_extra_error("The living document", "gdoc") from None
        settings = load_settings(self._state_directory, NodeSettings)
        return GoogleClient(ServiceAccount(key_path or settings.google_sa_json), settings.google_api_url)

    async def _switch_document(self, client: GoogleClient, document_id: str) -> DocReport:
        from covey.gdocs.editor import DocumentEditor

        await DocumentEditor(client, document_id).ensure_layout()
        await self._stop_sync()
        with edit_config(self._state_directory) as config:
            save_setting(config, "google_sa_json", client.account.path)
        save_link(self._state_directory, document_id)
        return build_doc_report(self._start_sync(client, document_id))

    def _start_sync(self, client: GoogleClient, document_id: str) -> DocumentSync:
        from covey.gdocs.editor import DocumentEditor
        from covey.gdocs.sync import DocumentSync

        self._document_id = document_id
        self._sync = sync = DocumentSync(self._node, DocumentEditor(client, document_id))
        self._polling_task = asyncio.create_task(sync.run_poll_loop())
        self._operations.register_tools(DocTools(sync).handlers)
        return sync

    async def _stop_sync(self) -> None:
        sync, polling_task = self._sync, self._polling_task
        self._sync, self._polling_task, self._document_id, self._startup_error = None, None, None, ""
        if sync and polling_task:
            polling_task.cancel()
            await asyncio.wait([polling_task])
            await sync.editor.client.close()
