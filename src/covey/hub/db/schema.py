"""Recognises a hub's database, migrates it, and compares its schema with the table definitions."""

import functools

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory

from covey.errors import CoveyError
from covey.hub.db import tables
from covey.hub.db.errors import SchemaMismatchError

REVISION_TABLE = "alembic_version"
HUB_TABLES = tables.facts.table.metadata.tables


@functools.cache
def list_revisions() -> list[str]:
    """Return the migration revisions, oldest first."""
    scripts = ScriptDirectory.from_config(_build_config(None)).walk_revisions()
    return [script.revision for script in scripts][::-1]


def read_revision(connection: sa.Connection, database_name: str) -> str | None:
    """Return the database's migration revision, or None if it has no tables.

    Raise CoveyError if it belongs to another program or to a newer Covey. Nothing is written.
    """
    table_names = set(sa.inspect(connection).get_table_names())
    if not table_names:
        return None
    # Other programs use Alembic too, and a damaged hub may lack a few tables.
    if REVISION_TABLE not in table_names or 2 * len(table_names & HUB_TABLES.keys()) < len(HUB_TABLES):
        raise CoveyError(
            f"{database_name} is not a hub's database: it has the table {min(table_names)!r} and no hub.",
            code="foreign_database",
            hint="Check the URL. A new hub needs an empty database or schema.",
        )
    revision = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(REVISION_TABLE)))
    if revision is None:
        raise SchemaMismatchError([f"the row of {REVISION_TABLE}"])
    if revision not in list_revisions():
        raise CoveyError(
            f"{database_name} was written by a newer Covey (revision {revision}).",
            code="database_too_new",
            hint="Upgrade Covey to use it.",
        )
    return str(revision)


def upgrade_schema(connection: sa.Connection, revision: str = "head") -> None:
    """Apply the migrations up to and including `revision`."""
    command.upgrade(_build_config(connection), revision)


def verify_schema(connection: sa.Connection) -> None:
    """Raise SchemaMismatchError if the database lacks a table or column of the latest revision."""
    actual_columns = {
        table_name: {column["name"] for column in columns}
        for (_, table_name), columns in sa.inspect(connection).get_multi_columns().items()
    }
    missing_names = [f"table {name}" for name in HUB_TABLES if name not in actual_columns]
    missing_names += [
        f"column {name}.{column.name}"
        for name, table in HUB_TABLES.items()
        for column in table.columns
        if name in actual_columns and column.name not in actual_columns[name]
    ]
    if missing_names:
        raise SchemaMismatchError(missing_names)


def _build_config(connection: sa.Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "covey.hub.db:migrations")
    return config
