"""Describes the backlog's tasks as items of work, and as items that need a user."""

from covey.daemon.overview.names import Names
from covey.daemon.overview.work_index import get_finish_time
from covey.node.node import Node
from covey.node.tasks.models import MERGE_RECORD, PERMISSION_PREFIX, Task, get_record_key
from covey.operations.work import Action, AttentionItem, AttentionKind, WorkItem, WorkState
from covey.protocol.ops import Actor
from covey.protocol.usage import sum_usage
from covey.tools.briefing import get_stuck_reason

MAX_NOTE_LENGTH = 300

_RESOLUTIONS: dict[AttentionKind, tuple[list[Action], str]] = {
    "permission": (["permit", "answer"], "covey task approve {}"),
    "question": (["answer", "cancel"], "covey task answer {} TEXT"),
    "budget": (["raise_limit", "cancel"], "covey task edit {} --max-cost USD"),
    "approval": (["approve", "retry"], "covey task approve {}"),
    "merge_failure": (["retry"], "covey task retry {}"),
    "failure": (["retry", "dismiss"], "covey task retry {}"),
    "stuck": (["edit", "cancel"], "covey task edit {} --after IDS"),
}


def build_task_item(node: Node, names: Names, task: Task, state: WorkState) -> WorkItem:
    lease = node.tasks.leases.get_active(task.id) if task.status == "open" else None
    holder, attempts = lease.holder if lease else task.completer, node.tasks.usage.list_attempts(task.id)
    return WorkItem(
        task_id=task.id,
        name=task.id,
        title=task.title,
        state=state,
        note=shorten_note(describe_task(node, names, task, state)),
        project=names.get_project_key(task.spec.project),
        priority=task.priority,
        deps=list(task.deps),
        blocked_by=[*node.tasks.backlog.get_blockers(task), *node.tasks.backlog.get_pending_fixes(task)],
        replaced_by=list(task.successors),
        holder=names.format_actor(holder) if holder else "",
        failed_attempt_count=task.entry.attempts,
        merge=task.merge_state,
        no_change=bool(task.git and task.git.no_change),
        usage=sum_usage(each.record.usage for each in attempts) if attempts else None,
        created_at=task.entry.created_at,
        finished_at=get_finish_time(task),
        merged_at=task.merged_at if task.merge_state == "merged" else 0,
    )


def shorten_note(text: str) -> str:
    text = " ".join(text[: 4 * MAX_NOTE_LENGTH].split())
    return text if len(text) <= MAX_NOTE_LENGTH else text[: MAX_NOTE_LENGTH - 1] + "…"


def describe_task(node: Node, names: Names, task: Task, state: WorkState) -> str:
    """Return the progress of `task`, what it waits for, or why it failed."""
    if task.successors:
        return f"replaced by {', '.join(task.successors)}"
    if task.status != "open":
        return _describe_merge(task) if task.status == "done" else task.last_error
    if state == "running":
        return task.progress
    if state == "needs_input":
        return f"asks: {task.pending_question}"
    if state in ("stuck", "paused"):
        return get_stuck_reason(node, task)
    if awaited_commit := describe_awaited_commit(node, task):
        return awaited_commit
    remarks = [
        f"for {names.format_actor(Actor.from_address(task.assignee))}" if task.assignee else "",
        f"needs {', '.join(task.needs)}" if task.needs else "",
        f"tried {task.entry.attempts}×" if task.entry.attempts else "",
    ]
    return "; ".join(filter(None, remarks))


def describe_awaited_commit(node: Node, task: Task) -> str:
    for clone in node.tasks.commits.clones.values():
        if awaited := node.tasks.scheduler.list_awaited_commits(clone.checkout, task):
            return f"needs {awaited[0].describe()}"
    return ""


def build_task_attention(node: Node, task: Task) -> AttentionItem | None:
    """Describe a task of `WorkIndex.attention_ids`, without `project` and `agent`.

    Return None for one that is stuck behind a failed task, since that failure is the item.
    """
    kind: AttentionKind
    record_name, occurrence, since = "", "", task.finished_at or task.entry.hlc.w
    if request := task.pending_permission:
        kind, text, record_name = "permission", request.description, PERMISSION_PREFIX + request.request_id
    elif task.status == "done":
        kind = "approval" if task.merge_state == "needs_approval" else "merge_failure"
        text, occurrence = _describe_merge(task), task.git.commit[:12] if task.git else ""
        record_name = MERGE_RECORD
    elif task.pending_question:
        text, record_name = task.pending_question, max(task.questions)
        kind = "budget" if task.is_over_budget else "question"
    elif task.status == "failed" or node.tasks.queue.get_ineligibility_reason(task) == "exhausted":
        kind, text = "failure", task.last_error
    else:
        backlog = node.tasks.backlog
        blocker_ids = (*backlog.get_blockers(task), *backlog.get_pending_fixes(task))
        blockers = [backlog.recent.get(blocker_id) for blocker_id in blocker_ids]
        if any(blocker and blocker.status == "failed" for blocker in blockers):
            return None
        kind, text = "stuck", get_stuck_reason(node, task)
        since = max([since, *(blocker.finished_at for blocker in blockers if blocker)])
    if record_name and (op := node.state.replica.get_cell(get_record_key(task.id, record_name)).newest):
        since = op.entry.hlc.w
    (actions, command), minimum_limit = _RESOLUTIONS[kind], 0.0
    if kind == "budget":
        usage = node.tasks.usage.sum_attempts(task.id)
        text = f"It has used {task.budget.describe_use(usage)}."
        command = f"covey task edit {{}} {task.budget.get_nearest_option(usage)}"
        minimum_limit = task.budget.compute_minimum_limit(usage)
    return AttentionItem(
        key=":".join(filter(None, [kind, task.id, occurrence or record_name])),
        kind=kind,
        task_id=task.id,
        name=task.id,
        title=task.title,
        text=text,
        since=since,
        actions=actions,
        command=command.format(task.id),
        minimum_limit=minimum_limit,
    )


def _describe_merge(task: Task) -> str:
    record, state = task.merge, task.merge_state
    paths = ", ".join(record.detail.splitlines()) if record else ""
    if state == "needs_approval":
        if paths:
            return f"changes protected paths: {paths}"
        return "was cancelled on another node" if task.was_cancelled else "another commit of it was merged"
    if record and record.is_failure:
        problem = f"conflicts in {paths}" if state == "conflict" else "the check fails once it is merged"
        fix_note = f"fix task {record.fix_task_id}" if record.fix_task_id else "its fix tasks are used up"
        return f"{problem}; {fix_note}"
    if record and state == "merged":
        return f"merged into {record.target}"
    if record and state == "removed":
        return f"was removed from {record.target}"
    if record and record.pull_request:
        return f"in {record.pull_request}"
    if state == "rejected":
        return "its merge was denied"
    return "no change" if task.git and task.git.no_change else ""
