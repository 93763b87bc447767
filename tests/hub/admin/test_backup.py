"""`covey hub backup`, `restore` and `copy`."""

import contextlib
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hub.admin import snapshots
from covey.hub.server.assembly import create_hub
from tests.hub.databases import execute_sql
from tests.hub.harness import ApiClient, build_bundle, run_hub
from tests.support.waiting import wait_until

SPECIAL_CHARACTERS = 'tab\t, line\n, \\N, "quotes", é, \u2028, \0 and \U0001f426'


def populate_hub(hub_server):
    node, task = hub_server.create_node(), hub_server.admin.create_bounty(title=SPECIAL_CHARACTERS)
    file = hub_server.admin.post(
        "/a2a/workspace/upload", task_id=task, filename="a", content=SPECIAL_CHARACTERS
    )["artifact_id"]
    node.send_envelope("publish", assets=build_bundle())
    node.solve_task(task, SPECIAL_CHARACTERS)
    return node, task, f"/a2a/workspace/artifact/{file}"


def dump_hub(directory, database, **settings):
    hub = create_hub(StateDirectory(directory), HubSettings(hub_database=database, **settings))
    with contextlib.closing(hub), snapshots.open_snapshot(hub) as snapshot:
        rows = {name: sorted(snapshot.read_rows(name), key=repr) for name in snapshot.layout.columns}
        # A restore rewrites this table to make running hubs reload their nodes.
        del rows["node_changes"]
        return rows, [snapshot.read_file(name) for name in snapshot.file_names]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_copy_moves_all_sqlite_data_to_postgresql(run_command, database, tmp_path):
    copy_arguments = ("copy", "--to", database, "--files-to", blob_directory := str(tmp_path / "elsewhere"))
    with run_hub(tmp_path, "") as hub_server:
        node, task, file = populate_hub(hub_server)
        with pytest.raises(CoveyError, match="running"):
            run_command(*copy_arguments)
    assert "and 1 file to postgresql" in run_command(*copy_arguments)
    assert dump_hub(tmp_path, database, hub_files=blob_directory) == dump_hub(tmp_path, "")
    with pytest.raises(CoveyError, match="--replace"):
        run_command(*copy_arguments)
    with pytest.raises(CoveyError, match="already"):
        run_command("copy", "--database", database, "--to", database, "--replace")
    with run_hub(tmp_path, database, hub_files=blob_directory) as moved:
        admin = ApiClient(moved.http, hub_server.admin.token)
        assert admin.get(file)["content"] == admin.get_task(task)["answer"]["result"] == SPECIAL_CHARACTERS
        admin.post(f"/bounty/{task}/accept")
        assert "task_settled" in ApiClient(moved.http, node.token).poll_event_types()
        moved.check_ledger()
        wait_until(lambda: moved.http.get("/ready").json()["checks"]["notify"])
        with pytest.raises(CoveyError, match="running"):
            run_command("copy", "--database", database, "--to", f"sqlite:///{tmp_path}/back.db")


def test_backup_and_restore_work_under_load(hub_server, run_command, database, tmp_path):
    node, task, file = populate_hub(hub_server)
    backup, done = tmp_path / "hub.zip", threading.Event()

    def post_until_done():
        while not done.is_set():
            hub_server.admin.create_bounty(0.01)

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        posting = pool.submit(post_until_done)
        stack.callback(done.set)
        run_command("backup", backup, "--database", database)
        hub_server.admin.post(f"/bounty/{task}/accept")
        last_seq = node.post("/a2a/events/poll", timeout_ms=0)["events"][-1]["seq"]
        with pytest.raises(CoveyError, match="--replace"):
            run_command("restore", backup, "--database", database)
        run_command("restore", backup, "--database", database, "--replace")
    posting.result()
    assert node.get_earnings() < hub_server.admin.post(f"/bounty/{task}/accept")["payouts"][0]["amount"]
    events = node.post("/a2a/events/poll", timeout_ms=0, after=last_seq)["events"]
    assert "task_settled" in [event["type"] for event in events]

    run_command("restore", backup, "--database", fresh := f"sqlite:///{tmp_path}/fresh.db")
    with run_hub(tmp_path, fresh) as restored:
        assert ApiClient(restored.http, hub_server.admin.token).get(file)["content"] == SPECIAL_CHARACTERS
        ApiClient(restored.http, hub_server.admin.token).post(f"/bounty/{task}/accept")
        events = ApiClient(restored.http, node.token).post("/a2a/events/poll", timeout_ms=0, after=last_seq)
        assert "task_settled" in [event["type"] for event in events["events"]]
        restored.check_ledger()


