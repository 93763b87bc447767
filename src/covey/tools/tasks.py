"""Leases, completes and fails the backlog's tasks."""

from covey.git.checkout import read_git_state
from covey.node.agents.registry import has_capabilities
from covey.node.node import Node
from covey.node.tasks.models import Task
from covey.node.tasks.queue import Requester
from covey.node.tasks.results import parse_manifest
from covey.operations import table
from covey.operations.results import NextWork, TaskChanged
from covey.protocol.canonical_json import encode_compact
from covey.protocol.crdt.task import MAX_ATTEMPTS
from covey.protocol.hlc import SECOND_MS
from covey.protocol.labels import format_names
from covey.tools.call_context import Caller, Reply, format_count
from covey.tools.leases import require_task_available
from covey.tools.task_views import build_assignment_view, build_task_changed_reply

_WITHHELD_DESCRIPTIONS = {
    "blocked": "blocked by deps",
    "leased": "leased",
    "paused": "paused",
    "needs_input": "waiting for a user's answer",
    "delayed": "waiting to be retried",
    "exhausted": "out of attempts",
    "unqualified": "needing capabilities that you have not announced",
    "filtered": "not needing that capability",
    "assigned": "assigned to others",
    "elsewhere": "belonging elsewhere, to another repository",
    "reserved": "waiting for reserved files",
    "missing_commits": "waiting for commits from another machine",
    "untrusted": "not wholly signed by paired nodes",
}


async def next_task(node: Node, caller: Caller, call: table.NextTask) -> NextWork:
    node.process_expired_leases()
    requester = await build_requester(node, caller, call.capability)
    leased = await node.tasks.scheduler.claim_next_task(
        requester, call.ttl_seconds, call.wait_seconds, trusted_only=caller.is_worker
    )
    if leased is None:
        return _explain_no_work(node, caller, requester)
    try:
        view = await build_assignment_view(node, caller, *leased)
    # The agent will never learn that it holds the task.
    except BaseException:
        node.tasks.lease_manager.release_lease(leased[0].id, caller.seat)
        raise
    return NextWork(task=view)


async def complete_task(node: Node, caller: Caller, call: table.CompleteTask) -> Reply[TaskChanged]:
    await node.replication.peer_manager.wait_for_catch_up()
    git = call.git or await read_git_state(caller.checkout)
    task = node.tasks.backlog.require_task(call.task_id)
    if task.status != "open":
        late_result_note = (
            " Your result was kept with it."
            if node.tasks.outcomes.store_late_result(caller.actor, task, call.result)
            else ""
        )
        return build_task_changed_reply(node, caller, task, _format_already_closed(task) + late_result_note)
    require_task_available(node, caller, task)
    task = node.tasks.outcomes.complete_task(caller.actor, task, call.result, git, call.generation)
    unblocked = [
        d.id for d in node.tasks.backlog.list_dependents(task.id) if not node.tasks.backlog.get_blockers(d)
    ]
    unblocked_names = [name + " (paused)" * node.tasks.backlog.recent[name].paused for name in unblocked]
    text = f'Completed "{task.id}".' + (f" Unblocked: {format_names(unblocked_names)}." if unblocked else "")
    if task.answered_revision < task.revision:
        text += (
            f" Your result answers revision {task.answered_revision}, but it was edited to {task.revision}."
        )
    if git and git.dirty:
        text += f" Your checkout has uncommitted changes, which commit {git.commit[:12]} does not carry."
    if parse_manifest(task.result) and node.replication.peer_manager.has_p2pa_nodes():
        text += " P2PA peers will see only the start of the result."
    return build_task_changed_reply(node, caller, task, text, unblocked=unblocked)


