"""Builds the view that `covey top` displays. It is computed only on request."""

import heapq
from collections import Counter

from msgspec.structs import replace

from covey.daemon.context import ServiceContext
from covey.daemon.overview.backlog_items import shorten_note
from covey.daemon.overview.hub_items import count_hub_work
from covey.daemon.overview.names import Names
from covey.daemon.overview.task_tree import ROW_STATES, TaskTree, build_hub_rows
from covey.daemon.overview.work_index import WorkIndex
from covey.gdocs.steering import get_steering
from covey.node.state.journal import JournalEntry, read_entries_after
from covey.node.tasks.leases import Lease
from covey.operations.overview import AgentRow, FeedRow, GetOverview, LeaseRow, TeamView
from covey.operations.work import AgentSummary, AttentionItem, Listing, WorkItem

_MAX_TEXT_LENGTH = 300
_MAX_LEASES_PER_AGENT = 4

# The omitted event kinds either duplicate one of these or are internal.
_EVENT_VERBS = {
    "state": "set",
    "claim": "took",
    "presence": "is",
    "task": "added",
    "task_updated": "edited",
    "task_done": "finished",
    "task_failed": "failed",
    "task_abandoned": "lost",
    "files_reserved": "reserved",
    "files_released": "released",
    "files_conflict": "clashed on",
    "message": "said",
    "message_expired": "gave up on",
    "rejected": "was refused",
}
_MESSAGE_VERBS = {"ask": "asked", "reply": "answered"}
_ERROR_VERBS = ("failed", "lost", "clashed on", "gave up on", "was refused", "put back")


class OverviewBuilder:
    """Builds a `TeamView` of the agents, tasks, leases and recent events."""

    def __init__(self, context: ServiceContext, index: WorkIndex) -> None:
        self._node, self._admin, self._index = context.node, context.admin, index
        self._tree = TaskTree(context.node, index)
        self._names = Names(context.node)

    def build_view(
        self,
        call: GetOverview,
        listing: Listing,
        names: Names,
        hub_items: list[WorkItem],
        attention: list[AttentionItem],
        agents: list[AgentSummary],
    ) -> TeamView:
        node, self._names, steering = self._node, names, get_steering(self._node)
        leases, lease_count = self._build_lease_rows(node.tasks.leases.list_active(), call.rows)
        agent_rows = [_build_agent_row(agent) for agent in agents if agent.state != "offline" or agent.holds]
        hub_rows, backlog_count = (
            build_hub_rows(hub_items),
            sum(self._index.count_tasks(state, only_open=True) for state in ROW_STATES),
        )
        tasks = hub_rows[: max(call.task_rows - backlog_count, (call.task_rows + 1) // 2)]
        if len(tasks) < call.task_rows:
            tasks += self._tree.build_rows(names, call.task_rows - len(tasks))
        return TeamView(
            label=names.own_label,
            now=listing.now,
            status=self._admin.get_status(),
            hub=listing.hub,
            steering=steering.text[:_MAX_TEXT_LENGTH] if steering else "",
            steering_is_trusted=bool(steering and steering.is_trusted),
            attention=[replace(item, text=shorten_note(item.text)) for item in attention[: call.rows]],
            attention_count=len(attention),
            counts=self._count_work(hub_items),
            agents=agent_rows[: call.rows],
            live_agents=sum(agent.status != "offline" for agent in agent_rows),
            tasks=tasks,
            open_count=backlog_count + len(hub_rows),
            leases=leases,
            lease_count=lease_count,
            feed=self._build_feed_rows(call.rows),
        )

    def _count_work(self, hub_items: list[WorkItem]) -> dict[str, int]:
        counts, hub_counts = Counter[str](), count_hub_work(hub_items)
        for state, row_state in ROW_STATES.items():
            counts[row_state] += self._index.count_tasks(state, only_open=True) + hub_counts[state]
        counts["failed"] = self._index.count_tasks("failed") + hub_counts["failed"]
        for status in ("done", "cancelled"):
            counts[status] = self._node.tasks.backlog.count_tasks(status) + hub_counts[status]
        return dict(counts)

    def _build_lease_rows(self, active_leases: list[Lease], limit: int) -> tuple[list[LeaseRow], int]:
        """Return up to `limit` rows and the total count. Task leases come last, since the backlog also shows
        them.
        """
        node, now = self._node, self._node.now()
        reservations = [
            reservation
            for reservation in node.reservations.index.by_key.values()
            if reservation.is_active(now)
        ]
        rows = [
            LeaseRow(
                what=" ".join(reservation.record.patterns)[:_MAX_TEXT_LENGTH],
                holder=self._names.format_actor(reservation.holder),
                remaining_ms=reservation.record.until - now,
                is_files=True,
            )
            for reservation in heapq.nsmallest(
                limit, reservations, key=lambda reservation: reservation.record.patterns
            )
        ]
        rows += [
            LeaseRow(
                what=lease.task_id,
                holder=self._names.format_actor(lease.holder),
                remaining_ms=lease.expires_at - now,
            )
            for lease in heapq.nsmallest(
                limit, active_leases, key=lambda e: (e.task_id in node.tasks.backlog.recent, e.task_id)
            )
        ]
        return rows[:limit], len(reservations) + len(active_leases)

    def _build_feed_rows(self, limit: int) -> list[FeedRow]:
        scan_count = limit * 4
        entries = read_entries_after(
            self._node.store, self._node.state.journal.last_seq - scan_count, scan_count
        )
        events = [event for _, event in entries if event.kind in _EVENT_VERBS]
        return [self._build_feed_row(event) for event in events[-limit:]]

    def _build_feed_row(self, event: JournalEntry) -> FeedRow:
        verb, actor, text = _EVENT_VERBS[event.kind], event.actor or event.other, event.text
        match event.kind:
            case "presence":
                detail = f"{event.status} ({event.role})"
            case "message":
                verb, detail = _MESSAGE_VERBS.get(event.intent, verb), f"“{text}”"
            case "task_failed" if event.status == "cancelled":
                verb, detail = "cancelled", event.task_id
            case "task" if event.attempts:
                verb, detail = "put back", f"{event.task_id} after attempt {event.attempts}"
            case "task_updated":
                detail = f"{event.task_id}: {', '.join(event.keys)}"
            case "state" | "files_reserved" | "files_released" | "files_conflict":
                detail = ", ".join(event.keys)
            case _:
                detail = ": ".join(filter(None, [event.task_id, text]))
        actor_name = self._names.format_actor(actor) if actor else ""
        return FeedRow(
            at=event.at,
            who=actor_name,
            verb=verb,
            what=detail[:_MAX_TEXT_LENGTH],
            is_error=verb in _ERROR_VERBS,
        )


def _build_agent_row(agent: AgentSummary) -> AgentRow:
    return AgentRow(
        name=agent.name,
        role=agent.role,
        model=agent.model,
        status=agent.state,
        waiting_for=shorten_note(agent.waiting_for),
        holds=agent.holds[:_MAX_LEASES_PER_AGENT],
        note=agent.note,
        unread=agent.unread_count,
    )