def test_corrupt_backup_leaves_hub_unchanged(run_command, tmp_path):
    valid_path, corrupt_path = tmp_path / "good.zip", tmp_path / "bad.zip"
    with pytest.raises(CoveyError, match="no hub in"):
        run_command("backup", valid_path)
    with run_hub(tmp_path, "") as hub_server:
        populate_hub(hub_server)
    run_command("backup", valid_path)
    before = dump_hub(tmp_path, "")

    def get_restore_error(entry, change):
        with zipfile.ZipFile(valid_path) as source, zipfile.ZipFile(corrupt_path, "w") as target:
            for name in source.namelist():
                target.writestr(name, change(source.read(name)) if entry in name else source.read(name))
        with pytest.raises(CoveyError) as raised:
            run_command("restore", corrupt_path, "--replace")
        return str(raised.value)

    assert "users has 0 rows of 2" in get_restore_error("users", lambda _: b"")
    assert "damaged" in get_restore_error("users", lambda rows: rows.replace(b'"admin"', b"7"))
    assert "damaged" in get_restore_error("files/", lambda data: data[1:])
    assert "Upgrade" in get_restore_error(
        "backup.json", lambda text: text.replace(b'backup":1', b'backup":2')
    )
    assert "newer Covey" in get_restore_error(
        "backup.json", lambda text: text.replace(b'"revision":"0', b'"revision":"9')
    )
    assert "different columns" in get_restore_error(
        "backup.json", lambda text: text.replace(b'"is_admin"', b'"is_root"')
    )
    corrupt_path.write_bytes(valid_path.read_bytes()[:-50])
    for arguments in (("restore", corrupt_path, "--replace"), ("backup", corrupt_path)):
        with pytest.raises(CoveyError, match="not a hub's backup"):
            run_command(*arguments)
    assert dump_hub(tmp_path, "") == before


def test_missing_blob_is_reported_and_can_be_skipped(run_command, start_sqlite_hub, tmp_path):
    hub_server = start_sqlite_hub()
    _, _, file = populate_hub(hub_server)
    (name,) = hub_server.hub.blob_store.list_blobs()
    hub_server.hub.blob_store.trash_blob(name)
    hub_server.hub.blob_store.purge_blob(name)
    assert hub_server.admin.request("GET", file).json()["error"] == "file_missing"
    with pytest.raises(CoveyError, match="1 of the hub's 1 files"):
        run_command("backup", tmp_path / "hub.zip")
    assert "0 files" in run_command("backup", tmp_path / "hub.zip", "--skip-lost-files")


def test_replace_saves_previous_hub(hub_server, run_command, database, tmp_path):
    populate_hub(hub_server)
    run_command("backup", tmp_path / "old.zip", "--database", database)
    _, task, file = populate_hub(hub_server)
    output = run_command("restore", tmp_path / "old.zip", "--replace", "--database", database)
    assert hub_server.admin.request("GET", f"/task/{task}").status_code == 404
    (saved_path,) = tmp_path.glob("replaced-hub-*.zip")
    assert str(saved_path) in output
    run_command("restore", saved_path, "--replace", "--database", database)
    assert hub_server.admin.get(file)["content"] == SPECIAL_CHARACTERS


def test_blank_option_does_not_select_default_hub(run_command, tmp_path):
    backup = tmp_path / "old.zip"
    with run_hub(tmp_path, "") as hub_server:
        populate_hub(hub_server)
        run_command("backup", backup)
        populate_hub(hub_server)
    before = dump_hub(tmp_path, "")
    for arguments in (
        ("restore", backup, "--replace", "--database", ""),
        ("copy", "--replace", "--to", " "),
        ("copy", "--to", f"sqlite:///{tmp_path}/new.db", "--files-to", ""),
        ("credit", "admin", "5", "--database", ""),
    ):
        assert "The value is empty" in run_command(*arguments)
    assert dump_hub(tmp_path, "") == before


def test_unrelated_table_is_neither_backed_up_nor_replaced(hub_server, run_command, database, tmp_path):
    populate_hub(hub_server)
    execute_sql(database, "CREATE TABLE notes (body TEXT)")
    run_command("backup", tmp_path / "hub.zip", "--database", database)
    execute_sql(database, "INSERT INTO notes VALUES ('retained')")
    run_command("restore", tmp_path / "hub.zip", "--replace", "--database", database)
    assert execute_sql(database, "SELECT body FROM notes") == [("retained",)]
