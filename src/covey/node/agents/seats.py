"""Seats: the named identities under which local agents act. A seat outlives the process attached to it."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from typing import Literal

import msgspec

from covey.config.node_settings import NodeSettings
from covey.errors import CoveyError
from covey.node.clock import UptimeClock
from covey.node.state.replica import Clock
from covey.node.storage.database import Store
from covey.protocol.canonical_json import compute_short_hash, encode_compact, parse_json_as
from covey.protocol.hlc import DAY_MS, MINUTE_MS, SECOND_MS
from covey.protocol.presence import STALE_AFTER_MS, Activity, AgentProfile, validate_profile
from covey.protocol.supervision import InstructionTiming
from covey.protocol.validation import SEAT_PATTERN

UNANNOUNCED_PROFILE = AgentProfile(role="unannounced", status="idle")
SEAT_RETENTION = 30 * DAY_MS
_MAX_THREADS = 16
# How long an MCP proxy has to reattach after the node restarts.
_REATTACH_TIMEOUT = 5 * SECOND_MS

SeatLiveness = Literal["keeps", "idle", "died", "absent"]
"""Whether a seat keeps its leases. `died` applies only to a seat that detached since the node started."""


class Attachment(msgspec.Struct, frozen=True):
    """A process that occupies a seat for as long as it stays connected."""

    pid: int = 0
    working_directory: str = ""
    is_worker: bool = False
    client: str = ""
    """The name reported by its MCP client."""
    mail_in_flight: set[int] = set()
    """Sequence numbers of mail being delivered to this agent, in a tool result or through a hook."""


class Supervision(msgspec.Struct, frozen=True):
    """The task that a worker's AI agent is running, and the ids of the updates that the agent has."""

    task_id: str
    timing: InstructionTiming
    known_ids: tuple[str, ...]


class Seat(msgspec.Struct):
    """The persisted state of a seat."""

    name: str
    origin: str = ""
    """The client and checkout from which an automatic name was generated."""
    profile: AgentProfile = UNANNOUNCED_PROFILE
    announced_at: int = 0
    seen_at: int = 0
    briefed_seq: int = 0
    occupant_pid: int = 0
    """Persists across a node restart, so that the same process can reattach to its seat."""
    threads: tuple[str, ...] = ()
    """The occupant's latest conversations, if its client names them: one client process may hold many."""
    supervision: Supervision | None = None
    activity: Activity | None = None


