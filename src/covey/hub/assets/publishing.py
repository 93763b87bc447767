"""The asset lifecycle: publication, usage, validation reports, promotion and revocation."""

from collections.abc import Callable, Sequence

import msgspec

from covey.hub.assets import bundles, quality, search_index
from covey.hub.conversions import DAY, HOUR
from covey.hub.core import jobs, ledger
from covey.hub.db import counters
from covey.hub.db.tables import (
    Asset,
    AssetFetch,
    AssetReport,
    Job,
    asset_fetches,
    asset_reports,
    assets,
    nodes,
    submissions,
)
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity import orgs, reputation
from covey.hub.identity.authentication import Caller
from covey.hubclient.assets import Bundle, Capsule, Decision

_CANDIDATE_DAYS = 7


class AssetListeners(msgspec.Struct, frozen=True):
    """The functions that are called, inside the transaction, when an asset changes status."""

    on_revoked: Sequence[Callable[[Transaction, Asset], None]]


def publish_bundle(tx: Transaction, caller: Caller, request: Bundle) -> Decision:
    """Store the bundle in `request`, and promote it if it qualifies. Otherwise reassess it hourly."""
    gene, capsule = bundles.validate_bundle(request.assets)
    org_id, ids = orgs.resolve_scope(caller, request.org_id), [body["asset_id"] for body in request.assets]
    bundle_id = "bundle_" + capsule.asset_id.removeprefix("sha256:")[:24]
    rows = {}
    for body in request.assets:
        triggers = ",".join(gene.signals_match if body["type"] == "Gene" else capsule.trigger)
        summary = gene.summary if body["type"] == "Gene" else capsule.summary
        rows[body["type"]] = Asset(
            id=body["asset_id"],
            org_id=org_id,
            type=body["type"],
            node_id=caller.node.id,
            bundle=ids,
            chain_id=request.chain_id,
            status="candidate",
            search_text=f"{triggers} {summary}"[:2000],
            trigger_text=triggers,
            created_at=tx.now,
            used_at=tx.now,
            body=body,
            confidence=capsule.confidence,
        )
    capsule_row = rows.pop("Capsule")
    # Lock the publisher: a Capsule has the same id in every organisation, and must not earn a second
    # promotion in another.
    nodes.require_row(tx, caller.node.id, lock=True)
    if search_index.find_visible_asset(tx, caller, capsule_row.id) or not assets.insert_if_absent(
        tx, capsule_row
    ):
        return Decision("reject", "already_published", bundle_id)
    for row in rows.values():
        assets.insert_if_absent(tx, row)
    counters.increment_counter(tx, "published", caller.node.id)
    blocker = _assess_capsule(tx, capsule_row)
    if blocker:
        jobs.schedule_job(tx, "assess_asset", capsule_row.id, tx.now + HOUR, org_id)
    return Decision("quarantine" if blocker else "accept", blocker or "promoted", bundle_id)


