"""Sorts the work of a period into the lists of a `Report`."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import asdict

from covey.daemon.overview.backlog_items import build_task_item
from covey.daemon.overview.names import Names
from covey.daemon.overview.work_index import classify_finished_task, get_finish_time
from covey.node.limits import EVICT_AFTER
from covey.node.node import Node
from covey.node.tasks.models import Task
from covey.node.tasks.permissions import get_proxied_step_id
from covey.operations.report import GetReport, Report
from covey.operations.work import AttentionItem, Listing, WorkItem, WorkState
from covey.protocol.ops import TASK_PREFIX

_READ_BATCH_SIZE = 200


async def read_evicted_tasks(node: Node, since_ms: int) -> list[Task]:
    """Return the tasks that are too old to be in memory, if the period from `since_ms` can have any."""
    backlog, tasks = node.tasks.backlog, []
    if since_ms < node.now() - EVICT_AFTER:
        task_ids = (key.removeprefix(TASK_PREFIX) for key in node.state.replica.list_keys(TASK_PREFIX))
        for index, task_id in enumerate([each for each in task_ids if each not in backlog.recent]):
            if index % _READ_BATCH_SIZE == 0:
                await asyncio.sleep(0)
            if (task := backlog.get_task(task_id)) and max(task.finished_at, task.merged_at) >= since_ms:
                tasks.append(task)
    return [task for task in tasks if not task.is_deleted and task.id not in backlog.recent]


def build_report(
    node: Node,
    names: Names,
    call: GetReport,
    listing: Listing,
    *,
    tasks: Iterable[Task],
    runs: list[WorkItem],
    attention: list[AttentionItem],
    open_counts: dict[WorkState, int],
) -> Report:
    needs_you = [item for item in attention if item.kind != "failure"]
    waiting_ids = {item.task_id for item in needs_you}
    failure_ids = {item.task_id for item in attention if item.kind == "failure"}
    sections: dict[str, list[tuple[int, str, Task | WorkItem]]] = {
        name: [] for name in ("failed", "unmerged", "merged", "done")
    }

    def add_entry(section: str, time: int, task_id: str, entry: Task | WorkItem) -> None:
        is_outstanding = section == "unmerged" or task_id in failure_ids
        if section in sections and task_id not in waiting_ids and (time >= call.since_ms or is_outstanding):
            sections[section].append((-time, task_id, entry))

    for task in tasks:
        if task.status == "open":
            if task.id in failure_ids:
                add_entry("failed", task.entry.hlc.w, task.id, task)
        elif task.merge_state == "merged":
            add_entry("merged", task.merged_at, task.id, task)
        elif not (task.successors or get_proxied_step_id(task)):
            add_entry(classify_finished_task(task), get_finish_time(task), task.id, task)
    for run in runs:
        add_entry(run.state, run.finished_at, run.task_id, run)

    def build_items(section: str) -> list[WorkItem]:
        return [
            entry
            if isinstance(entry, WorkItem)
            else build_task_item(
                node, names, entry, "stuck" if entry.status == "open" else classify_finished_task(entry)
            )
            for *_, entry in sorted(sections[section], key=lambda each: each[:2])[: call.limit]
        ]

    return Report(
        **asdict(listing),
        failed=build_items("failed"),
        unmerged=build_items("unmerged"),
        merged=build_items("merged"),
        done=build_items("done"),
        needs_you=needs_you[: call.limit],
        counts={"needsYou": len(needs_you)} | {section: len(each) for section, each in sections.items()},
        open_counts=open_counts,
        run_usage={run.task_id: run.usage for run in runs if run.usage and run.created_at >= call.since_ms},
    )
