"""Acquires, renews and releases the file reservations of the local seats."""

import asyncio
import itertools
import random
from collections.abc import Iterable, Iterator

import msgspec

from covey.concurrency.backoff import compute_backoff
from covey.config.node_settings import NodeSettings
from covey.errors import CoveyError
from covey.git.checkout import ProjectId
from covey.node.agents.inbox import Inbox
from covey.node.agents.seats import SeatManager
from covey.node.limits import MAX_RESERVATIONS
from covey.node.replication.peer_manager import PeerManager
from covey.node.reservations.index import (
    RESERVATION_RECORD_PREFIX,
    Conflict,
    Reservation,
    ReservationIndex,
    ReservationRecord,
)
from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Clock, Replica
from covey.node.storage.database import Store
from covey.node.tasks.lease_manager import LeaseManager
from covey.protocol.canonical_json import encode_compact
from covey.protocol.events import EntryKind
from covey.protocol.globs import pattern_contains
from covey.protocol.hlc import SECOND_MS
from covey.protocol.ops import CLAIM_PREFIX, Actor
from covey.protocol.validation import MAX_CLAIM_SKEW_MS

RESERVATION_BARRIER_KEYS = [RESERVATION_RECORD_PREFIX, CLAIM_PREFIX]
"""Both a reservation record and a lease on a task can reserve a file."""

_MAX_RESERVE_ATTEMPTS = 5
_OVERLAP_CHECK_DELAY = 2 * SECOND_MS


