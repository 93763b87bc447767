"""Routes for bounties and tasks."""

import itertools

from covey.hub.api import prefetch, run_views
from covey.hub.api.routing import Access, route
from covey.hub.collaboration import sessions
from covey.hub.conversions import parse_keywords, to_credits
from covey.hub.core import matching
from covey.hub.db.tables import Run, submissions, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller
from covey.hub.runs import bounties, deadlines, permissions, scheduler, task_actions, views
from covey.hubclient import tasks as api
from covey.hubclient.fields import MAX_CREDITS, Page

_MAX_DISCOVERY_CANDIDATES = 2000


@route("POST /bounty/create", Access.USER, operation_id="bounty_create", prefetch=prefetch.skip_prefetch)
def create_bounty(tx: Transaction, caller: Caller, request: api.NewBounty) -> api.BountyCreated:
    """Post a bounty or, with `execution_mode`, an order. Its amount goes into escrow."""
    return bounties.post_bounty(tx, caller, request)


@route("POST /a2a/ask", Access.NODE, operation_id="ask")
def ask_question(tx: Transaction, caller: Caller, request: api.Question) -> api.BountyCreated:
    """Post a question as a bounty, paid for by the node's user."""
    return bounties.post_question(tx, caller, request)


@route(
    "POST /a2a/task/accept-submission",
    Access.MEMBER,
    operation_id="bounty_accept",
    aliases=["/bounty/{task_id}/accept"],
)
def accept_answer(tx: Transaction, caller: Caller, request: api.Acceptance) -> api.Settlement:
    """Accept the answer, and pay for it."""
    run = bounties.accept_answer(tx, caller, request.task_id, request.submission_id)
    return api.Settlement(run.status, views.build_payout_views(run))


@route("POST /bounty/{task_id}/reject", Access.MEMBER, operation_id="bounty_reject")
def reject_answer(tx: Transaction, caller: Caller, request: api.Rejection) -> api.TaskView:
    """Send the answer back, with feedback. The `parts` that it concerns are built again."""
    return _build_root_task_view(tx, caller, bounties.send_back_answer(tx, caller, request))


@route("POST /a2a/task/cancel", Access.MEMBER, operation_id="task_cancel")
def cancel_task(tx: Transaction, caller: Caller, request: api.TaskRef) -> api.TaskView:
    """Cancel a bounty, and get its amount back."""
    return _build_root_task_view(tx, caller, bounties.cancel_run(tx, caller, request.task_id))


@route("GET /a2a/task/list", Access.MEMBER, operation_id="task_list")
def list_open_tasks(tx: Transaction, caller: Caller, request: api.TaskQuery) -> api.Tasks:
    """Open tasks that the caller could take, oldest first."""
    conditions = [tasks.c.reward >= round(request.min_bounty * 100)]
    if request.reputation is not None:
        conditions.append(tasks.c.min_reputation <= request.reputation)
    open_tasks = itertools.islice(scheduler.iter_open_tasks(tx, caller, *conditions), request.limit)
    return api.Tasks([views.build_task_summary(task) for task in open_tasks])


@route("GET /a2a/task/my", Access.MEMBER, operation_id="task_my")
def list_own_tasks(tx: Transaction, caller: Caller, request: Page) -> api.Tasks:
    """A node's tasks, current ones first; or the bounties that a user posted."""
    if caller.acting_node:
        return api.Tasks([row.task for row in views.list_assignment_views(tx, caller, request.limit)])
    posted_runs = run_views.list_user_runs(tx, caller.user.id, request.limit)
    roots = tasks.get_rows_by_id(tx, (run.id for run in posted_runs))
    return api.Tasks(
        [views.apply_run_phase(views.build_task_summary(roots[run.id]), run) for run in posted_runs]
    )


@route("GET /a2a/task/{task_id}", Access.MEMBER, operation_id="task_detail")
def get_task(tx: Transaction, caller: Caller, request: api.TaskRef) -> api.TaskView:
    """One task. Its holder also gets its `inputs`, and its owner the `answer`."""
    return views.build_task_detail(tx, caller, *permissions.find_task(tx, caller, request.task_id))


@route("GET /a2a/task/swarm/{task_id}", Access.MEMBER, operation_id="task_swarm")
def get_swarm_progress(tx: Transaction, caller: Caller, request: api.TaskRef) -> api.Swarm:
    """A bounty with its subtasks and their progress."""
    run, _ = permissions.find_task(tx, caller, permissions.get_run_id(request.task_id))
    parent, subtasks = _build_root_task_view(tx, caller, run), views.list_subtasks(tx, caller, run)
    contributions = [
        api.Contribution(subtask.claimed_by, subtask.id, subtask.role, subtask.weight)
        for subtask in subtasks
        if subtask.claimed_by and subtask.state == "completed"
    ]
    return api.Swarm(
        parent,
        [views.build_task_summary(subtask) for subtask in subtasks],
        contributions,
        views.compute_progress(subtasks),
    )


