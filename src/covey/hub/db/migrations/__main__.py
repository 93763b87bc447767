"""Generates the migration for a change to the tables: python -m covey.hub.db.migrations NAME"""

import sys
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext

from covey.hub.db import schema
from covey.hub.db.tables import facts

_TEMPLATE = """import sqlalchemy as sa
from alembic import op

revision = "{number:04}"
down_revision = {previous!r}


def upgrade() -> None:
{steps}
"""


def _render_type(kind: str, item: Any, _: object) -> str | Literal[False]:
    return "sa.Text()" if kind == "type" and isinstance(item, sa.TypeDecorator) else False


def generate_migration(name: str) -> Path:
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as connection:
        schema.upgrade_schema(connection)
        context = MigrationContext.configure(connection)
        previous = context.get_current_revision()
        operations = produce_migrations(context, facts.table.metadata).upgrade_ops
    assert operations is not None
    lines = render_python_code(operations, render_item=_render_type).splitlines()
    number = int(previous or 0) + 1
    path = Path(__file__).with_name("versions") / f"v{number:04}_{name}.py"
    steps = "\n".join(line for line in lines if "###" not in line)
    path.write_text(_TEMPLATE.format(number=number, previous=previous, steps=steps))
    return path


if __name__ == "__main__":
    print(generate_migration(sys.argv[1]))
