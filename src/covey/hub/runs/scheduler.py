"""Matches open tasks with nodes: by webhook push, by announcement, or when a node polls."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import sqlalchemy as sa

from covey.hub import events
from covey.hub.core import event_log, jobs, matching
from covey.hub.db.repository import Condition
from covey.hub.db.statements import InArray, PreparedQuery
from covey.hub.db.tables import Job, Node, Run, Task, memberships, nodes, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration
from covey.hub.identity.authentication import Caller, get_node_caller
from covey.hub.runs import eligibility, permissions, roster, transitions, views, worker_index
from covey.hub.runs.lifecycle import ACTIVE_STATES
from covey.hub.runs.worker_index import Audience, Candidate

MAX_ANNOUNCEMENT_RECIPIENTS = 20
MAX_RANKED_TASKS = 100
_MAX_STANDBYS = 3
SWEEP_INTERVAL_MS = 90_000

_ORG_ROLES_QUERY = PreparedQuery(
    sa.select(memberships.c.user_id, memberships.c.role).where(memberships.c.org_id == sa.bindparam("org"))
)


def _build_suitability_condition(node: object, reputation: object, tier: object) -> Condition:
    """Return a condition that lets the database skip most tasks that the node with the id `node` cannot take.

    `eligibility.get_ineligibility_reason` decides for the rest: a task with `allowed_models`, for example,
    may admit a node below its tier.
    """
    reserved_for, preferred = tasks.c.reserved_for, tasks.c.preferred
    return sa.and_(
        # In this form PostgreSQL can estimate each alternative, and look it up in an index if it is rare.
        sa.or_(
            reserved_for.is_(None) & preferred.is_(None),
            reserved_for.is_(None) & (preferred == node),
            (reserved_for == node) & preferred.is_(None),
            (reserved_for == node) & (preferred == node),
        ),
        tasks.c.min_reputation <= reputation,
        (tasks.c.min_model_tier <= tier) | (tasks.c.allowed_models != sa.literal_column("'[]'")),
    )


_NEXT_TASKS_QUERY = PreparedQuery(
    tasks.table.select()
    .join(runs.table, runs.c.id == tasks.c.run_id)
    .where(
        tasks.c.state == sa.literal_column("'open'"),
        sa.tuple_(tasks.c.created_at, tasks.c.id)
        > sa.tuple_(sa.bindparam("time", type_=sa.BigInteger), sa.bindparam("id", type_=sa.Text)),
        InArray(tasks.c.org_id, sa.bindparam("scopes")),
        _build_suitability_condition(
            sa.bindparam("node", type_=sa.Text), sa.bindparam("reputation"), sa.bindparam("tier")
        ),
    )
    .order_by(tasks.c.created_at, tasks.c.id)
    .limit(sa.bindparam("row_limit"))
    .with_for_update(skip_locked=True),
    locks=True,
)


def get_match_text(task: Task) -> str:
    """Return the text of `task` that is matched against a node's skills."""
    return " ".join([task.title, *task.signals])


def dispatch_task(tx: Transaction, run: Run, task: Task) -> None:
    """Push an open `task` to the best workers that have a webhook. If it is still open, announce it."""
    if task.is_over_budget:
        return
    current_assignments = transitions.list_current_assignments(tx, task)
    push_targets = _iter_push_targets(tx, task, {assignment.node_id for assignment in current_assignments})
    free_slot_count = task.crew - sum(assignment.state in ACTIVE_STATES for assignment in current_assignments)
    while free_slot_count > 0 and (node_id := next(push_targets, None)):
        if (node := nodes.lock_in_order(tx, node_id)) is None:
            jobs.schedule_job(tx, "staff_task", task.id, tx.now, run.id)
            return
        free_slot_count -= _push_task(tx, run, task, node)
    standbys = list(itertools.islice(push_targets, _MAX_STANDBYS))
    if standbys != task.standbys:
        tasks.update_row(tx, task, standbys=standbys)
    if task.state == "open":
        _announce_task(tx, task)


def retry_dispatch(tx: Transaction, job: Job) -> None:
    """Resume a dispatch deferred because waiting for the best worker's lock could have deadlocked."""
    run, task = runs.require_row(tx, job.detail, lock=True), tasks.require_row(tx, job.subject)
    if task.state == "open":
        dispatch_task(tx, run, task)


def _iter_push_targets(tx: Transaction, task: Task, attempted_ids: set[str]) -> Iterator[str]:
    """Yield the ids of workers not in `attempted_ids`: the task's standbys first, then the others by rank."""
    if task.housekeeping:
        return
    ranked = (
        candidate.node.id
        for candidate in _rank_candidates(tx, task, Audience.PUSHED)
        if candidate.node.id not in attempted_ids and _accepts_pushes(candidate.node, candidate.totals)
    )
    yield from sorted(ranked, key=lambda name: name not in task.standbys) if task.standbys else ranked


