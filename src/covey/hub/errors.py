"""The error type for API error responses."""

import re

from covey.errors import CoveyError

_FIELD_PATTERN = re.compile(r"(?:at `\$\.|missing required field `(?=\w+`$))([^`]+)`$")
_HINTS_BY_PATTERN = {
    r"`str` of length <= (\d+)": "Use at most {} characters.",
    r"`array` of length <= (\d+)": "Give at most {} items.",
    r"`(?:int|float)` <= (\S+?)(?:\.0)? ": "Enter a number of at most {}.",
    r"`(?:int|float)` >= (\S+?)(?:\.0)? ": "Enter a number of at least {}.",
    r"missing required field|length >= 1 |matching regex '\\\\S'": "Give it a value.",
}


class ApiError(CoveyError):
    """An error response with an HTTP `status` and a stable `code`. Raising it rolls back the request's
    transaction.

    Each item of `details` is a top-level field of the response body.
    """

    def __init__(
        self, status: int, code: str, message: str, hint: str, details: dict[str, object] | None = None
    ) -> None:
        super().__init__(message, code=code, hint=hint, details=details)
        self.status = status
        self.route_hints: dict[str, object] = {}
        """Extra fields of the correction, set by the layer that knows which route was called."""

    def build_body(self) -> dict[str, object]:
        correction = {"problem": self.message, "fix": self.hint, **self.route_hints}
        return {"error": self.code, "correction": correction, **self.details}


def build_not_found_error(kind: str, name: str) -> ApiError:
    """Return a 404 error. It is also used for resources that exist but are hidden from the caller."""
    return ApiError(
        404, f"{kind}_not_found", f"There is no {kind} {name!r} that you can see.", "Check the id."
    )


def build_validation_error(
    message: str, hint: str = "Correct it and send the request again; see /openapi.json."
) -> ApiError:
    return ApiError(400, "validation_error", message, hint, {"details": [message]})


def build_field_error(field: str, message: str, hint: str) -> ApiError:
    """Return a validation error that names the request's `field`, so that a form can show it there."""
    error = build_validation_error(message, hint)
    error.details["field"] = field
    return error


def convert_schema_error(error: Exception) -> ApiError:
    """Return the validation error for msgspec's `error`, which has its path and limit only in its text."""
    text = str(error)
    message = f"{text[:300]}."
    if not (field := _FIELD_PATTERN.search(text)):
        return build_validation_error(message)
    hints = (
        hint.format(*match.groups())
        for pattern, hint in _HINTS_BY_PATTERN.items()
        if (match := re.search(pattern, text))
    )
    return build_field_error(field[1], message, next(hints, "Give a value of the type in /openapi.json."))