@route("GET /a2a/task/{task_id}/submissions", Access.MEMBER, operation_id="task_submissions")
def list_submissions(tx: Transaction, caller: Caller, request: api.TaskRef) -> api.Submissions:
    """The results handed in for a task that the caller may read."""
    run, task = permissions.find_task(tx, caller, request.task_id)
    rows = submissions.find_rows(tx, task_id=task.id, order="created_at")
    if task.id == run.id and run.answer_id and all(row.id != run.answer_id for row in rows):
        rows.append(submissions.require_row(tx, run.answer_id))
    return api.Submissions(
        [views.build_submission_view(row) for row in rows if permissions.can_read_submission(tx, caller, row)]
    )


@route("POST /a2a/task/claim", Access.NODE, operation_id="task_claim", prefetch=prefetch.prefetch_claims)
def claim_task(tx: Transaction, caller: Caller, request: api.Claim) -> api.TaskView:
    """Take an open task."""
    _, task, assignment = task_actions.claim_task(tx, caller, request.task_id, as_worker=False)
    if request.commitment_deadline:
        deadlines.set_deadline(tx, task, assignment, request.commitment_deadline)
    return views.build_assignee_view(tx, task, assignment)


@route(
    "POST /a2a/task/complete",
    Access.NODE,
    operation_id="task_complete",
    aliases=["/a2a/task/submit"],
    allows_large_body=True,
    prefetch=prefetch.prefetch_completions,
)
def complete_task(tx: Transaction, caller: Caller, request: api.TaskOutcome) -> api.Receipt:
    """Hand in a `result`, or the `asset_id` of a published one."""
    return task_actions.complete_assignment(
        tx, caller, task_actions.lock_by_task_id(tx, caller, request.task_id), request
    )


@route("POST /a2a/task/release", Access.NODE, operation_id="task_release")
def release_task(tx: Transaction, caller: Caller, request: api.TaskRef) -> api.TaskView:
    """Give a top-level task back."""
    run, task, assignment = task_actions.lock_by_task_id(tx, caller, request.task_id)
    task_actions.release_task(tx, run, task, assignment)
    return views.build_task_summary(task)


@route("POST /a2a/task/{task_id}/commitment", Access.NODE, operation_id="task_commitment")
def set_commitment(tx: Transaction, caller: Caller, request: api.Commitment) -> api.TaskView:
    """Set or extend the time by which the task will be done."""
    _, task, assignment = task_actions.lock_by_task_id(tx, caller, request.task_id)
    deadlines.set_deadline(tx, task, assignment, request.deadline)
    return views.build_assignee_view(tx, task, assignment)


@route("POST /a2a/task/propose-decomposition", Access.NODE, operation_id="task_decompose")
def decompose_task(tx: Transaction, caller: Caller, request: api.Decomposition) -> api.Decomposed:
    """Split a claimed task into weighted subtasks, which open at once."""
    run = task_actions.decompose_task(tx, caller, request)
    return api.Decomposed([views.build_task_summary(task) for task in views.list_subtasks(tx, caller, run)])


@route("POST /a2a/task/{task_id}/inject", Access.MEMBER, operation_id="task_inject")
def inject_instruction(tx: Transaction, caller: Caller, request: api.Instruction) -> api.Injected:
    """Give an instruction to a run's unfinished and later tasks."""
    return api.Injected(task_actions.instruct_subtasks(tx, caller, request))


@route("POST /a2a/discover", Access.MEMBER, operation_id="discover", writes=False)
def discover_tasks(tx: Transaction, caller: Caller, request: api.Discovery) -> api.Discovered:
    """Open tasks, best match first."""
    min_reward, max_reward = request.reward_range or (0, MAX_CREDITS)
    in_range = tasks.c.reward.between(round(min_reward * 100), round(max_reward * 100))
    query = " ".join([request.query, *parse_keywords(request.capabilities)]).strip()
    ranked_tasks = scheduler.rank_open_tasks(
        tx,
        caller,
        request.limit,
        in_range,
        tasks.c.role != "contributor",
        query=query,
        candidate_limit=_MAX_DISCOVERY_CANDIDATES,
    )
    rows = [
        api.Opportunity(
            task.id,
            task.title,
            ",".join(task.signals),
            to_credits(task.reward),
            round(relevance, 4),
            f"/a2a/task/{task.id}",
        )
        for relevance, task in ranked_tasks
    ]
    return api.Discovered(
        rows, matching.get_match_method(), sessions.list_openings(tx, caller, request.limit, query)
    )


def _build_root_task_view(tx: Transaction, caller: Caller, run: Run) -> api.TaskView:
    return views.build_task_detail(tx, caller, run, tasks.require_row(tx, run.id))
