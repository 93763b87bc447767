"""The briefing: the state that an agent with no prior context needs to resume, in under 2 KB."""

from collections.abc import Iterable

from covey.gdocs.steering import get_steering
from covey.git.checkout import ProjectId, matches_project
from covey.node.node import Node
from covey.node.tasks.models import Task
from covey.node.tasks.queue import Requester
from covey.operations.results import Briefing
from covey.protocol.canonical_json import encode_compact
from covey.protocol.labels import format_names
from covey.tools.call_context import UNTRUSTED_TEXT_NOTICE, Caller, Reply, format_count
from covey.tools.events import build_event_view
from covey.tools.pagination import truncate_text
from covey.tools.task_list import get_own_open_tasks
from covey.tools.task_views import build_summary_view

_SECTION_BUDGET_BYTES = 1_350
"""For the sections' lines. The rest of the 2 KB is for the header, the headings and the unread-message
notice.
"""
_MAX_ITEMS_PER_SECTION = 12


def build_briefing(node: Node, caller: Caller, project: ProjectId, *, has_hub: bool) -> Reply[Briefing]:
    """Return the briefing for `caller` in `project`, and record that its seat has seen it."""
    seat = node.agents.seats.known[caller.seat]
    backlog, own_tasks = node.tasks.backlog, get_own_open_tasks(node, caller)

    def get_project_tasks(ids: Iterable[str]) -> Iterable[Task]:
        tasks = map(backlog.recent.__getitem__, ids)
        return (task for task in tasks if matches_project(task.spec.project, project))

    closed_ids = (
        name for status, listing in backlog.by_status.items() if status != "open" for _, name in listing
    )
    finished = sorted(
        (t for t in get_project_tasks(closed_ids) if t.seq > seat.briefed_seq), key=lambda t: -t.seq
    )
    stuck = {
        task.id: reason
        for task in get_project_tasks(node.tasks.queue.ineligibility_reasons)
        if (reason := get_stuck_reason(node, task))
    }
    for audience, lane in node.tasks.queue.lanes.items():
        if audience.needs and not node.agents.registry.has_capable_agent(audience.needs):
            missing_needs = (
                f"needs {_quote_truncated(', '.join(audience.needs), 80)}, which no agent has announced"
            )
            stuck |= {task.id: missing_needs for task in get_project_tasks(name for _, _, name in lane)}
    questions = node.agents.inbox.list_open_questions(caller.seat)
    steering = get_steering(node)
    seat.briefed_seq = node.state.replica.last_seq
    node.agents.seats.save_seat(seat)

    result = Briefing(
        address=str(caller.actor),
        peers=len(node.replication.peer_manager.sessions),
        tasks=[build_summary_view(node, caller, task) for task in own_tasks[:_MAX_ITEMS_PER_SECTION]],
        questions=[
            build_event_view(seq, message, caller.page_bytes)
            for seq, message in questions[:_MAX_ITEMS_PER_SECTION]
        ],
        finished=[build_summary_view(node, caller, task) for task in finished[:_MAX_ITEMS_PER_SECTION]],
        stuck=dict(list(stuck.items())[:_MAX_ITEMS_PER_SECTION]),
        steering=steering.text if steering else "",
        steering_by=steering.author if steering and steering.text else "",
    )
    question_lines = (
        f"{q.address} corr={_quote_truncated(q.corr, 70)}: {_quote_truncated(q.text, 160)}"
        for q in result.questions
    )
    steering_line = f"{_quote_truncated(result.steering, 400, ' (more: pull_context)')}, {result.steering_by}"
    sections = [
        _Section("Steering", [steering_line], bool(result.steering), ""),
        _Section("Unanswered questions", question_lines, len(questions), "answer these, then announce again"),
        _Section(
            "Your tasks",
            (_format_own_task(node, task) for task in own_tasks),
            len(own_tasks),
            "list_tasks(mine=true)",
        ),
        _Section("Stuck", (f"{name}: {reason}" for name, reason in stuck.items()), len(stuck), "list_tasks"),
        _Section(
            "Finished since your last visit",
            map(_format_finished_task, finished),
            len(finished),
            "list_tasks(status=all)",
        ),
    ]
    requester = Requester(caller.actor, project, seat.profile.capabilities, checkout=caller.checkout)
    ready_count = sum(
        len(lane)
        for audience, lane in node.tasks.queue.lanes.items()
        if not audience.find_mismatch(requester)
    ) - len(node.tasks.scheduler.find_awaited_commits(requester))
    capabilities_text = (
        f", able to do {_quote_truncated(', '.join(requester.capabilities), 60)}"
        if requester.capabilities
        else ""
    )
    header = (
        f"You are {caller.actor}{capabilities_text} ({format_count(result.peers, 'peer node')} connected). "
        f"{format_count(node.tasks.backlog.count_tasks('open'), 'open task')}, {ready_count:,} ready for you."
    )
    if has_hub:
        header += " A hub is joined: list_tasks shows its tasks too, with any that you hold."
    body = _render_sections([section for section in sections if section.total])
    return Reply(result, f"{header} {UNTRUSTED_TEXT_NOTICE}" if body else header, data=body or None)


