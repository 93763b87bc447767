"""Handles client hooks, which deliver mail to the model and block edits to other agents' reserved files."""

import asyncio
import os
from collections.abc import Collection
from pathlib import Path

from covey.client.hook_adapters import OUTPUT_PREFIX
from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.daemon.context import ServiceContext
from covey.daemon.hooks.activity import ActivityTracker
from covey.daemon.hooks.delivery import MAX_WAKES_PER_SENDER, MailDelivery, encode_escaped_json
from covey.daemon.hooks.seat_resolver import SeatResolution, SeatResolver
from covey.daemon.rpc.connection import current_connection
from covey.git.checkout import find_checkout, is_same_project
from covey.node.node import Node
from covey.node.reservations.index import Conflict
from covey.operations.hooks import AwaitWake, CheckEdit, CollectMessages, HookOrigin, HookResponse, ReportWait
from covey.protocol.ops import Actor
from covey.tools.call_context import UNTRUSTED_TEXT_NOTICE, Caller

_REATTACH_TIMEOUT_SECONDS = 1
_REATTACH_POLL_SECONDS = 0.25


async def get_edit_denial(
    node: Node, paths: list[str], working_directory: str, own_seats: Collection[str]
) -> str:
    """Return a denial message if a seat outside `own_seats` has reserved one of `paths`, otherwise ""."""
    own_actors = {Actor(node.id, seat) for seat in own_seats}
    for path in paths:
        if conflict := await _find_conflict(node, path, working_directory, own_actors):
            return _format_conflict(conflict)
    return ""


async def _find_conflict(
    node: Node, path: str, working_directory: str, own_actors: set[Actor]
) -> Conflict | None:
    file, root = _resolve_path(path), _resolve_path(working_directory)
    checkout = find_checkout(file)
    root = checkout.root if checkout else root
    if not file.is_relative_to(root):
        return None
    relative_path = file.relative_to(root).as_posix()
    conflicts = [
        c
        for c in node.reservations.index.iter_conflicts((), [relative_path], Actor(""))
        if c.reservation.holder not in own_actors
    ]
    # The first Git lookup can be slow. Shield it, so that if this hook times out the next one gets the
    # result.
    project = await asyncio.shield(node.tasks.projects.resolve_project(checkout)) if conflicts else ()
    for conflict in conflicts:
        reserved_project = conflict.reservation.record.project
        if not reserved_project or is_same_project(project, reserved_project):
            return conflict
    return None


def _resolve_path(path: str) -> Path:
    return Path(os.path.realpath(path))


def _format_conflict(conflict: Conflict) -> str:
    reservation = conflict.reservation
    holder = reservation.holder
    details = {
        "reserved": conflict.reserved_pattern,
        "task": reservation.task_id,
        "note": reservation.record.note,
    }
    return (
        f"{OUTPUT_PREFIX} {encode_escaped_json(conflict.requested_pattern).decode()} "
        f"is reserved by {holder}, so it was not changed. "
        f'Do not edit it another way: work on other files, or ask_peer(node_id="{holder}") to release it. '
        f"{UNTRUSTED_TEXT_NOTICE} "
        f"{encode_escaped_json({key: value for key, value in details.items() if value}).decode()}"
    )


def start_hook_service(context: ServiceContext) -> None:
    service = HookService(context.node)
    context.operations.register_handler(CollectMessages, service.collect_mail)
    context.operations.register_handler(AwaitWake, service.await_wake)
    context.operations.register_handler(ReportWait, service.report_wait)
    context.operations.register_handler(CheckEdit, service.check_edit)
    context.admin.problem_sources.append(service.get_problems)


