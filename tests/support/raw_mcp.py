"""A low-level MCP client, for message sequences that a conforming client never sends."""

import itertools
import json


class RawMcpClient:
    """Exchanges JSON-RPC lines with a `covey mcp` process."""

    def __init__(self, machine, *arguments, client="raw", cwd=None, capabilities=None):
        self.process = machine.spawn_command("mcp", *arguments, cwd=cwd)
        self._ids = itertools.count(1)
        info = {"name": client, "version": "1"}
        self.send_request(
            "initialize", protocolVersion="2025-06-18", capabilities=capabilities or {}, clientInfo=info
        )
        self.send_notification("notifications/initialized")
        self._is_initialised = False

    def send_request(self, method, **params):
        request_id = next(self._ids)
        self.write_message({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
        return request_id

    def send_notification(self, method, **params):
        self.write_message({"jsonrpc": "2.0", "method": method, "params": params})

    def write_message(self, message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def read_message(self):
        if not self._is_initialised:
            self._is_initialised = True
            assert "serverInfo" in self.read_message()["result"]
        return json.loads(self.process.stdout.readline())

    def start_call(self, tool, **arguments):
        return self.send_request("tools/call", name=tool, arguments=arguments)

    def read_text(self):
        return self.read_message()["result"]["content"][0]["text"]

    def call_tool(self, tool, **arguments):
        self.start_call(tool, **arguments)
        return self.read_text()

    def get_seat(self):
        return json.loads(self.call_tool("sync_health"))["address"].partition("/")[2]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.__exit__(*error)
