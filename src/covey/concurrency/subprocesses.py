"""Runs a program without blocking the node, and without delaying its exit."""

import asyncio
import concurrent.futures
import subprocess
import threading
from collections.abc import Mapping, Sequence

from covey.errors import CoveyError


async def run_process(
    command: Sequence[str],
    directory: str,
    environment: Mapping[str, str],
    *,
    input_text: str = "",
    timeout_seconds: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """Raise CoveyError if `command` cannot start, or is killed after `timeout_seconds`."""
    future = concurrent.futures.Future[subprocess.CompletedProcess[str]]()
    future.set_running_or_notify_cancel()

    def run_to_completion() -> None:
        try:
            result = subprocess.run(
                command,
                cwd=directory,
                env=environment,
                input=input_text,
                timeout=timeout_seconds,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
            future.set_result(result)
        except subprocess.TimeoutExpired:
            message = f"The command did not end in {timeout_seconds:g} s."
            future.set_exception(CoveyError(message, code="command_failed"))
        except (OSError, ValueError) as error:
            future.set_exception(CoveyError(f"The command cannot start: {error}.", code="command_failed"))

    # The event loop's own way forks the whole node, and its executor is joined when the node stops.
    threading.Thread(target=run_to_completion, daemon=True).start()
    return await asyncio.wrap_future(future)
