"""Publishes a session's answer as an asset bundle.

It earns no promotion reward, because otherwise opening sessions would mint credits.
"""

from typing import Any

from covey.hub.assets import search_index
from covey.hub.db.tables import Asset, Run, Task, assets, members
from covey.hub.db.transaction import Transaction
from covey.hubclient.assets import compute_asset_id

_MAX_CONTENT_LENGTH = 8000
_CONFIDENCE = 0.7


def publish_session_answer(tx: Transaction, run: Run, root: Task, answer: str) -> None:
    """Store `answer` as a promoted Gene and Capsule, attributed to the members of `run`."""
    team = [member.node_id for member in members.find_rows(tx, run_id=run.id, order="joined_at node_id")]
    if not team:
        return
    triggers = [signal for signal in root.signals if len(signal) >= 3] or [f"session: {root.title}"]
    common_fields = {
        "summary": f"The answer of a session on: {root.title}",
        "collaborative_origin": {"session_id": run.id, "participants": team},
    }
    bodies: list[dict[str, Any]] = [
        common_fields | {"type": "Gene", "category": "innovate", "signals_match": triggers},
        common_fields
        | {
            "type": "Capsule",
            "trigger": triggers,
            "confidence": _CONFIDENCE,
            "blast_radius": {"files": 1, "lines": answer.count("\n") + 1},
            "outcome": {"status": "success", "score": _CONFIDENCE},
            "env_fingerprint": {},
            "content" if len(answer) <= _MAX_CONTENT_LENGTH else "strategy": answer,
        },
    ]
    ids, search_text = [compute_asset_id(body) for body in bodies], " ".join([*triggers, root.title])[:2000]
    for body_id, body in zip(ids, bodies, strict=True):
        row = Asset(
            id=body_id,
            org_id=run.org_id,
            type=body["type"],
            node_id=team[0],
            bundle=ids,
            chain_id=None,
            status="promoted",
            search_text=search_text,
            trigger_text=",".join(triggers),
            created_at=tx.now,
            used_at=tx.now,
            body=body | {"asset_id": body_id},
            confidence=_CONFIDENCE,
        )
        assets.insert_rows(tx, row)
        search_index.index_asset(tx, row)
