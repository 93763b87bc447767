"""Routes for the worker pool."""

from covey.hub.api import prefetch
from covey.hub.api.routing import Access, route
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller
from covey.hub.runs import questions, scheduler, task_actions, views, worker_pool
from covey.hubclient.fields import Page
from covey.hubclient.nodes import Worker, WorkerRegistration
from covey.hubclient.tasks import (
    AssignmentOutcome,
    AssignmentRef,
    Assignments,
    AssignmentView,
    Failure,
    Receipt,
    TaskRef,
    Tasks,
    WorkQuestion,
)


@route("POST /a2a/worker/register", Access.NODE, operation_id="worker_register")
def register_worker(tx: Transaction, caller: Caller, request: WorkerRegistration) -> Worker:
    """Join or leave the pool. An agent may join only with its operator's consent."""
    worker_pool.register_worker(tx, caller, request)
    return Worker(caller.node.id, caller.node.worker_enabled, caller.node.domains, caller.node.max_load)


@route("GET /a2a/work/available", Access.NODE, operation_id="work_available")
def list_available_work(tx: Transaction, caller: Caller, request: Page) -> Tasks:
    """Tasks that this worker has room for, best match first."""
    ranked_tasks = (
        scheduler.rank_open_tasks(tx, caller, request.limit)
        if worker_pool.has_capacity(tx, caller.node)
        else []
    )
    return Tasks([views.build_task_summary(task) for _, task in ranked_tasks])


@route("GET /a2a/work/my", Access.NODE, operation_id="work_my")
def list_own_assignments(tx: Transaction, caller: Caller, request: Page) -> Assignments:
    """This node's assignments, active ones first."""
    return Assignments(views.list_assignment_views(tx, caller, request.limit))


@route(
    "POST /a2a/work/claim", Access.NODE, operation_id="work_claim", prefetch=prefetch.prefetch_worker_claims
)
def claim_work(tx: Transaction, caller: Caller, request: TaskRef) -> AssignmentView:
    """Take a task and accept it, in one step."""
    _, task, assignment = task_actions.claim_task(tx, caller, request.task_id, as_worker=True)
    return views.build_assignment_view(assignment, views.build_assignee_view(tx, task, assignment))


@route("POST /a2a/work/accept", Access.NODE, operation_id="work_accept")
def accept_assignment(tx: Transaction, caller: Caller, request: AssignmentRef) -> AssignmentView:
    """Accept an assignment that the hub pushed."""
    _, task, assignment = task_actions.lock_by_assignment_id(tx, caller, request.assignment_id)
    task_actions.accept_assignment(tx, assignment)
    return views.build_assignment_view(assignment, views.build_assignee_view(tx, task, assignment))


@route(
    "POST /a2a/work/complete",
    Access.NODE,
    operation_id="work_complete",
    allows_large_body=True,
    prefetch=prefetch.prefetch_assignment_completions,
)
def complete_assignment(tx: Transaction, caller: Caller, request: AssignmentOutcome) -> Receipt:
    """Hand in a `result`, or the `result_asset_id` of a published one."""
    return task_actions.complete_assignment(
        tx, caller, task_actions.lock_by_assignment_id(tx, caller, request.assignment_id), request
    )


@route("POST /a2a/work/fail", Access.NODE, operation_id="work_fail")
def fail_assignment(tx: Transaction, caller: Caller, request: Failure) -> AssignmentView:
    """Say that the work cannot be done, so that it goes to another worker."""
    run, task, assignment = task_actions.lock_by_assignment_id(tx, caller, request.assignment_id)
    if assignment.state != "failed":
        # Only a goal has an owner who follows it, and can retry it.
        is_final = request.is_final and run.terms.origin == "goal"
        task_actions.abandon_assignment(tx, run, task, assignment, "fail", request.reason, is_final=is_final)
    return views.build_assignment_view(assignment, views.build_task_summary(task))


@route("POST /a2a/work/ask", Access.NODE, operation_id="work_ask")
def ask_question(tx: Transaction, caller: Caller, request: WorkQuestion) -> AssignmentView:
    """Give a goal's step back until its owner answers `question`. In any other run, it is a failure."""
    _, task, assignment = context = task_actions.lock_by_assignment_id(tx, caller, request.assignment_id)
    questions.ask_question(tx, context, request.question)
    return views.build_assignment_view(assignment, views.build_task_summary(task))


@route("POST /a2a/work/release", Access.NODE, operation_id="work_release")
def release_assignment(tx: Transaction, caller: Caller, request: AssignmentRef) -> AssignmentView:
    """Give work back because the worker is stopping. It counts as no failure. The owner is shown `reason`."""
    run, task, assignment = task_actions.lock_by_assignment_id(tx, caller, request.assignment_id)
    if assignment.state != "cancelled":
        task_actions.abandon_assignment(tx, run, task, assignment, "cancel", request.reason)
    return views.build_assignment_view(assignment, views.build_task_summary(task))
