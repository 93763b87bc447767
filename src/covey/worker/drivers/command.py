"""Runs any program once for each turn, with the prompt on stdin and its answer on stdout."""

import codecs
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.process_runner import ProcessResult, ProcessRunner
from covey.worker.drivers.agent_clis import detect_agent
from covey.worker.drivers.agent_output import extract_answer, extract_error, remove_events
from covey.worker.drivers.base import Turn, TurnResult
from covey.worker.drivers.diagnosis import diagnose_answer, diagnose_failure
from covey.worker.drivers.events import AgentEvent, DiagnosticOutput, MessageChunk
from covey.worker.drivers.invocation import prepare_invocation
from covey.worker.drivers.native_stream import NativeStream
from covey.worker.drivers.native_usage import NativeUsage
from covey.worker.drivers.session_totals import SESSION_TOTALS_DIRECTORY, SessionTotals
from covey.worker.outcome import AttemptResult, Outcome, parse_declared_outcome

MAX_RESULT_BYTES = 8 * 1024 * 1024

_MAX_OUTCOME_LINE_BYTES = 64
_MAX_ANSWER_BYTES = MAX_RESULT_BYTES + _MAX_OUTCOME_LINE_BYTES
_MAX_AGENT_OUTPUT_BYTES = 128 * 1024 * 1024
"""An agent's JSON stream holds the output of every tool call, besides its answer."""
_GEMINI_UNAUTHORIZED_EXIT_STATUSES = (401, 401 % 256)
"""With JSON output, Gemini CLI exits with the HTTP status, and its message may omit that."""
_OUTPUT_LIMIT_FAILURE = AttemptResult(Outcome.FAILED, "The command printed over 8 MiB, the limit of a result")


class CommandDriver:
    """`command` is run with no shell, and no task's text is added to it."""

    def __init__(
        self, command: Sequence[str], runner: ProcessRunner, state_directory: StateDirectory
    ) -> None:
        self._command = [find_program(command[0]), *command[1:]]
        self._agent_name = detect_agent(command)
        self._runner = runner
        self._session_totals = SessionTotals(Path(state_directory.get_path(SESSION_TOTALS_DIRECTORY)))

    @property
    def is_ai_agent(self) -> bool:
        return self._agent_name is not None

    @property
    def reports_cost(self) -> bool | None:
        """None if only a turn can tell, since the output's format may be set in a script."""
        return None if self._agent_name == "claude" else False

    def verify_agent(self, turn: Turn) -> AttemptResult | None:
        """A plain command cannot be run without a task."""
        return None

    def run_turn(self, turn: Turn, on_event: Callable[[AgentEvent], None]) -> TurnResult:
        try:
            result = self._run_process(turn, on_event)
        except OSError as error:
            reason = f"The command could not be started: {error}"
            return TurnResult(failure=AttemptResult(Outcome.ENVIRONMENT_ERROR, reason))
        if not result.succeeded:
            return TurnResult(failure=self._describe_failure(result, turn))
        try:
            stdout = result.stdout.decode().rstrip("\r\n")
        except UnicodeDecodeError as error:
            reason = f"The command's stdout is not UTF-8 text (at byte {error.start:,})"
            return TurnResult(failure=AttemptResult(Outcome.FAILED, reason), undecodable_output=result.stdout)
        if not self.is_ai_agent:
            return TurnResult(stdout)
        answer = extract_answer(stdout)
        if len(answer.encode(errors="replace")) > _MAX_ANSWER_BYTES:
            return TurnResult(failure=_OUTPUT_LIMIT_FAILURE)
        return TurnResult(answer, diagnose_answer(answer))

    def _run_process(self, turn: Turn, on_event: Callable[[AgentEvent], None]) -> ProcessResult:
        stream = NativeStream(NativeUsage(self._session_totals), on_event) if self.is_ai_agent else None
        on_text = stream.feed_text if stream else lambda text: on_event(MessageChunk(text))
        with prepare_invocation(self._command, turn) as invocation:
            result = self._runner.run_process(
                invocation.command,
                turn.directory,
                invocation.environment,
                stdin=invocation.prompt.encode(),
                timeout_seconds=turn.timeout_seconds,
                should_stop=turn.should_stop,
                max_output_bytes=_MAX_AGENT_OUTPUT_BYTES if self.is_ai_agent else _MAX_ANSWER_BYTES,
                on_stdout=_decode_chunks(on_text),
                on_stderr=_decode_chunks(lambda text: on_event(DiagnosticOutput(text))),
            )
        if stream:
            stream.close()
        return result

    def _describe_failure(self, result: ProcessResult, turn: Turn) -> AttemptResult:
        stdout, stderr = (data[-16_384:].decode(errors="replace") for data in (result.stdout, result.stderr))
        error_message = None
        if self.is_ai_agent:
            error_message = extract_error(whole_stdout := result.stdout.decode(errors="replace"))
            # The rest of a JSON stream is the output of tools, which says nothing about the agent's state.
            stdout = error_message or remove_events(whole_stdout)[-16_384:]
        detail = error_message or stderr.strip() or stdout.strip()
        if self._agent_name == "gemini" and result.exit_status in _GEMINI_UNAUTHORIZED_EXIT_STATUSES:
            detail += " (status 401)"
        match result.stop_reason:
            case "requested":
                return AttemptResult(Outcome.INTERRUPTED)
            case "timeout":
                return AttemptResult(
                    Outcome.FAILED, f"The command was stopped after {turn.timeout_seconds:g} s", detail
                )
            case "output_limit":
                return _OUTPUT_LIMIT_FAILURE
        if (declared := parse_declared_outcome(stdout)) and declared.outcome != Outcome.DONE:
            return declared
        for output in (detail, stderr, stdout):
            if diagnosis := diagnose_failure(result.exit_status, output, is_ai_agent=self.is_ai_agent):
                return diagnosis
        return AttemptResult(Outcome.FAILED, f"The command {result.describe_exit()}", detail)


def _decode_chunks(on_text: Callable[[str], None]) -> Callable[[bytes], None]:
    """Return a callback for chunks of UTF-8, which may end in the middle of a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return lambda chunk: on_text(decoder.decode(chunk))


def find_program(name: str) -> str:
    if path := shutil.which(name):
        return os.path.abspath(path)
    if os.path.isfile(name):
        raise CoveyError(
            f"{name} cannot be run.", hint=f"Make it executable and give its path, as in ./{name}."
        )
    hint = "The command is run with no shell, so do not quote it as one word." if " " in name else ""
    raise CoveyError(f"No program called {name!r} was found.", code="missing_program", hint=hint)
