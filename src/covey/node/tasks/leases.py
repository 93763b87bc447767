"""An index of the leases in the replica, both local and remote."""

import heapq
from collections.abc import Callable
from typing import cast

import msgspec

from covey.node.limits import EVICT_AFTER
from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Change, Clock, Replica
from covey.protocol.crdt.lease import LEASE_GRACE_MS, get_expiry
from covey.protocol.digests import compute_claims_digest
from covey.protocol.ops import CLAIM_PREFIX, Actor, ClaimEntry, Op
from covey.protocol.validation import MAX_CLAIM_SKEW_MS, MAX_GENERATION


class Lease(msgspec.Struct, frozen=True):
    """The winning claim on a name, with its holder."""

    task_id: str
    holder: Actor
    claim: ClaimEntry
    expires_at: int

    @classmethod
    def from_op(cls, op: Op, now: int) -> Lease:
        """Return the lease that `op` grants. A claim stamped in the future runs from `now`."""
        claim = cast(ClaimEntry, op.entry)
        expires_at = now + claim.ttl if claim.hlc.w > now + MAX_CLAIM_SKEW_MS else get_expiry(claim)
        return cls(op.key.removeprefix(CLAIM_PREFIX), op.actor, claim, expires_at)

    @property
    def is_stamped_in_future(self) -> bool:
        return self.expires_at != get_expiry(self.claim)

    def is_held(self, now: int) -> bool:
        return not self.claim.released and now < self.expires_at

    def get_takeover_time(self, claimant_node: str) -> int:
        """Return the earliest time at which `claimant_node` may take over the lease."""
        if self.claim.released:
            return 0
        return self.expires_at + (0 if self.claim.hlc.n == claimant_node else LEASE_GRACE_MS + 1)


class LeaseIndex:
    """Tracks recent leases, and notifies listeners when one changes or expires."""

    def __init__(self, replica: Replica, journal: Journal, node_id: str, now: Clock) -> None:
        self.recent: dict[str, Lease] = {}
        self.unreleased: dict[str, Lease] = {}
        """The leases that may still be active."""
        self.on_change: list[Callable[[Lease], None]] = []
        self.on_expiry: list[Callable[[Lease], None]] = []
        self._replica = replica
        self._journal = journal
        self._node_id = node_id
        self._now = now
        self._expiries: list[tuple[int, str]] = []
        replica.watch_prefix(CLAIM_PREFIX, self._on_change)

    def load(self) -> None:
        self.recent.clear()
        self.unreleased.clear()
        self._expiries.clear()
        for _, _, cell in self._replica.iter_cells(CLAIM_PREFIX, active_at=self._now()):
            self._index_lease(Lease.from_op(cell.ops[0], self._now()))

    def get_active(self, task_id: str) -> Lease | None:
        lease = self.recent.get(task_id)
        return lease if lease and lease.is_held(self._now()) else None

    def list_active(self) -> list[Lease]:
        now = self._now()
        return [lease for lease in self.unreleased.values() if lease.is_held(now)]

    def get_claimable_time(self, task_id: str) -> int:
        lease = self.recent.get(task_id)
        return lease.get_takeover_time(self._node_id) if lease else 0

    def is_at_max_generation(self, task_id: str) -> bool:
        """Return whether `task_id` has reached the last generation that the wire format allows."""
        lease = self.recent.get(task_id)
        return lease is not None and lease.claim.gen >= MAX_GENERATION

    def compute_digest(self) -> str:
        return compute_claims_digest(
            (CLAIM_PREFIX + name, self.recent[name].claim) for name in sorted(self.recent)
        )

    def process_expiries(self) -> None:
        now = self._now()
        while self._expiries and self._expiries[0][0] <= now:
            expires_at, task_id = heapq.heappop(self._expiries)
            if (lease := self.unreleased.get(task_id)) and lease.expires_at == expires_at:
                del self.unreleased[task_id]
                for notify in self.on_expiry:
                    notify(lease)

    def remove_lease(self, task_id: str) -> None:
        self.recent.pop(task_id, None)
        self.unreleased.pop(task_id, None)

    def evict_old_leases(self) -> None:
        cutoff = self._now() - EVICT_AFTER
        self.recent = {name: lease for name, lease in self.recent.items() if lease.expires_at > cutoff}

    def _index_lease(self, lease: Lease) -> None:
        self.recent[lease.task_id] = lease
        if lease.claim.released:
            self.unreleased.pop(lease.task_id, None)
        else:
            self.unreleased[lease.task_id] = lease
            heapq.heappush(self._expiries, (lease.expires_at, lease.task_id))

    def _on_change(self, change: Change) -> None:
        now = self._now()
        lease, previous = (
            Lease.from_op(change.op, now),
            change.previous and Lease.from_op(change.previous, now),
        )
        self._index_lease(lease)
        claim, holder, task_id = lease.claim, lease.holder, lease.task_id
        is_renewal = (
            previous
            and previous.holder == holder
            and not previous.claim.released
            and claim.hlc.w < previous.expires_at
        )
        if claim.released:
            self._journal.append_entry(JournalEntry("release", holder, task_id=task_id))
        elif not is_renewal:
            claim_event = JournalEntry(
                "claim", holder, task_id=task_id, generation=claim.gen, expires=lease.expires_at
            )
            self._journal.append_entry(claim_event)
        for notify in self.on_change:
            notify(lease)
