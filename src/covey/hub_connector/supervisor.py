"""Supervises a hub in a separate process, so that the hub and the node do not slow each other."""

import asyncio
import contextlib
import sys
from urllib.parse import urlsplit

import msgspec

from covey.concurrency.backoff import compute_backoff
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError

LOG_FILE = "hub.log"

_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.2, 30
_STOP_TIMEOUT_SECONDS = 5


class StartupReport(msgspec.Struct, forbid_unknown_fields=True):
    """The JSON line that the hub process prints once: its `url` if it listens, otherwise an `error`."""

    url: str = ""
    error: str = ""


class HubSupervisor:
    """Starts the hub process, and restarts it with exponential backoff."""

    def __init__(self, state_directory: StateDirectory, port: int) -> None:
        self.url = ""
        self.pid = 0
        self.unavailable_reason = "The hub is starting."
        """Empty while the hub is serving. At other times, another program may have its port."""
        self._state_directory, self._port = state_directory, port
        self._start_attempted = asyncio.Event()
        self._supervisor_task = asyncio.create_task(self._supervise_process())

    @property
    def is_starting(self) -> bool:
        """Whether the first start attempt is still running, which is not an error."""
        return not self._start_attempted.is_set()

    async def wait_until_started(self) -> str:
        """Return the hub's URL after the first start attempt, or raise if the hub is unavailable."""
        await self._start_attempted.wait()
        if self.unavailable_reason:
            raise CoveyError(self.unavailable_reason, code="hub_start_failed")
        return self.url

    async def close(self) -> None:
        self._supervisor_task.cancel()
        await asyncio.wait([self._supervisor_task])

    async def _supervise_process(self) -> None:
        failure_count = 0
        while True:
            try:
                await self._run_process()
                self.unavailable_reason, failure_count = "The hub has stopped, and is starting again.", 0
            except (CoveyError, OSError) as error:
                self.unavailable_reason = f"The hub could not start. {error}"
            self._start_attempted.set()
            failure_count += 1
            await asyncio.sleep(compute_backoff(failure_count, _INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS))

    async def _run_process(self) -> None:
        command = (
            sys.executable,
            "-P",
            "-m",
            "covey.daemon.hub_process",
            self._state_directory.path,
            str(self._port),
        )
        pipe = asyncio.subprocess.PIPE
        with open(self._state_directory.get_path(LOG_FILE), "ab") as log_file:  # noqa: ASYNC230 - it is only opened
            process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=log_file)
        assert process.stdin
        assert process.stdout
        try:
            report = await _read_report(process.stdout)
            if not report.url:
                raise CoveyError(
                    report.error or f"See {self._state_directory.get_path(LOG_FILE)}.",
                    code="hub_start_failed",
                )
            self.url, self.pid, self.unavailable_reason = report.url, process.pid, ""
            self._port = urlsplit(report.url).port or 0
            self._start_attempted.set()
            await process.wait()
        finally:
            self.pid = 0
            # EOF on stdin tells the hub to stop, as it does when the node dies.
            process.stdin.close()
            try:
                await asyncio.wait_for(process.wait(), _STOP_TIMEOUT_SECONDS)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()


async def _read_report(stdout: asyncio.StreamReader) -> StartupReport:
    """Return the report on `stdout`, or an empty one at EOF. Skip other output, such as a hub plug-in's."""
    while line := await stdout.readline():
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(line, type=StartupReport)
    return StartupReport()
