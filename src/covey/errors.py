"""The root of the errors that reach a user or an agent."""


class CoveyError(Exception):
    """An operation was rejected or failed.

    `message` states the cause and `hint` the remedy; `str(error)` joins them. Programs read `code`, a stable
    snake_case identifier, and `details`, the JSON values that the message refers to. Never parse the text.
    """

    code = "error"

    def __init__(
        self, message: str, *, code: str = "", hint: str = "", details: dict[str, object] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.hint = hint
        self.details = details or {}

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message
