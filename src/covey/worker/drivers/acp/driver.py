"""Runs an ACP agent's process once for each turn, and continues its conversation with `session/load`."""

import asyncio
from collections.abc import Awaitable, Callable

from covey.system.process_runner import ProcessRunner
from covey.worker.drivers.acp.launch import Launcher
from covey.worker.drivers.acp.session import AgentSession
from covey.worker.drivers.base import Turn, TurnResult
from covey.worker.drivers.events import AgentEvent
from covey.worker.outcome import AttemptResult, Outcome


class AcpDriver:
    """`stall_timeout_seconds` is 0 if an agent may be silent for any time."""

    is_ai_agent = True

    def __init__(self, launcher: Launcher, runner: ProcessRunner, stall_timeout_seconds: float) -> None:
        self._launcher = launcher
        self._runner = runner
        self._stall_timeout_seconds = stall_timeout_seconds

    def verify_agent(self, turn: Turn) -> AttemptResult | None:
        return self._run_session(turn, lambda _: None, AgentSession.verify_agent).failure

    def run_turn(self, turn: Turn, on_event: Callable[[AgentEvent], None]) -> TurnResult:
        return self._run_session(turn, on_event, AgentSession.run_turn)

    def _run_session(
        self,
        turn: Turn,
        on_event: Callable[[AgentEvent], None],
        action: Callable[[AgentSession], Awaitable[TurnResult]],
    ) -> TurnResult:
        launch, process = self._launcher(turn), None

        async def run_action() -> TurnResult:
            assert process
            return await action(AgentSession(process, launch, turn, on_event, self._stall_timeout_seconds))

        try:
            with self._runner.open_process(launch.command, turn.directory, launch.environment) as process:
                return asyncio.run(run_action())
        except OSError as error:
            if process:
                raise
            reason = f"The agent could not be started: {error}"
            return TurnResult(failure=AttemptResult(Outcome.ENVIRONMENT_ERROR, reason))
