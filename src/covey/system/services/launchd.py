"""launchd agents."""

import os
import plistlib
import re
import sys
import time
from pathlib import Path

from covey.errors import CoveyError
from covey.system.services.base import STOP_TIMEOUT_SECONDS, ProcessState, Unit, run_manager_command

assert sys.platform != "win32"

_POLL_SECONDS = 0.1


class LaunchdManager:
    """Implements `ServiceManager` with `launchctl`, in the domain of the user's desktop session."""

    final_failure_status = 0
    """launchd restarts an agent after any other status."""

    def __init__(self) -> None:
        self._domain = f"gui/{os.getuid()}"

    def require_available(self) -> None:
        if run_manager_command(["launchctl", "print", self._domain], check=False).returncode:
            raise CoveyError(
                f"launchd has no domain {self._domain}, since this user is not logged in on the desktop.",
                code="no_service_manager",
                hint="Log in there, and run the command again.",
            )

    def get_unit_path(self, unit_id: str) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{unit_id}.plist"

    def render_unit(self, unit: Unit) -> bytes:
        return plistlib.dumps(
            {
                "Label": unit.unit_id,
                "ProgramArguments": unit.command,
                "RunAtLoad": True,
                "KeepAlive": {"SuccessfulExit": False},
                "ThrottleInterval": unit.restart_delay_seconds,
                "ExitTimeOut": STOP_TIMEOUT_SECONDS,
                # launchd would otherwise throttle the CPU and I/O of builds and checks.
                "ProcessType": "Interactive",
                # The default is 256.
                "SoftResourceLimits": {"NumberOfFiles": 10240},
            }
        )

    def enable_unit(self, unit_id: str) -> None:
        run_manager_command(["launchctl", "enable", f"{self._domain}/{unit_id}"])

    def remove_unit(self, unit_id: str) -> None:
        self.get_unit_path(unit_id).unlink(missing_ok=True)

    def start_unit(self, unit_id: str) -> None:
        if self._describe_unit(unit_id) is None:
            run_manager_command(["launchctl", "bootstrap", self._domain, str(self.get_unit_path(unit_id))])
        # RunAtLoad does not always start an agent that was unloaded just before.
        if self.get_state(unit_id) != "running":
            run_manager_command(["launchctl", "kickstart", f"{self._domain}/{unit_id}"])

    def stop_unit(self, unit_id: str) -> None:
        """Unload the agent too, so that its next start reads its file again."""
        # bootout returns, with an error status, while the process is still exiting.
        run_manager_command(["launchctl", "bootout", f"{self._domain}/{unit_id}"], check=False)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS + 5
        while self._describe_unit(unit_id) is not None:
            if time.monotonic() > deadline:
                raise CoveyError(f"launchd did not unload {unit_id}.", code="service_manager_failed")
            time.sleep(_POLL_SECONDS)

    def get_state(self, unit_id: str) -> ProcessState:
        description = self._describe_unit(unit_id) or ""
        if re.search(r"^\s*pid = \d+", description, re.MULTILINE):
            return "running"
        if re.search(r"^\s*state = spawn scheduled", description, re.MULTILINE):
            return "restarting"
        return "failed" if re.search(r"^\s*last exit code = [1-9]", description, re.MULTILINE) else "stopped"

    def get_logout_notice(self) -> str:
        return "The services stop when you log out of the desktop, and start at your next login."

    def _describe_unit(self, unit_id: str) -> str | None:
        """Return None if the agent is not loaded."""
        result = run_manager_command(["launchctl", "print", f"{self._domain}/{unit_id}"], check=False)
        return None if result.returncode else result.stdout
