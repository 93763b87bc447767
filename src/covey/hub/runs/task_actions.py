"""Node actions on a task: claim, complete, decompose, release and expire."""

from msgspec import UNSET
from msgspec.structs import replace

from covey.hub import events
from covey.hub.conversions import to_cents
from covey.hub.core import event_log, jobs, ledger
from covey.hub.db.tables import (
    Assignment,
    Job,
    Run,
    RunInstruction,
    Task,
    assignments,
    nodes,
    runs,
    submissions,
    tasks,
)
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity import registration, reputation
from covey.hub.identity.authentication import Caller
from covey.hub.modes import base
from covey.hub.runs import (
    eligibility,
    engine,
    permissions,
    placement,
    repositories,
    results,
    scheduler,
    transitions,
    views,
)
from covey.hub.runs.extensions import get_extensions, get_listeners
from covey.hub.runs.lifecycle import ACTIVE_STATES, ASSIGNMENT_LIFECYCLE, TASK_LIFECYCLE
from covey.hubclient.fields import Json
from covey.hubclient.tasks import Decomposition, Instruction, Outcome, Receipt, Verification

AssignmentContext = tuple[Run, Task, Assignment]

_MAX_INSTRUCTIONS = 100


def claim_task(tx: Transaction, caller: Caller, task_id: str, *, as_worker: bool) -> AssignmentContext:
    """Assign the task to the calling node. Idempotent: a repeated claim returns the same assignment."""
    run, task = permissions.lock_task_for_worker(tx, caller, task_id)
    for assignment in transitions.list_current_assignments(tx, task):
        if assignment.node_id == caller.node.id and assignment.state in ACTIVE_STATES:
            accept_assignment(tx, assignment)
            return run, task, assignment
        if assignment.node_id == caller.node.id and assignment.state == "completed":
            raise ApiError(
                409, "task_not_open", "This node has already completed the task.", "Claim another task."
            )
    TASK_LIFECYCLE.get_next_state(task.state, "claim")
    node = nodes.require_row(tx, caller.node.id, lock=True) if as_worker else caller.node
    if error := eligibility.get_eligibility_error(node, caller.roles.get(task.org_id), task):
        raise error
    if task.is_over_budget:
        raise ApiError(409, "task_not_open", "The task's run is over its budget.", "Claim another task.")
    if as_worker and (error := eligibility.get_worker_error(node, eligibility.read_node_totals(tx, node.id))):
        raise error
    if registration.is_direct_call(caller):
        registration.update_last_seen(tx, node)
    return run, task, transitions.assign_task(tx, run, task, node, pushed=False)


def lock_by_task_id(tx: Transaction, caller: Caller, task_id: str) -> AssignmentContext:
    """Lock the run and return the caller's assignment to `task_id`, preferring an active one."""
    run, task = permissions.lock_task_for_worker(tx, caller, task_id)
    own_assignments = [
        assignment
        for assignment in transitions.list_current_assignments(tx, task)
        if assignment.node_id == caller.node.id
    ]
    if not own_assignments:
        raise _make_not_claimer_error()
    return (
        run,
        task,
        max(
            own_assignments,
            key=lambda assignment: (assignment.state in ACTIVE_STATES, assignment.state == "completed"),
        ),
    )


def lock_by_assignment_id(tx: Transaction, caller: Caller, assignment_id: str) -> AssignmentContext:
    assignment = assignments.get_row(tx, assignment_id)
    if assignment is None or assignment.node_id != caller.node.id or assignment.org_id not in caller.scopes:
        raise build_not_found_error("assignment", assignment_id)
    return lock_assignment(tx, assignment)


def lock_assignment(tx: Transaction, assignment: Assignment) -> AssignmentContext:
    """Lock the run of `assignment`, then reload the run, the task and the assignment."""
    return (
        runs.require_row(tx, assignment.run_id, lock=True),
        tasks.require_row(tx, assignment.task_id),
        assignments.require_row(tx, assignment.id),
    )


def accept_assignment(tx: Transaction, assignment: Assignment) -> None:
    if assignment.state not in ("accepted", "in_progress"):
        assignments.update_row(
            tx, assignment, state=ASSIGNMENT_LIFECYCLE.get_next_state(assignment.state, "accept")
        )


def complete_assignment(
    tx: Transaction, caller: Caller, context: AssignmentContext, outcome: Outcome
) -> Receipt:
    """Validate and store `outcome`. Idempotent: resubmitting an accepted result changes nothing."""
    run, task, assignment = context
    result = results.resolve_result(tx, caller, task, outcome)
    is_repeat = result.asset_id == assignment.asset_id
    if not (is_repeat and assignment.submission_id):
        ASSIGNMENT_LIFECYCLE.get_next_state(assignment.state, "complete")
        if not is_repeat:
            ledger.record_spending(tx, assignment.node_id, to_cents(round(outcome.cost, 2)))
        is_blank = isinstance(outcome.result, str) and not (
            outcome.result.strip() or outcome.attachments or outcome.git
        )
        if errors := ["The result is empty."] if is_blank else results.validate_result(tx, task, result):
            return _request_revision(tx, context, result, errors)
        if outcome.attachments:
            get_extensions(tx).workspace.submit_artifacts(tx, run, task, assignment, outcome.attachments)
        submission = results.build_submission(tx, task, assignment.node_id, result)
        submissions.insert_rows(tx, submission)
        for listener in get_listeners(tx):
            listener.on_result_submitted(tx, run, assignment)
        transitions.end_assignment(
            tx, assignment, "complete", asset_id=result.asset_id, submission_id=submission.id
        )
        _update_task_state(tx, run, task, assignment)
    return Receipt(
        "completed", assignment.id, assignment.id, task.id, assignment.submission_id, result.asset_id
    )


