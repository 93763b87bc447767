import contextlib
import secrets

import psycopg
import pytest

from tests.hub.harness import run_hub
from tests.hub.postgres import find_bin_directory, serve_postgres
from tests.support.programs import skip_missing


@pytest.fixture(scope="session")
def postgres_url():
    if not find_bin_directory():
        skip_missing("PostgreSQL")
    with serve_postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/hub.db"
    url, name = request.getfixturevalue("postgres_url"), f"test_{secrets.token_hex(6)}"
    with psycopg.connect(url.format("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
    return f"{url.format('postgres')}&options=-csearch_path%3D{name}"


@pytest.fixture
def start_hub(database, tmp_path):
    """Start a hub with the given settings. Its ledger is checked at teardown."""
    with contextlib.ExitStack() as stack:

        def start_server(**settings):
            hub_server = stack.enter_context(run_hub(tmp_path, database, **settings))
            stack.callback(hub_server.check_ledger)
            return hub_server

        yield start_server


@pytest.fixture
def hub_server(start_hub):
    return start_hub()


@pytest.fixture
def start_sqlite_hub(tmp_path):
    """Like `start_hub`, on SQLite only, for rules that do not depend on the database."""
    with contextlib.ExitStack() as stack:

        def start_server(**settings):
            hub_server = stack.enter_context(run_hub(tmp_path, "", **settings))
            stack.callback(hub_server.check_ledger)
            return hub_server

        yield start_server
