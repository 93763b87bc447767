"""The options of `covey work`."""

from typing import Literal

import msgspec


class WorkerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """None means that the option was not given."""

    command: tuple[str, ...]
    agents: tuple[str, ...] = ()
    """Presets, each as NAME or NAME:MODEL. With any, `command` is empty."""
    is_acp: bool = False
    name: str = "worker"
    capabilities: tuple[str, ...] = ()
    model: str = ""
    jobs: int = 1
    use_worktrees: bool | None = None
    check: str | None = None
    setup: str | None = None
    merge: bool = False
    squash: bool = False
    until_empty: bool = False
    timeout_seconds: float | None = None
    stall_timeout_seconds: float = 0
    retry_delay_seconds: float = 0
    max_failures: int = 0
    max_tasks: int | None = None
    max_seconds: float | None = None
    permissions: Literal["default", "all"] = "default"
    approval_timeout_seconds: float = 300
    max_cost_usd: float | None = None
    max_tokens: int | None = None
    verbose: bool = False
    parent_seat: str = ""
    """The seat of the worker whose command started this one."""
