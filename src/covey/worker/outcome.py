"""How an attempt can end, and the effect of each ending."""

import enum
import re
from typing import Literal

import msgspec

MAX_FIX_ROUNDS = 3
MAX_FREE_RATE_LIMITS = 20
"""The number of times that one worker releases one task for a usage limit before it counts an attempt."""
MAX_BACKOFF_SECONDS = 1800

_DECLARATION = re.compile(
    r"[\s*_`>#-]*COVEY_OUTCOME[\s*_`]*:[\s*_`]*(done|failed|needs[_ -]input)[\s*_`.]*", re.I
)


class Outcome(enum.StrEnum):
    DONE = "done"
    CHECK_FAILED = "check_failed"
    NEEDS_INPUT = "needs_input"
    OVER_BUDGET = "over_budget"
    RATE_LIMITED = "rate_limited"
    ENVIRONMENT_ERROR = "environment_error"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Effect(msgspec.Struct, frozen=True):
    """What happens to the task, and to the worker. Only "fail" uses one of the task's attempts."""

    task: Literal["complete", "suspend", "release", "fail"]
    worker: Literal["continue", "pause", "stop"]


EFFECTS = {
    Outcome.DONE: Effect("complete", "continue"),
    Outcome.CHECK_FAILED: Effect("fail", "continue"),
    Outcome.NEEDS_INPUT: Effect("suspend", "continue"),
    Outcome.OVER_BUDGET: Effect("suspend", "continue"),
    Outcome.RATE_LIMITED: Effect("release", "pause"),
    Outcome.ENVIRONMENT_ERROR: Effect("release", "stop"),
    Outcome.FAILED: Effect("fail", "continue"),
    Outcome.INTERRUPTED: Effect("release", "continue"),
}


class AttemptResult(msgspec.Struct, frozen=True):
    """`text` is the result, the question or the reason, as `outcome` requires."""

    outcome: Outcome
    text: str = ""
    detail: str = ""
    """The output that explains a reason. Its start is cut to fit."""
    reset_time: float | None = None
    """The Unix time at which a usage limit ends, if the agent gave one."""


def parse_declared_outcome(output: str) -> AttemptResult | None:
    """Return the outcome that the last line of `output` declares, with the text before it."""
    text, _, last_line = output.rstrip().rpartition("\n")
    if len(last_line) > 200 or not (match := _DECLARATION.fullmatch(last_line)):
        return None
    return AttemptResult(Outcome(re.sub("[ -]", "_", match[1].lower())), text.rstrip("\r\n"))
