"""How a state is displayed."""

from typing import Literal

from msgspec import Struct

Tone = Literal["waiting", "open", "working", "review", "checked", "done", "failed", "stopped"]


class StateLabel(Struct, frozen=True):
    """A state's display text, and the tone that selects its icon and colour."""

    tone: Tone
    label: str
