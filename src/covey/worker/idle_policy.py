"""Decides whether a worker that was offered no task should keep waiting. Pure: it reads one view of the
backlog.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal

from covey.operations.results import AgentView, TaskView
from covey.protocol.crdt.task import MAX_ATTEMPTS
from covey.protocol.presence import WORKER_ROLE

WorkForecast = Literal["coming", "possible", "none"]
"""Work is `possible` if it depends on a task that an idle agent could take but has not taken."""


def forecast_work(
    tasks: list[TaskView], agents: list[AgentView], untrusted_count: int, parent_seat: str = ""
) -> WorkForecast:
    """Predict whether a task will become available to the calling worker.

    `untrusted_count` is the number of ready tasks that the node withholds because of their signatures.
    `parent_seat` is the seat whose command started this worker; its task cannot end before the worker does.
    """
    own_agent = next(agent for agent in agents if agent.is_self)
    tasks = [
        task
        for task in tasks
        if (task.holder or not (task.paused or task.question or task.attempts >= MAX_ATTEMPTS))
        and all(commit.is_arriving for commit in task.awaited_commits)
        and (task.holder, task.seat) != (own_agent.node_id, parent_seat)
    ]
    eligible_ids = {task.task_id for task in tasks if _is_eligible(task, own_agent) and not task.elsewhere}
    ready_ids = {task.task_id for task in tasks if not (task.holder or task.blocked_by)} & eligible_ids
    # Such a task waits for reserved files, or has just become available.
    if len(ready_ids) > untrusted_count:
        return "coming"
    eligible_ids -= ready_ids
    # A worker's task is requeued if its command fails or it dies. Other agents may hold theirs indefinitely.
    workers = {agent.address for agent in agents if agent.role == WORKER_ROLE}
    awaited_ids = {
        task.task_id for task in tasks if not task.holder or _get_holder_address(task) in workers
    } & eligible_ids
    holders = {_get_holder_address(task) for task in tasks}
    other_agents = [agent for agent in agents if agent.live and not agent.is_self]

    def leads_to_work(candidates: list[AgentView]) -> bool:
        def will_be_taken(task: TaskView) -> bool:
            return (
                bool(task.holder)
                or task.task_id in eligible_ids
                or any(_is_eligible(task, agent) for agent in candidates)
            )

        return not awaited_ids.isdisjoint(_find_reachable_tasks(tasks, will_be_taken))

    if leads_to_work([agent for agent in other_agents if agent.address in holders]):
        return "coming"
    return "possible" if leads_to_work(other_agents) else "none"


def _find_reachable_tasks(tasks: list[TaskView], will_be_taken: Callable[[TaskView], bool]) -> list[str]:
    """Return the ids of tasks that can start: not behind a failed or unknown task, nor on a cycle."""
    waits_for = {task.task_id: set(task.blocked_by) for task in tasks if will_be_taken(task)}
    dependents = defaultdict(list)
    for task_id, blockers in waits_for.items():
        for blocker in blockers:
            dependents[blocker].append(task_id)
    reached = [task_id for task_id, blockers in waits_for.items() if not blockers]
    for task_id in reached:
        for dependent in dependents[task_id]:
            waits_for[dependent].remove(task_id)
            if not waits_for[dependent]:
                reached.append(dependent)
    return reached


def _is_eligible(task: TaskView, agent: AgentView) -> bool:
    is_assignable = task.assignee in ("", agent.address, agent.node_id)
    return is_assignable and all(need in agent.capabilities for need in task.needs)


def _get_holder_address(task: TaskView) -> str:
    return f"{task.holder}/{task.seat}" if task.seat else task.holder