async def fail_task(node: Node, caller: Caller, call: table.FailTask) -> Reply[TaskChanged]:
    await node.replication.peer_manager.wait_for_catch_up()
    task = node.tasks.backlog.require_task(call.task_id)
    if task.status != "open":
        return build_task_changed_reply(node, caller, task, _format_already_closed(task))
    if call.outcome == "cancelled":
        task = node.tasks.outcomes.cancel_task(caller.actor, task, call.reason, is_user=caller.is_user)
    else:
        retry_at = node.now() + round(call.retry_delay_seconds * SECOND_MS) if call.retry_delay_seconds else 0
        task = node.tasks.outcomes.fail_task(
            caller.actor,
            task,
            call.reason,
            requeue=call.requeue,
            generation=call.generation,
            retry_at=retry_at,
        )
    if task.status == "open":
        text = f'"{task.id}" is open again, after {task.entry.attempts} of {MAX_ATTEMPTS} attempts.'
        return build_task_changed_reply(node, caller, task, text)
    text = f'"{task.id}" is {task.status} ({format_count(task.entry.attempts, "attempt")}).'
    if stranded := node.tasks.backlog.list_downstream(task.id):
        text += f" That strands {format_names(stranded)}:"
        text += (
            f" use `covey task retry {task.id}`, or `covey task edit --after`."
            if caller.is_command
            else f' use create_task(replaces="{task.id}"), or update_task(deps).'
        )
    return build_task_changed_reply(node, caller, task, text, stranded=stranded)


async def build_requester(node: Node, caller: Caller, capability: str | None = None) -> Requester:
    project = await node.tasks.projects.resolve_project(caller.checkout)
    await node.tasks.commits.refresh_clones()
    capabilities = node.agents.seats.known[caller.seat].profile.capabilities
    return Requester(caller.actor, project, capabilities, capability, caller.checkout)


def _explain_no_work(node: Node, caller: Caller, requester: Requester) -> NextWork:
    total = node.tasks.backlog.count_tasks("open")
    withheld = node.tasks.scheduler.count_ineligible_tasks(requester, trusted_only=caller.is_worker)
    if withheld["catching_up"]:
        reason = "No work yet: this node is catching up with its peers."
        return NextWork(open=total, withheld=dict(withheld), reason=reason)
    if not total:
        return NextWork(reason="No work: 0 open tasks.")
    reasons = ", ".join(
        f"{withheld[name]:,} {description}"
        for name, description in _WITHHELD_DESCRIPTIONS.items()
        if withheld[name]
    )
    text = f"No work for you among {format_count(total, 'open task')}: {reasons}."
    holders = {
        str(lease.holder)
        for lease in node.tasks.leases.list_active()
        if lease.task_id in node.tasks.queue.ineligibility_reasons
    }
    if withheld["elsewhere"] and caller.checkout is None and not (caller.is_command or caller.is_worker):
        text += ' You are in no repository: name yours with announce_self(role, directory="/its/path").'
    if withheld["untrusted"]:
        names = [
            task.id
            for task in node.tasks.queue.iter_ready_tasks(requester)
            if not node.tasks.scheduler.is_trusted(task)
        ]
        text += f" Untrusted: {format_names(names)}; `covey task show ID` names the node and the remedy."
    if withheld["missing_commits"]:
        task_id, awaited = next(iter(node.tasks.scheduler.find_awaited_commits(requester).items()))
        text += f" {task_id} waits for {awaited[0].describe()}."
    missing_needs = {
        need
        for lane in node.tasks.queue.lanes
        if lane.find_mismatch(requester) == "unqualified"
        for need in lane.needs
    }
    text += f" Holders: {format_names(sorted(holders))}." if holders else ""
    if missing_needs := {
        need for need in missing_needs if not has_capabilities(requester.capabilities, [need])
    }:
        quoted_needs = [encode_compact(need).decode() for need in sorted(missing_needs)]
        text += f" Missing needs: {format_names(quoted_needs)}."
    return NextWork(open=total, withheld=dict(withheld), reason=text)


def _format_already_closed(task: Task) -> str:
    completer_text = f" by {task.completer}" if task.completer else ""
    successors_text = f", replaced by {format_names(list(task.successors))}" if task.successors else ""
    return f'"{task.id}" was already {task.status}{completer_text}{successors_text}, and stays so.'