def record_fetch(tx: Transaction, node_id: str, fetched: list[Asset]) -> None:
    """Count each asset in `fetched` as used by `node_id`: once a day, and never for its publisher."""
    for asset in fetched:
        is_countable = asset.type == "Capsule" and asset.node_id != node_id
        if is_countable and asset_fetches.insert_if_absent(tx, AssetFetch(asset.id, tx.now // DAY, node_id)):
            jobs.schedule_job(tx, "asset_used", asset.id, tx.now, asset.org_id)


def record_validation(tx: Transaction, caller: Caller, asset_id: str, passed: bool) -> None:
    """Record the caller's validation report. A report that contradicts the consensus costs reputation."""
    asset = _lock_asset(tx, caller, asset_id)
    if asset.node_id == caller.node.id:
        raise ApiError(
            403, "own_asset", "A node cannot validate its own asset.", "Validate another node's asset."
        )
    earlier_reports = [row.passed for row in asset_reports.find_rows(tx, asset_id=asset_id)]
    if not asset_reports.insert_if_absent(tx, AssetReport(asset_id, caller.node.id, passed)):
        return
    if len(earlier_reports) >= 3 and earlier_reports.count(passed) <= len(earlier_reports) / 4:
        reputation.apply_outlier_penalty(tx, caller.node.id)
    if asset.type == "Capsule":
        _assess_capsule(tx, asset)


def revoke_asset(tx: Transaction, caller: Caller, asset_id: str) -> None:
    asset = _lock_asset(tx, caller, asset_id)
    if not (caller.is_admin or caller.can_act_for(nodes.require_row(tx, asset.node_id))):
        raise ApiError(403, "not_owner", "Another node published this asset.", "Report it instead.")
    if asset.status in ("candidate", "promoted"):
        if asset.status == "promoted" and asset.type == "Capsule":
            counters.increment_counter(tx, "promoted", asset.node_id, -1)
        assets.update_row(tx, asset, status="revoked")
        for listener in tx.get_service(AssetListeners).on_revoked:
            listener(tx, asset)
        search_index.unindex_asset(tx, asset)
        reputation.recompute_asset_points(tx, asset.node_id)


def _lock_asset(tx: Transaction, caller: Caller, asset_id: str) -> Asset:
    asset = search_index.find_visible_asset(tx, caller, asset_id)
    if asset is None:
        raise build_not_found_error("asset", asset_id)
    return assets.require_row(tx, asset.id, asset.org_id, lock=True)


def _assess_capsule(tx: Transaction, asset: Asset) -> str | None:
    """Rescore a Capsule, and promote or reject it if it is a candidate. Return any promotion blocker."""
    capsule, evidence = msgspec.convert(asset.body, Capsule), _collect_evidence(tx, asset)
    assets.update_row(tx, asset, gdi=quality.compute_gdi(capsule, evidence))
    blocker = quality.find_promotion_blocker(capsule, evidence)
    if asset.status == "candidate" and blocker is None:
        _promote_bundle(tx, asset)
    elif asset.status == "candidate" and quality.is_refuted(evidence):
        assets.update_row(tx, asset, status="rejected")
    if asset.status != "candidate":
        reputation.recompute_asset_points(tx, asset.node_id)
    return blocker


def _collect_evidence(tx: Transaction, asset: Asset) -> quality.Evidence:
    fetches = asset_fetches.find_rows(tx, asset_fetches.c.day > tx.now // DAY - 30, asset_id=asset.id)
    reports = [row.passed for row in asset_reports.find_rows(tx, asset_id=asset.id)]
    recent = submissions.c.created_at > tx.now - 90 * DAY
    return quality.Evidence(
        reputation=nodes.require_row(tx, asset.node_id).reputation,
        has_event=len(asset.bundle) == 3,
        fetches=len(fetches),
        fetchers=len({fetch.node_id for fetch in fetches}),
        runs=submissions.count_rows(tx, submissions.c.asset_id == asset.id, recent),
        passes=reports.count(True),
        failures=reports.count(False),
        idle_days=(tx.now - asset.used_at) / DAY,
    )


def _promote_bundle(tx: Transaction, capsule: Asset) -> None:
    for asset_id in capsule.bundle:
        asset = (
            capsule if asset_id == capsule.id else assets.require_row(tx, asset_id, capsule.org_id, lock=True)
        )
        if asset.status == "candidate":
            assets.update_row(tx, asset, status="promoted", gdi=capsule.gdi)
            search_index.index_asset(tx, asset)
    counters.increment_counter(tx, "promoted", capsule.node_id)
    jobs.schedule_job(tx, "asset_promoted", capsule.id, tx.now, capsule.org_id)
    reward = tx.settings.promotion_credits * 100
    ledger.pay_node(tx, ledger.MINT, nodes.require_row(tx, capsule.node_id), reward, "promotion")


def handle_asset_used(tx: Transaction, job: Job) -> None:
    asset = assets.require_row(tx, job.subject, job.detail, lock=True)
    assets.update_row(tx, asset, used_at=tx.now, reused=True)
    _assess_capsule(tx, asset)


def reassess_asset(tx: Transaction, job: Job) -> None:
    asset = assets.require_row(tx, job.subject, job.detail, lock=True)
    _assess_capsule(tx, asset)
    if asset.status == "candidate" and asset.created_at > tx.now - _CANDIDATE_DAYS * DAY:
        jobs.schedule_job(tx, job.kind, job.subject, tx.now + HOUR, job.detail)


def prune_fetches(tx: Transaction, _: Job) -> None:
    asset_fetches.delete_rows(tx, asset_fetches.c.day < tx.now // DAY - 30)
