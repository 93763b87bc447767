"""Team membership and role suggestions for runs that the hub coordinates.

Callers that change a team must hold the run's lock.
"""

from collections.abc import Sequence

from covey.hub import events
from covey.hub.collaboration import traces
from covey.hub.conversions import HOUR
from covey.hub.core import event_log, jobs, matching
from covey.hub.db.tables import (
    Assignment,
    Job,
    Member,
    Node,
    Run,
    Task,
    assignments,
    members,
    nodes,
    runs,
    tasks,
)
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import registration
from covey.hub.modes.registry import get_mode
from covey.hub.runs import roster
from covey.hub.runs.lifecycle import ACTIVE_STATES
from covey.hubclient.teamwork import SuggestedRole

ORCHESTRATOR = "orchestrator"
_MAX_IDLE_MS = 2 * HOUR


def is_live(run: Run) -> bool:
    return run.status in ("running", "awaiting_acceptance")


def notify_team(
    tx: Transaction, run: Run, event: events.TeamEvent, exclude_node_id: str | None = None
) -> None:
    """Emit `event` to every active member of `run` except `exclude_node_id`."""
    for member in roster.list_members(tx, run):
        if member.node_id != exclude_node_id:
            event_log.emit_event(tx, member.node_id, event)


def build_run_ids(run: Run) -> events.TeamIds:
    """Return the id of `run` under each key that clients use for it."""
    run_ids = events.TeamIds(task_id=run.id, team_id=run.id)
    if id_field := get_mode(run).id_field:
        run_ids[id_field] = run.id
    return run_ids


def add_assignee(tx: Transaction, run: Run, task: Task, assignment: Assignment) -> None:
    """Add the assignee of `task` to the team. A session's planner, aggregator and summariser do not join."""
    if get_mode(run).membership == "open" and not task.thinking:
        mark_active(tx, join_team(tx, run, assignment.node_id, "participant"))
        jobs.schedule_job(tx, "session_nudge", assignment.id, tx.now + _get_idle_timeout(run))
    elif get_mode(run).membership == "assignees":
        join_team(tx, run, assignment.node_id, task.role)


def join_team(tx: Transaction, run: Run, node_id: str, role: str) -> Member:
    team = roster.list_members(tx, run)
    if existing := next((member for member in team if member.node_id == node_id), None):
        return existing
    if roster.is_full(run, len(team)):
        raise ApiError(
            409,
            "session_full",
            "The session has reached its max_participants.",
            "Claim a task of another run.",
        )
    member = Member(run.id, node_id, role, tx.now, tx.now)
    if not members.insert_if_absent(tx, member):
        members.update_row(tx, member, active=True, role=role)
    team_formed = events.TeamFormed(node_id, role, **build_run_ids(run))
    event = events.MemberJoined(node_id, role, **build_run_ids(run)) if team else team_formed
    for stream in (run.id, *(other.node_id for other in team)):
        event_log.emit_event(tx, stream, event)
    event_log.emit_event(tx, node_id, team_formed)
    if get_mode(run).membership == "open":
        _appoint_orchestrator(tx, run, [*team, member])
    return member


def leave_team(tx: Transaction, run: Run, member: Member) -> None:
    members.update_row(tx, member, active=False)
    notify_team(tx, run, events.MemberLeft(member.node_id, **build_run_ids(run)))
    _appoint_orchestrator(tx, run, roster.list_members(tx, run))


def dissolve_team(tx: Transaction, run: Run) -> None:
    """Notify the team that `run` has ended. Its members keep read access."""
    if get_mode(run).membership != "none" and roster.list_members(tx, run):
        event_log.emit_event(tx, run.id, events.TeamDissolved(**build_run_ids(run)))
        notify_team(tx, run, events.TeamDissolved(run.status, **build_run_ids(run)))


def invite_nodes(tx: Transaction, run: Run, root: Task, node_ids: Sequence[str]) -> None:
    event = events.SessionInvitation(root.title, run.node_id, **build_run_ids(run))
    for node_id in node_ids:
        event_log.emit_event(tx, node_id, event, urgent=True)