class _Section:
    def __init__(self, heading: str, lines: Iterable[str], total: int, more_hint: str) -> None:
        self.total = total
        self.included_lines: list[str] = []
        self.pending_lines = iter(lines)
        self._heading = heading
        self._more_hint = more_hint

    def __str__(self) -> str:
        omitted_count = self.total - len(self.included_lines)
        footer = [f"- {omitted_count:,} more: {self._more_hint}"] if omitted_count else []
        return "\n".join([f"{self._heading}:", *self.included_lines, *footer])


def _render_sections(sections: list[_Section]) -> str:
    """Fill `sections` round-robin, one line at a time, so that a long one cannot use the whole budget."""
    remaining_bytes, active_sections = _SECTION_BUDGET_BYTES, list(sections)
    while active_sections:
        section = active_sections.pop(0)
        line = next(section.pending_lines, None)
        if line is not None and (size := len(line.encode()) + 3) <= remaining_bytes:
            remaining_bytes -= size
            section.included_lines.append(f"- {line}")
            active_sections.append(section)
    return "\n".join(map(str, sections))


def _format_own_task(node: Node, task: Task) -> str:
    state = "you hold it" if node.tasks.leases.get_active(task.id) else "assigned to you"
    progress = f", progress {_quote_truncated(task.progress, 120)}" if task.progress else ""
    return (
        f"{task.id} {_quote_truncated(task.title, 60)}: {state}{', paused' if task.paused else ''}{progress}"
    )


def _format_finished_task(task: Task) -> str:
    if task.status == "done":
        return f"{task.id}: done by {task.completer and (task.completer.seat or task.completer.node)}"
    if task.successors:
        return f"{task.id}: replaced by {format_names(list(task.successors), 4)}"
    return f"{task.id}: {task.status}, {_quote_truncated(task.entry.last_error or '', 70)}"


def get_stuck_reason(node: Node, task: Task) -> str:
    """Return why the open `task` cannot start without intervention, or an empty string."""
    ineligibility_reason = node.tasks.queue.ineligibility_reasons.get(task.id)
    if ineligibility_reason in ("exhausted", "paused"):
        return "out of attempts" if ineligibility_reason == "exhausted" else "paused"
    if ineligibility_reason == "needs_input":
        return f"asks: {' '.join(task.pending_question.split())[:200]}"
    for name in (*node.tasks.backlog.get_blockers(task), *node.tasks.backlog.get_pending_fixes(task)):
        dep = node.tasks.backlog.get_task(name)
        if dep is None or dep.status != "open":
            return f"waits on {name}, which {'is ' + dep.status if dep else 'does not exist'}"
    # Two nodes can each add half of a cycle; at least one of its edges is then an amendment.
    if (
        ineligibility_reason == "blocked"
        and task.deps != tuple(task.entry.deps or ())
        and node.tasks.backlog.find_dependency_path(task.id, task.deps)
    ):
        return "its deps make a cycle"
    return ""


def _quote_truncated(text: str, max_bytes: int, truncation_suffix: str = "...") -> str:
    truncated = truncate_text(text, max_bytes)
    return encode_compact(truncated).decode() + (truncation_suffix if truncated != text else "")
