"""The RPC format on the local socket, for programs that do not use MCP: one JSON line in each direction."""

from typing import Any

import msgspec

from covey.errors import CoveyError


class Request(msgspec.Struct):
    """A call to one operation."""

    operation: str
    arguments: dict[str, Any] = {}
    max_list_bytes: int | None = None
    """Ends a listing of keys, tasks or events at about this size, with a cursor. No item is truncated."""
    environment: str | None = None
    """The client's environment, sent with a report if it has changed. See `endpoint.encode_environment`."""


class ErrorBody(msgspec.Struct, omit_defaults=True):
    """The fields of a `CoveyError`."""

    code: str
    message: str
    hint: str = ""
    details: dict[str, Any] = {}

    @classmethod
    def from_error(cls, error: CoveyError) -> ErrorBody:
        return cls(error.code, error.message, error.hint, error.details)

    def to_error(self) -> CoveyError:
        return CoveyError(self.message, code=self.code, hint=self.hint, details=self.details)


class Response[Outcome = Any](msgspec.Struct, omit_defaults=True):
    """The result of a call, or its error."""

    result: Outcome | None = None
    text: str = ""
    """The result as text, where an MCP client would receive text."""
    error: ErrorBody | None = None
    mail: list[int] = []
    """The messages in this result. They stay unread until the caller confirms delivery."""
