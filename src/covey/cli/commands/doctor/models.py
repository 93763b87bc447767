"""The result type of the diagnostic checks."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """One result of a check, with suggested fixes. `covey doctor --json` prints these fields."""

    level: Literal["ok", "note", "problem"]
    """A `note` may describe an intended setup. A `problem` makes `covey doctor` exit 1."""
    subject: str
    what: str
    fixes: tuple[str, ...] = ()
