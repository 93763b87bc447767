"""What a handler can do: read its request, and act as the user's commands do."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import msgspec
from starlette.requests import Request

from covey.client.session import Session
from covey.concurrency.notifier import Notifier
from covey.daemon.context import ServiceContext
from covey.daemon.ui.merge_jobs import MergeJobs
from covey.daemon.ui.usage_index import UsageIndex
from covey.daemon.user_commands import run_user_command
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.operations.base import Operation
from covey.operations.results import Result
from covey.operations.table import USER_SEAT
from covey.protocol.canonical_json import parse_json_as
from covey.protocol.ops import Actor
from covey.tools.call_context import UNLIMITED_BYTES, Caller, Reply

if TYPE_CHECKING:
    from covey.tools.hub_runs import HubRuns

MAX_BODY_BYTES = 16 * 2**20


class SharedState:
    """What all requests share. Notify `changes` to re-render the open pages."""

    def __init__(self, service: ServiceContext, get_environment: Callable[[], Mapping[str, str]]) -> None:
        self.service, self.get_environment = service, get_environment
        self.changes, self.merge_jobs, self.usage_index = Notifier(), MergeJobs(), UsageIndex(service.node)
        service.node.store.after_commit.append(self.changes.notify_all)
        service.node.replication.peer_manager.on_change.append(self.changes.notify_all)
        service.operations.task_router.on_hub_change.append(self.changes.notify_all)


class PageContext:
    """One request. `params` has its query and path parameters."""

    def __init__(self, shared: SharedState, request: Request) -> None:
        self.node, self.state_directory = shared.service.node, shared.service.state_directory
        self.request = request
        self.params: dict[str, str] = {**request.query_params, **request.path_params}
        self.changes, self.merge_jobs, self.usage_index = (
            shared.changes,
            shared.merge_jobs,
            shared.usage_index,
        )
        self._operations, self._environment = shared.service.operations, shared.get_environment()

    @property
    def hub_runs(self) -> HubRuns | None:
        return self._operations.task_router.runs

    async def parse_body[Body](self, body_type: type[Body]) -> Body:
        """Return the request's JSON body as `body_type`."""
        body = bytearray()
        async for chunk in self.request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise CoveyError(f"The request exceeds {MAX_BODY_BYTES // 2**20} MiB.", code="limit_exceeded")
        try:
            return parse_json_as(bytes(body), body_type)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise CoveyError(f"The request is invalid: {error}.", code="invalid_argument") from None

    async def call[Outcome](self, operation: Operation[Outcome], directory: str = "") -> Outcome:
        """Run `operation` as a command that the user typed in `directory` would."""
        result = await self.call_by_name(operation.get_name(), msgspec.to_builtins(operation), directory)
        return cast(Outcome, result)

    async def call_by_name(self, name: str, arguments: Mapping[str, Any], directory: str = "") -> object:
        if self._operations.is_admin_operation(name):
            return await self._operations.call_admin_operation(name, arguments)
        return (await self._call_tool(name, arguments, directory)).result

    async def send_request[Outcome: Result](self, operation: Operation[Outcome]) -> Reply[Outcome]:
        """As `call`, but also return the text that a command would print."""
        reply = await self._call_tool(operation.get_name(), msgspec.to_builtins(operation), "")
        return cast(Reply[Outcome], reply)

    async def _call_tool(self, name: str, arguments: Mapping[str, Any], directory: str) -> Reply:
        caller = Caller(
            actor=Actor(self.node.id, USER_SEAT),
            working_directory=directory,
            checkout=find_checkout(directory) if directory else None,
            is_user=True,
            is_command=True,
            page_bytes=UNLIMITED_BYTES,
        )
        return await self._operations.call_tool(caller, name, arguments, is_program=True)

    async def run_with_session[Outcome](
        self, function: Callable[[Session], Outcome], directory: str = ""
    ) -> Outcome:
        """Run the blocking `function` on a thread, with the `Session` of a command in `directory`."""

        def run_function() -> Outcome:
            session = Session(
                self.state_directory, USER_SEAT, is_user=True, is_command=True, working_directory=directory
            )
            with contextlib.closing(session):
                return function(session)

        return await asyncio.to_thread(run_function)

    async def run_command(self, directory: str, *arguments: str) -> str:
        """Run `covey ARGUMENTS` in `directory`, with the environment of `covey ui`, and return its stdout.

        Raise CoveyError if the command reports an error.
        """
        return await run_user_command(self.state_directory, directory, self._environment, *arguments)
