"""API views of tasks, assignments and submissions."""

from msgspec import UNSET

from covey.hub import events
from covey.hub.assets.bundles import get_asset_content
from covey.hub.conversions import format_time, to_credits
from covey.hub.db.tables import (
    HUB_NODE_ID,
    Assignment,
    Run,
    Submission,
    Task,
    assignments,
    nodes,
    runs,
    submissions,
    tasks,
)
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller
from covey.hub.modes.base import ROOT_KEY
from covey.hub.runs import escrow, guidance, permissions, repositories
from covey.hub.runs.extensions import get_extensions
from covey.hub.runs.lifecycle import ACTIVE_STATES, WIRE_STATUS
from covey.hubclient.tasks import (
    AssignmentView,
    InstructionView,
    PayoutView,
    Progress,
    SubmissionView,
    TaskView,
)

_NON_PROGRESS_ROLES = ("aggregator", "planner", "reviewer", "peer_reviewer", "judge", "summariser")


def build_task_summary(task: Task) -> TaskView:
    is_subtask = task.key != ROOT_KEY
    return TaskView(
        id=task.id,
        task_id=task.id,
        title=task.title,
        body=task.brief,
        signals=",".join(task.signals),
        status=WIRE_STATUS.get(task.state, task.state),
        phase=task.state,
        role=task.role,
        result_schema=task.result_schema,
        claimed_by=task.claimed_by,
        bounty_id=task.run_id,
        bounty_amount=to_credits(task.reward),
        min_reputation=task.min_reputation,
        min_model_tier=task.min_model_tier,
        allowed_models=task.allowed_models,
        complexity_score=task.complexity,
        # Hide a panel task's result id, because a published asset can be fetched by id.
        result_asset_id=None if task.panel else task.result_asset_id,
        org_id=task.org_id or None,
        created_at=format_time(task.created_at),
        expires_at=format_time(task.expires_at),
        parent_task_id=task.run_id if is_subtask else None,
        swarm_role=task.role if is_subtask else None,
        contribution_weight=task.weight,
        parent_instruction=task.instruction,
        feedback=task.feedback,
        verification_config=task.verification,
        metadata={"failoverRetries": task.failovers},
    )


def build_event_fields(task: Task) -> events.TaskFields:
    """Return the fields that every event about `task` has."""
    return {
        "task_id": task.id,
        "parent_task_id": task.run_id if task.key != ROOT_KEY else None,
        "title": task.title,
        "role": task.role,
        "signals": ",".join(task.signals),
        "bounty_amount": to_credits(task.reward),
    }


def build_assignee_view(tx: Transaction, task: Task, assignment: Assignment) -> TaskView:
    """Return `task` with its inputs, files and context, if the assignment is active."""
    view = build_task_summary(task)
    view.assignment_id = assignment.id
    if assignment.deadline:
        view.commitment_deadline = format_time(assignment.deadline)
    if assignment.state in ACTIVE_STATES:
        _add_task_inputs(tx, view, task, assignment.node_id)
    return view


def build_llm_view(tx: Transaction, task: Task) -> TaskView:
    view = build_task_summary(task)
    _add_task_inputs(tx, view, task, HUB_NODE_ID)
    return view


def _add_task_inputs(tx: Transaction, view: TaskView, task: Task, reader: str) -> None:
    run = runs.require_row(tx, task.run_id)
    view.inputs = [build_submission_view(submissions.require_row(tx, each)) for each in task.inputs]
    for item in view.inputs:
        item.title = tasks.require_row(tx, item.task_id).title
    instructions = [
        InstructionView(each.text, each.from_owner)
        for each in run.instructions
        if task.id in each.task_ids or not (each.task_ids or task.housekeeping)
    ]
    if instructions:
        view.instructions, view.parent_instruction = instructions, instructions[-1].text
    view.files = get_extensions(tx).workspace.list_artifacts(tx, run, reader)
    if task.repository:
        view.repository = repositories.build_step(tx, task)
        view.files = repositories.select_bundles(task, view.repository, nodes.get_row(tx, reader), view.files)
    elif view.inputs:
        get_extensions(tx).workspace.add_file_changes(tx, run, view.inputs)
    view.ignore_rules = run.terms.ignore_rules or UNSET
    if task.attempt > 1 and run.terms.origin == "goal":
        for row in submissions.find_rows(tx, task_id=task.id, order="-created_at", limit=1):
            view.earlier_result = build_submission_view(row)
    run_sections = [] if task.housekeeping else [run.recalled, guidance.format_guidance(run)]
    view.body = "\n\n".join(filter(None, [task.brief, task.context, *run_sections]))


