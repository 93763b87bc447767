"""The interface between the attempt pipeline and an agent."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import msgspec

from covey.system.process_runner import StopCondition
from covey.worker.conversations import Conversation
from covey.worker.drivers.events import AgentEvent
from covey.worker.drivers.supervision import Supervisor
from covey.worker.outcome import AttemptResult


class Turn(msgspec.Struct, frozen=True, kw_only=True):
    """One prompt for an agent, and where it runs."""

    prompt: str
    directory: Path
    checkout_directory: Path
    """The directory in which the user started the worker. `directory` is that, or its copy in a worktree."""
    extra_directories: tuple[Path, ...]
    """The directories outside `directory` that the task needs to edit."""
    environment: Mapping[str, str]
    project_commands: tuple[str, ...]
    """The commands that the user approved, which the agent should be able to run."""
    check_command: str
    """The one of `project_commands` that runs the tests, or ""."""
    timeout_seconds: float | None
    should_stop: StopCondition
    supervisor: Supervisor | None = None
    conversation: Conversation = msgspec.field(default_factory=Conversation)
    """The task's conversation with this agent. A driver that can continue one updates and saves it."""
    max_cost_usd: float | None = None
    """This turn's share of the budget, for an agent that reports its cost only when it ends."""


class TurnResult(msgspec.Struct, frozen=True):
    """`failure` is set if the turn did not end normally. Otherwise `answer` is what the agent said last."""

    answer: str = ""
    failure: AttemptResult | None = None
    undecodable_output: bytes = b""


class Driver(Protocol):
    """Runs turns for any number of threads."""

    @property
    def is_ai_agent(self) -> bool:
        """Whether a normal end is no evidence of success, so that the agent must declare an outcome."""
        ...

    def verify_agent(self, turn: Turn) -> AttemptResult | None:
        """Return why the agent could run no task, if that shows without sending `turn.prompt`."""
        ...

    def run_turn(self, turn: Turn, on_event: Callable[[AgentEvent], None]) -> TurnResult:
        """Run `turn` to its end, and leave no process of it running."""
        ...
