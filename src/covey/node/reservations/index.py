"""An index of file reservations: explicit ones, and those implied by a lease on a task that lists files."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import msgspec
from msgspec import Meta
from sortedcontainers import SortedDict

from covey.git.checkout import ProjectId, is_same_project
from covey.node.state.replica import Change, Clock, Replica, read_record
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.leases import LeaseIndex
from covey.node.tasks.models import Patterns
from covey.protocol.crdt.cell import Cell
from covey.protocol.crdt.lease import MAX_CLOCK_DIFFERENCE_MS
from covey.protocol.globs import get_literal_prefix, patterns_overlap
from covey.protocol.hlc import MAX_SKEW_MS
from covey.protocol.ops import RECORD_PREFIX, Actor
from covey.protocol.validation import MAX_TTL_MS

RESERVATION_RECORD_PREFIX = RECORD_PREFIX + "files/"


class ReservationRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The replicated form of a reservation."""

    patterns: Patterns
    since: int
    until: int
    project: Annotated[ProjectId, Meta(max_length=8)] = ()
    note: Annotated[str, Meta(max_length=500)] = ""
    renews: bool = False


class Reservation(msgspec.Struct):
    """A reservation and its holder. `task_id` is set if it derives from a lease on that task."""

    key: str
    holder: Actor
    record: ReservationRecord
    task_id: str = ""
    ended: bool = False

    def is_active(self, now: int) -> bool:
        return not self.ended and now < self.record.until and not self.is_from_wrong_clock(now)

    def is_from_wrong_clock(self, now: int) -> bool:
        return self.record.until > now + MAX_TTL_MS + MAX_SKEW_MS

    def is_enforced_on(self, node: str, now: int) -> bool:
        """Return whether `node` must respect it. Other nodes do so slightly past its expiry, to allow for
        clock skew.
        """
        return self.is_active(now if self.holder.node == node else now - MAX_CLOCK_DIFFERENCE_MS)

    def blocks_actor(self, requester: Actor, now: int) -> bool:
        return self.holder != requester and self.is_enforced_on(requester.node, now)


class Conflict(msgspec.Struct, frozen=True):
    """A requested pattern that overlaps a pattern of another agent's reservation."""

    requested_pattern: str
    reserved_pattern: str
    reservation: Reservation


class _StemIndex:
    """Indexes patterns by literal prefix. Two can overlap only if one's prefix starts the other's."""

    def __init__(self) -> None:
        self._by_stem: SortedDict[str, dict[tuple[str, str], Reservation]] = SortedDict()

    def add(self, reservation: Reservation) -> None:
        for pattern in reservation.record.patterns:
            self._by_stem.setdefault(get_literal_prefix(pattern), {})[reservation.key, pattern] = reservation

    def remove(self, reservation: Reservation) -> None:
        for pattern in set(reservation.record.patterns):
            del self._by_stem[get_literal_prefix(pattern)][reservation.key, pattern]
            if not self._by_stem[get_literal_prefix(pattern)]:
                del self._by_stem[get_literal_prefix(pattern)]

    def iter_candidates(self, pattern: str) -> Iterator[tuple[tuple[str, str], Reservation]]:
        start = get_literal_prefix(pattern)
        directories = [start[: end + 1] for end, character in enumerate(start[:-1]) if character == "/"]
        for indexed_stem in ["", *directories] if start else []:
            yield from self._by_stem.get(indexed_stem, {}).items()
        for indexed_stem in self._by_stem.irange(start):
            if not indexed_stem.startswith(start):
                return
            yield from self._by_stem[indexed_stem].items()


