"""Reputation and levels."""

import sqlalchemy as sa

from covey.hub.db import counters
from covey.hub.db.tables import Job, Node, assets, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError

OUTLIER_PENALTY = 5
LEVEL_FEATURES = {
    1: ["hello", "fetch", "publish", "task/list", "task/claim", "task/complete", "discover"],
    2: ["session/join", "session/message", "session/submit", "dialog", "subscribe"],
    3: ["deliberation", "pipeline", "decomposition", "orchestration"],
}


def get_level(tx: Transaction, node: Node) -> int:
    if not (
        counters.read_counter(tx, "promoted", node.id) or counters.read_counter(tx, "completed", node.id)
    ):
        return 1
    return 3 if node.reputation >= 60 else 2 if node.reputation >= 30 else 1


def require_level(tx: Transaction, node: Node, min_level: int) -> None:
    if tx.settings.enforce_gates and get_level(tx, node) < min_level:
        hint = "Earn reputation with accepted work and promoted assets."
        raise ApiError(403, "insufficient_level", f"This needs level {min_level}.", hint)


def record_accepted_work(tx: Transaction, node_id: str, review_score: float) -> None:
    node = nodes.require_row(tx, node_id, lock=True)
    counters.increment_counter(tx, "accepted", node_id)
    counters.increment_counter(tx, "review_points", node_id, round(review_score))
    _update_reputation(tx, node)


def apply_outlier_penalty(tx: Transaction, node_id: str) -> None:
    node = nodes.require_row(tx, node_id, lock=True)
    node.penalty_points += OUTLIER_PENALTY
    _update_reputation(tx, node)


def recompute_asset_points(tx: Transaction, node_id: str) -> None:
    node = nodes.require_row(tx, node_id, lock=True)
    columns = assets.c
    groups = tx.connection.execute(
        sa.select(
            columns.status,
            columns.reused,
            sa.func.count().label("n"),
            sa.func.avg(columns.confidence).label("confidence"),
            sa.func.sum(columns.gdi).label("gdi"),
        )
        .where(columns.node_id == node_id, columns.type == "Capsule")
        .group_by(columns.status, columns.reused)
    ).all()

    def count_assets(*statuses: str) -> int:
        return sum(group.n for group in groups if group.status in statuses)

    settled_count = count_assets("promoted", "rejected", "revoked")
    published_count = settled_count + count_assets("candidate")
    reuse = sum(g.confidence * min(g.n / 5, 1) for g in groups if g.status == "promoted" and g.reused)
    gdi = sum(group.gdi for group in groups if group.status == "promoted") / (count_assets("promoted") or 1)
    gain = (25 * count_assets("promoted") / (settled_count or 1) + 12 * reuse + 13 * gdi / 100) * min(
        published_count / 30, 1
    )
    loss = (
        (20 * count_assets("rejected") + 25 * count_assets("revoked"))
        / (settled_count or 1)
        / (2 if published_count <= 5 else 1)
    )
    node.asset_points = gain - loss
    _update_reputation(tx, node)


def _update_reputation(tx: Transaction, node: Node) -> None:
    totals = counters.read_counters(tx, ["accepted", "review_points"], [node.id])
    work_points = 20 * totals["review_points", node.id] / 100 / max(totals["accepted", node.id], 20)
    reputation = round(min(max(50 + node.asset_points + work_points - node.penalty_points, 0), 100), 2)
    nodes.update_row(
        tx, node, reputation=reputation, asset_points=node.asset_points, penalty_points=node.penalty_points
    )


def decay_penalties(tx: Transaction, _: Job) -> None:
    for candidate in nodes.find_rows(tx, nodes.c.penalty_points > 0.005, order="id"):
        node = nodes.require_row(tx, candidate.id, lock=True)
        node.penalty_points *= 0.97
        _update_reputation(tx, node)
