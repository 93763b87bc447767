"""The statements of a task's requests. On PostgreSQL each is a round trip, and they dominate its latency."""

import contextlib

import psycopg
import pytest

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.api.routing import RequestContext, serve_request
from covey.hub.db.tables import Node, nodes
from covey.hub.identity import users
from covey.hub.identity.authentication import Credentials
from covey.hub.server.assembly import create_hub
from covey.hub.server.routes import ROUTES


def create_credentials(tx):
    admin = users.get_user(tx, "admin")
    users.grant_credits(tx, admin, 1000)
    nodes.insert_rows(tx, Node("node_1", users.hash_secret("secret"), tx.now, tx.now, admin.id))
    return Credentials(users.issue_token(tx, admin, "user")), Credentials("secret")


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_task_stays_within_statement_budget(database, tmp_path, monkeypatch):
    statements, statement_counts, execute = [], {}, psycopg.Cursor.execute

    def record_statement(cursor, sql, *arguments, **options):
        statements.append(sql)
        return execute(cursor, sql, *arguments, **options)

    def call_route(name, credentials, **fields):
        context = RequestContext(hub, ROUTES, [], None, credentials, "", "", None)
        statements.clear()
        reply = hub.run_transaction(lambda tx: serve_request(tx, context, ROUTES[name], fields))
        statement_counts[name] = len(statements)
        return reply

    monkeypatch.setattr(psycopg.Cursor, "execute", record_statement)
    settings = HubSettings(hub_database=database)
    with contextlib.closing(create_hub(StateDirectory(tmp_path), settings, lambda: 10**12)) as hub:
        owner, node = hub.run_transaction(create_credentials)
        # The first task also loads the worker index.
        for _ in range(2):
            task_id = call_route("bounty_create", owner, title="Tune", signals="sql", amount=1).task_id
            call_route("task_claim", node, task_id=task_id)
            call_route("task_complete", node, task_id=task_id, result="Add an index.")
    assert statement_counts == {"bounty_create": 8, "task_claim": 5, "task_complete": 5}
