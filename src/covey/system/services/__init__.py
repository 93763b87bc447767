"""The system's manager of a user's services: systemd on Linux, and launchd on macOS."""

import sys

from covey.errors import CoveyError
from covey.system.services.base import ServiceManager


def get_service_manager() -> ServiceManager:
    if sys.platform == "linux":
        from covey.system.services.systemd import SystemdManager

        return SystemdManager()
    if sys.platform == "darwin":
        from covey.system.services.launchd import LaunchdManager

        return LaunchdManager()
    raise CoveyError(
        "`covey service` needs systemd on Linux, or launchd on macOS.",
        code="no_service_manager",
        hint="On Windows, have Task Scheduler run `covey up` and `covey work` at logon.",
    )
