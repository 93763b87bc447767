"""Lays out the team overview on one screen. Colour marks only what is running or needs attention."""

import time
from collections.abc import Callable
from typing import NamedTuple

from covey.cli.attention import KIND_LABELS, describe_hub_problem, format_age, summarize_item
from covey.cli.commands.top.text import (
    Line,
    Span,
    fit_to_width,
    join_side_by_side,
    measure_width,
    render_table,
    sanitize_span,
)
from covey.operations.admin import PeerStatus
from covey.operations.overview import AgentRow, TaskRow, TeamView
from covey.protocol.identity import get_fingerprint
from covey.protocol.labels import format_unique_label
from covey.protocol.presence import WORKER_ROLE

_MIN_TWO_COLUMN_WIDTH = 120
_COLUMN_GAP = 4
_MIN_ID_LENGTH = 22
"""That of a part of a run, such as `swarm-0123abcd-part-01`."""
_MAX_DISPLAYED_PROBLEMS = 2
_STATE_MARKERS = {
    "running": Span("● ", "green"),
    "ready": Span("○ "),
    "waiting": Span("· ", "dim"),
    "stuck": Span("! ", "yellow"),
}
_AGENT_STYLES = {"working": "green", "waiting": "yellow", "offline": "yellow"}


class Panel(NamedTuple):
    """A titled table."""

    title: str
    summary: Line
    total: int
    get_rows: Callable[[int], list[list[Line]]]
    """The cells of at most that many rows."""
    empty_text: str = ""

    def render_lines(self, width: int, row_count: int) -> list[Line]:
        rows = self.get_rows(row_count)
        more = f" {self.total - len(rows):,} more" if self.total > len(rows) else ""
        heading = [
            Span(self.title, "bold"),
            *([Span("  "), *self.summary] if self.summary else []),
            Span(" "),
        ]
        rule = Span("─" * (width - measure_width(heading) - len(more)) + more, "dim")
        body = render_table(rows, width) if rows else [[Span(self.empty_text, "dim")]]
        return [fit_to_width([*heading, rule], width), *body[:row_count]]


