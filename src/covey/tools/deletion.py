"""The handler of `covey.operations.deletion`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.tasks.deletion import list_work_commits
from covey.operations.deletion import DeleteTasks, TasksDeleted
from covey.protocol.run_names import is_run_name, shorten_task_id
from covey.tools.call_context import Caller, Reply

if TYPE_CHECKING:
    from covey.tools.hub_runs import HubRuns


async def delete_tasks(
    node: Node, caller: Caller, call: DeleteTasks, runs: HubRuns | None
) -> Reply[TasksDeleted]:
    if caller.is_worker:
        raise CoveyError(
            "Only a user can delete a task, and this command runs under a worker.", code="user_required"
        )
    await node.replication.peer_manager.wait_for_catch_up()
    backlog, deleter = node.tasks.backlog, node.tasks.deleter
    run_ids = await _resolve_runs(node, runs, call.task_ids) if runs else {}
    task_ids = [task_id for task_id in dict.fromkeys(call.task_ids) if task_id not in run_ids]
    for task_id in task_ids:
        backlog.require_task(task_id)
    result = TasksDeleted(deleted=list(dict.fromkeys([*task_ids, *map(shorten_task_id, run_ids.values())])))
    if runs:
        for run_id in dict.fromkeys(run_ids.values()):
            await runs.delete_run(run_id)
            result.hub_runs.append(shorten_task_id(run_id))
        await _delete_runs_of_tasks(runs, task_ids, result)
    tasks = list(filter(None, map(backlog.get_task, result.deleted)))
    copy_ids = {copy.id for task in tasks if not task.is_deleted for copy in deleter.list_copies(task)}
    commits_by_task: dict[str, list[str]] = {task_id: [] for task_id in result.deleted}
    for task in tasks:
        commits_by_task[task.id] = list_work_commits(task)
        deleter.delete_task(caller.actor, task)
    for name in result.hub_runs:
        deleter.delete_run(caller.actor, name)
    result.copies = sorted(copy_ids.difference(result.deleted))
    result.stranded = sorted({task_id for task in tasks for task_id in backlog.list_downstream(task.id)})
    for erase_commits in deleter.commit_erasers:
        erasure = await erase_commits(commits_by_task)
        result.kept += erasure.kept
        result.unreachable += erasure.unreachable
    return Reply(result)


async def _resolve_runs(node: Node, runs: HubRuns, names: Iterable[str]) -> dict[str, str]:
    """Return the id of each of `names` that is a run on the hub, and no task of the backlog."""
    run_ids = {}
    for name in names:
        if not node.tasks.backlog.get_task(name) and (run_id := await runs.resolve_id(name)):
            await runs.require_deletable(run_id)
            run_ids[name] = run_id
    return run_ids


async def _delete_runs_of_tasks(runs: HubRuns, task_ids: Iterable[str], result: TasksDeleted) -> None:
    from covey.hubclient.client import HubRefusal, HubUnreachable

    for name in filter(is_run_name, task_ids):
        try:
            await runs.delete_run(name)
        except HubUnreachable:
            result.pending_hub_runs.append(name)
        except HubRefusal:
            # It is another user's run, or another hub's. Its owner's node deletes it when it syncs.
            continue
        else:
            result.hub_runs.append(name)
