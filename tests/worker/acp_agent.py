"""A fake ACP agent, run as a process. Each prompt executes `$SCRATCH/TASK_ID.py` with `Turn`'s methods.

A script also sees `prompt`, `run` (the count of its task's prompts, from 1), `history` (the earlier prompts
of its session), `agent` (the preset that it stands for), `task_id` and `scratch`. Prompts are saved as
`$SCRATCH/TASK_ID.prompt.RUN`, as in `tests/support/projects.py`. `$SCRATCH/default.py` serves tasks with no
script, and `$SCRATCH/startup.py` runs first, and may change `handshake` and `auth_status`.
"""

import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import traceback
import uuid
from pathlib import Path

SCRATCH = Path(os.environ["SCRATCH"])
AGENT_NAME = os.environ.get("FAKE_AGENT_NAME", "fake")
TIMEOUT_SECONDS = 60

handshake = {
    "protocolVersion": 1,
    "agentInfo": {"name": "fake", "version": "1"},
    "agentCapabilities": {"loadSession": True, "auth": {"status": {}}},
    "_meta": {"steering": {"supported": True}},
}
auth_status = {"state": "authenticated"}
_write_lock = threading.Lock()
_responses = queue.SimpleQueue()
_identifiers = itertools.count()


class PromptError(Exception):
    """Its arguments are the code, message and data of the error response."""


def send_message(**fields):
    with _write_lock:
        sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **fields}).encode() + b"\n")
        sys.stdout.buffer.flush()


class Session:
    """It is stored in a file, so that another process can load it."""

    def __init__(self, parameters):
        self.session_id = parameters.get("sessionId") or uuid.uuid4().hex
        self.mcp_servers = parameters["mcpServers"]
        self.path = SCRATCH / f"session.{self.session_id}.json"
        self.state = {"prompts": [], "updates": [], "cost": 0}
        if "sessionId" in parameters:
            self.state = json.loads(self.path.read_bytes())

    def save_state(self):
        self.path.write_text(json.dumps(self.state))


