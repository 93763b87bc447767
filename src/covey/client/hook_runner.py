"""`covey hook`: the command that a client runs around its model's tool calls and turns.

The client blocks on it, so it imports almost nothing, never starts the node, and never fails the client's
action because of an error of its own.
"""

import _socket
import json
import os
import sys
import time

from covey.client.connection import NodeConnection, NodeNotRunning
from covey.client.hook_adapters import HOOK_ADAPTERS, HOOK_EVENTS, OUTPUT_PREFIX
from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from covey.client.hook_adapters import HookAdapter, Json

_TIMEOUT_SECONDS = 2
_RESTART_TIMEOUT_SECONDS = 60
_MAX_IDLE_SECONDS = 7 * 24 * 3600
_WAKE_EXIT_STATUS = 2


def run_hook(client: str, hook_event: str, state_path: str | None = None) -> NoReturn:
    """Handle the `hook_event` whose payload `client` writes to stdin, then exit the process."""
    if client not in HOOK_ADAPTERS or hook_event not in HOOK_EVENTS:
        sys.exit(f"covey error: There is no hook {client} {hook_event}. Run `covey connect CLIENT` again.")
    _socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    adapter, runner, output = HOOK_ADAPTERS[client], None, None
    try:
        payload = json.loads(sys.stdin.buffer.read())
        if adapter.handles_event(hook_event, payload):
            runner = _HookRunner(
                adapter,
                payload,
                StateDirectory(state_path) if state_path else StateDirectory.from_environment(),
            )
            if hook_event == "wait":
                runner.report_wait()
            elif hook_event != "idle":
                output = runner.check_edit() if hook_event == "edit" else runner.collect_messages(hook_event)
            elif wake_text := runner.wait_for_wake():
                sys.stderr.buffer.write(f"{wake_text}\n".encode(errors="replace"))
                sys.stderr.buffer.flush()
                os._exit(_WAKE_EXIT_STATUS)
    except NodeNotRunning:
        pass
    except Exception as error:
        print(f"covey hook: skipped after {error!r}", file=sys.stderr, flush=True)
    try:
        if (output := output or adapter.format_no_op(hook_event)) is not None:
            print(json.dumps(output), flush=True)
        if runner:
            runner.acknowledge_messages()
    # If the client or the node has disconnected, the messages stay unread.
    finally:
        os._exit(0)


class _HookRunner:
    def __init__(self, adapter: HookAdapter, payload: Json, state_directory: StateDirectory) -> None:
        self._adapter = adapter
        self._payload = payload
        self._state_directory = state_directory
        self._connection: NodeConnection | None = None
        self._message_seqs: list[int] = []
        self._hello = {"mode": "hook", "folder": adapter.get_working_directory(payload)}
        if os.environ.get("COVEY_WORKER") == "1" and (seat := os.environ.get("COVEY_AGENT")):
            self._hello |= {"seat": seat, "guest": "1"}
        self._origin = {
            "session": str(payload.get("session_id") or ""),
            "subagent": str(payload.get("agent_id") or ""),
            "editor": adapter.editor,
            "has_threads": adapter.has_threads,
        }

    def check_edit(self) -> Json | None:
        if self._payload.get("tool_name") in self._adapter.subagent_tools:
            self._call_node("collect_mail", {"moment": "silent", "subagents": 1})
        paths = self._adapter.get_edited_paths(self._payload)
        denial_reason = paths and self._call_node("check_edit", {"paths": paths}).get("text")
        return self._adapter.format_denial(denial_reason) if denial_reason else None

    def collect_messages(self, hook_event: str) -> Json | None:
        adapter, payload = self._adapter, self._payload
        if not adapter.keeps_context(payload):
            hook_event = "silent"
        elif hook_event == "prompt" and OUTPUT_PREFIX in str(payload.get("prompt")):
            # This prompt is a hook's own output that the client fed back, not user input.
            hook_event = "tool"
        subagents = -1 if payload.get("tool_name") in adapter.subagent_tools else 0
        is_question = hook_event == "stop" and adapter.get_last_message(payload).rstrip("*_ \r\n").endswith(
            ("?", "\uff1f")
        )
        result = self._call_node(
            "collect_mail", {"moment": hook_event, "subagents": subagents, "is_question": is_question}
        )
        if not (text := result.get("text")):
            return None
        self._message_seqs = result["mail"]
        return (
            adapter.format_continuation(text)
            if hook_event == "stop"
            else adapter.format_context(text, payload)
        )

    def report_wait(self) -> None:
        if (arguments := self._adapter.describe_wait(self._payload)) is None:
            return
        if detail := arguments.get("detail"):
            from covey.config.redaction import ENVIRONMENT_FILES, Redactor

            paths = (os.path.join(self._hello["folder"], name) for name in ENVIRONMENT_FILES)
            arguments["detail"] = Redactor(os.environ, filter(os.path.isfile, paths)).redact_text(detail)
        self._call_node("report_wait", arguments)

    def acknowledge_messages(self) -> None:
        if self._connection and self._message_seqs:
            self._connection.send_line(
                endpoint.MAIL_LINE_PREFIX + json.dumps(self._message_seqs).encode() + b"\n"
            )

    def wait_for_wake(self) -> str:
        """Return the text that wakes the session, or "" if there is none. Reconnect after a restart."""
        # The session may stay idle for days, but each turn starts another hook. Those that never reached
        # the node time out, so that they do not accumulate while it is stopped.
        has_run_before = os.path.exists(self._state_directory.get_path(endpoint.OWNER_FILE))
        deadline, parent_pid = time.monotonic() + _RESTART_TIMEOUT_SECONDS * has_run_before, os.getppid()
        while True:
            try:
                return str(self._call_node("await_wake", {}, timeout=None).get("text", ""))
            except NodeNotRunning, ConnectionError:
                if self._connection:
                    self._connection.close()
                    self._connection, deadline = None, time.monotonic() + _MAX_IDLE_SECONDS
                is_deleted = not os.path.isdir(self._state_directory.path)
                if time.monotonic() >= deadline or os.getppid() != parent_pid or is_deleted:
                    return ""
            time.sleep(0.25)

    def _call_node(self, operation: str, arguments: Json, timeout: float | None = _TIMEOUT_SECONDS) -> Json:
        connection = self._connection = self._connection or NodeConnection(self._state_directory, self._hello)
        request = {"operation": operation, "arguments": {"origin": self._origin, **arguments}}
        connection.send_line(json.dumps(request).encode() + b"\n")
        line = connection.receive_line(timeout)
        if line in (b"", endpoint.STOPPING_LINE):
            raise NodeNotRunning("The node stopped during the call.")
        response = json.loads(line)
        if "error" in response:
            raise CoveyError(**response["error"])
        result: Json = response["result"]
        return result
