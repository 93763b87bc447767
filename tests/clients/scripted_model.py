"""A scripted model on loopback that implements the Anthropic, OpenAI and Gemini streaming APIs."""

import collections
import http.server
import json
import threading
from dataclasses import dataclass, field

CACHED_TOKENS = 300
"""The part of each call's input that is read from the cache."""


@dataclass
class ToolCall:
    """A tool call that the model makes."""

    tool: str
    arguments: dict | str = field(default_factory=dict)
    """Text for a free-form tool."""
    remark: str = ""
    """Text that precedes the call. Only the Gemini API sends it."""


@dataclass
class ErrorResponse:
    """An HTTP error from the model's API. `error` is the value of the body's "error" key."""

    status: int
    error: dict
    headers: dict = field(default_factory=dict)


class ScriptedModel(http.server.ThreadingHTTPServer):
    """The generator `script` yields a `ToolCall`, an `ErrorResponse` or a turn's final text.

    It is sent the next request.
    """

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.token_counts = collections.Counter()
        """The "input" and "output" tokens of the script's steps."""
        self.last_path = ""
        self.finished = False
        self.failure = None
        self._script = script
        self.request_lock = threading.Lock()
        """A subagent and its parent may send requests concurrently."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        if self.failure:
            raise self.failure

    def get_next_step(self, request):
        if not (request.get("tools") or _has_code_mode(request)):
            # An auxiliary request, such as for the session's title.
            return "Fine."
        self.requests.append(request)
        try:
            return self._script.send(json.dumps(request) if len(self.requests) > 1 else None)
        except StopIteration:
            self.finished = True
        except Exception as failure:
            self.failure = failure
        return "Goodbye."

    def count_tokens(self, request):
        """Return the input and output tokens of the step that answers `request`."""
        if not self.requests or request is not self.requests[-1]:
            return 0, 0
        input_tokens, output_tokens = 1000 + 100 * len(self.requests), 10 + len(self.requests)
        self.token_counts.update(input=input_tokens, output=output_tokens)
        return input_tokens, output_tokens


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.path.partition("?")[0]
        stream_events = next(
            (stream_events for suffix, stream_events in _APIS.items() if path.endswith(suffix)), None
        )
        if stream_events is None:
            self.send_error(404)
            return
        with self.server.request_lock:
            self.server.last_path = path
            step, step_id = self.server.get_next_step(request), f"step{len(self.server.requests)}"
            tokens = (0, 0) if isinstance(step, ErrorResponse) else self.server.count_tokens(request)
        if isinstance(step, ErrorResponse):
            self._send_error_response(step)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in stream_events(step, request, step_id, *tokens):
            kind = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{kind}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass

    def _send_error_response(self, response):
        self.send_response(response.status)
        for name, value in ({"Content-Type": "application/json"} | response.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(json.dumps({"type": "error", "error": response.error}).encode())


def _resolve_tool_name(names, tool):
    """Each client puts its own prefix on an MCP tool's name."""
    return min((name for name in names if name == tool or name.endswith(f"_{tool}")), key=len, default=tool)


def _has_code_mode(request):
    """Codex's current models get one tool, which runs JavaScript that calls the others."""
    return any(item.get("type") == "additional_tools" for item in request.get("input", ()))


def _stream_anthropic(step, request, step_id, input_tokens, output_tokens):
    cached_tokens = min(input_tokens, CACHED_TOKENS)
    usage = {"input_tokens": input_tokens - cached_tokens, "cache_read_input_tokens": cached_tokens}
    if isinstance(step, ToolCall):
        name = _resolve_tool_name((tool["name"] for tool in request["tools"]), step.tool)
        block = {"type": "tool_use", "id": f"toolu_{step_id}", "name": name, "input": {}}
        delta, reason = {"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}, "tool_use"
    else:
        block, delta, reason = {"type": "text", "text": ""}, {"type": "text_delta", "text": step}, "end_turn"
    message = {"id": f"msg_{step_id}", "type": "message", "role": "assistant", "model": request["model"]}
    yield {
        "type": "message_start",
        "message": message | {"content": [], "usage": usage | {"output_tokens": min(output_tokens, 1)}},
    }
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": reason},
        "usage": {"output_tokens": output_tokens},
    }
    yield {"type": "message_stop"}


def _stream_openai(step, request, step_id, input_tokens, output_tokens):
    if not isinstance(step, ToolCall):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step}]}
    elif _has_code_mode(request):
        name = f"tools.{step.tool} ?? tools.mcp__covey__{step.tool}"
        code = f"text(ALL_TOOLS.map(t => t.name)); text(await ({name})({json.dumps(step.arguments)}))"
        item = {"type": "custom_tool_call", "call_id": step_id, "name": "exec", "input": code}
    else:
        item = {"type": "function_call", "call_id": step_id, "name": step.tool}
        item["arguments"] = json.dumps(step.arguments)
        for group in request["tools"]:
            if any(tool["name"] == step.tool for tool in group.get("tools", ())):
                item["namespace"] = group["name"]
    yield {"type": "response.created", "response": {"id": step_id}}
    yield {"type": "response.output_item.done", "item": item}
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    usage["total_tokens"] = input_tokens + output_tokens
    usage["input_tokens_details"] = {"cached_tokens": min(input_tokens, CACHED_TOKENS)}
    yield {"type": "response.completed", "response": {"id": step_id, "usage": usage}}


def _stream_gemini(step, request, step_id, input_tokens, output_tokens):
    parts = [{"text": step}]
    if isinstance(step, ToolCall):
        names = (tool["name"] for group in request["tools"] for tool in group["functionDeclarations"])
        parts = [{"text": step.remark}] if step.remark else []
        parts.append({"functionCall": {"name": _resolve_tool_name(names, step.tool), "args": step.arguments}})
    usage = {"promptTokenCount": input_tokens, "candidatesTokenCount": output_tokens}
    usage["cachedContentTokenCount"] = min(input_tokens, CACHED_TOKENS)
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    yield {"candidates": [candidate], "usageMetadata": usage}


_APIS = {
    "/messages": _stream_anthropic,
    "/responses": _stream_openai,
    ":streamGenerateContent": _stream_gemini,
}
