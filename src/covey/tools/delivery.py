"""Handlers of the operations in `covey.operations.delivery`."""

import itertools
from collections.abc import Iterable

from covey.concurrency.notifier import compute_deadline
from covey.errors import CoveyError
from covey.gdocs.steering import get_steering
from covey.git.checkout import matches_project
from covey.node.node import Node
from covey.node.tasks.commit_tracker import Clone
from covey.node.tasks.models import Task
from covey.operations import delivery
from covey.operations.delivery import (
    AwaitedCommits,
    MergeCandidate,
    MergeCandidates,
    MergesRecorded,
    RelatedTask,
    RemoteMerge,
    WorkContext,
)
from covey.operations.results import TaskChanged
from covey.protocol.connection import BUNDLE_CAPABILITY
from covey.protocol.delivery import AwaitedCommit, Question
from covey.protocol.supervision import TaskInstruction
from covey.tools.call_context import Caller, Reply
from covey.tools.task_views import build_task_changed_reply
from covey.tools.user_check import require_user

_MAX_RELATED_TASKS = 8
_FETCH_WAIT_SECONDS = 1
_NOT_INITIALIZED_REASON = "this clone is of another repository, or `covey init` was not run in it"


async def get_work_context(node: Node, caller: Caller, call: delivery.GetWorkContext) -> Reply:
    backlog, steering = node.tasks.backlog, get_steering(node)
    context = WorkContext(steering=steering.text if steering and steering.is_trusted else "")
    # A hub's task is not in the backlog.
    if task := backlog.get_task(call.task_id):
        project = await node.tasks.projects.resolve_project(caller.checkout)
        leased_tasks = (backlog.recent.get(lease.task_id) for lease in node.tasks.leases.list_active())
        # A worker's commit is on a branch of its own, so other worktrees lack it until it is merged.
        recent_unmerged = itertools.islice(reversed(backlog.unmerged.values()), 4 * _MAX_RELATED_TASKS)
        concurrent_tasks = itertools.chain(
            (other for other in leased_tasks if other and other.status == "open"),
            (other for other in recent_unmerged if other.git and other.git.base),
        )
        included_ids = {
            task.id,
            task.spec.replaces,
            *backlog.resolve_dependencies(task.deps),
            *backlog.resolve_fixes(task),
        }
        context.concurrent = _list_related_tasks(
            node,
            (
                other
                for other in concurrent_tasks
                if other.id not in included_ids and matches_project(other.spec.project, project)
            ),
        )
        context.dependents = _list_related_tasks(node, backlog.list_dependents(task.id))
        context.pending_fixes = backlog.get_pending_fixes(task)
        context.finished_fixes = [
            fix.id for fix in backlog.resolve_fixes(task).values() if fix.status == "done"
        ]
        context.removed_commits = node.tasks.delivery.list_removed_commits(task)
        context.created_at_ms = task.entry.created_at
        context.remote_attempt = node.tasks.commits.get_remote_attempt(task)
        if task.spec.replaces:
            context.replaced_remote_attempt = node.tasks.commits.get_remote_attempt(
                backlog.get_task(task.spec.replaces)
            )
        fixed = backlog.get_task(task.spec.fixes) if task.spec.fixes else None
        if fixed and fixed.merge and fixed.merge_by != node.id:
            context.remote_target_head = fixed.merge.head
    return Reply(context)


async def record_attempt(node: Node, caller: Caller, call: delivery.RecordAttempt) -> Reply:
    task = node.tasks.backlog.require_task(call.task_id)
    task = node.tasks.delivery.record_attempt(caller.actor, task, call.git)
    return build_task_changed_reply(node, caller, task, f'Recorded the commit of "{task.id}".')


async def suspend_task(node: Node, caller: Caller, call: delivery.SuspendTask) -> Reply[TaskChanged]:
    task = node.tasks.backlog.require_task(call.task_id)
    question = Question(call.question, is_over_budget=call.is_over_budget)
    task = node.tasks.delivery.suspend_task(caller.actor, task, question)
    return build_task_changed_reply(node, caller, task, f'"{task.id}" waits for an answer.')


