"""A seat's connection to the node, which reconnects when the node restarts."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping

from covey.client.connection import CALL_TIMEOUT_SECONDS, make_timeout_error
from covey.client.pagination import LIST_PAGE_BYTES, is_paginated, iter_pages, merge_pages
from covey.client.rpc import ForwardedProcess, NodeGone, RpcClient, RpcReply
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations import table
from covey.operations.admin import GetStatus
from covey.operations.base import Operation
from covey.operations.results import NextWork, TaskChanged, TaskView
from covey.protocol.canonical_json import count_utf16_units, truncate_utf16

_MAX_RETRIES = 5
_IDEMPOTENT_OPERATIONS = (
    table.PushContext,
    table.SetAdd,
    table.OverrideContext,
    table.UpdateTask,
    table.CompleteTask,
    table.ClaimTask,
    table.ReserveFiles,
)


def is_under_worker(environment: Mapping[str, str] = os.environ) -> bool:
    """Return whether the process with `environment` belongs to a command that `covey work` is running."""
    return environment.get("COVEY_WORKER") == "1"


def generate_task_id(title: str, nonce: str = "") -> str:
    # Imported lazily: it loads libsodium, which most commands never need.
    from covey.protocol.crdt.task import make_task_id

    return make_task_id(title, nonce or os.urandom(4).hex())


def truncate_start(text: str, max_length: int) -> str:
    """Return the end of `text`, in at most `max_length` UTF-16 code units."""
    return (
        text
        if count_utf16_units(text) <= max_length
        else "…" + truncate_utf16(text[::-1], max_length - 1)[::-1]
    )


class Session:
    """Calls operations as one seat, and retries across node restarts. Connects lazily. Not thread-safe."""

    def __init__(
        self,
        state_directory: StateDirectory,
        seat: str,
        *,
        attach: bool = False,
        is_user: bool = False,
        is_worker: bool = False,
        is_command: bool = False,
        working_directory: str | None = None,
        forwarded_process: ForwardedProcess | None = None,
        is_repeat: bool = False,
    ) -> None:
        """`is_repeat` says that the node stopped while it was making the same calls for this process."""
        self.state_directory = state_directory
        self.seat = seat
        self.connection_count = 0
        """The number of connections opened. Each one redelivers the unacknowledged mail."""
        self.restarts_stopped_node = True
        """If False, a call that finds the node stopped on request raises NodeGone."""
        self._attach = attach
        self._is_user = is_user
        self._is_worker = is_worker
        self._is_command = is_command
        self._working_directory = working_directory or os.getcwd()
        self._forwarded_process = forwarded_process
        self._is_repeat = is_repeat
        self._client: RpcClient | None = None

    def connect(self, *, start_node: bool = True) -> RpcClient:
        if self._client is None:
            self._client = RpcClient(
                self.state_directory,
                self.seat,
                attach=self._attach,
                is_user=self._is_user,
                is_worker=self._is_worker,
                is_command=self._is_command,
                working_directory=self._working_directory,
                forwarded_process=self._forwarded_process,
                start_node=start_node,
            )
            self.connection_count += 1
        return self._client

    def call[Outcome](self, operation: Operation[Outcome]) -> Outcome:
        """Run `operation`, mark the messages that it delivers as read, and return its whole result."""
        if is_paginated(operation):
            return merge_pages(self.iter_pages(operation))
        reply = self.send_request(operation)
        self.mark_read(reply.message_seqs)
        return reply.result

    def iter_pages[Outcome](self, operation: Operation[Outcome]) -> Iterator[RpcReply[Outcome]]:
        """Yield the listing `operation` in pages of about `LIST_PAGE_BYTES`, fetched on demand."""
        return iter_pages(
            lambda page_operation: self.send_request(page_operation, LIST_PAGE_BYTES), operation
        )

    def send_request[Outcome](
        self, operation: Operation[Outcome], max_list_bytes: int | None = None
    ) -> RpcReply[Outcome]:
        """Run `operation`, and retry if the node restarts. Messages in the reply stay unread.

        Raise NodeGone only if the call may have taken effect and is not idempotent.
        """
        is_idempotent = operation.repeatable or isinstance(operation, _IDEMPOTENT_OPERATIONS)
        if self._is_repeat and not is_idempotent:
            self._is_repeat = False
            raise NodeGone
        for _ in range(_MAX_RETRIES):
            try:
                return self.send_request_once(operation, max_list_bytes)
            except NodeGone as error:
                if error.call_was_sent and not is_idempotent:
                    raise
                if error.was_stopped and not self.restarts_stopped_node:
                    raise
        return self.send_request_once(operation, max_list_bytes)

    def send_request_once[Outcome](
        self, operation: Operation[Outcome], max_list_bytes: int | None = None
    ) -> RpcReply[Outcome]:
        # A node that is stopping must not start its successor.
        client = self.connect(start_node=self._forwarded_process is None)
        try:
            return client.send_request(operation, CALL_TIMEOUT_SECONDS, max_list_bytes)
        except BaseException as error:
            # Unless the node rejected the call, its response may still arrive, so the connection cannot be
            # reused.
            if isinstance(error, NodeGone) or not isinstance(error, CoveyError):
                self.close()
            if isinstance(error, TimeoutError):
                raise make_timeout_error() from None
            raise
        finally:
            self.seat = client.seat

    def mark_read(self, message_seqs: list[int]) -> None:
        if self._client is not None:
            self._client.mark_read(message_seqs)

    def get_task(self, task_id: str) -> TaskView:
        if not task_id:
            raise CoveyError("A task id cannot be empty.", code="invalid_argument")
        return self.call(table.ListTasks(task_id=task_id)).tasks[0]

    def create_task(self, operation: table.CreateTask, nonce: str = "") -> RpcReply[TaskChanged]:
        """Create a task exactly once. Its id is generated here, so it can be looked up after a restart."""
        operation.task_id = operation.task_id or generate_task_id(operation.title, nonce)
        try:
            return self.send_request(operation)
        except NodeGone:
            with contextlib.suppress(CoveyError):
                if (task := self.get_task(operation.task_id)).title == operation.title:
                    return RpcReply(TaskChanged(task=task), f'Created task "{task.task_id}".', [])
            return self.send_request(operation)

    def lease_next_task(self, operation: table.NextTask, known_task_ids: Collection[str]) -> NextWork:
        """Run `operation`. If its reply is lost, release every lease outside `known_task_ids`, and retry."""
        try:
            return self.call(operation)
        except NodeGone:
            self.release_unknown_tasks(known_task_ids)
            return self.call(operation)

    def release_unknown_tasks(self, known_task_ids: Collection[str]) -> None:
        """Release the seat's tasks that are not in `known_task_ids`, which the node would otherwise renew for
        ever.
        """
        for task in self.call(table.ListTasks(mine=True)).tasks:
            if task.held_by_you and task.task_id not in known_task_ids:
                # The node may have just released it.
                with contextlib.suppress(CoveyError):
                    self.release_task(task.task_id)

    def release_task(self, task_id: str, reason: str = "") -> None:
        operation = table.ReleaseTask(task_id=task_id, reason=reason)
        try:
            self.call(operation)
        except NodeGone:
            # This fails if the first call took effect.
            with contextlib.suppress(CoveyError):
                self.call(operation)

    def fail_task(self, operation: table.FailTask) -> TaskChanged:
        """Record exactly one failed attempt. An overlong reason, such as a traceback, is truncated at its
        start.
        """
        from covey.protocol.validation import MAX_REASON_LENGTH

        operation.reason = truncate_start(operation.reason, MAX_REASON_LENGTH)
        before = self.get_task(operation.task_id)
        try:
            return self.call(operation)
        except NodeGone:
            after = self.get_task(operation.task_id)
            return TaskChanged(task=after) if after.attempts > before.attempts else self.call(operation)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None
            if self._attach:
                self._wait_until_seat_is_free()

    def _wait_until_seat_is_free(self) -> None:
        """Without this wait, an immediate reconnection could find the seat taken and be assigned another."""
        deadline = time.monotonic() + 1
        with (
            contextlib.suppress(CoveyError, OSError),
            RpcClient(self.state_directory, start_node=False) as observer,
        ):
            while self.seat in observer.call(GetStatus(), 1).seats and time.monotonic() < deadline:
                time.sleep(0.001)
