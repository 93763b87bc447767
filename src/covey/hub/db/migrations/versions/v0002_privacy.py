"""Adds private runs, restricted tasks and organisation invitations, and makes a daily cap of 0 a real cap."""

import hashlib
import json
import re

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_IS_PRIVATE_SOURCE = "IN (SELECT id FROM runs WHERE is_private AND org_id = '')"


def upgrade() -> None:
    op.create_table(
        "invitations",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("invited_by", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("user_id", "org_id"),
    )
    op.create_index("invitations_by_org_id", "invitations", ["org_id"])
    op.add_column("runs", sa.Column("is_private", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("runs", sa.Column("instructions", sa.Text(), nullable=False, server_default="[]"))
    op.add_column("tasks", sa.Column("allowed_users", sa.Text(), nullable=False, server_default="[]"))
    op.add_column("tasks", sa.Column("repository", sa.Text(), nullable=False, server_default="null"))
    op.add_column("nodes", sa.Column("clone", sa.Text(), nullable=False, server_default="{}"))
    with op.batch_alter_table("nodes") as nodes:
        nodes.alter_column("daily_cap", existing_type=sa.BigInteger(), nullable=True)
    op.execute("UPDATE nodes SET daily_cap = NULL WHERE daily_cap = 0")
    _add_spending()
    op.create_table(
        "run_deletions",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("user_id", "run_id"),
    )
    for table, column, default in (
        ("runs", "guidance", ""),
        ("runs", "interrupted", "{}"),
        ("runs", "advances", "[]"),
        ("tasks", "question", ""),
        ("tasks", "failure", ""),
    ):
        op.add_column(table, sa.Column(column, sa.Text(), nullable=False, server_default=default))
    for column in ("is_max_load_fixed", "is_removed"):
        op.add_column("nodes", sa.Column(column, sa.Boolean(), nullable=False, server_default=sa.false()))
    for table, column, condition in (
        ("runs", "id", sa.text("phase = 'confirming'")),
        ("tasks", "run_id", sa.text("is_over_budget")),
    ):
        op.create_index(
            f"{table}_by_{column}", table, [column], postgresql_where=condition, sqlite_where=condition
        )
    _index_task_offers()
    _add_written_recipes()
    _deduct_refunds_from_spending()
    connection = op.get_bind()
    _mark_private_runs(connection)
    _restrict_conversation_turns(connection)
    _move_private_memories(connection)
    _index_memory_words(connection)


def _index_task_offers() -> None:
    columns = ["state", "created_at", "id", "reserved_for", "preferred"]
    op.drop_index("tasks_by_state_created_at_id", "tasks")
    op.create_index(f"tasks_by_{'_'.join(columns)}", "tasks", columns)
    is_open = sa.text("state = 'open'")
    op.create_index(
        "tasks_by_reserved_for_preferred",
        "tasks",
        columns[3:],
        postgresql_where=is_open,
        sqlite_where=is_open,
    )


def _add_written_recipes() -> None:
    op.add_column("recipes", sa.Column("user_id", sa.Text(), nullable=True))
    op.add_column("recipes", sa.Column("steps", sa.Text(), nullable=False, server_default="[]"))
    op.add_column("recipes", sa.Column("strategy", sa.Text(), nullable=False, server_default="pipeline"))
    op.add_column("recipes", sa.Column("is_private", sa.Boolean(), nullable=False, server_default=sa.false()))


def _deduct_refunds_from_spending() -> None:
    op.add_column("runs", sa.Column("retried_at", sa.BigInteger(), nullable=True))
    query = (
        "SELECT runs.node_id, SUM(cents) FROM transfers JOIN runs ON runs.id = transfers.source "
        "WHERE reason = 'refund' AND runs.node_id IS NOT NULL GROUP BY runs.node_id"
    )
    update = sa.text("UPDATE counts SET value = value - :cents WHERE name = 'spent' AND subject = :node_id")
    for node_id, cents in op.get_bind().execute(sa.text(query)).all():
        op.get_bind().execute(update, {"node_id": node_id, "cents": int(cents)})


def _index_memory_words(connection: sa.Connection) -> None:
    """Add every word of each memory to the search index, with the prefix of a full-text term."""
    pattern = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]{1,40}[+#]*")
    insert = sa.text("INSERT INTO memory_terms VALUES (:scope, :term, :id, :created_at)")
    for row in connection.execute(sa.text("SELECT * FROM memories")).all():
        if words := set(pattern.findall(f"{row.name} {row.topics} {row.text}".casefold())):
            fields = {"scope": row.scope, "id": row.id, "created_at": row.created_at}
            connection.execute(insert, [fields | {"term": f"~{word}"} for word in words])


def _add_spending() -> None:
    key_names = ("run_id", "task_id", "node_id", "attempt_id")
    op.create_table(
        "usage_reports",
        *(sa.Column(name, sa.Text(), nullable=False) for name in (*key_names, "usage")),
        sa.Column("cost_ceiling_usd", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint(*key_names),
    )
    op.add_column("runs", sa.Column("spending", sa.Text(), nullable=False, server_default="{}"))
    op.add_column(
        "tasks", sa.Column("is_over_budget", sa.Boolean(), nullable=False, server_default=sa.false())
    )


def _mark_private_runs(connection: sa.Connection) -> None:
    query = 'SELECT id, mode, bounty, terms FROM runs WHERE terms NOT LIKE \'%"origin":"bounty"%\''
    for run in connection.execute(sa.text(query)).all():
        terms = json.loads(run.terms)
        origin = terms.get("origin")
        if (
            origin == "hub"
            or (origin == "goal" and (not run.bounty or terms.get("source_id")))
            or (origin == "node" and not run.bounty and run.mode != "session")
        ):
            connection.execute(sa.text("UPDATE runs SET is_private = true WHERE id = :id"), {"id": run.id})


def _restrict_conversation_turns(connection: sa.Connection) -> None:
    admin_ids = connection.scalars(sa.text("SELECT id FROM users WHERE is_admin")).all()
    query = "SELECT id, user_id FROM runs WHERE mode = 'chat' AND status = 'running' AND org_id = ''"
    for run in connection.execute(sa.text(query)).all():
        connection.execute(
            sa.text("UPDATE tasks SET allowed_users = :user_ids WHERE run_id = :id AND id != run_id"),
            {"id": run.id, "user_ids": json.dumps(sorted({run.user_id, *admin_ids}))},
        )


def _move_private_memories(connection: sa.Connection) -> None:
    """Move the hub-wide lessons, entities and relations of each private run to the scope of its user."""
    query = "SELECT memories.id, user_id FROM memories JOIN runs ON runs.id = source_id"
    for memory_id, user_id in connection.execute(sa.text(f"{query} WHERE is_private AND scope = ''")).all():
        _copy_memory(connection, memory_id, user_id)
    query = "SELECT links.*, user_id FROM links JOIN runs ON runs.id = asserted_by"
    for link in connection.execute(sa.text(f"{query} WHERE is_private AND org_id = ''")).all():
        connection.execute(
            sa.text("INSERT INTO links VALUES (:source, :relation, :target, :run_id) ON CONFLICT DO NOTHING"),
            {
                "source": _copy_memory(connection, link.source, link.user_id),
                "relation": link.relation,
                "target": _copy_memory(connection, link.target, link.user_id),
                "run_id": link.asserted_by,
            },
        )
    is_exposed = f"scope = '' AND source_id {_IS_PRIVATE_SOURCE}"
    is_linked = "(id IN (SELECT source FROM links) OR id IN (SELECT target FROM links))"
    for statement in (
        f"DELETE FROM links WHERE asserted_by {_IS_PRIVATE_SOURCE} "
        "AND source IN (SELECT id FROM memories WHERE scope = '')",
        f"DELETE FROM memory_terms WHERE memory_id IN (SELECT id FROM memories WHERE {is_exposed})",
        f"DELETE FROM memories WHERE {is_exposed} AND NOT {is_linked}",
        # A public relation names each remaining entity too, so only its description is private.
        f"UPDATE memories SET text = '', topics = '', source_id = '' WHERE {is_exposed}",
    ):
        connection.execute(sa.text(statement))


def _copy_memory(connection: sa.Connection, memory_id: str, scope: str) -> str:
    """Copy the memory `memory_id` and its search terms to `scope`, and return the copy's id."""
    query = sa.text("SELECT kind, name, text FROM memories WHERE id = :id")
    kind, name, text = connection.execute(query, {"id": memory_id}).one()
    key = f"{scope} {(name if kind == 'entity' else text).casefold().strip()}".encode(errors="replace")
    copy_id = f"{kind}_{hashlib.sha256(key).hexdigest()[:24]}"
    for statement in (
        "INSERT INTO memories SELECT :copy_id, :scope, kind, name, text, topics, source_id, created_at "
        "FROM memories WHERE id = :id",
        "INSERT INTO memory_terms SELECT :scope, term, :copy_id, created_at "
        "FROM memory_terms WHERE memory_id = :id",
    ):
        connection.execute(
            sa.text(f"{statement} ON CONFLICT DO NOTHING"),
            {"id": memory_id, "copy_id": copy_id, "scope": scope},
        )
    return copy_id