class ReservationManager:
    """Manages local reservations, and resolves the overlaps that a partition allowed."""

    def __init__(
        self,
        store: Store,
        replica: Replica,
        lease_manager: LeaseManager,
        reservations: ReservationIndex,
        peer_manager: PeerManager,
        seats: SeatManager,
        inbox: Inbox,
        journal: Journal,
        settings: NodeSettings,
        node_id: str,
        now: Clock,
        rng: random.Random,
    ) -> None:
        self.pending_keys: set[str] = set()
        """The keys of local reservations whose barrier has not finished."""
        self._replica = replica
        self._reservations = reservations
        self._peer_manager = peer_manager
        self._seats = seats
        self._inbox = inbox
        self._journal = journal
        self._ttl = settings.lease_seconds * SECOND_MS
        self._node_id = node_id
        self._now = now
        self._rng = rng
        self._prefix = f"{RESERVATION_RECORD_PREFIX}{node_id}/"
        self._has_ticked = False
        self._unchecked: dict[str, int] = {}
        """The time of arrival of each reservation that no local barrier has checked."""
        self._lease_manager = lease_manager
        self._new_reservations: list[Reservation] = []
        """Those added since the last commit."""
        reservations.on_change.append(self._on_change)
        store.before_commit.append(self._revoke_overtaken_reservations)

    async def reserve_files(self, seat: str, project: ProjectId, patterns: tuple[str, ...], note: str) -> str:
        """Reserve all of `patterns` or none. Return the reason that the reservation is unconfirmed, or ""."""
        actor, raced = Actor(self._node_id, seat), False
        await self._peer_manager.wait_for_catch_up()
        if (
            len(self._reservations.by_key) >= MAX_RESERVATIONS
            and len(self._reservations.list_active()) >= MAX_RESERVATIONS
        ):
            raise CoveyError(
                f"{MAX_RESERVATIONS:,} reservations stand, which is the limit.",
                code="limit_exceeded",
                hint="Release some first.",
                details={"limit": MAX_RESERVATIONS},
            )
        attempt = 0
        while True:
            conflict = next(self._reservations.iter_conflicts(project, patterns, actor), None)
            if conflict is None:
                unconfirmed_reason, conflict = await self._try_reserve(actor, project, patterns, note)
                if conflict is None:
                    return unconfirmed_reason
                raced = True
            if not raced or (attempt := attempt + 1) == _MAX_RESERVE_ATTEMPTS:
                raise build_conflict_error(conflict)
            # In a race both sides withdraw, so each retries after a random backoff.
            await asyncio.sleep(self._rng.uniform(0, compute_backoff(attempt + 1, 0.02, 1)))

    def release_files(self, seat: str, patterns: Iterable[str] | None) -> list[str]:
        """Release the patterns of `seat` that `patterns` contain, or all of them if it is None. Return those
        released.
        """
        requested_patterns, released = None if patterns is None else list(patterns), []
        for reservation in self.list_seat_reservations(seat):
            if reservation.task_id or reservation.key in self.pending_keys:
                continue
            current_patterns = reservation.record.patterns
            remaining_patterns = (
                ()
                if requested_patterns is None
                else tuple(
                    p for p in current_patterns if not any(pattern_contains(n, p) for n in requested_patterns)
                )
            )
            if remaining_patterns != current_patterns:
                released += [pattern for pattern in current_patterns if pattern not in remaining_patterns]
                record = (
                    msgspec.structs.replace(reservation.record, patterns=remaining_patterns)
                    if remaining_patterns
                    else None
                )
                self._replica.put_record(reservation.key, record, seat)
        return released

    def list_seat_reservations(self, seat: str) -> list[Reservation]:
        actor = Actor(self._node_id, seat)
        return [
            reservation for reservation in self._reservations.list_active() if reservation.holder == actor
        ]

    def tick(self) -> None:
        now = self._now()
        self._resolve_overlaps(now)
        for reservation in [
            r for key, r in self._reservations.by_key.items() if key.startswith(self._prefix)
        ]:
            if reservation.key in self.pending_keys:
                continue
            record, seat = reservation.record, reservation.holder.seat
            if record.until > now + self._ttl + MAX_CLAIM_SKEW_MS:
                # The clock has been set back since it was written.
                record = msgspec.structs.replace(record, since=min(record.since, now), until=now + self._ttl)
                self._replica.put_record(reservation.key, record, seat)
            elif not record.renews:
                if now >= record.until:
                    self._replica.put_record(reservation.key, None, seat)
            elif self._seats.get_liveness(seat) != "keeps" or self._was_taken_after_expiry(reservation):
                self._revoke_reservation(
                    reservation, None, "were released because you were away or silent for too long"
                )
            elif record.until - now <= self._ttl * 2 // 3:
                self._replica.put_record(
                    reservation.key, msgspec.structs.replace(record, until=now + self._ttl), seat
                )

    async def _try_reserve(
        self, actor: Actor, project: ProjectId, patterns: tuple[str, ...], note: str
    ) -> tuple[str, Conflict | None]:
        slots = (f"{self._prefix}{number}" for number in itertools.count())
        # Slots are reused, to bound the number of keys.
        key = next(
            slot for slot in slots if slot not in self._reservations.by_key and slot not in self.pending_keys
        )
        now, renews = self._now(), actor.seat in self._seats.attached
        is_acquired = False
        self.pending_keys.add(key)
        try:
            record = ReservationRecord(patterns, now, now + self._ttl, project, note, renews)
            self._replica.put_record(key, record, actor.seat)
            unconfirmed_reason = await self._peer_manager.run_barrier(RESERVATION_BARRIER_KEYS)
            if key not in self._reservations.by_key or self._reservations.by_key[key].record != record:
                # A wiped or restored node can receive an earlier record for this slot that has a later stamp.
                raise CoveyError(
                    "This node was still catching up, so nothing was reserved.",
                    code="try_again",
                    hint="Try again.",
                )
            conflict = next(self._reservations.iter_conflicts(project, patterns, actor), None)
            if is_acquired := conflict is None:
                self.release_files(actor.seat, patterns)
            return unconfirmed_reason, conflict
        finally:
            self.pending_keys.discard(key)
            if not is_acquired and key in self._reservations.by_key:
                self._replica.put_record(key, None, actor.seat)

    def _was_taken_after_expiry(self, reservation: Reservation) -> bool:
        record = reservation.record
        conflicts = self._reservations.iter_conflicts(record.project, record.patterns, reservation.holder)
        return self._now() >= record.until and any(conflicts)

    def _revoke_overtaken_reservations(self) -> None:
        """Notify the holders of reservations that expired before the next tick could renew them, and that
        another agent now has. This precedes the answer to that agent's barrier.
        """
        overtaken: dict[str, tuple[Reservation, Actor]] = {}
        while self._new_reservations:
            if (new := self._new_reservations.pop()).is_active(self._now()):
                for expired in self._reservations.list_expired_overlaps(new):
                    overtaken[expired.key] = expired, new.holder
        for expired, competitor in overtaken.values():
            if expired.record.renews or expired.task_id in self._lease_manager.local_leases:
                self._revoke_reservation(expired, competitor, f"expired, and {competitor} reserved them")

    def _on_change(self, old: Reservation | None, new: Reservation | None) -> None:
        if changed := new or old:
            added = set(new.record.patterns if new else ()) - set(old.record.patterns if old else ())
            removed = set(old.record.patterns if old else ()) - set(new.record.patterns if new else ())
            if not changed.task_id and (added or removed):
                kind: EntryKind = "files_reserved" if added else "files_released"
                self._journal.append_entry(
                    JournalEntry(kind, changed.holder, keys=tuple(sorted(added or removed)))
                )
        if new:
            self._new_reservations.append(new)
        if new and new.key not in self.pending_keys:
            self._unchecked.setdefault(new.key, self._now())
        elif old:
            self._unchecked.pop(old.key, None)

    def _resolve_overlaps(self, now: int) -> None:
        """Withdraw the later of two reservations whose overlap persists, which indicates a partition and not
        a race.
        """
        table = self._reservations.by_key
        # The node may have stopped before it checked its reservations.
        if not self._has_ticked:
            self._has_ticked = True
            self._unchecked |= {
                key: now for key, reservation in table.items() if reservation.holder.node == self._node_id
            }
        due = [key for key, since in self._unchecked.items() if abs(now - since) >= _OVERLAP_CHECK_DELAY]
        losers: dict[str, tuple[Reservation, Actor]] = {}
        for key in due:
            del self._unchecked[key]
            if key in table:
                losers |= {
                    local_reservation.key: (local_reservation, competitor)
                    for local_reservation, competitor in self._iter_losing_reservations(table[key], now)
                }
        for local_reservation, competitor in losers.values():
            self._revoke_reservation(
                local_reservation, competitor, f"overlap what {competitor} reserved while you were apart"
            )

    def _iter_losing_reservations(
        self, reservation: Reservation, now: int
    ) -> Iterator[tuple[Reservation, Actor]]:
        """Yield the local reservation and the competing holder for each overlap with `reservation` in which
        the local one is later.
        """
        # Other nodes resolve the overlaps between their own reservations.
        record, local_only = reservation.record, reservation.holder.node != self._node_id
        for conflict in self._reservations.iter_conflicts(
            record.project, record.patterns, reservation.holder, local_only=local_only
        ):
            first, second = sorted([reservation, conflict.reservation], key=_get_precedence)
            is_decided = not {first.key, second.key} & self.pending_keys and first.key not in self._unchecked
            both_enforced = first.is_enforced_on(self._node_id, now) and second.is_enforced_on(
                self._node_id, now
            )
            if second.holder.node == self._node_id and is_decided and both_enforced:
                yield second, first.holder

    def _revoke_reservation(self, reservation: Reservation, competitor: Actor | None, reason: str) -> None:
        patterns, seat = reservation.record.patterns, reservation.holder.seat
        if not reservation.task_id:
            self._replica.put_record(reservation.key, None, seat)
        text = f"Your reserved files {reason}. Reserve them again before you edit them."
        notice = JournalEntry(
            "files_conflict", None, keys=patterns, other=competitor, task_id=reservation.task_id, text=text
        )
        self._inbox.send_notice(seat, notice)


def build_conflict_error(conflict: Conflict) -> CoveyError:
    reservation = conflict.reservation
    relation = (
        "is"
        if conflict.requested_pattern == conflict.reserved_pattern
        else f"overlaps {encode_compact(conflict.reserved_pattern).decode()},"
    )
    task = f' for task "{reservation.task_id}"' if reservation.task_id else ""
    note = (
        f" Their note: {encode_compact(reservation.record.note).decode()}." if reservation.record.note else ""
    )
    return CoveyError(
        f'"{conflict.requested_pattern}" {relation} reserved by {reservation.holder}{task}.{note}',
        code="files_reserved",
        hint=f'Work on other files, or ask_peer(node_id="{reservation.holder}").',
        details={"path": conflict.requested_pattern, "holder": str(reservation.holder)},
    )


def _get_precedence(reservation: Reservation) -> tuple[bool, int, Actor]:
    return not reservation.task_id, reservation.record.since, reservation.holder
