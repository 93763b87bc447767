"""Acquires, renews and releases the leases of the local seats."""

from collections.abc import Callable

import msgspec
from msgspec import UNSET

from covey.config.node_settings import NodeSettings
from covey.errors import CoveyError
from covey.node.agents.inbox import Inbox
from covey.node.agents.seats import SeatLiveness, SeatManager
from covey.node.limits import MAX_HELD_LEASES
from covey.node.state.journal import JournalEntry
from covey.node.state.replica import Clock, Replica
from covey.node.storage.database import Store
from covey.node.tasks.leases import Lease, LeaseIndex
from covey.protocol.canonical_json import encode_compact, parse_json_as
from covey.protocol.hlc import SECOND_MS, HlcTimestamp, format_iso
from covey.protocol.ops import CLAIM_PREFIX, Actor, ClaimEntry
from covey.protocol.validation import MAX_GENERATION, validate_task_id

_MAX_RENEWALS_PER_TICK = 500


class LocalLease(msgspec.Struct):
    """The persisted local state of a lease that a seat holds."""

    seat: str
    first_generation: int
    renews: bool
    granted: bool = False
    """The lease was returned to the agent, which must therefore be notified if it is lost."""
    revision: int = 1
    """The latest revision of the task that the agent has read."""


class LeaseManager:
    """Manages local leases, and notifies a seat that loses one."""

    def __init__(
        self,
        store: Store,
        replica: Replica,
        leases: LeaseIndex,
        seats: SeatManager,
        inbox: Inbox,
        settings: NodeSettings,
        node_id: str,
        now: Clock,
    ) -> None:
        self.local_leases: dict[str, LocalLease] = {}
        self.on_seat_died: list[Callable[[str, str], None]] = []
        self._store = store
        self._replica = replica
        self._leases = leases
        self._seats = seats
        self._inbox = inbox
        self._settings = settings
        self._node_id = node_id
        self._now = now
        leases.on_change.append(self._on_lease_change)
        leases.on_expiry.append(self._on_expiry)

    def load(self) -> None:
        self.local_leases = {
            task_id: parse_json_as(body, LocalLease)
            for task_id, body in self._store.read("SELECT * FROM holds")
        }
        for local_lease in self.local_leases.values():
            local_lease.granted = True

    def write_claim(self, task_id: str, seat: str, ttl_seconds: int | None, note: str | None) -> Lease:
        """Write a claim on `task_id` for `seat`. It is provisional: a peer may have an earlier one."""
        validate_task_id(task_id)
        current_lease = self._leases.recent.get(task_id)
        if (
            current_lease
            and current_lease.holder != Actor(self._node_id, seat)
            and self._leases.get_claimable_time(task_id) > self._now()
        ):
            raise self.build_held_error(current_lease)
        if task_id not in self._leases.unreleased and len(self._leases.unreleased) >= MAX_HELD_LEASES:
            raise CoveyError(
                f"{MAX_HELD_LEASES:,} leases are held, which is the limit.",
                code="limit_exceeded",
                hint="Release some first.",
                details={"limit": MAX_HELD_LEASES},
            )
        previous = self.local_leases.get(task_id)
        lease = self._write_next_generation(
            task_id, seat, (ttl_seconds or self._settings.lease_seconds) * SECOND_MS, note
        )
        local_lease = (
            previous
            if previous and previous.seat == seat
            else LocalLease(seat, lease.claim.gen, renews=False)
        )
        local_lease.renews = ttl_seconds is None and seat in self._seats.attached
        self.local_leases[task_id] = local_lease
        self._store.write("INSERT OR REPLACE INTO holds VALUES (?, ?)", task_id, encode_compact(local_lease))
        return lease

    def grant_lease(self, task_id: str, seat: str) -> Lease | None:
        """Mark the lease of `seat` as granted and return it, or return None if another claim has won."""
        lease, local_lease = self._leases.get_active(task_id), self.local_leases.get(task_id)
        if lease is None or local_lease is None or local_lease.seat != seat:
            return None
        local_lease.granted = True
        return lease

    def is_granted(self, task_id: str, seat: str) -> bool:
        local_lease = self.local_leases.get(task_id)
        return local_lease is not None and local_lease.granted and local_lease.seat == seat

    def record_revision(self, task_id: str, seat: str, revision: int) -> None:
        """Note that `seat` has read `revision` of `task_id`, if it holds that task."""
        local_lease = self.local_leases.get(task_id)
        if local_lease and local_lease.seat == seat and revision > local_lease.revision:
            local_lease.revision = revision
            self._store.write(
                "INSERT OR REPLACE INTO holds VALUES (?, ?)", task_id, encode_compact(local_lease)
            )

    def release_lease(self, task_id: str, seat: str) -> bool:
        """Release the lease of `seat` on `task_id`. Return whether it had one."""
        lease = self._leases.recent.get(task_id)
        if lease is None or lease.claim.released or lease.holder != Actor(self._node_id, seat):
            return False
        released = msgspec.structs.replace(lease.claim, released=True)
        self._replica.merge_op(self._replica.create_op(CLAIM_PREFIX + task_id, released, seat))
        return True

    def drop_lease(self, task_id: str, reason: str) -> None:
        """Forget the lease on `task_id`, whose claim was erased, and send `reason` to its local holder."""
        self._leases.remove_lease(task_id)
        if local_lease := self.local_leases.get(task_id):
            self._delete_local_lease(task_id)
            if local_lease.granted:
                self._notify_lease_lost(local_lease.seat, task_id, None, reason)

    def build_held_error(self, lease: Lease) -> CoveyError:
        note = f" Their note: {encode_compact(lease.claim.note).decode()}." if lease.claim.note else ""
        if lease.expires_at > self._now():
            until = f"until {format_iso(lease.expires_at)}"
        else:
            claimable_at = self._leases.get_claimable_time(lease.task_id)
            until = f"and has just run out; it can be taken from {format_iso(claimable_at)}"
        return CoveyError(
            f'"{lease.task_id}" is held by {lease.holder} {until}.{note}',
            code="lease_held",
            hint="Take other work, or ask them.",
            details={"task_id": lease.task_id, "holder": str(lease.holder)},
        )

    def renew_leases(self) -> None:
        """Renew each local lease that is due, and revoke those whose seat has gone. Call it on every tick."""
        now, renewal_count = self._now(), 0
        liveness_by_seat = {
            seat: self._seats.get_liveness(seat)
            for seat in {local_lease.seat for local_lease in self.local_leases.values()}
        }
        for task_id, local_lease in [
            (task_id, local_lease) for task_id, local_lease in self.local_leases.items() if local_lease.renews
        ]:
            lease, liveness = self._leases.recent.get(task_id), liveness_by_seat[local_lease.seat]
            if lease is None:
                self._delete_local_lease(task_id)
            elif liveness != "keeps":
                self._revoke_lease(task_id, local_lease.seat, liveness)
            elif lease.claim.gen >= MAX_GENERATION:
                local_lease.renews = False
            elif renewal_count < _MAX_RENEWALS_PER_TICK and (
                lease.expires_at - now <= lease.claim.ttl * 2 // 3 or lease.is_stamped_in_future
            ):
                # Renew even if it expired while the machine slept: a node that claimed it meanwhile was
                # first, and wins.
                renewal_count += 1
                self._write_next_generation(
                    task_id, local_lease.seat, lease.claim.ttl, lease.claim.note or None
                )

    def _revoke_lease(self, task_id: str, seat: str, liveness: SeatLiveness) -> None:
        if liveness == "died":
            for notify in self.on_seat_died:
                notify(task_id, seat)
        self.release_lease(task_id, seat)
        reason = "you made no call for a long time" if liveness == "idle" else "you were away"
        self._notify_lease_lost(
            seat, task_id, None, f"Your lease was released because {reason}. Claim it again to continue."
        )

    def _write_next_generation(self, task_id: str, seat: str, ttl: int, note: str | None) -> Lease:
        cell = self._replica.get_cell(CLAIM_PREFIX + task_id)
        generation = cell.entry.gen + 1 if isinstance(cell.entry, ClaimEntry) else 0
        # Use wall time, not the hybrid clock, which a peer's fast clock could advance to a stamp that others
        # reject.
        claim = ClaimEntry(
            hlc=HlcTimestamp(self._now(), 0, self._node_id), gen=generation, ttl=ttl, note=note or UNSET
        )
        op = self._replica.create_op(CLAIM_PREFIX + task_id, claim, seat)
        self._replica.merge_op(op, cell)
        return Lease.from_op(op, claim.hlc.w)

    def _on_lease_change(self, lease: Lease) -> None:
        local_lease = self.local_leases.get(lease.task_id)
        if local_lease is None:
            return
        if lease.holder != Actor(self._node_id, local_lease.seat):
            self._delete_local_lease(lease.task_id)
            if local_lease.granted:
                text = f"{lease.holder} took this lease. Stop working on it, and tell them what you did."
                self._notify_lease_lost(local_lease.seat, lease.task_id, lease.holder, text)
        elif lease.claim.released:
            self._delete_local_lease(lease.task_id)

    def _on_expiry(self, lease: Lease) -> None:
        if (local_lease := self.local_leases.get(lease.task_id)) and not local_lease.renews:
            self._delete_local_lease(lease.task_id)
        # Otherwise it would run again from each restart of a node.
        if lease.is_stamped_in_future and lease.task_id not in self.local_leases:
            self.release_lease(lease.task_id, lease.holder.seat)

    def _notify_lease_lost(self, seat: str, task_id: str, new_holder: Actor | None, text: str) -> None:
        self._inbox.send_notice(
            seat, JournalEntry("lease_lost", None, task_id=task_id, other=new_holder, text=text)
        )

    def _delete_local_lease(self, task_id: str) -> None:
        del self.local_leases[task_id]
        self._store.write("DELETE FROM holds WHERE task_id = ?", task_id)
