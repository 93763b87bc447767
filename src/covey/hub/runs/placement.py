"""Decides who is offered a task first: the hub's LLM, a preferred node, or any node that is not avoided.

After `hub_patience_seconds` the task is open to all eligible nodes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from covey.hub.conversions import MINUTE
from covey.hub.core import jobs, matching
from covey.hub.db.tables import HUB_NODE_ID, Job, Node, Run, Task, members, nodes, runs, synergies, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration
from covey.hub.modes.base import Offer
from covey.hub.runs import scheduler, transitions, worker_index
from covey.hubclient import sealed

_EXECUTOR_DELAY_MS = 3 * MINUTE


def route_task(tx: Transaction, run: Run, task: Task, offer: Offer) -> None:
    """Route a newly offered `task` to the LLM or to nodes, applying the preferences in `offer`."""
    if task.thinking and tx.settings.llm:
        assign_to_llm(tx, task)
        return
    if offer.best_fit:
        team = [nodes.require_row(tx, member.node_id) for member in members.find_rows(tx, run_id=run.id)]
        best = form_team(tx, task, 1, matching.TEAM_WEIGHTS, team)
        tasks.update_row(tx, task, preferred=best[0] if best else None)
    if offer.avoided:
        tasks.update_row(tx, task, avoided=_select_avoided_nodes(tx, task, offer.avoided))
    if task.preferred and not scheduler.list_eligible_nodes(tx, task):
        tasks.update_row(tx, task, preferred=None)
    if task.preferred or task.avoided:
        schedule_preference_expiry(tx, task)
    requires_agent = (
        task.shared or task.reserved_for or task.panel or task.repository or task.role == sealed.SEALED_ROLE
    )
    if tx.settings.task_executor and tx.settings.llm and not requires_agent:
        jobs.schedule_job(tx, "task_executor", task.id, tx.now + _EXECUTOR_DELAY_MS, [run.id, task.attempt])
    scheduler.dispatch_task(tx, run, task)


def prefer_other_nodes(tx: Transaction, task: Task, node_ids: Collection[str]) -> None:
    """Offer the open `task` first to nodes that are not in `node_ids`, if there are any."""
    if any(node.id not in node_ids for node in scheduler.list_eligible_nodes(tx, task)):
        tasks.update_row(tx, task, avoided=sorted(node_ids))
        schedule_preference_expiry(tx, task)


def _select_avoided_nodes(tx: Transaction, task: Task, author_ids: list[str]) -> list[str]:
    """Return the nodes of the authors' vendors, or else the authors, provided that another node remains."""
    candidates = list_candidate_nodes(tx, task)
    vendors = {node.clone.agent for node in candidates if task.repository and node.id in author_ids}
    same_vendor_ids = [node.id for node in candidates if node.clone.agent in vendors]
    for node_ids in (sorted({*author_ids, *same_vendor_ids}), author_ids):
        if any(node.id not in node_ids for node in candidates):
            return node_ids
    return []


def schedule_preference_expiry(tx: Transaction, task: Task) -> None:
    due_at = tx.now + tx.settings.hub_patience_seconds * 1000
    jobs.schedule_job(tx, "ask_everyone", task.id, due_at, [task.run_id, task.attempt])


def assign_to_llm(tx: Transaction, task: Task) -> None:
    transitions.transition_task(tx, task, "claim", claimed_by=HUB_NODE_ID)
    transitions.emit_task_event(tx, task, "claimed", node_id=HUB_NODE_ID)
    jobs.schedule_job(
        tx,
        "think",
        task.id,
        tx.now,
        task.attempt,
        jobs.HOUSEKEEPING_QUEUE if task.housekeeping else jobs.LLM_QUEUE,
    )


def list_candidate_nodes(tx: Transaction, task: Task, min_count: int = 1) -> list[Node]:
    """Return the eligible pool workers if there are at least `min_count`, otherwise all eligible nodes."""
    eligible_nodes = scheduler.list_eligible_nodes(tx, task)
    workers = [node for node in eligible_nodes if node.worker_enabled]
    return workers if len(workers) >= min_count else eligible_nodes


def form_team(
    tx: Transaction,
    task: Task,
    size: int,
    weights: matching.Factors,
    team: Sequence[Node] = (),
    min_count: int = 1,
) -> list[str]:
    """Greedily select up to `size` node ids, each scored against `task`, `team` and earlier selections."""
    candidates, selected = {node.id: node for node in list_candidate_nodes(tx, task, min_count)}, list(team)
    skill_scores = worker_index.match_skills(tx, scheduler.get_match_text(task))
    base_scores = {
        node_id: weights.match * skill_scores.get(node_id, 0) + weights.reputation * node.reputation / 100
        for node_id, node in sorted(candidates.items(), key=lambda pair: -pair[1].seen_at)
    }
    # Synergy above the default for nodes that have never worked together.
    synergy: dict[str, float] = defaultdict(float)
    overlap: dict[str, float] = {}

    def add_member_scores(member: Node) -> None:
        for row in synergies.find_rows(tx, node_id=member.id):
            synergy[row.partner_id] += row.value - matching.INITIAL_SYNERGY
        similarities = worker_index.match_skills(tx, registration.format_skills(member)) | {member.id: 1}
        overlap.update(
            {
                node_id: similarity
                for node_id, similarity in similarities.items()
                if similarity > overlap.get(node_id, 0)
            }
        )

    def compute_score(node_id: str) -> float:
        mean_synergy = synergy[node_id] / len(selected) if node_id in synergy else 0
        return (
            base_scores[node_id]
            + weights.synergy * mean_synergy
            - weights.diversity * overlap.get(node_id, 0)
        )

    for member in team:
        add_member_scores(member)
    while base_scores and len(selected) < len(team) + size:
        # In a repository run, a vendor that the team lacks outranks any score.
        vendors = {node.clone.agent for node in selected if task.repository}
        best = max(
            base_scores, key=lambda name: (candidates[name].clone.agent not in vendors, compute_score(name))
        )
        selected.append(candidates[best])
        del base_scores[best]
        if len(selected) < len(team) + size:
            add_member_scores(selected[-1])
    return [node.id for node in selected[len(team) :]]


def _lock_if_still_open(tx: Transaction, job: Job) -> tuple[Run, Task] | None:
    run_id, attempt = job.detail
    run, task = runs.require_row(tx, run_id, lock=True), tasks.require_row(tx, job.subject)
    return (run, task) if task.state == "open" and task.attempt == attempt else None


def expire_preferences(tx: Transaction, job: Job) -> None:
    if (run_and_task := _lock_if_still_open(tx, job)) and (
        run_and_task[1].preferred or run_and_task[1].avoided
    ):
        tasks.update_row(tx, run_and_task[1], preferred=None, avoided=[])
        scheduler.dispatch_task(tx, *run_and_task)


def fall_back_to_llm(tx: Transaction, job: Job) -> None:
    run_and_task, task = _lock_if_still_open(tx, job), tasks.require_row(tx, job.subject)
    is_withheld = bool(run_and_task) and task.is_over_budget
    if run_and_task and tx.settings.llm and not is_withheld:
        assign_to_llm(tx, task)
    elif is_withheld or (task.state == "claimed" and task.attempt == job.detail[1]):
        # Check again later, because the limit may be raised, or the assignee may disconnect.
        jobs.schedule_job(tx, job.kind, task.id, tx.now + _EXECUTOR_DELAY_MS, job.detail)