def finish_task(
    tx: Transaction, run: Run, task: Task, work: list[base.WorkResult], asset: dict[str, Json]
) -> None:
    """Mark `task` completed and pass its results to the run's mode."""
    transitions.transition_task(tx, task, "complete", result_asset_id=work[0].asset_id)
    transitions.emit_task_event(tx, task, "completed", node_id=work[0].node_id)
    engine.advance_run(tx, run, base.Completed(task.key, work, results.decode_result(task, asset)))


def release_task(tx: Transaction, run: Run, task: Task, assignment: Assignment) -> None:
    if task.key != base.ROOT_KEY:
        hint = "Complete it, or report a failure with /a2a/work/fail."
        raise ApiError(409, "cannot_release_subtask", "A claimed subtask cannot be released.", hint)
    abandon_assignment(tx, run, task, assignment, "cancel")


def abandon_assignment(
    tx: Transaction,
    run: Run,
    task: Task,
    assignment: Assignment,
    transition: str,
    reason: str = "",
    *,
    is_final: bool = False,
) -> None:
    """End `assignment` with `transition`, then reopen, complete or, always if `is_final`, fail its task."""
    transitions.end_assignment(tx, assignment, transition)
    if reason or transition != "cancel":
        tasks.update_row(tx, task, failure=reason or "Its agent gave no reason.")
    if is_final:
        _fail_task(tx, run, task, reason)
        return
    _update_task_state(tx, run, task, assignment, reason)


def release_user_assignments(tx: Transaction, user_id: str, org_id: str) -> None:
    """Cancel the active assignments of a user's nodes in `org_id`, where they may no longer work."""
    for node in nodes.find_rows(tx, user_id=user_id):
        is_active = assignments.c.state.in_(list(ACTIVE_STATES))
        for row in assignments.find_rows(tx, is_active, node_id=node.id, org_id=org_id, order="run_id"):
            run, task, assignment = lock_assignment(tx, row)
            if assignment.state in ACTIVE_STATES:
                abandon_assignment(tx, run, task, assignment, "cancel")


def decompose_task(tx: Transaction, caller: Caller, plan: Decomposition) -> Run:
    run, task, assignment = lock_by_task_id(tx, caller, plan.task_id)
    if task.key != base.ROOT_KEY:
        raise ApiError(
            400,
            "invalid_subtasks",
            "Only a root task can be decomposed.",
            "Complete the subtask without decomposing it.",
        )
    if assignment.state == "completed" and assignment.submission_id is None:
        hint = f"See its subtasks at /a2a/task/swarm/{task.id}."
        raise ApiError(409, "already_decomposed", "The task is already decomposed.", hint)
    ASSIGNMENT_LIFECYCLE.get_next_state(assignment.state, "complete")
    reputation.require_level(tx, caller.node, 3)
    engine.advance_run(tx, run, base.Command(assignment.node_id, plan))
    return run


def instruct_subtasks(tx: Transaction, caller: Caller, request: Instruction) -> int:
    """Give the instruction in `request` to a run's unfinished and later tasks, or to those that it names.

    Return the number of open and claimed tasks that received it.
    """
    run, parent = permissions.find_task(tx, caller, request.task_id, lock=True)
    is_lead = caller.node_id is not None and caller.node_id == parent.claimed_by
    if parent.key != base.ROOT_KEY or not (is_lead or permissions.is_owner(caller, run)):
        raise _make_not_claimer_error()
    if len(run.instructions) >= _MAX_INSTRUCTIONS:
        message = f"The run already has {_MAX_INSTRUCTIONS} instructions, which is the limit."
        raise ApiError(409, "instruction_limit", message, "Cancel it, and start one with the whole goal.")
    children = {task.id: task for task in views.list_subtasks(tx, caller, run)}
    target_ids = dict.fromkeys(request.target_subtask_ids or children)
    if unknown := [subtask_id for subtask_id in target_ids if subtask_id not in children]:
        raise build_not_found_error("task", unknown[0])
    targets = [
        children[subtask_id] for subtask_id in target_ids if children[subtask_id].state in ("open", "claimed")
    ]
    # A run that was not split has only its root task.
    if not (children or is_lead) and parent.state in ("open", "claimed"):
        targets = [parent]
    instruction = RunInstruction(
        request.instruction, permissions.is_owner(caller, run), list(request.target_subtask_ids or ())
    )
    runs.update_row(tx, run, instructions=[*run.instructions, instruction])
    for task in targets:
        tasks.update_row(tx, task, instruction=request.instruction)
        if task.claimed_by:
            event = events.InstructionAdded(
                **views.build_event_fields(task), parent_instruction=request.instruction
            )
            event_log.emit_event(tx, task.claimed_by, event, urgent=True)
    return len(targets)


