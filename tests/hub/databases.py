"""Direct access to a test's database, as another program or an operator would have."""

import contextlib

import sqlalchemy as sa


@contextlib.contextmanager
def connect_database(url):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        yield connection


def execute_sql(url, statement):
    """Run `statement` in its own transaction, and return its rows, if any."""
    with connect_database(url) as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def list_tables(url):
    with connect_database(url) as connection:
        return sorted(sa.inspect(connection).get_table_names())
