"""systemd user units."""

import contextlib
import os
import pwd
import sys
from pathlib import Path

from covey.errors import CoveyError
from covey.system.app_paths import get_app_config_directory
from covey.system.services.base import (
    MAX_START_COUNT,
    START_WINDOW_SECONDS,
    STOP_TIMEOUT_SECONDS,
    ProcessState,
    Unit,
    run_manager_command,
)

assert sys.platform != "win32"

_LINGER_DIRECTORY = Path("/var/lib/systemd/linger")
_ESCAPES = {"\\": "\\\\", '"': '\\"', "%": "%%"}
_STATES: dict[str, ProcessState] = {
    "active": "running",
    "deactivating": "running",
    "activating": "restarting",
    "failed": "failed",
}


class SystemdManager:
    """Implements `ServiceManager` with `systemctl --user`."""

    final_failure_status = 78

    def require_available(self) -> None:
        try:
            _run_systemctl("show", "--property=Version")
        except CoveyError as error:
            raise CoveyError(
                f"No systemd user manager is running for this user. {error}",
                code="no_service_manager",
                hint="After `su` or `sudo`, log in directly or run `loginctl enable-linger`. On WSL, set "
                "systemd=true in /etc/wsl.conf. Without systemd, run `covey work` under your own supervisor.",
            ) from None

    def get_unit_path(self, unit_id: str) -> Path:
        return get_app_config_directory() / "systemd" / "user" / f"{unit_id}.service"

    def render_unit(self, unit: Unit) -> bytes:
        command = unit.command
        # systemd rejects these characters in an executable's path, however they are escaped.
        if set(command[0]) & set("\"'\\") or not command[0].isprintable():
            command = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
        lines = [
            "# Written by `covey service`. For your own settings, use `systemctl --user edit`.",
            "[Unit]",
            f"Description={unit.description}",
            *(f"{key}={unit.dependency_id}.service" for key in ("Wants", "After") if unit.dependency_id),
            # This limit applies if Covey cannot be executed. Covey applies the lower one, and records why.
            f"StartLimitBurst={2 * MAX_START_COUNT}",
            f"StartLimitIntervalSec={START_WINDOW_SECONDS}",
            "",
            "[Service]",
            # The colon disables the expansion of `$`.
            f"ExecStart=:{' '.join(map(_quote_argument, command))}",
            "Restart=on-failure",
            f"RestartSec={unit.restart_delay_seconds}",
            f"RestartPreventExitStatus={self.final_failure_status}",
            # Only the main process gets SIGTERM, so that its git commands can save the agents' work.
            "KillMode=mixed",
            f"TimeoutStopSec={STOP_TIMEOUT_SECONDS}",
            # A check that runs out of memory must not stop the other jobs.
            "OOMPolicy=continue",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join([*lines, ""]).encode()

    def enable_unit(self, unit_id: str) -> None:
        # Given a path, systemd links the file if its own XDG_CONFIG_HOME differs from this shell's.
        _run_systemctl("enable", "--force", "--no-reload", str(self.get_unit_path(unit_id)))
        _run_systemctl("daemon-reload")

    def remove_unit(self, unit_id: str) -> None:
        _run_systemctl("disable", f"{unit_id}.service", check=False)
        self.get_unit_path(unit_id).unlink(missing_ok=True)
        _run_systemctl("reset-failed", f"{unit_id}.service", check=False)
        _run_systemctl("daemon-reload")

    def start_unit(self, unit_id: str) -> None:
        # Requested starts would otherwise count towards StartLimitBurst.
        _run_systemctl("reset-failed", f"{unit_id}.service", check=False)
        _run_systemctl("start", f"{unit_id}.service")

    def stop_unit(self, unit_id: str) -> None:
        if self.get_state(unit_id) in ("running", "restarting"):
            _run_systemctl("stop", f"{unit_id}.service")

    def get_state(self, unit_id: str) -> ProcessState:
        active_state = _run_systemctl("show", "--property=ActiveState", "--value", f"{unit_id}.service")
        return _STATES.get(active_state.strip(), "stopped")

    def get_logout_notice(self) -> str:
        with contextlib.suppress(KeyError, OSError):
            if (_LINGER_DIRECTORY / pwd.getpwuid(os.getuid()).pw_name).exists():
                return ""
        return (
            "The services stop when your last session ends, and start at your next login. "
            "`loginctl enable-linger` keeps them running from boot."
        )


def _run_systemctl(*arguments: str, check: bool = True) -> str:
    # MCP clients and cron remove this variable, without which systemctl cannot find the manager.
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}", **os.environ}
    command = ["systemctl", "--user", *arguments]
    return run_manager_command(command, check=check, environment=environment).stdout


def _quote_argument(argument: str) -> str:
    characters = (
        _ESCAPES.get(character, character)
        if character.isprintable()
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
        for character in argument
    )
    return f'"{"".join(characters)}"'
