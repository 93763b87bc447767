"""Removes a node, an organisation or one of its members, with their assignments and team memberships."""

import functools
import itertools
from typing import Any

from covey.hub.collaboration import teams
from covey.hub.core import event_log
from covey.hub.core.jobs import WEBHOOK_QUEUE
from covey.hub.db.tables import (
    Node,
    assets,
    events,
    invitations,
    jobs,
    members,
    memberships,
    nodes,
    orgs,
    recipes,
    runs,
    subscriptions,
    templates,
)
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.events import NodePresumedGone, decode_subject
from covey.hub.modes.registry import get_mode
from covey.hub.runs import permissions, settlement, task_actions, views
from covey.hub.runs.lifecycle import ACTIVE_STATES

_DELETE_BATCH_SIZE = 500


def revoke_org_access(tx: Transaction, user_id: str, org_id: str) -> None:
    """Call after the membership is deleted. The user can still follow the runs that they paid for."""
    node_ids = [node.id for node in nodes.find_rows(tx, user_id=user_id)]
    task_actions.release_user_assignments(tx, user_id, org_id)
    _leave_teams(tx, node_ids, org_id)
    _delete_org_events(tx, user_id, node_ids, org_id)


def remove_node(tx: Transaction, node: Node) -> None:
    """Revoke the secret of `node` and reopen its tasks. Its owner is still paid for its finished work."""
    active_assignments = sorted(views.list_active_assignments(tx, node.id), key=lambda row: row.run_id)
    for assignment in active_assignments:
        # Lock order: runs before nodes.
        runs.require_row(tx, assignment.run_id, lock=True)
    _leave_teams(tx, [node.id])
    # Do this before releasing, so that no reopened task is pushed to this node again.
    nodes.update_row(
        tx, node, is_removed=True, takes_work=False, worker_enabled=False, webhook_url="", seen_at=0
    )
    for row in active_assignments:
        run, task, assignment = task_actions.lock_assignment(tx, row)
        if assignment.state in ACTIVE_STATES:
            task_actions.abandon_assignment(tx, run, task, assignment, "cancel")
    subscriptions.delete_rows(tx, subscriptions.c.node_id == node.id)
    jobs.delete_rows(tx, jobs.c.subject == node.id, jobs.c.queue == WEBHOOK_QUEUE)
    # The event wakes the node's open streams, which then fail to authenticate, so it learns at once.
    event_log.emit_event(tx, node.id, NodePresumedGone(), urgent=True)


def delete_org(tx: Transaction, org_id: str) -> None:
    """Delete an organisation that has no unfinished run. Each finished run stays readable by its owner."""
    orgs.require_row(tx, org_id, lock=True)
    live_runs = runs.find_rows(tx, status=["running", "awaiting_acceptance"], org_id=org_id, order="id")
    if count := sum(run.terms.origin != "hub" for run in live_runs):
        message = f"The organisation has {count} unfinished task{'s' * (count > 1)}."
        raise ApiError(409, "org_in_use", message, "Accept or cancel each one first.")
    for row in live_runs:
        if (run := runs.require_row(tx, row.id, lock=True)).status == "running":
            settlement.abort_run(tx, run, "cancel", "Its organisation was deleted.")
    # No node could take the steps of a retry.
    for run in runs.find_rows(tx, status=["failed", "expired"], org_id=org_id, order="id"):
        runs.update_row(tx, run, interrupted={})
    for table in (memberships, invitations, recipes, templates):
        table.delete_rows(tx, table.c.org_id == org_id)
    orgs.delete_rows(tx, orgs.c.id == org_id)


def _leave_teams(tx: Transaction, node_ids: list[str], org_id: str | None = None) -> None:
    """Remove the nodes from the teams in `org_id` or, if that is None, from all teams."""
    active_members = [
        member for node_id in node_ids for member in members.find_rows(tx, node_id=node_id, active=True)
    ]
    for member in sorted(active_members, key=lambda member: member.run_id):
        if org_id not in (None, runs.require_row(tx, member.run_id).org_id):
            continue
        run = runs.require_row(tx, member.run_id, lock=True)
        if get_mode(run).membership == "open" and teams.is_live(run):
            teams.leave_team(tx, run, member)
        else:
            members.update_row(tx, member, active=False)


def _delete_org_events(tx: Transaction, user_id: str, node_ids: list[str], org_id: str) -> None:
    @functools.cache
    def is_revoked_run(run_id: str, stream: str) -> bool:
        run = runs.get_row(tx, run_id)
        return run is not None and run.org_id == org_id and stream not in (run.user_id, run.node_id)

    def is_revoked_event(stream: str, payload: dict[str, Any]) -> bool:
        subject = decode_subject(payload)
        if subject.task_id:
            return is_revoked_run(permissions.get_run_id(subject.task_id), stream)
        return subject.asset_id is not None and assets.get_row(tx, subject.asset_id, org_id) is not None

    for stream in (user_id, *node_ids):
        revoked_seqs = [
            event.seq
            for event in events.find_rows(tx, stream=stream)
            if is_revoked_event(stream, event.payload)
        ]
        for batch in itertools.batched(revoked_seqs, _DELETE_BATCH_SIZE, strict=False):
            events.delete_rows(tx, events.c.stream == stream, events.c.seq.in_(batch))
        for job in jobs.find_rows(tx, subject=stream, queue=WEBHOOK_QUEUE):
            if is_revoked_event(stream, job.detail["payload"]):
                jobs.delete_rows(tx, jobs.c.id == job.id)
