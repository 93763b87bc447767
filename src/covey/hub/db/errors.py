"""The errors of a database or blob store that cannot be used."""

from covey.errors import CoveyError


class StoreUnavailableError(CoveyError):
    """A failure of the database or blob store. Unlike an ApiError, it is never stored as a request's result.

    It is transient unless it is a `DatabaseIntegrityError`.
    """

    code = "store_unavailable"

    def __init__(self, store: str, cause: object, *, may_have_committed: bool = False) -> None:
        super().__init__(f"The hub cannot use its {store}: {' '.join(str(cause).split())[:300]}")
        self.store, self.may_have_committed = store, may_have_committed


class DiskFullError(StoreUnavailableError):
    """The database has no disk space for a write."""

    code = "disk_full"


class DatabaseIntegrityError(StoreUnavailableError):
    """The database needs an operator's repair, so a retry cannot succeed."""

    def __init__(self, message: str) -> None:
        super().__init__("database", message)
        self.message = message
        self.hint = "Restore a backup into a new database with `covey hub restore FILE --database URL`."


class DatabaseCorruptError(DatabaseIntegrityError):
    """The database's files are corrupt."""

    code = "database_corrupt"


class SchemaMismatchError(DatabaseIntegrityError):
    """The database lacks tables or columns that its migration revision defines."""

    code = "database_schema_mismatch"

    def __init__(self, missing_names: list[str]) -> None:
        super().__init__(f"The hub's database has a schema error: it lacks {', '.join(missing_names)}.")
        self.details = {"missing": missing_names}
