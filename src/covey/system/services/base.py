"""What Covey needs from a service manager."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from covey.errors import CoveyError

STOP_TIMEOUT_SECONDS = 120
"""How long a worker has to commit its agents' work after SIGTERM."""
MAX_START_COUNT = 5
START_WINDOW_SECONDS = 600
"""A service that has started `MAX_START_COUNT` times in this period is not restarted."""

ProcessState = Literal["running", "restarting", "stopped", "failed"]


class Unit(NamedTuple):
    """One service. Its file is readable by others, so no field may hold a secret."""

    unit_id: str
    description: str
    command: list[str]
    restart_delay_seconds: int
    dependency_id: str = ""
    """A unit that starts before this one and stops after it, where the manager can order them."""


class ServiceManager(Protocol):
    """Runs units at login, and restarts one that crashes."""

    final_failure_status: int
    """The exit status with which a unit fails without being restarted."""

    def require_available(self) -> None:
        """Raise CoveyError if the manager does not run for this user."""

    def get_unit_path(self, unit_id: str) -> Path: ...

    def render_unit(self, unit: Unit) -> bytes: ...

    def enable_unit(self, unit_id: str) -> None:
        """Load the file at `get_unit_path`, and start it at each login."""

    def remove_unit(self, unit_id: str) -> None:
        """Disable a stopped unit, and delete its file."""

    def start_unit(self, unit_id: str) -> None: ...

    def stop_unit(self, unit_id: str) -> None:
        """Send SIGTERM to the unit's main process, and wait for it to exit."""

    def get_state(self, unit_id: str) -> ProcessState: ...

    def get_logout_notice(self) -> str:
        """Return a sentence for the user if units stop at logout, and otherwise ""."""


def run_manager_command(
    command: list[str], *, check: bool = True, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Raise CoveyError if `command` cannot run, or with `check` if it fails."""
    try:
        result = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=STOP_TIMEOUT_SECONDS + 30,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CoveyError(f"{command[0]} did not run: {error}.", code="service_manager_failed") from None
    if check and result.returncode:
        reason = " ".join(result.stderr.split()).rstrip(".") or f"exit status {result.returncode}"
        raise CoveyError(f"`{' '.join(command)}` failed: {reason}.", code="service_manager_failed")
    return result
