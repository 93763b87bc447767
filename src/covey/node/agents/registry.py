"""The agents of every node, read from their presence records, and publication of this node's record."""

from collections.abc import Iterable

import msgspec
from msgspec import UNSET

from covey.node.agents.seats import UNANNOUNCED_PROFILE, Seat, SeatManager
from covey.node.clock import UptimeClock
from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Change, Clock, Replica
from covey.protocol.canonical_json import encode_compact
from covey.protocol.crdt.cell import Cell
from covey.protocol.hlc import MINUTE_MS, format_iso
from covey.protocol.ops import PRESENCE_PREFIX, Actor, ValueEntry
from covey.protocol.presence import STALE_AFTER_MS, AgentProfile, PresenceRecord, parse_presence_record

PRESENCE_REFRESH_INTERVAL = 2 * MINUTE_MS
_REFRESH_DELAY_AFTER_JUMP = MINUTE_MS // 2
# Leaves space in one entry for the presence record's own fields.
_MAX_PROFILES_BYTES = 56_000


class AgentInfo(msgspec.Struct, frozen=True):
    """An agent's profile, with the milliseconds since its node was last seen."""

    actor: Actor
    profile: AgentProfile
    age: int
    live: bool


class AgentRegistry:
    """An index of the replicated presence records."""

    def __init__(
        self,
        replica: Replica,
        journal: Journal,
        seats: SeatManager,
        node_id: str,
        now: Clock,
        clock: UptimeClock,
    ) -> None:
        self._replica = replica
        self._journal = journal
        self._seats = seats
        self._node_id = node_id
        self._now = now
        self._presence_records: dict[str, PresenceRecord] = {}
        self._last_seen_at: dict[str, int] = {}
        self._clock = clock
        self._refresh_due_at = 0
        """An uptime, so that a brief clock jump does not stamp the presence record."""
        clock.on_jump.append(self._on_clock_jump)
        replica.watch_prefix("", self._on_change)
        seats.on_change.append(self.publish_presence)

    def load(self) -> None:
        self._presence_records.clear()
        for key, _, cell in self._replica.iter_cells(PRESENCE_PREFIX):
            self._load_presence(key.removeprefix(PRESENCE_PREFIX), cell)

    def list_agents(self) -> list[AgentInfo]:
        return [agent for node in self._presence_records for agent in self.list_node_agents(node)]

    def list_visible_agents(self) -> list[AgentInfo]:
        """Return all agents except offline ones that never announced, which are only addressable."""
        return [
            agent
            for agent in self.list_agents()
            if agent.live or agent.profile.role != UNANNOUNCED_PROFILE.role
        ]

    def list_node_agents(self, node: str) -> list[AgentInfo]:
        seats = _get_profiles(self._presence_records.get(node))
        return [self._build_agent_info(Actor(node, seat), profile) for seat, profile in seats.items()]

    def get_agent(self, actor: Actor) -> AgentInfo | None:
        profile = _get_profiles(self._presence_records.get(actor.node)).get(actor.seat)
        return self._build_agent_info(actor, profile) if profile else None

    def has_capable_agent(self, needs: Iterable[str]) -> bool:
        """Return whether a single known agent, live or not, has announced every capability in `needs`."""
        return any(has_capabilities(agent.profile.capabilities, needs) for agent in self.list_agents())

    def get_live_nodes(self) -> set[str]:
        fresh = (node for node in self._presence_records if self._compute_age(node) <= STALE_AFTER_MS)
        return {node for node in fresh if self._presence_records[node].status != "offline"}

    def record_activity(self, node: str, timestamp: int) -> None:
        # Capped at the current time, so that a presence record dated in the future does not stay live.
        self._last_seen_at[node] = max(self._last_seen_at.get(node, 0), min(timestamp, self._now()))

    def publish_presence(self, *, leaving: bool = False) -> None:
        """Write this node's presence record if it has changed or would soon be stale.

        With `leaving`, every seat is published as offline.
        """
        seats, current = self._build_local_profiles(leaving), self._presence_records.get(self._node_id)
        if not seats:
            return
        primary_profile = msgspec.structs.replace(next(iter(seats.values())), activity=UNSET)
        is_due = primary_profile.status != "offline" and self._clock.get_uptime_ms() >= self._refresh_due_at
        if (
            is_due
            or current is None
            or current.seats != seats
            or _get_primary_profile(current) != primary_profile
        ):
            presence_record = PresenceRecord(
                **msgspec.structs.asdict(primary_profile), at=format_iso(self._now()), seats=seats
            )
            self._replica.put_record(PRESENCE_PREFIX + self._node_id, presence_record)
            self._refresh_due_at = self._clock.get_uptime_ms() + PRESENCE_REFRESH_INTERVAL

    def _on_clock_jump(self, _jump_ms: int) -> None:
        now = self._now()
        self._last_seen_at = {node: min(seen_at, now) for node, seen_at in self._last_seen_at.items()}
        self._refresh_due_at = self._clock.get_uptime_ms() + _REFRESH_DELAY_AFTER_JUMP

    def _build_local_profiles(self, leaving: bool) -> dict[str, AgentProfile]:
        """Return the local seats' profiles. The first one represents the node to P2PA peers."""
        profiles = [
            (
                seat,
                _build_live_profile(seat)
                if not leaving and self._seats.is_present(name)
                else _mark_offline(seat.profile),
            )
            for name, seat in self._seats.known.items()
            if seat.seen_at
        ]
        profiles.sort(key=lambda pair: (pair[1].status == "offline", -pair[0].announced_at, -pair[0].seen_at))
        selected, remaining_bytes = {}, _MAX_PROFILES_BYTES
        for seat, profile in profiles:
            if (remaining_bytes := remaining_bytes - len(encode_compact(profile)) - len(seat.name) - 4) >= 0:
                selected[seat.name] = profile
        return selected

    def _build_agent_info(self, actor: Actor, profile: AgentProfile) -> AgentInfo:
        age = self._compute_age(actor.node)
        return AgentInfo(actor, profile, age, profile.status != "offline" and age <= STALE_AFTER_MS)

    def _compute_age(self, node: str) -> int:
        return 0 if node == self._node_id else max(0, self._now() - self._last_seen_at.get(node, 0))

    def _load_presence(self, node: str, cell: Cell) -> None:
        entry = cell.entry
        if (
            isinstance(entry, ValueEntry)
            and not entry.deleted
            and (presence_record := parse_presence_record(entry.value))
        ):
            self._presence_records[node] = presence_record
            self.record_activity(node, entry.hlc.w)
        else:
            self._presence_records.pop(node, None)

    def _on_change(self, change: Change) -> None:
        node = change.op.entry.hlc.n
        if change.source is not None and node in self._presence_records:
            self.record_activity(node, change.op.entry.hlc.w)
        if not change.op.key.startswith(PRESENCE_PREFIX):
            return
        previous_profiles = _get_profiles(self._presence_records.get(node))
        self._load_presence(node, change.cell)
        for seat, profile in _get_profiles(self._presence_records.get(node)).items():
            previous = previous_profiles.get(seat)
            # A change of the timing or the activity alone is not an event.
            previous = previous and msgspec.structs.replace(
                previous, instruction_timing=profile.instruction_timing, activity=profile.activity
            )
            if profile != previous and profile.role != UNANNOUNCED_PROFILE.role:
                task, actor = profile.task or "", Actor(node, seat)
                self._journal.append_entry(
                    JournalEntry("presence", actor, role=profile.role, status=profile.status, task_id=task)
                )


def has_capabilities(capabilities: Iterable[str], needs: Iterable[str]) -> bool:
    """Return whether `capabilities` includes all of `needs`.

    Case is ignored: one model writes `Python` where another writes `python`.
    """
    return {need.casefold() for need in needs} <= {capability.casefold() for capability in capabilities}


def _get_profiles(presence_record: PresenceRecord | None) -> dict[str, AgentProfile]:
    if presence_record is None:
        return {}
    return presence_record.seats or {"": _get_primary_profile(presence_record)}


def _get_primary_profile(presence_record: PresenceRecord) -> AgentProfile:
    return AgentProfile(**{name: getattr(presence_record, name) for name in AgentProfile.__struct_fields__})


def _build_live_profile(seat: Seat) -> AgentProfile:
    timing = seat.supervision.timing if seat.supervision else UNSET
    return msgspec.structs.replace(seat.profile, instruction_timing=timing, activity=seat.activity or UNSET)


def _mark_offline(profile: AgentProfile) -> AgentProfile:
    return msgspec.structs.replace(profile, status="offline")