def _announce_task(tx: Transaction, task: Task) -> None:
    urgent = bool(task.reserved_for or task.preferred)
    is_broadcast = urgent or task.housekeeping or task.announcement != "task_available"
    assignee_ids = (
        {
            assignment.node_id
            for assignment in transitions.list_current_assignments(tx, task)
            if assignment.state in ACTIVE_STATES
        }
        if task.shared
        else ()
    )
    recipients = (
        candidate.node.id
        for candidate in _rank_candidates(tx, task, Audience.EVERYONE if is_broadcast else Audience.LISTENERS)
        if candidate.node.id not in assignee_ids
        and (
            urgent or not candidate.node.task_filter or eligibility.matches_task_filter(candidate.node, task)
        )
        and (
            is_broadcast
            or candidate.node.wants_tasks
            or not eligibility.get_daily_cap_error(candidate.node, candidate.totals.spent_today + 1)
        )
    )
    event = events.TaskAnnounced(**views.build_event_fields(task), announcement=task.announcement)
    for node_id in itertools.islice(recipients, MAX_ANNOUNCEMENT_RECIPIENTS):
        event_log.emit_event(tx, node_id, event, urgent=urgent)


def reserve_tasks(tx: Transaction, caller: Caller, limit: int) -> list[str]:
    """Return the ids of up to `limit` of the oldest tasks that `caller` can take, and lock their runs. Skip
    runs that are already locked.
    """
    values = _get_node_parameters(caller.node) | {"scopes": tuple(caller.scopes)}
    claimable: list[Task] = []
    cursor = (0, "")
    for page_size in itertools.chain([limit], itertools.repeat(max(limit, MAX_RANKED_TASKS))):
        page = tasks.select_rows(
            tx, _NEXT_TASKS_QUERY, values | {"time": cursor[0], "id": cursor[1], "row_limit": page_size}
        )
        claimable += (task for task in page if _can_take_task(tx, caller, task))
        if len(page) < page_size or len(claimable) >= limit:
            break
        cursor = page[-1].created_at, page[-1].id
    return [task.id for task in claimable[:limit]]


def iter_open_tasks(tx: Transaction, caller: Caller, *where: Condition) -> Iterator[Task]:
    """Yield the open tasks that `caller` can take or, for a user, see. Oldest first, housekeeping last."""
    node, columns = caller.acting_node, tasks.c
    where += (
        _build_suitability_condition(**_get_node_parameters(node))
        if node
        else columns.reserved_for.is_(None),
        columns.org_id.in_(caller.scopes),
    )
    is_listed = _can_take_task if node else _can_see_task
    cursor_condition: tuple[Condition, ...] = ()
    housekeeping_tasks: list[Task] = []
    while True:
        page = tasks.find_rows(
            tx, *where, *cursor_condition, state="open", order="created_at id", limit=MAX_RANKED_TASKS
        )
        claimable = [task for task in page if is_listed(tx, caller, task)]
        housekeeping_tasks += (task for task in claimable if task.housekeeping)
        yield from (task for task in claimable if not task.housekeeping)
        if len(page) < MAX_RANKED_TASKS:
            yield from housekeeping_tasks
            return
        cursor_condition = (sa.tuple_(columns.created_at, columns.id) > (page[-1].created_at, page[-1].id),)


def rank_open_tasks(
    tx: Transaction,
    caller: Caller,
    limit: int,
    *where: Condition,
    query: str = "",
    candidate_limit: int = MAX_RANKED_TASKS,
) -> list[tuple[float, Task]]:
    """Return the `limit` best (score, task) pairs among the `candidate_limit` oldest open tasks.

    Tasks are matched against `query` or, if that is empty, the node's skills.
    """
    candidates = list(itertools.islice(iter_open_tasks(tx, caller, *where), max(limit, candidate_limit)))
    query = query or (registration.format_skills(caller.acting_node) if caller.acting_node else "")
    scores = matching.score_matches(query, [get_match_text(task) for task in candidates])
    return sorted(zip(scores, candidates, strict=True), key=lambda pair: (pair[1].housekeeping, -pair[0]))[
        :limit
    ]


def get_ranking_factors(node: Node, totals: eligibility.NodeTotals, match: float) -> matching.Factors:
    return Candidate(node, totals).get_factors(match)


def _get_node_parameters(node: Node) -> dict[str, object]:
    """Return the values of the parameters of `_build_suitability_condition`."""
    return {"node": node.id, "reputation": node.reputation, "tier": node.tier}


def _can_see_task(tx: Transaction, caller: Caller, task: Task) -> bool:
    return permissions.can_see_task(tx, caller, runs.require_row(tx, task.run_id), task)