def build_task_detail(tx: Transaction, caller: Caller, run: Run, task: Task) -> TaskView:
    own_assignments = [
        row
        for row in assignments.find_rows(tx, task_id=task.id, order="created_at")
        if row.node_id == caller.node_id
    ]
    view = build_assignee_view(tx, task, own_assignments[-1]) if own_assignments else build_task_summary(task)
    if task.key != ROOT_KEY:
        return view
    apply_run_phase(view, run)
    if subtasks := list_subtasks(tx, caller, run):
        view.child_progress = compute_progress(subtasks)
        view.child_result_summary = [
            subtask.result_asset_id
            for subtask in subtasks
            if subtask.result_asset_id and not subtask.panel and subtask.role not in _NON_PROGRESS_ROLES
        ]
    if run.answer_id and permissions.can_read_all_results(caller, run):
        view.answer = build_submission_view(submissions.require_row(tx, run.answer_id))
    if run.status == "settled":
        view.payouts = build_payout_views(run)
    return view


def apply_run_phase(root_view: TaskView, run: Run) -> TaskView:
    if run.status != "running":
        root_view.phase = run.status
    return root_view


def list_active_assignments(tx: Transaction, node_id: str, limit: int | None = None) -> list[Assignment]:
    """Return the active assignments of `node_id`, oldest first."""
    rows = [
        row
        for state in sorted(ACTIVE_STATES)
        for row in assignments.find_rows(tx, node_id=node_id, state=state, limit=limit)
    ]
    return sorted(rows, key=lambda row: row.created_at)[:limit]


def list_assignment_views(tx: Transaction, caller: Caller, limit: int) -> list[AssignmentView]:
    """Return the calling node's active assignments, then its most recent others."""
    latest = assignments.find_rows(tx, node_id=caller.node.id, order="-created_at", limit=limit)
    rows = [
        *list_active_assignments(tx, caller.node.id, limit),
        *(row for row in latest if row.state not in ACTIVE_STATES),
    ]
    rows = [row for row in rows if row.org_id in caller.scopes][:limit]
    tasks_by_id = tasks.get_rows_by_id(tx, (row.task_id for row in rows))
    return [
        build_assignment_view(row, build_assignee_view(tx, tasks_by_id[row.task_id], row)) for row in rows
    ]


def list_subtasks(tx: Transaction, caller: Caller, run: Run) -> list[Task]:
    subtasks = permissions.filter_visible_tasks(
        tx, caller, run, (task for task in tasks.find_rows(tx, run_id=run.id) if task.key != ROOT_KEY)
    )
    return sorted(subtasks, key=lambda task: (task.created_at, task.role == "aggregator", task.key))


def compute_progress(subtasks: list[Task]) -> Progress:
    counted = [
        subtask
        for subtask in subtasks
        if subtask.role not in _NON_PROGRESS_ROLES and subtask.state != "cancelled"
    ]
    return Progress(sum(subtask.state == "completed" for subtask in counted), len(counted))


def build_submission_view(row: Submission) -> SubmissionView:
    return SubmissionView(
        row.id,
        row.task_id,
        row.node_id,
        row.asset_id,
        format_time(row.created_at),
        get_asset_content(row.asset),
    )


def build_assignment_view(row: Assignment, task: TaskView) -> AssignmentView:
    return AssignmentView(
        row.id,
        row.id,
        row.task_id,
        row.node_id,
        row.state,
        format_time(row.created_at),
        format_time(row.expires_at),
        task,
    )


def build_payout_views(run: Run) -> list[PayoutView]:
    return [
        PayoutView(payout.role, payout.node_id, to_credits(payout.cents))
        for payout in escrow.list_total_payouts(run)
    ]