async def answer_task(node: Node, caller: Caller, call: delivery.AnswerTask) -> Reply:
    require_user(node, caller, "answer a question")
    task = node.tasks.backlog.require_task(call.task_id)
    if request := task.pending_permission:
        instruction = TaskInstruction(f"{node.now()}.{request.request_id}", "user", call.answer)
        node.tasks.delivery.add_instruction(caller.actor, task, instruction)
        node.tasks.permissions.decide_request(caller.actor, task, request, "deny")
        text = f'Denied the request of "{task.id}", and stored your answer as an instruction.'
        return build_task_changed_reply(node, caller, node.tasks.backlog.require_task(task.id), text)
    task = node.tasks.delivery.answer_task(caller.actor, task, call.answer)
    text = f'Answered "{task.id}". The next free worker continues it from its earlier work.'
    return build_task_changed_reply(node, caller, task, text)


async def retry_task(node: Node, caller: Caller, call: delivery.RetryTask) -> Reply:
    require_user(node, caller, "retry a task")
    task = node.tasks.backlog.require_task(call.task_id)
    retry = node.tasks.delivery.retry_task(caller.actor, task, call.feedback, is_user=caller.is_user)
    if retry.id == task.id:
        return build_task_changed_reply(node, caller, retry, f'"{task.id}" is offered again now.')
    text = f'"{task.id}" continues as "{retry.id}", from its earlier work.'
    return build_task_changed_reply(node, caller, retry, text)


async def list_merge_candidates(node: Node, caller: Caller, call: delivery.ListMergeCandidates) -> Reply:
    await node.replication.peer_manager.wait_for_catch_up()
    backlog, recorder = node.tasks.backlog, node.tasks.delivery
    project = await node.tasks.projects.resolve_project(caller.checkout)
    await node.tasks.commits.refresh_clones()
    finished_ids = []
    if call.only_named:
        tasks = [_require_mergeable(backlog.require_task(task_id)) for task_id in call.task_ids]
        if foreign_ids := [task.id for task in tasks if not matches_project(task.spec.project, project)]:
            raise CoveyError(f'"{foreign_ids[0]}" belongs to another repository.')
    else:
        named_tasks = list(filter(None, map(backlog.get_task, call.task_ids)))
        finished_ids = [task.id for task in named_tasks if task.status != "open" and not task.is_unmerged]
        tasks = recorder.list_unmerged_tasks(project)
        tasks += [t for t in named_tasks if t.is_unmerged and matches_project(t.spec.project, project)]
        tasks += filter(None, map(backlog.get_task, call.remote_merge_ids))
    candidates = _build_candidates(node, tasks)
    # A selected commit may be stacked on one of these, which must not be merged with it.
    other_tasks = recorder.list_unmerged_tasks(project) if call.only_named else []
    # A worker's commit has a base, and contains only the target and the task's dependencies.
    if any(not candidate.git.base for _, candidate in candidates.values()):
        other_tasks += recorder.list_sent_back_tasks(project)
    others = _build_candidates(node, other_tasks)
    for _, candidate in others.values():
        candidate.is_selected = False
    candidates = others | candidates
    ordered = sorted(candidates.values(), key=lambda pair: pair[0].entry.hlc.rank)
    listing = MergeCandidates(candidates=[candidate for _, candidate in ordered], finished_ids=finished_ids)
    if clone := node.tasks.commits.get_clone(caller.checkout):
        listing.received_count = len(clone.present)
        listing.remote_merges = [] if call.only_named else _list_remote_merges(node, clone)
        sessions = node.replication.peer_manager.sessions.values()
        if len(project) > 1 and any(BUNDLE_CAPABILITY in each.link.negotiated.caps for each in sessions):
            # The first fingerprint is this clone's path, and the second its root commit.
            listing.lease_name = f"merge-queue:{project[1]}"
    return Reply(listing)


async def list_merged_tasks(node: Node, caller: Caller, call: delivery.ListMergedTasks) -> Reply:
    backlog, commits = node.tasks.backlog, set(call.commits)
    project = await node.tasks.projects.resolve_project(caller.checkout)
    tasks = itertools.chain(backlog.recent.values(), filter(None, map(backlog.get_task, call.task_ids)))
    candidates = {
        task.id: MergeCandidate(task_id=task.id, title=task.title, git=task.git, record=task.merge)
        for task in tasks
        if task.git
        and task.git.commit in commits
        and task.merge_state == "merged"
        and matches_project(task.spec.project, project)
    }
    return Reply(MergeCandidates(candidates=list(candidates.values())))


