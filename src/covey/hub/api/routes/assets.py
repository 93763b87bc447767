"""Routes for publishing and fetching assets."""

from covey.hub.api.routing import Access, route
from covey.hub.assets import bundles, publishing, search_index
from covey.hub.conversions import parse_keywords
from covey.hub.core import matching
from covey.hub.db.tables import Asset, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import orgs
from covey.hub.identity.authentication import Caller
from covey.hub.memory import knowledge
from covey.hub.runs import bounties, results, scheduler, views
from covey.hubclient.assets import (
    AssetLookup,
    AssetQuery,
    AssetRef,
    AssetRow,
    Assets,
    Bundle,
    Decision,
    Fetch,
    Fetched,
    Permit,
    Report,
    Revocation,
    Validity,
)
from covey.hubclient.fields import Nothing, Status
from covey.hubclient.tasks import Question

_MAX_FETCH_RESULTS, _MAX_LESSONS = 20, 5


@route("POST /a2a/publish", Access.NODE, operation_id="publish", envelope="publish")
def publish_bundle(tx: Transaction, caller: Caller, request: Bundle) -> Decision:
    """Publish a Gene with its Capsule."""
    return publishing.publish_bundle(tx, caller, request)


@route("POST /a2a/validate", Access.NODE, operation_id="validate", envelope="validate", writes=False)
def validate_bundle(tx: Transaction, caller: Caller, request: Bundle) -> Validity:
    """Check a bundle without storing it."""
    bundles.validate_bundle(request.assets)
    return Validity(True)


@route("POST /a2a/fetch", Access.NODE, operation_id="fetch", envelope="fetch", idempotency_field="questions")
def fetch_assets(tx: Transaction, caller: Caller, request: Fetch) -> Fetched:
    """Promoted assets, exactly as published; also tasks, and questions that become bounties."""
    if request.questions and "ask" in orgs.get_effective_policy(tx, caller).blocked_tools:
        raise ApiError(
            403, "tool_blocked", "The swarm policy lists ask in blockedTools.", "Send no questions."
        )
    created_bounties = [
        bounties.post_question(tx, caller, Question(q) if isinstance(q, str) else q)
        for q in request.questions
    ]
    response = Fetched([], [], created_bounties)
    if request.include_tasks or request.tasks_only:
        active_assignments = [
            assignment
            for assignment in views.list_active_assignments(tx, caller.node.id, _MAX_FETCH_RESULTS)
            if assignment.org_id in caller.scopes
        ]
        response.tasks = [
            views.build_assignee_view(tx, tasks.require_row(tx, assignment.task_id), assignment)
            for assignment in active_assignments
        ]
        response.tasks += [
            views.build_task_summary(task)
            for _, task in scheduler.rank_open_tasks(tx, caller, _MAX_FETCH_RESULTS)
        ]
    if not request.tasks_only:
        if signals := " ".join(parse_keywords(request.signals)):
            response.relevant_lessons = knowledge.search_memories(
                tx, caller.memory_scopes, signals, "lesson", _MAX_LESSONS
            )
        matches = _find_requested_assets(tx, caller, request)
        response.results = [
            search_index.to_asset_row(tx, asset) if request.search_only else asset.body for asset in matches
        ]
        if not request.search_only:
            publishing.record_fetch(tx, caller.node.id, matches)
    return response


@route("POST /a2a/report", Access.NODE, operation_id="report", envelope="report")
def report_asset(tx: Transaction, caller: Caller, request: Report) -> Status:
    """Say whether another node's asset worked. A node's first report counts."""
    publishing.record_validation(tx, caller, request.target_asset_id, request.validation_report.overall_ok)
    return Status("recorded")


@route("POST /a2a/revoke", Access.MEMBER, operation_id="revoke", envelope="revoke")
def revoke_asset(tx: Transaction, caller: Caller, request: Revocation) -> Status:
    """Withdraw an asset."""
    publishing.revoke_asset(tx, caller, request.target_asset_id)
    return Status("revoked")


@route("GET /a2a/assets/semantic-search", Access.MEMBER, operation_id="asset_search")
def search_assets(tx: Transaction, caller: Caller, request: AssetQuery) -> Assets:
    """Promoted assets that match `q`."""
    matches = search_index.search_assets(tx, caller, request.q, request.type, request.limit, thorough=True)
    return Assets([search_index.to_asset_row(tx, asset) for asset in matches], matching.get_match_method())


@route("GET /a2a/assets/search", Access.MEMBER, operation_id="asset_lookup")
def search_assets_by_signals(tx: Transaction, caller: Caller, request: AssetLookup) -> Assets:
    """Promoted assets that match `signals`."""
    query = " ".join(parse_keywords(request.signals))
    return search_assets(tx, caller, AssetQuery(query, request.type, limit=request.limit))


@route("POST /a2a/verify-solidify", Access.NODE, operation_id="solidify_permit")
def authorize_solidify(tx: Transaction, caller: Caller, request: Nothing) -> Permit:
    """Evolver undoes a change unless this allows it. Any node may, unless a hook or blockedTools says no."""
    return Permit(True)


@route("GET /a2a/assets/{asset_id}", Access.MEMBER, operation_id="asset_detail")
def get_asset(tx: Transaction, caller: Caller, request: AssetRef) -> AssetRow:
    """A published asset or a task's result, with its content as `payload` unless `detailed` is false."""
    if asset := search_index.find_visible_asset(tx, caller, request.asset_id):
        row = search_index.to_asset_row(tx, asset)
        body = asset.body if asset.status != "revoked" else None
    else:
        result = results.find_submission(tx, caller, request.asset_id)
        row = AssetRow(result.asset_id, result.asset["type"], "private", 0, 0, 0, 0, result.node_id, "")
        body = result.asset
    row.payload = body if request.detailed else None
    return row


def _find_requested_assets(tx: Transaction, caller: Caller, request: Fetch) -> list[Asset]:
    requested_ids = dict.fromkeys(
        [*request.asset_ids, *([request.content_hash] if request.content_hash else [])]
    )
    if not requested_ids:
        return search_index.search_assets(
            tx, caller, " ".join(parse_keywords(request.signals)), request.asset_type, _MAX_FETCH_RESULTS
        )
    matches = [search_index.find_visible_asset(tx, caller, asset_id) for asset_id in requested_ids]
    return [asset for asset in matches if asset and asset.status == "promoted"]
