"""Three views of a task: a summary for lists, an assignment for the next agent, and the full record."""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.git.checkout import ProjectId, contains_commit, matches_project
from covey.node.node import Node
from covey.node.scheduler import LeaseGrant
from covey.node.tasks.models import Task
from covey.node.tasks.queue import Requester, TaskConstraints
from covey.node.tasks.results import parse_manifest
from covey.operations.results import Assignment, Handover, TaskChanged, TaskView
from covey.protocol.canonical_json import Json, encode_compact, to_text
from covey.protocol.delivery import Question
from covey.protocol.hlc import format_iso
from covey.protocol.identity import derive_node_id
from covey.protocol.supervision import TaskInstruction
from covey.tools.call_context import UNLIMITED_BYTES, UNTRUSTED_TEXT_NOTICE, Caller, Reply
from covey.tools.leases import build_lease_view, format_unconfirmed_note
from covey.tools.pagination import truncate_text

_MAX_SUMMARY_RESULT_BYTES = 200


def build_summary_view(node: Node, caller: Caller, task: Task, project: ProjectId | None = None) -> TaskView:
    view = _build_base_view(task)
    if view.status == "open":
        _add_scheduling_state(view, node, caller, task)
        view.elsewhere = project is not None and not matches_project(task.spec.project, project)
    elif task.status == "done":
        text = manifest.preview if (manifest := parse_manifest(task.result)) else None
        if text is None and (
            task.result is UNSET or len(encode_compact(task.result)) <= _MAX_SUMMARY_RESULT_BYTES
        ):
            view.result = task.result
        else:
            view.result = truncate_text(text or to_text(task.result), _MAX_SUMMARY_RESULT_BYTES)
            view.more = f"list_tasks(task_id='{task.id}')"
    elif not task.successors:
        view.last_error = task.last_error
    return view


