"""A damaged or foreign database, a full disk and replicas that differ are reported."""

import contextlib
import sqlite3

import pytest

from covey.node.storage import database
from covey.node.storage.database import Store
from covey.operations.table import CompleteTask, CreateTask, NextTask, PullContext, PushContext
from tests.support.waiting import wait_until

PAGE_BYTES = 4096


def create_stopped_node(machine):
    """Return a stopped node whose database holds a value of several pages."""
    laptop = machine().start_node()
    with laptop.open_client() as client:
        client.call(PushContext(key="long", value="x" * 20_000 + "LAST-PAGE"))
    laptop.stop_node()
    return laptop


def zero_page(path, page_index):
    with path.open("r+b") as file:
        file.seek(page_index * PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))


def find_root_page(path, table):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(
            "SELECT rootpage - 1 FROM sqlite_schema WHERE name = ?", [table]
        ).fetchone()[0]


@pytest.mark.parametrize("page", ["end of a value", "addresses", "ops"])
def test_zeroed_page_is_reported(machine, page):
    laptop = create_stopped_node(machine)
    path = laptop.path / "covey.db"
    if page == "end of a value":
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute("VACUUM")
        zero_page(path, path.read_bytes().index(b"LAST-PAGE") // PAGE_BYTES)
    else:
        zero_page(path, find_root_page(path, page))

    result = laptop.run_command("doctor", check=False)
    assert result.returncode == 1
    assert f"database: {path} is damaged" in result.stdout
    wait_until(lambda: f"{path} is damaged" in laptop.run_command("up", check=False).stderr)


def test_truncated_database_is_not_replaced_by_an_empty_one(machine):
    laptop = create_stopped_node(machine)
    (path := laptop.path / "covey.db").write_bytes(b"")

    assert "the file is empty" in laptop.run_expecting_error("up")
    assert "the file is empty" in laptop.run_expecting_error("export")
    assert "the file is empty" in laptop.run_command("doctor", check=False).stdout
    assert path.read_bytes() == b""
    path.unlink()
    assert laptop.start_node().get_status().keys == 0


@pytest.mark.parametrize("user_version", [0, 1])
def test_foreign_database_is_left_unchanged(machine, user_version):
    laptop = machine()
    laptop.path.mkdir()
    with contextlib.closing(sqlite3.connect(path := laptop.path / "covey.db")) as connection:
        connection.executescript(f"CREATE TABLE invoices (total); PRAGMA user_version={user_version}")
    content = path.read_bytes()

    assert "it has other tables" in laptop.run_expecting_error("up")
    assert path.read_bytes() == content


def test_read_only_store_migrates_only_a_copy(tmp_path, monkeypatch):
    Store.open(str(path := tmp_path / "covey.db")).close()
    content = path.read_bytes()
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, "CREATE TABLE added (name)"])

    with contextlib.closing(Store.open_read_only(str(path))) as store:
        assert store.read_value("SELECT count(*) FROM added") == 0
    assert path.read_bytes() == content


def test_full_disk_is_reported_before_a_write_fails(machine):
    laptop = machine()
    (site_directory := laptop.cwd / "full_disk").mkdir()
    (site_directory / "sitecustomize.py").write_text(
        "import shutil\nreal = shutil.disk_usage\n"
        "shutil.disk_usage = lambda path: real(path)._replace(free=0)\n"
    )
    laptop.env["PYTHONPATH"] = str(site_directory)

    result = laptop.run_command("doctor", check=False)
    assert (result.returncode, f"The disk that holds {laptop.path} is full" in result.stdout) == (1, True)


def test_doctor_reports_and_repairs_replicas_that_differ(machine):
    laptop, desktop = machine("laptop"), machine("desktop")
    laptop.pair_with(desktop)
    laptop.start_node()
    desktop.start_node().wait_for_peers()
    with laptop.open_client() as client:
        client.call(PushContext(key="plan", value="shared"))
        client.call(CreateTask(title="Build it"))
        client.call(CompleteTask(task_id=client.call(NextTask()).task.task_id, result="x" * 50_000))
    assert "replica on laptop: the same values" in desktop.run_command("doctor", check=False).stdout

    # With its cursor at the end of the laptop's stream, the desktop is not offered the lost op again.
    wait_until(
        lambda: (
            read_value(desktop, "SELECT seq FROM cursors") == read_value(laptop, "SELECT max(seq) FROM ops")
        )
    )
    desktop.stop_node()
    with contextlib.closing(sqlite3.connect(desktop.path / "covey.db")) as connection:
        connection.executescript(
            "DELETE FROM ops WHERE key = 'plan'; DELETE FROM document WHERE key = 'plan'"
        )
    desktop.start_node().wait_for_peers()
    result = desktop.run_command("doctor", check=False)
    assert (result.returncode, "replica on laptop: Its values differ" in result.stdout) == (1, True)

    with desktop.open_client() as client:
        wait_until(lambda: client.call(PullContext()).values == {"plan": "shared"})
    assert "replica on laptop: the same values" in desktop.run_command("doctor", check=False).stdout


def read_value(member, sql):
    with contextlib.closing(Store.open_read_only(str(member.path / "covey.db"))) as store:
        return store.read_value(sql)
