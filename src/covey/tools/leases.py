"""The tools that claim, release and list leases."""

from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.reservations.index import Reservation
from covey.node.scheduler import LeaseGrant
from covey.node.tasks.leases import Lease
from covey.node.tasks.models import Task
from covey.operations import table
from covey.operations.results import Claimed, Claims, ClaimView, LeaseView, Released, ReservationView
from covey.protocol.hlc import format_iso
from covey.protocol.labels import format_names
from covey.protocol.validation import validate_task_id
from covey.tools.call_context import UNTRUSTED_TEXT_NOTICE, Caller, Reply
from covey.tools.pagination import fill_page, parse_offset


async def claim_task(node: Node, caller: Caller, call: table.ClaimTask) -> Reply[Claimed]:
    await node.replication.peer_manager.wait_for_catch_up()
    if task := node.tasks.backlog.get_task(call.task_id):
        require_task_available(node, caller, task)
    grant = await node.tasks.scheduler.claim_lease(caller.actor, call.task_id, call.ttl_seconds, call.note)
    lease = build_lease_view(grant)
    renewal = "; it renews itself" if grant.renews else ""
    text = f'Claimed "{call.task_id}" until {lease.expires_at} (generation {lease.generation}{renewal}).'
    confirmation = format_unconfirmed_note(grant.unconfirmed_reason) or "Confirmed."
    text += f" {confirmation}{_format_claim_warning(node, call.task_id)}"
    return Reply(Claimed(task_id=call.task_id, lease=lease), text)


async def release_task(node: Node, caller: Caller, call: table.ReleaseTask) -> Reply[Released]:
    validate_task_id(call.task_id)
    lease = node.tasks.leases.get_active(call.task_id)
    if lease is not None and lease.holder != caller.actor:
        raise CoveyError(
            f'"{call.task_id}" is held by {lease.holder}, and only they can release it.',
            code="lease_held",
            details={"task_id": call.task_id, "holder": str(lease.holder)},
        )
    if lease is None and call.task_id not in node.tasks.lease_manager.local_leases:
        reason = (
            "its lease has already ended"
            if call.task_id in node.tasks.leases.recent
            else "nobody has claimed it"
        )
        raise CoveyError(
            f'"{call.task_id}" cannot be released: {reason}.',
            code="not_lease_holder",
            hint="list_claims shows what you hold.",
            details={"task_id": call.task_id},
        )
    node.tasks.lease_manager.release_lease(call.task_id, caller.seat)
    return Reply(Released(released=[call.task_id]), f'Released "{call.task_id}".')


async def list_claims(node: Node, caller: Caller, call: table.ListClaims) -> Reply[Claims]:
    now, start = node.now(), parse_offset(call.cursor)
    leases = (
        list(node.tasks.leases.recent.values()) if call.include_expired else node.tasks.leases.list_active()
    )
    leases.sort(key=lambda lease: (not lease.is_held(now), lease.task_id))
    reservations = sorted(
        node.reservations.index.list_active(), key=lambda reservation: reservation.record.patterns
    )
    items: list[Lease | Reservation] = [*leases, *reservations]
    views = (
        _build_claim_view(item, caller, now)
        if isinstance(item, Lease)
        else _build_reservation_view(item, caller)
        for item in items[start:]
    )
    page, next_item = fill_page(views, caller.page_bytes)
    result = Claims(
        claims=[view for view in page if isinstance(view, ClaimView)],
        files=[view for view in page if isinstance(view, ReservationView)],
        cursor=str(start + len(page)) if next_item else None,
        note_on_content=UNTRUSTED_TEXT_NOTICE,
    )
    return Reply(result, "" if page else "No leases are held and no files are reserved.")


def require_task_available(node: Node, caller: Caller, task: Task) -> None:
    """Raise CoveyError if `task` is paused or assigned to another agent. Its holder, its creator and humans
    are exempt.
    """
    if (
        task.status != "open"
        or task.id in node.tasks.lease_manager.local_leases
        or node.tasks.leases.get_active(task.id)
    ):
        return
    if caller.is_user or caller.actor == task.creator:
        return
    if task.assignee and not task.is_assigned_to(caller.actor):
        raise CoveyError(
            f'"{task.id}" is assigned to {task.assignee}.',
            code="task_assigned",
            hint="update_task(assignee=) moves it.",
            details={"task_id": task.id, "assignee": task.assignee},
        )
    if task.paused:
        raise CoveyError(
            f'"{task.id}" is paused.',
            code="task_paused",
            hint="update_task(paused=false) resumes it.",
            details={"task_id": task.id},
        )


def _format_claim_warning(node: Node, name: str) -> str:
    task = node.tasks.backlog.get_task(name)
    if task is None:
        nearest_id = node.tasks.backlog.count_tasks("open") and node.tasks.backlog.suggest_id(name)
        return (
            f' No task has that id, so only the name is leased. Did you mean "{nearest_id}"?'
            if nearest_id
            else ""
        )
    if task.status != "open":
        return f" That task is already {task.status}."
    blockers = node.tasks.backlog.get_blockers(task)
    return f" It cannot be completed before {format_names(blockers)}." if blockers else ""


def build_lease_view(grant: LeaseGrant) -> LeaseView:
    lease = grant.lease
    return LeaseView(
        expires_at=format_iso(lease.expires_at),
        generation=lease.claim.gen,
        confirmed=not grant.unconfirmed_reason,
    )


def format_unconfirmed_note(unconfirmed_reason: str) -> str:
    return (
        unconfirmed_reason
        and f"Unconfirmed: {unconfirmed_reason}. You will get mail if another agent turns out to have it."
    )


def format_p2pa_note(node: Node) -> str:
    return " P2PA peers will not see this." if node.replication.peer_manager.has_p2pa_nodes() else ""


def _build_claim_view(lease: Lease, caller: Caller, now: int) -> ClaimView:
    claim = lease.claim
    is_active = lease.is_held(now)
    return ClaimView(
        task_id=lease.task_id,
        holder=lease.holder.node,
        seat=lease.holder.seat,
        held=is_active,
        generation=claim.gen,
        claimed_at=format_iso(claim.hlc.w),
        expires_at=format_iso(lease.expires_at),
        remaining_ms=lease.expires_at - now if is_active else 0,
        released=bool(claim.released),
        note=claim.note or "",
        held_by_you=is_active and lease.holder == caller.actor,
    )


def _build_reservation_view(reservation: Reservation, caller: Caller) -> ReservationView:
    return ReservationView(
        paths=list(reservation.record.patterns),
        holder=reservation.holder.node,
        seat=reservation.holder.seat,
        task_id=reservation.task_id,
        note=reservation.record.note,
        held_by_you=reservation.holder == caller.actor,
    )