def _make_not_claimer_error() -> ApiError:
    return ApiError(403, "not_claimer", "The task is not assigned to this node.", "Claim it first.")


def _request_revision(
    tx: Transaction, context: AssignmentContext, result: results.Result, errors: list[str]
) -> Receipt:
    run, task, assignment = context
    # A repeated result also uses a round. Otherwise an agent that always gives the same answer would loop
    # forever.
    assignments.update_row(tx, assignment, revisions=assignment.revisions + 1, asset_id=result.asset_id)
    if (rounds_left := _count_rounds_left(task, assignment)) == 0:
        if task.shared and any(
            node.id != assignment.node_id
            for node in scheduler.list_eligible_nodes(tx, replace(task, preferred=None, avoided=[]))
        ):
            tasks.update_row(tx, task, excluded=[*task.excluded, assignment.node_id])
        # An error may quote the result, which is hidden from other participants in a blind phase.
        detail = "." if permissions.is_blind(run) else f": {errors[0]}"
        abandon_assignment(tx, run, task, assignment, "fail", f"Its result did not pass verification{detail}")
    return Receipt(
        "revision_needed", assignment.id, assignment.id, task.id, feedback=errors, rounds_left=rounds_left
    )


def _count_rounds_left(task: Task, assignment: Assignment) -> int:
    return (task.verification or Verification()).max_revision_rounds - assignment.revisions + 1


def _update_task_state(tx: Transaction, run: Run, task: Task, ended: Assignment, reason: str = "") -> None:
    """After an assignment ends: wait for the others, or complete, reopen or fail `task`."""
    current_assignments = transitions.list_current_assignments(tx, task) if task.shared else [ended]
    if any(assignment.state in ACTIVE_STATES for assignment in current_assignments):
        return
    if submitted := [
        submissions.require_row(tx, assignment.submission_id)
        for assignment in current_assignments
        if assignment.submission_id
    ]:
        submitted.sort(key=lambda row: row.created_at)
        started_at = {assignment.submission_id: assignment.created_at for assignment in current_assignments}
        work = [
            base.WorkResult(
                row.node_id,
                row.id,
                row.asset_id,
                row.created_at - started_at[row.id],
                repositories.read_commit(task, row),
            )
            for row in submitted
        ]
        finish_task(tx, run, task, work, submitted[0].asset)
    elif ended.state == "cancelled":
        transitions.transition_task(tx, task, "reopen", claimed_by=None, preferred=None, avoided=[])
        transitions.emit_task_event(tx, task, "open", reason=reason or UNSET)
        scheduler.dispatch_task(tx, run, task)
    else:
        _reassign_failed_step(tx, run, task, ended, reason)


def _reassign_failed_step(tx: Transaction, run: Run, task: Task, ended: Assignment, reason: str) -> None:
    """Offer `task` to another node after `ended` failed, or fail it once its failovers are used up."""
    if task.failovers < run.terms.policy.max_failover_retries:
        transitions.transition_task(
            tx, task, "reopen", claimed_by=None, failovers=task.failovers + 1, preferred=None, avoided=[]
        )
        event = events.TaskFailedOver(
            **views.build_event_fields(task),
            node_id=ended.node_id,
            reason=reason,
            failover_count=task.failovers,
        )
        event_log.emit_event(tx, run.id, event)
        event_log.emit_event(tx, ended.node_id, event, urgent=True)
        if rejected_node_ids := {
            assignment.node_id
            for assignment in transitions.list_current_assignments(tx, task)
            if _count_rounds_left(task, assignment) == 0
        }:
            placement.prefer_other_nodes(tx, task, rejected_node_ids)
        scheduler.dispatch_task(tx, run, task)
    else:
        _fail_task(tx, run, task, reason)


def _fail_task(tx: Transaction, run: Run, task: Task, reason: str) -> None:
    transitions.transition_task(tx, task, "fail", claimed_by=None)
    transitions.emit_task_event(tx, task, "failed", reason=reason)
    engine.advance_run(tx, run, base.Failed(task.key, reason))


def expire_assignment(tx: Transaction, job: Job) -> None:
    run, task, assignment = lock_assignment(tx, assignments.require_row(tx, job.subject))
    if assignment.state in ACTIVE_STATES and assignment.expires_at <= tx.now:
        abandon_assignment(tx, run, task, assignment, "expire", "It ran out of time.")
    elif assignment.state in ACTIVE_STATES:
        # The assignment was renewed after this job was scheduled.
        jobs.schedule_job(tx, job.kind, assignment.id, assignment.expires_at)