class SeatManager:
    """Allocates seat names and tracks the process attached to each seat."""

    def __init__(
        self,
        store: Store,
        settings: NodeSettings,
        now: Clock,
        clock: UptimeClock,
        is_running: Callable[[int], bool],
    ) -> None:
        self.known: dict[str, Seat] = {}
        self.attached: dict[str, Attachment] = {}
        self.wait_details: dict[str, str] = {}
        """The call or question with which a seat's client waits for its user. It is not replicated."""
        self.on_attach: list[Callable[[str], None]] = []
        self.on_change: list[Callable[[], None]] = []
        self._store = store
        self._settings = settings
        self._now = now
        self._is_running = is_running
        # The times below are uptimes, so that sleep does not count as idleness or absence.
        self._get_uptime = clock.get_uptime_ms
        self._active_at: dict[str, int] = {}
        self._detachments: dict[str, tuple[int, bool]] = {}
        self._present_until: dict[str, int] = {}

    def load(self) -> None:
        seats = (parse_json_as(body, Seat) for (body,) in self._store.read("SELECT body FROM seats"))
        recent = {seat.name: seat for seat in seats if seat.seen_at > self._now() - SEAT_RETENTION}
        self.known = {name: self.known[name] for name in self.attached} | recent

    def generate_name(self, client: str, checkout: str) -> str:
        """Return the automatic seat name of `client` in `checkout`.

        Checkouts with the same directory name get different seat names.
        """
        origin = f"{client}\n{checkout}"
        directory_name = checkout.replace("\\", "/").rstrip("/").rpartition("/")[2]
        program = _slugify(client).removesuffix("-mcp-client")
        name = "-".join(filter(None, [program[:18] or "agent", _slugify(directory_name)[:20]]))
        if name in self.known and self.known[name].origin not in ("", origin):
            name = f"{name}-{compute_short_hash(origin.encode(errors='replace'))[:4]}"
        if name not in self.known:
            self.known[name] = Seat(name, origin)
        return name

    def attach_seat(self, requested_name: str, attachment: Attachment) -> Seat:
        """Attach to the seat `requested_name`, or to a numbered variant if that one is occupied."""
        numbered_names = (f"{requested_name[:43]}-{number}" for number in itertools.count(2))
        name = next(
            n for n in itertools.chain([requested_name], numbered_names) if self._is_free(n, attachment.pid)
        )
        seat = self.known.setdefault(name, Seat(name))
        self.attached[name], self._active_at[name] = attachment, self._get_uptime()
        if seat.occupant_pid != attachment.pid:
            seat.threads, seat.supervision, seat.activity = (), None, None
        seat.occupant_pid, seat.seen_at = attachment.pid, self._now()
        self._save_and_notify(seat)
        for notify in self.on_attach:
            notify(name)
        return seat

    def detach_seat(self, name: str) -> None:
        self._detachments[name] = self._get_uptime(), self.attached.pop(name).is_worker
        self._present_until.pop(name, None)
        self.known[name].occupant_pid, self.known[name].supervision = 0, None
        self.known[name].activity = None
        self.wait_details.pop(name, None)
        self._save_and_notify(self.known[name])

    def record_activity(self, name: str) -> Seat:
        """Update the seat's `seen_at`. A seat that acts without attaching is registered, so mail can be
        queued for it.
        """
        seat = self.known.setdefault(name, Seat(name))
        last_seen_at, seat.seen_at = seat.seen_at, self._now()
        self._active_at[name] = self._get_uptime()
        if not last_seen_at:
            self._save_and_notify(seat)
        elif seat.seen_at // MINUTE_MS != last_seen_at // MINUTE_MS:
            self.save_seat(seat)
        return seat

    def set_working_directory(self, name: str, directory: str) -> None:
        self.attached[name] = msgspec.structs.replace(self.attached[name], working_directory=directory)

    def record_thread(self, name: str, thread: str) -> None:
        seat = self.known[name]
        if thread not in seat.threads:
            seat.threads = (thread, *seat.threads)[:_MAX_THREADS]
            self.save_seat(seat)

    def has_pending_reattach(self) -> bool:
        """Return whether a process that was attached before the node restarted may be about to reattach."""
        return self._get_uptime() < _REATTACH_TIMEOUT and any(
            seat.occupant_pid and name not in self.attached and self._is_running(seat.occupant_pid)
            for name, seat in self.known.items()
        )

    def set_profile(self, name: str, profile: AgentProfile) -> None:
        validate_profile(profile)
        seat = self.known[name]
        seat.profile, seat.announced_at = profile, self._now()
        if name not in self.attached:
            self._present_until[name] = self._get_uptime() + STALE_AFTER_MS
        self._save_and_notify(seat)

    def set_supervision(self, name: str, supervision: Supervision | None) -> None:
        if (seat := self.known[name]).supervision != supervision:
            seat.supervision = supervision
            self._save_and_notify(seat)

    def set_activity(self, name: str, activity: Activity | None, detail: str = "") -> None:
        self.wait_details[name] = detail
        if (seat := self.known[name]).activity != activity:
            seat.activity = activity
            self._save_and_notify(seat)

    def list_supervised_seats(self) -> list[str]:
        """Return the seats in which a worker's AI agent is running a task."""
        return [
            name for name, each in self.attached.items() if each.is_worker and self.known[name].supervision
        ]

    def is_present(self, name: str) -> bool:
        return name in self.attached or self._present_until.get(name, 0) > self._get_uptime()

    def get_liveness(self, name: str) -> SeatLiveness:
        uptime, grace = self._get_uptime(), self._settings.lease_grace_seconds * SECOND_MS
        if name in self.attached:
            # A worker never becomes idle: its command can run for hours without a tool call.
            idle_timeout = self._settings.lease_idle_seconds * SECOND_MS
            is_active = self.attached[name].is_worker or uptime - self._active_at[name] < idle_timeout
            return "keeps" if is_active else "idle"
        if name in self._detachments:
            detached_at, was_worker = self._detachments[name]
            return "died" if was_worker or uptime - detached_at >= grace else "keeps"
        return "absent" if uptime >= max(grace, _REATTACH_TIMEOUT) else "keeps"

    def save_seat(self, seat: Seat) -> None:
        self._store.write_lazily(
            "INSERT OR REPLACE INTO seats VALUES (?, ?)", seat.name, encode_compact(seat)
        )

    def _save_and_notify(self, seat: Seat) -> None:
        self.save_seat(seat)
        for notify in self.on_change:
            notify()

    def _is_free(self, name: str, pid: int) -> bool:
        if name in self.attached:
            return False
        occupant = self.known[name].occupant_pid if name in self.known else 0
        may_reattach = self._get_uptime() < _REATTACH_TIMEOUT and occupant not in (0, pid)
        return not (may_reattach and self._is_running(occupant))


def normalize_seat_name(raw_name: str) -> str:
    """Return `raw_name` in the canonical form that addresses use."""
    name = _slugify(raw_name)
    if not SEAT_PATTERN.fullmatch(name):
        raise CoveyError(
            f"{raw_name[:80]!r} cannot name an agent.",
            code="invalid_argument",
            hint="Use 1 to 48 of a-z 0-9 . _ - only.",
        )
    return name


def _slugify(text: str) -> str:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.sub(r"[^a-z0-9._-]+", "-", unaccented.lower()).strip("-._")