class Screen:
    """The layout of one frame."""

    def __init__(self, view: TeamView, width: int, height: int) -> None:
        self._width = width
        self._header = _render_header(view, width)
        self._height = height
        work, feed = _build_work_panel(view, max(_MIN_ID_LENGTH, width // 5)), _build_events_panel(view)
        others = [
            panel
            for panel in (_build_agents_panel(view), _build_peers_panel(view), _build_leases_panel(view))
            if panel.total or panel.empty_text
        ]
        first_panels = [_build_attention_panel(view)] if view.attention else []
        if width >= _MIN_TWO_COLUMN_WIDTH:
            self._columns = [[*first_panels, work], [*others, feed]]
        else:
            self._columns = [[*first_panels, others[0], work, *others[1:], feed]]
        self._has_spacing = height >= (30 if len(self._columns) == 1 else 24)
        self._row_counts = {
            name: row_count
            for column in self._columns
            for name, row_count in self._allocate_rows(column).items()
        }

    @property
    def task_rows(self) -> int:
        """The number of tasks that fit. The node selects them, so that no branch is cut off at the screen's
        edge.
        """
        return max(1, self._row_counts["Work"])

    def render_lines(self) -> list[Line]:
        width = self._width
        if len(self._columns) == 1:
            body = self._render_column(self._columns[0], width)
        else:
            left = (width - _COLUMN_GAP) * 11 // 20
            sides = (
                self._render_column(self._columns[0], left),
                self._render_column(self._columns[1], width - _COLUMN_GAP - left),
            )
            body = join_side_by_side(*sides, left, _COLUMN_GAP)
        return [fit_to_width(line, width) for line in (self._header + body)[: self._height]]

    def _allocate_rows(self, column: list[Panel]) -> dict[str, int]:
        """Allocate rows round-robin until each panel has all that it needs. Busier panels get several per
        round.
        """
        remaining_rows = self._height - len(self._header) - len(column) * (1 + self._has_spacing)
        needed_rows = {
            panel.title: max(1, panel.total or len(panel.get_rows(self._height))) for panel in column
        }
        row_counts, round_order = (
            dict.fromkeys(needed_rows, 0),
            [*needed_rows, *["Needs you", "Work", "Agents", "Work"] * 3, "Events"],
        )
        while remaining_rows > 0 and row_counts != needed_rows:
            for title in round_order:
                if remaining_rows > 0 and row_counts.get(title, 0) < needed_rows.get(title, 0):
                    row_counts[title] += 1
                    remaining_rows -= 1
        return row_counts

    def _render_column(self, column: list[Panel], width: int) -> list[Line]:
        gap: list[Line] = [[]] if self._has_spacing else []
        return [
            line
            for panel in column
            for line in gap + panel.render_lines(width, self._row_counts[panel.title])
        ]


def _render_header(view: TeamView, width: int) -> list[Line]:
    key_count = view.status.keys
    clock = Span(" " + _format_time(view.now), "dim")
    name = [
        Span("covey", "bold"),
        Span(" on "),
        sanitize_span(view.label),
        Span(f"  {key_count:,} shared key" + "s" * (key_count != 1), "dim"),
    ]
    lines = [[*fit_to_width(name, width - len(clock.text)), clock]]
    if view.steering:
        trust_label = [] if view.steering_is_trusted else [Span("(unverified) ", "yellow")]
        lines.append([Span("Steering  ", "bold"), *trust_label, sanitize_span(view.steering, "cyan")])
    problems = [
        problem
        for problem in view.status.problems
        if not view.hub.error_message or view.hub.error_message not in problem
    ]
    problems[:0] = filter(None, [describe_hub_problem(view.hub)])
    return lines + [[sanitize_span(f"! {each}", "yellow")] for each in problems[:_MAX_DISPLAYED_PROBLEMS]]


def _build_attention_panel(view: TeamView) -> Panel:
    rows = [
        [
            [sanitize_span(item.name)],
            [Span(KIND_LABELS[item.kind], "red" if item.kind == "failure" else "yellow")],
            [Span(format_age(view.now - item.since).rjust(3), "dim")],
            [sanitize_span(summarize_item(item))],
        ]
        for item in view.attention
    ]
    summary = [Span("covey task show ID", "dim")] if any(item.task_id for item in view.attention) else []
    return Panel("Needs you", summary, view.attention_count, lambda limit: rows[:limit])


def _build_work_panel(view: TeamView, max_id_length: int) -> Panel:
    summary = []
    for state, count in view.counts.items():
        if count and state != "cancelled":
            style = {"running": "green", "stuck": "yellow", "failed": "yellow", "done": "dim"}.get(state, "")
            summary += [Span(f"{count:,} {state}", style), Span(", ", "dim")]
    rows = [
        _render_task_cells(task, branch, max_id_length)
        for task, branch in zip(view.tasks, _render_tree_prefixes(view.tasks), strict=True)
    ]
    hint = 'Nothing is open. Add a task with `covey task add "TITLE"`.'
    return Panel("Work", summary[:-1], view.open_count, lambda limit: rows[:limit], hint)


def _render_tree_prefixes(tasks: list[TaskRow]) -> list[str]:
    """Return the tree prefix of each row. Scanning upward, a level is open once it has had a row."""
    branches: list[str] = []
    open_levels: set[int] = set()
    for task in reversed(tasks):
        trunk = "".join("│ " if level in open_levels else "  " for level in range(1, task.depth))
        branches.append(trunk + ("├─" if task.depth in open_levels else "└─") if task.depth else "")
        open_levels = {level for level in open_levels if level < task.depth} | {task.depth}
    return branches[::-1]


def _render_task_cells(task: TaskRow, branch: str, max_id_length: int) -> list[Line]:
    marker = _STATE_MARKERS[task.state]
    remarks = [
        task.remark,
        f"also after {', '.join(task.also_after)}" if task.also_after and task.state != "stuck" else "",
        f"{task.hidden_dependents:,} more after it" if task.hidden_dependents else "",
    ]
    return [
        [Span(branch, "dim"), marker, sanitize_span(_shorten_id(task.id, max_id_length))],
        [sanitize_span(task.title, "dim" if task.state == "waiting" else "")],
        [sanitize_span("; ".join(filter(None, remarks)), marker.style or "dim")],
    ]


def _shorten_id(task_id: str, max_length: int) -> str:
    """Omit the middle, because imported ids share a prefix."""
    if len(task_id) <= max_length:
        return task_id
    return f"{task_id[: (max_length - 1) // 2]}…{task_id[-(max_length // 2) :]}"


def _build_agents_panel(view: TeamView) -> Panel:
    rows = [
        [
            [sanitize_span(agent.name)],
            [sanitize_span((agent.role == WORKER_ROLE and agent.model) or agent.role, "dim")],
            [sanitize_span(agent.status, _AGENT_STYLES.get(agent.status, "dim"))],
            _render_agent_activity(agent),
            [Span(f"{agent.unread:,} unread" if agent.unread else "", "dim")],
        ]
        for agent in view.agents
    ]
    summary = [Span(f"{view.live_agents:,} live")] if view.live_agents else []
    hint = "None is attached. `covey connect` shows how."
    return Panel("Agents", summary, max(len(rows), view.live_agents), lambda limit: rows[:limit], hint)


def _render_agent_activity(agent: AgentRow) -> Line:
    if agent.waiting_for:
        return [sanitize_span(f"for {agent.waiting_for}", "yellow")]
    return [sanitize_span(", ".join(agent.holds)) if agent.holds else sanitize_span(agent.note, "dim")]


def _build_peers_panel(view: TeamView) -> Panel:
    peers = sorted(view.status.peers, key=lambda peer: (peer.connected, peer.label))
    summary = [Span(f"{sum(peer.connected for peer in peers)} of {len(peers)} connected")]
    labels = [view.label, *(peer.label for peer in peers)]
    rows = [
        _render_peer_cells(peer, format_unique_label(peer.label, get_fingerprint(peer.pubkey), labels))
        for peer in peers
    ]
    return Panel("Peers", summary, len(peers), lambda limit: rows[:limit])


def _render_peer_cells(peer: PeerStatus, name: str) -> list[Line]:
    if not peer.connected:
        return [[sanitize_span(name)], [Span("not connected: see `covey doctor`", "yellow")]]
    latency = "P2PA" if peer.runs == "P2PA" else f"{peer.round_trip_ms:,} ms"
    return [[sanitize_span(name)], [sanitize_span(f"{peer.transport}, {latency}", "dim")]]


def _build_leases_panel(view: TeamView) -> Panel:
    rows = [
        [
            [Span("files " if lease.is_files else "", "dim"), sanitize_span(lease.what)],
            [sanitize_span(lease.holder)],
            [Span(f"{lease.remaining_ms // 60_000}:{lease.remaining_ms // 1000 % 60:02} left", "dim")],
        ]
        for lease in view.leases
    ]
    return Panel("Leases", [], view.lease_count, lambda limit: rows[:limit])


def _build_events_panel(view: TeamView) -> Panel:
    rows = [
        [
            [
                Span(f"{_format_time(event.at)}  ", "dim"),
                sanitize_span(event.who),
                Span(f" {event.verb} ", "yellow" if event.is_error else "dim"),
                sanitize_span(event.what),
            ]
        ]
        for event in reversed(view.feed)
    ]
    return Panel("Events", [], 0, lambda limit: rows[:limit], "None yet.")


def _format_time(timestamp_ms: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(timestamp_ms / 1000))
