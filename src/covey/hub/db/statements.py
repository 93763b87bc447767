"""Runs precompiled SQL directly on the driver, since SQLAlchemy's overhead dominates a short query."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.util import find_tables

from covey.protocol.canonical_json import replace_surrogates

_POSTGRES_DIALECT = PGDialect_psycopg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


def sanitize_text(text: str) -> str:
    """PostgreSQL can store neither NUL nor a lone surrogate, so both become U+FFFD on every database."""
    return replace_surrogates(text).replace("\0", "\ufffd")


class WriteStatement(NamedTuple):
    """An INSERT, UPDATE or DELETE, which runs once for each of `parameter_sets`.

    On PostgreSQL it must run once, and take all its rows from a single JSON parameter, `$1`.
    """

    sql: str
    parameter_sets: Sequence[Sequence[Any]]
    returns_rows: bool = False
    """Whether `sql` has a RETURNING clause, in which case it must run once."""

    @classmethod
    def bind_json(cls, sql: str, rows: Sequence[Any], *, returns_rows: bool = False) -> WriteStatement:
        """Return the statement `sql`, whose only parameter is `rows` as a JSON array."""
        return cls(sql, [[msgspec.json.encode(rows).decode()]], returns_rows)


class Driver:
    """The cursor of one transaction. Driver errors are wrapped as SQLAlchemy's DBAPIError."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection, self.dialect = connection, connection.dialect
        self.is_postgres = self.dialect.name == "postgresql"
        self.has_round_trips = self.is_postgres
        """Whether each statement waits for a server, so that one large statement beats several small ones."""
        # A raw cursor takes PostgreSQL's own placeholders ($1), so psycopg need not parse each statement.
        self._cursor = (
            self.dialect.loaded_dbapi.RawCursor(connection.connection.driver_connection)
            if self.is_postgres
            else connection.connection.cursor()
        )

    def execute_sql(self, sql: str, values: Sequence[Any] = (), *, many: bool = False) -> None:
        try:
            (self._cursor.executemany if many else self._cursor.execute)(sql, values)
        except self.dialect.loaded_dbapi.Error as error:
            raise self._wrap_error(sql, error) from error

    def execute_writes(self, statements: Sequence[WriteStatement]) -> Sequence[Any]:
        """Run `statements` in order. Only the last may return rows, which are then returned.

        PostgreSQL runs them as one statement, so none may read what another writes.
        """
        if self.is_postgres and len(statements) > 1:
            sql = _chain_writes(tuple(statement.sql for statement in statements))
            values = [statement.parameter_sets[0][0] for statement in statements]
            statements = [WriteStatement(sql, [values], statements[-1].returns_rows)]
        for sql, parameter_sets, returns_rows in statements:
            if returns_rows:
                return self.fetch_all(sql, parameter_sets[0])
            if len(parameter_sets) > 1:
                self.execute_sql(sql, parameter_sets, many=True)
            else:
                self.execute_sql(sql, parameter_sets[0])
        return ()

    def fetch_all(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        try:
            self._cursor.execute(sql, values)
            return self._cursor.fetchall()
        except self.dialect.loaded_dbapi.Error as error:
            raise self._wrap_error(sql, error) from error

    def execute_query(self, query: PreparedQuery, /, **values: Any) -> Sequence[Any]:
        """Run `query` without flushing the transaction's pending writes."""
        return self.fetch_all(*query.bind_parameters(self.dialect, values))

    def _wrap_error(self, sql: str, error: Exception) -> Exception:
        return sa.exc.DBAPIError.instance(sql, None, error, self.dialect.loaded_dbapi.Error)


@functools.lru_cache(1024)
def _chain_writes(statements: tuple[str, ...]) -> str:
    """Combine `statements` into one, with all but the last in its WITH clause.

    PostgreSQL leaves the order of those unspecified, but locks must be acquired in order. So the parameter of
    each statement depends on the complete output of the previous one.
    """
    *leading, last = statements[:1] + tuple(
        sql.replace("$1", f"(SELECT ${index + 2}::text WHERE (SELECT count(*) FROM write_{index}) >= 0)")
        for index, sql in enumerate(statements[1:])
    )
    clauses = (f"write_{index} AS ({sql} RETURNING 1)" for index, sql in enumerate(leading))
    return f"WITH {', '.join(clauses)} {last}"


class PreparedQuery:
    """A statement with named parameters, compiled once per dialect."""

    def __init__(self, statement: sa.Select[Any] | sa.CompoundSelect[Any], *, locks: bool = False) -> None:
        self._statement, self.locks = statement, locks
        self.tables = {
            table.name for table in find_tables(statement, check_columns=True) if table is not None
        }
        self._compiled: dict[str, tuple[str, dict[str, Any], Sequence[str]]] = {}

    def bind_parameters(self, dialect: sa.Dialect, values: Mapping[str, Any]) -> tuple[str, list[Any]]:
        if dialect.name not in self._compiled:
            self._compiled[dialect.name] = self._compile_statement(dialect)
        sql, constants, names = self._compiled[dialect.name]
        return sql, [_encode_parameter(values[name]) if name in values else constants[name] for name in names]

    def _compile_statement(self, dialect: sa.Dialect) -> tuple[str, dict[str, Any], Sequence[str]]:
        """Return the SQL, the values of its constant parameters, and the names of all parameters in order."""
        compiled = self._statement.compile(
            dialect=_POSTGRES_DIALECT if dialect.name == "postgresql" else dialect
        )
        assert isinstance(compiled, SQLCompiler)
        constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        return compiled.string, constants, compiled.positiontup or ()


def _encode_parameter(value: Any) -> Any:
    if type(value) is str:
        return sanitize_text(value)
    if type(value) is tuple:
        return msgspec.json.encode([sanitize_text(text) for text in value]).decode()
    return value


class InArray(sa.FunctionElement[bool]):
    """`InArray(column, values)`: IN, where `values` is a subquery or a parameter that is a tuple of strings.

    The SQL is the same for any tuple length. PostgreSQL looks up each value in an index, where it could
    answer a plain IN with a join that scans the table.
    """

    inherit_cache = True


@compiles(InArray)
def _compile_in_array(element: InArray, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    is_postgres = compiler.dialect.name == "postgresql"
    if isinstance(element.clauses.clauses[1], sa.BindParameter):
        values = (
            f"(SELECT json_array_elements_text({values}::json))"
            if is_postgres
            else f"(SELECT value FROM json_each({values}))"
        )
    return f"{column} = ANY(ARRAY{values})" if is_postgres else f"{column} IN {values}"
