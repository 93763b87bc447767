"""Runs a `covey` command as this node's user would."""

import sys
from collections.abc import Mapping

from covey.concurrency.subprocesses import run_process
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError

_WORKER_VARIABLES = ("COVEY_WORKER", "COVEY_AGENT", "COVEY_SPACE")


async def run_user_command(
    state_directory: StateDirectory, directory: str, environment: Mapping[str, str], *arguments: str
) -> str:
    """Run `covey ARGUMENTS` in `directory`, and return its stdout. Raise the error that it reports."""
    variables = {name: value for name, value in environment.items() if name not in _WORKER_VARIABLES}
    variables["COVEY_CONFIG_DIR"] = state_directory.path
    result = await run_process([sys.executable, "-P", "-m", "covey", *arguments], directory, variables)
    _, marker, message = result.stderr.rpartition("covey error: ")
    if result.returncode and (marker or not result.stdout):
        raise CoveyError(message.strip()[-2000:], code="command_failed")
    return result.stdout
