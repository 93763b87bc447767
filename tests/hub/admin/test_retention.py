import base64
import secrets
import shutil

import psycopg
import pytest

from covey.hub.admin import retention
from covey.hub.conversions import HOUR
from covey.hub.db import tables
from covey.hub.db.blob_store import BlobNotFoundError
from covey.hub.db.repository import metadata
from tests.hub.databases import execute_sql
from tests.hub.harness import run_hub
from tests.support.waiting import wait_until

DAY_MINUTES = 24 * 60


def upload_files(hub_server, task, *texts):
    added = [
        hub_server.admin.post("/a2a/workspace/upload", task_id=task, filename=t, content=t) for t in texts
    ]
    return [f"/a2a/workspace/artifact/{file['artifact_id']}" for file in added]


def read_all_blobs(hub_server):
    store = hub_server.hub.blob_store
    return {store.read_blob(name) for name in store.list_blobs() | store.list_blobs(trashed=True)}


def test_only_files_of_ended_runs_expire(start_hub, monkeypatch):
    monkeypatch.setattr(retention, "DELETE_BATCH_SIZE", 1)
    hub_server = start_hub(hub_file_days=2)
    ended, waiting, running = (hub_server.admin.create_bounty() for _ in range(3))
    expired_files = upload_files(hub_server, ended, "old", "shared")
    retained_files = upload_files(hub_server, waiting, "unaccepted") + upload_files(
        hub_server, running, "shared"
    )
    for task in (ended, waiting):
        hub_server.create_node().solve_task(task, "The answer")
    hub_server.admin.post(f"/bounty/{ended}/accept")
    hub_server.advance_clock(1.5 * DAY_MINUTES)
    assert hub_server.admin.get(expired_files[0])["content"] == "old"
    hub_server.advance_clock(DAY_MINUTES)
    hub_server.sweep_blobs()
    hub_server.sweep_blobs()
    assert [hub_server.admin.request("GET", file).status_code for file in expired_files + retained_files] == [
        404,
        404,
        200,
        200,
    ]
    assert read_all_blobs(hub_server) == {b"shared", b"unaccepted"}
    assert hub_server.admin.get_task(ended)["answer"]["result"] == "The answer"


def test_owner_deletes_the_files_of_an_ended_run_except_content_that_another_has(hub_server):
    owner, store = hub_server.create_user(), hub_server.hub.blob_store
    run_id, other_run_id = owner.create_bounty(), owner.create_bounty()
    files = upload_files(hub_server, run_id, "confidential", "shared")
    upload_files(hub_server, other_run_id, "shared")
    request = {"task_id": f"swarm-{run_id[-8:]}"}
    assert owner.request("POST", "/a2a/swarm/delete", json=request).status_code == 409
    owner.post("/a2a/task/cancel", task_id=run_id)
    stranger = hub_server.create_user()
    assert stranger.request("POST", "/a2a/swarm/delete", json=request).status_code == 404
    assert stranger.request("POST", "/a2a/swarm/delete", json={"task_id": run_id}).status_code == 403

    owner.post("/a2a/swarm/delete", **request)

    assert [hub_server.admin.request("GET", file).status_code for file in files] == [404, 404]
    assert owner.get("/a2a/swarm/outlines")["deleted_run_ids"] == [run_id]

    def has_purged_trash():
        hub_server.advance_clock(6)
        return len(store.list_blobs()) == 1 and not hub_server.find_rows(tables.jobs, kind="erase_files")

    wait_until(has_purged_trash)
    assert read_all_blobs(hub_server) == {b"shared"}


