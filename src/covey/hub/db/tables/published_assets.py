"""Tables for published assets, their search index and their use."""

from typing import Any

from msgspec import Struct

from covey.hub.db.repository import Repository


class Asset(Struct):
    """A published asset, in one organisation's scope."""

    id: str
    org_id: str
    type: str
    node_id: str
    bundle: list[str]
    chain_id: str | None
    status: str
    search_text: str
    trigger_text: str
    created_at: int
    used_at: int
    body: dict[str, Any]
    confidence: float = 0
    gdi: float = 0
    reused: bool = False


class AssetTerm(Struct):
    """An entry of the asset search index."""

    term: str
    asset_id: str
    org_id: str
    created_at: int


class AssetFetch(Struct):
    """Records that a node fetched an asset on a given day."""

    asset_id: str
    day: int
    node_id: str


class AssetReport(Struct):
    """A node's validation result for an asset."""

    asset_id: str
    node_id: str
    passed: bool


assets = Repository("assets", Asset, "id org_id", ["node_id", "status created_at"])
asset_terms = Repository("asset_terms", AssetTerm, "term asset_id org_id", ["term created_at", "asset_id"])
asset_fetches = Repository("asset_fetches", AssetFetch, "asset_id day node_id", ["day"])
asset_reports = Repository("asset_reports", AssetReport, "asset_id node_id")
