"""Authorization: who may see a task, read a result or control a run."""

from collections.abc import Iterable
from typing import Any

from covey.hub.db.tables import Run, Submission, Task, assignments, members, nodes, runs, tasks, users
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity.authentication import Caller
from covey.hub.modes.base import BLIND_PHASE, ROOT_KEY, Mode
from covey.hub.modes.registry import get_mode
from covey.hub.runs import eligibility
from covey.hub.runs.lifecycle import ACTIVE_STATES


def is_private_run(run: Run) -> bool:
    """Return the value of `is_private` for a new `run`.

    Bounties, goals with a reward and open sessions are advertised to the whole hub. A goal that was confirmed
    in a conversation quotes that conversation, so it is private even with a reward, as a repository run is.
    """
    match run.terms.origin:
        case "goal":
            return not run.bounty or bool(run.terms.source_id or run.terms.repository)
        case "node":
            return not run.bounty and get_mode(run).membership != "open"
        case origin:
            return origin == "hub"


def list_trusted_users(tx: Transaction, run: Run) -> list[str]:
    """Return the ids of the users whose agents may read the conversation `run`: its owner and the admins."""
    return sorted({run.user_id, *(user.id for user in users.find_rows(tx, users.c.is_admin))})


def is_owner(caller: Caller, run: Run) -> bool:
    """Return whether `caller` is the paying user, the requesting node or an admin.

    The user's other nodes are not owners. Nor is an admin if the run is private and has no bounty to settle.
    """
    if caller.is_admin and (run.bounty or not run.is_private):
        return True
    return caller.user.id == run.user_id and (caller.is_user or caller.node_id == run.node_id)


def require_owner(caller: Caller, run: Run) -> None:
    if not is_owner(caller, run):
        raise ApiError(403, "not_owner", "Only whoever posted this bounty can do that.", "Use their token.")


def can_see_run(tx: Transaction, caller: Caller, run: Run) -> bool:
    """Return whether `caller` may read the title and description of `run`."""
    return is_owner(caller, run) or (run.terms.origin != "hub" and _has_run_access(tx, caller, run))


def can_see_task(tx: Transaction, caller: Caller, run: Run, task: Task) -> bool:
    return bool(filter_visible_tasks(tx, caller, run, [task]))


def filter_visible_tasks(tx: Transaction, caller: Caller, run: Run, run_tasks: Iterable[Task]) -> list[Task]:
    """Return those of `run_tasks`, which all belong to `run`, that `caller` can see."""
    if not (is_owner(caller, run) or _has_run_access(tx, caller, run)):
        return []
    return [task for task in run_tasks if _is_addressable(caller, run, task)]


def _has_run_access(tx: Transaction, caller: Caller, run: Run) -> bool:
    """Return whether the privacy of `run` admits `caller`, who is not its owner."""
    if run.org_id not in caller.scopes:
        return False
    if not run.is_private:
        return True
    if run.terms.origin != "hub" and (run.org_id or caller.user.id == run.user_id):
        return True
    return _is_offered(tx, caller, run) or _has_worked_on(tx, caller, run)


def _is_offered(tx: Transaction, caller: Caller, run: Run) -> bool:
    """Return whether `caller` is a node that was invited to `run` or could claim one of its tasks now."""
    node, role = caller.acting_node, caller.roles.get(run.org_id)
    return node is not None and (
        node.id in run.terms.team
        or any(
            task.state == "open" and not eligibility.get_ineligibility_reason(node, role, task)
            for task in tasks.find_rows(tx, run_id=run.id)
        )
    )


def _is_addressable(caller: Caller, run: Run, task: Task) -> bool:
    """Apply the visibility rules other than `is_private`."""
    if is_owner(caller, run):
        return True
    if task.key == ROOT_KEY and run.terms.origin == "hub":
        return False
    return task.org_id in caller.scopes and task.reserved_for in (None, caller.node_id)


def find_task(tx: Transaction, caller: Caller, task_id: str, *, lock: bool = False) -> tuple[Run, Task]:
    """Return the task and its run, or raise a 404 if `caller` cannot see it.

    With `lock`, nothing else can change the run or any of its tasks until this transaction ends.
    """
    run, task = _find_addressable_task(tx, caller, task_id, lock)
    if not can_see_task(tx, caller, run, task):
        raise build_not_found_error("task", task_id)
    return run, task


def lock_task_for_worker(tx: Transaction, caller: Caller, task_id: str) -> tuple[Run, Task]:
    """Like `find_task` with `lock`, but also for a private run, so that a node that loses a claim gets a 409.

    The caller must disclose nothing of the task until it has checked the node's eligibility or assignment.
    """
    return _find_addressable_task(tx, caller, task_id, lock=True)


