"""One connection to an ACP agent's process: the handshake, the session, and the prompts of one turn."""

import asyncio
import contextlib
import logging
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, cast

import acp
import pydantic
from acp import schema

import covey
from covey.protocol.canonical_json import replace_surrogates
from covey.system.process_runner import POLL_SECONDS, describe_exit_status
from covey.worker.drivers.acp.client import TurnClient
from covey.worker.drivers.acp.failures import classify_request_error
from covey.worker.drivers.acp.launch import Launch
from covey.worker.drivers.acp.transport import ProcessTransport
from covey.worker.drivers.base import Turn, TurnResult
from covey.worker.drivers.diagnosis import diagnose_answer, diagnose_failure
from covey.worker.drivers.events import AgentEvent, DiagnosticOutput
from covey.worker.drivers.supervision import Instruction, Supervisor
from covey.worker.outcome import AttemptResult, Outcome
from covey.worker.permission_policy import COVEY_SERVER_NAME

STARTUP_TIMEOUT_SECONDS = 120
"""The limit on each request before the prompt."""

_CANCEL_TIMEOUT_SECONDS = 5
_CLAUDE_AGENT_NAME = "@agentclientprotocol/claude-agent-acp"
_DRAIN_SECONDS = 1
_MAX_TITLE_LENGTH = 80
_SEAT_VARIABLES = ("COVEY_AGENT", "COVEY_WORKER", "COVEY_CONFIG_DIR", "COVEY_SPACE")
_STALL_PROMPT = "Covey interrupted you, because you sent no output for {seconds:g} s. Continue the task."
_DENIAL_PROMPT = "That permission was denied. Continue the task without it, or say why you cannot."
_MOVE_NOTICE = "\nYour work has moved to {new}. Do not use {old} any more: another task may be there.\n"

# The SDK logs a traceback for each message that it cannot validate.
logging.getLogger("acp").addHandler(logging.NullHandler())


class _TurnEnded(Exception):
    def __init__(self, result: AttemptResult) -> None:
        self.result = result


