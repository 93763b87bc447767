"""Maps an ACP agent's error response to the outcome of its attempt."""

import contextlib
import datetime
import json
import time

import acp

from covey.worker.drivers.diagnosis import diagnose_failure
from covey.worker.drivers.reset_time import MAX_RESET_SECONDS, parse_reset_time
from covey.worker.outcome import AttemptResult, Outcome

# Gemini CLI uses the HTTP status as the code.
_LOGIN_CODES = (-32000, 401)
_LIMIT_CODES = (-32003, -32004, 429)
_MAX_DETAIL_LENGTH = 4_000


def classify_request_error(
    error: acp.RequestError, quota_reset_time: float | None, login_hint: str
) -> AttemptResult:
    """`quota_reset_time` is used if `error` is a usage limit that gives no time of its own."""
    data = error.data if isinstance(error.data, dict) else {}
    detail = f"{error} {json.dumps(error.data, ensure_ascii=False) if error.data else ''}".strip()
    detail = detail[:_MAX_DETAIL_LENGTH]
    status = _find_http_status(data.get("codexErrorInfo"))
    error_kind = data.get("errorKind") or data.get("codexErrorInfo")
    if error.code in _LOGIN_CODES or status == 401 or error_kind in ("authentication_failed", "unauthorized"):
        return AttemptResult(Outcome.ENVIRONMENT_ERROR, f"{login_hint}. The agent said", detail)
    result = diagnose_failure(1, detail, is_ai_agent=True)
    is_limited = error.code in _LIMIT_CODES or status == 429 or error_kind == "rate_limit"
    if not (is_limited or (result and result.outcome == Outcome.RATE_LIMITED)):
        return result or AttemptResult(Outcome.FAILED, f"The agent returned error {error.code}", detail)
    now = time.time()
    candidates = (_parse_timestamp(data.get("resetsAt")), quota_reset_time, parse_reset_time(detail, now))
    reset_time = next((each for each in candidates if each and now < each <= now + MAX_RESET_SECONDS), None)
    return AttemptResult(Outcome.RATE_LIMITED, "The agent is rate limited", detail, reset_time)


def _find_http_status(codex_error: object) -> object:
    details = codex_error.values() if isinstance(codex_error, dict) else ()
    return next((each.get("httpStatusCode") for each in details if isinstance(each, dict)), None)


def _parse_timestamp(value: object) -> float | None:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.datetime.fromisoformat(str(value)).timestamp()
    return None