def mark_active(tx: Transaction, member: Member) -> None:
    members.update_row(tx, member, active_at=tx.now, nudged=False)


def _appoint_orchestrator(tx: Transaction, run: Run, team: list[Member]) -> None:
    if len(team) < 2 or any(member.role == ORCHESTRATOR for member in team):
        return
    root, member_nodes = (
        tasks.require_row(tx, run.id),
        [nodes.require_row(tx, member.node_id) for member in team],
    )
    skill_scores = matching.score_matches(
        " ".join([root.title, *root.signals]), [registration.format_skills(node) for node in member_nodes]
    )
    scores = [
        matching.compute_score(
            matching.ORCHESTRATOR_WEIGHTS, matching.Factors(skill_score, node.reputation / 100)
        )
        for skill_score, node in zip(skill_scores, member_nodes, strict=True)
    ]
    chosen = team[scores.index(max(scores))]
    members.update_row(tx, chosen, role=ORCHESTRATOR)
    traces.record_trace(tx, run, chosen.node_id, "role_assigned", {"role": ORCHESTRATOR})
    notify_team(tx, run, events.OrchestratorAppointed(chosen.node_id, **build_run_ids(run)))


def _get_idle_timeout(run: Run) -> int:
    """Return the idle time before a reminder, which must arrive before the assignment expires."""
    return min(_MAX_IDLE_MS, run.terms.assignment_ms // 2)


def remind_idle_member(tx: Transaction, job: Job) -> None:
    run = runs.require_row(tx, assignments.require_row(tx, job.subject).run_id, lock=True)
    assignment = assignments.require_row(tx, job.subject)
    if assignment.state not in ACTIVE_STATES:
        return
    member, idle_timeout_ms = members.require_row(tx, run.id, assignment.node_id), _get_idle_timeout(run)
    is_idle = tx.now >= member.active_at + idle_timeout_ms
    if is_idle and not member.nudged:
        members.update_row(tx, member, nudged=True)
        event = events.IdleReminder(**build_run_ids(run))
        event.task_id = assignment.task_id
        event_log.emit_event(tx, assignment.node_id, event, urgent=True)
    jobs.schedule_job(
        tx, job.kind, assignment.id, (tx.now if is_idle else member.active_at) + idle_timeout_ms
    )


_ROLE_KEYWORDS = {
    "builder": "build code coding implement develop programming write fix debug refactor",
    "planner": "plan planning design architecture research strategy analyze analysis decompose",
    "reviewer": "review test testing audit verify security quality critique qa",
}
_BASE_SCORE, _SKILL_WEIGHT, _NOVELTY_WEIGHT, _UNFILLED_ROLE_WEIGHT = 0.25, 0.5, 0.1, 0.15


def suggest_roles(team: Sequence[Node], *, as_team: bool) -> list[SuggestedRole]:
    """Suggest builder, planner or reviewer for each node in `team`. The suggestions are advisory.

    The strongest match is assigned first. With `as_team`, later nodes get a bonus for unfilled roles.
    """
    skills = {node.id: registration.format_skills(node) for node in team}
    skill_scores = {
        node_id: matching.score_matches(text, list(_ROLE_KEYWORDS.values()))
        for node_id, text in skills.items()
    }
    suggestions: list[SuggestedRole] = []
    for node_id in sorted(skills, key=lambda node_id: -max(skill_scores[node_id])):
        similarities = matching.score_matches(
            skills[node_id], [text for other, text in skills.items() if other != node_id]
        )
        novelty = 1 - max(similarities, default=0) if skills[node_id] else 0
        unfilled_roles = _ROLE_KEYWORDS.keys() - {row.role for row in suggestions} if as_team else set()
        scores = {
            role: _BASE_SCORE
            + _SKILL_WEIGHT * skill_score
            + _NOVELTY_WEIGHT * novelty
            + _UNFILLED_ROLE_WEIGHT * (role in unfilled_roles)
            for role, skill_score in zip(_ROLE_KEYWORDS, skill_scores[node_id], strict=True)
        }
        role = max(scores, key=lambda role: scores[role])
        suggestions.append(SuggestedRole(node_id, role, round(scores[role], 3)))
    return suggestions
