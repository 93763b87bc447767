"""How the process of an ACP agent is started for a turn."""

from collections.abc import Callable
from typing import Any

import msgspec

from covey.worker.drivers.base import Turn


class Launch(msgspec.Struct):
    command: list[str]
    environment: dict[str, str]
    session_meta: dict[str, Any] = {}
    """The `_meta` of `session/new` and `session/load`."""
    mode_id: str = ""
    """The session mode to select, or "" for the one in which the agent starts."""
    login_hint: str = "Log in to the agent, or set its API key"


type Launcher = Callable[[Turn], Launch]
