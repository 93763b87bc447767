"""Keyword and semantic search over published assets."""

import itertools
from typing import NamedTuple

import sqlalchemy as sa

from covey.hub.core import matching
from covey.hub.db.repository import Condition
from covey.hub.db.tables import Asset, AssetTerm, asset_terms, assets, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller
from covey.hubclient.assets import AssetRow

_MAX_TERMS = 64
_ASSETS_PER_TERM = 50
_SEMANTIC_CANDIDATES, _SEMANTIC_CANDIDATES_THOROUGH = 200, 10_000
_PAGE_SIZE = 1000
_UNINDEXED_TYPE = "EvolutionEvent"


class _SearchEntry(NamedTuple):
    """The columns needed to rank an asset, without its body."""

    id: str
    org_id: str
    status: str
    search_text: str
    gdi: float


def index_asset(tx: Transaction, asset: Asset) -> None:
    terms = matching.extract_terms(asset.search_text) if asset.type != _UNINDEXED_TYPE else ()
    asset_terms.insert_rows(tx, *(AssetTerm(term, asset.id, asset.org_id, tx.now) for term in terms))


def unindex_asset(tx: Transaction, asset: Asset) -> None:
    asset_terms.delete_rows(tx, asset_terms.c.asset_id == asset.id, asset_terms.c.org_id == asset.org_id)


def find_visible_asset(tx: Transaction, caller: Caller, asset_id: str) -> Asset | None:
    """Return the asset with `asset_id` in one of the caller's scopes, or None."""
    return next((asset for asset in assets.find_rows(tx, id=asset_id) if asset.org_id in caller.scopes), None)


def search_assets(
    tx: Transaction, caller: Caller, text: str, asset_type: str | None, limit: int, *, thorough: bool = False
) -> list[Asset]:
    """Return promoted assets ordered by match with `text`, then by quality. If `text` is blank, return the
    newest.

    A `thorough` search is too slow to run inside a write transaction.
    """
    where = [assets.c.org_id.in_(caller.scopes), *([assets.c.type == asset_type] if asset_type else [])]
    if not text.strip():
        return assets.find_rows(tx, *where, status="promoted", order="-created_at", limit=limit)
    scores = _score_by_keywords(tx, caller, text, where)
    if matching.get_match_method() == "embeddings":
        candidate_limit = _SEMANTIC_CANDIDATES_THOROUGH if thorough else _SEMANTIC_CANDIDATES
        for entry, score in _score_by_embeddings(tx, text, where, candidate_limit).items():
            scores[entry] = max(score, scores.get(entry, 0))
    best = sorted(filter(scores.get, scores), key=lambda entry: (-scores[entry], -entry.gdi))[:limit]
    return [assets.require_row(tx, entry.id, entry.org_id) for entry in best]


def to_asset_row(tx: Transaction, asset: Asset) -> AssetRow:
    streak = asset.body.get("success_streak")
    return AssetRow(
        asset_id=asset.id,
        asset_type=asset.type,
        status=asset.status,
        confidence=asset.confidence,
        success_streak=streak if isinstance(streak, int) else 0,
        reputation_score=nodes.require_row(tx, asset.node_id).reputation,
        gdi_score=round(asset.gdi, 2),
        source_node_id=asset.node_id,
        trigger_text=asset.trigger_text,
    )


def _score_by_keywords(
    tx: Transaction, caller: Caller, text: str, where: list[Condition]
) -> dict[_SearchEntry, float]:
    in_scope = asset_terms.c.org_id.in_(caller.scopes)
    ids = {
        row.asset_id
        for term in sorted(matching.extract_terms(text))[:_MAX_TERMS]
        for row in asset_terms.find_rows(tx, in_scope, term=term, order="-created_at", limit=_ASSETS_PER_TERM)
    }
    entries = [
        entry for entry in _load_entries(tx, [*where, assets.c.id.in_(ids)]) if entry.status == "promoted"
    ]
    return dict(
        zip(entries, matching.score_matches(text, [entry.search_text for entry in entries]), strict=True)
    )


def _score_by_embeddings(
    tx: Transaction, text: str, where: list[Condition], candidate_limit: int
) -> dict[_SearchEntry, float]:
    """Score page by page, so that a page whose embeddings are still pending does not block the others."""
    newest = _load_entries(
        tx, [*where, assets.c.status == "promoted", assets.c.type != _UNINDEXED_TYPE], candidate_limit
    )
    scores: dict[_SearchEntry, float] = {}
    for page in itertools.batched(newest, _PAGE_SIZE, strict=False):
        if page_scores := matching.score_semantic_matches(text, [entry.search_text for entry in page]):
            scores.update(zip(page, page_scores, strict=True))
    return scores


def _load_entries(tx: Transaction, where: list[Condition], limit: int | None = None) -> list[_SearchEntry]:
    query = sa.select(*(assets.c[name] for name in _SearchEntry._fields)).where(*where)
    rows = tx.connection.execute(query.order_by(assets.c.created_at.desc()).limit(limit))
    return list(map(_SearchEntry._make, rows.all()))
