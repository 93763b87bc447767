"""A fake of the three providers' APIs on loopback. It reads the schema at the end of each prompt."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from tests.hub.scripted_agents import build_valid_result

INPUT_TOKENS, OUTPUT_TOKENS = 1000, 500
"""The tokens that it reports for each call: 0.3 credits' worth."""


class TruncatedReply(str):
    """A reply that the fake reports as cut off at the token limit, in Gemini's API."""


class FakeModel(ThreadingHTTPServer):
    """Records prompts, and responds from `script` or with a valid result."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.prompts, self.stop_event = [], threading.Event()
        self.requests = []
        self.upstream, self.usage = None, []
        """A real server to relay to, and the usage that it reported."""
        self.script = []
        """What the next calls get: an HTTP status, None for silence, or text. After that, good answers."""

    def build_settings(self, llm="openai:test"):
        return {"llm": llm, "llm_url": self.url}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        content = (
            request["contents"][0]["parts"] if "contents" in request else request["messages"][-1]["content"]
        )
        prompt = content if isinstance(content, str) else content[0]["text"]
        self.server.prompts.append(prompt)
        self.server.requests.append(request)
        if self.server.upstream:
            upstream_response = httpx2.post(
                self.server.upstream + self.path, json=request, timeout=600, trust_env=False
            )
            self.server.usage += [upstream_response.json()["usage"]] if upstream_response.is_success else []
            self._send_json(upstream_response.status_code, upstream_response.content)
            return
        schema = prompt.partition("fits this schema:\n")[2].partition("\n")[0]
        reply = (
            self.server.script.pop(0)
            if self.server.script
            else json.dumps(build_valid_result(schema and json.loads(schema)))
        )
        if reply is None:
            self.server.stop_event.wait(30)
            return
        failed = isinstance(reply, int)
        body = json.dumps({"error": {"message": "No"}} if failed else self._build_completion(reply)).encode()
        self._send_json(reply if failed else 200, body)

    def _send_json(self, status, body):
        self.send_response(status)
        for header in (
            ("content-type", "application/json"),
            ("content-length", len(body)),
            ("retry-after", 0),
        ):
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def _build_completion(self, text):
        if "generateContent" in self.path:
            finish_reason = "MAX_TOKENS" if isinstance(text, TruncatedReply) else "STOP"
            return {
                "candidates": [
                    {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": finish_reason}
                ],
                "usageMetadata": {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS},
            }
        shared = {"id": "1", "model": "test"}
        if "/messages" in self.path:
            usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
            content = [{"type": "text", "text": text}]
            return shared | {"type": "message", "role": "assistant", "content": content, "usage": usage}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        usage = {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        return shared | {"object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_fake_model():
    with FakeModel() as model:
        thread = threading.Thread(target=model.serve_forever, args=[0.01])
        thread.start()
        try:
            yield model
        finally:
            model.stop_event.set()
            model.shutdown()
            thread.join(5)