class HookService:
    """Handles the hook operations and keeps the delivery state of each attached seat."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._seat_resolver = SeatResolver(node.agents.seats)
        self._activity = ActivityTracker(node)
        self._deliveries: dict[str, MailDelivery] = {}
        node.agents.seats.on_attach.append(self._discard_delivery)

    async def collect_mail(self, call: CollectMessages) -> HookResponse:
        connection, seat = current_connection.get(), (await self._resolve_seat(call.origin)).seat
        if seat is None or (delivery := self._record_activity(seat)) is None:
            return HookResponse()
        delivery.subagent_count = (
            0 if call.hook_event in ("prompt", "stop") else max(0, delivery.subagent_count + call.subagents)
        )
        if not connection.worker_seat and call.hook_event == "prompt":
            self._activity.record_prompt(seat)
        elif not connection.worker_seat and call.hook_event != "stop":
            self._activity.record_work(seat, call.origin)
        if call.hook_event == "silent" or delivery.subagent_count:
            return HookResponse()
        # A worker's child gets only messages: the node's notices are for the worker itself.
        if connection.worker_seat:
            response = (
                HookResponse()
                if call.hook_event == "stop"
                else delivery.deliver_during_turn(messages_only=True)
            )
        elif call.hook_event == "stop":
            response = delivery.deliver_at_turn_end()
            if response.text:
                self._activity.record_work(seat, call.origin)
            else:
                self._activity.record_turn_end(seat, is_question=call.is_question)
            # In an editor, only the user can start the next turn.
            if call.origin.editor and not response.text:
                delivery.reset_wake_limits()
        else:
            if call.hook_event == "prompt":
                delivery.reset_wake_limits()
            response = delivery.deliver_during_turn()
        connection.track_mail(
            Caller(actor=Actor(self._node.id, seat), unacknowledged_seqs=delivery.in_flight), response.mail
        )
        return response

    async def await_wake(self, call: AwaitWake) -> HookResponse:
        connection = current_connection.get()
        if connection.worker_seat:
            return HookResponse()
        # An idle session runs no further hook, so an empty response would lose every later wake-up.
        while self._seat_resolver.has_reconnecting_proxy(connection):
            if self._seat_resolver.resolve_seat(connection, call.origin).seat:
                break
            await asyncio.sleep(_REATTACH_POLL_SECONDS)
        seat = (await self._resolve_seat(call.origin)).seat
        delivery = self._get_delivery(seat) if seat else None
        if seat is None or delivery is None:
            return HookResponse()
        self._activity.record_wake_hook(seat)
        return await delivery.wait_for_wake()

    async def report_wait(self, call: ReportWait) -> HookResponse:
        connection = current_connection.get()
        if not connection.worker_seat and (seat := (await self._resolve_seat(call.origin)).seat):
            self._activity.record_wait(seat, call)
        return HookResponse()

    async def check_edit(self, call: CheckEdit) -> HookResponse:
        resolution = await self._resolve_seat(call.origin)
        if resolution.seat:
            self._record_activity(resolution.seat)
        working_directory = current_connection.get().working_directory
        if resolution.seat in self._node.agents.seats.attached and not current_connection.get().worker_seat:
            # Use the seat's directory, because the model may have changed the hook's.
            working_directory = self._node.agents.seats.attached[resolution.seat].working_directory
        return HookResponse(
            await get_edit_denial(self._node, call.paths, working_directory, resolution.candidates)
        )

    def get_problems(self) -> list[str]:
        return [
            f"{seat} has mail from an agent that has woken it {MAX_WAKES_PER_SENDER} times in a row. "
            "It gets that mail with your next prompt."
            for seat, delivery in self._deliveries.items()
            if delivery.is_throttled
        ]

    async def _resolve_seat(self, origin: HookOrigin) -> SeatResolution:
        deadline = compute_deadline(_REATTACH_TIMEOUT_SECONDS)
        while True:
            resolution = self._seat_resolver.resolve_seat(current_connection.get(), origin)
            if (
                resolution.candidates
                or not self._node.agents.seats.has_pending_reattach()
                or get_loop_time() > deadline
            ):
                return resolution
            await asyncio.sleep(0.05)

    def _record_activity(self, seat: str) -> MailDelivery | None:
        if delivery := self._get_delivery(seat):
            self._node.agents.seats.record_activity(seat)
            delivery.record_activity()
        return delivery

    def _get_delivery(self, seat: str) -> MailDelivery | None:
        if seat not in self._deliveries and (attachment := self._node.agents.seats.attached.get(seat)):
            self._deliveries[seat] = MailDelivery(self._node, seat, attachment.mail_in_flight)
        return self._deliveries.get(seat)

    def _discard_delivery(self, seat: str) -> None:
        self._deliveries.pop(seat, None)
