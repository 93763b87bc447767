"""Tells a usage limit or a fault of this machine from a failure of the task, by a command's last output.

A plain command has no other channel for this, so here alone the text of a message decides.
"""

import re
import time

from covey.worker.drivers.reset_time import parse_reset_time
from covey.worker.outcome import AttemptResult, Outcome, parse_declared_outcome

RATE_LIMITED_EXIT_STATUS = 75
"""EX_TEMPFAIL."""

_TAIL_LINE_COUNT = 6
_MAX_LIMIT_NOTICE_LENGTH = 300
_RATE_LIMIT = re.compile(
    r"\b(usage|rate|session|weekly|\d+-hour)[ _-]?limit(s|ed)?[ _].{0,40}\b(reached|exceeded|hit)\b"
    r"|(hit|reached|exceeded|exhausted) your .{0,30}(limit|quota|capacity)"
    r"|\b(rate_limit_(error|exceeded)|too many requests|resource[ _]exhausted|overloaded_error)\b"
    r"|(^|\b(http|status|code|error)\W{0,4})429\b(?!\W*(passed|tests|!=|==))|\(429\)",
    re.IGNORECASE | re.MULTILINE,
)
_FULL_DISK = re.compile(r"no space left on device|\bENOSPC\b|disk quota exceeded", re.IGNORECASE)
_LOGIN_REMEDY = "Log in to the agent, or set its API key"
_REJECTED_KEY = re.compile(
    r"\b(invalid|incorrect|expired)[ _](x-)?api[ _-]?key\b"
    r"|\bapi[ _-]?key[ _](is |has )?(expired|invalid|not valid|(been )?revoked)\b",
    re.IGNORECASE,
)
_AGENT_ENVIRONMENT_ERRORS = {
    _LOGIN_REMEDY: re.compile(
        rf"{_REJECTED_KEY.pattern}|not logged in|please run /login|token (has )?expired|"
        r"authentication_error|401 unauthorized|set an auth method|credit balance is too low|"
        r"failed to authenticate|invalid authentication|\(status:? 401\)",
        re.IGNORECASE,
    ),
    "Trust this repository in the agent": re.compile(r"trusted (directory|folder)", re.IGNORECASE),
}


def diagnose_answer(answer: str) -> AttemptResult | None:
    """An agent may give its usage limit as its whole answer, and end normally."""
    if len(answer) > _MAX_LIMIT_NOTICE_LENGTH or parse_declared_outcome(answer):
        return None
    return diagnose_failure(0, answer, is_ai_agent=True)


def diagnose_failure(exit_status: int, output: str, *, is_ai_agent: bool) -> AttemptResult | None:
    """Return the outcome that the end of `output` shows, or None if the task itself may be at fault."""
    tail = "\n".join(output.strip().splitlines()[-_TAIL_LINE_COUNT:])[-4000:]
    if exit_status == RATE_LIMITED_EXIT_STATUS or _RATE_LIMIT.search(tail):
        return AttemptResult(
            Outcome.RATE_LIMITED, "The agent is rate limited", tail, parse_reset_time(tail, time.time())
        )
    remedies = {"Free some disk space": _FULL_DISK} | (_AGENT_ENVIRONMENT_ERRORS if is_ai_agent else {})
    for remedy, pattern in remedies.items():
        if pattern.search(tail):
            return AttemptResult(Outcome.ENVIRONMENT_ERROR, f"{remedy}. The command said", tail)
    # A script's other output may be about its task, such as the log of a test of authentication.
    if _REJECTED_KEY.search(tail.rpartition("\n")[2]):
        return AttemptResult(Outcome.ENVIRONMENT_ERROR, f"{_LOGIN_REMEDY}. The command said", tail)
    return None
