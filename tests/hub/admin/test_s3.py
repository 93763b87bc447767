from covey.hub.admin import retention


def test_s3_stores_blobs_and_outage_degrades_hub(start_sqlite_hub, s3):
    hub_server = start_sqlite_hub(hub_files=s3.url)
    store, upload = (
        hub_server.hub.blob_store,
        {"task_id": hub_server.admin.create_bounty(), "filename": "a.txt", "content": "é"},
    )
    address = (
        f"/a2a/workspace/artifact/{hub_server.admin.post('/a2a/workspace/upload', **upload)['artifact_id']}"
    )
    assert hub_server.admin.get(address)["content"] == "é"
    store.trash_blob(orphan := store.write_blob(b"stray"))
    assert (store.read_blob(orphan), store.list_blobs(trashed=True).keys()) == (b"stray", {orphan})
    hub_server.sweep_blobs()
    assert (store.list_blobs().keys(), store.list_blobs(trashed=True)) == (
        hub_server.hub.run_transaction(retention.find_referenced_blobs),
        {},
    )

    s3.kill()
    upload["content"] = "new"
    assert hub_server.admin.post_expecting_error("/a2a/workspace/upload", **upload) == (
        503,
        "files_unavailable",
    )
    assert hub_server.admin.request("GET", f"{address}/download").status_code == 503
    assert hub_server.anonymous.get("/ready") == {
        "status": "degraded",
        "checks": {"database": True, "database_writes": True, "database_integrity": True, "files": False},
    }
    hub_server.create_node().solve_task(upload["task_id"])