class Turn:
    """What a script can call."""

    def __init__(self, session):
        self._session = session
        self._instructions = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._response = {"stopReason": "end_turn"}
        self._racing_path = None

    def send_update(self, kind, /, **fields):
        parameters = {"sessionId": self._session.session_id, "update": {"sessionUpdate": kind, **fields}}
        self._session.state["updates"] = [*self._session.state["updates"][-9:], parameters]
        send_message(method="session/update", params=parameters)

    def send_text(self, text):
        self.send_update("agent_message_chunk", content={"type": "text", "text": text})

    def send_thought(self, text):
        self.send_update("agent_thought_chunk", content={"type": "text", "text": text})

    def send_outcome(self, text, outcome="done"):
        self.send_text(f"{text}\nCOVEY_OUTCOME: {outcome}")

    def write_file(self, name, text):
        path = Path(name).absolute()
        diff = {"type": "diff", "path": str(path), "newText": text}
        diff["oldText"] = path.read_text() if path.exists() else None
        call_id = self._start_call(f"Write {name}", kind="edit", content=[diff])
        path.write_text(text)
        self.send_update("tool_call_update", toolCallId=call_id, status="completed")

    def run_command(self, command):
        """Run `command` without asking, and return its output."""
        call_id = self._start_call(command, kind="execute", rawInput={"command": command})
        result = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        content = [{"type": "content", "content": {"type": "text", "text": result.stdout + result.stderr}}]
        status = "failed" if result.returncode else "completed"
        self.send_update("tool_call_update", toolCallId=call_id, status=status, content=content)
        return result.stdout + result.stderr

    def ask_permission(self, command=None, *, path=None):
        """Ask to run `command` or to edit `path`. Return True, False, or None if that is cancelled."""
        call_id = self._send_permission_request(command, path)
        option_id = _responses.get()["result"]["outcome"].get("optionId")
        status = "completed" if option_id == "allow_once" else "failed"
        self.send_update("tool_call_update", toolCallId=call_id, status=status)
        return {"allow_once": True, "reject_once": False, None: None}[option_id]

    def hold_next_instruction(self, path):
        """Ask to edit `path` as the next instruction arrives, and hold that as Claude Code's adapter does."""
        self._racing_path = path

    def _send_permission_request(self, command, path):
        call = {"kind": "execute", "rawInput": {"command": command}}
        if path:
            call = {"kind": "edit", "locations": [{"path": os.path.abspath(path)}]}
        call_id = self._start_call(command or f"Edit {path}", status="pending", **call)
        kinds = "allow_always", "allow_once", "reject_once"
        parameters = {"sessionId": self._session.session_id, "toolCall": {"toolCallId": call_id}}
        parameters["options"] = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
        send_message(id=call_id, method="session/request_permission", params=parameters)
        return call_id

    def wait_for_instruction(self):
        """Return the text of the next `_session/steering` request."""
        return self._instructions.get(timeout=TIMEOUT_SECONDS)

    def wait_for_cancel(self):
        assert self._cancelled.wait(TIMEOUT_SECONDS)

    def report_usage(self, input_tokens, output_tokens, cost_usd=None):
        """Report one model call. As in real agents, the cost is sent as the session's running total."""
        usage = {"inputTokens": input_tokens, "outputTokens": output_tokens}
        self.send_update("token_usage", usage=usage | {"totalTokens": input_tokens + output_tokens})
        if cost_usd is not None:
            self._session.state["cost"] += cost_usd
            self._session.save_state()
            cost = {"amount": self._session.state["cost"], "currency": "USD"}
            self.send_update("usage_update", used=input_tokens, size=1_000_000, cost=cost)

    def set_stop_reason(self, stop_reason):
        self._response["stopReason"] = stop_reason

    def raise_error(self, code, message, **data):
        """End the prompt with an error. A usage limit is -32003, with `resetsAt` in RFC 3339 form."""
        raise PromptError(code, message, data)

    def _start_call(self, title, status="in_progress", **fields):
        call_id = f"call-{os.getpid()}-{next(_identifiers)}"
        self.send_update("tool_call", toolCallId=call_id, title=title, status=status, **fields)
        return call_id

    def _answer_prompt(self, request_id, prompt):
        task_id, session = os.environ["COVEY_TASK_ID"], self._session
        with (SCRATCH / "runs").open("a") as runs:
            runs.write(f"{task_id}\n")
        run = (SCRATCH / "runs").read_text().split().count(task_id)
        (SCRATCH / f"{task_id}.prompt.{run}").write_text(prompt, "utf-8")
        names = {name: getattr(self, name) for name in dir(self) if not name.startswith("_")}
        names |= {"prompt": prompt, "run": run, "history": list(session.state["prompts"])}
        names |= {"agent": AGENT_NAME, "scratch": SCRATCH, "task_id": task_id, "os": os, "sys": sys}
        names |= {"mcp_servers": session.mcp_servers, "send_message": send_message}
        session.state["prompts"].append(prompt)
        session.save_state()
        script_path = SCRATCH / f"{task_id}.py"
        try:
            exec((script_path if script_path.exists() else SCRATCH / "default.py").read_text("utf-8"), names)
            response = {"result": {"stopReason": "cancelled"} if self._cancelled.is_set() else self._response}
        except PromptError as error:
            response = {"error": dict(zip(("code", "message", "data"), error.args, strict=True))}
        except Exception:
            response = {"error": {"code": -32603, "message": traceback.format_exc()}}
        session.save_state()
        send_message(id=request_id, **response)


def serve_requests():
    session = turn = thread = None
    for message in map(json.loads, sys.stdin.buffer):
        parameters, result = message.get("params"), {}
        match message.get("method"):
            case None:
                _responses.put(message)
                continue
            case "initialize":
                result = handshake
            case "auth/status":
                result = auth_status
            case "session/new" | "session/load":
                try:
                    session = Session(parameters)
                except FileNotFoundError:
                    send_message(id=message["id"], error={"code": -32002, "message": "Session not found"})
                    continue
                for update in session.state["updates"]:
                    send_message(method="session/update", params=update)
                result = {"sessionId": session.session_id}
            case "session/prompt":
                turn = Turn(session)
                arguments = message["id"], parameters["prompt"][0]["text"]
                (thread := threading.Thread(target=turn._answer_prompt, args=arguments, daemon=True)).start()
                continue
            case "session/cancel":
                turn._cancelled.set()
            case "_session/steering" if turn._racing_path:
                turn._send_permission_request(None, turn._racing_path)
                turn._racing_path = None
                send_message(id=message["id"], result={"outcome": "injected"})
                continue
            case "_session/steering":
                result = {"outcome": "injected" if thread.is_alive() else "promptRequired"}
        if "id" in message:
            send_message(id=message["id"], result=result)
        if message["method"] == "_session/steering":
            turn._instructions.put(parameters["prompt"][0]["text"])


if __name__ == "__main__":
    if (SCRATCH / "startup.py").exists():
        exec((SCRATCH / "startup.py").read_text("utf-8"))
    serve_requests()
    os._exit(0)