class AgentSession:
    """Create it in a running event loop, and call one of its two coroutines once."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        launch: Launch,
        turn: Turn,
        on_event: Callable[[AgentEvent], None],
        stall_timeout_seconds: float,
    ) -> None:
        self._process = process
        self._launch = launch
        self._turn = turn
        self._stall_timeout_seconds = stall_timeout_seconds
        self._client = client = TurnClient(turn, on_event)
        self._transport = ProcessTransport(process, client.report_diagnostic)
        self._connection = acp.connect_to_agent(
            cast(acp.Client, client), self._transport, use_unstable_protocol=True
        )
        self._started_at = time.monotonic()
        self._exited_at: float | None = None
        self._session_id = ""
        self._supports_steering = False
        self._injected_instructions: list[Instruction] = []
        """Those of the running prompt. A cancellation drops any that the model has not read yet."""

    async def verify_agent(self) -> TurnResult:
        """Complete the handshake and check the login. No model is called."""
        return await self._report_failures(self._verify_login())

    async def run_turn(self) -> TurnResult:
        return await self._report_failures(self._run_prompts())

    async def _report_failures(self, steps: Coroutine[Any, Any, TurnResult]) -> TurnResult:
        try:
            return await steps
        except _TurnEnded as ending:
            failure = ending.result
        except acp.RequestError as error:
            failure = classify_request_error(error, self._client.reset_time, self._launch.login_hint)
        except ConnectionError:
            failure = self._describe_disconnection()
        except pydantic.ValidationError as error:
            failure = AttemptResult(Outcome.FAILED, "The agent sent an invalid response", str(error))
        finally:
            await self._connection.close()
        return TurnResult(failure=failure)

    async def _verify_login(self) -> TurnResult:
        handshake = await self._initialize()
        capabilities = handshake.agent_capabilities or schema.AgentCapabilities()
        if capabilities.auth and capabilities.auth.status:
            if (await self._wait_for_response(self._connection.auth_status())).state == "unauthenticated":
                raise acp.RequestError.auth_required()
        elif handshake.auth_methods:
            # Without `auth/status`, an agent reveals a missing login only by refusing a session.
            await self._wait_for_response(self._connection.new_session(cwd=str(self._turn.directory)))
        return TurnResult()

    async def _initialize(self) -> schema.InitializeResponse:
        session_capabilities = schema.ClientSessionCapabilities(
            notices=schema.NoticeCapabilities(), token_usage=schema.TokenUsageCapabilities()
        )
        response = await self._wait_for_response(
            self._connection.initialize(
                protocol_version=acp.PROTOCOL_VERSION,
                client_capabilities=schema.ClientCapabilities(session=session_capabilities),
                client_info=schema.Implementation(name="covey", version=covey.__version__),
            )
        )
        if response.protocol_version != acp.PROTOCOL_VERSION:
            reason = (
                f"The agent uses ACP version {response.protocol_version}, "
                f"and Covey uses version {acp.PROTOCOL_VERSION}"
            )
            raise _TurnEnded(AttemptResult(Outcome.FAILED, reason))
        self._client.agent_name = response.agent_info.name if response.agent_info else ""
        match response.field_meta:
            case {"steering": {"supported": True}}:
                self._supports_steering = True
        return response

    async def _open_session(self, capabilities: schema.AgentCapabilities) -> str:
        """Load the task's conversation, or else start one. Return any text to append to the prompt."""
        turn, directory = self._turn, str(self._turn.directory)
        server = schema.McpServerStdio(
            name=COVEY_SERVER_NAME,
            command=sys.executable,
            args=["-P", "-m", "covey", "mcp"],
            env=[
                schema.EnvVariable(name=name, value=turn.environment[name])
                for name in _SEAT_VARIABLES
                if name in turn.environment
            ],
        )
        options: dict[str, Any] = {"cwd": directory, "mcp_servers": [server], **self._launch.session_meta}
        session_capabilities = capabilities.session_capabilities or schema.SessionCapabilities()
        if session_capabilities.additional_directories:
            options["additional_directories"] = [str(path) for path in turn.extra_directories]
        conversation, previous_directory = turn.conversation, turn.conversation.directory
        if conversation.session_id and capabilities.load_session:
            try:
                request = self._connection.load_session(session_id=conversation.session_id, **options)
                await self._wait_for_response(request)
            except acp.RequestError as error:
                notice = f"The conversation could not be loaded, so a new one starts: {error}\n"
                self._client.emit_event(DiagnosticOutput(notice))
            else:
                self._session_id, conversation.directory = conversation.session_id, directory
                has_moved = previous_directory != directory
                return _MOVE_NOTICE.format(new=directory, old=previous_directory) if has_moved else ""
        response = await self._wait_for_response(self._connection.new_session(**options))
        self._session_id = response.session_id
        conversation.restart(response.session_id, directory)
        if session_capabilities.title:
            # Otherwise the adapters generate one, with a model call whose tokens they do not report.
            title = f"Covey: {turn.prompt.partition('\n')[0].lstrip('# ')[:_MAX_TITLE_LENGTH]}"
            with contextlib.suppress(acp.RequestError):
                await self._wait_for_response(self._connection.set_session_title(self._session_id, title))
        return ""

    async def _run_prompts(self) -> TurnResult:
        client, handshake = self._client, await self._initialize()
        text = self._turn.prompt
        text += await self._open_session(handshake.agent_capabilities or schema.AgentCapabilities())
        self._turn.conversation.save()
        if mode_id := self._launch.mode_id:
            await self._wait_for_response(self._connection.set_session_mode(self._session_id, mode_id))
        has_stalled = False
        while (stop_reason := await self._send_prompt(text)) != "end_turn":
            if stop_reason == "stalled" and not has_stalled:
                text, has_stalled = _STALL_PROMPT.format(seconds=self._stall_timeout_seconds), True
                client.emit_event(DiagnosticOutput(f"{text}\n"))
            elif stop_reason == "stalled":
                raise self._build_stall_failure("twice")
            elif stop_reason == "cancelled" and client.was_denied:
                # Instructions came with the denial, or Codex's only way to refuse the request ends its turn.
                text = self._build_denial_prompt()
            else:
                reason = f"The agent ended its turn with the stop reason {stop_reason}"
                raise _TurnEnded(AttemptResult(Outcome.FAILED, reason, client.answer))
        answer = replace_surrogates(client.answer).strip("\r\n")
        return TurnResult(answer, diagnose_answer(answer))

    def _build_denial_prompt(self) -> str:
        """Include the injected and the pending instructions, and mark the latter as delivered."""
        instructions, self._injected_instructions = self._injected_instructions, []
        if supervisor := self._turn.supervisor:
            for instruction in supervisor.fetch_instructions():
                instructions.append(instruction)
                supervisor.mark_delivered(instruction)
        return "\n\n".join([_DENIAL_PROMPT, *(instruction.text for instruction in instructions)])

    async def _send_prompt(self, text: str) -> str:
        """Return the stop reason, or "stalled" if the agent stalled and then accepted a cancellation."""
        client, supervisor = self._client, self._turn.supervisor
        client.begin_prompt()
        prompt = schema.TextContentBlock(type="text", text=text)
        request = asyncio.create_task(self._connection.prompt(session_id=self._session_id, prompt=[prompt]))
        steering: asyncio.Task[None] | None = None
        is_stalled = False
        try:
            while not (is_stalled or await _wait_for_task(request, POLL_SECONDS)):
                self._raise_if_ended()
                if supervisor and self._supports_steering and (steering is None or steering.done()):
                    steering = asyncio.create_task(self._deliver_instructions(supervisor))
                idle_seconds = time.monotonic() - client.last_output_time
                is_stalled = (
                    0 < self._stall_timeout_seconds < idle_seconds and not client.tool_calls.has_running_call
                )
        finally:
            was_answered = await self._finish_prompt(request, steering)
        if client.error or client.failure:
            self._raise_if_ended()
        if not was_answered:
            raise self._build_stall_failure("and ignored an interruption")
        stop_reason = request.result().stop_reason
        return "stalled" if is_stalled and stop_reason == "cancelled" else stop_reason

    async def _finish_prompt(
        self, request: asyncio.Task[schema.PromptResponse], steering: asyncio.Task[None] | None
    ) -> bool:
        """Cancel the prompt if it is still running, and report its usage. Return whether it was answered."""
        client = self._client
        if not request.done() and self._process.poll() is None:
            client.is_cancelling = True
            with contextlib.suppress(ConnectionError):
                await self._connection.cancel(session_id=self._session_id)
            await _wait_for_task(request, _CANCEL_TIMEOUT_SECONDS)
        if steering:
            await _wait_for_task(steering, _DRAIN_SECONDS)
            steering.cancel()
        client.is_prompting = False
        was_answered = not request.cancel()
        client.tool_calls.fail_open_calls()
        has_response = was_answered and request.exception() is None
        client.usage.finish_prompt(request.result().field_meta if has_response else None)
        return was_answered

    async def _deliver_instructions(self, supervisor: Supervisor) -> None:
        try:
            for instruction in supervisor.poll_instructions():
                if not await self._inject_instruction(instruction):
                    return
                self._injected_instructions.append(instruction)
                supervisor.mark_delivered(instruction)
        except acp.RequestError, ConnectionError:
            self._supports_steering = False
        except Exception as error:
            self._client.error = self._client.error or error

    async def _inject_instruction(self, instruction: Instruction) -> bool:
        """Return whether the running prompt took `instruction` for its next model request.

        Claude Code's adapter holds one that arrives during a permission request until the turn ends. So it is
        sent only while no request is open, and again if the adapter had opened one just before it arrived.
        """
        parameters = {
            "sessionId": self._session_id,
            "prompt": [{"type": "text", "text": instruction.text}],
            # Otherwise an agent whose turn has just ended would start one that nobody awaits.
            "_meta": {"steering": {"idleBehavior": "promptRequired"}},
        }
        defers_input = self._client.agent_name == _CLAUDE_AGENT_NAME
        while True:
            if defers_input:
                await self._wait_until_requests_close()
            if self._client.is_cancelling:
                # Claude Code would run it outside any prompt, and report no cost for it.
                return False
            request_count = self._transport.request_count
            response = await self._connection.ext_method("session/steering", parameters)
            if not isinstance(response, dict) or response.get("outcome") != "injected":
                return False
            if not defers_input or self._transport.request_count == request_count:
                return True

    async def _wait_until_requests_close(self) -> None:
        """Wait until the agent has processed the response to each request that it has sent."""
        transport = self._transport
        while True:
            response_count = transport.response_count
            # An agent refuses an unknown method only after it has read the earlier messages.
            with contextlib.suppress(acp.RequestError):
                await self._connection.ext_method("covey/ping", {})
            if transport.request_count <= response_count:
                return
            if transport.response_count == response_count:
                await asyncio.sleep(POLL_SECONDS)

    async def _wait_for_response[Response](self, call: Coroutine[Any, Any, Response]) -> Response:
        request, deadline = asyncio.create_task(call), time.monotonic() + STARTUP_TIMEOUT_SECONDS
        try:
            while not await _wait_for_task(request, POLL_SECONDS):
                self._raise_if_ended()
                if time.monotonic() > deadline:
                    raise self._build_failure(f"did not answer within {STARTUP_TIMEOUT_SECONDS:g} s")
        finally:
            request.cancel()
        return request.result()

    def _raise_if_ended(self) -> None:
        turn, client, now = self._turn, self._client, time.monotonic()
        if client.error:
            raise client.error
        if turn.should_stop():
            raise _TurnEnded(AttemptResult(Outcome.INTERRUPTED))
        if client.failure:
            raise _TurnEnded(client.failure)
        running_seconds = now - self._started_at - client.permission_wait_seconds
        if turn.timeout_seconds and running_seconds > turn.timeout_seconds:
            raise self._build_failure(f"was stopped after {turn.timeout_seconds:g} s")
        # A descendant may keep the pipes open after the agent has exited.
        if self._process.poll() is not None:
            self._exited_at = self._exited_at or now
            if now - max(self._exited_at, client.last_output_time) > _DRAIN_SECONDS:
                raise ConnectionError

    def _build_failure(self, predicate: str) -> _TurnEnded:
        reason = f"The agent {predicate}"
        return _TurnEnded(AttemptResult(Outcome.FAILED, reason, self._transport.diagnostic_tail))

    def _build_stall_failure(self, qualifier: str) -> _TurnEnded:
        return self._build_failure(
            f"stalled for {self._stall_timeout_seconds:g} s with no output and no running tool, {qualifier}"
        )

    def _describe_disconnection(self) -> AttemptResult:
        if self._transport.violation:
            return self._build_failure(self._transport.violation).result
        try:
            exit_status = self._process.wait(_DRAIN_SECONDS)
        except subprocess.TimeoutExpired:
            return self._build_failure("closed its output before it answered").result
        return (
            diagnose_failure(exit_status, self._transport.diagnostic_tail, is_ai_agent=True)
            or self._build_failure(f"{describe_exit_status(exit_status)} before it answered").result
        )


async def _wait_for_task(task: asyncio.Task[Any], timeout_seconds: float) -> bool:
    await asyncio.wait([task], timeout=timeout_seconds)
    return task.done()
