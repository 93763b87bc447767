"""Runs each JavaScript tool in a single-use child process. This process enforces the timeout."""

import asyncio
import contextlib
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, cast

from msgspec import Struct

from covey.errors import CoveyError
from covey.hubclient.fields import MAX_RESULT_BYTES
from covey.hubclient.sealed import MAX_CONCURRENT_RUNS
from covey.sealed import frames
from covey.system.child_processes import ChildProcesses
from covey.system.sandbox import CAN_FORK, get_minimal_environment


class Limits(Struct, frozen=True):
    """Resource limits for each run, and the number of concurrent runs."""

    timeout_seconds: float = 300
    memory_bytes: int = 512 * 2**20
    max_concurrency: int = MAX_CONCURRENT_RUNS


class RunReport(Struct, frozen=True):
    """The outcome of one run: a JSON `result` or an `error`."""

    result: bytes = b""
    error: str = ""
    log: str = ""


class Sandbox:
    """A pool of child processes that run tools. The private `cache_directory` stores the compiled engine."""

    def __init__(self, cache_directory: Path, limits: Limits) -> None:
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.limits = limits
        sizes = (str(limits.memory_bytes), str(MAX_RESULT_BYTES))
        self._command = [
            sys.executable,
            "-P",
            "-m",
            "covey.sealed.child",
            str(cache_directory.resolve()),
            *sizes,
        ]
        self._processes = ChildProcesses()
        self._executor = ThreadPoolExecutor(limits.max_concurrency)
        self._semaphore = asyncio.Semaphore(limits.max_concurrency)
        self._idle_children: list[_ChildProcess] = []

    async def __aenter__(self) -> Self:
        """Start one child, to detect a broken installation early and compile the engine only once."""
        try:
            self._idle_children.append(await self._start_child())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._idle_children:
            self._kill_child(self._idle_children.pop())
        self._executor.shutdown()
        self._processes.close()

    async def run_tool(self, tool: bytes, data: bytes) -> RunReport:
        """Run `tool` on `data`. Cancellation kills the child process."""
        try:
            tool, data = _normalize_utf8("tool", tool), _normalize_utf8("input", data)
        except ValueError as error:
            return RunReport(error=str(error))
        async with self._semaphore:
            child, is_reusable = await self._acquire_child(), False
            try:
                async with asyncio.timeout(self.limits.timeout_seconds):
                    result, error_message, log = await self._run_in_thread(child.run_tool, tool, data)
                is_reusable = CAN_FORK
                return RunReport(result, error_message.decode(errors="replace"), log.decode(errors="replace"))
            except TimeoutError:
                return RunReport(error=f"The tool ran for more than {self.limits.timeout_seconds:g} seconds.")
            except EOFError, OSError:
                return RunReport(error="The tool's process was killed. The runner may be short of memory.")
            finally:
                if is_reusable:
                    self._idle_children.append(child)
                else:
                    self._kill_child(child)

    async def _acquire_child(self) -> _ChildProcess:
        while self._idle_children:
            if (child := self._idle_children.pop()).process.poll() is None:
                return child
            self._kill_child(child)
        return await self._start_child()

    async def _start_child(self) -> _ChildProcess:
        child = _ChildProcess(self._processes, self._command)
        try:
            await self._run_in_thread(child.wait_until_ready)
        except BaseException:
            self._kill_child(child)
            raise
        return child

    def _run_in_thread(self, function: Any, *arguments: bytes) -> asyncio.Future[list[bytes]]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    def _kill_child(self, child: _ChildProcess) -> None:
        self._processes.kill_process(child.process)
        self._executor.submit(child.close)


class _ChildProcess:
    """A child process and its pipes. All methods block."""

    def __init__(self, children: ChildProcesses, command: list[str]) -> None:
        self.process = children.start_process(command, os.path.abspath(os.sep), get_minimal_environment())
        self._stdin = io.BufferedWriter(cast(io.RawIOBase, self.process.stdin))
        self._stdout = io.BufferedReader(cast(io.RawIOBase, self.process.stdout))
        self._stderr = io.BufferedReader(cast(io.RawIOBase, self.process.stderr))

    def wait_until_ready(self) -> None:
        try:
            frames.read_frame(self._stdout, 1, MAX_RESULT_BYTES)
        except EOFError:
            reason = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CoveyError(
                f"The sandbox could not start: {reason or 'its process was killed'}",
                code="sandbox_unavailable",
            ) from None

    def run_tool(self, tool: bytes, data: bytes) -> list[bytes]:
        frames.write_frame(self._stdin, tool, data)
        return frames.read_frame(self._stdout, 3, MAX_RESULT_BYTES)

    def close(self) -> None:
        self.process.wait()
        for pipe in (self._stdin, self._stdout, self._stderr):
            with contextlib.suppress(OSError):
                pipe.close()


def _normalize_utf8(name: str, data: bytes) -> bytes:
    try:
        return data.decode("utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"The {name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from None