def _find_addressable_task(tx: Transaction, caller: Caller, task_id: str, lock: bool) -> tuple[Run, Task]:
    run = runs.get_row(tx, get_run_id(task_id), lock=lock)
    task = run and tasks.get_row(tx, task_id)
    if not (run and task and _is_addressable(caller, run, task)):
        raise build_not_found_error("task", task_id)
    return run, task


def find_run(
    tx: Transaction, caller: Caller, run_id: str, mode: Mode[Any] | None, *, lock: bool = False
) -> Run:
    """Return the run, or raise a 404. `mode` is its expected mode, or None to accept any."""
    run = runs.get_row(tx, run_id, lock=lock)
    if not (run and mode in (None, get_mode(run)) and can_see_run(tx, caller, run)):
        raise build_not_found_error(mode.name if mode else "team", run_id)
    return run


def lock_run_for_worker(tx: Transaction, caller: Caller, run_id: str, mode: Mode[Any]) -> Run:
    """Like `lock_task_for_worker`, for a route that names the run rather than one of its tasks."""
    run = runs.get_row(tx, run_id, lock=True)
    if not (run and get_mode(run) is mode and (is_owner(caller, run) or run.org_id in caller.scopes)):
        raise build_not_found_error(mode.name, run_id)
    return run


def is_blind(run: Run) -> bool:
    return run.phase == BLIND_PHASE and run.status == "running"


def get_run_id(task_id: str) -> str:
    return task_id.partition("-")[0]


def can_read_all_results(caller: Caller, run: Run) -> bool:
    """Return whether `caller` owns `run` or, outside a blind phase, is a user in its organisation."""
    return is_owner(caller, run) or (_is_org_user(caller, run) and not is_blind(run))


def is_participant(tx: Transaction, caller: Caller, run: Run) -> bool:
    """Return whether `caller` may follow `run`: its events, files, messages and structure."""
    if is_owner(caller, run) or _is_org_user(caller, run):
        return True
    return run.terms.origin != "hub" and _has_worked_on(tx, caller, run)


def can_read_files(tx: Transaction, caller: Caller, run: Run) -> bool:
    """The planner of a conversation is no participant, and reads its files only while it holds a turn."""
    return is_participant(tx, caller, run) or any(
        assignment.state in ACTIVE_STATES and can_act_for_node(tx, caller, assignment.node_id)
        for assignment in assignments.find_rows(tx, run_id=run.id)
        if run.org_id in caller.scopes
    )


def _is_org_user(caller: Caller, run: Run) -> bool:
    return caller.is_user and run.org_id in caller.roles and run.terms.origin != "hub"


def _has_worked_on(tx: Transaction, caller: Caller, run: Run) -> bool:
    node_ids = {assignment.node_id for assignment in assignments.find_rows(tx, run_id=run.id)}
    node_ids |= {member.node_id for member in members.find_rows(tx, run_id=run.id, active=True)}
    # A session's `terms.team` lists invitees, who may not have joined.
    node_ids |= set(run.terms.team if get_mode(run).membership != "open" else ())
    return run.org_id in caller.scopes and any(can_act_for_node(tx, caller, node_id) for node_id in node_ids)


def require_participant(tx: Transaction, caller: Caller, run: Run) -> None:
    if not is_participant(tx, caller, run):
        message = "Only its owner and those who work on it can do that."
        raise ApiError(403, "not_participant", message, "Join it, or claim one of its tasks.")


def require_worker(tx: Transaction, caller: Caller, run: Run) -> None:
    """Raise unless `caller` is an active session member or has an active assignment in `run`."""
    member = members.get_row(tx, run.id, caller.node_id) if get_mode(run).membership == "open" else None
    own_assignments = assignments.find_rows(tx, run_id=run.id, node_id=caller.node_id)
    if not ((member and member.active) or any(row.state in ACTIVE_STATES for row in own_assignments)):
        message = "Only those who are working on it can do that."
        raise ApiError(403, "not_participant", message, "Join it, or claim one of its tasks.")


def can_act_for_node(tx: Transaction, caller: Caller, node_id: str) -> bool:
    node = nodes.get_row(tx, node_id) if caller.is_user else None
    return node_id == caller.node_id or (node is not None and caller.can_act_for(node))


def can_read_submission(tx: Transaction, caller: Caller, submission: Submission) -> bool:
    """Return whether `caller` may read `submission`. A worker reads only its own results and its tasks'
    inputs.
    """
    run = runs.require_row(tx, submission.run_id)
    if can_read_all_results(caller, run):
        return True
    if run.org_id not in caller.scopes:
        return False
    own_assignments = [
        row for row in assignments.find_rows(tx, run_id=run.id) if row.node_id == caller.node_id
    ]
    return can_act_for_node(tx, caller, submission.node_id) or any(
        submission.id in tasks.require_row(tx, row.task_id).inputs for row in own_assignments
    )
