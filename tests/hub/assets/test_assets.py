import json
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from covey.hub.core import embeddings
from covey.hub.db import tables
from covey.hubclient.assets import compute_asset_id
from covey.protocol.canonical_json import parse_json
from tests.hub.harness import build_bundle, build_envelope


def test_asset_ids_match_test_vectors():
    vectors = json.loads((Path(__file__).parents[2] / "data/asset-ids.json").read_bytes())["vectors"]
    assert vectors
    assert [compute_asset_id(parse_json(row["input_json"])) for row in vectors] == [
        row["asset_id"] for row in vectors
    ]


def test_publish_fetch_and_revoke(hub_server):
    author, reader, assets = hub_server.create_node(), hub_server.create_node(), build_bundle(tiny=1e-7)
    for invalid_assets, code in (
        (assets[:1], "bundle_required"),
        ([assets[0] | {"x": 1}, assets[1]], "asset_id_mismatch"),
    ):
        assert author.post_expecting_error(
            "/a2a/publish", **build_envelope("publish", {"assets": invalid_assets})
        ) == (422, code)
    assert [author.send_envelope("publish", assets=assets)["reason"] for _ in range(2)] == [
        "promoted",
        "already_published",
    ]
    assert author.get_earnings() == 20
    assert (
        reader.send_envelope("fetch", signals=["diskfull"], asset_type="Capsule", asset_ids=None)["results"]
        == assets[1:]
    )
    author.send_envelope("revoke", target_asset_id=assets[1]["asset_id"])
    assert reader.send_envelope("fetch", asset_type="Capsule")["results"] == []
    assert author.get(f"/a2a/nodes/{author.id}")["reputation_score"] == 37.5


def test_low_confidence_capsule_is_quarantined_then_rejected_by_reports(hub_server):
    author, assets = hub_server.create_node(), build_bundle(confidence=0.2)
    assert author.send_envelope("publish", assets=assets)["decision"] == "quarantine"
    for _ in range(3):
        hub_server.create_node().send_envelope(
            "report", target_asset_id=assets[1]["asset_id"], validation_report={"overall_ok": False}
        )
    assert (author.get(f"/a2a/assets/{assets[1]['asset_id']}")["status"], author.get_earnings()) == (
        "rejected",
        0,
    )


def test_result_is_visible_only_to_author_and_owner(hub_server):
    solver, other, task = hub_server.create_node(), hub_server.create_node(), hub_server.admin.create_bounty()
    path = f"/a2a/assets/{solver.solve_task(task, 'private')['asset_id']}"
    assert hub_server.admin.get(path)["payload"] == solver.get(path)["payload"]
    assert solver.get(path)["payload"]["content"] == "private"
    assert solver.get(path, detailed=False) == solver.get(path, detailed=True) | {"payload": None}
    assert other.request("GET", path).status_code == 404
    assert other.get(f"/task/{task}/submissions") == {"submissions": []}
    assert "answer" not in other.get_task(task)


def test_semantic_search_finds_old_assets_without_shared_terms(hub_server, monkeypatch):
    node, assets = hub_server.create_node(), build_bundle("DiskFull")
    node.send_envelope("publish", assets=assets)
    (capsule,) = hub_server.find_rows(tables.assets, type="Capsule")
    newer = [
        replace(capsule, id=str(n), search_text="SlowBuild", created_at=capsule.created_at + n)
        for n in range(1, 1001)
    ]
    hub_server.hub.run_transaction(lambda tx: tables.assets.insert_rows(tx, *newer))

    def compute_similarities(_, texts):
        is_uncached = len(texts) == len(newer)
        return None if is_uncached else [float("DiskFull" in text) for text in texts]

    def search_asset_ids():
        rows = node.get("/a2a/assets/semantic-search", q="no storage left")["assets"]
        return {row["asset_id"] for row in rows}

    assert search_asset_ids() == set()
    monkeypatch.setattr(
        embeddings, "active_embedder", SimpleNamespace(compute_similarities=compute_similarities)
    )
    assert search_asset_ids() == {asset["asset_id"] for asset in assets}