def build_task_changed_reply(
    node: Node,
    caller: Caller,
    task: Task,
    text: str,
    unblocked: Sequence[str] = (),
    stranded: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> Reply[TaskChanged]:
    view = build_summary_view(node, caller, task)
    return Reply(
        TaskChanged(task=view, unblocked=list(unblocked), stranded=list(stranded), warnings=list(warnings)),
        text,
    )


async def build_full_view(node: Node, caller: Caller, task: Task, requester: Requester) -> TaskView:
    view = _build_base_view(task)
    _add_scheduling_state(view, node, caller, task)
    _add_description(view, caller, task)
    view.deps, view.created_at = list(task.deps), format_iso(task.entry.created_at)
    view.created_by, view.created_by_seat = task.creator.node, task.creator.seat
    is_free = task.status == "open" and task.id not in node.tasks.queue.ineligibility_reasons
    is_free &= not view.awaited_commits
    view.runnable = is_free and TaskConstraints.from_task(task).find_mismatch(requester) is None
    view.elsewhere = not matches_project(task.spec.project, requester.project)
    if lease := node.tasks.leases.get_active(task.id):
        holder = node.agents.registry.get_agent(lease.holder)
        view.lease_expires_at = format_iso(lease.expires_at)
        view.holder_role, view.holder_live = (holder.profile.role, holder.live) if holder else ("", None)
    view.budget = task.budget or None
    if task.spec.replaces:
        view.replaces = Handover(task_id=task.spec.replaces)
    git = task.git or task.attempt
    view.attempt, view.merge_record = git if git and (git.base or git.check) else None, task.merge
    max_bytes = _get_bytes_per_result(caller, view, 1 + len(task.late_results))
    if task.status == "done":
        view.completed_at = format_iso((task.completions[0].stamp if task.completions else task.entry.hlc).w)
        await _add_outcome(view, node, caller, task, max_bytes)
    for index, late in enumerate(task.late_results):
        view.late_results.append(late_view := Handover(completed_by=str(late.by)))
        if late.git:
            late_view.branch, late_view.commit = late.git.branch, late.git.commit[:64]
        _add_result(
            late_view,
            node,
            late.result,
            max_bytes,
            f"list_tasks(task_id='{task.id}', cursor='late{index}:0')",
        )
    return view


async def build_assignment_view(node: Node, caller: Caller, task: Task, grant: LeaseGrant) -> Assignment:
    view = Assignment(task_id=task.id, title=task.title, status=task.status, lease=build_lease_view(grant))
    _add_description(view, caller, task)
    view.revision = task.revision
    node.tasks.lease_manager.record_revision(task.id, caller.seat, task.revision)
    view.priority, view.attempts, view.needs = task.priority, task.entry.attempts, list(task.needs)
    view.held_by_you, view.note_on_content = True, UNTRUSTED_TEXT_NOTICE
    deps = [dep for dep in node.tasks.backlog.resolve_dependencies(task.deps).values() if dep]
    deps += [fix for fix in node.tasks.backlog.resolve_fixes(task).values() if fix.status == "done"]
    view.dependencies = [
        Handover(
            task_id=dep.id, title=dep.title, merge_record=dep.merge if dep.id == task.spec.fixes else None
        )
        for dep in deps
    ]
    handovers = list(zip(view.dependencies, deps, strict=True))
    if replaced_task := task.spec.replaces and node.tasks.backlog.get_task(task.spec.replaces):
        view.replaces = Handover(
            task_id=replaced_task.id,
            title=replaced_task.title,
            detail=truncate_text(replaced_task.detail, caller.page_bytes // 6),
        )
        view.replaces.last_error = "" if replaced_task.status == "cancelled" else replaced_task.last_error
        handovers.append((view.replaces, replaced_task))
    max_bytes = _get_bytes_per_result(caller, view, len(handovers))
    await asyncio.gather(
        *(_add_outcome(handover, node, caller, source, max_bytes) for handover, source in handovers)
    )
    notes = ["End with complete_task or fail_task.", format_unconfirmed_note(grant.unconfirmed_reason)]
    if missing_commits := [handover for handover, _ in handovers if handover.commit_missing]:
        commits = ", ".join(dict.fromkeys(handover.commit[:12] for handover in missing_commits))
        clone = node.tasks.commits.get_clone(caller.checkout)
        is_fetched = clone and all(handover.commit in clone.present for handover in missing_commits)
        remedy = "it is in this clone, so merge it" if is_fetched else "fetch and merge"
        notes.append(f"Your checkout lacks {commits}: {remedy} before you start.")
    if task.late_results:
        notes.append(f"An earlier holder left a result: list_tasks(task_id='{task.id}').")
    view.note = " ".join(filter(None, notes))
    return view


def fit_instructions(instructions: Sequence[TaskInstruction], max_bytes: int) -> tuple[TaskInstruction, ...]:
    """Return `instructions` with their texts truncated to about `max_bytes` in total."""
    return tuple(
        replace(each, text=truncate_text(each.text, max_bytes // len(instructions))) for each in instructions
    )


def _build_base_view(task: Task) -> TaskView:
    view = TaskView(task_id=task.id, title=task.title, status=task.status)
    if task.successors or task.stale_deps:
        view.replaced_by, view.stale_deps = list(task.successors), task.stale_deps
    if task.revision > 1:
        view.revision = task.revision
        view.answered_revision = task.answered_revision if task.status == "done" else None
    if task.was_cancelled:
        view.cancelled_by = str(task.cancellers[0])
    if git := task.git or task.attempt:
        check = (task.merge and task.merge.check) or git.check
        view.check = None if check is None else "passed" if check.passed else "failed"
        view.merge, view.no_change = task.merge_state, git.no_change and task.status == "done"
        view.fixed_by = task.merge.fix_task_id if task.merge else ""
    return view


def _add_scheduling_state(view: TaskView, node: Node, caller: Caller, task: Task) -> None:
    view.priority, view.attempts = task.priority, task.entry.attempts
    view.needs += task.entry.needs or ()
    view.assignee, view.paused = task.assignee, task.paused
    services, is_open = node.tasks, view.status == "open"
    view.blocked_by = services.backlog.get_blockers(task)
    if task.questions or task.permissions:
        view.question, view.is_over_budget = task.pending_question, task.is_over_budget
        if request := task.pending_permission:
            view.permission = truncate_text(request.description, caller.page_bytes // 20)
    if task.retry_at and is_open and task.is_delayed(node.now()):
        view.retry_at = format_iso(task.retry_at)
    # Untrusted signers restrict only workers, so omit them from results for models.
    is_for_program = is_open and caller.page_bytes == UNLIMITED_BYTES
    if is_for_program and (signers := services.scheduler.find_untrusted_signers(task)):
        for name, keys in signers.items():
            view.untrusted[name] = sorted(derive_node_id(key) if key else "unknown" for key in keys)
    if lease := services.leases.get_active(task.id):
        view.holder, view.seat = lease.holder.node, lease.holder.seat
        view.held_by_you = lease.holder == caller.actor
    elif pending_fixes := services.backlog.get_pending_fixes(task):
        view.blocked_by = [*view.blocked_by, *pending_fixes]
    elif is_open and services.commits.clones:
        view.awaited_commits = tuple(services.scheduler.list_awaited_commits(caller.checkout, task))


def _add_description(view: TaskView, caller: Caller, task: Task) -> None:
    view.detail, view.files, view.last_error = task.detail, list(task.spec.files), task.last_error
    view.fixes = task.spec.fixes or ""
    view.answers = tuple(each for each in task.questions.values() if each.answer and not each.is_over_budget)
    view.answers += tuple(
        Question(request.question, "Denied." if choice == "deny" else "Allowed. Make the same call again.")
        for request in task.permissions
        if not request.is_closed and (choice := task.get_permission_choice(request))
    )
    view.instructions = fit_instructions(task.instructions, caller.page_bytes // 4)
    if view.instructions != task.instructions:
        read_call = f"list_tasks(task_id='{task.id}', cursor='instructions:0')"
        view.more = f"The instructions are cut. Read them with {read_call}."
    if task.progress:
        view.progress, view.progress_by = task.progress, str(task.progress_by)


async def _add_outcome(
    view: TaskView | Handover, node: Node, caller: Caller, task: Task, max_bytes: int
) -> None:
    _add_result(view, node, task.result, max_bytes, f"list_tasks(task_id='{task.id}', cursor='result:0')")
    view.completed_by = str(task.completer or "")
    view.merge = task.merge_state
    if git := task.git:
        view.branch, view.commit, view.dirty = git.branch, git.commit[:64], git.dirty
        project = await node.tasks.projects.resolve_project(caller.checkout)
        if caller.checkout and matches_project(task.spec.project, project):
            # After a squash merge, the checkout has the work but not the commit.
            merged_as = task.merge.merged_as if task.merge else ""
            view.commit_missing = not (
                await contains_commit(caller.checkout, git.commit)
                or await contains_commit(caller.checkout, merged_as)
            )


def _add_result(view: TaskView | Handover, node: Node, stored: Json, max_bytes: int, read_call: str) -> None:
    manifest = parse_manifest(stored)
    if manifest is None:
        if stored is UNSET or len(encode_compact(stored)) <= max_bytes:
            view.result = stored
        else:
            view.result, view.more = (
                truncate_text(to_text(stored), max_bytes),
                f"The result is cut. Read it with {read_call}.",
            )
        return
    error_message = "The result is cut."
    if max_bytes == UNLIMITED_BYTES:
        try:
            view.result = node.tasks.results.load_result(stored)
            return
        except CoveyError as error:
            view.result_error = error_message = str(error)
    view.result, view.more = (
        truncate_text(manifest.preview, max_bytes),
        f"{error_message} Read all {manifest.size:,} bytes with {read_call}.",
    )


def _get_bytes_per_result(caller: Caller, view: Any, result_count: int) -> int:
    """Return the bytes available on the page to each of `result_count` results."""
    if caller.page_bytes == UNLIMITED_BYTES:
        return UNLIMITED_BYTES
    return max(0, (caller.page_bytes - len(encode_compact(view))) // max(result_count, 1) - 260)
