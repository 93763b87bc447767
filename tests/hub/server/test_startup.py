import contextlib
import os
import subprocess
import sys

import httpx2
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from click.testing import CliRunner

from covey.cli.commands.hub.admin import hub_group
from covey.hub.db.engine import Database
from covey.hub.db.repository import metadata
from tests.hub.harness import ApiClient
from tests.support.programs import COVEY_EXECUTABLE


def test_migrations_match_table_definitions(hub_server):
    assert (
        hub_server.hub.run_transaction(
            lambda tx: compare_metadata(MigrationContext.configure(tx.connection), metadata)
        )
        == []
    )


def test_hub_starts_without_setup_and_survives_kill(database, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_CONFIG_DIR", os.fspath(tmp_path / "state"))
    monkeypatch.setenv("COVEY_HUB_EMBEDDINGS", "off")
    if database.startswith("postgresql"):
        monkeypatch.setenv("COVEY_HUB_DATABASE", database)

    def run_command(*arguments):
        return CliRunner().invoke(hub_group, arguments, catch_exceptions=False).output.strip()

    @contextlib.contextmanager
    def serve_hub():
        with subprocess.Popen(
            [COVEY_EXECUTABLE, "hub", "serve", "--port", "0"], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                with httpx2.Client(
                    base_url=server.stdout.readline().split()[-1], trust_env=False, timeout=30
                ) as http:
                    yield ApiClient(http, run_command("token"))
            finally:
                server.kill()

    with serve_hub() as admin:
        task = admin.create_bounty(100)
        assert "/a2a/task/claim" in admin.get("/openapi.json")["paths"]
    token = run_command("user", "add", "Ops")
    assert (run_command("credit", "ops", "12.5"), run_command("credit", "OPS", "-2.5")) == ("12.5", "10")
    with serve_hub() as admin:
        assert (
            admin.get_task(task)["status"],
            admin.get_balance(),
            ApiClient(admin.http, token).get_balance(),
        ) == (
            "open",
            9900,
            10,
        )
        join_token = run_command("invite", "--user", "ops", "--uses", "1")
        assert admin.send_envelope("hello", join_token=join_token)["credit_balance"] == 10
        with pytest.raises(AssertionError, match="join_token_invalid"):
            admin.send_envelope("hello", join_token=join_token)


def test_missing_extra_is_named_in_error():
    script = "import sys; sys.modules['sqlalchemy'] = None; from covey.__main__ import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "hub", "serve"], capture_output=True, text=True, timeout=30
    )
    assert "needs the hub extra. Run: " in result.stderr


def test_admin_command_imports_neither_run_engine_nor_http_client(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_CONFIG_DIR", os.fspath(tmp_path / "state"))
    script = (
        "import sys; from covey.cli.main import root_group;"
        "root_group.main(['hub', 'token'], standalone_mode=False); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    modules = {"covey.hub.core.hub", "covey.hub.runs.engine", "httpx2"}
    assert modules & set(output.split()) == {"covey.hub.core.hub"}


def test_database_name_masks_secrets():
    with contextlib.closing(Database("postgresql://covey:secret@localhost/hub?password=secret")) as database:
        assert database.name == "postgresql://covey:***@localhost/hub"