def test_blob_referenced_during_sweep_is_restored(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    (file,) = upload_files(hub_server, hub_server.admin.create_bounty(), "late")
    (row,) = hub_server.find_rows(tables.artifacts)
    hub_server.hub.blob_store.trash_blob(row.sha256)
    assert hub_server.admin.get(file)["content"] == "late"
    hub_server.sweep_blobs()
    assert hub_server.hub.blob_store.list_blobs().keys() == {row.sha256}


def test_scheduled_sweep_deletes_only_own_namespace(start_sqlite_hub, tmp_path):
    hub_server = start_sqlite_hub()
    orphan = hub_server.hub.blob_store.write_blob(b"from a request that was refused")
    with run_hub(tmp_path, f"sqlite:///{tmp_path}/other.db") as other:
        (file,) = upload_files(other, other.admin.create_bounty(), "theirs")
        hub_server.advance_clock(DAY_MINUTES)
        wait_until(lambda: hub_server.hub.blob_store.list_blobs(trashed=True))
        hub_server.advance_clock(DAY_MINUTES + 1)
        wait_until(lambda: not hub_server.hub.blob_store.list_blobs(trashed=True))
        assert other.admin.get(file)["content"] == "theirs"
    with pytest.raises(BlobNotFoundError):
        hub_server.hub.blob_store.read_blob(orphan)


def test_sealed_ciphertext_expires_after_job_ends(start_sqlite_hub):
    hub_server = start_sqlite_hub(hub_sealed_days=1)
    task = hub_server.admin.post("/a2a/privacy/submit", title="Secret")["taskId"]
    data = base64.b64encode(b"ciphertext" * 9).decode()
    hub_server.admin.post("/a2a/privacy/blob/upload", privacy_task_id=task, data_base64=data)
    hub_server.admin.post(
        "/a2a/privacy/tool/register", privacy_task_id=task, logic_base64="A" * 80, key_fingerprint="0" * 64
    )
    hub_server.admin.post("/task/cancel", task_id=task)
    assert len(read_all_blobs(hub_server)) == 2
    hub_server.advance_clock(1.5 * DAY_MINUTES)
    hub_server.sweep_blobs()
    hub_server.sweep_blobs()
    assert read_all_blobs(hub_server) == set()
    assert hub_server.admin.get(f"/a2a/privacy/status/{task}")["status"] == "failed"


def test_sweep_covers_every_hash_column():
    """The sweep would delete the blobs that an unlisted column references."""
    not_files = {tables.tokens.c.hash, tables.nodes.c.secret_hash}
    columns = (column for table in metadata.tables.values() for column in table.columns)
    assert {c for c in columns if c.name.endswith(("hash", "sha256"))} == not_files | set(
        retention.BLOB_REFERENCE_COLUMNS
    )


@pytest.fixture(params=["sqlite", "postgresql"])
def cloneable_database(request, tmp_path):
    """Return a database URL, and a function that clones it without Covey and returns the new URL."""
    if request.param == "sqlite":
        return (
            f"sqlite:///{tmp_path}/hub/hub.db",
            lambda: f"sqlite:///{shutil.copy(tmp_path / 'hub' / 'hub.db', tmp_path / 'hub' / 'copy.db')}",
        )
    url, name = request.getfixturevalue("postgres_url"), f"test_{secrets.token_hex(6)}"

    def create_database(new_name, template):
        with psycopg.connect(url.format("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {new_name} TEMPLATE {template}")
        return url.format(new_name)

    return create_database(name, "template0"), lambda: create_database(f"{name}_copy", name)


@pytest.mark.parametrize("has_owner_fact", [True, False])
def test_cloned_database_deletes_no_file_of_original(cloneable_database, tmp_path, has_owner_fact):
    database, clone_database = cloneable_database
    with run_hub(tmp_path, database) as original:
        task = original.admin.create_bounty()
        (shared_file,) = upload_files(original, task, "before the copy")
    if not has_owner_fact:
        execute_sql(database, "DELETE FROM facts WHERE id = 'namespace_owner'")
    clone_url = clone_database()
    with run_hub(tmp_path, clone_url) as clone, run_hub(tmp_path, database) as original:
        (original_file,) = upload_files(original, task, "only in the original")
        (clone_file,) = upload_files(clone, task, "only in the clone")
        wait_until(lambda: read_all_blobs(clone) == {b"before the copy", b"only in the clone"})
        for hub_server in (clone, original):
            hub_server.hub.clock.offset_ms += 2 * HOUR
            hub_server.sweep_blobs()
            hub_server.sweep_blobs()
        assert original.admin.get(original_file)["content"] == "only in the original"
        assert clone.admin.get(clone_file)["content"] == "only in the clone"
        assert clone.admin.get(shared_file) == original.admin.get(shared_file)


def test_moved_state_directory_keeps_its_namespace(tmp_path):
    with run_hub(tmp_path / "old", "") as original:
        (file,) = upload_files(original, original.admin.create_bounty(), "content")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    with run_hub(tmp_path / "new", "") as moved:
        assert moved.hub.blob_store.namespace == original.hub.blob_store.namespace
        assert moved.admin.get(file)["content"] == "content"
