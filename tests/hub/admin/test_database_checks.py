"""Commands recognise a missing, foreign or damaged database before they write, and a hub reports damage."""

import os
import sys
import zipfile

import httpx
import pytest

from covey.errors import CoveyError
from tests.hub.databases import execute_sql, list_tables
from tests.hub.harness import ApiClient, run_hub
from tests.hub.services import HubProcess
from tests.support.waiting import wait_until

COMMANDS_ON_EXISTING_HUB = [
    ("backup", "new.zip"),
    ("copy", "--to", "sqlite:///copy.db"),
    ("user", "list"),
    ("user", "add", "ops"),
    ("credit", "admin"),
    ("token",),
    ("link",),
    ("invite",),
]


@pytest.fixture
def get_error_code(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_failing_command(*arguments):
        with pytest.raises(CoveyError) as raised:
            run_command(*arguments)
        return raised.value.code

    return run_failing_command


def get_readiness(http):
    response = http.get("/ready")
    return response.status_code, {name for name, is_up in response.json()["checks"].items() if not is_up}


def test_mistyped_path_creates_nothing(get_error_code, tmp_path):
    for arguments in COMMANDS_ON_EXISTING_HUB:
        assert get_error_code(*arguments, "--database", "sqlite:///typo/hub.db") == "hub_not_found"
    assert get_error_code("backup", "new.zip") == "hub_not_found"
    assert list(tmp_path.iterdir()) == []


def test_invalid_backup_creates_no_database(get_error_code, tmp_path):
    zipfile.ZipFile(tmp_path / "other.zip", "w").close()
    assert get_error_code("restore", "other.zip") == "backup_corrupt"
    assert [path.name for path in tmp_path.iterdir()] == ["other.zip"]


@pytest.mark.parametrize("table", ["notes", "alembic_version"])
def test_foreign_database_is_left_unchanged(run_command, get_error_code, database, tmp_path, table):
    run_command("user", "add", "ops")
    run_command("backup", "old.zip")
    execute_sql(database, f"CREATE TABLE {table} (version_num TEXT)")
    execute_sql(database, "CREATE TABLE users (name TEXT)")
    sqlite_files = {path: path.read_bytes() for path in tmp_path.glob("hub.db*")}
    for arguments in (*COMMANDS_ON_EXISTING_HUB, ("serve",), ("restore", "old.zip", "--replace")):
        assert get_error_code(*arguments, "--database", database) == "foreign_database"
    assert get_error_code("copy", "--to", database, "--replace") == "foreign_database"
    assert list_tables(database) == [table, "users"]
    assert {path: path.read_bytes() for path in tmp_path.glob("hub.db*")} == sqlite_files


@pytest.mark.parametrize("content", [b"", b"name,amount\n" * 100], ids=["truncated", "text"])
def test_damaged_file_is_not_served_as_new_hub(run_command, get_error_code, tmp_path, content):
    run_command("token")
    (path := tmp_path / "hub" / "hub.db").write_bytes(content)
    assert get_error_code("serve") == get_error_code("token") == "database_corrupt"
    assert path.read_bytes() == content


def test_missing_column_is_reported_as_schema_error(hub_server, get_error_code, database):
    task = hub_server.admin.create_bounty()
    execute_sql(database, "ALTER TABLE tasks RENAME COLUMN feedback TO renamed")
    response = hub_server.admin.request("GET", f"/task/{task}")
    assert (response.status_code, response.json()["error"]) == (500, "database_schema_mismatch")
    assert "tasks.feedback" in response.json()["correction"]["problem"]
    assert get_readiness(hub_server.http)[0] == 503
    assert get_error_code("serve", "--database", database) == "database_schema_mismatch"
    execute_sql(database, "ALTER TABLE tasks RENAME COLUMN renamed TO feedback")
    wait_until(lambda: get_readiness(hub_server.http) == (200, set()))


def test_zeroed_page_is_reported(tmp_path):
    database = f"sqlite:///{tmp_path}/hub.db"
    with run_hub(tmp_path, database) as hub_server:
        task = hub_server.admin.create_bounty()
    ((page_number,),) = execute_sql(database, "SELECT rootpage FROM sqlite_schema WHERE name = 'runs'")
    ((page_size,),) = execute_sql(database, "PRAGMA page_size")
    with (tmp_path / "hub.db").open("r+b") as file:
        file.seek((page_number - 1) * page_size)
        file.write(bytes(page_size))
    with run_hub(tmp_path, database) as hub_server:
        assert hub_server.admin.request("GET", f"/task/{task}").json()["error"] == "database_corrupt"
        assert get_readiness(hub_server.http)[1] == {"database_integrity"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_hub_is_not_ready_while_files_cannot_grow(run_command, tmp_path):
    import resource

    with HubProcess(tmp_path) as hub, httpx.Client(base_url=hub.url, trust_env=False, timeout=30) as http:
        admin = ApiClient(http, run_command("token").strip())
        assert get_readiness(http) == (200, set())
        # The limit leaves room for a small write, as a full disk does after a failed transaction.
        max_file_size = os.path.getsize(tmp_path / "hub" / "hub.db-wal") + 50_000
        limits = resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
        bounty = {"title": "Large", "body": "x" * 190_000, "amount": 1}
        assert admin.post_expecting_error("/bounty/create", **bounty) == (503, "database_unavailable")
        assert get_readiness(http) == (503, {"database_writes"})
        resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: get_readiness(http) == (200, set()))
        admin.post("/bounty/create", **bounty)


def test_unwritable_file_store_degrades_readiness(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    store = hub_server.hub.blob_store
    (store.directory / store.namespace / "probe" / "obstruction").mkdir(parents=True)
    wait_until(lambda: get_readiness(hub_server.http) == (200, {"files"}))
