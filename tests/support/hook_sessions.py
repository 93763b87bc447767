"""Client sessions with a real MCP proxy and real `covey hook` processes under one parent, but no model."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.programs import COVEY_EXECUTABLE

_EVENT_NAMES = {"prompt": "UserPromptSubmit", "edit": "PreToolUse", "tool": "PostToolUse"}


class ClientProcess:
    """Controls the fake client process that is the parent of proxies and hooks."""

    def __init__(self, env):
        self.env = env
        command = [sys.executable, "-I", "-S", Path(__file__).with_name("fake_client.py")]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid = self._process.pid

    def send_command(self, action, **arguments):
        print(json.dumps([action, arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate(timeout=30)


class HookSession:
    """One client session, with its MCP proxy and hooks."""

    def __init__(self, process, working_directory, dialect="claude-code", session_id="first", **env):
        self.process = process
        self.working_directory = working_directory
        self.dialect = dialect
        self.session_id = session_id
        self.env = process.env | {"CLAUDE_CODE_ENTRYPOINT": "cli", "CLAUDE_CODE_SESSION_ATTENDED": "1"} | env
        self._proxy = None

    def attach(self, client_name=None, launcher=()):
        command = [*launcher, COVEY_EXECUTABLE, "mcp"]
        self._proxy = self.process.send_command(
            "start_child", command=command, cwd=str(self.working_directory), env=self.env
        )
        client = {"name": client_name or self.dialect, "version": "1"}
        initialize_params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        self._send_message(id=0, method="initialize", params=initialize_params)
        self._send_message(method="notifications/initialized")
        self.address = re.search(r"[0-9a-f]{16}/[\w.-]*\w", self.call_tool("announce_self", role="coder"))[0]
        return self

    def detach(self):
        self.process.send_command("wait_for_child", child=self._proxy, timeout_seconds=30)

    def call_tool(self, tool, meta=None, **arguments):
        parameters = {"name": tool, "arguments": arguments, "_meta": meta or {}}
        result = json.loads(self._send_message(id=1, method="tools/call", params=parameters))["result"]
        assert not result.get("isError"), result
        return result["content"][0]["text"]

    def start_hook(self, hook_event, is_listening=True, **fields):
        event = {"session_id": self.session_id, "cwd": str(self.working_directory), **fields}
        event["hook_event_name"] = _EVENT_NAMES.get(hook_event, "Stop")
        argv = [COVEY_EXECUTABLE, "hook", self.dialect, hook_event]
        command = subprocess.list2cmdline(argv) if sys.platform == "win32" else shlex.join(argv)
        options = {"cwd": str(self.working_directory), "env": self.env, "is_listening": is_listening}
        return self.process.send_command("start_child", command=command, stdin=json.dumps(event), **options)

    def wait_for_hook(self, hook, timeout_seconds=30):
        """Return the exit status, stdout and stderr of `hook`, or None if it is still running after the
        timeout.
        """
        return self.process.send_command("wait_for_child", child=hook, timeout_seconds=timeout_seconds)

    def run_hook(self, hook_event, **fields):
        status, stdout, stderr = self.wait_for_hook(self.start_hook(hook_event, **fields))
        assert (status, stderr) == (0, "")
        return json.loads(stdout) if stdout else None

    def collect_messages(self, hook_event="tool", **fields):
        """Run a hook, and return the texts of the messages that it delivers."""
        return [message["text"] for message in extract_messages(self.run_hook(hook_event, **fields))]

    def _send_message(self, **message):
        line = json.dumps({"jsonrpc": "2.0", **message})
        return self.process.send_command("exchange_line", child=self._proxy, line=line)


def extract_model_text(output):
    """Return the text for the model in a hook's `output`, in any client's format."""
    fields = (output or {}).get("hookSpecificOutput", output or {})
    return next((text for text in fields.values() if text.startswith("[Covey]")), "")


def extract_messages(output):
    return [json.loads(line) for line in extract_model_text(output).split("\n") if line.startswith("{")]
