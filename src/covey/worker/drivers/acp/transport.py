"""Carries JSON-RPC messages over an agent's standard streams, in bounded memory.

The SDK's own transport has no limit on a line's length, and needs pipes that asyncio created.
"""

import asyncio
import codecs
import contextlib
import io
import json
import queue
import re
import subprocess
import threading
from collections.abc import Callable
from typing import IO, Any, Literal

MAX_MESSAGE_BYTES = 32 * 1024 * 1024
MAX_OUTPUT_BYTES = 128 * 1024 * 1024
MAX_INVALID_LINES = 100

_READ_AHEAD_BYTES = 256 * 1024
_ROUTINE_LOG_LINE = re.compile(r"^\[idle-compaction\] (?!compaction failed).*\n", re.MULTILINE)
"""Claude Code's adapter logs one after each turn."""
_DIAGNOSTIC_TAIL_LENGTH = 4_000

type _Stream = Literal["stdout", "stderr"]


class ProcessTransport:
    """Create it in a running event loop. `on_diagnostic` receives stderr, and stdout that is no message."""

    def __init__(self, process: subprocess.Popen[bytes], on_diagnostic: Callable[[str], None]) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self.violation = ""
        """Why reading stopped before the end of stdout, as the predicate of a sentence about the agent."""
        self.diagnostic_tail = ""
        self.request_count = self.response_count = 0
        """The requests that the agent has sent, and the responses that it has been sent."""
        self._on_diagnostic = on_diagnostic
        self._loop = asyncio.get_running_loop()
        self._incoming: asyncio.Queue[tuple[_Stream, bytes]] = asyncio.Queue()
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._has_capacity = threading.Condition()
        self._queued_bytes = self._received_bytes = self._invalid_line_count = 0
        self._is_closed = False
        self._open_streams: set[_Stream] = {"stdout", "stderr"}
        self._stderr_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for function, pipe in (
            (self._write_stdin, process.stdin),
            (self._read_stdout, process.stdout),
            (self._read_stderr, process.stderr),
        ):
            threading.Thread(target=function, args=[pipe], daemon=True).start()

    async def send(self, message: dict[str, Any]) -> None:
        self.response_count += "method" not in message
        self._outgoing.put(json.dumps(message, separators=(",", ":")).encode() + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        while self._open_streams and not self.violation:
            stream, data = await self._incoming.get()
            with self._has_capacity:
                self._queued_bytes -= len(data)
                self._has_capacity.notify_all()
            self._received_bytes += len(data)
            if not data:
                self._open_streams.discard(stream)
            elif self._received_bytes > MAX_OUTPUT_BYTES:
                self.violation = f"wrote over {MAX_OUTPUT_BYTES >> 20} MiB in one turn"
            elif stream == "stderr":
                if text := _ROUTINE_LOG_LINE.sub("", self._stderr_decoder.decode(data)):
                    self._report_diagnostic(text)
            elif len(data) > MAX_MESSAGE_BYTES:
                self.violation = f"sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB"
            elif data.strip() and (message := self._decode_message(data)):
                self.request_count += "method" in message and message.get("id") is not None
                return message
        return None

    async def close(self) -> None:
        """Close the agent's stdin, and discard the rest of its output."""
        self._outgoing.put(b"")
        with self._has_capacity:
            self._is_closed = True
            self._has_capacity.notify_all()

    def _decode_message(self, line: bytes) -> dict[str, Any] | None:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line.decode(errors="replace")):
                case (
                    {"jsonrpc": "2.0", "method": str()}
                    | {"jsonrpc": "2.0", "id": _, "result": _}
                    | {"jsonrpc": "2.0", "id": _, "error": dict()}
                ) as message:
                    return dict(message)
        # Some agents print a banner or a log line to stdout, and then work normally.
        self._report_diagnostic(line[:_DIAGNOSTIC_TAIL_LENGTH].decode(errors="replace").rstrip() + "\n")
        self._invalid_line_count += 1
        if self._invalid_line_count > MAX_INVALID_LINES:
            self.violation = f"wrote over {MAX_INVALID_LINES} lines that are not JSON-RPC to stdout"
        return None

    def _report_diagnostic(self, text: str) -> None:
        self.diagnostic_tail = (self.diagnostic_tail + text)[-_DIAGNOSTIC_TAIL_LENGTH:]
        self._on_diagnostic(text)

    def _write_stdin(self, pipe: IO[bytes]) -> None:
        # An agent that has exited is detected by its output.
        with contextlib.suppress(OSError), pipe:
            while remaining := memoryview(self._outgoing.get()):
                while remaining:
                    remaining = remaining[pipe.write(remaining) :]

    def _read_stdout(self, pipe: Any) -> None:
        with io.BufferedReader(pipe) as reader:
            while line := reader.readline(MAX_MESSAGE_BYTES + 1):
                self._enqueue_output("stdout", line)
        self._enqueue_output("stdout", b"")

    def _read_stderr(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(65536):
                self._enqueue_output("stderr", chunk)
        self._enqueue_output("stderr", b"")

    def _enqueue_output(self, stream: _Stream, data: bytes) -> None:
        with self._has_capacity:
            self._has_capacity.wait_for(lambda: self._is_closed or self._queued_bytes < _READ_AHEAD_BYTES)
            if not self._is_closed:
                self._queued_bytes += len(data)
                self._loop.call_soon_threadsafe(self._incoming.put_nowait, (stream, data))