def _can_take_task(tx: Transaction, caller: Caller, task: Task) -> bool:
    if task.is_over_budget or eligibility.get_ineligibility_reason(
        caller.node, caller.roles.get(task.org_id), task
    ):
        return False
    if task.role == "contributor" and not roster.can_join(
        tx, runs.require_row(tx, task.run_id), caller.node.id
    ):
        return False
    return not task.shared or all(
        assignment.node_id != caller.node_id or assignment.state not in {*ACTIVE_STATES, "completed"}
        for assignment in transitions.list_current_assignments(tx, task)
    )


def list_eligible_nodes(tx: Transaction, task: Task) -> list[Node]:
    """Return the online nodes that may take `task`, or the node it is reserved for. Do not mutate them."""
    candidates = (
        [nodes.require_row(tx, task.reserved_for)]
        if task.reserved_for
        else worker_index.list_online_nodes(tx)
    )
    return list(filter(_build_eligibility_filter(tx, task), candidates))


def _rank_candidates(tx: Transaction, task: Task, audience: Audience) -> Iterator[Candidate]:
    """Yield the eligible candidates, best first."""
    candidates: Iterable[Candidate]
    if task.reserved_for:
        candidates = [worker_index.load_candidate(tx, task.reserved_for)]
    else:
        candidates = worker_index.rank_candidates(tx, get_match_text(task), audience)
    is_eligible = _build_eligibility_filter(tx, task)
    return (candidate for candidate in candidates if is_eligible(candidate.node))


def _build_eligibility_filter(tx: Transaction, task: Task) -> Callable[[Node], bool]:
    roles: dict[str | None, str] = (
        dict(tx.fetch_rows(_ORG_ROLES_QUERY, org=task.org_id)) if task.org_id else {}
    )
    if task.role == "contributor":
        run = runs.require_row(tx, task.run_id)
        team = {member.node_id for member in roster.list_members(tx, run)}
        if roster.is_full(run, len(team)):
            return lambda node: (
                node.id in team
                and not eligibility.get_ineligibility_reason(node, roles.get(node.user_id), task)
            )
    return lambda node: not eligibility.get_ineligibility_reason(node, roles.get(node.user_id), task)


def _accepts_pushes(node: Node, totals: eligibility.NodeTotals) -> bool:
    return (
        bool(node.webhook_url)
        and totals.reliability > transitions.MIN_RELIABILITY
        and not eligibility.get_worker_error(node, totals)
    )


def _push_task(tx: Transaction, run: Run, task: Task, node: Node) -> bool:
    """Assign `task` to `node` if it has capacity. Requires the node's lock, since another run may be filling
    its last slot.
    """
    if not (
        registration.is_online(tx, node) and _accepts_pushes(node, eligibility.read_node_totals(tx, node.id))
    ):
        return False
    transitions.assign_task(tx, run, task, node, pushed=True)
    return True


def fill_worker(tx: Transaction, job: Job) -> None:
    """Push one open task to a worker with spare capacity, and reschedule for the next."""
    node = nodes.require_row(tx, job.subject)
    if not _accepts_pushes(node, eligibility.read_node_totals(tx, node.id)):
        return
    caller = get_node_caller(tx, node)
    for _, candidate in rank_open_tasks(tx, caller, MAX_RANKED_TASKS):
        if _has_free_slot(tx, candidate, node):
            run, task = runs.require_row(tx, candidate.run_id, lock=True), tasks.require_row(tx, candidate.id)
            is_taken = not (
                task.state == "open" and _can_take_task(tx, caller, task) and _has_free_slot(tx, task, node)
            )
            if is_taken or _push_task(tx, run, task, nodes.require_row(tx, node.id, lock=True)):
                jobs.schedule_job(tx, job.kind, node.id, tx.now)
            return


def _has_free_slot(tx: Transaction, task: Task, node: Node) -> bool:
    current_assignments = transitions.list_current_assignments(tx, task)
    assignee_count = sum(
        assignment.state in {*ACTIVE_STATES, "completed"} for assignment in current_assignments
    )
    return (
        not task.housekeeping
        and assignee_count < task.crew
        and all(assignment.node_id != node.id for assignment in current_assignments)
    )


def sweep_workers(tx: Transaction, _: Job) -> None:
    """Catch capacity changes that trigger no job, such as a daily cap reset or a worker reconnecting."""
    online = nodes.c.seen_at > tx.now - registration.OFFLINE_AFTER_MS
    if tasks.find_rows(tx, state="open", limit=1):
        for node in nodes.find_rows(tx, online, nodes.c.webhook_url != "", worker_enabled=True):
            jobs.schedule_job(tx, "fill_worker", node.id, tx.now)