class ReservationIndex:
    """Tracks every node's reservations and finds overlaps with them."""

    def __init__(self, replica: Replica, backlog: Backlog, leases: LeaseIndex, now: Clock) -> None:
        self.by_key: dict[str, Reservation] = {}
        self.on_change: list[Callable[[Reservation | None, Reservation | None], None]] = []
        """Called with the previous and the new reservation."""
        self._replica = replica
        self._backlog = backlog
        self._leases = leases
        self._now = now
        self._all_stems, self._local_stems = _StemIndex(), _StemIndex()
        replica.watch_prefix(RESERVATION_RECORD_PREFIX, self._on_change)
        backlog.on_change.append(lambda task, _before, _change: self._refresh_task(task.id))
        leases.on_change.append(lambda lease: self._refresh_task(lease.task_id))

    def load(self) -> None:
        for reservation in self.by_key.values():
            reservation.ended = True
        self.by_key.clear()
        self._all_stems, self._local_stems = _StemIndex(), _StemIndex()
        explicit_reservations = [
            self._build_from_record(key, cell)
            for key, _, cell in self._replica.iter_cells(RESERVATION_RECORD_PREFIX)
        ]
        for reservation in filter(
            None, [*explicit_reservations, *map(self._build_from_task, self._leases.unreleased)]
        ):
            self._add_to_index(reservation)

    def iter_conflicts(
        self, project: ProjectId, patterns: Iterable[str], requester: Actor, *, local_only: bool = False
    ) -> Iterator[Conflict]:
        """Yield the other agents' reservations that overlap `patterns`. One made outside a repository matches
        any project.
        """
        now, index = self._now(), self._local_stems if local_only else self._all_stems
        for requested_pattern in patterns:
            for (_, reserved_pattern), reservation in index.iter_candidates(requested_pattern):
                is_blocking = reservation.blocks_actor(requester, now)
                if (
                    is_blocking
                    and _may_share_files(project, reservation.record.project)
                    and patterns_overlap(requested_pattern, reserved_pattern)
                ):
                    yield Conflict(requested_pattern, reserved_pattern, reservation)

    def list_expired_overlaps(self, reservation: Reservation) -> list[Reservation]:
        """Return the other local agents' expired reservations that overlap `reservation`."""
        now, project = self._now(), reservation.record.project
        overlaps = {
            other.key: other
            for pattern in reservation.record.patterns
            for (_, other_pattern), other in self._local_stems.iter_candidates(pattern)
            if not other.is_active(now)
            and other.holder != reservation.holder
            and _may_share_files(project, other.record.project)
            and patterns_overlap(pattern, other_pattern)
        }
        return list(overlaps.values())

    def list_active(self) -> list[Reservation]:
        now = self._now()
        return [reservation for reservation in self.by_key.values() if reservation.is_active(now)]

    def _build_from_record(self, key: str, cell: Cell) -> Reservation | None:
        record, op = read_record(cell, ReservationRecord), cell.newest
        if record is None or op is None or record.until > op.entry.hlc.w + MAX_TTL_MS:
            return None
        return (
            Reservation(key, op.actor, record)
            if key.startswith(f"{RESERVATION_RECORD_PREFIX}{op.actor.node}/")
            else None
        )

    def _build_from_task(self, task_id: str) -> Reservation | None:
        task, lease = self._backlog.recent.get(task_id), self._leases.recent.get(task_id)
        if not (task and task.spec.files and task.status == "open" and lease) or lease.claim.released:
            return None
        record = ReservationRecord(
            task.spec.files, lease.claim.hlc.w, lease.expires_at, task.spec.project, task.title
        )
        return Reservation(task_id, lease.holder, record, task_id)

    def _on_change(self, change: Change) -> None:
        self._replace_reservation(change.op.key, self._build_from_record(change.op.key, change.cell))

    def _refresh_task(self, task_id: str) -> None:
        self._replace_reservation(task_id, self._build_from_task(task_id))

    def _replace_reservation(self, key: str, new: Reservation | None) -> None:
        old = self.by_key.get(key)
        if old and new and (old.holder, old.record.patterns) == (new.holder, new.record.patterns):
            was_active, old.record = old.is_active(self._now()), new.record
            if was_active:
                # A renewal needs no reindexing or notification.
                return
        if old:
            self._remove_from_index(old)
        if new:
            self._add_to_index(new)
        for notify in self.on_change if old or new else ():
            notify(old, new)

    def _add_to_index(self, reservation: Reservation) -> None:
        self.by_key[reservation.key] = reservation
        self._all_stems.add(reservation)
        if reservation.holder.node == self._replica.node_id:
            self._local_stems.add(reservation)

    def _remove_from_index(self, reservation: Reservation) -> None:
        reservation.ended = True
        del self.by_key[reservation.key]
        self._all_stems.remove(reservation)
        if reservation.holder.node == self._replica.node_id:
            self._local_stems.remove(reservation)


def _may_share_files(project: ProjectId, other_project: ProjectId) -> bool:
    return not (project and other_project) or is_same_project(project, other_project)
