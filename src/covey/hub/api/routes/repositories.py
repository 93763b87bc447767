"""Routes through which the owner of a repository run sends its base commit to the workers' clones."""

from msgspec.structs import replace

from covey.hub.api.routing import Access, route
from covey.hub.collaboration import workspace
from covey.hub.db.tables import memberships, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import orgs
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions, scheduler, worker_index
from covey.hubclient import runs as api
from covey.hubclient.fields import Status
from covey.protocol.repository_runs import MAX_SOURCES


@route("POST /a2a/repository/clones", Access.MEMBER, operation_id="repository_clones")
def list_clones(tx: Transaction, caller: Caller, request: api.CloneQuery) -> api.Clones:
    """The clones of a repository in which online workers could work on a goal of yours."""
    if request.task_id:
        run, _ = permissions.find_task(tx, caller, request.task_id)
        permissions.require_owner(caller, run)
        org_id, user_ids = run.org_id, {run.user_id}
    else:
        org_id, user_ids = orgs.resolve_scope(caller), {caller.user.id}
    if org_id:
        members = memberships.find_rows(tx, org_id=org_id)
        user_ids = {member.user_id for member in members if orgs.can_work(member.role)}
    return api.Clones(
        [
            node.clone
            for node in worker_index.list_online_nodes(tx)
            if node.user_id in user_ids and not set(node.clone.project).isdisjoint(request.project)
        ]
    )


@route("POST /a2a/task/{task_id}/base", Access.MEMBER, operation_id="repository_base", allows_large_body=True)
def add_base_sources(tx: Transaction, caller: Caller, request: api.BaseUpload) -> Status:
    """Add bundles of a repository run's base, so that clones which lack it are offered the run's steps."""
    run, _ = permissions.find_task(tx, caller, request.task_id, lock=True)
    permissions.require_owner(caller, run)
    if run.terms.repository is None or run.status != "running":
        raise ApiError(409, "wrong_mode", "It is not a running repository run.", "Submit a new goal.")
    workspace.add_artifacts(tx, run, run.id, None, request.attachments)
    sources = list((run.terms.repository.sources | request.sources).items())[-MAX_SOURCES:]
    repository = replace(run.terms.repository, sources=dict(sources))
    runs.update_row(tx, run, terms=replace(run.terms, repository=repository))
    for task in tasks.find_rows(tx, run_id=run.id):
        tasks.update_row(tx, task, repository=repository)
        if task.state == "open":
            scheduler.dispatch_task(tx, run, task)
    return Status("ok")