async def fetch_commits(node: Node, caller: Caller, call: delivery.FetchCommits) -> Reply:
    tracker = node.tasks.commits
    await node.replication.peer_manager.wait_for_catch_up()
    await tracker.refresh_clones()
    tasks = [task for task in map(node.tasks.backlog.require_task, call.task_ids) if task.git or task.attempt]
    if (clone := tracker.get_clone(caller.checkout)) is None:
        states = ((task.id, task.git or task.attempt) for task in tasks)
        commits = [AwaitedCommit(name, git.commit, _NOT_INITIALIZED_REASON) for name, git in states if git]
        return Reply(AwaitedCommits(commits=commits))
    requests = [
        request
        for task in tasks
        if matches_project(task.spec.project, clone.project)
        and (request := tracker.request_work(clone, task))
    ]
    for request in requests:
        if call.retry and request.problem:
            request.reset_backoff()
    tracker.notifier.notify_all()

    def list_missing_commits() -> list[AwaitedCommit]:
        return [request.describe() for request in requests if request.commit not in clone.present]

    await tracker.notifier.wait_until(
        lambda: not any(each.is_arriving for each in list_missing_commits()),
        compute_deadline(_FETCH_WAIT_SECONDS),
    )
    return Reply(AwaitedCommits(commits=list_missing_commits()))


async def record_merges(node: Node, caller: Caller, call: delivery.RecordMerges) -> Reply:
    result = MergesRecorded()
    for task_id, record in call.records.items():
        if record.state == "rejected":
            require_user(node, caller, "reject a task's commit")
        task = node.tasks.backlog.require_task(task_id)
        task = node.tasks.delivery.record_merge(caller.actor, task, record, call.base_task_ids)
        if task.fix_task_ids:
            result.fix_task_ids[task_id] = task.fix_task_ids[0]
    return Reply(result)


def _build_candidates(node: Node, tasks: list[Task]) -> dict[str, tuple[Task, MergeCandidate]]:
    """Describe `tasks`, with their unmerged prerequisites and the rest of their chains of fixes."""
    backlog, recorder = node.tasks.backlog, node.tasks.delivery
    candidates: dict[str, tuple[Task, MergeCandidate]] = {}
    # The list grows during the loop.
    for task in tasks:
        if task.id in candidates or task.git is None:
            continue
        fixed_tasks = recorder.list_fixed_tasks(task)
        prerequisites = [dep for each in (task, *fixed_tasks) for dep in recorder.list_prerequisites(each)]
        fix_tasks = filter(None, backlog.resolve_dependencies(task.fix_task_ids).values())
        tasks += [other for other in (*prerequisites, *fixed_tasks, *fix_tasks) if other.is_unmerged]
        candidate = MergeCandidate(
            task_id=task.id,
            title=task.title,
            completed_by=str(task.completer or ""),
            git=task.git,
            record=task.merge,
            after=sorted({dep.id for dep in prerequisites}),
            fixes=[fixed.id for fixed in fixed_tasks],
            is_trusted=node.tasks.scheduler.is_trusted(task),
            was_cancelled=task.was_cancelled,
            was_duplicate_merged=task.was_duplicate_merged,
        )
        candidates[task.id] = task, candidate
    return candidates


def _list_remote_merges(node: Node, clone: Clone) -> list[RemoteMerge]:
    merges = []
    for task_id in sorted(clone.merged_elsewhere):
        task = node.tasks.backlog.recent.get(task_id)
        if not (task and task.merge and task.merge.state == "merged" and task.merge_by != node.id):
            clone.merged_elsewhere.remove(task_id)
        elif not task.successors and node.tasks.scheduler.is_trusted(task):
            record = task.merge
            merges.append(
                RemoteMerge(
                    task_id=task_id, commit=record.commit, target=record.target, merged_as=record.merged_as
                )
            )
    return merges


def _list_related_tasks(node: Node, tasks: Iterable[Task]) -> list[RelatedTask]:
    trusted_tasks = (task for task in tasks if node.tasks.scheduler.is_trusted(task))
    return [
        RelatedTask(task_id=task.id, title=task.title, files=list(task.spec.files))
        for task in itertools.islice(trusted_tasks, _MAX_RELATED_TASKS)
    ]


def _require_mergeable(task: Task) -> Task:
    if task.successors:
        raise CoveyError(f'"{task.id}" was replaced by {", ".join(task.successors)}. Merge that instead.')
    if task.status != "done":
        raise CoveyError(f'"{task.id}" is {task.status}. Only a completed task can be merged.')
    if task.git is None:
        raise CoveyError(f'"{task.id}" was completed outside a git checkout, so it has no commit.')
    return task
